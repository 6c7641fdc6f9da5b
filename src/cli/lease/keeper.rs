//! Keeps a file's locks until a program and all its descendants have ended.
//!
//! ```text
//! run                 the program's proxy: passes signals on, and stops and ends as it does
//! └ outer keeper      in a session of its own, under another command line
//!   └ inner keeper    in `run`'s process group until the program ends
//!     └ program       in `run`'s process group, with its terminal and descriptors
//! ```
//!
//! Both keepers are subreapers and hold the file, so every descendant stays below them, and either
//! alone keeps the locks. The program inherits the file too. It is killed if `run` or the inner
//! keeper is.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Command, ExitStatus};
use std::time::Duration;
use std::{env, mem, ptr};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::time::TimeSpec;
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, getpgid, getpgrp, getppid, pipe, setsid};

use super::lock_file;
use crate::cli::args::KEEPER_COMMAND;
use crate::cli::sys::process::{children, command_line, name, own_descriptors};

/// The keepers' process name. It lacks "clsteer", so that `pkill -9 clsteer` leaves them.
const NAME: &CStr = c"lease-keeper";
/// How long after `run` the inner keeper may get a signal that is sent to all of a job's
/// processes in turn, as by systemd or Slurm.
const BROADCAST_GRACE: Duration = Duration::from_millis(20);

/// Forks the keepers and the program's process, and returns only in the latter, or with an error.
/// `announce` is called in the inner keeper, with the ids of both.
///
/// Other threads must block all signals, and hold no lock of the standard library.
pub fn start(locks: &File, announce: impl FnOnce([u32; 2]) -> io::Result<()>) -> io::Result<()> {
    let inherited_mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let (run, (to_keeper, to_run)) = (Pid::this(), UnixStream::pair()?);
    let signals = SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_CLOEXEC)?;
    if let Some(outer) = fork()? {
        drop(to_run);
        act_as_proxy(outer, Channel(to_keeper), signals);
    }
    drop((to_keeper, signals));
    let to_run = Channel(to_run);
    start_keepers(locks, run, &to_run, announce).inspect_err(|_| {
        to_run.send([libc::W_EXITCODE(1, 0), true.into()]);
    })?;
    // A high number is clear of those that scripts use.
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
    fcntl(locks, FcntlArg::F_DUPFD(limit.min(1024) as RawFd * 7 / 8))?;
    Ok(inherited_mask.thread_set_mask()?)
}

/// Turns this process into the outer keeper, and forks the inner one and the program's process. It
/// returns only in the last, or with an error.
fn start_keepers(
    locks: &File,
    run: Pid,
    to_run: &Channel,
    announce: impl FnOnce([u32; 2]) -> io::Result<()>,
) -> io::Result<()> {
    let (outer, (detached, detaching)) = (process::id(), pipe()?);
    prctl::set_child_subreaper(true)?;
    prctl::set_name(NAME)?;
    if fork()?.is_some() {
        detach();
        // SAFETY: this process was forked, so it has one thread, and it ends in `keep`.
        unsafe { close_all_but(&[locks.as_fd()]) };
        // Under another command line, a `pkill -9 -f` for the job does not reach both keepers.
        if let Ok(copy) = locks.try_clone() {
            let mut keeper = Command::new("/proc/self/exe");
            let _ = keeper
                .arg0(NAME.to_string_lossy().as_ref())
                .arg(KEEPER_COMMAND)
                .env_clear()
                .stdout(copy)
                .exec();
        }
        keep(locks.as_fd());
    }
    // The program starts only once no signal to its process group can kill both keepers.
    drop(detaching);
    File::from(detached).read_to_end(&mut Vec::new())?;

    let (inner, children) = (Pid::this(), SignalFd::new(&Signal::SIGCHLD.into())?);
    prctl::set_child_subreaper(true)?;
    announce([outer, process::id()])?;
    // The program has missed these, so `run`'s copies must not count as duplicates.
    while take_signal(&SigSet::all(), Duration::ZERO) {}
    if let Some(program) = fork()? {
        // SAFETY: this process was forked, so it has one thread, and it ends in `keep`.
        unsafe { close_all_but(&[locks.as_fd(), to_run.0.as_fd(), children.as_fd()]) };
        supervise(program, run, to_run, &children);
        keep(locks.as_fd());
    }
    drop(children);
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    if getppid() != inner {
        exit(1);
    }
    Ok(())
}

