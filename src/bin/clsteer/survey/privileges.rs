//! Keeps root from loading what a user controls. Every probe passes through [`restrict`].

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use clsteer::host::{Variables, file};
use clsteer::opencl::registration::{self, Registration};

use super::sources::Sources;
use crate::system::ownership::{NOBODY, writers};
use crate::system::users::Credentials;
use crate::system::{files, library_files, probe_process, users};

/// The prefixes of the environment variables that choose libraries.
const LOADER_VARIABLES: [&str; 5] = ["LD_", "OCL_ICD_", "OPENCL_", "VK_", "CLSTEER_VENDORS"];

/// Makes root's probe of `libraries` run as the user who can change the code that it may load, or
/// as `nobody` if several can. If no user can, it stays root, without the environment variables and
/// the working directory that lead to a user's files. `loads_drivers` is for OpenCL's loader.
pub fn restrict(
    probe: &mut Command,
    libraries: &[&Path],
    loads_drivers: bool,
    variables: &Variables,
) {
    if users::own_id() != 0 {
        return;
    }
    let code = code_paths(libraries, loads_drivers, variables);
    let owners: BTreeSet<u32> = code.iter().flat_map(|path| writers(path)).collect();
    if let Some(&first) = owners.first() {
        let user = if owners.len() == 1 { first } else { NOBODY };
        return probe_process::run_as(probe, Credentials::for_user(user));
    }
    for (name, value) in variables.untrusted() {
        if paths_in(value).any(|path| !writers(path).is_empty()) {
            probe.env_remove(name);
        }
    }
    if !writers(Path::new(".")).is_empty() {
        probe.current_dir("/");
    }
}

/// The files and directories from which a probe may load code.
fn code_paths(libraries: &[&Path], loads_drivers: bool, variables: &Variables) -> Vec<PathBuf> {
    let mut paths = library_files::cached_directories();
    for (name, value) in variables.untrusted() {
        if LOADER_VARIABLES.iter().any(|prefix| name.starts_with(prefix)) {
            paths.extend(paths_in(value).map(Path::to_owned));
        }
    }
    let search_path = variables.raw("LD_LIBRARY_PATH").filter(|list| !list.is_empty());
    for directory in search_path.into_iter().flat_map(std::env::split_paths) {
        // An empty item is the working directory.
        let directory = Path::new(".").join(directory);
        paths.extend(file::entries(&directory).chain([directory.clone()]));
    }
    let mut drivers = Vec::new();
    if loads_drivers {
        let Sources { loaders, exclusive, .. } = Sources::of_programs(variables);
        let sources = [loaders, exclusive].concat();
        drivers = registration::in_sources(&sources);
        paths.extend(drivers.iter().filter_map(|driver| driver.file.clone()));
        paths.extend(sources.into_iter().filter(|source| source.is_dir()));
    }
    for library in drivers.iter().filter_map(Registration::library).chain(libraries.to_vec()) {
        match library.parent() == Some(Path::new("")) {
            true => paths.extend(library_files::named(library, variables)),
            false => paths.push(library.to_owned()),
        }
    }
    paths
}

/// The parts of a variable's value that may name a file, as items of a list or as options.
fn paths_in(value: &OsStr) -> impl Iterator<Item = &Path> {
    let items = value.as_bytes().split(|&byte| byte == b':');
    let words = items.clone().flat_map(|item| item.split(|byte| b" ;,=".contains(byte)));
    let parts = items.chain(words).map(|part| Path::new(OsStr::from_bytes(part)));
    parts.filter(|path| path.components().count() > 1 || files::is_there(path))
}
