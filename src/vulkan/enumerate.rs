//! Our `vkEnumeratePhysicalDevices` and `vkEnumeratePhysicalDeviceGroups`, and each instance's state.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, c_void};
use std::mem::transmute_copy;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use ash::vk::{self, Handle};
use once_cell::race::OnceBox;

use super::select;
use crate::config::load::{self, Settings};
use crate::gpu::{Hardware, Kind, PciAddress, PciId, Topology, Uuid};
use crate::policy::Machine;
use crate::policy::graphics::{self, VulkanDevice};
use crate::sys::sync::{Locked, protected};

type DeviceGroup = vk::PhysicalDeviceGroupProperties<'static>;

/// How many devices we make room for at first. A longer list takes another call.
pub const INITIAL_CAPACITY: u32 = 32;

/// Lists the visible physical devices, in the order of the rules.
///
/// # Safety
/// As `vkEnumeratePhysicalDevices`.
pub unsafe extern "system" fn devices(
    handle: vk::Instance,
    count: *mut u32,
    buffer: *mut vk::PhysicalDevice,
) -> vk::Result {
    let list = |enumerator: &Enumerator| {
        // SAFETY: the instance is the caller's, and `enumerate_all` passes a buffer of `count` items.
        let all = enumerate_all(INITIAL_CAPACITY, |count, items| unsafe {
            (enumerator.enumerate_devices)(handle, count, items)
        })?;
        // SAFETY: the next layer has just listed them.
        Ok(unsafe { enumerator.visible(&all) })
    };
    // SAFETY: the arguments are the caller's, and `reply` passes a place within the buffer.
    let status = unsafe { reply(handle, count, buffer, list, |place, device| place.write(device)) };
    // SAFETY: after a success, `reply` has written the count.
    if status == vk::Result::SUCCESS && unsafe { *count } == 0 {
        // The loader's own answer on a machine with no device. Mesa's layer crashes on an empty list.
        return vk::Result::ERROR_INITIALIZATION_FAILED;
    }
    status
}

/// Lists the device groups, without hidden devices. `KHR` selects the extension's form of the call.
///
/// # Safety
/// As `vkEnumeratePhysicalDeviceGroups`.
pub unsafe extern "system" fn groups<const KHR: bool>(
    handle: vk::Instance,
    count: *mut u32,
    buffer: *mut DeviceGroup,
) -> vk::Result {
    let list = |enumerator: &Enumerator| {
        let next = if KHR { enumerator.enumerate_groups_khr } else { enumerator.enumerate_groups };
        let next = next.ok_or(vk::Result::ERROR_INITIALIZATION_FAILED)?;
        // SAFETY: the instance is the caller's, and `enumerate_all` passes a buffer of `count` items.
        let all: Vec<DeviceGroup> =
            enumerate_all(INITIAL_CAPACITY, |count, items| unsafe { next(handle, count, items) })?;
        let mut seen = BTreeSet::new();
        let mut devices: Vec<vk::PhysicalDevice> = all.iter().flat_map(members).copied().collect();
        devices.retain(|&device| seen.insert(device));
        // SAFETY: the next layer has just listed them.
        Ok(visible_groups(&all, &unsafe { enumerator.visible(&devices) }))
    };
    // Leave `sType` and `pNext` as the caller set them.
    let fill = |place: *mut DeviceGroup, group: DeviceGroup| {
        // SAFETY: `reply` passes a place within the caller's buffer.
        unsafe {
            (*place).physical_device_count = group.physical_device_count;
            (*place).physical_devices = group.physical_devices;
            (*place).subset_allocation = group.subset_allocation;
        }
    };
    // SAFETY: the arguments are the caller's.
    unsafe { reply(handle, count, buffer, list, fill) }
}

fn members(group: &DeviceGroup) -> &[vk::PhysicalDevice] {
    &group.physical_devices[..vk::MAX_DEVICE_GROUP_SIZE.min(group.physical_device_count as usize)]
}

