//! The two lists that we change: of physical devices, and of their groups.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use ash::vk;

use super::instance::{Instance, Steering, whole_list};
use crate::reentry::protected;

type Group = vk::PhysicalDeviceGroupProperties<'static>;

/// Of devices on a machine. A longer list takes another call.
pub const USUAL_MOST: u32 = 32;

/// # Safety
/// As `vkEnumeratePhysicalDevices`.
pub unsafe extern "system" fn devices(
    handle: vk::Instance,
    count: *mut u32,
    buffer: *mut vk::PhysicalDevice,
) -> vk::Result {
    let list = |steering: &Steering| {
        // SAFETY: the instance is the caller's, and `whole_list` passes a buffer of `count` items.
        let all = whole_list(USUAL_MOST, |count, items| unsafe {
            (steering.enumerate_devices)(handle, count, items)
        })?;
        // SAFETY: the next layer has just listed them.
        Ok(unsafe { steering.choose(&all) })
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

/// `KHR` says that the program called the extension's form of it.
///
/// # Safety
/// As `vkEnumeratePhysicalDeviceGroups`.
pub unsafe extern "system" fn groups<const KHR: bool>(
    handle: vk::Instance,
    count: *mut u32,
    buffer: *mut Group,
) -> vk::Result {
    let list = |steering: &Steering| {
        let next = if KHR { steering.enumerate_groups_khr } else { steering.enumerate_groups };
        let next = next.ok_or(vk::Result::ERROR_INITIALIZATION_FAILED)?;
        // SAFETY: the instance is the caller's, and `whole_list` passes a buffer of `count` items.
        let all: Vec<Group> =
            whole_list(USUAL_MOST, |count, items| unsafe { next(handle, count, items) })?;
        let mut seen = BTreeSet::new();
        let mut devices: Vec<vk::PhysicalDevice> = all.iter().flat_map(members).copied().collect();
        devices.retain(|&device| seen.insert(device));
        // SAFETY: the next layer has just listed them.
        Ok(trimmed(&all, &unsafe { steering.choose(&devices) }))
    };
    // The start of each structure, with its chain, is the caller's.
    let fill = |place: *mut Group, group: Group| {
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

fn members(group: &Group) -> &[vk::PhysicalDevice] {
    &group.physical_devices[..vk::MAX_DEVICE_GROUP_SIZE.min(group.physical_device_count as usize)]
}

/// The groups with just their `visible` devices, in the order of those.
fn trimmed(groups: &[Group], visible: &[vk::PhysicalDevice]) -> Vec<Group> {
    let mut kept = Vec::new();
    for group in groups {
        let mut trimmed = Group::default();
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

/// Answers with a count, or with as many items as fit.
///
/// # Safety
/// `handle` is an instance that exists. `count` is writable, and `buffer` is NULL or has that many
/// items.
unsafe fn reply<T>(
    handle: vk::Instance,
    count: *mut u32,
    buffer: *mut T,
    list: impl Fn(&Steering) -> Result<Vec<T>, vk::Result>,
    fill: impl Fn(*mut T, T),
) -> vk::Result {
    let make = || {
        // SAFETY: the instance exists.
        let instance = unsafe { Instance::find(handle) };
        let steering = instance.as_ref().and_then(|instance| instance.steering.as_ref());
        list(steering.ok_or(vk::Result::ERROR_INITIALIZATION_FAILED)?)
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
