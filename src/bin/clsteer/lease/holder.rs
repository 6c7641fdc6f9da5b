//! Who holds a lock. The kernel knows, so nothing has to be written down.

use std::fmt;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use serde::Serialize;

use crate::system;

/// All unknown if the job is in another container, or its first process has ended.
#[derive(Default, Serialize)]
pub struct Holder {
    pid: Option<u32>,
    user: Option<String>,
    command: Option<String>,
}

impl Holder {
    pub fn of(lock: &File) -> Self {
        Self::find(lock).unwrap_or_default()
    }

    fn find(lock: &File) -> Option<Self> {
        let file = lock.metadata().ok()?;
        let inode = format!(":{}", file.ino());
        let exact =
            format!("{:02x}:{:02x}{inode}", libc::major(file.dev()), libc::minor(file.dev()));
        // Lines are like `1: FLOCK  ADVISORY  WRITE 4711 00:1b:42 0 EOF`.
        let locks = fs::read_to_string("/proc/locks").ok()?;
        let candidates =
            locks.lines().filter_map(
                |line| match line.split_whitespace().collect::<Vec<_>>()[..] {
                    [_, "FLOCK", _, _, pid, place, ..] if place.ends_with(&inode) => {
                        Some((place == exact, pid.parse::<u32>().ok()?))
                    }
                    _ => None,
                },
            );
        // On btrfs and overlays the device numbers differ from stat's.
        let (_, pid) = candidates.max()?;
        let user = fs::metadata(format!("/proc/{pid}")).ok()?.uid();
        let command = fs::read_to_string(format!("/proc/{pid}/comm"))
            .ok()
            .map(|name| name.trim_end().to_owned());
        Some(Self {
            pid: Some(pid),
            user: Some(system::user_name(user).unwrap_or(user.to_string())),
            command,
        })
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self { pid: Some(pid), user: Some(user), command } => {
                write!(f, "{user} (process {pid}, {})", command.as_deref().unwrap_or("?"))
            }
            _ => f.write_str("a job whose first process has ended, or is in another container"),
        }
    }
}
