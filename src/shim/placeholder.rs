//! A platform with no devices, for the two situations in which ocl-icd needs us to have one.

use std::ffi::c_void;
use std::sync::OnceLock;

use crate::cl::sys::*;
use crate::cl::{Handle, Reply, Table, fill_list, guard, slot, unsupported};

/// Like every object, it starts with its table.
static PLACEHOLDER: OnceLock<Table> = OnceLock::new();

pub fn handle() -> Handle {
    let object = PLACEHOLDER.get_or_init(|| {
        let refusals = unsupported::stand_ins().into_iter().map(|slot| (slot.index, slot.function));
        let own = [
            slot!(clGetPlatformInfo).holding(get_platform_info),
            slot!(clGetDeviceIDs).holding(get_device_ids),
            slot!(clCreateContextFromType).holding(create_context_from_type),
        ];
        Table::leak(unsupported::TABLE_LENGTH, refusals.chain(own))
    });
    Handle(std::ptr::from_ref(object).cast_mut().cast())
}

pub fn is(platform: Handle) -> bool {
    PLACEHOLDER.get().is_some() && platform == handle()
}

unsafe extern "C" fn get_platform_info(
    _: cl_platform_id,
    name: cl_uint,
    room: usize,
    value: *mut c_void,
    size: *mut usize,
) -> cl_int {
    guard::status(|| {
        let text = match name {
            CL_PLATFORM_NAME => "clsteer (no devices)",
            CL_PLATFORM_VENDOR => "clsteer",
            CL_PLATFORM_VERSION => "OpenCL 1.2 clsteer",
            CL_PLATFORM_PROFILE => "FULL_PROFILE",
            CL_PLATFORM_EXTENSIONS => "cl_khr_icd",
            CL_PLATFORM_ICD_SUFFIX_KHR => "CLSTEER",
            _ => return Err(CL_INVALID_VALUE),
        };
        // SAFETY: the caller keeps the rules of clGetPlatformInfo.
        unsafe { Reply::new(room, value, size) }.send_text(text)
    })
}

unsafe extern "C" fn get_device_ids(
    _: cl_platform_id,
    _: cl_device_type,
    room: cl_uint,
    list: *mut cl_device_id,
    count: *mut cl_uint,
) -> cl_int {
    guard::status(|| {
        // SAFETY: the caller keeps the rules of clGetDeviceIDs.
        unsafe { fill_list(std::iter::empty(), room, list, count) }.and(Err(CL_DEVICE_NOT_FOUND))
    })
}

unsafe extern "C" fn create_context_from_type(
    _: *const cl_context_properties,
    _: cl_device_type,
    _: Notify,
    _: *mut c_void,
    error_code: *mut cl_int,
) -> cl_context {
    // SAFETY: the caller keeps the rules of clCreateContextFromType.
    unsafe { guard::object(error_code, || Err(CL_DEVICE_NOT_FOUND)) }
}
