//! Keeps a panic from crossing into C. Every entry point runs inside one of these.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;

use super::Error;
use super::sys::{CL_OUT_OF_HOST_MEMORY, CL_SUCCESS, cl_int};

/// The one error that the specification allows every call to give.
const PANICKED: Error = CL_OUT_OF_HOST_MEMORY;

#[inline(always)]
fn caught<T>(body: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(PANICKED))
}

/// For a call that returns its error code.
#[inline(always)]
pub fn status(body: impl FnOnce() -> Result<(), Error>) -> cl_int {
    caught(body).err().unwrap_or(CL_SUCCESS)
}

/// For a call that returns a function's address.
pub fn address(body: impl FnOnce() -> *mut c_void) -> *mut c_void {
    caught(|| Ok(body())).unwrap_or(null_mut())
}

/// For a call that returns an object. On `Ok`, the driver has written `error_code` itself.
///
/// # Safety
/// `error_code` is NULL or writable.
pub unsafe fn object(
    error_code: *mut cl_int,
    body: impl FnOnce() -> Result<*mut c_void, Error>,
) -> *mut c_void {
    caught(body).unwrap_or_else(|error| {
        // SAFETY: the caller's promise.
        if let Some(error_code) = unsafe { error_code.as_mut() } {
            *error_code = error;
        }
        null_mut()
    })
}
