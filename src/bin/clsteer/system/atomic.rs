//! Replaces files so that a reader, or a crash, finds the old one or the new one.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use clsteer::host::file;

/// What an unfinished file's name starts with.
const UNFINISHED: &str = ".clsteer-new-";

/// Writes a new file and renames it over the old, which stays whole for whoever has it mapped.
/// The new one gets the old one's owner and mode, or else `mode`.
pub fn write(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let directory = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    // The error would otherwise name the temporary file, which means nothing to the user.
    let new = tempfile::Builder::new().prefix(UNFINISHED).tempfile_in(directory);
    let mut new = new.map_err(|error| io::Error::from(error.kind()))?;
    new.write_all(bytes)?;
    let mut permissions = Permissions::from_mode(mode);
    if let Ok(old) = fs::metadata(path) {
        // Only root may give a file away, and only root needs to.
        let _ = fchown(new.as_file(), Some(old.uid()), Some(old.gid()));
        permissions = old.permissions();
    }
    new.as_file().set_permissions(permissions)?;
    new.as_file().sync_all()?;
    new.persist(path)?;
    // Some file systems cannot sync a directory.
    let _ = File::open(directory).and_then(|directory| directory.sync_all());
    Ok(())
}

/// A directory that goes when the result is dropped, or else counts as unfinished.
pub fn scratch_directory(parent: &Path) -> io::Result<tempfile::TempDir> {
    tempfile::Builder::new().prefix(UNFINISHED).tempdir_in(parent)
}

pub fn is_unfinished(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(UNFINISHED.as_bytes()))
}

/// What killed runs of [`write`] have left in a directory. Ask only while holding its lock.
pub fn unfinished_in(directory: &Path) -> Vec<PathBuf> {
    file::sorted_entries(directory).into_iter().filter(|path| is_unfinished(path)).collect()
}

/// Whether a file has exactly this content already.
pub fn holds(path: &Path, bytes: &[u8]) -> bool {
    file::read(path, bytes.len() as u64 / 1024 + 1).is_ok_and(|found| found == bytes)
}
