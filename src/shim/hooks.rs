//! The functions that we put into drivers' tables.
//!
//! Each table gets its own numbered copy of them, so a hook finds its driver without a look-up.
//! They are private: the address of an exported `cl…` function could resolve to the loader's.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use super::answers::{Answers, is_steered};
use super::context;
use super::registry::Registry;
use super::served::Served;
use crate::cl::sys::*;
use crate::cl::{Error, Handle, Reply, check, fill_list, guard, slot};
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

type Writes = Vec<(usize, *mut c_void)>;

macro_rules! numbered {
    ($($n:literal)*) => { &[$(slots::<$n>),*] };
}
const POOL: &[fn(&Calls) -> Writes] =
    numbered!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23);

static HOOKED: [Hooked; POOL.len()] = [const {
    Hooked {
        original: OnceLock::new(),
        gl_info_by_name: OnceLock::new(),
        served: AtomicPtr::new(null_mut()),
    }
}; POOL.len()];

/// Takes a free set of hooks for a table with these functions: its number, and what to write.
pub fn claim(calls: Calls) -> Option<(usize, Writes)> {
    let number = HOOKED.iter().position(|hooked| hooked.original.set(calls).is_ok())?;
    Some((number, POOL[number](&calls)))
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

fn slots<const N: usize>(calls: &Calls) -> Writes {
    let mut writes = vec![
        slot!(clGetDeviceIDs).holding(get_device_ids::<N>),
        slot!(clGetDeviceInfo).holding(get_device_info::<N>),
        slot!(clCreateContextFromType).holding(create_context_from_type::<N>),
    ];
    if calls.get_gl_context_info.is_some() {
        writes.push(slot!(clGetGLContextInfoKHR).holding(get_gl_context_info::<N>));
    }
    if calls.get_address_for_platform.is_some() {
        writes.push(
            slot!(clGetExtensionFunctionAddressForPlatform).holding(get_address_for_platform::<N>),
        );
    }
    writes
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

// The two hot hooks only choose where to jump. They cannot panic, and what they jump to is guarded.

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
            Some(served) => serve_device_ids(platform, types, room, list, count, served),
            None => first_device_ids(platform, types, room, list, count, N),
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
                serve_device_info(device, query, room, value, size, served)
            }
            Some(served) => (served.calls.get_device_info)(device, query, room, value, size),
            None => first_device_info(device, query, room, value, size, N),
        }
    }
}

#[inline(never)]
unsafe extern "C" fn serve_device_ids(
    platform: cl_platform_id,
    types: cl_device_type,
    room: cl_uint,
    list: *mut cl_device_id,
    count: *mut cl_uint,
    served: &Served,
) -> cl_int {
    guard::status(|| {
        let platform = served.platform(Handle(platform))?;
        // SAFETY: the caller keeps the rules of clGetDeviceIDs.
        match unsafe { fill_list(platform.devices(types), room, list, count) }? {
            0 => Err(platform.none_of(types)),
            _ => Ok(()),
        }
    })
}

#[cold]
#[inline(never)]
unsafe extern "C" fn first_device_ids(
    platform: cl_platform_id,
    types: cl_device_type,
    room: cl_uint,
    list: *mut cl_device_id,
    count: *mut cl_uint,
    number: usize,
) -> cl_int {
    guard::status(|| {
        let only_counts = list.is_null() && !count.is_null();
        let rank = Registry::with(|registry| {
            only_counts.then(|| registry.sort.answer(Handle(platform), types))?
        });
        // SAFETY: the caller keeps the rules of clGetDeviceIDs.
        unsafe {
            if let Some(rank) = rank.flatten() {
                count.write(rank);
                return Ok(());
            }
            check(match served(number) {
                Some(served) => serve_device_ids(platform, types, room, list, count, served),
                None => (original(number)?.get_device_ids)(platform, types, room, list, count),
            })
        }
    })
}

/// For a steered query.
#[inline(never)]
unsafe extern "C" fn serve_device_info(
    device: cl_device_id,
    query: cl_uint,
    room: usize,
    value: *mut c_void,
    size: *mut usize,
    served: &Served,
) -> cl_int {
    guard::status(|| {
        // SAFETY: the caller keeps the rules of clGetDeviceInfo.
        unsafe {
            let answers = served
                .answers(Handle(device))
                .or_else(|| ancestors_answers(served, Handle(device)));
            match answers.and_then(|answers| answers.get(query)) {
                Some(answer) => Reply::new(room, value, size).send(answer),
                None => check((served.calls.get_device_info)(device, query, room, value, size)),
            }
        }
    })
}

