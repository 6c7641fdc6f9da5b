//! The lock file, on whose bytes all users' jobs take open file description (OFD) locks. Such a lock
//! belongs to the open file, and ends with its last descriptor.
//!
//! It is a FIFO, because all users must open it for writing, and a FIFO stores nothing. It also opens
//! on a read-only mount. All state is in the locks themselves, whose offsets are divided into
//! numbered regions: [`DEPTHS`], [`HOLDERS`] and [`TICKETS`]. Jobs of other releases use the same
//! layout, so a release that changes it must give the file another name.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::sys::Env;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;

use super::choice::{LeaseUnit, UNIT_BYTES};
use crate::cli::error::{Failure, Result};
use crate::cli::sys::{fs, output, process, users};

pub const DEFAULT_DIRECTORY: &str = "/run/lock/clsteer";
pub const FILE_NAME: &str = "leases";

/// The regions in which a lock on a GPU's bytes is its lease. There is one for each depth of
/// nesting.
pub const DEPTHS: Range<i64> = 0..8;
/// The regions for the records of jobs that hold a lease.
pub const HOLDERS: Range<i64> = 8..1 << 16;
/// The regions for the records of waiting jobs, in the queue's order.
pub const TICKETS: Range<i64> = 1 << 20..(1 << 22) - 1;
const REGION_BITS: u32 = 41;

pub type ByteRange = Range<i64>;

/// The lock file. `F_OFD_GETLK` does not report locks held through this descriptor.
pub struct LockFile {
    pub file: File,
}

impl LockFile {
    /// Opens the FIFO in this directory, and follows no symbolic link to it.
    pub fn open(directory: &Path) -> io::Result<Self> {
        let path = directory.join(FILE_NAME);
        if directory.is_symlink() || path.is_symlink() {
            return Err(io::Error::other("a symbolic link leads to it"));
        }
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
        let file = OpenOptions::new().read(true).write(true).custom_flags(flags).open(path)?;
        if !file.metadata()?.file_type().is_fifo() {
            return Err(io::Error::other("it is not a FIFO"));
        }
        Ok(Self { file })
    }

    /// Opens the file in `CLSTEER_LOCKS` or the default directory, if it is there.
    pub fn existing(env: &Env) -> Option<Self> {
        Self::open(&location(env)).ok()
    }

    /// Opens the file, or creates it for all users if `install` has not.
    pub fn create(env: &Env) -> Result<Self> {
        let directory = location(env);
        let opened = Self::open(&directory).or_else(|error| {
            if error.kind() != ErrorKind::NotFound {
                return Err(error);
            }
            fs::make_shared_directory(&directory)?;
            make_file(&directory)?;
            Self::open(&directory)
        });
        opened.map_err(|error| unusable(&directory, error))
    }

    pub fn is_in_use(&self) -> bool {
        self.find(&regions(DEPTHS.start..TICKETS.end)).is_ok_and(|lock| lock.is_some())
    }

    /// Locks the bytes exclusively. False if another open file has a lock on one of them.
    pub fn try_lock(&self, bytes: &ByteRange) -> io::Result<bool> {
        match fcntl(&self.file, FcntlArg::F_OFD_SETLK(&flock(libc::F_WRLCK, bytes))) {
            Err(Errno::EAGAIN) => Ok(false),
            other => Ok(other.map(|_| true)?),
        }
    }

    /// Releases our locks in a region.
    pub fn clear(&self, region: i64) -> io::Result<()> {
        self.unlock(&regions(region..region + 1))
    }

    pub fn unlock(&self, bytes: &ByteRange) -> io::Result<()> {
        unlock(&self.file, bytes)
    }

    /// The whole extent of some exclusive lock that another open file has on one of these bytes.
    pub fn find(&self, bytes: &ByteRange) -> io::Result<Option<ByteRange>> {
        if bytes.is_empty() {
            return Ok(None);
        }
        let mut lock = flock(libc::F_RDLCK, bytes);
        fcntl(&self.file, FcntlArg::F_OFD_GETLK(&mut lock))?;
        // A length of 0 has no end.
        let end = if lock.l_len == 0 { i64::MAX } else { lock.l_start.saturating_add(lock.l_len) };
        Ok((libc::c_int::from(lock.l_type) != libc::F_UNLCK).then_some(lock.l_start..end))
    }

    /// Sleeps until this byte has no exclusive lock. For an instant it then has a shared one of ours.
    pub fn wait_until_free(&self, byte: i64) -> io::Result<()> {
        let bytes = byte..byte + 1;
        fcntl(&self.file, FcntlArg::F_OFD_SETLKW(&flock(libc::F_RDLCK, &bytes)))?;
        self.unlock(&bytes)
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

/// The description of one job, stored in the locks of one region: first the bytes of the GPUs that
/// it holds or waits for, and then each [`Field`].
#[derive(Clone, Copy)]
pub struct JobRecord<'a> {
    pub locks: &'a LockFile,
    pub number: i64,
}

/// A pair of numbers in a [`JobRecord`], stored as how far one lock reaches to either side of a
/// fixed byte.
#[derive(Clone, Copy)]
pub enum Field {
    /// The number of GPUs, and the depth of nesting. Whoever locks this field owns the record.
    Request,
    /// The user id, and the start time in seconds since 1970.
    UserAndStart,
    /// The process id of `run`, and its PID namespace.
    Process,
    /// The time by which a waiter will renew this field, unless it has been stopped.
    Deadline,
    /// The process ids of a holder's two keepers. Release 0.3 has another use for field 4.
    Keepers = 5,
}

impl<'a> JobRecord<'a> {
    /// Takes the first of these records that is free, for this process.
    pub fn take(
        locks: &'a LockFile,
        numbers: impl Iterator<Item = i64>,
        request: [u32; 2],
    ) -> io::Result<Self> {
        for record in numbers.map(|number| Self { locks, number }) {
            if locks.try_lock(&record.extent(Field::Request, request))? {
                record.set(Field::UserAndStart, [users::own_id(), now()])?;
                record.set(Field::Process, [std::process::id(), process::own_namespace()])?;
                return Ok(record);
            }
        }
        Err(io::Error::other("another program has locked the whole file"))
    }

