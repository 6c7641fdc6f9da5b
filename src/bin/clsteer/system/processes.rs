//! What `/proc` tells about other processes.

use std::ffi::OsStr;
use std::fs;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::process::{Child, ExitStatus};
use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use clsteer::host::Variables;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

pub fn own_descriptors() -> Vec<RawFd> {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// The children of a process with one thread, oldest first. Empty if it is hidden from us.
pub fn children(pid: u32) -> Vec<u32> {
    let list = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"));
    list.unwrap_or_default().split_whitespace().flat_map(str::parse).collect()
}

/// The name that `ps` and `pkill` know a process by.
pub fn name(pid: u32) -> Option<String> {
    Some(fs::read_to_string(format!("/proc/{pid}/comm")).ok()?.trim_end().to_owned())
}

/// `None` if the process has ended, or is hidden from us.
pub fn command_line(pid: u32) -> Option<String> {
    let bytes = fs::read(format!("/proc/{pid}/cmdline")).ok().filter(|bytes| !bytes.is_empty())?;
    Some(String::from_utf8_lossy(&bytes).trim_end_matches('\0').replace('\0', " "))
}

/// Tells the namespace in which our process ids count from a container's.
pub fn own_namespace() -> u32 {
    fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino() as u32)
}

/// This process, its parent, and so on.
fn own_ancestry() -> Vec<u32> {
    let parent = |pid: &u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    std::iter::successors(Some(std::process::id()), parent).collect()
}

/// The variables with which the sudo above us was started.
pub fn variables_of_sudo() -> Option<Variables> {
    let read = |pid: u32, file: &str| fs::read(format!("/proc/{pid}/{file}")).ok();
    let is_sudo = |&pid: &u32| read(pid, "comm").is_some_and(|name| name == b"sudo\n");
    Some(variables_in(&read(own_ancestry().into_iter().find(is_sudo)?, "environ")?))
}

/// Takes the bytes of a process's `environ`.
pub fn variables_in(environ: &[u8]) -> Variables {
    let mut variables = Variables::default();
    // Of two entries with one name, getenv takes the first.
    for entry in environ.rsplit(|&byte| byte == 0) {
        let Some(place) = entry.iter().position(|&byte| byte == b'=') else { continue };
        variables
            .set(&String::from_utf8_lossy(&entry[..place]), OsStr::from_bytes(&entry[place + 1..]));
    }
    variables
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
