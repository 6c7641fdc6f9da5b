//! Makes several copies of clsteer in one process act as one.
//!
//! The copy that was loaded first leads, and the others pass their entry points on to it. It is
//! also the one that a loader finds under our SONAME in `OPENCL_LAYERS`.

use std::ffi::CStr;
use std::path::Path;
use std::sync::OnceLock;

use crate::host::image::Image;
use crate::host::library::Library;
use crate::opencl::ffi::sys::{self, GetAddress, GetInfo, GetPlatformIds, InitLayer};
use crate::opencl::registration::SONAME;

/// The entry points that only the leading copy serves.
pub struct EntryPoints {
    pub get_address: GetAddress,
    pub get_platform_ids: GetPlatformIds,
    pub get_platform_info: GetInfo,
    pub init_layer: InitLayer,
}

static OTHER_LEADER: OnceLock<EntryPoints> = OnceLock::new();

/// The entry points of the leading copy, unless that is this one.
pub fn other_leader() -> Option<&'static EntryPoints> {
    OTHER_LEADER.get()
}

/// Runs while we are being loaded. At any later time, a call to the dynamic linker could clear an
/// error that the host has yet to fetch with `dlerror`.
pub fn find_leader() {
    let Some(first) = Library::loaded(Path::new(SONAME)) else { return };
    if is_own(first) {
        return;
    }
    if let Some(entry_points) = EntryPoints::of(first) {
        OTHER_LEADER.get_or_init(|| entry_points);
    }
}

/// Whether our SONAME leads to this copy. It does not if a packager has changed it.
pub fn is_found_by_soname() -> bool {
    Library::loaded(Path::new(SONAME)).is_some_and(is_own)
}

fn is_own(library: Library) -> bool {
    Image::own().is_some_and(|own| own.keep_loaded() == Some(library))
}

impl EntryPoints {
    fn of(copy: Library) -> Option<Self> {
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
