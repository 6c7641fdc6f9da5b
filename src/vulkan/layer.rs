//! The layer's entry points, through which the loader puts us into an instance's chain.
//!
//! The structures at the end are those of `vk_layer.h`, which `ash` lacks. See
//! `LoaderLayerInterface.md` in Khronos' Vulkan-Loader.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::transmute;
use std::panic::catch_unwind;
use std::ptr::null;

use ash::vk;

use super::enumerate::{self, Instance, load_function};
use super::select::{self, InstanceNames};
use crate::config::load;
use crate::sys::sync::protected;

/// The extensions that a Vulkan 1.0 instance needs to query a device's PCI address and UUID. The
/// loader does not pass them on to a driver that lacks them.
const NEEDED_EXTENSIONS: [&CStr; 2] =
    [vk::KHR_GET_PHYSICAL_DEVICE_PROPERTIES2_NAME, vk::KHR_EXTERNAL_MEMORY_CAPABILITIES_NAME];

/// `vkNegotiateLoaderLayerInterfaceVersion`.
pub fn negotiate(negotiation: &mut Negotiation) -> vk::Result {
    if negotiation.interface_version < INTERFACE_VERSION {
        return vk::Result::ERROR_INITIALIZATION_FAILED;
    }
    negotiation.interface_version = INTERFACE_VERSION;
    negotiation.get_instance_proc_addr = Some(get_proc_addr);
    negotiation.get_device_proc_addr = null();
    negotiation.get_physical_device_proc_addr = null();
    vk::Result::SUCCESS
}

/// Returns our function for the calls that we intercept, and the next layer's for all others.
///
/// # Safety
/// As `vkGetInstanceProcAddr`.
unsafe extern "system" fn get_proc_addr(
    handle: vk::Instance,
    name: *const c_char,
) -> vk::PFN_vkVoidFunction {
    // SAFETY: the name is a C string.
    let wanted = unsafe { CStr::from_ptr(name) }.to_bytes();
    let ours = match wanted {
        b"vkGetInstanceProcAddr" => get_proc_addr as *const (),
        b"vkCreateInstance" => create_instance as _,
        b"vkDestroyInstance" => destroy_instance as _,
        _ => {
            // SAFETY: for any other function the handle is NULL or an instance.
            let instance = unsafe { Instance::find(handle) }?;
            // SAFETY: this is the very call that the caller meant to make.
            let next = unsafe { (instance.get_proc_addr)(handle, name) }?;
            match (wanted, &instance.enumerator) {
                (b"vkEnumeratePhysicalDevices", Some(_)) => enumerate::devices as _,
                (b"vkEnumeratePhysicalDeviceGroups", Some(_)) => enumerate::groups::<false> as _,
                (b"vkEnumeratePhysicalDeviceGroupsKHR", Some(_)) => enumerate::groups::<true> as _,
                _ => return Some(next),
            }
        }
    };
    // SAFETY: it is a function, which the caller casts back to the type of its name.
    unsafe { transmute::<*const (), vk::PFN_vkVoidFunction>(ours) }
}

/// Creates the instance through the next layer, and records whether the rules apply to it.
///
/// # Safety
/// As `vkCreateInstance`, when the loader or a layer calls it.
unsafe extern "system" fn create_instance(
    info: *const vk::InstanceCreateInfo,
    allocator: *const vk::AllocationCallbacks,
    handle: *mut vk::Instance,
) -> vk::Result {
    // SAFETY: `info` is a valid structure with the loader's links in its chain.
    let (mut info, get) = unsafe { (*info, take_next_layer(&*info)) };
    let Some(get) = get else { return vk::Result::ERROR_INITIALIZATION_FAILED };
    // SAFETY: this is a global function of that type.
    let create = unsafe {
        load_function::<vk::PFN_vkCreateInstance>(get, vk::Instance::null(), c"vkCreateInstance")
    };
    let Some(create) = create else { return vk::Result::ERROR_INITIALIZATION_FAILED };

    // SAFETY: each pointer in a valid structure is NULL or valid.
    let names = unsafe {
        let found = info.p_application_info.as_ref();
        InstanceNames {
            application: found.and_then(|found| found.application_name_as_c_str()),
            engine: found.and_then(|found| found.engine_name_as_c_str()),
        }
    };
    // After a panic of ours the program runs as it would without us.
    let is_steered = catch_unwind(|| protected(|| select::is_steered(&names, load::get())));
    let is_steered = is_steered.unwrap_or(false);
    let extensions;
    if is_steered {
        // SAFETY: the structure is valid.
        extensions = unsafe { with_needed_extensions(&info) };
        info = info.enabled_extension_names(&extensions);
    }

    // SAFETY: this is the caller's call, but for a list of extensions that outlives it. After a
    // success `handle` holds the instance.
    protected(|| unsafe {
        let status = create(&info, allocator, handle);
        if status == vk::Result::SUCCESS {
            Instance::add(*handle, get, is_steered);
        }
        status
    })
}

