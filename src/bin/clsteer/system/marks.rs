//! A number that a process hands down to all its descendants.
//!
//! It is the soft `RLIMIT_LOCKS`, which Linux has not enforced since 2.4.25. Unlike a descriptor, a
//! variable, a session or a parent, nothing that programs commonly do takes it away.

use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, io, iter, ptr, thread};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::SigSet;
use nix::unistd::{ForkResult, fork, setsid};

use super::processes;

const LIMIT: Resource = Resource::RLIMIT_LOCKS;

/// Marks this process, and starts `watcher` with the mark as its last argument. The watcher keeps
/// our earlier mark, is no child of ours, has no terminal, and takes no signal that can be blocked.
/// It inherits only the three standard descriptors, and its input ends once we are marked.
pub fn mark_and_watch(wanted: u64, watcher: &mut Command) -> io::Result<()> {
    let (_, ceiling) = getrlimit(LIMIT)?;
    let mark = wanted.checked_rem(ceiling).unwrap_or(0);
    let open = processes::numbers_in("/proc/self/fd");
    let detach = move || {
        // Someone may be waiting for the end of a pipe that the job was given.
        for &descriptor in open.iter().filter(|&&descriptor| descriptor > 2) {
            // SAFETY: the call takes no pointer, and the descriptor stays open until the exec.
            unsafe { libc::fcntl(descriptor as RawFd, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
        setsid()?;
        SigSet::all().thread_set_mask()?;
        // SAFETY: this process has one thread, and the child goes straight on to exec.
        if let ForkResult::Parent { .. } = unsafe { fork() }? {
            // SAFETY: `_exit` runs no code of ours.
            unsafe { libc::_exit(0) }
        }
        Ok(())
    };
    watcher.arg(mark.to_string()).stdin(Stdio::piped());
    // SAFETY: the closure makes only system calls, which are safe between fork and exec.
    let mut starter = unsafe { watcher.pre_exec(detach) }.spawn()?;
    // Only now, so that some process has the earlier mark all along.
    setrlimit(LIMIT, mark, ceiling)?;
    starter.wait()?;
    Ok(())
}

/// `None` if there is no such process.
pub fn of(pid: u32) -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: with no new limit, the call only fills in `limit`.
    let asked =
        unsafe { libc::prlimit(pid as libc::pid_t, libc::RLIMIT_LOCKS, ptr::null(), &mut limit) };
    match Errno::result(asked) {
        Ok(_) => Some(limit.rlim_cur),
        Err(Errno::ESRCH) => None,
        // Only this slower way works for another user's process, which a job's can become.
        Err(_) => {
            let limits = fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
            let values = limits.lines().find_map(|line| line.strip_prefix("Max file locks"))?;
            Some(values.split_whitespace().next()?.parse().unwrap_or(libc::RLIM_INFINITY))
        }
    }
}

pub struct Marked {
    pub id: u32,
    pub mark: u64,
    descriptor: nix::Result<OwnedFd>,
}

/// Returns once no process with this mark is alive.
pub fn outlive(mark: u64) {
    while let Some(Marked { descriptor, .. }) = living(|other| other == mark).next() {
        // After an error we look again, so none can pass for the job's end.
        if !descriptor.is_ok_and(|process| ends_within(&process, PollTimeout::NONE)) {
            thread::sleep(Duration::from_millis(25));
        }
    }
}

/// At least one living process for each wanted mark that any has.
pub fn living(is_wanted: impl Fn(u64) -> bool) -> impl Iterator<Item = Marked> {
    // A large machine has thousands, and to look at them would hold up each hand-over.
    let mut seen = processes::kernel_threads();
    // A process that has ended or changed its mark may have left a child that the list lacks. So
    // we list at least twice, and until none that is new has done so.
    let (mut unseen, mut lists_left) = (Vec::new(), 2);
    iter::from_fn(move || {
        loop {
            let Some(id) = unseen.pop() else {
                lists_left = u8::checked_sub(lists_left, 1)?;
                unseen = processes::numbers_in("/proc");
                unseen.retain(|&id| seen.insert(id));
                continue;
            };
            match of(id) {
                Some(mark) if !is_wanted(mark) => continue,
                Some(mark) => match open_process(id) {
                    Ok(process)
                        if of(id) != Some(mark) || ends_within(&process, PollTimeout::ZERO) => {}
                    Err(Errno::ESRCH) => {}
                    descriptor => return Some(Marked { id, mark, descriptor }),
                },
                None => {}
            }
            lists_left = 1;
        }
    })
}

fn open_process(pid: u32) -> nix::Result<OwnedFd> {
    // SAFETY: the call takes no pointer.
    let descriptor = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
    // SAFETY: the descriptor is new, and so ours alone.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor as RawFd) })
}

/// It has ended even if no one has collected its status.
fn ends_within(process: &OwnedFd, time: PollTimeout) -> bool {
    poll(&mut [PollFd::new(process.as_fd(), PollFlags::POLLIN)], time) == Ok(1)
}
