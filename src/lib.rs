//! An OpenCL ICD and layer that orders, hides and truthfully names devices.
//!
//! The library's interface is the C entry points below, and its configuration. The Rust modules
//! are public only for the `clsteer` command, and may change in any release.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_void};

use cl::sys::*;
use shim::{copies, icd, layer};

#[doc(hidden)]
pub mod cl;
#[doc(hidden)]
pub mod driver;
#[doc(hidden)]
pub mod hardware;
#[doc(hidden)]
pub mod host;
#[doc(hidden)]
pub mod identity;
#[doc(hidden)]
pub mod machine;
#[doc(hidden)]
pub mod rules;
mod shim;
mod sort;
#[doc(hidden)]
pub mod text;

/// Tells every copy of clsteer that this library is one too.
#[unsafe(export_name = "clsteer_marker")]
pub static MARKER: u32 = 1;

/// # Safety
/// `name` is NULL or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clGetExtensionFunctionAddress(name: *const c_char) -> *mut c_void {
    // SAFETY: the caller's promise, and the type is this function's.
    unsafe {
        copies::leading::<GetAddress>(c"clGetExtensionFunctionAddress", icd::get_address)(name)
    }
}

/// # Safety
/// As `cl_khr_icd` specifies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clIcdGetPlatformIDsKHR(
    room: cl_uint,
    list: *mut cl_platform_id,
    count: *mut cl_uint,
) -> cl_int {
    // SAFETY: the caller's promise, and the type is this function's.
    unsafe {
        copies::leading::<GetPlatformIds>(c"clIcdGetPlatformIDsKHR", icd::get_platform_ids)(
            room, list, count,
        )
    }
}

/// # Safety
/// As OpenCL specifies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clGetPlatformInfo(
    platform: cl_platform_id,
    query: cl_uint,
    room: usize,
    value: *mut c_void,
    size: *mut usize,
) -> cl_int {
    // SAFETY: the caller's promise, and the type is this function's.
    unsafe {
        copies::leading::<GetInfo>(c"clGetPlatformInfo", icd::get_platform_info)(
            platform, query, room, value, size,
        )
    }
}

/// # Safety
/// As `cl_loader_layers` specifies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clGetLayerInfo(
    query: cl_uint,
    room: usize,
    value: *mut c_void,
    size: *mut usize,
) -> cl_int {
    // SAFETY: the caller's promise.
    unsafe { layer::get_info(query, room, value, size) }
}

/// # Safety
/// As `cl_loader_layers` specifies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clInitLayer(
    next_length: cl_uint,
    next: *const cl_icd_dispatch,
    length: *mut cl_uint,
    table: *mut *const cl_icd_dispatch,
) -> cl_int {
    // SAFETY: the caller's promise, and the type is this function's.
    unsafe {
        copies::leading::<InitLayer>(c"clInitLayer", layer::init)(next_length, next, length, table)
    }
}

/// The newest loaders call only this form. No property is defined yet.
///
/// # Safety
/// As `cl_loader_layers` specifies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clInitLayerWithProperties(
    next_length: cl_uint,
    next: *const cl_icd_dispatch,
    length: *mut cl_uint,
    table: *mut *const cl_icd_dispatch,
    _properties: *const cl_layer_properties,
) -> cl_int {
    // SAFETY: the caller's promise.
    unsafe { clInitLayer(next_length, next, length, table) }
}
