//! Makes several copies of clsteer in one process act as one.
//!
//! The copy that was loaded first is the primary one, and the others forward their entry points to
//! it. It is also the one that a loader finds under our SONAME in `OPENCL_LAYERS`.

use std::ffi::CStr;
use std::path::Path;
use std::sync::OnceLock;

use super::ffi::sys::{self, GetAddress, GetInfo, GetPlatformIds, InitLayer};
use super::vendors::SONAME;
use crate::sys::dl::{Library, LoadedObject};

/// The entry points that only the primary copy implements.
pub struct EntryPoints {
    pub get_address: GetAddress,
    pub get_platform_ids: GetPlatformIds,
    pub get_platform_info: GetInfo,
    pub init_layer: InitLayer,
}

static OTHER_COPY: OnceLock<EntryPoints> = OnceLock::new();

/// The entry points of the primary copy, unless that is this one.
pub fn other_copy() -> Option<&'static EntryPoints> {
    OTHER_COPY.get()
}

/// Looks for an earlier copy. Only the constructor may call this: later, a call to the dynamic linker
/// could clear an error that the program has yet to fetch with `dlerror`.
pub fn find() {
    let Some(first) = Library::loaded(Path::new(SONAME)) else { return };
    if is_own(first) {
        return;
    }
    if let Some(entry_points) = EntryPoints::from_library(first) {
        OTHER_COPY.get_or_init(|| entry_points);
    }
}

/// Whether our SONAME leads to this copy. It does not if a packager has changed it.
pub fn is_found_by_soname() -> bool {
    Library::loaded(Path::new(SONAME)).is_some_and(is_own)
}

fn is_own(library: Library) -> bool {
    LoadedObject::own().is_some_and(|own| own.keep_loaded() == Some(library))
}

impl EntryPoints {
    fn from_library(copy: Library) -> Option<Self> {
        let export = |name: &CStr| Some(copy.symbol(name)?.as_ptr());
        // SAFETY: the exports of clsteer keep their types in every release.
        unsafe {
            Some(Self {
                get_address: sys::function(export(c"clGetExtensionFunctionAddress")?)?,
                get_platform_ids: sys::function(export(c"clIcdGetPlatformIDsKHR")?)?,
                get_platform_info: sys::function(export(c"clGetPlatformInfo")?)?,
                init_layer: sys::function(export(c"clInitLayer")?)?,
            })
        }
    }
}
