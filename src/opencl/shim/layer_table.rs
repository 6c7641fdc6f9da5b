//! The calls that pass through the layer, in a numbered copy for each loader.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;

use super::adopted::Steering;
use super::layer_chain::{Link, MOST_LOADERS, TABLE_LENGTH};
use super::{context, extensions, platform_list, registry};
use crate::opencl::ffi::sys::*;
use crate::opencl::ffi::{ContextCall, ListReply, Table, check, guard, slot};

/// The layer's table for the link of this number.
pub fn numbered(number: usize, is_disabled: bool) -> *const cl_icd_dispatch {
    static COPIES: [fn(bool) -> *const cl_icd_dispatch; MOST_LOADERS] =
        [table::<0>, table::<1>, table::<2>, table::<3>, table::<4>, table::<5>];
    COPIES[number](is_disabled)
}

/// The loader fills the slots that we leave NULL with the next table's functions.
fn table<const N: usize>(is_disabled: bool) -> *const cl_icd_dispatch {
    let mut functions = vec![
        slot!(clGetPlatformIDs).holding(get_platform_ids::<N>),
        slot!(clGetExtensionFunctionAddress).holding(get_address::<N>),
    ];
    if !is_disabled {
        // These only put our default platform in the place of NULL.
        functions.extend([
            slot!(clGetPlatformInfo).holding(get_platform_info::<N>),
            slot!(clGetDeviceIDs).holding(get_device_ids::<N>),
            slot!(clCreateContextFromType).holding(create_context_from_type::<N>),
            slot!(clGetExtensionFunctionAddressForPlatform).holding(get_address_for_platform::<N>),
        ]);
    }
    Table::leak(TABLE_LENGTH, functions)
}

unsafe extern "C" fn get_platform_ids<const N: usize>(
    num_entries: cl_uint,
    platforms: *mut cl_platform_id,
    num_platforms: *mut cl_uint,
) -> cl_int {
    // SAFETY: OpenCL requires the list to have `num_entries` entries.
    let reply = unsafe { ListReply::from_raw(num_entries, platforms, num_platforms) };
    guard::status(|| platform_list::send(Link::numbered(N).listed(), reply))
}

unsafe extern "C" fn get_platform_info<const N: usize>(
    platform: cl_platform_id,
    param_name: cl_uint,
    param_value_size: usize,
    param_value: *mut c_void,
    param_value_size_ret: *mut usize,
) -> cl_int {
    guard::status(|| {
        let link = Link::numbered(N);
        let (next, platform) = (link.next.get_platform_info, link.or_default(platform)?);
        // SAFETY: the next layer gets the same arguments, or one of its own platforms for NULL.
        check(unsafe {
            next(platform, param_name, param_value_size, param_value, param_value_size_ret)
        })
    })
}

unsafe extern "C" fn get_device_ids<const N: usize>(
    platform: cl_platform_id,
    device_type: cl_device_type,
    num_entries: cl_uint,
    devices: *mut cl_device_id,
    num_devices: *mut cl_uint,
) -> cl_int {
    // SAFETY: both functions get the same arguments. Passing a call on cannot panic.
    unsafe {
        let next = match Link::stored(N) {
            Some(link) if !platform.is_null() => link.next.get_device_ids,
            _ => get_default_device_ids::<N>,
        };
        next(platform, device_type, num_entries, devices, num_devices)
    }
}

/// Apart, so that the usual call is only a jump.
#[cold]
#[inline(never)]
unsafe extern "C" fn get_default_device_ids<const N: usize>(
    platform: cl_platform_id,
    device_type: cl_device_type,
    num_entries: cl_uint,
    devices: *mut cl_device_id,
    num_devices: *mut cl_uint,
) -> cl_int {
    guard::status(|| {
        let link = Link::numbered(N);
        let (next, platform) = (link.next.get_device_ids, link.or_default(platform)?);
        // SAFETY: the next layer gets the same arguments, or one of its own platforms for NULL.
        check(unsafe { next(platform, device_type, num_entries, devices, num_devices) })
    })
}

unsafe extern "C" fn create_context_from_type<const N: usize>(
    properties: *const cl_context_properties,
    device_type: cl_device_type,
    pfn_notify: Notify,
    user_data: *mut c_void,
    errcode_ret: *mut cl_int,
) -> cl_context {
    // SAFETY: the next layer gets the same arguments. With no properties they name no platform,
    // and so are valid for any driver. OpenCL requires `errcode_ret` to be NULL or writable.
    unsafe {
        guard::object(errcode_ret, || {
            let link = Link::numbered(N);
            if !properties.is_null() {
                let next = link.next.create_context_from_type;
                return Ok(next(properties, device_type, pfn_notify, user_data, errcode_ret));
            }
            // We go straight to the default platform's driver, as the loader would. Properties of
            // our making would show in CL_CONTEXT_PROPERTIES.
            let default = registry::find(link.default_platform()?).ok_or(CL_INVALID_PLATFORM)?;
            let driver = default.platform.functions();
            let call = ContextCall::from_raw(
                driver,
                properties,
                device_type,
                pfn_notify,
                user_data,
                errcode_ret,
            );
            match default.steering {
                Steering::Hooked(number) => context::create_from_type(number, call),
                Steering::ByAnotherCopy | Steering::Untouched => call.forward(),
            }
        })
    }
}

/// ocl-icd reads freed memory here for the last vendor's functions, if we came before that vendor.
unsafe extern "C" fn get_address<const N: usize>(func_name: *const c_char) -> *mut c_void {
    if func_name.is_null() {
        return null_mut();
    }
    guard::address(|| {
        let link = Link::numbered(N);
        let mut platforms = registry::platforms();
        platforms.retain(|adopted| link.found.contains(&adopted.platform.id()));
        // SAFETY: the name is not NULL, so it is a C string, and the next layer gets the same.
        unsafe {
            extensions::vendor_function(CStr::from_ptr(func_name), &platforms)
                .unwrap_or_else(|| (link.next.get_address)(func_name))
        }
    })
}

unsafe extern "C" fn get_address_for_platform<const N: usize>(
    platform: cl_platform_id,
    func_name: *const c_char,
) -> *mut c_void {
    guard::address(|| {
        let link = Link::numbered(N);
        let platform = link.or_default(platform).unwrap_or(platform);
        // SAFETY: the next layer gets the same arguments, or one of its own platforms for NULL.
        unsafe { (link.next.get_address_for_platform)(platform, func_name) }
    })
}
