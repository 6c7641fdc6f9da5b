//! Recognises an ICD loader, and knows which drivers it reads.
//!
//! Asking a loader for its version hangs Khronos' during start-up. But a loader contains the name
//! of every variable that it obeys, so its constant strings tell what it does.

#![forbid(unsafe_code)]

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::registration::{self, Form, Registration, SYSTEM_VENDORS, WHEEL_VENDORS};
use crate::host::Variables;
use crate::host::image::{Image, Library};

#[derive(Clone, Debug)]
pub struct Loader {
    pub library: Option<Library>,
    pub path: PathBuf,
    pub has_layers: bool,
    /// Otherwise it is Khronos' loader or a copy of that.
    pub is_ocl_icd: bool,
    reads_filenames: bool,
    /// The directory that it reads when no variable names one.
    pub built_in_vendors: PathBuf,
}

/// What we assume of a caller that we cannot find: the least.
impl Default for Loader {
    fn default() -> Self {
        Self {
            library: None,
            path: PathBuf::new(),
            has_layers: false,
            is_ocl_icd: false,
            reads_filenames: true,
            built_in_vendors: SYSTEM_VENDORS.into(),
        }
    }
}

impl Loader {
    pub fn recognise(image: &Image, variables: &Variables) -> Self {
        let obeys = |variable| image.string_containing(variable).is_some();
        let is_ocl_icd = obeys("OCL_ICD_PLATFORM_SORT");
        let built_in =
            image.string_containing("/OpenCL/vendors").filter(|path| path.starts_with(b"/"));
        Self {
            library: image.library,
            path: image.path.clone(),
            // In a privileged process Khronos' loader ignores the variable.
            has_layers: obeys("OPENCL_LAYERS") && (is_ocl_icd || !variables.privileged),
            is_ocl_icd,
            reads_filenames: obeys("OCL_ICD_FILENAMES"),
            built_in_vendors: built_in
                .map_or(SYSTEM_VENDORS.into(), |path| OsStr::from_bytes(path).into()),
        }
    }

    /// Whether it orders its platforms by their numbers of devices.
    pub fn sorts_platforms(&self, variables: &Variables) -> bool {
        self.is_ocl_icd && variables.raw("OCL_ICD_PLATFORM_SORT").is_none_or(|mode| mode != "none")
    }

    /// Whether it passes over a platform that does not list `cl_khr_icd`.
    pub fn demands_icd_extension(&self, variables: &Variables) -> bool {
        self.is_ocl_icd && variables.path("OCL_ICD_ASSUME_ICD_EXTENSION").is_none()
    }

    /// The libraries that the loader tries, in its order. For ocl-icd this may list too many, as
    /// only some builds read subdirectories; see which of them it has opened.
    pub fn libraries(&self, variables: &Variables) -> Vec<PathBuf> {
        let mut found = Vec::new();
        if self.reads_filenames {
            found.extend(
                variables.paths("OCL_ICD_FILENAMES").into_iter().map(Registration::of_library),
            );
        }
        let named = variables.path("OCL_ICD_VENDORS");
        if self.is_ocl_icd {
            let directory = variables.path("OPENCL_VENDOR_PATH").unwrap_or(&self.built_in_vendors);
            // A bare `x.icd` is looked for in the directory first.
            let file = named.map(|name| directory.join(name)).filter(|file| file.is_file());
            found.extend(registration::at(file.as_deref().or(named).unwrap_or(directory), 1));
        } else {
            found.extend(registration::in_directory(named.unwrap_or(&self.built_in_vendors), 0));
        }
        let own_directory = self.path.parent().and_then(|directory| directory.canonicalize().ok());
        let bundled =
            own_directory.as_deref().filter(|directory| Path::ends_with(directory, WHEEL_VENDORS));
        found.extend(
            bundled.into_iter().flat_map(|directory| registration::in_directory(directory, 0)),
        );

        let takes = |form| form == Form::Clean || (form == Form::ExtraLines && self.is_ocl_icd);
        let contents = found.into_iter().filter_map(|registration| registration.content.ok());
        contents.filter(|(_, form)| takes(*form)).map(|(library, _)| library).collect()
    }
}
