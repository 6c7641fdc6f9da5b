//! The one model of an ICD loader: how to recognise one, and which drivers it reads.
//!
//! Asking a loader for its version hangs Khronos' during start-up. But a loader contains the name
//! of every variable that it obeys, so the strings of a `libOpenCL` tell what it does. A loader
//! that is linked into something else shares its strings with code of any size and content. That one
//! is known by what it asks of us, and by assumptions under which a pin holds.

use std::cell::Cell;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::OnceLock;

use log::debug;
use serde::{Deserialize, Serialize};

use super::ffi::platform::is_clsteer;
use super::ffi::sys::{self, GetAddress, GetInfo, GetPlatformIds, InitLayer};
use super::vendors::{self, IcdForm, SONAME, SYSTEM_VENDORS, WHEEL_VENDORS};
use crate::sys::dl::{Library, LoadedObject};
use crate::sys::{Env, fs};

/// How far a linked-in loader's strings can lie from one another, where the linker keeps their order.
const STRINGS_RADIUS: usize = 32 * 1024;

/// What a loader has looked up in us while it was loading us as an ICD.
#[derive(Clone, Copy, Default)]
struct Lookups {
    /// The address of its string `clIcdGetPlatformIDsKHR`.
    first_name: usize,
    /// Only ocl-icd asks for `clGetPlatformInfo`.
    has_platform_info: bool,
}

thread_local! {
    /// Those of the last loader that started on this thread.
    static LOOKUPS: Cell<Option<Lookups>> = const { Cell::new(None) };
}

