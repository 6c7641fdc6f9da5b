//! The bodies of our two calls that reach devices through context properties.

#![forbid(unsafe_code)]

use super::registry::{self, REGISTRY, Registry};
use super::served::{ServedPlatform, is_valid_type};
use crate::opencl::ffi::sys::*;
use crate::opencl::ffi::{ContextCall, Device, DeviceId, GlInfoCall, InfoReply, Result};

/// No driver's `clCreateContextFromType` asks its table for devices, so we rebuild it on
/// `clCreateContext`.
pub fn create_from_type(number: usize, call: ContextCall) -> Result<cl_context> {
    let Some(served) = registry::served(number) else { return call.forward() };
    let platform = served.platform(call.platform())?;
    if platform.is_amd && call.wants_offline_devices() {
        REGISTRY.with(Registry::note_offline_context);
        return call.forward();
    }
    let device_type = call.device_type;
    // Where we change nothing, the driver may know better, as about which GPUs share with OpenGL.
    let wants_default =
        device_type != CL_DEVICE_TYPE_ALL && device_type & CL_DEVICE_TYPE_DEFAULT != 0;
    if platform.is_unchanged && !wants_default {
        return call.forward();
    }

    let mut devices = platform.visible_of_type(device_type).to_vec();
    if devices.is_empty() {
        return refuse(platform, call);
    }
    devices.retain(|device| device.value::<u32>(CL_DEVICE_AVAILABLE) != Some(0));
    if devices.is_empty() {
        return Err(CL_DEVICE_NOT_AVAILABLE);
    }
    call.create_with(&devices)
}

/// Fails as the driver would if it had no device of the type.
fn refuse(platform: &ServedPlatform, mut call: ContextCall) -> Result<cl_context> {
    if platform.is_amd && platform.not_found == CL_DEVICE_NOT_FOUND {
        // AMD's runtime checks the properties first. No device has this type, so it makes nothing.
        call.device_type = 0;
        return call.forward();
    }
    if is_valid_type(call.device_type) {
        return Err(platform.not_found);
    }
    let drivers_verdict = platform.adopted.platform.devices(call.device_type).err();
    Err(drivers_verdict.unwrap_or(CL_INVALID_DEVICE_TYPE))
}

/// Visible devices only. For a hidden one it is success and size 0, never a substitute.
pub fn get_gl_info(number: usize, call: &GlInfoCall, mut reply: InfoReply) -> Result {
    let Some(served) = registry::served(number) else { return call.forward(reply) };
    let platform = served.platform(call.platform())?;
    let gives_devices = matches!(
        call.param_name,
        CL_CURRENT_DEVICE_FOR_GL_CONTEXT_KHR | CL_DEVICES_FOR_GL_CONTEXT_KHR
    );
    if platform.is_unchanged || !gives_devices {
        return call.forward(reply);
    }
    let offered = call.offered_devices()?;
    if offered.is_empty() {
        return call.forward(reply);
    }
    let shown: Vec<DeviceId> =
        platform.visible().map(Device::id).filter(|id| offered.contains(id)).collect();
    if shown.is_empty() && reply.capacity() >= size_of::<cl_device_id>() {
        // A program that ignores the size must not find a stale handle.
        reply.write_start_of(&0_usize.to_ne_bytes());
    }
    reply.send(&DeviceId::to_bytes(&shown))
}
