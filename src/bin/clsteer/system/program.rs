//! The program of a command line.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use clsteer::host::Program;

/// The name itself, if there is no such program.
pub fn executable(name: &OsStr) -> PathBuf {
    which::which(name).unwrap_or(name.into())
}

/// The program as the library will see it, so that the same `[[app]]` block counts.
pub fn of(command: &[OsString]) -> Program {
    let executable = executable(&command[0]);
    let arguments: Vec<_> = command.iter().map(|argument| argument.to_string_lossy()).collect();
    let arguments: Vec<&str> = arguments.iter().map(AsRef::as_ref).collect();
    Program::new(&executable.canonicalize().unwrap_or(executable), &arguments)
}
