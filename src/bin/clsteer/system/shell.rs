//! Text for a shell.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

/// One word for a POSIX shell, whatever is in it.
pub fn word(text: &OsStr) -> Vec<u8> {
    // No path or variable holds a NUL, so there is no need to refuse one.
    let quoted = shlex::bytes::Quoter::new().allow_nul(true).quote(text.as_bytes());
    quoted.expect("only a NUL is ever refused").into_owned()
}

/// The same for fish, in whose single quotes a backslash escapes.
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

/// A word for a line that is shown to be pasted.
pub fn quote(text: impl AsRef<OsStr>) -> String {
    String::from_utf8_lossy(&word(text.as_ref())).into_owned()
}

/// This command as root runs it, whose `PATH` may not have it.
pub fn sudo_clsteer() -> String {
    match std::env::current_exe() {
        Ok(own) if !own.starts_with("/usr/bin") && !own.starts_with("/usr/local/bin") => {
            format!("sudo {}", quote(own))
        }
        _ => "sudo clsteer".into(),
    }
}