/// The groups with just their `visible` devices, in the order of those.
fn visible_groups(groups: &[DeviceGroup], visible: &[vk::PhysicalDevice]) -> Vec<DeviceGroup> {
    let mut kept = Vec::new();
    for group in groups {
        let mut trimmed = DeviceGroup::default();
        for &device in visible.iter().filter(|device| members(group).contains(device)) {
            trimmed.physical_devices[trimmed.physical_device_count as usize] = device;
            trimmed.physical_device_count += 1;
        }
        // The specification forbids it for a group of one.
        if trimmed.physical_device_count > 1 {
            trimmed.subset_allocation = group.subset_allocation;
        }
        kept.extend((trimmed.physical_device_count > 0).then_some(trimmed));
    }
    kept.sort_by_key(|group| {
        visible.iter().position(|&device| device == group.physical_devices[0])
    });
    kept
}

/// Answers an enumeration from the result of `list`: with a count, or with as many items as fit.
///
/// # Safety
/// `handle` is an instance that exists. `count` is writable, and `buffer` is NULL or has that many
/// items.
unsafe fn reply<T>(
    handle: vk::Instance,
    count: *mut u32,
    buffer: *mut T,
    list: impl Fn(&Enumerator) -> Result<Vec<T>, vk::Result>,
    fill: impl Fn(*mut T, T),
) -> vk::Result {
    let make = || {
        // SAFETY: the instance exists.
        let instance = unsafe { Instance::find(handle) };
        let enumerator = instance.as_ref().and_then(|instance| instance.enumerator.as_ref());
        list(enumerator.ok_or(vk::Result::ERROR_INITIALIZATION_FAILED)?)
    };
    let items = match catch_unwind(AssertUnwindSafe(|| protected(make))) {
        Ok(Ok(items)) => items,
        Ok(Err(error)) => return error,
        Err(_) => return vk::Result::ERROR_OUT_OF_HOST_MEMORY,
    };
    let total = items.len();
    // SAFETY: the caller has put the buffer's size into `count`, and we stay within that.
    unsafe {
        let sent = if buffer.is_null() { total } else { total.min(*count as usize) };
        *count = sent as u32;
        if !buffer.is_null() {
            items
                .into_iter()
                .take(sent)
                .enumerate()
                .for_each(|(at, item)| fill(buffer.add(at), item));
        }
        if sent < total { vk::Result::INCOMPLETE } else { vk::Result::SUCCESS }
    }
}

/// One `VkInstance`, with the next layer's functions for it.
pub struct Instance {
    pub get_proc_addr: vk::PFN_vkGetInstanceProcAddr,
    pub destroy: Option<vk::PFN_vkDestroyInstance>,
    /// `None` for an instance that we leave as it is.
    pub enumerator: Option<Enumerator>,
}

/// All live instances, each with its [`dispatch_key`].
static INSTANCES: Locked<Vec<(usize, Arc<Instance>)>> = Locked::new(Vec::new());

/// The address of the loader's table for an instance. Layers above us may wrap the handle, but every
/// form of it starts with this pointer.
///
/// # Safety
/// `handle` is that of an instance which exists.
unsafe fn dispatch_key(handle: vk::Instance) -> usize {
    // SAFETY: every dispatchable object starts with a pointer to the loader's table.
    unsafe { *(handle.as_raw() as *const *const c_void) }.addr()
}

impl Instance {
    /// # Safety
    /// The layer that `get` belongs to has just created `handle`.
    pub unsafe fn add(handle: vk::Instance, get: vk::PFN_vkGetInstanceProcAddr, is_steered: bool) {
        // SAFETY: the instance exists, and the field has the type of the function that it is given.
        let (key, instance) = unsafe {
            let enumerator = if is_steered { Enumerator::new(handle, get) } else { None };
            let destroy = load_function(get, handle, c"vkDestroyInstance");
            (dispatch_key(handle), Arc::new(Self { get_proc_addr: get, destroy, enumerator }))
        };
        INSTANCES.with(|instances| {
            // A layer above us may have given up an instance without destroying it.
            instances.retain(|&(other, _)| other != key);
            instances.push((key, instance));
        });
    }

    /// # Safety
    /// `handle` is NULL, or that of an instance which exists.
    pub unsafe fn find(handle: vk::Instance) -> Option<Arc<Self>> {
        // SAFETY: it is not NULL.
        let key = (!handle.is_null()).then(|| unsafe { dispatch_key(handle) })?;
        INSTANCES.with(|instances| {
            instances.iter().find(|&&(other, _)| other == key).map(|(_, found)| found.clone())
        })
    }

    pub fn forget(self: &Arc<Self>) {
        INSTANCES.with(|instances| instances.retain(|(_, other)| !Arc::ptr_eq(self, other)));
    }
}

