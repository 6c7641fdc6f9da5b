//! Errors in the configuration, and where a rule or an error was written.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use crate::sys::text::{quoted, shortened};

/// What is wrong with a piece of the user's text.
#[derive(Clone, Debug, PartialEq)]
pub struct ParseError {
    pub cause: String,
    /// The likely fix.
    pub hint: Option<String>,
}

impl ParseError {
    pub fn new(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), hint: None }
    }

    pub fn with_hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    /// Adds the hint "did you mean …?".
    pub fn meaning(self, meant: impl fmt::Display) -> Self {
        self.with_hint(format!("did you mean `{meant}`?"))
    }
}

impl fmt::Display for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.hint {
            Some(hint) => write!(f, "{}; {hint}", self.cause),
            None => f.write_str(&self.cause),
        }
    }
}

/// Where a rule or an error was written.
#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    /// An environment variable or a flag, by its name.
    Named(&'static str),
    File(Arc<Path>),
    Line(Arc<Path>, usize),
}

impl Origin {
    pub fn line(&self) -> Option<usize> {
        if let Self::Line(_, line) = self { Some(*line) } else { None }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let shown = |path: &Path| shortened(&path.to_string_lossy(), 200);
        match self {
            Self::Named(name) => f.write_str(name),
            Self::File(path) => f.write_str(&shown(path)),
            Self::Line(path, line) => write!(f, "{}:{line}", shown(path)),
        }
    }
}

/// A value, and where it was written.
#[derive(Clone, Debug)]
pub struct Located<T> {
    pub value: T,
    pub origin: Origin,
}

/// A rule as messages cite it: ``hide `integrated` (/etc/clsteer/config.toml:3)``.
pub fn cite(key: &str, rule: &Located<impl fmt::Display>) -> String {
    format!("{key} {} ({})", quoted(&rule.value.to_string()), rule.origin)
}

/// An error in the configuration, and where it is.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub origin: Origin,
    pub error: ParseError,
    /// What follows from it, if that is more than one value being left out.
    pub effect: Option<String>,
}

impl Problem {
    pub fn new(origin: Origin, error: ParseError) -> Self {
        Self { origin, error, effect: None }
    }

    /// The lines to print: a few, however many problems there are.
    pub fn summarize(problems: &[Self]) -> Vec<String> {
        const MAX_SHOWN: usize = 5;
        let mut lines: Vec<String> = problems.iter().take(MAX_SHOWN).map(Self::to_string).collect();
        if let Some(more @ 1..) = problems.len().checked_sub(MAX_SHOWN) {
            lines.push(format!("and {more} more problems in the configuration"));
        }
        lines
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.origin, self.error)?;
        match &self.effect {
            Some(effect) => write!(f, " ({effect})"),
            None => Ok(()),
        }
    }
}