/// Records a name that was given to our `clGetExtensionFunctionAddress`.
pub fn note_lookup(name: &CStr) {
    LOOKUPS.set(match name.to_bytes() {
        b"clIcdGetPlatformIDsKHR" => {
            Some(Lookups { first_name: name.as_ptr().addr(), has_platform_info: false })
        }
        b"clGetPlatformInfo" => LOOKUPS.get().map(|it| Lookups { has_platform_info: true, ..it }),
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

/// Whether the image is a loader and nothing else: `libOpenCL.so.1`, or a wheel's `libOpenCL-1a2b.so`.
pub fn is_loader_library(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes();
    matches!(name.strip_prefix(b"libOpenCL"), Some([b'.' | b'-', ..]))
}

/// This is also the `loader` of a machine file, so a field may be added but never renamed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Loader {
    pub path: PathBuf,
    pub has_layers: bool,
    /// Otherwise it is Khronos' loader or a copy of that.
    pub is_ocl_icd: bool,
    /// It bypasses a tagged table for one of its own.
    pub knows_icd2: bool,
    /// We know that it calls no function that is newer than OpenCL 3.0.
    pub stops_at_opencl_3_0: bool,
    pub reads_filenames: bool,
    pub reads_default_platform: bool,
    /// The directory that it reads when no variable names one.
    pub built_in_vendors: PathBuf,
}

/// What we assume of a loader that we cannot find: the least.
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
    /// One that obeys every loader's variables, for when any loader may come.
    pub fn any() -> Self {
        Self { is_ocl_icd: true, ..Self::default() }
    }

    pub fn recognise(image: Option<&LoadedObject>, env: &Env) -> Self {
        let Some(image) = image else {
            debug!("no loader is on the stack, so we assume one without layers");
            return Self::default();
        };
        let is_library = is_loader_library(image.path());
        let mut loader = if is_library { Self::by_strings(image) } else { Self::linked_in(image) };
        // In a privileged process Khronos' loader ignores the variable.
        loader.has_layers &= loader.is_ocl_icd || !env.privileged;
        debug!(
            "the loader {} is {}, by {}; layers: {}; ICD 2.0: {}; its directory: {}",
            if image.is_executable() { Path::new("in the program") } else { &loader.path }
                .display(),
            if loader.is_ocl_icd { "ocl-icd" } else { "Khronos' or a copy of that" },
            if is_library { "its strings" } else { "what it asked for, as it is linked in" },
            loader.has_layers,
            loader.knows_icd2,
            loader.built_in_vendors.display()
        );
        loader
    }

    fn by_strings(image: &LoadedObject) -> Self {
        let mentions = |text| image.string_containing(text).is_some();
        let is_ocl_icd = mentions("OCL_ICD_PLATFORM_SORT");
        let built_in_vendors = match image.string_containing("/OpenCL/vendors") {
            Some(path) if path.starts_with(b"/") => OsStr::from_bytes(path).into(),
            _ => SYSTEM_VENDORS.into(),
        };
        // OpenCL 3.1 added this function, so every later loader has it too.
        let has_opencl_3_1 = image.own_symbol(c"clGetKernelSuggestedLocalWorkSize").is_some();
        Self {
            path: image.path().to_owned(),
            has_layers: mentions(LAYERS_STRING),
            is_ocl_icd,
            knows_icd2: mentions("clIcdSetPlatformDispatchDataKHR"),
            stops_at_opencl_3_0: is_ocl_icd && !has_opencl_3_1,
            reads_filenames: mentions("OCL_ICD_FILENAMES"),
            reads_default_platform: mentions("OCL_ICD_DEFAULT_PLATFORM"),
            built_in_vendors,
        }
    }

    /// A loader inside a program or another library. Only `has_layers` comes from a string, so it
    /// may be wrong, and no pin may depend on it.
    fn linked_in(image: &LoadedObject) -> Self {
        let lookups = LOOKUPS.get().filter(|it| image.contains(it.first_name)).unwrap_or_default();
        let strings = image.constants_around(lookups.first_name, STRINGS_RADIUS);
        let is_ocl_icd = lookups.has_platform_info;
        Self {
            path: image.path().to_owned(),
            has_layers: strings.is_some_and(reads_layers_variable),
            is_ocl_icd,
            // With these two a driver loses its ICD 2.0 tags, so that any loader calls our hooks.
            knows_icd2: true,
            stops_at_opencl_3_0: true,
            reads_default_platform: is_ocl_icd,
            ..Self::default()
        }
    }

    /// The position of the platform that NULL stands for, or `None` if the user's is nonsense.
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

    /// Whether it passes over a platform that does not list `cl_khr_icd`.
    pub fn demands_icd_extension(&self, env: &Env) -> bool {
        self.is_ocl_icd && env.path("OCL_ICD_ASSUME_ICD_EXTENSION").is_none()
    }

    /// The libraries that a variable gives it, before all others.
    pub fn named_libraries(&self, env: &Env) -> Vec<PathBuf> {
        if self.reads_filenames { env.paths("OCL_ICD_FILENAMES") } else { Vec::new() }
    }

    /// The directory, `.icd` file or library that a variable puts in place of the built-in one.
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

    /// The libraries that the loader tries, in its order. For ocl-icd this may list too many, as
    /// only some builds read subdirectories; see which of them it has opened.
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

// Finds the loader that is calling us.

/// Tells the loaders of a process apart: the address of one's image, or 0 if we cannot find it.
#[derive(Clone, Copy, PartialEq)]
pub struct LoaderId(usize);

impl LoaderId {
    pub fn of(image: Option<&LoadedObject>) -> Self {
        Self(image.map_or(0, LoadedObject::base))
    }
}

/// The first image on the stack beyond clsteer's own. It stays loaded from here on, so that
/// what we keep of it stays valid if the host closes it.
pub fn calling_image() -> Option<LoadedObject> {
    let (own, mut frames) = (LoadedObject::own()?, [null_mut(); 64]);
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
        if let Some(caller) =
            LoadedObject::containing(last.addr()).filter(|image| !is_clsteer(image))
        {
            caller.keep_loaded();
            return Some(caller);
        }
    }
    None
}

// Makes several copies of clsteer in one process act as one.
//
// The copy that was loaded first leads, and the others pass their entry points on to it. It is
// also the one that a loader finds under our SONAME in `OPENCL_LAYERS`.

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
    LoadedObject::own().is_some_and(|own| own.keep_loaded() == Some(library))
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
