//! The functions that we put into drivers' tables. Each converts its arguments, and calls a body.
//!
//! Each table gets its own numbered copy of them, because some calls carry no handle that would
//! lead to their driver. They are private: the address of an exported `cl…` function could resolve
//! to the loader's.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;

use super::device_info::{Answers, is_steered};
use super::ffi::sys::*;
use super::ffi::table::slot;
use super::ffi::{
    ContextCall, DeviceId, DeviceIdsCall, DriverDevice, GlInfoCall, InfoReply, ListReply,
    PlatformId, ProgramCall, Result, SlotValue, guard,
};
use super::patch::HookedPlatform;
use super::state::{
    self, CachedPlatform, CachedTable, MAX_TABLES, REGISTRY, Registry, TABLES, is_valid_type,
};

macro_rules! copies {
    ($function:ident) => { copies!($function: 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23) };
    ($function:ident: $($n:literal)*) => { [$($function::<$n>),*] };
}

/// What to write into the table of this number.
pub fn numbered(number: usize) -> Vec<SlotValue> {
    // This must be a static. For a tail call from a local array, rustc 1.95 frees the stack frame and
    // then reads the function from it: https://github.com/llvm/llvm-project/pull/221243
    static COPIES: [fn() -> Vec<SlotValue>; MAX_TABLES] = copies!(hooks);
    COPIES[number]()
}

/// The hook for `clCreateProgramWithBinary`, which a table gets only if a device needs it.
pub fn for_binaries(number: usize) -> SlotValue {
    static COPIES: [CreateProgramWithBinary; MAX_TABLES] = copies!(create_program_with_binary);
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
        if let Some(sent) = send_published_ids(N, PlatformId::of(platform), device_type, reply()) {
            return sent;
        }
        // SAFETY: the call came through this driver's table, so the platform is fit for it.
        let call = unsafe { DeviceIdsCall::from_raw(TABLES[N].driver(), platform, device_type) };
        answer_device_ids(N, &call, reply())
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
                DriverDevice::from_raw(device, TABLES[N].driver()),
                InfoReply::from_raw(param_value_size, param_value, param_value_size_ret),
            )
        };
        answer_device_info(N, device, param_name, reply)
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
            create_from_type(N, call)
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
            let served = state::served(N);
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
        get_gl_info(N, &call, reply)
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

// The bodies of our `clGetDeviceIDs` and `clGetDeviceInfo`. `number` is that of the table's hooks.

/// The usual `clGetDeviceIDs`. `None` leaves the call to [`get_device_ids`].
#[inline(always)]
pub fn send_published_ids(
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

#[cold]
pub fn answer_device_ids(number: usize, call: &DeviceIdsCall, mut reply: ListReply) -> Result {
    if TABLES[number].cached().is_none() && answer_loaders_sort(call, &mut reply) {
        return Ok(());
    }
    let Some(served) = state::served(number) else { return call.forward(reply) };
    let platform = served.platform(call.platform())?;

    // Drivers differ on these two mistakes, so each gets the driver's own verdict.
    if reply.has_room_but_no_list() && call.try_room_without_list() == Err(CL_INVALID_VALUE) {
        return Err(CL_INVALID_VALUE);
    }
    if !is_valid_type(call.device_type) {
        return refuse_device_type(call, reply);
    }
    send_visible(platform, call.device_type, reply)
}

/// Whether the call is one of ocl-icd's sort, and has its answer.
fn answer_loaders_sort(call: &DeviceIdsCall, reply: &mut ListReply) -> bool {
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

/// The driver is asked only for a count, so a lenient one cannot hand out a hidden device.
fn refuse_device_type(call: &DeviceIdsCall, mut reply: ListReply) -> Result {
    let error = call.forward(ListReply::new(&mut [], &mut 0)).err();
    if error == Some(CL_DEVICE_NOT_FOUND) {
        reply.send::<DriverDevice>(&[])?;
    }
    Err(error.unwrap_or(CL_INVALID_DEVICE_TYPE))
}

// The library is built for size, so what every query runs through is inlined by request.
#[inline(always)]
pub fn answer_device_info(
    number: usize,
    device: DriverDevice,
    param_name: cl_uint,
    reply: InfoReply,
) -> Result {
    if is_steered(param_name) {
        let answers = state::served(number).and_then(|served| answers_for(served, device));
        if let Some(answers) = answers {
            if let Some(value) = answers.get(param_name) {
                return answers.send(param_name, value, reply);
            }
        }
    }
    device.info(param_name, reply)
}

fn answers_for(served: &CachedTable, device: DriverDevice) -> Option<&Answers> {
    served.answers(device.id()).or_else(|| answers_of_ancestor(served, device))
}

/// A sub-device follows its root device. An offline device has none, and is left to the driver.
#[cold]
fn answers_of_ancestor(served: &CachedTable, mut device: DriverDevice) -> Option<&Answers> {
    // A faulty driver could make a device its own ancestor.
    const MAX_DEPTH: usize = 16;
    for _ in 0..MAX_DEPTH {
        device = device.parent()?;
        if let Some(answers) = served.answers(device.id()) {
            return Some(answers);
        }
    }
    None
}

// The bodies of our two calls that reach devices through context properties.

/// No driver's `clCreateContextFromType` asks its table for devices, so we rebuild it on
/// `clCreateContext`.
pub fn create_from_type(number: usize, call: ContextCall) -> Result<cl_context> {
    let Some(served) = state::served(number) else { return call.forward() };
    let platform = served.platform(call.platform())?;
    if platform.is_amd && call.wants_offline_devices() {
        REGISTRY.with(Registry::note_offline_context);
        return call.forward();
    }
    let device_type = call.device_type;
    // Where we change nothing, the driver may know better, as about which GPUs share with OpenGL.
    let wants_default =
        device_type != CL_DEVICE_TYPE_ALL && device_type & CL_DEVICE_TYPE_DEFAULT != 0;
    if platform.is_unchanged && !wants_default {
        return call.forward();
    }

    let mut devices = platform.visible_of_type(device_type).to_vec();
    if devices.is_empty() {
        return refuse(platform, call);
    }
    devices.retain(|device| device.value::<u32>(CL_DEVICE_AVAILABLE) != Some(0));
    if devices.is_empty() {
        return Err(CL_DEVICE_NOT_AVAILABLE);
    }
    call.create_with(&devices)
}

/// Fails as the driver would if it had no device of the type.
fn refuse(platform: &CachedPlatform, mut call: ContextCall) -> Result<cl_context> {
    if platform.is_amd && platform.not_found == CL_DEVICE_NOT_FOUND {
        // AMD's runtime checks the properties first. No device has this type, so it makes nothing.
        call.device_type = 0;
        return call.forward();
    }
    if is_valid_type(call.device_type) {
        return Err(platform.not_found);
    }
    let drivers_verdict = platform.hooked.platform.devices(call.device_type).err();
    Err(drivers_verdict.unwrap_or(CL_INVALID_DEVICE_TYPE))
}

/// Visible devices only. For a hidden one it is success and size 0, never a substitute.
pub fn get_gl_info(number: usize, call: &GlInfoCall, mut reply: InfoReply) -> Result {
    let Some(served) = state::served(number) else { return call.forward(reply) };
    let platform = served.platform(call.platform())?;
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
        reply.write_start_of(&0_usize.to_ne_bytes());
    }
    reply.send(&DeviceId::to_bytes(&shown))
}

// `clGetExtensionFunctionAddress` for vendors' functions, which loaders route by suffix.

/// Asks each of these platforms whose suffix ends the name, as rusticl and Clover share theirs.
/// `None` if there is no such platform.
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
