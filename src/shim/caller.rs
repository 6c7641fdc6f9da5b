//! Finds the loader that is calling us.

use std::ptr::null_mut;

use super::copies;
use crate::driver::is_clsteer;
use crate::host::image::Image;

/// The first image on the stack beyond clsteer's own. It stays loaded from here on, so that
/// what we keep of it stays valid if the host closes it.
pub fn calling_image() -> Option<Image> {
    let mut frames = [null_mut(); 64];
    // SAFETY: the buffer has as many entries as we say.
    let depth = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as libc::c_int) };
    let own = copies::own_image()?;
    let frames = frames.iter().take(depth.max(0) as usize).map(|frame| frame.addr());
    // A sanitizer's wrapper of `backtrace` may come before our own frames.
    let outside =
        frames.skip_while(|&frame| !own.contains(frame)).filter(|&frame| !own.contains(frame));
    outside.filter_map(Image::containing).find(|image| !is_clsteer(image))
}