/// A sub-device follows its parent. An offline device has none, and is left to the driver.
///
/// # Safety
/// The device is the driver's.
#[cold]
unsafe fn ancestors_answers(served: &Served, device: Handle) -> Option<&Answers> {
    const DEEPEST: usize = 16;
    let parent = |child: &Handle| {
        let mut parent = Handle(null_mut());
        // SAFETY: the device is the caller's or a parent of it, and the room is one handle's.
        let status = unsafe {
            (served.calls.get_device_info)(
                child.0,
                CL_DEVICE_PARENT_DEVICE,
                size_of::<Handle>(),
                (&raw mut parent).cast(),
                null_mut(),
            )
        };
        (status == CL_SUCCESS && !parent.0.is_null()).then_some(parent)
    };
    std::iter::successors(parent(&device), parent)
        .take(DEEPEST)
        .find_map(|device| served.answers(device))
}

#[cold]
#[inline(never)]
unsafe extern "C" fn first_device_info(
    device: cl_device_id,
    query: cl_uint,
    room: usize,
    value: *mut c_void,
    size: *mut usize,
    number: usize,
) -> cl_int {
    guard::status(|| {
        let served = is_steered(query).then(|| served(number)).flatten();
        // SAFETY: the caller keeps the rules of clGetDeviceInfo.
        check(unsafe {
            match served {
                Some(served) => serve_device_info(device, query, room, value, size, served),
                None => (original(number)?.get_device_info)(device, query, room, value, size),
            }
        })
    })
}

unsafe extern "C" fn create_context_from_type<const N: usize>(
    properties: *const cl_context_properties,
    types: cl_device_type,
    notify: Notify,
    user_data: *mut c_void,
    error_code: *mut cl_int,
) -> cl_context {
    // SAFETY: the caller keeps the rules of clCreateContextFromType.
    unsafe {
        guard::object(error_code, || match served(N) {
            Some(served) => {
                context::from_type(served, properties, types, notify, user_data, error_code)
            }
            None => {
                let create = original(N)?.create_context_from_type.ok_or(CL_INVALID_OPERATION)?;
                Ok(create(properties, types, notify, user_data, error_code))
            }
        })
    }
}

unsafe extern "C" fn get_gl_context_info<const N: usize>(
    properties: *const cl_context_properties,
    query: cl_uint,
    room: usize,
    value: *mut c_void,
    size: *mut usize,
) -> cl_int {
    guard::status(|| {
        let by_name = HOOKED[N].gl_info_by_name.get().copied();
        let original = original(N)?.get_gl_context_info.or(by_name).ok_or(CL_INVALID_OPERATION)?;
        // SAFETY: the caller keeps the rules of clGetGLContextInfoKHR.
        unsafe {
            match served(N) {
                Some(served) => {
                    context::gl_info(served, original, properties, query, room, value, size)
                }
                None => check(original(properties, query, room, value, size)),
            }
        }
    })
}

/// Some loaders let a program have the driver's `clGetGLContextInfoKHR`, which bypasses the table.
unsafe extern "C" fn get_address_for_platform<const N: usize>(
    platform: cl_platform_id,
    name: *const c_char,
) -> *mut c_void {
    guard::address(|| {
        let Some(original) = original(N).ok().and_then(|calls| calls.get_address_for_platform)
        else {
            return null_mut();
        };
        let gl_info = slot!(clGetGLContextInfoKHR);
        // SAFETY: the arguments are the caller's, and a function has the type of its name.
        unsafe {
            let address = original(platform, name);
            match function(address) {
                Some(drivers) if !name.is_null() && CStr::from_ptr(name) == gl_info.name => {
                    let ours = gl_info.holding(get_gl_context_info::<N>).1;
                    // A driver that looks the name up in its own table finds us.
                    if address != ours {
                        HOOKED[N].gl_info_by_name.get_or_init(|| drivers);
                    }
                    ours
                }
                _ => address,
            }
        }
    })
}
