//! The functions that we put into drivers' tables. Each converts its arguments, and calls a body.
//!
//! Each table gets its own numbered copy of them, because some calls carry no handle that would
//! lead to their driver. They are private: the address of an exported `cl…` function could resolve
//! to the loader's.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;

use super::tables::{MOST_TABLES, TABLES};
use super::{context, devices, registry};
use crate::opencl::ffi::sys::*;
use crate::opencl::ffi::{
    ContextCall, Device, DeviceIdsCall, GlInfoCall, InfoReply, ListReply, PlatformId, ProgramCall,
    SlotValue, guard, slot,
};

macro_rules! copies {
    ($function:ident) => { copies!($function: 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23) };
    ($function:ident: $($n:literal)*) => { [$($function::<$n>),*] };
}

/// What to write into the table of this number.
pub fn numbered(number: usize) -> Vec<SlotValue> {
    // This must be a static. For a tail call from a local array, rustc 1.95 frees the stack frame and
    // then reads the function from it: https://github.com/llvm/llvm-project/pull/221243
    static COPIES: [fn() -> Vec<SlotValue>; MOST_TABLES] = copies!(hooks);
    COPIES[number]()
}

/// The hook for `clCreateProgramWithBinary`, which a table gets only if a device needs it.
pub fn for_binaries(number: usize) -> SlotValue {
    static COPIES: [CreateProgramWithBinary; MOST_TABLES] = copies!(create_program_with_binary);
    slot!(clCreateProgramWithBinary).holding(COPIES[number])
}

fn hooks<const N: usize>() -> Vec<SlotValue> {
    let driver = TABLES[N].driver();
    let mut hooks = vec![
        slot!(clGetDeviceIDs).holding(get_device_ids::<N>),
        slot!(clGetDeviceInfo).holding(get_device_info::<N>),
        slot!(clCreateContextFromType).holding(create_context_from_type::<N>),
    ];
    if driver.get_gl_context_info.is_some() {
        hooks.push(slot!(clGetGLContextInfoKHR).holding(get_gl_context_info::<N>));
    }
    if driver.get_address_for_platform.is_some() {
        hooks.push(slot!(clGetExtensionFunctionAddressForPlatform).holding(get_address::<N>));
    }
    hooks
}

unsafe extern "C" fn get_device_ids<const N: usize>(
    platform: cl_platform_id,
    device_type: cl_device_type,
    num_entries: cl_uint,
    devices: *mut cl_device_id,
    num_devices: *mut cl_uint,
) -> cl_int {
    guard::status(|| {
        // SAFETY: OpenCL requires the list to have `num_entries` entries.
        let reply = || unsafe { ListReply::from_raw(num_entries, devices, num_devices) };
        if let Some(sent) =
            devices::send_published_ids(N, PlatformId::of(platform), device_type, reply())
        {
            return sent;
        }
        // SAFETY: the call came through this driver's table, so the platform is fit for it.
        let call = unsafe { DeviceIdsCall::from_raw(TABLES[N].driver(), platform, device_type) };
        devices::get_device_ids(N, &call, reply())
    })
}

unsafe extern "C" fn get_device_info<const N: usize>(
    device: cl_device_id,
    param_name: cl_uint,
    param_value_size: usize,
    param_value: *mut c_void,
    param_value_size_ret: *mut usize,
) -> cl_int {
    guard::status(|| {
        // SAFETY: the call came through the device's own table, so it is this driver's. OpenCL
        // requires the buffer to have the size that is stated.
        let (device, reply) = unsafe {
            (
                Device::from_raw(device, TABLES[N].driver()),
                InfoReply::from_raw(param_value_size, param_value, param_value_size_ret),
            )
        };
        devices::get_device_info(N, device, param_name, reply)
    })
}

unsafe extern "C" fn create_context_from_type<const N: usize>(
    properties: *const cl_context_properties,
    device_type: cl_device_type,
    pfn_notify: Notify,
    user_data: *mut c_void,
    errcode_ret: *mut cl_int,
) -> cl_context {
    // SAFETY: the arguments were meant for this driver's function of the same name, and OpenCL
    // requires `errcode_ret` to be NULL or writable.
    unsafe {
        guard::object(errcode_ret, || {
            let call = ContextCall::from_raw(
                TABLES[N].driver(),
                properties,
                device_type,
                pfn_notify,
                user_data,
                errcode_ret,
            );
            context::create_from_type(N, call)
        })
    }
}

/// Lets a device whose name hides an override load a binary that was built for its true ISA.
unsafe extern "C" fn create_program_with_binary<const N: usize>(
    context: cl_context,
    num_devices: cl_uint,
    device_list: *const cl_device_id,
    lengths: *const usize,
    binaries: *mut *const u8,
    binary_status: *mut cl_int,
    errcode_ret: *mut cl_int,
) -> cl_program {
    // SAFETY: the arguments were meant for this driver's function of the same name, and relabelling
    // keeps a binary's length. OpenCL requires `errcode_ret` to be NULL or writable.
    unsafe {
        guard::object(errcode_ret, || {
            let original = TABLES[N].driver().create_program_with_binary;
            let call = ProgramCall {
                original: original.ok_or(CL_INVALID_OPERATION)?,
                context,
                num_devices,
                device_list,
                lengths,
                binaries,
                binary_status,
                errcode_ret,
            };
            let served = registry::served(N);
            Ok(call.forward_replacing(&|device, binary| {
                served?.answers(device)?.relabelling?.apply(binary)
            }))
        })
    }
}

unsafe extern "C" fn get_gl_context_info<const N: usize>(
    properties: *const cl_context_properties,
    param_name: cl_uint,
    param_value_size: usize,
    param_value: *mut c_void,
    param_value_size_ret: *mut usize,
) -> cl_int {
    guard::status(|| {
        let by_name = TABLES[N].gl_info_by_name.get().copied();
        let original = TABLES[N].driver().get_gl_context_info.or(by_name);
        // SAFETY: the arguments were meant for `original`, and OpenCL requires the buffer to have
        // the size that is stated.
        let (call, reply) = unsafe {
            (
                GlInfoCall::from_raw(original.ok_or(CL_INVALID_OPERATION)?, properties, param_name),
                InfoReply::from_raw(param_value_size, param_value, param_value_size_ret),
            )
        };
        context::get_gl_info(N, &call, reply)
    })
}

/// Some loaders let a program have the driver's `clGetGLContextInfoKHR`, which bypasses the table.
unsafe extern "C" fn get_address<const N: usize>(
    platform: cl_platform_id,
    func_name: *const c_char,
) -> *mut c_void {
    guard::address(|| {
        let Some(original) = TABLES[N].driver().get_address_for_platform else { return null_mut() };
        let gl_info = slot!(clGetGLContextInfoKHR).holding(get_gl_context_info::<N>);
        // SAFETY: the arguments were meant for `original`, so the name is NULL or a C string. A
        // function has the type that goes with its name.
        let drivers_gl_info = unsafe {
            let address = original(platform, func_name);
            if func_name.is_null() || CStr::from_ptr(func_name) != gl_info.name {
                return address;
            }
            function::<GetGlContextInfo>(address)
        };
        let Some(drivers_gl_info) = drivers_gl_info else { return null_mut() };
        // A driver that looks the name up in its own table finds our hook there.
        if drivers_gl_info as usize != gl_info.address {
            TABLES[N].gl_info_by_name.get_or_init(|| Box::new(drivers_gl_info));
        }
        gl_info.address as *mut c_void
    })
}
