//! The structures of `vk_layer.h`, through which the loader links its layers. They are no part of
//! the API, so `ash` lacks them. See `LoaderLayerInterface.md` in Khronos' Vulkan-Loader.

use std::ffi::{c_int, c_void};

use ash::vk;

/// The first in which a layer names its functions by negotiation.
pub const INTERFACE_VERSION: u32 = 2;
const LINK_INFO: c_int = 0;

#[repr(C)]
pub struct Negotiation {
    structure_type: c_int,
    next: *mut c_void,
    pub interface_version: u32,
    pub get_instance_proc_addr: Option<vk::PFN_vkGetInstanceProcAddr>,
    pub get_device_proc_addr: *const c_void,
    pub get_physical_device_proc_addr: *const c_void,
}

/// The loader puts several into the chain of a `VkInstanceCreateInfo`.
#[repr(C)]
struct LoaderInfo {
    structure_type: vk::StructureType,
    next: *mut c_void,
    function: c_int,
    /// A union, of which this is the member for [`LINK_INFO`].
    link: *mut Link,
}

#[repr(C)]
struct Link {
    next: *mut Link,
    get_instance_proc_addr: Option<vk::PFN_vkGetInstanceProcAddr>,
}

/// Gives the way to the next layer's functions, and moves the loader's list on to that layer.
///
/// # Safety
/// `info` is what the loader has passed to a layer's `vkCreateInstance`.
pub unsafe fn advance(info: &vk::InstanceCreateInfo) -> Option<vk::PFN_vkGetInstanceProcAddr> {
    let mut entry = info.p_next.cast::<vk::BaseInStructure>();
    // SAFETY: each entry of a chain starts as a `BaseInStructure` does, and its type says what
    // follows. The loader's own entries are writable, and every layer is to move the list on.
    unsafe {
        while !entry.is_null() {
            let loaders = entry.cast::<LoaderInfo>().cast_mut();
            let is_loaders = (*entry).s_type == vk::StructureType::LOADER_INSTANCE_CREATE_INFO;
            if is_loaders && (*loaders).function == LINK_INFO {
                let link = (*loaders).link.as_ref()?;
                (*loaders).link = link.next;
                return link.get_instance_proc_addr;
            }
            entry = (*entry).p_next;
        }
    }
    None
}