/// The main loop of `run`: passes signals to the inner keeper, and stops and ends as the program
/// does.
fn act_as_proxy(outer: Pid, keeper: Channel, signals: SignalFd) -> ! {
    // A reader must see the end of a pipe as soon as the program closes it.
    close_inherited();
    loop {
        let [has_report, has_signal] =
            readable([keeper.0.as_fd(), signals.as_fd()], PollTimeout::NONE);
        if let Some(Ok(Some(signal))) = has_signal.then(|| signals.read_signal()) {
            keeper.send([signal.ssi_signo as i32, signal.ssi_pid as i32]);
        }
        if !has_report {
            continue;
        }
        // A keeper that is killed takes the program with it.
        let [status, is_last] = keeper.receive().unwrap_or([libc::SIGKILL, 0]);
        let status = ExitStatus::from_raw(status);
        if let Some(signal) = status.stopped_signal() {
            // The keeper follows its next report with SIGCONT, which ends the stop or, while the
            // signal is still pending, discards it. So only an earlier report needs a check.
            raise(signal, || readable([keeper.0.as_fd()], PollTimeout::ZERO) == [true]);
        } else if !status.continued() {
            if is_last != 0 {
                // This adds the job's resource usage to ours, for `time`.
                let _ = waitpid(outer, None);
            }
            if let Some(signal) = status.signal() {
                let _ = prctl::set_dumpable(false);
                raise(signal, || false);
            }
            // A container's first process does not die of its own signal.
            exit(status.code().unwrap_or(128 + status.signal().unwrap_or(0)));
        }
    }
}

/// The inner keeper's main loop: until the program ends, reports its wait statuses to `run`, and
/// forwards `run`'s signals to it.
fn supervise(program: Pid, run: Pid, channel: &Channel, children: &SignalFd) {
    let (mut is_stopped, mut has_run) = (false, true);
    loop {
        while let Ok(Some((child, status))) = reap(libc::WUNTRACED | libc::WCONTINUED) {
            if child != program {
                continue;
            }
            let has_ended = status.code().or(status.signal()).is_some();
            if has_ended {
                detach();
            }
            let is_last = has_ended && reap_ended() == Err(Errno::ECHILD);
            // SIGSTOP cannot be left pending, so `run` could raise it after our next SIGCONT.
            let is_sigstop = status.stopped_signal() == Some(libc::SIGSTOP);
            if !is_sigstop {
                channel.send([status.into_raw(), is_last.into()]);
            }
            let was_stopped = mem::replace(&mut is_stopped, status.stopped_signal().is_some());
            if has_run && (is_sigstop || (was_stopped && !is_stopped)) {
                let _ = kill(run, if is_sigstop { Signal::SIGSTOP } else { Signal::SIGCONT });
            }
            if has_ended {
                return;
            }
        }
        if has_run && readable([channel.0.as_fd(), children.as_fd()], PollTimeout::NONE)[0] {
            match channel.receive() {
                Some([_, sender]) if sender == Pid::this().as_raw() => {}
                Some([signal, _]) => forward(signal, program, run),
                None => {
                    has_run = false;
                    let _ = kill(program, Signal::SIGKILL);
                }
            }
        } else {
            let _ = children.read_signal();
        }
    }
}

/// Gives the program a signal that `run` got. One that this process got too was sent to the whole
/// process group, as by Ctrl-C, and must not arrive twice.
fn forward(signal: i32, program: Pid, run: Pid) {
    let target = if signal == libc::SIGCHLD {
        return;
    } else if !take_signal(&set_with(signal), BROADCAST_GRACE) {
        program.as_raw()
    } else if getpgrp() == run && getpgid(Some(program)) == Ok(program) {
        // It has made its own group, as `timeout` does. In `run`'s place, that would be this one.
        -program.as_raw()
    } else {
        return;
    };
    // SAFETY: the call takes no pointer. nix has no real-time signals.
    unsafe { libc::kill(target, signal) };
}

/// Waits for the job's end, releases the locks, and exits. Signals must be blocked.
pub fn keep(locks: BorrowedFd) -> ! {
    const FIRST_INTERVAL: Duration = Duration::from_millis(5);
    let _ = prctl::set_name(NAME);
    let mut interval = FIRST_INTERVAL;
    while !has_job_ended() {
        // No signal tells that a child has turned into a helper, which it does soon after its start.
        let has_changed = take_signal(&Signal::SIGCHLD.into(), interval);
        interval = if has_changed { FIRST_INTERVAL } else { interval * 2 };
    }
    // Closing the file is not enough, as a helper may have inherited it.
    let _ = lock_file::unlock(locks, &(0..i64::MAX));
    exit(0)
}

/// Reaps the children that have ended, and says whether only helpers are left.
fn has_job_ended() -> bool {
    let has_only_helpers = || {
        let children = children(process::id());
        !children.is_empty() && children.into_iter().all(is_helper)
    };
    reap_ended() == Err(Errno::ECHILD) || has_only_helpers()
}

/// Fails with `ECHILD` if no child is left.
fn reap_ended() -> nix::Result<()> {
    while reap(0)?.is_some() {}
    Ok(())
}