/// The extensions that the program asked for, followed by any missing [`NEEDED_EXTENSIONS`].
///
/// # Safety
/// `info` is valid.
unsafe fn with_needed_extensions(info: &vk::InstanceCreateInfo) -> Vec<*const c_char> {
    // SAFETY: the array has that many C strings.
    let name = |at| unsafe { CStr::from_ptr(*info.pp_enabled_extension_names.add(at)) };
    let asked: Vec<&CStr> = (0..info.enabled_extension_count as usize).map(name).collect();
    let added = NEEDED_EXTENSIONS.iter().filter(|needed| !asked.contains(needed));
    asked.iter().chain(added).map(|name| name.as_ptr()).collect()
}

/// # Safety
/// As `vkDestroyInstance`.
unsafe extern "system" fn destroy_instance(
    handle: vk::Instance,
    allocator: *const vk::AllocationCallbacks,
) {
    // SAFETY: the handle is NULL or an instance.
    let Some(instance) = (unsafe { Instance::find(handle) }) else { return };
    // Forget it first: once it is destroyed, another thread's new instance may get the same key.
    instance.forget();
    if let Some(destroy) = instance.destroy {
        // SAFETY: this is the very call that the caller meant to make.
        protected(|| unsafe { destroy(handle, allocator) });
    }
}

/// Returns the next layer's `vkGetInstanceProcAddr`, and advances the loader's list to that layer.
///
/// # Safety
/// `info` is what the loader has passed to a layer's `vkCreateInstance`.
unsafe fn take_next_layer(info: &vk::InstanceCreateInfo) -> Option<vk::PFN_vkGetInstanceProcAddr> {
    let mut entry = info.p_next.cast::<vk::BaseInStructure>();
    // SAFETY: each entry of a chain starts as a `BaseInStructure` does, and its type says what
    // follows. The loader's own entries are writable, and every layer is to move the list on.
    unsafe {
        while !entry.is_null() {
            let create_info = entry.cast::<LayerInstanceCreateInfo>().cast_mut();
            let is_from_loader = (*entry).s_type == vk::StructureType::LOADER_INSTANCE_CREATE_INFO;
            if is_from_loader && (*create_info).function == LINK_INFO {
                let link = (*create_info).link.as_ref()?;
                (*create_info).link = link.next;
                return link.get_instance_proc_addr;
            }
            entry = (*entry).p_next;
        }
    }
    None
}

/// The first version of the loader's interface in which a layer passes its functions by negotiation.
const INTERFACE_VERSION: u32 = 2;
const LINK_INFO: c_int = 0;

/// `VkNegotiateLayerInterface`.
#[repr(C)]
pub struct Negotiation {
    structure_type: c_int,
    next: *mut c_void,
    interface_version: u32,
    get_instance_proc_addr: Option<vk::PFN_vkGetInstanceProcAddr>,
    get_device_proc_addr: *const c_void,
    get_physical_device_proc_addr: *const c_void,
}

/// The loader puts several into the chain of a `VkInstanceCreateInfo`.
#[repr(C)]
struct LayerInstanceCreateInfo {
    structure_type: vk::StructureType,
    next: *mut c_void,
    function: c_int,
    /// A union, of which this is the member for [`LINK_INFO`].
    link: *mut LayerInstanceLink,
}

#[repr(C)]
struct LayerInstanceLink {
    next: *mut LayerInstanceLink,
    get_instance_proc_addr: Option<vk::PFN_vkGetInstanceProcAddr>,
}
