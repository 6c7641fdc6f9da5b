//! Makes several copies of clsteer in one process act as one.
//!
//! The copy that was loaded first leads, and the others pass their entry points on to it. It is
//! also the one that a loader finds under our SONAME in `OPENCL_LAYERS`.

use std::ffi::CStr;
use std::path::Path;

use crate::cl::sys;
use crate::driver::SONAME;
use crate::host::image::{Image, Library};

pub(super) fn own_image() -> Option<Image> {
    Image::containing(own_image as fn() -> _ as usize)
}

/// Whether our SONAME leads to this copy. It does not if a packager has changed it.
pub(super) fn is_found_by_soname() -> bool {
    let first = Library::loaded(Path::new(SONAME));
    first.is_some() && own_image().is_some_and(|own| own.library == first)
}

/// The leading copy's export of this name, or `own` if we lead.
///
/// # Safety
/// `F` is the type of that export.
pub unsafe fn leading<F: Copy>(name: &CStr, own: F) -> F {
    let export = Library::loaded(Path::new(SONAME)).and_then(|first| first.symbol(name));
    let foreign = export
        .filter(|export| own_image().is_some_and(|own| !own.contains(export.as_ptr().addr())));
    // SAFETY: the caller's promise; exports keep their types in every release.
    foreign.and_then(|export| unsafe { sys::function(export.as_ptr()) }).unwrap_or(own)
}
