//! OpenCL's C types and constants: those of `cl-sys` and `opencl-sys`, and what both lack.

use std::ffi::{c_char, c_void};

pub use cl_sys::{
    CL_BUILD_PROGRAM_FAILURE, CL_CONTEXT_PLATFORM, CL_CURRENT_DEVICE_FOR_GL_CONTEXT_KHR,
    CL_DEVICE_AVAILABLE, CL_DEVICE_EXTENSIONS, CL_DEVICE_GLOBAL_MEM_SIZE,
    CL_DEVICE_HOST_UNIFIED_MEMORY, CL_DEVICE_MAX_COMPUTE_UNITS, CL_DEVICE_NAME,
    CL_DEVICE_NOT_AVAILABLE, CL_DEVICE_NOT_FOUND, CL_DEVICE_PARENT_DEVICE, CL_DEVICE_TYPE,
    CL_DEVICE_TYPE_ACCELERATOR, CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_CPU, CL_DEVICE_TYPE_CUSTOM,
    CL_DEVICE_TYPE_DEFAULT, CL_DEVICE_TYPE_GPU, CL_DEVICE_VENDOR, CL_DEVICE_VENDOR_ID,
    CL_DEVICES_FOR_GL_CONTEXT_KHR, CL_DRIVER_VERSION, CL_INVALID_DEVICE_TYPE, CL_INVALID_OPERATION,
    CL_INVALID_PLATFORM, CL_INVALID_VALUE, CL_OUT_OF_HOST_MEMORY, CL_PLATFORM_EXTENSIONS,
    CL_PLATFORM_NAME, CL_PLATFORM_NOT_FOUND_KHR, CL_PLATFORM_PROFILE, CL_PLATFORM_VENDOR,
    CL_PLATFORM_VERSION, CL_PROGRAM_BUILD_LOG, CL_SUCCESS, cl_context, cl_context_properties,
    cl_device_id, cl_device_type, cl_int, cl_platform_id, cl_program, cl_uint,
};
pub use opencl_sys::cl_icd::cl_icd_dispatch;
pub use opencl_sys::cl_layer::{
    CL_LAYER_API_VERSION, CL_LAYER_API_VERSION_100, CL_LAYER_NAME, cl_layer_properties,
};
pub use opencl_sys::{
    CL_DEVICE_BOARD_NAME_AMD, CL_DEVICE_EXTENSIONS_WITH_VERSION, CL_DEVICE_GFXIP_MAJOR_AMD,
    CL_DEVICE_GFXIP_MINOR_AMD, CL_DEVICE_LUID_KHR, CL_DEVICE_LUID_VALID_KHR,
    CL_DEVICE_NODE_MASK_KHR, CL_DEVICE_PCI_BUS_ID_NV, CL_DEVICE_PCI_BUS_INFO_KHR,
    CL_DEVICE_PCI_SLOT_ID_NV, CL_DEVICE_PCIE_ID_AMD, CL_DEVICE_TOPOLOGY_AMD, CL_DEVICE_UUID_KHR,
    CL_DRIVER_UUID_KHR, CL_PLATFORM_ICD_SUFFIX_KHR,
};

pub const CL_CONTEXT_OFFLINE_DEVICES_AMD: cl_context_properties = 0x403F;
pub const CL_DEVICE_NUM_P2P_DEVICES_AMD: cl_uint = 0x4088;
pub const CL_DEVICE_P2P_DEVICES_AMD: cl_uint = 0x4089;
pub const CL_DEVICE_PCI_DOMAIN_ID_NV: cl_uint = 0x400A;
/// What an ICD 2.0 driver keeps in two slots of its table. `CL/cl_ext.h` defines it as "OPENCL31",
/// and as the lower half, "CL31", where a pointer has 32 bits.
pub const CL_ICD2_TAG_KHR: usize = 0x4F50_454E_434C_3331_u64 as usize;

/// The answer to `CL_DEVICE_TOPOLOGY_AMD`: a 32-bit type, 17 unused bytes, and then bus, device and
/// function. The header has signed bytes there, which is wrong for a bus.
pub type AmdTopology = [u8; 24];
pub const CL_DEVICE_TOPOLOGY_TYPE_PCIE_AMD: cl_uint = 1;

pub type Notify = Option<unsafe extern "C" fn(*const c_char, *const c_void, usize, *mut c_void)>;
pub type GetPlatformIds =
    unsafe extern "C" fn(cl_uint, *mut cl_platform_id, *mut cl_uint) -> cl_int;
/// `clGetPlatformInfo` or `clGetDeviceInfo`.
pub type GetInfo =
    unsafe extern "C" fn(*mut c_void, cl_uint, usize, *mut c_void, *mut usize) -> cl_int;
pub type GetDeviceIds = unsafe extern "C" fn(
    cl_platform_id,
    cl_device_type,
    cl_uint,
    *mut cl_device_id,
    *mut cl_uint,
) -> cl_int;
pub type CreateContext = unsafe extern "C" fn(
    *const cl_context_properties,
    cl_uint,
    *const cl_device_id,
    Notify,
    *mut c_void,
    *mut cl_int,
) -> cl_context;
pub type CreateContextFromType = unsafe extern "C" fn(
    *const cl_context_properties,
    cl_device_type,
    Notify,
    *mut c_void,
    *mut cl_int,
) -> cl_context;
pub type CreateProgramWithBinary = unsafe extern "C" fn(
    cl_context,
    cl_uint,
    *const cl_device_id,
    *const usize,
    *mut *const u8,
    *mut cl_int,
    *mut cl_int,
) -> cl_program;
pub type GetGlContextInfo = unsafe extern "C" fn(
    *const cl_context_properties,
    cl_uint,
    usize,
    *mut c_void,
    *mut usize,
) -> cl_int;
pub type GetAddress = unsafe extern "C" fn(*const c_char) -> *mut c_void;
pub type GetAddressForPlatform = unsafe extern "C" fn(cl_platform_id, *const c_char) -> *mut c_void;
pub type SetDispatchData = unsafe extern "C" fn(cl_platform_id, *mut c_void) -> cl_int;
pub type InitLayer = unsafe extern "C" fn(
    cl_uint,
    *const cl_icd_dispatch,
    *mut cl_uint,
    *mut *const cl_icd_dispatch,
) -> cl_int;

/// Turns an address into a function, or NULL into `None`.
///
/// # Safety
/// `F` is a function pointer type, and the address is NULL or a function of that type.
pub unsafe fn function<F: Copy>(address: *mut c_void) -> Option<F> {
    const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
    // SAFETY: the address is that of a function of type `F`, and the sizes are equal.
    (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
}
