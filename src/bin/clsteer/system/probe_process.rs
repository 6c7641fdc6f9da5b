//! For the child process that opens drivers, which is the only one that a driver may crash.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use clsteer::host::library::Library;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::{prctl, signal::Signal};

use super::users::Credentials;

/// Makes a child process give up root, and root's terminal, before the dynamic linker runs.
pub fn run_as(probe: &mut Command, credentials: Credentials) {
    let drop_root = move || Ok(nix::unistd::setsid().and_then(|_| credentials.assume())?);
    // SAFETY: the closure only makes system calls, and neither allocates nor locks.
    unsafe { probe.pre_exec(drop_root) };
}

/// Makes this process die with its parent, and leave no core file if a driver crashes in it.
pub fn confine() -> io::Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    Ok(setrlimit(Resource::RLIMIT_CORE, 0, 0)?)
}

/// Takes standard output for ourselves, and sends what drivers print to standard error.
pub fn take_stdout() -> io::Result<File> {
    let own = io::stdout().as_fd().try_clone_to_owned()?;
    nix::unistd::dup2_stdout(io::stderr())?;
    Ok(own.into())
}

pub fn load_library(name: &Path) -> Result<Library, String> {
    // SAFETY: the parent names only loaders and runtimes that the user's programs would load, and
    // the drivers that are installed.
    unsafe { Library::load(name) }
}

/// Exits without the drivers' exit handlers, which can hang.
pub fn exit_now() -> ! {
    // SAFETY: _exit has no preconditions.
    unsafe { libc::_exit(0) }
}
