//! The functions that we put into drivers' dispatch tables.
//!
//! Each hook is an `extern "C"` function that wraps its raw arguments in the types of [`super::ffi`],
//! followed by the safe functions that implement it.
//!
//! Some calls carry no handle that leads to their driver. So each table gets its own instance of the
//! hooks, and `N` or `number` is that table's index in [`TABLES`]. The hooks are not exported: the
//! address of an exported `cl…` function could resolve to the loader's.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;

use super::cache::{CachedPlatform, CachedTable, MAX_TABLES, TABLES, is_valid_type};
use super::device_info::{CachedInfo, is_intercepted};
use super::ffi::sys::*;
use super::ffi::table::slot;
use super::ffi::{
    ContextCall, DeviceId, DeviceIdsCall, DriverDevice, GlInfoCall, InfoReply, ListReply,
    PlatformId, ProgramCall, Result, SlotValue, guard,
};
use super::patch::HookedPlatform;
use super::state::{self, REGISTRY, Registry};

/// An array of the [`MAX_TABLES`] instances of a function that is generic over the table's index.
macro_rules! copies {
    ($function:ident) => { copies!($function: 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23) };
    ($function:ident: $($n:literal)*) => { [$($function::<$n>),*] };
}

/// The hooks to write into the table with this index.
pub fn for_table(number: usize) -> Vec<SlotValue> {
    // This must be a static. For a tail call from a local array, rustc 1.95 frees the stack frame and
    // then reads the function from it: https://github.com/llvm/llvm-project/pull/221243
    static COPIES: [fn() -> Vec<SlotValue>; MAX_TABLES] = copies!(hooks);
    COPIES[number]()
}

/// The hook for `clCreateProgramWithBinary`, which a table gets only if a device needs it.
pub fn for_binaries(number: usize) -> SlotValue {
    static COPIES: [CreateProgramWithBinary; MAX_TABLES] = copies!(create_program_with_binary);
    slot!(clCreateProgramWithBinary).with(COPIES[number])
}

fn hooks<const N: usize>() -> Vec<SlotValue> {
    let driver = TABLES[N].driver();
    let mut hooks = vec![
        slot!(clGetDeviceIDs).with(get_device_ids::<N>),
        slot!(clGetDeviceInfo).with(get_device_info::<N>),
        slot!(clCreateContextFromType).with(create_context_from_type::<N>),
    ];
    if driver.get_gl_context_info.is_some() {
        hooks.push(slot!(clGetGLContextInfoKHR).with(get_gl_context_info::<N>));
    }
    if driver.get_address_for_platform.is_some() {
        hooks.push(slot!(clGetExtensionFunctionAddressForPlatform).with(get_address::<N>));
    }
    hooks
}

/// `clGetDeviceIDs`: the visible devices, in the order of the rules.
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
        if let Some(sent) = send_cached_ids(N, PlatformId::new(platform), device_type, reply()) {
            return sent;
        }
        // SAFETY: the call came through this driver's table, so the platform is valid for it.
        let call = unsafe { DeviceIdsCall::from_raw(TABLES[N].driver(), platform, device_type) };
        answer_device_ids(N, &call, reply())
    })
}

/// The fast path of `clGetDeviceIDs`. `None` leaves the call to [`answer_device_ids`].
#[inline(always)]
fn send_cached_ids(
    number: usize,
    platform: Option<PlatformId>,
    device_type: cl_device_type,
    reply: ListReply,
) -> Option<Result> {
    let platform = TABLES[number].cached()?.platform(platform).ok()?;
    if !is_valid_type(device_type) || reply.has_room_but_no_list() {
        return None;
    }
    Some(send_visible(platform, device_type, reply))
}

#[inline(always)]
fn send_visible(
    platform: &CachedPlatform,
    device_type: cl_device_type,
    mut reply: ListReply,
) -> Result {
    let devices = platform.visible_of_type(device_type);
    reply.send(devices)?;
    if devices.is_empty() {
        return Err(platform.not_found);
    }
    if platform.is_amd {
        // AMD's runtime zeroes the rest of the list, and programs look for the first NULL.
        reply.zero_from(devices.len());
    }
    Ok(())
}

