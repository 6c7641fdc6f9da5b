//! Converts between OpenCL's error codes and `Result`, and keeps a panic from unwinding into C.
//!
//! Every entry point that can panic runs inside [`status`], [`address`] or [`object`].

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;

use super::sys::{CL_OUT_OF_HOST_MEMORY, CL_SUCCESS, cl_int};

/// An OpenCL error code, never `CL_SUCCESS`.
pub type ErrorCode = cl_int;
pub type Result<T = ()> = std::result::Result<T, ErrorCode>;

pub fn check(status: cl_int) -> Result {
    if status == CL_SUCCESS { Ok(()) } else { Err(status) }
}

/// Runs the body of a call that returns its error code.
pub fn status(body: impl FnOnce() -> Result) -> cl_int {
    catch(body).err().unwrap_or(CL_SUCCESS)
}

/// Runs the body of a call that returns a function's address.
pub fn address(body: impl FnOnce() -> *mut c_void) -> *mut c_void {
    catch(|| Ok(body())).unwrap_or(null_mut())
}

/// Runs the body of a call that returns an object. On `Ok`, the driver has written `errcode_ret`.
///
/// # Safety
/// `errcode_ret` is NULL or writable.
pub unsafe fn object(
    errcode_ret: *mut cl_int,
    body: impl FnOnce() -> Result<*mut c_void>,
) -> *mut c_void {
    catch(body).unwrap_or_else(|error| {
        if !errcode_ret.is_null() {
            // SAFETY: the pointer is not NULL, so it is writable.
            unsafe { errcode_ret.write(error) };
        }
        null_mut()
    })
}

/// Turns a panic into the one error that the specification allows every call to return.
fn catch<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(CL_OUT_OF_HOST_MEMORY))
}
