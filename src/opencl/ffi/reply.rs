//! The output arguments of OpenCL's calls: size and value, or count and list.
//!
//! The `Reply` types write our answer for a caller. They keep raw pointers, because C lets a caller
//! overstate a size or pass one buffer twice, which with a slice would be undefined behaviour even if
//! nothing is written. The `ask_*` functions read a driver's answer, and tolerate wrong ones.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::null_mut;

use super::guard::Result;
use super::sys::{CL_INVALID_VALUE, cl_uint};

/// The output arguments of a `clGet…Info`.
pub struct InfoReply<'a> {
    pub(super) param_value_size: usize,
    pub(super) param_value: *mut c_void,
    pub(super) param_value_size_ret: *mut usize,
    buffers: PhantomData<&'a mut [u8]>,
}

impl<'a> InfoReply<'a> {
    /// # Safety
    /// During `'a`, `param_value` is NULL or has `param_value_size` writable bytes, and
    /// `param_value_size_ret` is NULL or writable.
    pub unsafe fn from_raw(
        param_value_size: usize,
        param_value: *mut c_void,
        param_value_size_ret: *mut usize,
    ) -> Self {
        Self { param_value_size, param_value, param_value_size_ret, buffers: PhantomData }
    }

    /// An empty `value` asks only for the size.
    pub fn new(value: &'a mut [u8], size: &'a mut usize) -> Self {
        Self {
            param_value_size: value.len(),
            param_value: if value.is_empty() { null_mut() } else { value.as_mut_ptr().cast() },
            param_value_size_ret: size,
            buffers: PhantomData,
        }
    }

    /// How many bytes the caller has room for.
    pub fn capacity(&self) -> usize {
        if self.param_value.is_null() { 0 } else { self.param_value_size }
    }

    /// Writes the answer's size, and the answer too if the caller gave a buffer.
    pub fn send(&mut self, answer: &[u8]) -> Result {
        if !self.param_value_size_ret.is_null() {
            // SAFETY: the pointer is not NULL, so it is writable.
            unsafe { self.param_value_size_ret.write(answer.len()) };
        }
        if self.param_value.is_null() {
            return Ok(());
        }
        if self.param_value_size < answer.len() {
            return Err(CL_INVALID_VALUE);
        }
        self.write_truncated(answer);
        Ok(())
    }

    pub fn send_text(&mut self, text: &str) -> Result {
        self.send(&[text.as_bytes(), b"\0"].concat())
    }

    /// Copies as much of `bytes` as fits.
    pub fn write_truncated(&mut self, bytes: &[u8]) {
        let length = bytes.len().min(self.capacity());
        if length > 0 {
            // SAFETY: the buffer has at least `length` bytes.
            unsafe { self.param_value.cast::<u8>().copy_from(bytes.as_ptr(), length) };
        }
    }

    /// Zeroes the caller's buffer from this offset to its end.
    pub fn zero_from(&mut self, offset: usize) {
        if offset < self.capacity() {
            // SAFETY: the bytes from `offset` up to the capacity are within the buffer.
            unsafe { self.param_value.byte_add(offset).write_bytes(0, self.capacity() - offset) };
        }
    }
}

/// The output arguments of a `clGet…IDs`.
pub struct ListReply<'a> {
    pub(super) num_entries: cl_uint,
    pub(super) list: *mut *mut c_void,
    pub(super) count_ret: *mut cl_uint,
    buffers: PhantomData<&'a mut [usize]>,
}

impl<'a> ListReply<'a> {
    /// # Safety
    /// During `'a`, `list` is NULL or has `num_entries` writable entries, and `count_ret` is NULL
    /// or writable.
    pub unsafe fn from_raw(
        num_entries: cl_uint,
        list: *mut *mut c_void,
        count_ret: *mut cl_uint,
    ) -> Self {
        Self { num_entries, list, count_ret, buffers: PhantomData }
    }

    /// An empty `list` asks only for the count.
    pub fn new(list: &'a mut [usize], count: &'a mut cl_uint) -> Self {
        Self {
            num_entries: list.len().try_into().unwrap_or(cl_uint::MAX),
            list: if list.is_empty() { null_mut() } else { list.as_mut_ptr().cast() },
            count_ret: count,
            buffers: PhantomData,
        }
    }

    pub fn wants_only_the_count(&self) -> bool {
        self.list.is_null() && !self.count_ret.is_null()
    }

