//! Finds the loader that is calling us.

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
    let mut frames = [null_mut(); 64];
    // SAFETY: the buffer has as many entries as we say.
    let depth = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as libc::c_int) };
    let own = Image::own()?;
    let caller = frames
        .iter()
        .take(depth.max(0) as usize)
        .map(|frame| frame.addr())
        // A sanitizer's wrapper of `backtrace` may come before our own frames.
        .skip_while(|&frame| !own.contains(frame))
        .filter(|&frame| !own.contains(frame))
        .filter_map(Image::containing)
        .find(|image| !is_clsteer(image))?;
    caller.keep_loaded();
    Some(caller)
}
