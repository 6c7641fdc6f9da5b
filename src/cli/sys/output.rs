//! Prints messages, JSON and progress, and quotes words for shells. Text from a driver or a user is
//! escaped, so that no terminal or shell obeys it.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

use crate::sys::text::{is_unprintable, printable, shortened};
use console::Term;

pub use crate::cli::error::sudo_clsteer;
use crate::cli::error::{Failure, Result};

pub const WIDTH: usize = 80;

/// Writes to standard output, where a closed pipe is no error.
pub fn print(bytes: impl AsRef<[u8]>) -> Result {
    let mut out = io::stdout().lock();
    match out.write_all(bytes.as_ref()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::new(format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}

pub fn print_line(line: impl Display) -> Result {
    print(printable(&line.to_string()) + "\n")
}

/// Writes to standard error without escaping, so the text must be printable already.
pub fn print_to_stderr(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Prints `clsteer: MESSAGE` on standard error.
pub fn tell(message: impl Display) {
    print_to_stderr(&format!("clsteer: {}\n", printable(&message.to_string())));
}

pub fn warn(message: impl Display) {
    tell(format!("warning: {message}"));
}

/// Escapes text and wraps it at [`WIDTH`] columns. A longer word, such as a path, is not broken.
pub fn wrapped(text: &str, first_indent: &str, indent: &str) -> String {
    let options = textwrap::Options::new(WIDTH)
        .initial_indent(first_indent)
        .subsequent_indent(indent)
        .break_words(false)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::fill(&printable(text), options)
}

pub fn print_json(value: &impl serde::Serialize) -> Result {
    print(escape_unprintable(&serde_json::to_string_pretty(value).map_err(Failure::new)?) + "\n")
}

/// Escapes the characters that JSON and TOML writers let through, and that a terminal would obey.
pub fn escape_unprintable(document: &str) -> String {
    let escape = |c: char| {
        if c != '\n' && is_unprintable(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() }
    };
    document.chars().map(escape).collect()
}

/// A line on a terminal that says what is taking time. It is cleared when this is dropped.
pub struct Progress(Term);

impl Progress {
    pub fn show(activity: &str) -> Self {
        let terminal = Term::stderr();
        if terminal.is_term() {
            let _ = terminal.write_str(&format!("{} ...", shortened(&printable(activity), 70)));
        }
        Self(terminal)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.0.is_term() {
            let _ = self.0.clear_line();
        }
    }
}

/// Quotes any text as one word for a POSIX shell.
pub fn word(text: &OsStr) -> Vec<u8> {
    // No path or variable holds a NUL, so there is no need to refuse one.
    let quoted = shlex::bytes::Quoter::new().allow_nul(true).quote(text.as_bytes());
    quoted.expect("only a NUL is ever refused").into_owned()
}

/// Quotes any text as one word for fish, in whose single quotes a backslash escapes.
pub fn fish_word(text: &OsStr) -> Vec<u8> {
    let mut word = vec![b'\''];
    for &byte in text.as_bytes() {
        if matches!(byte, b'\'' | b'\\') {
            word.push(b'\\');
        }
        word.push(byte);
    }
    word.push(b'\'');
    word
}

/// Quotes a word for a command line that the user is to paste.
pub fn quote(text: impl AsRef<OsStr>) -> String {
    String::from_utf8_lossy(&word(text.as_ref())).into_owned()
}
