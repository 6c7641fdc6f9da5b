//! The functions that a loader asks of an ICD.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;

use super::adopted::AdoptedPlatform;
use super::{adoption, extensions, platform_list, registry, start};
use crate::opencl::ffi::sys::*;
use crate::opencl::ffi::{InfoReply, ListReply, Platform, PlatformId, guard};
use crate::opencl::loader;
use crate::reentry::unless_reentered;

fn adopted(platform: cl_platform_id) -> Option<&'static AdoptedPlatform> {
    registry::find(PlatformId::of(platform)?)
}

/// # Safety
/// As `clIcdGetPlatformIDsKHR`.
pub unsafe extern "C" fn get_platform_ids(
    num_entries: cl_uint,
    platforms: *mut cl_platform_id,
    num_platforms: *mut cl_uint,
) -> cl_int {
    // SAFETY: cl_khr_icd requires the list to have `num_entries` entries.
    let reply = unsafe { ListReply::from_raw(num_entries, platforms, num_platforms) };
    guard::status(|| {
        let reported = unless_reentered(start::reported_platforms).unwrap_or_default();
        platform_list::send(&reported, reply)
    })
}

/// ocl-icd asks us, not the table, about the platforms that we report.
///
/// # Safety
/// As `clGetPlatformInfo`.
pub unsafe extern "C" fn get_platform_info(
    platform: cl_platform_id,
    param_name: cl_uint,
    param_value_size: usize,
    param_value: *mut c_void,
    param_value_size_ret: *mut usize,
) -> cl_int {
    // SAFETY: OpenCL requires the buffer to have the size that is stated.
    let reply = unsafe { InfoReply::from_raw(param_value_size, param_value, param_value_size_ret) };
    guard::status(|| {
        // The table of an ICD 2.0 driver may be empty, so the function that we know comes first.
        if let Some(adopted) = adopted(platform) {
            return adopted.platform.info(param_name, reply);
        }
        let id = PlatformId::of(platform).ok_or(CL_INVALID_PLATFORM)?;
        // SAFETY: OpenCL requires the handle to be a platform.
        unsafe { Platform::info_through_table(id, param_name, reply) }
    })
}

/// # Safety
/// `func_name` is NULL or a C string.
pub unsafe extern "C" fn get_address(func_name: *const c_char) -> *mut c_void {
    if func_name.is_null() {
        return null_mut();
    }
    // SAFETY: the name is not NULL, so it is a C string.
    let name = unsafe { CStr::from_ptr(func_name) };
    loader::note_lookup(name);
    guard::address(|| match name.to_bytes() {
        b"clIcdGetPlatformIDsKHR" => get_platform_ids as GetPlatformIds as *mut c_void,
        b"clGetPlatformInfo" => get_platform_info as GetInfo as *mut c_void,
        b"clIcdGetFunctionAddressForPlatformKHR" => {
            get_function_address as GetAddressForPlatform as *mut c_void
        }
        b"clIcdSetPlatformDispatchDataKHR" => set_dispatch_data as SetDispatchData as *mut c_void,
        _ => extensions::vendor_function(name, &registry::platforms()).unwrap_or(null_mut()),
    })
}

/// ICD 2.0's look-up, from which the loader builds its table for a tagged platform that we report.
unsafe extern "C" fn get_function_address(
    platform: cl_platform_id,
    func_name: *const c_char,
) -> *mut c_void {
    if func_name.is_null() {
        return null_mut();
    }
    // SAFETY: the name is not NULL, so it is a C string.
    let name = unsafe { CStr::from_ptr(func_name) };
    guard::address(|| match adopted(platform) {
        Some(adopted) => adoption::function_for_loader(adopted, name),
        None => null_mut(),
    })
}

unsafe extern "C" fn set_dispatch_data(
    platform: cl_platform_id,
    dispatch_data: *mut c_void,
) -> cl_int {
    guard::status(|| {
        let adopted = adopted(platform).ok_or(CL_INVALID_PLATFORM)?;
        // SAFETY: only a loader calls this, with its own data for the platform.
        unsafe { adopted.platform.set_dispatch_data(dispatch_data) }
    })
}
