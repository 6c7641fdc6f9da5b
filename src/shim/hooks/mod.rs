//! The functions that we put into drivers' tables.
//!
//! Each table gets its own numbered copy of them, so a hook finds its driver without a look-up.
//! They are private: the address of an exported `cl…` function could resolve to the loader's.

mod calls;

use std::ffi::{c_char, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use super::registry::Registry;
use super::served::Served;
use crate::cl::sys::*;
use crate::cl::{Error, Handle, slot};
use crate::driver::Calls;

/// What the hooks of one table need.
pub struct Hooked {
    /// Set before the table is written.
    original: OnceLock<Calls>,
    /// What the driver gives for `clGetGLContextInfoKHR` by name.
    gl_info_by_name: OnceLock<GetGlContextInfo>,
    /// NULL sends a hook to the registry.
    served: AtomicPtr<Served>,
}

/// One numbered copy of the hooks.
struct Set {
    get_device_ids: GetDeviceIds,
    get_device_info: GetInfo,
    create_context_from_type: CreateContextFromType,
    get_gl_context_info: GetGlContextInfo,
    get_address_for_platform: GetAddressForPlatform,
}

macro_rules! pool {
    ($($n:literal)*) => { &[$(Set {
        get_device_ids: get_device_ids::<$n>,
        get_device_info: get_device_info::<$n>,
        create_context_from_type: from_type_hook::<$n>,
        get_gl_context_info: gl_hook::<$n>,
        get_address_for_platform: address_hook::<$n>,
    }),*] };
}
const POOL: &[Set] = pool!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23);

static HOOKED: [Hooked; POOL.len()] = [const {
    Hooked {
        original: OnceLock::new(),
        gl_info_by_name: OnceLock::new(),
        served: AtomicPtr::new(null_mut()),
    }
}; POOL.len()];

/// Takes a free set of hooks for a table with these functions: its number, and what to write.
pub fn claim(calls: Calls) -> Option<(usize, Vec<(usize, *mut c_void)>)> {
    let number = HOOKED.iter().position(|hooked| hooked.original.set(calls).is_ok())?;
    let set = &POOL[number];
    let writes = [
        Some(slot!(clGetDeviceIDs).holding(set.get_device_ids)),
        Some(slot!(clGetDeviceInfo).holding(set.get_device_info)),
        Some(slot!(clCreateContextFromType).holding(set.create_context_from_type)),
        calls
            .get_gl_context_info
            .and(Some(slot!(clGetGLContextInfoKHR).holding(set.get_gl_context_info))),
        calls.get_address_for_platform.and(Some(
            slot!(clGetExtensionFunctionAddressForPlatform).holding(set.get_address_for_platform),
        )),
    ];
    Some((number, writes.into_iter().flatten().collect()))
}

/// Lets a table's hooks answer without the registry's lock.
pub fn publish(number: usize, served: &'static Served) {
    HOOKED[number].served.store(std::ptr::from_ref(served).cast_mut(), Ordering::Release);
}

pub fn unpublish_all() {
    for hooked in &HOOKED {
        hooked.served.store(null_mut(), Ordering::Release);
    }
}

#[inline(always)]
fn published(number: usize) -> Option<&'static Served> {
    // SAFETY: only `publish` stores a pointer, and its target is never freed or changed.
    unsafe { HOOKED[number].served.load(Ordering::Acquire).as_ref() }
}

/// `None` while this thread is making the view: a driver is calling itself, and gets itself.
fn served(number: usize) -> Option<&'static Served> {
    published(number).or_else(|| Registry::with(|registry| registry.served(number))?)
}

fn original(number: usize) -> Result<&'static Calls, Error> {
    HOOKED[number].original.get().ok_or(CL_INVALID_OPERATION)
}

// The numbered hooks only choose where to jump. They cannot panic, and what they jump to is guarded.

unsafe extern "C" fn get_device_ids<const N: usize>(
    platform: cl_platform_id,
    types: cl_device_type,
    room: cl_uint,
    list: *mut cl_device_id,
    count: *mut cl_uint,
) -> cl_int {
    // SAFETY: the caller keeps the rules of clGetDeviceIDs.
    unsafe {
        match published(N) {
            Some(served) => calls::serve_device_ids(platform, types, room, list, count, served),
            None => calls::first_device_ids(platform, types, room, list, count, N),
        }
    }
}

unsafe extern "C" fn get_device_info<const N: usize>(
    device: cl_device_id,
    query: cl_uint,
    room: usize,
    value: *mut c_void,
    size: *mut usize,
) -> cl_int {
    // SAFETY: the caller keeps the rules of clGetDeviceInfo.
    unsafe {
        match published(N) {
            Some(served) if served.may_answer(Handle(device), query) => {
                calls::serve_device_info(device, query, room, value, size, served)
            }
            Some(served) => (served.calls.get_device_info)(device, query, room, value, size),
            None => calls::first_device_info(device, query, room, value, size, N),
        }
    }
}

unsafe extern "C" fn from_type_hook<const N: usize>(
    properties: *const cl_context_properties,
    types: cl_device_type,
    notify: Notify,
    user_data: *mut c_void,
    error_code: *mut cl_int,
) -> cl_context {
    // SAFETY: the arguments are the caller's.
    unsafe { calls::create_context_from_type(N, properties, types, notify, user_data, error_code) }
}

unsafe extern "C" fn gl_hook<const N: usize>(
    properties: *const cl_context_properties,
    query: cl_uint,
    room: usize,
    value: *mut c_void,
    size: *mut usize,
) -> cl_int {
    // SAFETY: the arguments are the caller's.
    unsafe { calls::get_gl_context_info(N, properties, query, room, value, size) }
}

unsafe extern "C" fn address_hook<const N: usize>(
    platform: cl_platform_id,
    name: *const c_char,
) -> *mut c_void {
    // SAFETY: the arguments are the caller's.
    unsafe { calls::get_address_for_platform(N, platform, name) }
}
