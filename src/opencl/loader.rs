//! Identifies the ICD loader that is calling us, and predicts which drivers it loads.
//!
//! Asking a loader for its version hangs Khronos' during start-up. But a loader contains the name
//! of every environment variable that it reads, so the strings of a `libOpenCL` tell what it does.
//!
//! A loader that is linked into something else shares its strings with unrelated code of any size.
//! We identify that by what it looks up in us, and otherwise assume what is safe for a pin.

use std::cell::Cell;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use log::debug;
use serde::{Deserialize, Serialize};

use super::ffi::platform::is_clsteer;
use super::vendors::{self, IcdForm, SYSTEM_VENDORS, WHEEL_VENDORS};
use crate::sys::dl::LoadedObject;
use crate::sys::{Env, fs};

/// What a loader supports, and which environment variables it reads.
///
/// This is also the `loader` table of a machine file, so the stored names must not change.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Loader {
    pub path: PathBuf,
    pub has_layers: bool,
    /// It is ocl-icd, rather than Khronos' loader or a fork of that.
    pub is_ocl_icd: bool,
    /// It supports ICD 2.0, and so builds its own table for a driver whose table is tagged.
    pub knows_icd2: bool,
    /// We know that it calls no function that is newer than OpenCL 3.0.
    pub stops_at_opencl_3_0: bool,
    /// It reads `OCL_ICD_FILENAMES`.
    pub reads_filenames: bool,
    /// It reads `OCL_ICD_DEFAULT_PLATFORM`.
    pub reads_default_platform: bool,
    /// Its directory of `.icd` files, unless an environment variable names another.
    pub built_in_vendors: PathBuf,
}

/// A loader that we cannot find is assumed to have no optional feature.
impl Default for Loader {
    fn default() -> Self {
        Self {
            path: PathBuf::new(),
            has_layers: false,
            is_ocl_icd: false,
            knows_icd2: false,
            stops_at_opencl_3_0: false,
            reads_filenames: true,
            reads_default_platform: false,
            built_in_vendors: SYSTEM_VENDORS.into(),
        }
    }
}

impl Loader {
    /// A loader that reads the environment variables of all loaders, for when any may be used.
    pub fn any() -> Self {
        Self { is_ocl_icd: true, ..Self::default() }
    }

    /// Identifies the loader that is, or is linked into, this object.
    pub fn recognise(object: Option<&LoadedObject>, env: &Env) -> Self {
        let Some(object) = object else {
            debug!("no loader is on the stack, assuming one without layers");
            return Self::default();
        };
        let is_library = is_loader_library(object.path());
        let mut loader =
            if is_library { Self::from_strings(object) } else { Self::from_lookups(object) };
        // In a privileged process Khronos' loader ignores the variable.
        loader.has_layers &= loader.is_ocl_icd || !env.privileged;
        debug!(
            "the loader {} is {}, by {}; layers: {}; ICD 2.0: {}; its directory: {}",
            if object.is_executable() { Path::new("in the program") } else { &loader.path }
                .display(),
            if loader.is_ocl_icd { "ocl-icd" } else { "Khronos' or a copy of that" },
            if is_library { "its strings" } else { "what it asked for, as it is linked in" },
            loader.has_layers,
            loader.knows_icd2,
            loader.built_in_vendors.display()
        );
        loader
    }

    /// Identifies a `libOpenCL` by the strings and symbols in it.
    fn from_strings(object: &LoadedObject) -> Self {
        let mentions = |text| object.string_containing(text).is_some();
        let is_ocl_icd = mentions("OCL_ICD_PLATFORM_SORT");
        let built_in_vendors = match object.string_containing("/OpenCL/vendors") {
            Some(path) if path.starts_with(b"/") => OsStr::from_bytes(path).into(),
            _ => SYSTEM_VENDORS.into(),
        };
        // OpenCL 3.1 added this function, so every later loader has it too.
        let has_opencl_3_1 = object.own_symbol(c"clGetKernelSuggestedLocalWorkSize").is_some();
        Self {
            path: object.path().to_owned(),
            has_layers: mentions(LAYERS_STRING),
            is_ocl_icd,
            knows_icd2: mentions("clIcdSetPlatformDispatchDataKHR"),
            stops_at_opencl_3_0: is_ocl_icd && !has_opencl_3_1,
            reads_filenames: mentions("OCL_ICD_FILENAMES"),
            reads_default_platform: mentions("OCL_ICD_DEFAULT_PLATFORM"),
            built_in_vendors,
        }
    }

    /// Identifies a loader that is linked into a program or another library. `has_layers` comes from a
    /// nearby string, so it may be wrong, and no pin may depend on it.
    fn from_lookups(object: &LoadedObject) -> Self {
        let lookups =
            LOOKUPS.get().filter(|seen| object.contains(seen.first_name)).unwrap_or_default();
        let strings = object.constants_around(lookups.first_name, STRINGS_RADIUS);
        let is_ocl_icd = lookups.has_platform_info;
        Self {
            path: object.path().to_owned(),
            has_layers: strings.is_some_and(reads_layers_variable),
            is_ocl_icd,
            // These two make us remove a driver's ICD 2.0 tags, so that any loader calls our hooks. The
            // driver then looks like any other of OpenCL 3.0, also to a loader that is newer than that.
            knows_icd2: true,
            stops_at_opencl_3_0: true,
            reads_default_platform: is_ocl_icd,
            ..Self::default()
        }
    }

    /// The position of the platform that NULL stands for, or `None` if the user's setting is invalid.
    pub fn default_platform(&self, env: &Env) -> Option<usize> {
        match env.text("OCL_ICD_DEFAULT_PLATFORM") {
            Some(position) if self.reads_default_platform => position.parse().ok(),
            _ => Some(0),
        }
    }