/// The slow path of `clGetDeviceIDs`: the first call, ocl-icd's sort, and invalid arguments.
#[cold]
fn answer_device_ids(number: usize, call: &DeviceIdsCall, mut reply: ListReply) -> Result {
    if TABLES[number].cached().is_none() && answer_loader_sort(call, &mut reply) {
        return Ok(());
    }
    let Some(table) = state::cached_table(number) else { return call.forward(reply) };
    let platform = table.platform(call.platform())?;

    // Drivers differ on these two invalid calls, so return the driver's own error.
    if reply.has_room_but_no_list() && call.try_room_without_list() == Err(CL_INVALID_VALUE) {
        return Err(CL_INVALID_VALUE);
    }
    if !is_valid_type(call.device_type) {
        return refuse_device_type(call, reply);
    }
    send_visible(platform, call.device_type, reply)
}

/// Answers the call with a rank if it belongs to ocl-icd's platform sort, which
/// [`super::ocl_icd`] explains. Returns whether it did.
fn answer_loader_sort(call: &DeviceIdsCall, reply: &mut ListReply) -> bool {
    let Some(platform) = call.platform() else { return false };
    if !reply.wants_only_the_count() {
        return false;
    }
    let rank = REGISTRY.with(|registry| registry.sort.answer(platform, call.device_type));
    if let Some(rank) = rank {
        reply.send_count(rank);
    }
    rank.is_some()
}

/// Returns the driver's error for an invalid device type. It is asked only for a count, so that a
/// lenient driver cannot return a hidden device.
fn refuse_device_type(call: &DeviceIdsCall, mut reply: ListReply) -> Result {
    let error = call.forward(ListReply::new(&mut [], &mut 0)).err();
    if error == Some(CL_DEVICE_NOT_FOUND) {
        reply.send::<DriverDevice>(&[])?;
    }
    Err(error.unwrap_or(CL_INVALID_DEVICE_TYPE))
}

/// `clGetDeviceInfo`: the driver's answer, unless [`CachedInfo`] has a better one.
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
                DriverDevice::from_raw(device, TABLES[N].driver()),
                InfoReply::from_raw(param_value_size, param_value, param_value_size_ret),
            )
        };
        answer_device_info(N, device, param_name, reply)
    })
}

// The library is built for size, so what every query runs through is inlined by request.
#[inline(always)]
fn answer_device_info(
    number: usize,
    device: DriverDevice,
    param_name: cl_uint,
    reply: InfoReply,
) -> Result {
    if is_intercepted(param_name) {
        let info = state::cached_table(number).and_then(|table| cached_info(table, device));
        if let Some(info) = info {
            if let Some(value) = info.get(param_name) {
                return info.send(param_name, value, reply);
            }
        }
    }
    device.info(param_name, reply)
}

fn cached_info(table: &CachedTable, device: DriverDevice) -> Option<&CachedInfo> {
    table.info(device.id()).or_else(|| cached_info_of_root(table, device))
}

/// Finds the answers for a sub-device, which are those of its root device. AMD's offline devices
/// have no root, and are left to the driver.
#[cold]
fn cached_info_of_root(table: &CachedTable, mut device: DriverDevice) -> Option<&CachedInfo> {
    // A faulty driver could make a device its own ancestor.
    const MAX_DEPTH: usize = 16;
    for _ in 0..MAX_DEPTH {
        device = device.parent()?;
        if let Some(info) = table.info(device.id()) {
            return Some(info);
        }
    }
    None
}

/// `clCreateContextFromType`: a context of visible devices only.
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
            create_from_type(N, call)
        })
    }
}

/// Implements `clCreateContextFromType` with the driver's `clCreateContext`. No driver's own
/// implementation gets its devices through the table, so it would include hidden ones.
pub fn create_from_type(number: usize, call: ContextCall) -> Result<cl_context> {
    let Some(table) = state::cached_table(number) else { return call.forward() };
    let platform = table.platform(call.platform())?;
    if platform.is_amd && call.wants_offline_devices() {
        REGISTRY.with(Registry::note_offline_context);
        return call.forward();
    }
    let device_type = call.device_type;
    // If we change nothing, leave it to the driver, which knows which GPUs share with OpenGL.
    let wants_default =
        device_type != CL_DEVICE_TYPE_ALL && device_type & CL_DEVICE_TYPE_DEFAULT != 0;
    if platform.is_unchanged && !wants_default {
        return call.forward();
    }

    let mut devices = platform.visible_of_type(device_type).to_vec();
    if devices.is_empty() {
        return fail_without_devices(platform, call);
    }
    devices.retain(|device| device.value::<u32>(CL_DEVICE_AVAILABLE) != Some(0));
    if devices.is_empty() {
        return Err(CL_DEVICE_NOT_AVAILABLE);
    }
    call.create_with(&devices)
}

