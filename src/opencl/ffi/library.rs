//! A driver's library, entered the way a loader enters it.

use std::ffi::{CStr, c_void};
use std::fmt;

use super::sys::{self, GetAddress};
use crate::host::image::Image;
use crate::host::library::Library;

/// In bytes. The largest loader that we know, pyopencl's, is a file of 1 MB.
const MAX_LOADER_SIZE: usize = 2 << 20;

/// Whether this image is a copy of clsteer, under whatever name.
pub fn is_clsteer(image: &Image) -> bool {
    image.own_symbol(c"clsteer_marker").is_some()
}

/// Why a library is not a driver.
#[derive(Debug, PartialEq)]
pub enum NotADriver {
    Clsteer,
    /// Calling a loader that is starting would hang.
    Loader,
    NoEntryPoint,
}

impl fmt::Display for NotADriver {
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
    library: Library,
    get_address: GetAddress,
}

impl DriverLibrary {
    pub fn new(library: Library) -> Result<Self, NotADriver> {
        let entry =
            library.symbol(c"clGetExtensionFunctionAddress").ok_or(NotADriver::NoEntryPoint)?;
        let image = Image::containing(entry.addr().get()).ok_or(NotADriver::NoEntryPoint)?;
        if is_clsteer(&image) {
            return Err(NotADriver::Clsteer);
        }
        // A driver may export the API too, and a large one may have any string in it.
        let may_be_loader = image.constant_size() <= MAX_LOADER_SIZE
            && image.own_symbol(c"clCreateFromGLBuffer").is_some()
            && image.own_symbol(c"clIcdGetPlatformIDsKHR").is_none();
        if may_be_loader && image.string_containing("OCL_ICD_VENDORS").is_some() {
            return Err(NotADriver::Loader);
        }
        // SAFETY: the specification gives the function of this name its type.
        let get_address = unsafe { sys::function(entry.as_ptr()) };
        Ok(Self { library, get_address: get_address.ok_or(NotADriver::NoEntryPoint)? })
    }

    pub fn library(&self) -> Library {
        self.library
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
        let mut address = self.extension(name);
        if address.is_null() {
            address = self.library.symbol(name)?.as_ptr();
        }
        // SAFETY: the address is that of the function of this name, whose type is `F`.
        unsafe { sys::function(address) }
    }
}
