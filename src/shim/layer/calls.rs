//! The calls that pass through the layer, in a numbered copy for each loader.

use std::ffi::{CStr, c_char, c_void};

use super::{LENGTH, Layer};
use crate::cl::sys::*;
use crate::cl::{Handle, Table, check, guard, slot};
use crate::shim::{extensions, icd};

/// The loader fills the slots that we leave NULL with the next table's functions.
pub(super) fn table<const N: usize>(is_disabled: bool) -> Table {
    let always = [
        slot!(clGetPlatformIDs).holding(get_platform_ids::<N>),
        slot!(clGetExtensionFunctionAddress).holding(get_address::<N>),
    ];
    let for_the_default_platform = [
        slot!(clGetPlatformInfo).holding(get_platform_info::<N>),
        slot!(clGetDeviceIDs).holding(get_device_ids::<N>),
        slot!(clCreateContextFromType).holding(create_context_from_type::<N>),
        slot!(clGetExtensionFunctionAddressForPlatform).holding(get_address_for_platform::<N>),
    ];
    Table::leak(
        LENGTH,
        always.into_iter().chain(for_the_default_platform.into_iter().filter(|_| !is_disabled)),
    )
}

unsafe extern "C" fn get_platform_ids<const N: usize>(
    room: cl_uint,
    list: *mut cl_platform_id,
    count: *mut cl_uint,
) -> cl_int {
    // SAFETY: the caller keeps the rules of clGetPlatformIDs.
    guard::status(|| unsafe {
        icd::list_platforms(Layer::numbered(N)?.listed(), room, list, count)
    })
}

unsafe extern "C" fn get_platform_info<const N: usize>(
    platform: cl_platform_id,
    query: cl_uint,
    room: usize,
    value: *mut c_void,
    size: *mut usize,
) -> cl_int {
    guard::status(|| {
        let layer = Layer::numbered(N)?;
        // SAFETY: the arguments are the caller's.
        check(unsafe {
            (layer.next.get_platform_info)(layer.or_default(platform)?, query, room, value, size)
        })
    })
}

/// Only chooses where to jump, as it is on the path of every `clGetDeviceIDs`.
unsafe extern "C" fn get_device_ids<const N: usize>(
    platform: cl_platform_id,
    types: cl_device_type,
    room: cl_uint,
    list: *mut cl_device_id,
    count: *mut cl_uint,
) -> cl_int {
    // SAFETY: the arguments are the caller's.
    unsafe {
        match Layer::numbered(N) {
            Ok(layer) if platform.is_null() => default_device_ids(layer, types, room, list, count),
            Ok(layer) => (layer.next.get_device_ids)(platform, types, room, list, count),
            Err(error) => error,
        }
    }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn default_device_ids(
    layer: &Layer,
    types: cl_device_type,
    room: cl_uint,
    list: *mut cl_device_id,
    count: *mut cl_uint,
) -> cl_int {
    guard::status(|| {
        let platform = layer.or_default(std::ptr::null_mut())?;
        // SAFETY: the arguments are the caller's.
        check(unsafe { (layer.next.get_device_ids)(platform, types, room, list, count) })
    })
}

unsafe extern "C" fn create_context_from_type<const N: usize>(
    properties: *const cl_context_properties,
    types: cl_device_type,
    notify: Notify,
    user_data: *mut c_void,
    error_code: *mut cl_int,
) -> cl_context {
    // SAFETY: the arguments are the caller's, and the default platform is a driver's.
    unsafe {
        guard::object(error_code, || {
            let layer = Layer::numbered(N)?;
            if !properties.is_null() {
                return Ok((layer.next.create_context_from_type)(
                    properties, types, notify, user_data, error_code,
                ));
            }
            // Straight to the table, as the loader would go: properties of our making would
            // show in CL_CONTEXT_PROPERTIES.
            let table = Table::of(Handle(layer.or_default(std::ptr::null_mut())?));
            let create = table
                .and_then(|table| table.get(slot!(clCreateContextFromType)))
                .ok_or(CL_INVALID_PLATFORM)?;
            Ok(create(properties, types, notify, user_data, error_code))
        })
    }
}

/// ocl-icd reads freed memory here for the last vendor's functions, if we came before that vendor.
unsafe extern "C" fn get_address<const N: usize>(name: *const c_char) -> *mut c_void {
    guard::address(|| {
        let Some(layer) = Layer::numbered(N).ok().filter(|_| !name.is_null()) else {
            return std::ptr::null_mut();
        };
        // SAFETY: the caller passes a C string.
        unsafe {
            extensions::vendor_function(CStr::from_ptr(name), &|platform| {
                layer.found.contains(&platform)
            })
            .unwrap_or_else(|| (layer.next.get_address)(name))
        }
    })
}

unsafe extern "C" fn get_address_for_platform<const N: usize>(
    platform: cl_platform_id,
    name: *const c_char,
) -> *mut c_void {
    guard::address(|| match Layer::numbered(N) {
        // SAFETY: the arguments are the caller's.
        Ok(layer) => unsafe {
            (layer.next.get_address_for_platform)(
                layer.or_default(platform).unwrap_or(platform),
                name,
            )
        },
        Err(_) => std::ptr::null_mut(),
    })
}
