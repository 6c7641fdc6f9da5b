//! The variables that make a program's OpenCL loader load clsteer.
//!
//! Adding clsteer to a loader costs no program a driver, but old loaders take no notice of it.
//! Redirecting steers every loader, but leaves no OpenCL to a program that cannot reach our files.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clsteer::config::{Api, Rules};
use clsteer::opencl::loader::{Loader, file_has_layers};
use clsteer::opencl::vendors::{
    self, EXCLUSIVE_VENDORS, IcdForm, LOADER_DIRECTORIES, Registration, SONAME, SYSTEM_VENDORS,
};
use clsteer::sys::{Env, EnvDiff};

use super::extracted_library::ExtractedLibrary;
use super::flatpak;
use crate::error::{Failure, Result};
use crate::probe::resolved::Resolved;
use crate::probe::sources::{Sources, conda_prefix};
use crate::sys::embedded;
use crate::sys::{libraries, process};

const LOADER: &str = "libOpenCL.so.1";

/// With no `command` they are for a shell, which may start any program.
pub fn steered(
    resolved: &Resolved,
    command: Option<&[OsString]>,
    inherited: &Env,
) -> Result<EnvDiff> {
    if command.is_some_and(flatpak::starts_app) {
        return for_flatpak(inherited);
    }
    match library_to_add(resolved, command, inherited)? {
        Some(library) => adding(&library, inherited),
        None => redirecting(&resolved.rules, inherited),
    }
}

/// Leaves the loader no driver, and needs no library to do so.
pub fn closed(inherited: &Env) -> EnvDiff {
    let mut changes = reading("/dev/null/", inherited);
    // The next `env` finds the drivers here.
    if let Ok(drivers) = drivers(Sources::of_run(inherited).exclusive, inherited) {
        changes.set("CLSTEER_VENDORS", drivers);
    }
    changes
}

/// A Flatpak has its own loader and drivers, and inherits our variables but not our files.
fn for_flatpak(inherited: &Env) -> Result<EnvDiff> {
    let mut changes = adding(&ExtractedLibrary::new(inherited)?.library(), inherited)?;
    // An outer `run` or `env` has redirected the loader.
    if inherited.has("CLSTEER_VENDORS") {
        changes.unset("CLSTEER_VENDORS");
        changes.unset("OCL_ICD_VENDORS");
    }
    Ok(changes)
}

/// `None` where a program would be steered less well than by a redirection.
fn library_to_add(
    resolved: &Resolved,
    command: Option<&[OsString]>,
    inherited: &Env,
) -> Result<Option<PathBuf>> {
    if has_other_sources(inherited) {
        return Ok(None);
    }
    let (mut ours, drivers): (Vec<Registration>, Vec<Registration>) =
        vendors::in_directory(Path::new(SYSTEM_VENDORS), 0)
            .into_iter()
            .partition(Registration::names_clsteer);
    ours.retain(libraries::is_64_bit_clsteer);
    if drivers.iter().any(|driver| is_for_us_to_load(driver, &resolved.rules)) {
        return Ok(None);
    }
    let Some(installed) = ours.first().and_then(Registration::library) else {
        let spares_flatpaks = command.is_none() && flatpak::is_installed();
        if spares_flatpaks && !is_layer_too_late(resolved) && have_layers(command, inherited) {
            return Ok(Some(ExtractedLibrary::new(inherited)?.library()));
        }
        return Ok(None);
    };
    // Another build would be loaded first and lead, and may not know our variables.
    let is_this_build = installed.is_absolute()
        && ours.iter().all(|found| found.library() == Some(installed))
        && embedded::is_library(installed);
    // Without layers, we can order only the platforms that we load ourselves.
    let exclusive = vendors::in_directory(Path::new(EXCLUSIVE_VENDORS), 0);
    let needs_layers = !drivers.is_empty() && drivers.len() + exclusive.len() > 1;
    let is_enough = is_this_build && (!needs_layers || have_layers(command, inherited));
    Ok(is_enough.then(|| installed.to_owned()))
}

/// Only a redirection gives every loader the drivers that some loaders find.
fn has_other_sources(inherited: &Env) -> bool {
    Loader::any().named_source(inherited).is_some()
        || !inherited.paths("CLSTEER_VENDORS").is_empty()
        || inherited.paths("OCL_ICD_FILENAMES").iter().any(|library| !library.ends_with(SONAME))
        || conda_prefix(inherited).is_some_and(|prefix| prefix.join("lib").join(LOADER).exists())
}

