//! The Flatpak extension with our library and a copy of the system's rules: what it holds, and where
//! it is on the host.

use std::env::consts::ARCH;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::config::load;
use crate::opencl::vendors::icd_file_text;
use crate::sys::fs::{below, sorted_entries};
use crate::sys::process;

use super::apps::Installations;
use crate::cli::error::{Failure, Result};
use crate::cli::sys::embedded;
use crate::cli::sys::fs::{closed_to_others, holds};

/// The extension's name. No other would do: Flatpak mounts only `host`, `default` and NVIDIA's.
const NAME: &str = "org.freedesktop.Platform.GL.host";
/// The branch that every runtime accepts beside its own.
const BRANCH: &str = "1.4";
const REGISTRATION: &str = "OpenCL/vendors/clsteer.icd";

/// A file as the extension ought to have it.
pub struct ExtensionFile {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
    pub mode: u32,
}

impl ExtensionFile {
    pub fn is_in_place(&self) -> bool {
        holds(&self.path, &self.bytes) && self.has_its_mode()
    }

    pub fn has_its_mode(&self) -> bool {
        self.path.metadata().is_ok_and(|found| found.mode() & 0o777 == self.mode)
    }
}

pub fn directory(flatpak: &Installations) -> PathBuf {
    flatpak.system.join("extension").join(NAME).join(ARCH).join(BRANCH)
}

/// All of the extension's files but the rules. The library comes before whatever names it.
pub fn library_files(flatpak: &Installations) -> Vec<ExtensionFile> {
    // A bare name would not be found where we add to an existing extension, as Flatpak does not
    // rebuild the linker's cache then.
    let library = process::flatpak_extension().join(process::FLATPAK_LIBRARY);
    let files = [
        (process::FLATPAK_LIBRARY, embedded::LIBRARY.to_vec()),
        (REGISTRATION, icd_file_text(&library)),
        (embedded::IN_CONFIG_DIRECTORY, embedded::vulkan_manifest(&library).into()),
    ];
    let directory = directory(flatpak);
    files
        .map(|(name, bytes)| ExtensionFile { path: directory.join(name), bytes, mode: 0o644 })
        .into()
}

pub fn is_installed(flatpak: &Installations) -> bool {
    [process::FLATPAK_LIBRARY, REGISTRATION]
        .iter()
        .all(|name| directory(flatpak).join(name).exists())
}

/// The copies of the system's config files. Users can read a copy only if they can read its original.
pub fn rules(flatpak: &Installations) -> Result<Vec<ExtensionFile>> {
    let main = below(&flatpak.root, load::SYSTEM_FILE);
    let (from, to) = (main.with_file_name(""), main_copy(flatpak).with_file_name(""));
    let copy = |original: &PathBuf| {
        let is_open = !closed_to_others(original).any(|part| part.starts_with(&from));
        Ok(ExtensionFile {
            path: to.join(original.strip_prefix(&from).map_err(Failure::new)?),
            bytes: load::read_file(original).map_err(Failure::io("read", original))?,
            mode: if is_open { 0o644 } else { 0o600 },
        })
    };
    load::system_files(&main)
        .iter()
        .filter(|path| crate::cli::sys::fs::is_there(path))
        .map(copy)
        .collect()
}

/// The copies whose originals have been removed.
pub fn surplus_rules(flatpak: &Installations, rules: &[ExtensionFile]) -> Vec<PathBuf> {
    let mut copies = load::system_files(&main_copy(flatpak));
    copies.retain(|copy| copy.exists() && rules.iter().all(|file| file.path != *copy));
    copies
}

/// Whether the copies differ from their originals. False if this user cannot read those.
pub fn has_stale_rules(flatpak: &Installations) -> bool {
    let is_stale = |rules: Vec<ExtensionFile>| {
        !rules.iter().all(ExtensionFile::is_in_place) || !surplus_rules(flatpak, &rules).is_empty()
    };
    is_installed(flatpak) && rules(flatpak).is_ok_and(is_stale)
}

fn main_copy(flatpak: &Installations) -> PathBuf {
    directory(flatpak).join(process::FLATPAK_SYSTEM_FILE)
}

/// Finds an extension of the same name that we cannot add our files to. Flatpak mounts only one of
/// the two, and the other may hold the graphics driver.
pub fn conflicting(flatpak: &Installations) -> Option<PathBuf> {
    let ours = directory(flatpak);
    let kinds =
        |installation: PathBuf| ["extension", "runtime"].map(|kind| installation.join(kind));
    let branches = |kind: PathBuf| sorted_entries(&kind.join(NAME).join(ARCH));
    let mut all = flatpak.for_all_users().into_iter().flat_map(kinds).flat_map(branches);
    // A link leads into some package's own directory.
    all.find(|other| *other != ours || other.is_symlink())
}
