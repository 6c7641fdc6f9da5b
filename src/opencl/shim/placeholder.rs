//! A platform with no devices, for the two situations in which ocl-icd needs us to have one.

use std::ffi::c_void;

use once_cell::race::OnceBox;

use crate::opencl::ffi::sys::*;
use crate::opencl::ffi::{
    InfoReply, ListReply, PlatformId, Result, Table, guard, slot, unsupported,
};

/// The platform object. Like every object it starts with the address of its table.
static PLATFORM: OnceBox<usize> = OnceBox::new();

pub fn id() -> PlatformId {
    let object = PLATFORM.get_or_init(|| {
        let own = [
            slot!(clGetPlatformInfo).holding(get_platform_info),
            slot!(clGetDeviceIDs).holding(get_device_ids),
            slot!(clCreateContextFromType).holding(create_context_from_type),
        ];
        let functions = unsupported::stand_ins().into_iter().chain(own);
        Box::new(Table::leak(Table::length_for((3, 0)), functions).expose_provenance())
    });
    PlatformId::of(std::ptr::from_ref(object).cast_mut().cast()).expect("a reference is not NULL")
}

pub fn is(platform: PlatformId) -> bool {
    PLATFORM.get().is_some() && platform == id()
}

fn info(param_name: cl_uint, mut reply: InfoReply) -> Result {
    reply.send_text(match param_name {
        CL_PLATFORM_NAME => "clsteer (no devices)",
        CL_PLATFORM_VENDOR => "clsteer",
        CL_PLATFORM_VERSION => "OpenCL 1.2 clsteer",
        CL_PLATFORM_PROFILE => "FULL_PROFILE",
        CL_PLATFORM_EXTENSIONS => "cl_khr_icd",
        CL_PLATFORM_ICD_SUFFIX_KHR => "CLSTEER",
        _ => return Err(CL_INVALID_VALUE),
    })
}

unsafe extern "C" fn get_platform_info(
    _: cl_platform_id,
    param_name: cl_uint,
    param_value_size: usize,
    param_value: *mut c_void,
    param_value_size_ret: *mut usize,
) -> cl_int {
    // SAFETY: OpenCL requires the buffer to have the size that is stated.
    let reply = unsafe { InfoReply::from_raw(param_value_size, param_value, param_value_size_ret) };
    guard::status(|| info(param_name, reply))
}

unsafe extern "C" fn get_device_ids(
    _: cl_platform_id,
    _: cl_device_type,
    num_entries: cl_uint,
    devices: *mut cl_device_id,
    num_devices: *mut cl_uint,
) -> cl_int {
    // SAFETY: OpenCL requires the list to have `num_entries` entries.
    let mut reply = unsafe { ListReply::from_raw(num_entries, devices, num_devices) };
    guard::status(|| {
        reply.send::<usize>(&[])?;
        Err(CL_DEVICE_NOT_FOUND)
    })
}

unsafe extern "C" fn create_context_from_type(
    _: *const cl_context_properties,
    _: cl_device_type,
    _: Notify,
    _: *mut c_void,
    errcode_ret: *mut cl_int,
) -> cl_context {
    // SAFETY: OpenCL requires `errcode_ret` to be NULL or writable.
    unsafe { guard::object(errcode_ret, || Err(CL_DEVICE_NOT_FOUND)) }
}
