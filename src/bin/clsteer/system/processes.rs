//! What `/proc` tells about other processes.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::process::{Child, ExitStatus};
use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use clsteer::host::Variables;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

/// The names in a directory of `/proc` that are numbers, from the lowest on.
pub fn numbers_in(directory: &str) -> Vec<u32> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// `None` if the process has ended, or is hidden from us.
pub fn command_line(pid: u32) -> Option<String> {
    let bytes = fs::read(format!("/proc/{pid}/cmdline")).ok().filter(|bytes| !bytes.is_empty())?;
    Some(String::from_utf8_lossy(&bytes).trim_end_matches('\0').replace('\0', " "))
}

/// Its user, and when it started, in seconds since 1970.
pub fn owner_and_start(pid: u32) -> Option<(u32, u32)> {
    const TICKS_A_SECOND: u64 = 100;
    let number_after = |file: &str, key: &str, nth| -> Option<u64> {
        let text = String::from_utf8_lossy(&fs::read(file).ok()?).into_owned();
        text.rsplit_once(key)?.1.split_whitespace().nth(nth)?.parse().ok()
    };
    let ticks = number_after(&format!("/proc/{pid}/stat"), ")", 19)?;
    let start = number_after("/proc/stat", "btime", 0)? + ticks / TICKS_A_SECOND;
    Some((number_after(&format!("/proc/{pid}/status"), "\nUid:", 0)? as u32, start as u32))
}

/// Tells the namespace in which our process ids count from a container's.
pub fn own_namespace() -> u32 {
    fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino() as u32)
}

/// Empty in a container, whose process 2 is an ordinary one.
pub fn kernel_threads() -> BTreeSet<u32> {
    const FIRST_NAMESPACE: u32 = 0xefff_fffc;
    let children = || fs::read_to_string("/proc/2/task/2/children").ok();
    let list = (own_namespace() == FIRST_NAMESPACE).then(children).flatten();
    list.unwrap_or_default().split_whitespace().flat_map(str::parse).collect()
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
