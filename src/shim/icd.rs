//! The functions that a loader asks of an ICD.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;

use super::registry::Registry;
use super::{extensions, icd2, start};
use crate::cl::sys::*;
use crate::cl::{Error, Handle, Table, check, fill_list, guard, slot};

/// Answers a request for the platform list.
///
/// # Safety
/// As `clGetPlatformIDs`.
pub(super) unsafe fn list_platforms(
    platforms: &[Handle],
    room: cl_uint,
    list: *mut cl_platform_id,
    count: *mut cl_uint,
) -> Result<(), Error> {
    // SAFETY: the caller's promise.
    match unsafe { fill_list(platforms.iter().copied(), room, list, count) }? {
        0 => Err(CL_PLATFORM_NOT_FOUND_KHR),
        _ => Ok(()),
    }
}

/// # Safety
/// As `clIcdGetPlatformIDsKHR`.
pub unsafe extern "C" fn get_platform_ids(
    room: cl_uint,
    list: *mut cl_platform_id,
    count: *mut cl_uint,
) -> cl_int {
    guard::status(|| {
        let platforms = Registry::with(start::reported_platforms).unwrap_or_default();
        // SAFETY: the caller's promise.
        unsafe { list_platforms(&platforms, room, list, count) }
    })
}

/// ocl-icd asks us, not the table, about the platforms that we report.
///
/// # Safety
/// As `clGetPlatformInfo`.
pub unsafe extern "C" fn get_platform_info(
    platform: cl_platform_id,
    query: cl_uint,
    room: usize,
    value: *mut c_void,
    size: *mut usize,
) -> cl_int {
    guard::status(|| {
        // An ICD 2.0 driver's slot may be empty.
        let known = Registry::with(|registry| {
            Some(registry.platform(Handle(platform))?.calls.get_platform_info)
        })
        .flatten();
        // SAFETY: the caller passes NULL or a platform, whose table has this slot.
        unsafe {
            let get_info =
                known.or_else(|| Table::of(Handle(platform))?.get(slot!(clGetPlatformInfo)));
            check(get_info.ok_or(CL_INVALID_PLATFORM)?(platform, query, room, value, size))
        }
    })
}

/// # Safety
/// `name` is NULL or a C string.
pub unsafe extern "C" fn get_address(name: *const c_char) -> *mut c_void {
    guard::address(|| {
        if name.is_null() {
            return null_mut();
        }
        // SAFETY: the caller's promise.
        let name = unsafe { CStr::from_ptr(name) };
        match name.to_bytes() {
            b"clIcdGetPlatformIDsKHR" => get_platform_ids as GetPlatformIds as *mut c_void,
            b"clGetPlatformInfo" => get_platform_info as GetInfo as *mut c_void,
            b"clIcdGetFunctionAddressForPlatformKHR" => {
                icd2::get_function_address as GetAddressForPlatform as *mut c_void
            }
            b"clIcdSetPlatformDispatchDataKHR" => {
                icd2::set_dispatch_data as SetDispatchData as *mut c_void
            }
            _ => extensions::vendor_function(name, &|_| true).unwrap_or(null_mut()),
        }
    })
}
