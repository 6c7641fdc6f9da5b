//! Keeps root from loading what a user controls. Every probe passes through [`restrict`].

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::opencl::vendors::{self, Registration};
use crate::sys::Env;
use crate::sys::fs::entries;

use super::child;
use super::sources::Sources;
use crate::cli::sys::fs::is_there;
use crate::cli::sys::libraries;
use crate::cli::sys::users::{self, Account, NOBODY};

/// The prefixes of the environment variables that choose libraries.
const LOADER_VARIABLES: [&str; 5] = ["LD_", "OCL_ICD_", "OPENCL_", "VK_", "CLSTEER_VENDORS"];
/// The kernel's limit on the symbolic links in one path.
const MAX_LINKS: usize = 40;

/// Makes root's probe of `libraries` run as the user who can change the code that it may load, or
/// as `nobody` if several can. If no user can, it stays root, without the environment variables and
/// the working directory that lead to a user's files. `loads_drivers` is for OpenCL's loader.
pub fn restrict(probe: &mut Command, libraries: &[&Path], loads_drivers: bool, env: &Env) {
    if users::own_id() != 0 {
        return;
    }
    let code = code_paths(libraries, loads_drivers, env);
    let owners: BTreeSet<u32> = code.iter().flat_map(|path| writers(path)).collect();
    if let Some(&first) = owners.first() {
        let user = if owners.len() == 1 { first } else { NOBODY };
        return child::run_as(probe, Account::for_user(user));
    }
    for (name, value) in env.untrusted() {
        if paths_in(value).any(|path| !writers(path).is_empty()) {
            probe.env_remove(name);
        }
    }
    if !writers(Path::new(".")).is_empty() {
        probe.current_dir("/");
    }
}

/// The files and directories from which a probe may load code.
fn code_paths(libraries: &[&Path], loads_drivers: bool, env: &Env) -> Vec<PathBuf> {
    let mut paths = libraries::cached_directories();
    for (name, value) in env.untrusted() {
        if LOADER_VARIABLES.iter().any(|prefix| name.starts_with(prefix)) {
            paths.extend(paths_in(value).map(Path::to_owned));
        }
    }
    let search_path = env.raw("LD_LIBRARY_PATH").filter(|list| !list.is_empty());
    for directory in search_path.into_iter().flat_map(std::env::split_paths) {
        // An empty item is the working directory.
        let directory = Path::new(".").join(directory);
        paths.extend(entries(&directory).chain([directory.clone()]));
    }
    let mut drivers = Vec::new();
    if loads_drivers {
        let Sources { loaders, exclusive, .. } = Sources::for_programs(env);
        let sources = [loaders, exclusive].concat();
        drivers = vendors::in_sources(&sources);
        paths.extend(drivers.iter().filter_map(|driver| driver.file.clone()));
        paths.extend(sources.into_iter().filter(|source| source.is_dir()));
    }
    for library in drivers.iter().filter_map(Registration::library).chain(libraries.to_vec()) {
        match library.parent() == Some(Path::new("")) {
            true => paths.extend(libraries::named(library, env)),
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
    parts.filter(|path| path.components().count() > 1 || is_there(path))
}

/// The users other than root who can change this file, or a directory or a link on the way to it.
/// For a missing file, those who can create it. [`NOBODY`] stands for a group, or for everyone.
pub fn writers(path: &Path) -> BTreeSet<u32> {
    let mut users = BTreeSet::new();
    add_writers(&std::path::absolute(path).unwrap_or(path.into()), MAX_LINKS, &mut users);
    users
}

fn add_writers(path: &Path, links_left: usize, users: &mut BTreeSet<u32>) {
    let mut walked = PathBuf::new();
    let mut components = path.components();
    while let Some(component) = components.next() {
        walked.push(component);
        let Ok(found) = walked.symlink_metadata() else { return };
        if !is_root_id(found.uid()) {
            users.insert(found.uid());
        }
        if let Some(Ok(target)) = found.is_symlink().then(|| walked.read_link()) {
            walked.pop();
            let resolved = walked.join(target).join(components.as_path());
            return links_left
                .checked_sub(1)
                .map_or((), |left| add_writers(&resolved, left, users));
        }
        // In a sticky directory such as /tmp, only its owner can replace an entry that exists.
        let next = components.clone().next().map(|name| walked.join(name));
        let is_protected = found.mode() & 0o1000 != 0
            && next.is_some_and(|entry| entry.symlink_metadata().is_ok());
        let is_shared = found.mode() & 0o002 != 0
            || (found.mode() & 0o020 != 0 && is_root_id(found.uid()) && !is_root_id(found.gid()));
        if is_shared && !is_protected && (found.is_dir() || found.is_file()) {
            users.insert(NOBODY);
        }
    }
}

/// Whether a user or group id is root's. In a user namespace, such as a rootless container's, the
/// host's root appears as `nobody`.
fn is_root_id(id: u32) -> bool {
    static IS_IN_NAMESPACE: LazyLock<bool> = LazyLock::new(|| {
        fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| !map.contains("4294967295"))
    });
    id == 0 || (id == NOBODY && *IS_IN_NAMESPACE)
}
