//! The routes to a device that go through context properties.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::served::{Served, ServedPlatform, is_valid_type};
use crate::cl::sys::*;
use crate::cl::{Error, Handle, Reply, ask_bytes, ask_handles, ask_value, check, handle_bytes};

/// # Safety
/// `properties` is NULL, or pairs of key and value and then a zero.
unsafe fn property(
    properties: *const cl_context_properties,
    key: cl_context_properties,
) -> Option<cl_context_properties> {
    let mut pair = properties;
    // SAFETY: the caller's promise; we stop at the zero.
    unsafe {
        while pair.as_ref().is_some_and(|&name| name != 0) {
            if *pair == key {
                return Some(*pair.add(1));
            }
            pair = pair.add(2);
        }
    }
    None
}

/// # Safety
/// As [`property`].
unsafe fn platform_in(
    served: &Served,
    properties: *const cl_context_properties,
) -> Result<&ServedPlatform, Error> {
    // SAFETY: the caller's promise.
    let named = unsafe { property(properties, CL_CONTEXT_PLATFORM as cl_context_properties) };
    served.platform(Handle(named.unwrap_or(0) as *mut c_void))
}

/// No driver's `clCreateContextFromType` asks its table for devices, so we rebuild it on
/// `clCreateContext`.
///
/// # Safety
/// As `clCreateContextFromType`.
pub unsafe fn from_type(
    served: &Served,
    properties: *const cl_context_properties,
    types: cl_device_type,
    notify: Notify,
    user_data: *mut c_void,
    error_code: *mut cl_int,
) -> Result<cl_context, Error> {
    // SAFETY: the caller's promise.
    let (platform, offline) = unsafe {
        (platform_in(served, properties)?, property(properties, CL_CONTEXT_OFFLINE_DEVICES_AMD))
    };
    if !is_valid_type(types) {
        return Err(CL_INVALID_DEVICE_TYPE);
    }
    let wants_offline_devices = platform.is_amd && offline.is_some_and(|value| value != 0);
    let wants_default = types != CL_DEVICE_TYPE_ALL && types & CL_DEVICE_TYPE_DEFAULT != 0;
    // Where we change nothing, the driver may know better, as about which GPUs share with OpenGL.
    if wants_offline_devices || (platform.is_as_found && !wants_default) {
        let original = served.calls.create_context_from_type.ok_or(CL_INVALID_OPERATION)?;
        // SAFETY: the arguments are the caller's.
        return Ok(unsafe { original(properties, types, notify, user_data, error_code) });
    }
    // "CL_INVALID_VALUE if pfn_notify is NULL but user_data is not NULL."
    if notify.is_none() && !user_data.is_null() {
        return Err(CL_INVALID_VALUE);
    }
    let mut devices: Vec<Handle> = platform.devices(types).collect();
    if devices.is_empty() {
        return Err(platform.none_of(types));
    }
    // "CL_DEVICE_NOT_AVAILABLE if no devices that match device_type are currently available."
    devices.retain(|device| {
        // SAFETY: the device is the driver's, and `ask_value` passes the room that it states.
        let ask = |room, value, size| unsafe {
            (served.calls.get_device_info)(device.0, CL_DEVICE_AVAILABLE, room, value, size)
        };
        ask_value::<u32>(ask) != Some(0)
    });
    if devices.is_empty() {
        return Err(CL_DEVICE_NOT_AVAILABLE);
    }
    let create = served.calls.create_context.ok_or(CL_INVALID_OPERATION)?;
    // SAFETY: the list is as long as we say, and the other arguments are the caller's.
    Ok(unsafe {
        create(
            properties,
            devices.len() as cl_uint,
            devices.as_ptr().cast(),
            notify,
            user_data,
            error_code,
        )
    })
}

/// Visible devices only. For a hidden one it is success and size 0, never a substitute.
///
/// # Safety
/// As `clGetGLContextInfoKHR`, of which `original` is the driver's.
pub unsafe fn gl_info(
    served: &Served,
    original: GetGlContextInfo,
    properties: *const cl_context_properties,
    query: cl_uint,
    room: usize,
    value: *mut c_void,
    size: *mut usize,
) -> Result<(), Error> {
    // SAFETY: the properties are the caller's, and so is the room unless `ask_…` states its own.
    let ask = |room, value, size| unsafe { original(properties, query, room, value, size) };
    // SAFETY: the caller's promise.
    let (platform, reply) =
        unsafe { (platform_in(served, properties)?, Reply::new(room, value, size)) };
    let most = match query {
        _ if platform.is_as_found => return check(ask(room, value, size)),
        CL_CURRENT_DEVICE_FOR_GL_CONTEXT_KHR => 1,
        CL_DEVICES_FOR_GL_CONTEXT_KHR => ask_bytes(ask)?.len() / size_of::<Handle>(),
        _ => return check(ask(room, value, size)),
    };
    let offered = ask_handles(most, ask)?;
    let shown: Vec<Handle> = platform.visible().filter(|device| offered.contains(device)).collect();
    if shown.is_empty() && room >= size_of::<Handle>() {
        // A program that ignores the size must not find a stale handle.
        reply.send(&handle_bytes(&[Handle(null_mut())]))?;
    }
    reply.send(&handle_bytes(&shown))
}
