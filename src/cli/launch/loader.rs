//! The environment variables that make a program's OpenCL loader load clsteer.
//!
//! There are two ways. [`add_library`] adds clsteer to what the loader loads anyway: no program
//! loses a driver, but old loaders ignore it. [`redirect`] points the loader at clsteer alone: every
//! loader obeys, but a program that cannot reach our files has no OpenCL.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::config::{Api, Rules};
use crate::opencl::loader::{Loader, file_has_layers};
use crate::opencl::vendors::{
    self, EXCLUSIVE_VENDORS, IcdForm, LOADER_DIRECTORIES, Registration, SONAME, SYSTEM_VENDORS,
};
use crate::sys::{Env, EnvDiff};

use super::extracted_library::ExtractedLibrary;
use super::flatpak;
use crate::cli::error::{Failure, Result};
use crate::cli::probe::resolved::Resolved;
use crate::cli::probe::sources::{Sources, conda_prefix};
use crate::cli::sys::embedded;
use crate::cli::sys::{libraries, process};

const LOADER: &str = "libOpenCL.so.1";

/// Makes the loader load clsteer. With no `command` it is for a shell, which may start any program.
pub fn steer(
    resolved: &Resolved,
    command: Option<&[OsString]>,
    inherited: &Env,
) -> Result<EnvDiff> {
    if command.is_some_and(flatpak::starts_app) {
        return for_flatpak(inherited);
    }
    match library_to_add(resolved, command, inherited)? {
        Some(library) => add_library(&library, inherited),
        None => redirect(&resolved.rules, inherited),
    }
}

/// Leaves the loader without a driver. This needs no extracted library.
pub fn deny_all(inherited: &Env) -> EnvDiff {
    let mut diff = set_vendor_directory("/dev/null/", inherited);
    // The next `env` finds the drivers here.
    if let Ok(drivers) = driver_sources(Sources::for_run(inherited).exclusive, inherited) {
        diff.set("CLSTEER_VENDORS", drivers);
    }
    diff
}

/// Adds our library for a Flatpak, which has its own loader and drivers, and inherits our
/// environment but not our files.
fn for_flatpak(inherited: &Env) -> Result<EnvDiff> {
    let mut diff = add_library(&ExtractedLibrary::new(inherited)?.library(), inherited)?;
    // An outer `run` or `env` has redirected the loader.
    if inherited.has("CLSTEER_VENDORS") {
        diff.unset("CLSTEER_VENDORS");
        diff.unset("OCL_ICD_VENDORS");
    }
    Ok(diff)
}

/// The library for [`add_library`]. `None` if [`redirect`] would steer the program better.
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
    if drivers.iter().any(|driver| must_bypass_loader(driver, &resolved.rules)) {
        return Ok(None);
    }
    let Some(installed) = ours.first().and_then(Registration::library) else {
        let may_start_flatpak = command.is_none() && flatpak::is_installed();
        if may_start_flatpak
            && !must_load_before_rocr(resolved)
            && loaders_have_layers(command, inherited)
        {
            return Ok(Some(ExtractedLibrary::new(inherited)?.library()));
        }
        return Ok(None);
    };
    // Another build would be loaded first and do the steering, and may not know our variables.
    let is_this_build = installed.is_absolute()
        && ours.iter().all(|found| found.library() == Some(installed))
        && embedded::is_library(installed);
    // Without layers, we can order only the platforms that we load ourselves.
    let exclusive = vendors::in_directory(Path::new(EXCLUSIVE_VENDORS), 0);
    let needs_layers = !drivers.is_empty() && drivers.len() + exclusive.len() > 1;
    let is_enough = is_this_build && (!needs_layers || loaders_have_layers(command, inherited));
    Ok(is_enough.then(|| installed.to_owned()))
}

/// Whether there are drivers that only some loaders find. Only a redirection gives those to every
/// loader.
fn has_other_sources(inherited: &Env) -> bool {
    Loader::any().named_source(inherited).is_some()
        || !inherited.paths("CLSTEER_VENDORS").is_empty()
        || inherited.paths("OCL_ICD_FILENAMES").iter().any(|library| !library.ends_with(SONAME))
        || conda_prefix(inherited).is_some_and(|prefix| prefix.join("lib").join(LOADER).exists())
}

