//! What AMD's runtime calls in place of `getenv`, `fopen` and `open`.
//!
//! `PER_NODE` says whether the runtime reads `HSA_OVERRIDE_GFX_VERSION_<n>`. Whatever goes wrong in
//! a hook, the call goes on to the C library.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::panic::catch_unwind;
use std::ptr::null;

use nix::errno::Errno;

use super::start;
use crate::host::text::decimal;
use crate::plan::rocr::{OVERRIDE, VISIBLE_DEVICES};

thread_local! {
    /// The KFD node whose `properties` this thread's runtime opened last. A runtime without
    /// per-node overrides asks for the global one right after that, once for each GPU.
    static LAST_NODE: Cell<Option<u32>> = const { Cell::new(None) };
}

/// # Safety
/// As `getenv`.
pub unsafe extern "C" fn getenv<const PER_NODE: bool>(name: *const c_char) -> *const c_char {
    // SAFETY: getenv takes only a C string.
    let bytes = unsafe { CStr::from_ptr(name) }.to_bytes();
    match catch_unwind(|| variable(bytes, PER_NODE)) {
        Ok(Some(value)) => value.map_or(null(), CStr::as_ptr),
        // SAFETY: this is the very call that the runtime meant to make.
        _ => unsafe { libc::getenv(name) },
    }
}

fn variable(name: &[u8], has_node_overrides: bool) -> Option<Option<&'static CStr>> {
    // The runtime asks for this before it looks at any GPU. Deciding at no other call keeps us out
    // of a start that was already under way when we came.
    if name == VISIBLE_DEVICES.as_bytes() {
        start::decide(has_node_overrides);
    }
    let start = start::decided(has_node_overrides)?;
    if !has_node_overrides && name == OVERRIDE.as_bytes() {
        return LAST_NODE.get().and_then(|node| start.override_for(node)).or(start.variable(name));
    }
    start.variable(name)
}

/// # Safety
/// As `fopen`.
pub unsafe extern "C" fn fopen(path: *const c_char, mode: *const c_char) -> *mut libc::FILE {
    // SAFETY: fopen takes only a C string.
    if let Some(node) = node_of_properties(unsafe { CStr::from_ptr(path) }) {
        LAST_NODE.set(Some(node));
    }
    // SAFETY: this is the very call that the runtime meant to make.
    unsafe { libc::fopen(path, mode) }
}

fn node_of_properties(path: &CStr) -> Option<u32> {
    let (_, rest) = path.to_str().ok()?.split_once("/topology/nodes/")?;
    decimal(rest.strip_suffix("/properties")?)
}

/// A skipped GPU's render node is missing, as in a container that was not given it.
///
/// # Safety
/// As `open`. Linux passes its optional third argument where a fixed one would be.
pub unsafe extern "C" fn open<const PER_NODE: bool>(
    path: *const c_char,
    flags: c_int,
    mode: libc::mode_t,
) -> c_int {
    // SAFETY: open takes only a C string.
    let bytes = unsafe { CStr::from_ptr(path) }.to_bytes();
    if start::decided(PER_NODE).is_some_and(|start| start.skips_file(bytes)) {
        Errno::ENOENT.set();
        return -1;
    }
    // SAFETY: this is the very call that the runtime meant to make.
    unsafe { libc::open(path, flags, mode) }
}