/// Whether a process is one of the well-known helpers that outlive their caller and use no GPU.
fn is_helper(process: u32) -> bool {
    let line = || command_line(process).unwrap_or_default();
    match name(process).unwrap_or_default().as_str() {
        "ssh-agent" | "dbus-daemon" | "dbus-launch" | "podman pause" => true,
        "gpg-agent" | "dirmngr" | "keyboxd" => true,
        "catatonit" => line().ends_with(" -P"),
        // A ControlPersist master, and the ProxyJump connection that it uses.
        "ssh" => line().ends_with("[mux]") || line().contains(" -W "),
        _ => false,
    }
}

/// The oldest process that a keeper is waiting for: the program, while that runs.
pub fn kept_process(keeper: u32) -> Option<u32> {
    let is_keeper = |id| name(id).is_some_and(|name| name.as_bytes() == NAME.to_bytes());
    let children = if is_keeper(keeper) { children(keeper) } else { Vec::new() };
    children.into_iter().find_map(|child| {
        if is_keeper(child) { kept_process(child) } else { (!is_helper(child)).then_some(child) }
    })
}

/// The connection between `run` and the inner keeper. `run` sends a signal and its sender; the
/// keeper sends the program's wait status, and whether that was the job's last process.
struct Channel(UnixStream);

impl Channel {
    /// Sends a message. If the other end has gone, the next `receive` reports that.
    fn send(&self, message: [i32; 2]) {
        let _ = (&self.0).write_all(bytemuck::bytes_of(&message));
    }

    fn receive(&self) -> Option<[i32; 2]> {
        let mut message = [0; 2];
        (&self.0).read_exact(bytemuck::bytes_of_mut(&mut message)).ok().map(|()| message)
    }
}

/// Returns the child's id, or `None` in the child.
fn fork() -> nix::Result<Option<Pid>> {
    // SAFETY: other threads hold no lock that the child needs (see `start`), and the C library
    // keeps its allocator usable across a fork.
    Ok(match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => None,
    })
}

fn exit(status: i32) -> ! {
    // SAFETY: `_exit` runs no code of ours.
    unsafe { libc::_exit(status) }
}

/// Leaves the caller's session and working directory.
fn detach() {
    let _ = (setsid(), env::set_current_dir("/"));
}

/// Closes all other descriptors.
///
/// # Safety
///
/// The process has one thread, which never returns to code that owns one of them.
unsafe fn close_all_but(kept: &[BorrowedFd]) {
    for descriptor in own_descriptors() {
        if kept.iter().all(|kept| kept.as_raw_fd() != descriptor) {
            // SAFETY: no owner uses or closes it again, as the caller promises.
            unsafe { libc::close(descriptor) };
        }
    }
}

/// Closes the descriptors that our caller gave us.
fn close_inherited() {
    for descriptor in own_descriptors() {
        // SAFETY: all that we open is closed on exec, so nothing here owns one of the others.
        unsafe {
            if libc::fcntl(descriptor, libc::F_GETFD) == 0 {
                libc::close(descriptor);
            }
        }
    }
}

/// Polls the descriptors, and returns which of them are readable.
fn readable<const N: usize>(descriptors: [BorrowedFd; N], timeout: PollTimeout) -> [bool; N] {
    let mut polled = descriptors.map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN));
    let _ = poll(&mut polled, timeout);
    polled.map(|descriptor| descriptor.any() == Some(true))
}

/// A child whose state has changed, if there is one. nix's `waitpid` fails on real-time signals.
fn reap(flags: i32) -> nix::Result<Option<(Pid, ExitStatus)>> {
    let mut status = 0;
    // SAFETY: the call only fills in `status`.
    let child = Errno::result(unsafe { libc::waitpid(-1, &mut status, flags | libc::WNOHANG) })?;
    Ok((child != 0).then(|| (Pid::from_raw(child), ExitStatus::from_raw(status))))
}

fn set_with(signal: i32) -> SigSet {
    let mut set = *SigSet::empty().as_ref();
    // SAFETY: the set is initialised, and `sigaddset` keeps it so.
    unsafe {
        libc::sigaddset(&mut set, signal);
        SigSet::from_sigset_t_unchecked(set)
    }
}

/// Accepts one of these blocked signals, if it comes within the timeout.
fn take_signal(signals: &SigSet, timeout: Duration) -> bool {
    let timeout = TimeSpec::from(timeout);
    // SAFETY: both references are valid, and the signal's details may be left out.
    unsafe { libc::sigtimedwait(signals.as_ref(), ptr::null_mut(), timeout.as_ref()) > 0 }
}

/// Takes the default action of a blocked signal, unless it `is_outdated` once it is pending.
fn raise(signal: i32, is_outdated: impl Fn() -> bool) {
    // SAFETY: the default action runs no code of ours, and neither call takes a pointer.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
    if is_outdated() {
        take_signal(&set_with(signal), Duration::ZERO);
    }
    let _ = (set_with(signal).thread_unblock(), set_with(signal).thread_block());
}