/// A loader would load a driver that is skipped, and pass over an untidy file.
fn is_for_us_to_load(driver: &Registration, rules: &Rules) -> bool {
    let Ok(content) = &driver.content else { return false };
    content.form != IcdForm::Clean || is_skipped(&content.library, rules)
}

fn is_skipped(library: &Path, rules: &Rules) -> bool {
    rules.skips_library(&library.to_string_lossy()).is_some()
}

/// A layer is loaded after AMD's runtime has started, so only variables can steer that start.
fn is_layer_too_late(Resolved { plan, rules, scan, .. }: &Resolved) -> bool {
    !plan.rocr_changes.is_empty() && (!rules.steers(Api::Hip) || plan.needs_hooks(&scan.machine))
}

/// Whether all the loaders do that the dynamic linker may find, or that come with the program.
fn have_layers(command: Option<&[OsString]>, inherited: &Env) -> bool {
    let mut loaders = libraries::named(Path::new(LOADER), inherited);
    let executable = command.and_then(|words| process::executable(&words[0]).canonicalize().ok());
    for directory in executable.iter().flat_map(|path| path.ancestors().skip(1).take(2)) {
        loaders
            .extend(["", "lib", "lib64", "libs"].map(|below| directory.join(below).join(LOADER)));
    }

    loaders.retain(|loader| !libraries::is_32_bit(loader));
    loaders.iter().all(|loader| file_has_layers(loader) != Some(false))
}

/// Khronos' loader and its copies load `OCL_ICD_FILENAMES` before any driver, which is in time.
fn adding(library: &Path, inherited: &Env) -> Result<EnvDiff> {
    let mut changes = EnvDiff::default();
    for name in ["OPENCL_LAYERS", "OCL_ICD_FILENAMES"] {
        let mut list = inherited.paths(name);
        list.retain(|other| !other.ends_with(SONAME));
        list.insert(0, library.to_owned());
        changes.set(name, joined(list, name)?);
    }
    Ok(changes)
}

/// Points the loader at clsteer alone, and clsteer at the drivers. A 32-bit program cannot load
/// this build, so its loader is given its drivers directly, and any 32-bit clsteer among them.
fn redirecting(rules: &Rules, inherited: &Env) -> Result<EnvDiff> {
    let sources = Sources::of_run(inherited).exclusive;
    let found = vendors::in_exclusive_sources(&sources);
    let for_32_bits: Vec<PathBuf> = found
        .iter()
        .filter_map(Registration::library)
        .filter(|library| !is_skipped(library, rules))
        .filter_map(|library| libraries::for_32_bits(library, inherited))
        .collect();
    // NVIDIA's and ROCm's loaders need the trailing slash.
    let mut changes =
        reading(ExtractedLibrary::vendors(&for_32_bits, inherited)?.join(""), inherited);
    changes.set("CLSTEER_VENDORS", drivers(sources, inherited)?);
    Ok(changes)
}

fn reading(directory: impl Into<OsString>, inherited: &Env) -> EnvDiff {
    let mut changes = EnvDiff::default();
    changes.set("OCL_ICD_VENDORS", directory);
    if inherited.has("OCL_ICD_FILENAMES") {
        changes.unset("OCL_ICD_FILENAMES");
    }
    changes
}

fn drivers(mut sources: Vec<PathBuf>, inherited: &Env) -> Result<OsString> {
    sources.retain(|source| !source.ends_with(SONAME));
    // An empty value would stand for our default directory.
    if sources.is_empty() {
        sources.push(SYSTEM_VENDORS.into());
    }
    let earlier = inherited.paths("CLSTEER_VENDORS");
    let are_defaults = earlier.is_empty() && Loader::any().named_source(inherited).is_none();
    if are_defaults || earlier.contains(&LOADER_DIRECTORIES.into()) {
        sources.push(LOADER_DIRECTORIES.into());
    }
    joined(sources, "CLSTEER_VENDORS")
}

fn joined(paths: Vec<PathBuf>, variable: &str) -> Result<OsString> {
    std::env::join_paths(paths).map_err(|_| {
        Failure::new(format!("a path to the drivers has a colon, which {variable} cannot hold"))
    })
}
