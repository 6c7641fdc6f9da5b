//! Why a command did not succeed, and its exit status.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use crate::config::Problem;

pub type Result<T = (), E = Failure> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct Failure {
    pub status: u8,
    pub lines: Vec<String>,
}

impl Failure {
    /// `EX_TEMPFAIL`: no GPU is free for a lease.
    pub const BUSY: u8 = 75;

    pub fn with_status(status: u8, message: impl Display) -> Self {
        Self { status, lines: vec![message.to_string()] }
    }

    pub fn new(message: impl Display) -> Self {
        Self::with_status(1, message)
    }

    /// Wrong usage or configuration.
    pub fn usage(message: impl Display) -> Self {
        Self::with_status(2, message)
    }

    /// A failure with no message, as the output has already explained it.
    pub fn reported() -> Self {
        Self { status: 1, lines: Vec::new() }
    }

    /// Fails if the configuration has problems, with the library's own words.
    pub fn on_problems(problems: &[Problem]) -> Result {
        if problems.is_empty() {
            Ok(())
        } else {
            Err(Self { status: 2, lines: Problem::summarize(problems) })
        }
    }

    /// For `map_err`: `cannot ACTION PATH: cause`.
    pub fn io(action: &str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |error| {
            let mut message = format!("cannot {action} {}: {error}", path.display());
            let is_systems = path.starts_with("/etc") || path.starts_with("/usr");
            if is_systems && error.kind() == io::ErrorKind::PermissionDenied {
                message += &format!("; run it as `{} ...`", sudo_clsteer());
            }
            Self::new(message)
        }
    }
}

/// The start of a command line that runs this command as root, whose `PATH` may not have it.
pub fn sudo_clsteer() -> String {
    let is_on_path =
        |own: &PathBuf| own.starts_with("/usr/bin") || own.starts_with("/usr/local/bin");
    let own = std::env::current_exe().ok().filter(|own| !is_on_path(own));
    let word =
        own.and_then(|own| Some(shlex::try_quote(&own.to_string_lossy()).ok()?.into_owned()));
    format!("sudo {}", word.as_deref().unwrap_or("clsteer"))
}
