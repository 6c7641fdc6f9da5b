//! OpenCL's two ways of passing results, from both sides: size and value, and count and list.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::ptr::null_mut;

use super::sys::{AmdTopology, CL_INVALID_VALUE, cl_int, cl_uint};
use super::{Error, Handle, check};

/// No true answer is longer, in bytes or in handles.
const LONGEST: usize = 1 << 20;

/// Where the caller of a `clGet…Info` wants the answer.
#[derive(Clone, Copy)]
pub struct Reply {
    room: usize,
    value: *mut c_void,
    size: *mut usize,
}

impl Reply {
    /// # Safety
    /// For as long as this lives, `value` is NULL or has `room` writable bytes, and `size` is
    /// NULL or writable.
    #[inline(always)]
    pub unsafe fn new(room: usize, value: *mut c_void, size: *mut usize) -> Self {
        Self { room, value, size }
    }

    #[inline(always)]
    pub fn send(self, answer: &[u8]) -> Result<(), Error> {
        if !self.size.is_null() {
            // SAFETY: promised in `new`.
            unsafe { self.size.write(answer.len()) };
        }
        if !self.value.is_null() {
            // "CL_INVALID_VALUE if param_value_size is < size of return type and param_value
            // is not NULL."
            if self.room < answer.len() {
                return Err(CL_INVALID_VALUE);
            }
            // SAFETY: promised in `new`, and the answer fits.
            unsafe {
                self.value.cast::<u8>().copy_from_nonoverlapping(answer.as_ptr(), answer.len())
            };
        }
        Ok(())
    }

    pub fn send_text(self, text: &str) -> Result<(), Error> {
        self.send(&[text.as_bytes(), b"\0"].concat())
    }
}

pub fn handle_bytes(handles: &[Handle]) -> Vec<u8> {
    handles.iter().flat_map(|handle| handle.0.expose_provenance().to_ne_bytes()).collect()
}

/// Answers a `clGet…IDs` with `items`, and returns how many there are.
///
/// # Safety
/// `list` is NULL or has `room` writable entries, and `count` is NULL or writable.
#[inline(always)]
pub unsafe fn fill_list(
    items: impl Iterator<Item = Handle>,
    room: cl_uint,
    list: *mut *mut c_void,
    count: *mut cl_uint,
) -> Result<cl_uint, Error> {
    // "CL_INVALID_VALUE if num_entries is equal to zero and the list is not NULL, or if both
    // the count and the list are NULL."
    if if list.is_null() { count.is_null() } else { room == 0 } {
        return Err(CL_INVALID_VALUE);
    }
    let room = if list.is_null() { 0 } else { room };
    let mut total = 0;
    for item in items {
        if total < room {
            // SAFETY: the list has `room` entries.
            unsafe { list.add(total as usize).write(item.0) };
        }
        total += 1;
    }
    if !count.is_null() {
        // SAFETY: the caller's promise.
        unsafe { count.write(total) };
    }
    Ok(total)
}

/// Asks for a count and then for the list. NULLs and repeats are dropped, and a count that grows
/// in between is followed a few times.
pub fn ask_list(
    call: impl Fn(cl_uint, *mut *mut c_void, *mut cl_uint) -> cl_int,
) -> Result<Vec<Handle>, Error> {
    let mut count = 0;
    check(call(0, null_mut(), &mut count))?;
    let mut list: Vec<Handle> = Vec::new();
    for _ in 0..3 {
        if count as usize <= list.len() {
            break;
        }
        list = vec![Handle(null_mut()); LONGEST.min(count as usize)];
        check(call(list.len() as cl_uint, list.as_mut_ptr().cast(), &mut count))?;
    }
    list.truncate(count as usize);
    let mut seen = BTreeSet::new();
    list.retain(|handle| !handle.0.is_null() && seen.insert(*handle));
    Ok(list)
}

/// Asks for a size and then for the value.
pub fn ask_bytes(
    call: impl Fn(usize, *mut c_void, *mut usize) -> cl_int,
) -> Result<Vec<u8>, Error> {
    let mut size = 0;
    check(call(0, null_mut(), &mut size))?;
    if size > LONGEST {
        return Err(CL_INVALID_VALUE);
    }
    // The spare room serves a driver that forgot to count its NUL, or changed its mind.
    let mut bytes = vec![0_u8; size + 256];
    check(call(bytes.len(), bytes.as_mut_ptr().cast(), &mut size))?;
    bytes.truncate(size);
    Ok(bytes)
}

/// Asks for a string, which need be neither terminated nor UTF-8.
pub fn ask_text(call: impl Fn(usize, *mut c_void, *mut usize) -> cl_int) -> Option<String> {
    let bytes = ask_bytes(call).ok()?;
    Some(String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next()?).into_owned())
}

/// Asks for at most `most` handles in one call, as AMD's runtime refuses to tell only their size.
pub fn ask_handles(
    most: usize,
    call: impl Fn(usize, *mut c_void, *mut usize) -> cl_int,
) -> Result<Vec<Handle>, Error> {
    let mut handles = vec![Handle(null_mut()); most.clamp(1, LONGEST)];
    let mut size = size_of_val(&handles[..]);
    check(call(size, handles.as_mut_ptr().cast(), &mut size))?;
    handles.truncate(size / size_of::<Handle>());
    handles.retain(|handle| !handle.0.is_null());
    Ok(handles)
}

/// A type that any bytes are a value of.
///
/// # Safety
/// It has no invalid bit pattern.
pub unsafe trait Plain: Default {}
// SAFETY: integers, and aggregates of integers.
unsafe impl Plain for u32 {}
// SAFETY: as above.
unsafe impl Plain for u64 {}
// SAFETY: as above.
unsafe impl Plain for [u32; 4] {}
// SAFETY: as above.
unsafe impl Plain for [u8; 16] {}
// SAFETY: as above.
unsafe impl Plain for AmdTopology {}

/// Asks for a value of fixed size. An answer of another size is no answer.
pub fn ask_value<T: Plain>(call: impl Fn(usize, *mut c_void, *mut usize) -> cl_int) -> Option<T> {
    let (mut value, mut size) = (T::default(), size_of::<T>());
    check(call(size, (&raw mut value).cast(), &mut size)).ok()?;
    (size == size_of::<T>()).then_some(value)
}
