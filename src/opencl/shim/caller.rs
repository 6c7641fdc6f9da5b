//! Finds the loader that is calling us.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use crate::host::image::Image;
use crate::opencl::ffi::is_clsteer;

/// Tells the loaders of a process apart: the address of one's image, or 0 if we cannot find it.
#[derive(Clone, Copy, PartialEq)]
pub struct LoaderId(usize);

impl LoaderId {
    pub fn of(image: Option<&Image>) -> Self {
        Self(image.map_or(0, Image::base))
    }
}

/// The first image on the stack beyond clsteer's own. It stays loaded from here on, so that
/// what we keep of it stays valid if the host closes it.
pub fn calling_image() -> Option<Image> {
    let (own, mut frames) = (Image::own()?, [null_mut(); 64]);
    // One frame at a time, as those of the host can crash the unwinder. Wine's do.
    for depth in 1..=frames.len() {
        // SAFETY: the buffer has at least as many entries as we say.
        if unsafe { libc::backtrace(frames.as_mut_ptr(), depth as c_int) } < depth as c_int {
            break;
        }
        let is_own = |frame: &*mut c_void| own.contains(frame.addr());
        let (last, inner) = frames[..depth].split_last()?;
        // A sanitizer's wrapper of `backtrace` may come before our own frames.
        if is_own(last) || !inner.iter().any(is_own) {
            continue;
        }
        if let Some(caller) = Image::containing(last.addr()).filter(|image| !is_clsteer(image)) {
            caller.keep_loaded();
            return Some(caller);
        }
    }
    None
}