/// Lists and describes an instance's physical devices, through the next layer.
pub struct Enumerator {
    pub enumerate_devices: vk::PFN_vkEnumeratePhysicalDevices,
    enumerate_groups: Option<vk::PFN_vkEnumeratePhysicalDeviceGroups>,
    enumerate_groups_khr: Option<vk::PFN_vkEnumeratePhysicalDeviceGroups>,
    enumerate_extensions: vk::PFN_vkEnumerateDeviceExtensionProperties,
    get_properties: vk::PFN_vkGetPhysicalDeviceProperties,
    get_properties2: Option<vk::PFN_vkGetPhysicalDeviceProperties2>,
    get_memory: vk::PFN_vkGetPhysicalDeviceMemoryProperties,
    machine: OnceBox<Machine>,
    /// Whether each device has `VK_EXT_pci_bus_info`, which is slow to find out.
    has_bus_info: Locked<BTreeMap<vk::PhysicalDevice, bool>>,
}

impl Enumerator {
    /// # Safety
    /// As [`Instance::add`].
    pub unsafe fn new(handle: vk::Instance, get: vk::PFN_vkGetInstanceProcAddr) -> Option<Self> {
        // SAFETY: the instance exists, and each field has the type of the function that it is given.
        unsafe {
            Some(Self {
                enumerate_devices: load_function(get, handle, c"vkEnumeratePhysicalDevices")?,
                enumerate_groups: load_function(get, handle, c"vkEnumeratePhysicalDeviceGroups"),
                enumerate_groups_khr: load_function(
                    get,
                    handle,
                    c"vkEnumeratePhysicalDeviceGroupsKHR",
                ),
                enumerate_extensions: load_function(
                    get,
                    handle,
                    c"vkEnumerateDeviceExtensionProperties",
                )?,
                get_properties: load_function(get, handle, c"vkGetPhysicalDeviceProperties")?,
                get_properties2: load_function(get, handle, c"vkGetPhysicalDeviceProperties2KHR"),
                get_memory: load_function(get, handle, c"vkGetPhysicalDeviceMemoryProperties")?,
                machine: OnceBox::new(),
                has_bus_info: Locked::new(BTreeMap::new()),
            })
        }
    }

    /// The visible ones of these devices, in the order that the program sees.
    ///
    /// # Safety
    /// The next layer has listed them for this instance.
    unsafe fn visible(&self, devices: &[vk::PhysicalDevice]) -> Vec<vk::PhysicalDevice> {
        // The handle of a device that was unplugged may be given to another.
        self.has_bus_info.with(|known| known.retain(|device, _| devices.contains(device)));
        // SAFETY: each is a device of this instance.
        let described: Vec<_> =
            devices.iter().map(|&device| unsafe { self.describe(device) }).collect();
        let Settings { rules, env } = load::get();
        let read = || Hardware::read(env.sysfs(), graphics::needed_detail(rules, env));
        let machine = self.machine.get_or_init(|| Box::new(Machine::new(read(), env)));
        let selection = graphics::select_vulkan_devices(&described, machine, rules);
        select::log_selection(&selection, &described, rules);
        selection.visible.into_iter().map(|number| devices[number]).collect()
    }

