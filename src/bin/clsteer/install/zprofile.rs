//! Our one line in zsh's system-wide profile, which is the administrator's file. Debian's zsh reads
//! neither `profile.d` nor a directory of its own.

use clsteer::host::file;
use nix::unistd::{AccessFlags, access};

use super::layout::Layout;
use super::own_files::content_of;
use super::step::Step;
use crate::survey::logins::PROFILE_SCRIPT;
use crate::system::files;

fn line() -> String {
    format!("[ ! -r {PROFILE_SCRIPT} ] || . {PROFILE_SCRIPT} # added by `clsteer install`")
}

/// We never make the file, as zsh's package would then ask whose to keep.
pub fn add(layout: &Layout) -> Option<Step> {
    let path = &layout.system.as_ref()?.zprofile;
    let bytes = file::read(path, 1024).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let mut code = text.lines().filter_map(|line| line.split('#').next());
    let reads_profile =
        code.any(|code| code.split([' ', '\t', ';', '\'', '"']).any(|word| word == "/etc/profile"));
    // A line of ours that was changed or commented out is the administrator's choice.
    if reads_profile || text.contains(PROFILE_SCRIPT) {
        return None;
    }
    let is_locked = files::may_write(&layout.record) && access(path, AccessFlags::W_OK).is_err();
    if path.is_symlink() || is_locked {
        return Some(Step::Tell(format!(
            "{} is a link or is read-only, and stays as it is; for zsh's logins, add: . {PROFILE_SCRIPT}",
            path.display()
        )));
    }
    // The file's last line may lack its end.
    let bytes = [&bytes[..], b"\n", line().as_bytes(), b"\n"].concat();
    Some(Step::AddLine { path: path.clone(), bytes })
}

pub fn take_back(layout: &Layout) -> Option<Step> {
    let path = &layout.system.as_ref()?.zprofile;
    let bytes = content_of(path)?;
    let lines: Vec<&[u8]> = bytes.split_inclusive(|&byte| byte == b'\n').collect();
    let at = lines.iter().position(|found| found.trim_ascii_end() == line().as_bytes())?;
    let (mut before, after) = (lines[..at].concat(), lines[at + 1..].concat());
    // The line break before it is ours too, but may by now be all that parts two of their lines.
    if after.is_empty() || before.ends_with(b"\n\n") {
        before.pop();
    }
    Some(Step::RemoveLine { path: path.clone(), bytes: [before, after].concat() })
}