    /// An id that tells this job from earlier owners of the record. `None` if the job has ended.
    pub fn id(self) -> Option<i64> {
        let [_, start] = self.get(Field::UserAndStart).ok()??;
        Some(self.number << 32 | i64::from(start))
    }

    /// The process id of `run`, if it is in our PID namespace.
    pub fn process(self) -> Option<u32> {
        let [process, namespace] = self.get(Field::Process).ok()??;
        (namespace == process::own_namespace()).then_some(process)
    }

    /// A byte that is locked for as long as a job owns the record.
    pub fn liveness_byte(self) -> i64 {
        self.middle(Field::Request)
    }

    fn middle(self, field: Field) -> i64 {
        within(self.number, &UNIT_BYTES).end + ((field as i64 + 1) << 34)
    }

    fn extent(self, field: Field, [before, after]: [u32; 2]) -> ByteRange {
        self.middle(field) - i64::from(before)..self.middle(field) + 1 + i64::from(after)
    }

    /// Sets a field. Its numbers can only grow, as the new lock merges with the old one.
    pub fn set(self, field: Field, values: [u32; 2]) -> io::Result<()> {
        self.locks.try_lock(&self.extent(field, values)).map(drop)
    }

    pub fn get(self, field: Field) -> io::Result<Option<[u32; 2]>> {
        let middle = self.middle(field);
        let found = self.locks.find(&(middle..middle + 1))?;
        Ok(found.map(|lock| [middle - lock.start, lock.end - middle - 1].map(|value| value as u32)))
    }

    /// Replaces the units that the job holds or waits for.
    pub fn set_units(self, units: &[LeaseUnit]) -> io::Result<()> {
        self.locks.unlock(&within(self.number, &UNIT_BYTES))?;
        // Each call walks through all locks, so neighbours go in one.
        let mut runs: Vec<ByteRange> = units.iter().map(|unit| unit.bytes.clone()).collect();
        runs.sort_by_key(|run| run.start);
        runs.dedup_by(|next, run| {
            let touches = next.start <= run.end;
            if touches {
                run.end = run.end.max(next.end);
            }
            touches
        });
        runs.iter().try_for_each(|run| self.locks.try_lock(&within(self.number, run)).map(drop))
    }

    /// For each of `units`, whether the job holds it or waits for it.
    pub fn has_units<'u>(
        self,
        units: impl Iterator<Item = &'u LeaseUnit>,
    ) -> io::Result<Vec<bool>> {
        let (mut locks, mut named) = (Vec::new(), Vec::new());
        for bytes in units.map(|unit| within(self.number, &unit.bytes)) {
            let is_known = |locks: &[ByteRange]| locks.iter().any(|lock| overlap(lock, &bytes));
            if !is_known(&locks) {
                locks.extend(self.locks.find(&bytes)?);
            }
            named.push(is_known(&locks));
        }
        Ok(named)
    }
}

pub fn unlock(file: impl AsFd, bytes: &ByteRange) -> io::Result<()> {
    fcntl(file, FcntlArg::F_OFD_SETLK(&flock(libc::F_UNLCK, bytes)))?;
    Ok(())
}

/// The time in seconds since 1970.
pub fn now() -> u32 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as u32
}

/// The bytes of these regions.
fn regions(numbers: Range<i64>) -> ByteRange {
    numbers.start << REGION_BITS..numbers.end << REGION_BITS
}

/// Turns offsets within a region into offsets in the file.
pub fn within(region: i64, bytes: &ByteRange) -> ByteRange {
    let start = region << REGION_BITS;
    start + bytes.start..start + bytes.end
}

pub fn overlap(one: &ByteRange, other: &ByteRange) -> bool {
    one.start < other.end && other.start < one.end
}

/// Creates the FIFO, open to all users, unless it exists.
pub fn make_file(directory: &Path) -> io::Result<()> {
    let mode = Mode::from_bits_truncate(0o666);
    match fs::with_umask(0, || mkfifo(&directory.join(FILE_NAME), mode)) {
        Err(Errno::EEXIST) => Ok(()),
        other => Ok(other?),
    }
}

fn location(env: &Env) -> PathBuf {
    // Without a trailing slash, which would make the kernel follow a link.
    env.path("CLSTEER_LOCKS").unwrap_or(Path::new(DEFAULT_DIRECTORY)).components().collect()
}

/// The error for a lock file that cannot be opened. It never suggests another directory, in which
/// the job would take GPUs that others hold.
fn unusable(directory: &Path, error: io::Error) -> Failure {
    let install = format!("`{} install` sets it up", output::sudo_clsteer());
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

fn flock(kind: libc::c_int, bytes: &ByteRange) -> libc::flock {
    let (l_type, l_whence) = (kind as libc::c_short, libc::SEEK_SET as libc::c_short);
    libc::flock { l_type, l_whence, l_start: bytes.start, l_len: bytes.end - bytes.start, l_pid: 0 }
}
