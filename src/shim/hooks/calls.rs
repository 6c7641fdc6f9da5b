//! What the numbered hooks jump to. Each takes an OpenCL call's arguments, under that call's rules,
//! and the table's number or what it serves.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;

use super::{HOOKED, POOL, original, served};
use crate::cl::sys::*;
use crate::cl::{Handle, Reply, check, fill_list, guard, slot};
use crate::shim::answers::{Answers, is_steered};
use crate::shim::context;
use crate::shim::registry::Registry;
use crate::shim::served::Served;

#[inline(never)]
pub(super) unsafe extern "C" fn serve_device_ids(
    platform: cl_platform_id,
    types: cl_device_type,
    room: cl_uint,
    list: *mut cl_device_id,
    count: *mut cl_uint,
    served: &Served,
) -> cl_int {
    guard::status(|| {
        let platform = served.platform(Handle(platform))?;
        // SAFETY: the caller keeps the rules of clGetDeviceIDs.
        match unsafe { fill_list(platform.devices(types), room, list, count) }? {
            0 => Err(platform.none_of(types)),
            _ => Ok(()),
        }
    })
}

#[cold]
#[inline(never)]
pub(super) unsafe extern "C" fn first_device_ids(
    platform: cl_platform_id,
    types: cl_device_type,
    room: cl_uint,
    list: *mut cl_device_id,
    count: *mut cl_uint,
    number: usize,
) -> cl_int {
    guard::status(|| {
        let only_counts = list.is_null() && !count.is_null();
        let rank = Registry::with(|registry| {
            only_counts.then(|| registry.sort.answer(Handle(platform), types))?
        });
        // SAFETY: the caller keeps the rules of clGetDeviceIDs.
        unsafe {
            if let Some(rank) = rank.flatten() {
                count.write(rank);
                return Ok(());
            }
            check(match served(number) {
                Some(served) => serve_device_ids(platform, types, room, list, count, served),
                None => (original(number)?.get_device_ids)(platform, types, room, list, count),
            })
        }
    })
}

/// For a steered query.
#[inline(never)]
pub(super) unsafe extern "C" fn serve_device_info(
    device: cl_device_id,
    query: cl_uint,
    room: usize,
    value: *mut c_void,
    size: *mut usize,
    served: &Served,
) -> cl_int {
    guard::status(|| {
        // SAFETY: the caller keeps the rules of clGetDeviceInfo.
        unsafe {
            let answers = served
                .answers(Handle(device))
                .or_else(|| ancestors_answers(served, Handle(device)));
            match answers.and_then(|answers| answers.get(query)) {
                Some(answer) => Reply::new(room, value, size).send(answer),
                None => check((served.calls.get_device_info)(device, query, room, value, size)),
            }
        }
    })
}

/// A sub-device follows its parent. An offline device has none, and is left to the driver.
///
/// # Safety
/// The device is the driver's.
#[cold]
unsafe fn ancestors_answers(served: &Served, device: Handle) -> Option<&Answers> {
    const DEEPEST: usize = 16;
    let parent = |child: &Handle| {
        let mut parent = Handle(null_mut());
        // SAFETY: the device is the caller's or a parent of it, and the room is one handle's.
        let status = unsafe {
            (served.calls.get_device_info)(
                child.0,
                CL_DEVICE_PARENT_DEVICE,
                size_of::<Handle>(),
                (&raw mut parent).cast(),
                null_mut(),
            )
        };
        (status == CL_SUCCESS && !parent.0.is_null()).then_some(parent)
    };
    std::iter::successors(parent(&device), parent)
        .take(DEEPEST)
        .find_map(|device| served.answers(device))
}

#[cold]
#[inline(never)]
pub(super) unsafe extern "C" fn first_device_info(
    device: cl_device_id,
    query: cl_uint,
    room: usize,
    value: *mut c_void,
    size: *mut usize,
    number: usize,
) -> cl_int {
    guard::status(|| {
        let served = is_steered(query).then(|| served(number)).flatten();
        // SAFETY: the caller keeps the rules of clGetDeviceInfo.
        check(unsafe {
            match served {
                Some(served) => serve_device_info(device, query, room, value, size, served),
                None => (original(number)?.get_device_info)(device, query, room, value, size),
            }
        })
    })
}

#[inline(never)]
pub(super) unsafe extern "C" fn create_context_from_type(
    number: usize,
    properties: *const cl_context_properties,
    types: cl_device_type,
    notify: Notify,
    user_data: *mut c_void,
    error_code: *mut cl_int,
) -> cl_context {
    // SAFETY: the caller keeps the rules of clCreateContextFromType.
    unsafe {
        guard::object(error_code, || match served(number) {
            Some(served) => {
                context::from_type(served, properties, types, notify, user_data, error_code)
            }
            None => {
                let create =
                    original(number)?.create_context_from_type.ok_or(CL_INVALID_OPERATION)?;
                Ok(create(properties, types, notify, user_data, error_code))
            }
        })
    }
}

#[inline(never)]
pub(super) unsafe extern "C" fn get_gl_context_info(
    number: usize,
    properties: *const cl_context_properties,
    query: cl_uint,
    room: usize,
    value: *mut c_void,
    size: *mut usize,
) -> cl_int {
    guard::status(|| {
        let by_name = HOOKED[number].gl_info_by_name.get().copied();
        let original =
            original(number)?.get_gl_context_info.or(by_name).ok_or(CL_INVALID_OPERATION)?;
        // SAFETY: the caller keeps the rules of clGetGLContextInfoKHR.
        unsafe {
            match served(number) {
                Some(served) => {
                    context::gl_info(served, original, properties, query, room, value, size)
                }
                None => check(original(properties, query, room, value, size)),
            }
        }
    })
}

/// Some loaders let a program have the driver's `clGetGLContextInfoKHR`, which bypasses the table.
#[inline(never)]
pub(super) unsafe extern "C" fn get_address_for_platform(
    number: usize,
    platform: cl_platform_id,
    name: *const c_char,
) -> *mut c_void {
    guard::address(|| {
        let Some(original) = original(number).ok().and_then(|calls| calls.get_address_for_platform)
        else {
            return null_mut();
        };
        let gl_info = slot!(clGetGLContextInfoKHR);
        // SAFETY: the arguments are the caller's, and a function has the type of its name.
        unsafe {
            let address = original(platform, name);
            match function(address) {
                Some(drivers) if !name.is_null() && CStr::from_ptr(name) == gl_info.name => {
                    let ours = gl_info.holding(POOL[number].get_gl_context_info).1;
                    // A driver that looks the name up in its own table finds us.
                    if address != ours {
                        HOOKED[number].gl_info_by_name.get_or_init(|| drivers);
                    }
                    ours
                }
                _ => address,
            }
        }
    })
}
