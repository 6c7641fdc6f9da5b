//! Why a command did not succeed, and its exit status.

use std::fmt::Display;
use std::io;
use std::path::Path;
use std::process::ExitCode;

use clsteer::rules::Problem;

use crate::output;

pub type Result<T = ()> = std::result::Result<T, Failure>;

#[derive(Debug)]
pub struct Failure {
    status: u8,
    lines: Vec<String>,
}

impl Failure {
    pub const BUSY: u8 = 75;

    pub fn with_status(status: u8, message: impl Display) -> Self {
        Self { status, lines: vec![message.to_string()] }
    }

    pub fn new(message: impl Display) -> Self {
        Self::with_status(1, message)
    }

    pub fn usage(message: impl Display) -> Self {
        Self::with_status(2, message)
    }

    /// The output has said it all.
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
            let is_systems = ["/etc", "/usr"].iter().any(|top| path.starts_with(top));
            let needs_root = is_systems && error.kind() == io::ErrorKind::PermissionDenied;
            Self::new(format!(
                "cannot {action} {}: {error}{}",
                path.display(),
                if needs_root {
                    format!("; run it as `{} ...`", output::sudo_clsteer())
                } else {
                    String::new()
                }
            ))
        }
    }

    pub fn report(self) -> ExitCode {
        self.lines.iter().for_each(output::tell);
        self.status.into()
    }
}