/// Fails as the driver would if it had no device of the type.
fn fail_without_devices(platform: &CachedPlatform, mut call: ContextCall) -> Result<cl_context> {
    if platform.is_amd && platform.not_found == CL_DEVICE_NOT_FOUND {
        // AMD's runtime checks the properties first. No device has this type, so it makes nothing.
        call.device_type = 0;
        return call.forward();
    }
    if is_valid_type(call.device_type) {
        return Err(platform.not_found);
    }
    let driver_error = platform.hooked.platform.devices(call.device_type).err();
    Err(driver_error.unwrap_or(CL_INVALID_DEVICE_TYPE))
}

/// `clCreateProgramWithBinary`: lets a device that runs under an ISA override, but is named after
/// its native ISA, load a binary for that native ISA.
unsafe extern "C" fn create_program_with_binary<const N: usize>(
    context: cl_context,
    num_devices: cl_uint,
    device_list: *const cl_device_id,
    lengths: *const usize,
    binaries: *mut *const u8,
    binary_status: *mut cl_int,
    errcode_ret: *mut cl_int,
) -> cl_program {
    // SAFETY: the arguments were meant for this driver's function of the same name, and OpenCL
    // requires `errcode_ret` to be NULL or writable.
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
            let table = state::cached_table(N);
            Ok(call.forward_relabelled(&|device| table?.info(device)?.relabelling))
        })
    }
}

/// `clGetGLContextInfoKHR`: visible devices only.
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
        answer_gl_info(N, &call, reply)
    })
}

/// Filters the driver's devices. If all are hidden the result is success with size 0, never another
/// device.
fn answer_gl_info(number: usize, call: &GlInfoCall, mut reply: InfoReply) -> Result {
    let Some(table) = state::cached_table(number) else { return call.forward(reply) };
    let platform = table.platform(call.platform())?;
    let gives_devices = matches!(
        call.param_name,
        CL_CURRENT_DEVICE_FOR_GL_CONTEXT_KHR | CL_DEVICES_FOR_GL_CONTEXT_KHR
    );
    if platform.is_unchanged || !gives_devices {
        return call.forward(reply);
    }
    let offered = call.offered_devices()?;
    if offered.is_empty() {
        return call.forward(reply);
    }
    let shown: Vec<DeviceId> =
        platform.visible().map(DriverDevice::id).filter(|id| offered.contains(id)).collect();
    if shown.is_empty() && reply.capacity() >= size_of::<cl_device_id>() {
        // A program that ignores the size must not find a stale handle.
        reply.write_truncated(&0_usize.to_ne_bytes());
    }
    reply.send(&DeviceId::to_bytes(&shown))
}

/// `clGetExtensionFunctionAddressForPlatform`: returns our hook for `clGetGLContextInfoKHR`. Some
/// loaders would give the program the driver's function, which bypasses the table.
unsafe extern "C" fn get_address<const N: usize>(
    platform: cl_platform_id,
    func_name: *const c_char,
) -> *mut c_void {
    guard::address(|| {
        let Some(original) = TABLES[N].driver().get_address_for_platform else { return null_mut() };
        let gl_info = slot!(clGetGLContextInfoKHR).with(get_gl_context_info::<N>);
        // SAFETY: the arguments were meant for `original`, so the name is NULL or a C string. A
        // function has the type that goes with its name.
        let driver_gl_info = unsafe {
            let address = original(platform, func_name);
            if func_name.is_null() || CStr::from_ptr(func_name) != gl_info.name {
                return address;
            }
            function::<GetGlContextInfo>(address)
        };
        let Some(driver_gl_info) = driver_gl_info else { return null_mut() };
        // A driver that looks the name up in its own table finds our hook there.
        if driver_gl_info as usize != gl_info.address {
            TABLES[N].gl_info_by_name.get_or_init(|| Box::new(driver_gl_info));
        }
        gl_info.address as *mut c_void
    })
}

/// Looks up a vendor's extension function for `clGetExtensionFunctionAddress`.
///
/// Loaders route such a name by its suffix. We ask every platform with that suffix, as rusticl and
/// Clover share theirs. `None` if there is no such platform.
pub fn vendor_function(name: &CStr, platforms: &[&HookedPlatform]) -> Option<*mut c_void> {
    let mut owners = platforms.to_vec();
    owners.retain(|hooked| {
        let suffix = &hooked.platform.reported().suffix;
        !suffix.is_empty() && name.to_bytes().ends_with(suffix.as_bytes())
    });
    if owners.is_empty() {
        return None;
    }
    let found = owners
        .iter()
        .filter(|hooked| !hooked.is_skipped)
        .map(|hooked| hooked.platform.extension(name))
        .find(|address| !address.is_null());
    Some(found.unwrap_or(null_mut()))
}
