//! Locks, modes and descriptors.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::{Mode, umask};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{AccessFlags, access};

/// Keeps other clsteer commands out of a directory until the result is dropped. Anyone who can read
/// the directory can hold the lock, so after `patience` we go on without it.
pub fn lock_directory(directory: &Path, patience: Duration) -> Option<Flock<File>> {
    let (mut file, start) = (File::open(directory).ok()?, Instant::now());
    loop {
        match Flock::lock(file, FlockArg::LockExclusiveNonblock) {
            Err((again, Errno::EWOULDBLOCK)) if start.elapsed() < patience => file = again,
            other => return other.ok(),
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Never through a link.
pub fn open_directory(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(path)
}

/// Leads to this very file, whatever becomes of its name.
pub fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Runs `action` with this file-creation mask. No other thread of the command makes files.
pub fn with_umask<T>(mask: u32, action: impl FnOnce() -> T) -> T {
    let before = umask(Mode::from_bits_truncate(mask));
    let result = action();
    umask(before);
    result
}

/// A directory like `/tmp`, whatever the umask, so that its first user does not shut out the others.
/// Missing parents are ordinary ones.
pub fn make_shared_directory(path: &Path) -> io::Result<()> {
    let make = |path: &Path, mode| DirBuilder::new().recursive(true).mode(mode).create(path);
    with_umask(0, || make(path.parent().unwrap_or(path), 0o755).and_then(|()| make(path, 0o1777)))
}

/// Whether the modes let every user get to this path and read it, as far as it exists.
pub fn is_open_to_all(path: &Path) -> bool {
    let mut existing = path.ancestors().filter_map(|path| path.metadata().ok());
    existing
        .all(|found| found.permissions().mode() & if found.is_dir() { 0o001 } else { 0o004 } != 0)
}

/// A file that needs no writable directory.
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

/// Unlike `exists`, true for a link that dangles.
pub fn is_there(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}
