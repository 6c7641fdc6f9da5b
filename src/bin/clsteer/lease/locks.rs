//! The lock directory, which all users share. We follow no link in it and write to no file in
//! it, so one user cannot make another change anything.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clsteer::host::Variables;

use crate::failure::{Failure, Result};
use crate::{atomic, system};

pub struct Locks {
    path: PathBuf,
    directory: File,
}

fn location(variables: &Variables) -> PathBuf {
    // Without a trailing slash, which would make the kernel follow a link.
    variables.path("CLSTEER_LOCKS").unwrap_or(Path::new("/run/lock/clsteer")).components().collect()
}

fn file_name(key: &str, depth: u16) -> String {
    if depth == 0 { format!("{key}.lock") } else { format!("{key}.{depth}.lock") }
}

fn unusable(path: &Path) -> impl FnOnce(io::Error) -> Failure {
    move |error| {
        let cause =
            if path.is_symlink() { "it is a symbolic link".into() } else { error.to_string() };
        Failure::new(format!(
            "cannot use {} for leases: {cause}; set CLSTEER_LOCKS to a directory that all users can write to",
            path.display()
        ))
    }
}

impl Locks {
    fn open(path: &Path) -> io::Result<Self> {
        let directory = OpenOptions::new()
            .read(true)
            .custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW)
            .open(path)?;
        Ok(Self { path: path.to_owned(), directory })
    }

    pub fn existing(variables: &Variables) -> Option<Self> {
        Self::open(&location(variables)).ok()
    }

    pub fn create(variables: &Variables) -> Result<Self> {
        let path = location(variables);
        // Like /tmp, whatever the umask, so that the first user does not shut out the others.
        let made =
            system::with_umask(0, || DirBuilder::new().recursive(true).mode(0o1777).create(&path));
        made.and_then(|()| Self::open(&path)).map_err(unusable(&path))
    }

    /// While one command tries locks that it may not keep, no other takes them for held.
    pub fn turn(&self) -> Option<File> {
        atomic::take_turn(&self.path, Duration::from_secs(2))
    }

    fn open_lock(&self, name: &str) -> io::Result<File> {
        let open = |flags| system::open_in(&self.directory, name, flags);
        // O_CREAT alone is refused on another user's file in a sticky directory.
        let file = match system::with_umask(0, || open(libc::O_CREAT | libc::O_EXCL)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => open(0)?,
            other => other?,
        };
        if file.metadata()?.is_file() {
            Ok(file)
        } else {
            Err(io::Error::other("it is not a regular file"))
        }
    }

    /// The first `count` free keys, each by its position and with its lock; or none at all.
    pub fn try_take(
        &self,
        keys: &[String],
        count: usize,
        depth: u16,
    ) -> Result<Option<Vec<(usize, File)>>> {
        let _turn = self.turn();
        let mut taken = Vec::new();
        for (nth, key) in keys.iter().enumerate() {
            let name = file_name(key, depth);
            let locked =
                self.open_lock(&name).and_then(|file| Ok(system::try_lock(&file)?.then_some(file)));
            taken.extend(locked.map_err(unusable(&self.path.join(name)))?.map(|file| (nth, file)));
            if taken.len() == count {
                return Ok(Some(taken));
            }
        }
        Ok(None)
    }

    /// The lock file of a key, if a job holds it.
    pub fn held(&self, key: &str) -> Option<File> {
        let file = system::open_in(&self.directory, &file_name(key, 0), 0).ok()?;
        (!system::try_lock(&file).ok()?).then_some(file)
    }
}
