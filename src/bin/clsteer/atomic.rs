//! Replaces files so that a reader, or a crash, finds the old one or the new one.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;
use std::time::{Duration, Instant};

use crate::system;

/// What an unfinished file's name starts with.
pub const TEMPORARY: &str = ".clsteer-new-";

/// Writes a new file and renames it over the old, which stays whole for whoever has it mapped.
/// The new one gets the old one's owner and mode, or else `mode`.
pub fn write(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let directory = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let mut new = tempfile::Builder::new()
        .prefix(TEMPORARY)
        .tempfile_in(directory)
        .map_err(|error| io::Error::from(error.kind()))?;
    new.write_all(bytes)?;
    let old = fs::metadata(path).ok();
    if let Some(old) = &old {
        // Only root may give a file away, and only root needs to.
        let _ = fchown(new.as_file(), Some(old.uid()), Some(old.gid()));
    }
    new.as_file()
        .set_permissions(old.map_or(Permissions::from_mode(mode), |old| old.permissions()))?;
    new.as_file().sync_all()?;
    new.persist(path)?;
    // Some file systems cannot sync a directory.
    let _ = File::open(directory).and_then(|directory| directory.sync_all());
    Ok(())
}

/// Keeps other clsteer commands out of a directory until this is closed. Anyone who can read
/// the directory can hold the lock, so after `patience` we go on without it.
pub fn take_turn(directory: &Path, patience: Duration) -> Option<File> {
    let (file, start) = (File::open(directory).ok()?, Instant::now());
    while !system::try_lock(&file).ok()? && start.elapsed() < patience {
        std::thread::sleep(Duration::from_millis(2));
    }
    Some(file)
}

/// Whether a file has exactly this content already.
pub fn holds(path: &Path, bytes: &[u8]) -> bool {
    clsteer::host::file::read(path, bytes.len() as u64 / 1024 + 1).is_ok_and(|found| found == bytes)
}
