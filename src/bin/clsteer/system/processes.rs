//! What `/proc` tells about other processes.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::process::{Child, ExitStatus};
use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::Pid;

use nix::sys::wait::{Id, WaitPidFlag, waitid};

pub enum Process {
    Visible {
        user: u32,
        command: Option<String>,
    },
    /// It runs, but `/proc` is mounted with `hidepid`.
    Hidden,
    Gone,
}

impl Process {
    pub fn with_id(pid: u32) -> Self {
        if let Ok(directory) = fs::metadata(format!("/proc/{pid}")) {
            let command = fs::read_to_string(format!("/proc/{pid}/comm")).ok();
            let command = command.map(|name| name.trim_end().to_owned());
            return Self::Visible { user: directory.uid(), command };
        }
        // With no signal, this only asks.
        match i32::try_from(pid).map(|pid| kill(Pid::from_raw(pid), None)) {
            Ok(Err(Errno::EPERM)) => Self::Hidden,
            _ => Self::Gone,
        }
    }
}

/// This process, its parent, and so on.
pub fn own_ancestry() -> Vec<u32> {
    let parent = |pid: &u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    std::iter::successors(Some(std::process::id()), parent).collect()
}

/// The names of the variables with which the sudo above us was started.
pub fn variables_of_sudo() -> Option<Vec<String>> {
    let read = |pid: u32, file: &str| fs::read(format!("/proc/{pid}/{file}")).ok();
    let is_sudo = |&pid: &u32| read(pid, "comm").is_some_and(|name| name == b"sudo\n");
    let bytes = read(own_ancestry().into_iter().find(is_sudo)?, "environ")?;
    let entries = String::from_utf8_lossy(&bytes);
    Some(entries.split('\0').filter_map(|entry| Some(entry.split_once('=')?.0.into())).collect())
}

/// The text of `/proc/locks`, whose lines are like `1: FLOCK  ADVISORY  WRITE 4711 00:1b:42 0 EOF`.
pub struct FileLocks(String);

impl FileLocks {
    pub fn read() -> Self {
        Self(fs::read_to_string("/proc/locks").unwrap_or_default())
    }

    /// The process that took the lock on this file, unless that is in another container.
    pub fn process_of(&self, locked: &File) -> Option<u32> {
        let file = locked.metadata().ok()?;
        let inode = format!(":{}", file.ino());
        let device_and_inode =
            format!("{:02x}:{:02x}{inode}", libc::major(file.dev()), libc::minor(file.dev()));
        let mut by_inode_alone = None;
        for line in self.0.lines() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                [_, "FLOCK", _, _, "0", ..] => {}
                [_, "FLOCK", _, _, pid, locked, ..] if locked == device_and_inode => {
                    return pid.parse().ok();
                }
                // On btrfs and overlays the device numbers differ from stat's.
                [_, "FLOCK", _, _, pid, locked, ..] if locked.ends_with(&inode) => {
                    by_inode_alone = pid.parse().ok();
                }
                _ => {}
            }
        }
        by_inode_alone
    }
}

/// `None` if the child is still running after that time.
pub fn wait_at_most(child: &mut Child, time: Duration) -> io::Result<Option<ExitStatus>> {
    let (id, (sender, receiver)) = (Pid::from_raw(child.id() as i32), mpsc::channel());
    // The thread leaves the child unreaped, so its id stays ours to signal.
    let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
    thread::Builder::new().spawn(move || sender.send(waitid(Id::Pid(id), flags)))?;
    let _ = receiver.recv_timeout(time);
    child.try_wait()
}