/// Whether the loader would treat a driver wrongly: load one that the rules skip, or ignore an
/// `.icd` file that is not well formed.
fn must_bypass_loader(driver: &Registration, rules: &Rules) -> bool {
    let Ok(content) = &driver.content else { return false };
    content.form != IcdForm::Clean || is_skipped(&content.library, rules)
}

fn is_skipped(library: &Path, rules: &Rules) -> bool {
    rules.skips_library(&library.to_string_lossy()).is_some()
}

/// Whether the plan changes ROCr's start in a way that environment variables cannot. A layer cannot
/// either, as it is loaded after ROCr initialises.
fn must_load_before_rocr(Resolved { plan, rules, scan, .. }: &Resolved) -> bool {
    !plan.rocr_changes.is_empty() && (!rules.steers(Api::Hip) || plan.needs_hooks(&scan.machine))
}

/// Whether every loader supports layers that the dynamic linker may find, or that comes with the
/// program.
fn loaders_have_layers(command: Option<&[OsString]>, inherited: &Env) -> bool {
    let mut loaders = libraries::named(Path::new(LOADER), inherited);
    let executable = command.and_then(|words| process::executable(&words[0]).canonicalize().ok());
    for directory in executable.iter().flat_map(|path| path.ancestors().skip(1).take(2)) {
        loaders
            .extend(["", "lib", "lib64", "libs"].map(|below| directory.join(below).join(LOADER)));
    }

    loaders.retain(|loader| !libraries::is_32_bit(loader));
    loaders.iter().all(|loader| file_has_layers(loader) != Some(false))
}

/// Adds the library as a layer and as a driver. Khronos' loader and its copies load
/// `OCL_ICD_FILENAMES` first, and so before ROCr initialises.
fn add_library(library: &Path, inherited: &Env) -> Result<EnvDiff> {
    let mut diff = EnvDiff::default();
    for name in ["OPENCL_LAYERS", "OCL_ICD_FILENAMES"] {
        let mut list = inherited.paths(name);
        list.retain(|other| !other.ends_with(SONAME));
        list.insert(0, library.to_owned());
        diff.set(name, join_paths(list, name)?);
    }
    Ok(diff)
}

/// Points the loader at clsteer alone, and clsteer at the drivers. A 32-bit program cannot load
/// this build, so its loader is given its drivers directly, and any 32-bit clsteer among them.
fn redirect(rules: &Rules, inherited: &Env) -> Result<EnvDiff> {
    let sources = Sources::for_run(inherited).exclusive;
    let found = vendors::in_exclusive_sources(&sources);
    let for_32_bits: Vec<PathBuf> = found
        .iter()
        .filter_map(Registration::library)
        .filter(|library| !is_skipped(library, rules))
        .filter_map(|library| libraries::for_32_bits(library, inherited))
        .collect();
    // NVIDIA's and ROCm's loaders need the trailing slash.
    let mut diff = set_vendor_directory(
        ExtractedLibrary::vendors(&for_32_bits, inherited)?.join(""),
        inherited,
    );
    diff.set("CLSTEER_VENDORS", driver_sources(sources, inherited)?);
    Ok(diff)
}

/// Makes the loader read this directory of `.icd` files, and nothing else.
fn set_vendor_directory(directory: impl Into<OsString>, inherited: &Env) -> EnvDiff {
    let mut diff = EnvDiff::default();
    diff.set("OCL_ICD_VENDORS", directory);
    if inherited.has("OCL_ICD_FILENAMES") {
        diff.unset("OCL_ICD_FILENAMES");
    }
    diff
}

/// The value of `CLSTEER_VENDORS` with which our library finds these drivers.
fn driver_sources(mut sources: Vec<PathBuf>, inherited: &Env) -> Result<OsString> {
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
    join_paths(sources, "CLSTEER_VENDORS")
}

fn join_paths(paths: Vec<PathBuf>, variable: &str) -> Result<OsString> {
    std::env::join_paths(paths).map_err(|_| {
        Failure::new(format!("a path to the drivers has a colon, which {variable} cannot hold"))
    })
}