    /// Whether it orders its platforms by their numbers of devices.
    pub fn sorts_platforms(&self, env: &Env) -> bool {
        self.is_ocl_icd && env.raw("OCL_ICD_PLATFORM_SORT").is_none_or(|mode| mode != "none")
    }

    /// Whether it skips a platform that does not list `cl_khr_icd`.
    pub fn demands_icd_extension(&self, env: &Env) -> bool {
        self.is_ocl_icd && env.path("OCL_ICD_ASSUME_ICD_EXTENSION").is_none()
    }

    /// The libraries in `OCL_ICD_FILENAMES`, which it loads before all others.
    pub fn named_libraries(&self, env: &Env) -> Vec<PathBuf> {
        if self.reads_filenames { env.paths("OCL_ICD_FILENAMES") } else { Vec::new() }
    }

    /// The directory, `.icd` file or library that the environment puts in place of the built-in one.
    pub fn named_source(&self, env: &Env) -> Option<PathBuf> {
        let named = env.path("OCL_ICD_VENDORS");
        if !self.is_ocl_icd {
            return named.map(Path::to_owned);
        }
        let directory = env.path("OPENCL_VENDOR_PATH");
        let Some(named) = named else { return directory.map(Path::to_owned) };
        // A bare `x.icd` is looked for in the directory first.
        let file = directory.unwrap_or(&self.built_in_vendors).join(named);
        Some(if file.is_file() { file } else { named.to_owned() })
    }

    /// The libraries that the loader tries, in its order. For ocl-icd this may list too many, as only
    /// some builds read subdirectories, so check which of them are loaded.
    pub fn libraries(&self, env: &Env) -> Vec<PathBuf> {
        let source = self.named_source(env).unwrap_or(self.built_in_vendors.clone());
        let mut found = if self.is_ocl_icd {
            vendors::in_source(&source, 1)
        } else {
            vendors::in_directory(&source, 0)
        };
        if let Some(Ok(directory)) = self.path.parent().map(Path::canonicalize) {
            if directory.ends_with(WHEEL_VENDORS) {
                found.extend(vendors::in_directory(&directory, 0));
            }
        }
        let mut libraries = self.named_libraries(env);
        for content in found.into_iter().filter_map(|registration| registration.content.ok()) {
            if content.form == IcdForm::Clean
                || (content.form == IcdForm::ExtraLines && self.is_ocl_icd)
            {
                libraries.push(content.library);
            }
        }
        libraries
    }
}

/// Tells the loaders of a process apart: a loader's base address, or 0 if we cannot find it.
#[derive(Clone, Copy, PartialEq)]
pub struct LoaderId(usize);

impl LoaderId {
    pub fn new(object: Option<&LoadedObject>) -> Self {
        Self(object.map_or(0, LoadedObject::base))
    }
}

/// Finds the loader: the first object on the call stack that is not clsteer. It is kept loaded from
/// here on, so that our pointers into it stay valid if the program closes it.
pub fn calling_object() -> Option<LoadedObject> {
    let (own, mut frames) = (LoadedObject::own()?, [null_mut(); 64]);
    // Unwind one frame at a time, as the program's own frames can crash the unwinder. Wine's do.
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
        if let Some(caller) =
            LoadedObject::containing(last.addr()).filter(|object| !is_clsteer(object))
        {
            caller.keep_loaded();
            return Some(caller);
        }
    }
    None
}

/// How far apart a linked-in loader's strings can be, in bytes, if the linker keeps their order.
const STRINGS_RADIUS: usize = 32 * 1024;

/// What a loader has passed to our `clGetExtensionFunctionAddress`.
#[derive(Clone, Copy, Default)]
struct Lookups {
    /// The address of its string `clIcdGetPlatformIDsKHR`. Its other strings are near that.
    first_name: usize,
    /// Only ocl-icd asks for `clGetPlatformInfo`.
    has_platform_info: bool,
}

thread_local! {
    /// The look-ups of the last loader that started on this thread.
    static LOOKUPS: Cell<Option<Lookups>> = const { Cell::new(None) };
}

/// Records a name that was given to our `clGetExtensionFunctionAddress`.
pub fn note_lookup(name: &CStr) {
    LOOKUPS.set(match name.to_bytes() {
        b"clIcdGetPlatformIDsKHR" => {
            Some(Lookups { first_name: name.as_ptr().addr(), has_platform_info: false })
        }
        b"clGetPlatformInfo" => {
            LOOKUPS.get().map(|seen| Lookups { has_platform_info: true, ..seen })
        }
        _ => return,
    });
}

/// A loader supports layers if it contains this C string, the name of their environment variable.
const LAYERS_STRING: &str = "OPENCL_LAYERS\0";

fn reads_layers_variable(bytes: &[u8]) -> bool {
    memchr::memmem::find(bytes, LAYERS_STRING.as_bytes()).is_some()
}

/// Whether the loader in this file supports layers, without loading it. `None` if the file cannot
/// be read.
pub fn file_has_layers(path: &Path) -> Option<bool> {
    const MAX_KIB: u64 = 16 * 1024;
    Some(reads_layers_variable(&fs::read(path, MAX_KIB).ok()?))
}

/// Whether the file is a loader and nothing else: `libOpenCL.so.1`, or a wheel's `libOpenCL-1a2b.so`.
pub fn is_loader_library(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes();
    matches!(name.strip_prefix(b"libOpenCL"), Some([b'.' | b'-', ..]))
}
