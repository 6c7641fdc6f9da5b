//! The file on whose bytes all users' jobs take their locks.
//!
//! It is a FIFO, because all users must open it for writing, and a FIFO stores nothing. It also opens
//! on a read-only mount. Its bytes are divided into numbered regions. Jobs of other releases go by
//! this layout, so one that changes it must give the file another name.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use clsteer::host::Variables;
use nix::errno::Errno;
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;

use crate::failure::{Failure, Result};
use crate::system::byte_locks::{self, Bytes};
use crate::system::{files, shell};

pub const DEFAULT_DIRECTORY: &str = "/run/lock/clsteer";
pub const FILE_NAME: &str = "leases";

/// A lock on a GPU's bytes in one of these regions is its lease. There is one for each depth.
pub const DEPTHS: Range<i64> = 0..8;
/// The records of the jobs that hold a lease.
pub const HOLDERS: Range<i64> = 8..1 << 16;
/// The records of the jobs that wait, in their order.
pub const TICKETS: Range<i64> = 1 << 20..(1 << 22) - 1;
const REGION_BITS: u32 = 41;

/// Its own locks are invisible to it.
pub struct Space {
    pub file: File,
}

pub fn regions(numbers: Range<i64>) -> Bytes {
    numbers.start << REGION_BITS..numbers.end << REGION_BITS
}

/// `bytes` count from the start of the region.
pub fn within(region: i64, bytes: &Bytes) -> Bytes {
    let start = region << REGION_BITS;
    start + bytes.start..start + bytes.end
}

pub fn overlap(one: &Bytes, other: &Bytes) -> bool {
    one.start < other.end && other.start < one.end
}

pub fn make_file(directory: &Path) -> io::Result<()> {
    let mode = Mode::from_bits_truncate(0o666);
    match files::with_umask(0, || mkfifo(&directory.join(FILE_NAME), mode)) {
        Err(Errno::EEXIST) => Ok(()),
        other => Ok(other?),
    }
}

fn location(variables: &Variables) -> PathBuf {
    // Without a trailing slash, which would make the kernel follow a link.
    variables.path("CLSTEER_LOCKS").unwrap_or(Path::new(DEFAULT_DIRECTORY)).components().collect()
}

/// It never advises another directory, in which the job would take GPUs that others hold.
fn unusable(directory: &Path, error: io::Error) -> Failure {
    let install = format!("`{} install` sets it up", shell::sudo_clsteer());
    let fix = match error.kind() {
        _ if directory != Path::new(DEFAULT_DIRECTORY) => "check CLSTEER_LOCKS".into(),
        ErrorKind::ReadOnlyFilesystem => {
            format!("give the unit ReadWritePaths=/run/lock, or {install}")
        }
        _ => install,
    };
    let path = directory.join(FILE_NAME);
    Failure::new(format!("cannot use {} for leases: {error}; {fix}", path.display()))
}

impl Space {
    pub fn open(directory: &Path) -> io::Result<Self> {
        let path = directory.join(FILE_NAME);
        if directory.is_symlink() || path.is_symlink() {
            return Err(io::Error::other("a symbolic link leads to it"));
        }
        let careful = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
        let file = OpenOptions::new().read(true).write(true).custom_flags(careful).open(path)?;
        if !file.metadata()?.file_type().is_fifo() {
            return Err(io::Error::other("it is not a FIFO"));
        }
        Ok(Self { file })
    }

    pub fn existing(variables: &Variables) -> Option<Self> {
        Self::open(&location(variables)).ok()
    }

    /// With no installation, the first job makes it for all users.
    pub fn create(variables: &Variables) -> Result<Self> {
        let directory = location(variables);
        let opened = Self::open(&directory).or_else(|error| {
            if error.kind() != ErrorKind::NotFound {
                return Err(error);
            }
            files::make_shared_directory(&directory)?;
            make_file(&directory)?;
            Self::open(&directory)
        });
        opened.map_err(|error| unusable(&directory, error))
    }

    pub fn is_in_use(&self) -> bool {
        self.find(&regions(DEPTHS.start..TICKETS.end)).is_ok_and(|lock| lock.is_some())
    }

    pub fn try_lock(&self, bytes: &Bytes) -> io::Result<bool> {
        byte_locks::try_lock(&self.file, bytes)
    }

    pub fn clear(&self, region: i64) -> io::Result<()> {
        self.unlock(&regions(region..region + 1))
    }

    pub fn unlock(&self, bytes: &Bytes) -> io::Result<()> {
        byte_locks::unlock(&self.file, bytes)
    }

    pub fn find(&self, bytes: &Bytes) -> io::Result<Option<Bytes>> {
        byte_locks::find(&self.file, bytes)
    }

    /// One of these regions that has a lock, most likely the one that has had it longest.
    pub fn any_used(&self, numbers: Range<i64>) -> io::Result<Option<i64>> {
        let found = self.find(&regions(numbers.clone()))?;
        Ok(found.map(|lock| (lock.start >> REGION_BITS).max(numbers.start)))
    }

    /// The last of these regions that has a lock.
    pub fn last_used(&self, mut numbers: Range<i64>) -> io::Result<Option<i64>> {
        // In a queue with no gap it is the very last. Otherwise we halve what is left.
        let (mut last, mut from) = (None, numbers.end - 1);
        while !numbers.is_empty() {
            match self.any_used(from..numbers.end)? {
                Some(used) => (last, numbers.start) = (Some(used), used + 1),
                None => numbers.end = from,
            }
            from = (numbers.start + numbers.end) / 2;
        }
        Ok(last)
    }

    /// All of these regions that have a lock, in their order.
    pub fn all_used(&self, numbers: Range<i64>) -> io::Result<Vec<i64>> {
        let (mut used, mut unknown) = (Vec::new(), vec![numbers]);
        while let Some(numbers) = unknown.pop() {
            if let Some(number) = self.any_used(numbers.clone())? {
                used.push(number);
                unknown.extend([numbers.start..number, number + 1..numbers.end]);
            }
        }
        used.sort();
        Ok(used)
    }
}