    /// Queries what the rules need to know about a device.
    ///
    /// # Safety
    /// `device` is one of this instance.
    pub unsafe fn describe(&self, device: vk::PhysicalDevice) -> VulkanDevice {
        let (mut properties, mut memory) = Default::default();
        // SAFETY: the device is this instance's, and each function fills one structure of that type.
        let (address, uuid) = unsafe {
            (self.get_properties)(device, &mut properties);
            (self.get_memory)(device, &mut memory);
            (self.pci_address(device), self.uuid(device))
        };
        let ids =
            u16::try_from(properties.vendor_id).ok().zip(properties.device_id.try_into().ok());
        let heaps = memory.memory_heaps.iter().take(memory.memory_heap_count as usize);
        let own_heaps = heaps.filter(|heap| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
        VulkanDevice {
            name: properties.device_name_as_c_str().unwrap_or_default().to_string_lossy().into(),
            kind: match properties.device_type {
                vk::PhysicalDeviceType::CPU => Kind::Cpu,
                vk::PhysicalDeviceType::DISCRETE_GPU => Kind::Discrete,
                vk::PhysicalDeviceType::INTEGRATED_GPU => Kind::Integrated,
                _ => Kind::Gpu,
            },
            pci_id: ids.map(|(vendor, device)| PciId { vendor, device }),
            address,
            uuid,
            memory: own_heaps.map(|heap| heap.size).max(),
        }
    }

    /// # Safety
    /// As [`Self::describe`].
    unsafe fn has_bus_info(&self, device: vk::PhysicalDevice) -> bool {
        if let Some(known) = self.has_bus_info.with(|known| known.get(&device).copied()) {
            return known;
        }
        // SAFETY: the device is this instance's, and `enumerate_all` passes a buffer of `count` items.
        let list = |count: &mut u32, items| unsafe {
            (self.enumerate_extensions)(device, std::ptr::null(), count, items)
        };
        let Ok(extensions) = enumerate_all(512, list) else { return false };
        let mut names = extensions.iter().flat_map(|found| found.extension_name_as_c_str());
        let has_it = names.any(|name| name == vk::EXT_PCI_BUS_INFO_NAME);
        self.has_bus_info.with(|known| known.insert(device, has_it));
        has_it
    }

    /// # Safety
    /// As [`Self::describe`].
    unsafe fn pci_address(&self, device: vk::PhysicalDevice) -> Option<PciAddress> {
        // SAFETY: the device is this instance's.
        if !unsafe { self.has_bus_info(device) } {
            return None;
        }
        // A loader that emulates the query leaves this as it is.
        let mut bus =
            vk::PhysicalDevicePCIBusInfoPropertiesEXT { pci_bus: u32::MAX, ..Default::default() };
        let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut bus);
        // SAFETY: the instance has this function's extension, and the device has the chained structure's.
        unsafe { self.get_properties2?(device, &mut properties) };
        let topology = Topology {
            bus: bus.pci_bus.try_into().ok()?,
            device: bus.pci_device.try_into().ok()?,
            function: bus.pci_function.try_into().ok()?,
        };
        Some(PciAddress { domain: bus.pci_domain, topology })
    }

    /// # Safety
    /// As [`Self::describe`].
    unsafe fn uuid(&self, device: vk::PhysicalDevice) -> Option<Uuid> {
        let mut ids = vk::PhysicalDeviceIDProperties::default();
        let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut ids);
        // SAFETY: the instance has the extensions of this function and of the chained structure.
        unsafe { self.get_properties2?(device, &mut properties) };
        (ids.device_uuid != [0; vk::UUID_SIZE]).then_some(Uuid(ids.device_uuid))
    }
}

/// Looks up a function with a `vkGetInstanceProcAddr`.
///
/// # Safety
/// `handle` is an instance of the layer that `get` belongs to, or NULL for a global function. `F`
/// is the type of the function of this name.
pub unsafe fn load_function<F>(
    get: vk::PFN_vkGetInstanceProcAddr,
    handle: vk::Instance,
    name: &CStr,
) -> Option<F> {
    const { assert!(size_of::<F>() == size_of::<vk::PFN_vkVoidFunction>()) };
    // SAFETY: the handle suits `get`, and the caller knows the function's real type.
    unsafe { get(handle, name.as_ptr()).map(|found| transmute_copy(&found)) }
}

/// Calls one of Vulkan's enumeration functions until the list is complete, starting with `capacity`.
///
/// Asking for the count first would cost a second call, in which the loader reads every layer's
/// manifest again.
pub fn enumerate_all<T: Default + Clone>(
    capacity: u32,
    call: impl Fn(&mut u32, *mut T) -> vk::Result,
) -> Result<Vec<T>, vk::Result> {
    let mut items = Vec::new();
    // A driver or a layer that never has enough capacity must not hang the program.
    for mut count in [capacity, capacity * 8, capacity * 64] {
        items = vec![T::default(); count as usize];
        let status = call(&mut count, items.as_mut_ptr());
        items.truncate(count as usize);
        if status != vk::Result::INCOMPLETE {
            return status.result_with_success(items);
        }
    }
    Ok(items)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_that_outgrows_its_room_is_still_whole() {
        let list = enumerate_all(2, |count, _: *mut u8| {
            *count = 20.min(*count);
            if *count < 20 { vk::Result::INCOMPLETE } else { vk::Result::SUCCESS }
        });
        assert_eq!(list.unwrap().len(), 20);
    }
}
