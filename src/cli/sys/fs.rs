//! File operations: directory locks, permissions, atomic replacement, and our versioned TOML files.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::sys::fs::{read, sorted_entries};
use crate::sys::text::shortened;
use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::{Mode, umask};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{AccessFlags, access};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::cli::error::{Failure, Result};

/// The prefix of a temporary file or directory.
const UNFINISHED: &str = ".clsteer-new-";

/// Keeps other clsteer commands out of a directory until the result is dropped. Anyone who can read
/// the directory can hold the lock, so after `timeout` we go on without it.
pub fn lock_directory(directory: &Path, timeout: Duration) -> Option<Flock<File>> {
    let (mut file, start) = (File::open(directory).ok()?, Instant::now());
    loop {
        match Flock::lock(file, FlockArg::LockExclusiveNonblock) {
            Err((again, Errno::EWOULDBLOCK)) if start.elapsed() < timeout => file = again,
            other => return other.ok(),
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Opens a directory, and fails if it is a symbolic link.
pub fn open_directory(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(path)
}

/// A path in `/proc` that leads to this open file, whatever becomes of its name.
pub fn fd_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Runs `action` with this umask. No other thread of the command makes files.
pub fn with_umask<T>(mask: u32, action: impl FnOnce() -> T) -> T {
    let before = umask(Mode::from_bits_truncate(mask));
    let result = action();
    umask(before);
    result
}

/// Makes a sticky, world-writable directory whatever the umask, so that its first user does not shut
/// out the others. Missing parents get mode 755.
pub fn make_shared_directory(path: &Path) -> io::Result<()> {
    let make = |path: &Path, mode| DirBuilder::new().recursive(true).mode(mode).create(path);
    with_umask(0, || make(path.parent().unwrap_or(path), 0o755).and_then(|()| make(path, 0o1777)))
}

/// Whether every user can reach this path and read it, as far as it exists.
pub fn is_readable_by_all(path: &Path) -> bool {
    closed_to_others(path).next().is_none()
}

/// Those of a path and its ancestors whose modes keep other users from reading it. This goes by the
/// modes, as root can read anything.
pub fn closed_to_others(path: &Path) -> impl Iterator<Item = &Path> {
    const READ: u32 = 0o004;
    const SEARCH: u32 = 0o001;
    path.ancestors().filter(move |&part| {
        part.metadata().is_ok_and(|found| {
            let needed = match (found.is_dir(), part == path) {
                (true, true) => READ | SEARCH,
                (true, false) => SEARCH,
                (false, _) => READ,
            };
            found.mode() & needed != needed
        })
    })
}

/// An anonymous file in memory, which needs no writable directory.
pub fn in_memory() -> io::Result<File> {
    Ok(memfd_create("clsteer", MFdFlags::MFD_CLOEXEC)?.into())
}

/// Whether a library on this file system can be loaded.
pub fn allows_execution(path: &Path) -> io::Result<bool> {
    Ok(!statvfs(path)?.flags().contains(FsFlags::ST_NOEXEC))
}

/// Whether we may make or replace this file, by the nearest of its directories that exists.
pub fn may_write(path: &Path) -> bool {
    let path = std::path::absolute(path).unwrap_or(path.to_owned());
    let directory = path.ancestors().skip(1).find(|directory| directory.exists());
    directory.is_some_and(|directory| access(directory, AccessFlags::W_OK).is_ok())
}

/// Whether the path exists. Unlike `exists`, this is true for a dangling link.
pub fn is_there(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Replaces a file so that a reader, or a crash, finds either the old one or the new one. The old
/// one stays whole for whoever has it mapped.
/// The new one gets the old one's owner and mode, or else `mode`.
pub fn write_atomically(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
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

/// A temporary directory. If we are killed before it is dropped, [`unfinished_in`] finds it.
pub fn scratch_directory(parent: &Path) -> io::Result<tempfile::TempDir> {
    tempfile::Builder::new().prefix(UNFINISHED).tempdir_in(parent)
}

pub fn is_unfinished(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(UNFINISHED.as_bytes()))
}

/// The temporary files that killed runs have left in a directory. Call it only while holding the
/// directory's lock.
pub fn unfinished_in(directory: &Path) -> Vec<PathBuf> {
    sorted_entries(directory).into_iter().filter(|path| is_unfinished(path)).collect()
}

/// Whether a file has exactly this content already.
pub fn holds(path: &Path, bytes: &[u8]) -> bool {
    read(path, bytes.len() as u64 / 1024 + 1).is_ok_and(|found| found == bytes)
}

/// Whether the text states a version that only a later release knows.
pub fn is_later(text: &str, newest: u32) -> bool {
    toml::from_str(text).is_ok_and(|Versioned { version }| version > newest)
}

/// Parses one of our TOML files, of any version up to `newest`. An error is short, and has the line.
pub fn parse<T: DeserializeOwned>(path: &Path, text: &str, newest: u32) -> Result<T> {
    let invalid = |error: toml::de::Error| {
        let offset = error.span().map_or(0, |span| span.start);
        let line = text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
        Failure::usage(format!("{}:{line}: {}", path.display(), shortened(error.message(), 120)))
    };
    let Versioned { version } = toml::from_str(text).map_err(invalid)?;
    if !(1..=newest).contains(&version) {
        return Err(Failure::usage(format!(
            "{} is of version {version}, and this clsteer knows only {newest}; upgrade clsteer",
            path.display()
        )));
    }
    toml::from_str(text).map_err(invalid)
}

/// The `version` of one of our TOML files. It is read first, as a later one may have another shape.
#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

/// The path's last component as text, or an empty string if it has none.
pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
