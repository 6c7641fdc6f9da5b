//! One platform of a real driver, and the driver's own functions for it.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use super::{DriverLibrary, is_clsteer};
use crate::cl::sys::*;
use crate::cl::{Handle, Slot, Table, ask_text, slot};
use crate::host::image::Image;
use crate::machine::PlatformClaims;

/// The functions that a driver's table held before we replaced any.
#[derive(Clone, Copy)]
pub struct Calls {
    pub get_platform_info: GetInfo,
    pub get_device_ids: GetDeviceIds,
    pub get_device_info: GetInfo,
    pub create_context: Option<CreateContext>,
    pub create_context_from_type: Option<CreateContextFromType>,
    pub get_gl_context_info: Option<GetGlContextInfo>,
    pub get_address_for_platform: Option<GetAddressForPlatform>,
}

#[derive(Clone)]
pub struct Platform {
    pub handle: Handle,
    pub table: Table,
    pub calls: Calls,
    pub library: Option<DriverLibrary>,
    /// Without the devices, as asking for those starts them.
    pub claims: PlatformClaims,
}

impl Platform {
    /// `None` for a platform that lacks even the functions that describe it.
    ///
    /// # Safety
    /// `handle` is a platform that a driver or a loader gave.
    pub unsafe fn inspect(handle: Handle) -> Option<Self> {
        // SAFETY: the caller's promise. `Image::containing` below keeps the driver loaded.
        let table = unsafe { Table::of(handle) }?;
        // NVIDIA's table is on the heap, so there a function must show the way.
        // SAFETY: this is one of OpenCL 1.0's slots.
        let addresses =
            [table.as_ptr().addr(), unsafe { table.raw(slot!(clGetPlatformInfo).index) }.addr()];
        let image = addresses.into_iter().find_map(Image::containing);
        let library = image.as_ref().and_then(|image| DriverLibrary::new(image.library?).ok());
        let source = Source { handle, table, library };

        // SAFETY: these are OpenCL 1.0's slots, and none holds a tag.
        let mut calls = unsafe {
            Calls {
                get_platform_info: source.function(slot!(clGetPlatformInfo))?,
                get_device_ids: source.function(slot!(clGetDeviceIDs))?,
                get_device_info: source.function(slot!(clGetDeviceInfo))?,
                create_context: source.function(slot!(clCreateContext)),
                create_context_from_type: source.function(slot!(clCreateContextFromType)),
                get_gl_context_info: source.function(slot!(clGetGLContextInfoKHR)),
                get_address_for_platform: None,
            }
        };
        let text = |name| platform_text(calls.get_platform_info, handle, name).unwrap_or_default();
        let claims = PlatformClaims {
            library: image
                .map(|image| image.path.to_string_lossy().into_owned())
                .unwrap_or_default(),
            name: text(CL_PLATFORM_NAME),
            vendor: text(CL_PLATFORM_VENDOR),
            version: text(CL_PLATFORM_VERSION),
            suffix: text(CL_PLATFORM_ICD_SUFFIX_KHR),
            devices: Vec::new(),
        };
        if claims.version.strip_prefix("OpenCL ").is_some_and(|number| number >= "1.2") {
            // SAFETY: the platform's version says that its table has this slot.
            calls.get_address_for_platform =
                unsafe { source.function(slot!(clGetExtensionFunctionAddressForPlatform)) };
        }
        Some(Self { handle, table, calls, library, claims })
    }

    pub fn has_icd_extension(&self) -> bool {
        let extensions =
            platform_text(self.calls.get_platform_info, self.handle, CL_PLATFORM_EXTENSIONS);
        extensions.is_some_and(|list| list.contains("cl_khr_icd"))
    }

    /// Whether a copy of clsteer has its functions in the table.
    pub fn is_hooked(&self) -> bool {
        Image::containing(self.calls.get_device_ids as usize)
            .is_some_and(|image| is_clsteer(&image))
    }

    /// What an ICD 2.0 driver gives a loader for the function of this name.
    pub fn icd2_function(&self, name: &CStr) -> *mut c_void {
        Source { handle: self.handle, table: self.table, library: self.library }.by_name(name)
    }
}

fn platform_text(get_info: GetInfo, platform: Handle, name: cl_uint) -> Option<String> {
    // SAFETY: the function is the platform's, and `ask_text` passes the room that it states.
    ask_text(|room, value, size| unsafe { get_info(platform.0, name, room, value, size) })
}

/// The two places where a platform's functions can be.
struct Source {
    handle: Handle,
    table: Table,
    library: Option<DriverLibrary>,
}

impl Source {
    /// # Safety
    /// As [`Table::get`].
    unsafe fn function<F: Copy>(&self, slot: Slot<F>) -> Option<F> {
        // SAFETY: the caller's promise, and a function has the type that goes with its name.
        unsafe {
            self.table
                .get(slot)
                .or_else(|| self.table.is_tagged().then(|| function(self.by_name(slot.name)))?)
        }
    }

    fn by_name(&self, name: &CStr) -> *mut c_void {
        // SAFETY: ICD 2.0 gives this function its type, and the platform is the library's.
        unsafe {
            let lookup: Option<GetAddressForPlatform> = self
                .library
                .and_then(|library| library.function(c"clIcdGetFunctionAddressForPlatformKHR"));
            lookup.map_or(null_mut(), |lookup| lookup(self.handle.0, name.as_ptr()))
        }
    }
}
