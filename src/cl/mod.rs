//! OpenCL's C interface: bindings, dispatch tables, the size/value protocol and the panic guard.

pub mod guard;
mod info;
pub mod sys;
mod table;
pub mod unsupported;

pub use info::{
    Reply, ask_bytes, ask_handles, ask_list, ask_text, ask_value, fill_list, handle_bytes,
};
pub use table::{Slot, Table};

pub(crate) use table::slot;

/// An OpenCL error code, never `CL_SUCCESS`.
pub type Error = sys::cl_int;

pub fn check(status: sys::cl_int) -> Result<(), Error> {
    if status == sys::CL_SUCCESS { Ok(()) } else { Err(status) }
}

/// A driver's platform or device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Handle(pub *mut std::ffi::c_void);

// SAFETY: OpenCL's platforms and devices may be used from any thread.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}
