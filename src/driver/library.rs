//! A driver's library, entered the way a loader enters it.

use std::ffi::{CStr, c_void};
use std::fmt;

use super::Platform;
use crate::cl::sys::{self, GetAddress, GetPlatformIds};
use crate::cl::{Error, ask_list};
use crate::host::image::{Image, Library};

pub const SONAME: &str = "libclsteer.so";

/// Whether this image is a copy of clsteer, under whatever name.
pub fn is_clsteer(image: &Image) -> bool {
    image.own_symbol(c"clsteer_marker").is_some()
}

/// Why a library is not a driver.
#[derive(Debug, PartialEq)]
pub enum Refusal {
    Clsteer,
    /// Calling a loader that is starting would hang.
    Loader,
    NoEntryPoint,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Clsteer => "it is clsteer itself",
            Self::Loader => "it is an OpenCL loader, not a driver",
            Self::NoEntryPoint => "it is not an OpenCL driver: it has no clIcdGetPlatformIDsKHR",
        })
    }
}

#[derive(Clone, Copy)]
pub struct DriverLibrary {
    pub library: Library,
    get_address: GetAddress,
}

impl DriverLibrary {
    pub fn new(library: Library) -> Result<Self, Refusal> {
        let entry =
            library.symbol(c"clGetExtensionFunctionAddress").ok_or(Refusal::NoEntryPoint)?;
        let image = Image::containing(entry.as_ptr().addr()).ok_or(Refusal::NoEntryPoint)?;
        if is_clsteer(&image) {
            return Err(Refusal::Clsteer);
        }
        // The first test spares us searching the strings of most drivers, which are large.
        if image.own_symbol(c"clCreateFromGLBuffer").is_some()
            && image.string_containing("OCL_ICD_VENDORS").is_some()
        {
            return Err(Refusal::Loader);
        }
        // SAFETY: the specification gives the function of this name its type.
        let get_address = unsafe { sys::function(entry.as_ptr()) }.ok_or(Refusal::NoEntryPoint)?;
        Ok(Self { library, get_address })
    }

    /// What the driver's `clGetExtensionFunctionAddress` gives for `name`.
    pub fn extension(&self, name: &CStr) -> *mut c_void {
        // SAFETY: the function takes any C string.
        unsafe { (self.get_address)(name.as_ptr()) }
    }

    /// A function that drivers offer as an extension, as a symbol, or both.
    ///
    /// # Safety
    /// `F` is the type of the function of this name.
    pub unsafe fn function<F: Copy>(&self, name: &CStr) -> Option<F> {
        // SAFETY: the caller's promise.
        unsafe {
            sys::function(self.extension(name))
                .or_else(|| sys::function(self.library.symbol(name)?.as_ptr()))
        }
    }

    /// Starts the driver, but not yet its devices.
    pub fn platforms(&self) -> Result<Vec<Platform>, Error> {
        // SAFETY: cl_khr_icd gives the function its type.
        let list: GetPlatformIds =
            unsafe { self.function(c"clIcdGetPlatformIDsKHR") }.ok_or(sys::CL_INVALID_OPERATION)?;
        // SAFETY: `ask_list` passes a list of the size that it states.
        let handles = ask_list(|room, handles, count| unsafe { list(room, handles, count) })?;
        // SAFETY: the handles are the driver's, and its library is never closed.
        let platforms =
            handles.into_iter().filter_map(|handle| unsafe { Platform::inspect(handle) });
        Ok(platforms.collect())
    }
}
