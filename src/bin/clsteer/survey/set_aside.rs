//! The names under which an exclusive installation keeps the vendors' `.icd` files from a loader.

use std::path::{Path, PathBuf};

use clsteer::host::file;
use clsteer::opencl::registration::SET_ASIDE;

use crate::system::files;

/// `x.icd` becomes `x.icd.SUFFIX`.
pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(format!(".{suffix}"));
    name.into()
}

pub fn name_for(icd_file: &Path) -> PathBuf {
    with_suffix(icd_file, SET_ASIDE)
}

/// A free name under which to keep a file that must make way.
pub fn backup_for(path: &Path) -> PathBuf {
    let mut backup = with_suffix(path, "clsteer-old");
    while files::is_there(&backup) {
        backup = with_suffix(&backup, "old");
    }
    backup
}

pub fn is_set_aside(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == SET_ASIDE)
}

/// One of our links, whose file is not there: in a container that has the host's `/etc/clsteer`.
pub fn is_idle_link(path: &Path) -> bool {
    path.read_link().is_ok_and(|target| is_set_aside(&target)) && !path.exists()
}

pub fn all_in(vendors: &Path) -> Vec<PathBuf> {
    file::sorted_entries(vendors).into_iter().filter(|path| is_set_aside(path)).collect()
}
