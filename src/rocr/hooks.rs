//! What AMD's runtime calls in place of `getenv` and `fopen`.
//!
//! `PER_NODE` says whether the runtime reads `HSA_OVERRIDE_GFX_VERSION_<n>`. Whatever goes wrong in
//! a hook, the call goes on to the C library.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::panic::catch_unwind;
use std::ptr::{null, null_mut};

use super::start;
use crate::host::text::decimal;
use crate::plan::rocr::{OVERRIDE, VISIBLE_DEVICES};
use crate::reentry::protected;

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

/// Notes which KFD node the runtime is reading, and reports a skipped GPU as having no SIMDs.
///
/// The runtime takes such a node for no GPU, but still opens its render node. It must: it sets a
/// memory policy on every GPU, Linux refuses that for an unopened one, and then no GPU works.
///
/// # Safety
/// As `fopen`.
pub unsafe extern "C" fn fopen<const PER_NODE: bool>(
    path: *const c_char,
    mode: *const c_char,
) -> *mut libc::FILE {
    // SAFETY: fopen takes only a C string.
    let name = unsafe { CStr::from_ptr(path) }.to_str().unwrap_or_default();
    if let Some(node) = node_of_properties(name) {
        LAST_NODE.set(Some(node));
        if start::decided(PER_NODE).is_some_and(|start| start.skips_node(node)) {
            if let Ok(Some(stream)) = catch_unwind(|| protected(|| open_without_simds(name))) {
                return stream;
            }
        }
    }
    // SAFETY: this is the very call that the runtime meant to make.
    unsafe { libc::fopen(path, mode) }
}

fn node_of_properties(path: &str) -> Option<u32> {
    let (_, rest) = path.split_once("/topology/nodes/")?;
    decimal(rest.strip_suffix("/properties")?)
}

/// Opens a copy of a node's `properties` in which `simd_count` is 0.
fn open_without_simds(path: &str) -> Option<*mut libc::FILE> {
    let properties = std::fs::read_to_string(path).ok()?;
    let text: String = properties
        .split_inclusive('\n')
        .map(|line| if line.starts_with("simd_count ") { "simd_count 0\n" } else { line })
        .collect();
    // SAFETY: given no buffer, the stream allocates one and frees it in `fclose`. It is used only
    // if it opened, and `text` has the length that we state.
    unsafe {
        // The extra byte is for the NUL that the stream appends.
        let stream = libc::fmemopen(null_mut(), text.len() + 1, c"w+".as_ptr());
        if stream.is_null() {
            return None;
        }
        libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream);
        libc::rewind(stream);
        Some(stream)
    }
}
