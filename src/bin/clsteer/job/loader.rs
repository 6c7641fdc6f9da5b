//! The variables that make a program's OpenCL loader load clsteer.

use std::ffi::OsString;

use clsteer::host::{Changes, Variables};
use clsteer::opencl::registration::SYSTEM_VENDORS;

use super::private_copy::PrivateCopy;
use crate::failure::{Failure, Result};
use crate::survey::Sources;

/// Points the loader at clsteer alone, and clsteer at the drivers.
pub fn steered(inherited: &Variables) -> Result<Changes> {
    // NVIDIA's and ROCm's loaders need the trailing slash.
    let mut changes = reading(PrivateCopy::new(inherited)?.vendors().join(""), inherited);
    changes.set("CLSTEER_VENDORS", drivers(inherited)?);
    Ok(changes)
}

/// Leaves the loader no driver, and needs no library to do so.
pub fn closed(inherited: &Variables) -> Changes {
    let mut changes = reading("/dev/null/", inherited);
    // The next `env` finds the drivers here.
    if let Ok(drivers) = drivers(inherited) {
        changes.set("CLSTEER_VENDORS", drivers);
    }
    changes
}

fn reading(directory: impl Into<OsString>, inherited: &Variables) -> Changes {
    let mut changes = Changes::default();
    changes.set("OCL_ICD_VENDORS", directory);
    if inherited.has("OCL_ICD_FILENAMES") {
        changes.unset("OCL_ICD_FILENAMES");
    }
    changes
}

fn drivers(inherited: &Variables) -> Result<OsString> {
    let mut sources = Sources::of_run(inherited).exclusive;
    // An empty value would stand for our default directory.
    if sources.is_empty() {
        sources.push(SYSTEM_VENDORS.into());
    }
    std::env::join_paths(sources).map_err(|_| {
        Failure::new("a path to the drivers has a colon, which CLSTEER_VENDORS cannot hold")
    })
}
