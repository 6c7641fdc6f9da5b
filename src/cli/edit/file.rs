//! Replaces a config file's text, so that nothing of the user's is lost.

use std::collections::VecDeque;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clsteer::config::{ConfigFile, load};
use clsteer::sys::Env;
use clsteer::sys::text::{decode, quoted};

use super::document::EditError;
use crate::error::{Failure, Result};
use crate::probe::sources::with_suffix;
use crate::sys::fs;
use crate::sys::users::ActingAs;

type Outcome = std::result::Result<String, EditError>;

/// The lines that go, after `-`, and those that come, after `+`. Empty if nothing changes.
pub type Difference = Vec<String>;

/// The system's file, or else the one that `CLSTEER_CONFIG` names, or else the user's.
pub fn file_to_edit(is_for_system: bool, env: &Env) -> Result<PathBuf> {
    if is_for_system {
        return Ok(load::SYSTEM_FILE.into());
    }
    let named = env.path("CLSTEER_CONFIG").map(Path::to_owned);
    let no_file = || Failure::new("there is no config file to edit; set HOME or XDG_CONFIG_HOME");
    named.or_else(|| load::user_file(env)).ok_or_else(no_file)
}

/// What [`rewrite`] would do.
pub fn preview(path: &Path, change: impl FnOnce(&str) -> Outcome) -> Result<Difference> {
    let old = read_text(path, &behind_link(path)?)?;
    Ok(difference(&old, &change(&old).map_err(|error| explain(error, path, &old))?))
}

pub fn rewrite(path: &Path, change: impl FnOnce(&str) -> Outcome) -> Result<Difference> {
    let file = Locked::new(path)?;
    let old = read_text(path, &file.real)?;
    let new = change(&old).map_err(|error| explain(error, path, &old))?;
    if new != old {
        file.check_writable()?;
        file.replace(new.as_bytes())?;
    }
    Ok(difference(&old, &new))
}

/// Empties a file, whatever is in it, and gives the path of its copy. `None` if it has no rule.
pub fn clear(path: &Path) -> Result<Option<PathBuf>> {
    if !fs::is_there(path) {
        return Ok(None);
    }
    let file = Locked::new(path)?;
    let bytes = load::read_file(&file.real).map_err(Failure::io("read", path))?;
    if decode(&bytes).lines().map(str::trim).all(|line| line.is_empty() || line.starts_with('#')) {
        return Ok(None);
    }
    file.check_writable()?;
    let mut copy = with_suffix(&file.real, "before-reset");
    for number in 2.. {
        if !fs::is_there(&copy) {
            break;
        }
        copy = with_suffix(&file.real, &format!("before-reset-{number}"));
    }
    let mode = file.real.metadata().map_err(Failure::io("read", path))?.mode();
    fs::write_atomically(&copy, &bytes, mode).map_err(Failure::io("write", &copy))?;
    file.replace(b"")?;
    Ok(Some(copy))
}

/// A config file that no other command of ours edits meanwhile.
struct Locked<'a> {
    path: &'a Path,
    real: PathBuf,
    _lock: Option<nix::fcntl::Flock<File>>,
    _acting: Option<ActingAs>,
}

impl<'a> Locked<'a> {
    fn new(path: &'a Path) -> Result<Self> {
        let real = behind_link(path)?;
        let directory = real.parent().unwrap_or(&real);
        let acting = ActingAs::owner_around(&real).map_err(Failure::io("write", path))?;
        fs::with_umask(0o022, || std::fs::create_dir_all(directory))
            .map_err(Failure::io("create", directory))?;
        // `install` writes beside the system's file too, under the root directory's lock. With two
        // locks, each would take the other's unfinished file for a killed run's, and remove it.
        let locked = if path == Path::new(load::SYSTEM_FILE) { Path::new("/") } else { directory };
        let lock = fs::lock_directory(locked, Duration::from_secs(10));
        for leftover in fs::unfinished_in(directory) {
            // In a shared directory it may be another user's, and then it is not ours to remove.
            let _ = std::fs::remove_file(leftover);
        }
        Ok(Self { path, real, _lock: lock, _acting: acting })
    }

    /// Replacing a file needs no right to write to it, so we must look ourselves.
    fn check_writable(&self) -> Result {
        let (Ok(file), path) = (self.real.metadata(), self.path.display()) else { return Ok(()) };
        if !file.is_file() {
            return Err(Failure::new(format!("{path} is not a regular file, so it keeps no rule")));
        }
        if file.permissions().readonly() {
            return Err(Failure::new(format!(
                "{path} is read-only; `chmod u+w` it to have it changed"
            )));
        }
        Ok(())
    }

    fn replace(&self, bytes: &[u8]) -> Result {
        fs::write_atomically(&self.real, bytes, 0o644).map_err(Failure::io("write", self.path))
    }
}

/// An edit changes one stretch of the file, so we leave out what is the same at either end.
fn difference(old: &str, new: &str) -> Difference {
    let (mut old, mut new) = (VecDeque::from_iter(old.lines()), VecDeque::from_iter(new.lines()));
    while !old.is_empty() && old.front() == new.front() {
        old.pop_front();
        new.pop_front();
    }
    while !old.is_empty() && old.back() == new.back() {
        old.pop_back();
        new.pop_back();
    }
    let gone = old.iter().filter(|line| !new.contains(line)).map(|line| format!("- {line}"));
    let added = new.iter().filter(|line| !old.contains(line)).map(|line| format!("+ {line}"));
    gone.chain(added).filter(|line| line.trim_end().len() > 1).collect()
}

/// A link, as into a repository of dotfiles, stays a link. Its target need not exist yet.
fn behind_link(path: &Path) -> Result<PathBuf> {
    let target = match path.read_link() {
        Ok(target) => path.with_file_name("").join(target),
        Err(_) => path.to_owned(),
    };
    path.canonicalize().or_else(|_| std::path::absolute(target)).map_err(Failure::io("find", path))
}

fn read_text(path: &Path, real: &Path) -> Result<String> {
    let bytes = match load::read_file(real) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        other => other.map_err(Failure::io("read", path))?,
    };
    String::from_utf8(bytes).map_err(|_| {
        Failure::usage(format!(
            "{} is not UTF-8; save it as that, or edit it by hand",
            path.display()
        ))
    })
}

fn explain(error: EditError, path: &Path, text: &str) -> Failure {
    let shown = path.display();
    match error {
        EditError::UnclearBlock(glob) => Failure::usage(format!(
            "that program is not on the PATH, so the block for {} in {shown} may or may not be its \
             own; give --app its whole path",
            quoted(&glob)
        )),
        EditError::NotEditable => {
            let mut problems = Vec::new();
            ConfigFile::parse(path, &decode(text.as_bytes()), &mut problems);
            Failure::on_problems(&problems).err().unwrap_or_else(|| {
                Failure::usage(format!(
                    "{shown} has a form that this command cannot edit; edit it by hand"
                ))
            })
        }
    }
}
