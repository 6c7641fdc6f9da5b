//! Processes: what `/proc` tells about them, waiting for a child, and the signal dispositions that a
//! program inherits through us.

#![allow(unsafe_code)]

use std::ffi::{OsStr, OsString};
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;
use std::{fs, io, thread};

use crate::sys::{Env, Program};
use nix::sys::signal::{SigHandler, Signal, signal};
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

/// A process's arguments, joined by spaces. `None` if it has ended, or is hidden from us.
pub fn command_line(pid: u32) -> Option<String> {
    let bytes = fs::read(format!("/proc/{pid}/cmdline")).ok().filter(|bytes| !bytes.is_empty())?;
    Some(String::from_utf8_lossy(&bytes).trim_end_matches('\0').replace('\0', " "))
}

/// The inode of our PID namespace, which tells our process ids from a container's.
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

/// The environment with which the nearest `sudo` among our ancestors was started.
pub fn sudo_env() -> Option<Env> {
    let read = |pid: u32, file: &str| fs::read(format!("/proc/{pid}/{file}")).ok();
    let is_sudo = |&pid: &u32| read(pid, "comm").is_some_and(|name| name == b"sudo\n");
    Some(parse_environ(&read(own_ancestry().into_iter().find(is_sudo)?, "environ")?))
}

/// Parses the bytes of `/proc/PID/environ`.
pub fn parse_environ(environ: &[u8]) -> Env {
    let mut env = Env::default();
    // Of two entries with one name, getenv takes the first.
    for entry in environ.rsplit(|&byte| byte == 0) {
        let Some(place) = entry.iter().position(|&byte| byte == b'=') else { continue };
        env.set(&String::from_utf8_lossy(&entry[..place]), OsStr::from_bytes(&entry[place + 1..]));
    }
    env
}

/// Waits for a child to exit. `None` if it is still running after the timeout.
pub fn wait_at_most(child: &mut Child, timeout: Duration) -> io::Result<Option<ExitStatus>> {
    let (id, (sender, receiver)) = (Pid::from_raw(child.id() as i32), mpsc::channel());
    // The thread leaves the child unreaped, so its id stays ours to signal.
    let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
    thread::Builder::new().spawn(move || sender.send(waitid(Id::Pid(id), flags)))?;
    let _ = receiver.recv_timeout(timeout);
    child.try_wait()
}

/// Looks up a program in `PATH`. Returns the name itself if there is none.
pub fn executable(name: &OsStr) -> PathBuf {
    which::which(name).unwrap_or(name.into())
}

/// The program as the library will see it, so that the same `[[app]]` block counts.
pub fn program_from_command(command: &[OsString]) -> Program {
    let executable = executable(&command[0]);
    let arguments: Vec<_> = command.iter().map(|argument| argument.to_string_lossy()).collect();
    let arguments: Vec<&str> = arguments.iter().map(AsRef::as_ref).collect();
    Program::new(&executable.canonicalize().unwrap_or(executable), &arguments)
}

/// The signals that our parent may have left ignored, and whose disposition we change.
const SIGNALS: [Signal; 2] = [Signal::SIGPIPE, Signal::SIGCHLD];

/// Whether each of [`SIGNALS`] was ignored when we were started.
static WAS_IGNORED: OnceLock<[bool; 2]> = OnceLock::new();

/// Records the dispositions for [`pass_on_inherited`].
pub extern "C" fn remember_inherited_signals() {
    WAS_IGNORED.get_or_init(|| {
        SIGNALS.map(|which| {
            let was_ignored = set_ignored(which, true);
            set_ignored(which, was_ignored);
            was_ignored
        })
    });
}

/// Ignores a signal or resets it to its default, and returns whether it was ignored before.
fn set_ignored(which: Signal, is_ignored: bool) -> bool {
    let action = if is_ignored { SigHandler::SigIgn } else { SigHandler::SigDfl };
    // SAFETY: neither action runs code of ours, and we never install a handler for these signals.
    matches!(unsafe { signal(which, action) }, Ok(SigHandler::SigIgn))
}

/// Stops ignoring SIGCHLD. While it is ignored, the kernel keeps no child's exit status for us.
pub fn allow_waiting_for_children() {
    set_ignored(Signal::SIGCHLD, false);
}

/// Gives the program the dispositions of [`SIGNALS`] that we inherited.
pub fn pass_on_inherited(program: &mut Command) -> &mut Command {
    let were_ignored = WAS_IGNORED.get().copied().unwrap_or_default();
    // SAFETY: the closure only calls `signal`, which is safe between fork and exec.
    unsafe {
        program.pre_exec(move || {
            for (which, was_ignored) in SIGNALS.into_iter().zip(were_ignored) {
                set_ignored(which, was_ignored);
            }
            Ok(())
        })
    }
}
