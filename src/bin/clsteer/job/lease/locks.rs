//! The lock directory, which all users share. We follow no link in it, and write only to files that
//! we have just made, so one user cannot make another change anything.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clsteer::host::{Variables, file};
use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, unlinkat};

use super::unit::Unit;
use crate::failure::{Failure, Result};
use crate::system::files::{self, Sharing};
use crate::system::shell;

pub const DEFAULT_DIRECTORY: &str = "/run/lock/clsteer";

pub struct Locks {
    path: PathBuf,
    directory: File,
}

/// A file that another job has locked.
pub struct Obstacle {
    pub name: String,
    pub file: File,
    /// The lock that this keeps us from.
    pub sharing: Sharing,
}

pub enum Attempt {
    Locked(Vec<File>),
    Blocked(Obstacle),
}

fn location(variables: &Variables) -> PathBuf {
    // Without a trailing slash, which would make the kernel follow a link.
    variables.path("CLSTEER_LOCKS").unwrap_or(Path::new(DEFAULT_DIRECTORY)).components().collect()
}

pub fn file_name(key: &str, depth: u16) -> String {
    if depth == 0 { format!("{key}.lock") } else { format!("{key}.{depth}.lock") }
}

/// The locks that make a lease of this unit.
fn locks_of(unit: &Unit) -> impl Iterator<Item = (&String, Sharing)> {
    let of_card = unit.card.iter().map(|card| (card, Sharing::Shared));
    of_card.chain([(&unit.key, Sharing::Exclusive)])
}

fn unusable(path: &Path, error: io::Error) -> Failure {
    let mut cause = error.to_string();
    let mut fix = "set CLSTEER_LOCKS to a local directory that all users can write to".to_owned();
    match error.raw_os_error() {
        _ if path.is_symlink() => cause = "it is a symbolic link".into(),
        // NFS refuses an exclusive lock on a file that is open only for reading.
        Some(libc::EBADF | libc::ENOLCK | libc::ENOSYS | libc::EOPNOTSUPP) => {
            cause = "its file system cannot lock it, as on NFS".into();
        }
        Some(libc::EACCES) if path == Path::new(DEFAULT_DIRECTORY) => {
            fix = format!("`{} install` makes it, or {fix}", shell::sudo_clsteer());
        }
        _ => {}
    }
    Failure::new(format!("cannot use {} for leases: {cause}; {fix}", path.display()))
}

impl Locks {
    fn open(path: &Path) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        options.read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW);
        Ok(Self { path: path.to_owned(), directory: options.open(path)? })
    }

    pub fn existing(variables: &Variables) -> Option<Self> {
        Self::open(&location(variables)).ok()
    }

    pub fn create(variables: &Variables) -> Result<Self> {
        let path = location(variables);
        let made = files::make_shared_directory(&path);
        made.and_then(|()| Self::open(&path)).map_err(|error| unusable(&path, error))
    }

    pub fn unusable(&self, name: &str, error: io::Error) -> Failure {
        unusable(&self.path.join(name), error)
    }

    /// While one command tries locks that it may not keep, no other must take them for held.
    pub fn keep_others_out(&self) -> Option<File> {
        files::lock_directory(&self.path, Duration::from_secs(2))
    }

    pub fn names(&self) -> Vec<String> {
        let name = |path: PathBuf| Some(path.file_name()?.to_str()?.to_owned());
        file::entries(&self.path).filter_map(name).collect()
    }

    /// Never through a link, and without waiting on a FIFO. All users can read a new file.
    fn open_file(&self, name: &str, flags: OFlag) -> nix::Result<File> {
        let careful = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
        let readable = Mode::from_bits_truncate(0o444);
        let open = || openat(&self.directory, name, flags | careful, readable);
        let opened =
            if flags.contains(OFlag::O_CREAT) { files::with_umask(0, open) } else { open() };
        Ok(opened?.into())
    }

    fn open_or_create(&self, name: &str) -> io::Result<File> {
        // O_CREAT alone is refused on another user's file in a sticky directory.
        let file = match self.open_file(name, OFlag::O_CREAT | OFlag::O_EXCL) {
            Err(Errno::EEXIST) => self.open_file(name, OFlag::O_RDONLY)?,
            other => other?,
        };
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        Ok(file)
    }

    /// A new file, open for writing.
    pub fn create_locked(&self, name: &str) -> Result<File> {
        let create = || {
            let file = self.open_file(name, OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_WRONLY)?;
            files::lock(&file, Sharing::Exclusive)?;
            Ok(file)
        };
        create().map_err(|error| self.unusable(name, error))
    }

    /// Another user's file stays, and does no harm.
    pub fn remove(&self, name: &str) {
        let _ = unlinkat(&self.directory, name, UnlinkatFlags::NoRemoveDir);
    }

    /// The file, if a job's lock on it keeps us from this one.
    pub fn if_held(&self, name: &str, sharing: Sharing) -> Option<File> {
        let file = self.open_file(name, OFlag::O_RDONLY).ok()?;
        let is_free = files::try_lock(&file, sharing).ok()?;
        (!is_free).then_some(file)
    }

    pub fn try_lock(&self, unit: &Unit, depth: u16) -> Result<Attempt> {
        let mut locked = Vec::new();
        for (key, sharing) in locks_of(unit) {
            let name = file_name(key, depth);
            let file = self.open_or_create(&name).map_err(|error| self.unusable(&name, error))?;
            if !files::try_lock(&file, sharing).map_err(|error| self.unusable(&name, error))? {
                return Ok(Attempt::Blocked(Obstacle { name, file, sharing }));
            }
            locked.push(file);
        }
        // A nested lease can outlive the one around it, if a launcher closed that one's descriptors.
        let nested = self.obstacle(unit, depth.saturating_add(1));
        Ok(nested.map_or(Attempt::Locked(locked), Attempt::Blocked))
    }

    /// A lease of the unit at this depth, or at a greater one.
    pub fn obstacle(&self, unit: &Unit, least_depth: u16) -> Option<Obstacle> {
        for (key, sharing) in locks_of(unit) {
            let names = (least_depth..u16::MAX).map(|depth| file_name(key, depth));
            for name in names.take_while(|name| files::is_there(&self.path.join(name))) {
                if let Some(file) = self.if_held(&name, sharing) {
                    return Some(Obstacle { name, file, sharing });
                }
            }
        }
        None
    }
}
