//! The bodies of our `clGetDeviceIDs` and `clGetDeviceInfo`. `number` is that of the table's hooks.

#![forbid(unsafe_code)]

use super::answers::{Answers, is_steered};
use super::registry::{self, REGISTRY};
use super::served::{ServedPlatform, ServedTable, is_valid_type};
use super::tables::TABLES;
use crate::opencl::ffi::sys::*;
use crate::opencl::ffi::{Device, DeviceIdsCall, InfoReply, ListReply, PlatformId, Result};

/// The usual `clGetDeviceIDs`. `None` leaves the call to [`get_device_ids`].
#[inline(always)]
pub fn send_published_ids(
    number: usize,
    platform: Option<PlatformId>,
    device_type: cl_device_type,
    reply: ListReply,
) -> Option<Result> {
    let platform = TABLES[number].published()?.platform(platform).ok()?;
    if !is_valid_type(device_type) || reply.has_room_but_no_list() {
        return None;
    }
    Some(send_visible(platform, device_type, reply))
}

#[inline(always)]
fn send_visible(
    platform: &ServedPlatform,
    device_type: cl_device_type,
    mut reply: ListReply,
) -> Result {
    let devices = platform.visible_of_type(device_type);
    reply.send(devices)?;
    if devices.is_empty() {
        return Err(platform.not_found);
    }
    if platform.is_amd {
        // AMD's runtime zeroes the rest of the list, and programs look for the first NULL.
        reply.zero_from(devices.len());
    }
    Ok(())
}

#[cold]
pub fn get_device_ids(number: usize, call: &DeviceIdsCall, mut reply: ListReply) -> Result {
    if TABLES[number].published().is_none() && answer_loaders_sort(call, &mut reply) {
        return Ok(());
    }
    let Some(served) = registry::served(number) else { return call.forward(reply) };
    let platform = served.platform(call.platform())?;

    // Drivers differ on these two mistakes, so each gets the driver's own verdict.
    if reply.has_room_but_no_list() && call.try_room_without_list() == Err(CL_INVALID_VALUE) {
        return Err(CL_INVALID_VALUE);
    }
    if !is_valid_type(call.device_type) {
        return refuse_device_type(call, reply);
    }
    send_visible(platform, call.device_type, reply)
}

/// Whether the call is one of ocl-icd's sort, and has its answer.
fn answer_loaders_sort(call: &DeviceIdsCall, reply: &mut ListReply) -> bool {
    let Some(platform) = call.platform() else { return false };
    if !reply.wants_only_the_count() {
        return false;
    }
    let rank = REGISTRY.with(|registry| registry.sort.answer(platform, call.device_type));
    if let Some(rank) = rank {
        reply.send_count(rank);
    }
    rank.is_some()
}

/// The driver is asked only for a count, so a lenient one cannot hand out a hidden device.
fn refuse_device_type(call: &DeviceIdsCall, mut reply: ListReply) -> Result {
    let error = call.forward(ListReply::new(&mut [], &mut 0)).err();
    if error == Some(CL_DEVICE_NOT_FOUND) {
        reply.send::<Device>(&[])?;
    }
    Err(error.unwrap_or(CL_INVALID_DEVICE_TYPE))
}

// The library is built for size, so what every query runs through is inlined by request.
#[inline(always)]
pub fn get_device_info(
    number: usize,
    device: Device,
    param_name: cl_uint,
    reply: InfoReply,
) -> Result {
    if is_steered(param_name) {
        let answers = registry::served(number).and_then(|served| answers_for(served, device));
        if let Some(answers) = answers {
            if let Some(value) = answers.get(param_name) {
                return answers.send(param_name, value, reply);
            }
        }
    }
    device.info(param_name, reply)
}

fn answers_for(served: &ServedTable, device: Device) -> Option<&Answers> {
    served.answers(device.id()).or_else(|| answers_of_ancestor(served, device))
}

/// A sub-device follows its root device. An offline device has none, and is left to the driver.
#[cold]
fn answers_of_ancestor(served: &ServedTable, mut device: Device) -> Option<&Answers> {
    // A faulty driver could make a device its own ancestor.
    const DEEPEST: usize = 16;
    for _ in 0..DEEPEST {
        device = device.parent()?;
        if let Some(answers) = served.answers(device.id()) {
            return Some(answers);
        }
    }
    None
}