    /// Whether `num_entries` is positive although the list is NULL, which only some drivers reject.
    pub fn has_room_but_no_list(&self) -> bool {
        self.list.is_null() && self.num_entries > 0
    }

    /// Writes as many handles as fit, and their full count.
    #[inline(always)]
    pub fn send<Handle: Copy + Into<usize>>(&mut self, handles: &[Handle]) -> Result {
        let wants_nothing =
            if self.list.is_null() { self.count_ret.is_null() } else { self.num_entries == 0 };
        if wants_nothing {
            return Err(CL_INVALID_VALUE);
        }
        for (index, &handle) in handles[..handles.len().min(self.room())].iter().enumerate() {
            // SAFETY: the index is below the list's room.
            unsafe { self.list.add(index).cast::<usize>().write(handle.into()) };
        }
        self.send_count(handles.len() as cl_uint);
        Ok(())
    }

    pub fn send_count(&mut self, count: cl_uint) {
        if !self.count_ret.is_null() {
            // SAFETY: the pointer is not NULL, so it is writable.
            unsafe { self.count_ret.write(count) };
        }
    }

    /// Zeroes the caller's list from this index to its end.
    #[inline(always)]
    pub fn zero_from(&mut self, start: usize) {
        if start < self.room() {
            // SAFETY: the entries from `start` up to the room are within the list.
            unsafe { self.list.add(start).write_bytes(0, self.room() - start) };
        }
    }

    fn room(&self) -> usize {
        if self.list.is_null() { 0 } else { self.num_entries as usize }
    }
}

/// The longest answer that we believe, in bytes or in handles.
const MAX_REPLY_LENGTH: usize = 1 << 20;

/// Asks for a count and then for the handles. NULLs and repeats are dropped, and a count that
/// grows in between is followed a few times.
pub fn ask_list(call: impl Fn(ListReply) -> Result) -> Result<Vec<usize>> {
    let mut count = 0;
    call(ListReply::new(&mut [], &mut count))?;
    let mut handles = Vec::new();
    for _ in 0..3 {
        if count as usize <= handles.len() {
            break;
        }
        handles = vec![0; MAX_REPLY_LENGTH.min(count as usize)];
        call(ListReply::new(&mut handles, &mut count))?;
    }
    handles.truncate(count as usize);
    let mut seen = BTreeSet::new();
    handles.retain(|&handle| handle != 0 && seen.insert(handle));
    Ok(handles)
}

/// Asks for a size and then for the value.
pub fn ask_bytes(call: impl Fn(InfoReply) -> Result) -> Result<Vec<u8>> {
    let mut size = 0;
    call(InfoReply::new(&mut [], &mut size))?;
    if size > MAX_REPLY_LENGTH {
        return Err(CL_INVALID_VALUE);
    }
    // The extra room is for a driver that forgot to count its NUL, or changed its mind.
    let mut bytes = vec![0; size + 256];
    call(InfoReply::new(&mut bytes, &mut size))?;
    bytes.truncate(size);
    Ok(bytes)
}

/// Asks for a string, which need be neither terminated nor UTF-8.
pub fn ask_text(call: impl Fn(InfoReply) -> Result) -> Option<String> {
    let bytes = ask_bytes(call).ok()?;
    let before_nul = bytes.split(|&byte| byte == 0).next()?;
    Some(String::from_utf8_lossy(before_nul).into_owned())
}

/// Asks for at most `limit` handles in one call, as AMD's runtime refuses to tell only their size.
pub fn ask_handles(limit: usize, call: impl Fn(InfoReply) -> Result) -> Result<Vec<usize>> {
    let mut handles = vec![0_usize; limit.clamp(1, MAX_REPLY_LENGTH)];
    let mut size = size_of_val(handles.as_slice());
    call(InfoReply::new(bytemuck::cast_slice_mut(&mut handles), &mut size))?;
    handles.truncate(size / size_of::<usize>());
    handles.retain(|&handle| handle != 0);
    Ok(handles)
}

/// Asks for a value of fixed size. `None` if the answer has another size.
pub fn ask_value<T: bytemuck::Pod>(call: impl Fn(InfoReply) -> Result) -> Option<T> {
    let mut value = T::zeroed();
    let mut size = size_of::<T>();
    call(InfoReply::new(bytemuck::bytes_of_mut(&mut value), &mut size)).ok()?;
    (size == size_of::<T>()).then_some(value)
}
