//! Reads files of any type and size, without blocking on a FIFO or filling memory.

#![forbid(unsafe_code)]

use std::fs::{File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

pub fn open_without_waiting(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
}

/// Opens a regular file, and refuses a FIFO or a device at once.
pub fn open(path: &Path) -> io::Result<File> {
    Ok(open_with_size(path)?.0)
}

fn open_with_size(path: &Path) -> io::Result<(File, u64)> {
    let file = open_without_waiting(path)?;
    match file.metadata()? {
        found if found.is_file() => Ok((file, found.len())),
        _ => Err(io::Error::other("not a regular file")),
    }
}

/// Reads a regular file of at most `limit_kib` KiB.
pub fn read(path: &Path, limit_kib: u64) -> io::Result<Vec<u8>> {
    let limit = limit_kib * 1024;
    let (file, size) = open_with_size(path)?;
    // A file of procfs has the size 0.
    let mut bytes = Vec::with_capacity((size.min(limit) as usize + 1).max(4096));
    file.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 <= limit {
        Ok(bytes)
    } else if limit_kib % 1024 == 0 {
        Err(io::Error::other(format!("larger than {} MiB", limit_kib / 1024)))
    } else {
        Err(io::Error::other(format!("larger than {limit_kib} KiB")))
    }
}

/// A directory's entries in the file system's order; none if it cannot be read.
pub fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

pub fn sorted_entries(directory: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = entries(directory).collect();
    paths.sort();
    paths
}

/// Where an absolute path leads if `root` is taken for `/`.
pub fn below(root: &Path, absolute: impl AsRef<Path>) -> PathBuf {
    let absolute = absolute.as_ref();
    root.join(absolute.strip_prefix("/").unwrap_or(absolute)).components().collect()
}
