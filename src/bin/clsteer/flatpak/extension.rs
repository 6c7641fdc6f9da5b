//! What the extension holds, and where it is on the host.

use std::env::consts::ARCH;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use clsteer::config;
use clsteer::host::{file, flatpak as inside};
use clsteer::opencl::registration::text_naming;

use super::installations::Installations;
use crate::failure::{Failure, Result};
use crate::system::{atomic, embedded, files, vulkan_manifest};

/// No other name would do: Flatpak mounts only `host`, `default` and NVIDIA's.
const NAME: &str = "org.freedesktop.Platform.GL.host";
/// Every runtime accepts this one beside its own.
const BRANCH: &str = "1.4";
const REGISTRATION: &str = "OpenCL/vendors/clsteer.icd";

pub struct File {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
    pub mode: u32,
}

impl File {
    pub fn is_in_place(&self) -> bool {
        atomic::holds(&self.path, &self.bytes) && self.has_its_mode()
    }

    pub fn has_its_mode(&self) -> bool {
        self.path.metadata().is_ok_and(|found| found.mode() & 0o777 == self.mode)
    }
}

pub fn directory(flatpak: &Installations) -> PathBuf {
    flatpak.system.join("extension").join(NAME).join(ARCH).join(BRANCH)
}

/// All of its files but the rules. The library comes before whatever names it.
pub fn code(flatpak: &Installations) -> Vec<File> {
    // By a bare name it would be missed where we join an extension, as no linker cache is rebuilt.
    let library = inside::extension().join(inside::LIBRARY);
    let files = [
        (inside::LIBRARY, embedded::LIBRARY.to_vec()),
        (REGISTRATION, text_naming(&library)),
        (vulkan_manifest::IN_CONFIG_DIRECTORY, vulkan_manifest::text(&library).into()),
    ];
    let directory = directory(flatpak);
    files.map(|(name, bytes)| File { path: directory.join(name), bytes, mode: 0o644 }).into()
}

pub fn is_there(flatpak: &Installations) -> bool {
    [inside::LIBRARY, REGISTRATION].iter().all(|name| directory(flatpak).join(name).exists())
}

/// The copies of the system's rules as they ought to be. One is closed to users if its original is.
pub fn rules(flatpak: &Installations) -> Result<Vec<File>> {
    let main = file::below(&flatpak.root, config::SYSTEM_FILE);
    let (from, to) = (main.with_file_name(""), main_copy(flatpak).with_file_name(""));
    let allows = |path: &Path, right| path.metadata().is_ok_and(|found| found.mode() & right != 0);
    let copy = |original: &PathBuf| {
        let mut around = original.ancestors().skip(1).take_while(|path| path.starts_with(&from));
        let is_open = allows(original, 0o004) && around.all(|path| allows(path, 0o001));
        Ok(File {
            path: to.join(original.strip_prefix(&from).map_err(Failure::new)?),
            bytes: config::read_file(original).map_err(Failure::io("read", original))?,
            mode: if is_open { 0o644 } else { 0o600 },
        })
    };
    config::system_files(&main).iter().filter(|path| files::is_there(path)).map(copy).collect()
}

/// The copies that are there although their originals have gone.
pub fn surplus_rules(flatpak: &Installations, rules: &[File]) -> Vec<PathBuf> {
    let mut copies = config::system_files(&main_copy(flatpak));
    copies.retain(|copy| copy.exists() && rules.iter().all(|file| file.path != *copy));
    copies
}

/// False too if this user cannot tell.
pub fn has_stale_rules(flatpak: &Installations) -> bool {
    let is_stale = |rules: Vec<File>| {
        !rules.iter().all(File::is_in_place) || !surplus_rules(flatpak, &rules).is_empty()
    };
    is_there(flatpak) && rules(flatpak).is_ok_and(is_stale)
}

fn main_copy(flatpak: &Installations) -> PathBuf {
    directory(flatpak).join(inside::SYSTEM_FILE)
}

/// An extension of the same name that we cannot join. Flatpak mounts only one of them, and the other
/// may hold the graphics driver.
pub fn rival(flatpak: &Installations) -> Option<PathBuf> {
    let ours = directory(flatpak);
    let kinds =
        |installation: PathBuf| ["extension", "runtime"].map(|kind| installation.join(kind));
    let branches = |kind: PathBuf| file::sorted_entries(&kind.join(NAME).join(ARCH));
    let mut all = flatpak.of_everyone().into_iter().flat_map(kinds).flat_map(branches);
    // A link leads into some package's own directory.
    all.find(|other| *other != ours || other.is_symlink())
}
