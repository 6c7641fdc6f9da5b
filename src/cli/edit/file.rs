//! Replaces a config file's text, so that nothing of the user's is lost.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::config::{ConfigFile, load};
use crate::sys::Env;
use crate::sys::text::{decode, quoted};
use similar::{ChangeTag, TextDiff};

use super::document::EditError;
use crate::cli::error::{Failure, Result};
use crate::cli::probe::sources::with_suffix;
use crate::cli::sys::fs;
use crate::cli::sys::users::ActingAs;

/// The removed lines, each after `-`, and the added ones, each after `+`. Blank lines are left out.
pub type Diff = Vec<String>;

/// The file that an edit goes to: the system's, or else the one that `CLSTEER_CONFIG` names, or
/// else the user's.
pub fn file_to_edit(is_for_system: bool, env: &Env) -> Result<PathBuf> {
    if is_for_system {
        return Ok(load::SYSTEM_FILE.into());
    }
    let named = env.path("CLSTEER_CONFIG").map(Path::to_owned);
    let no_file = || Failure::new("there is no config file to edit; set HOME or XDG_CONFIG_HOME");
    named.or_else(|| load::user_file(env)).ok_or_else(no_file)
}

/// The diff that [`rewrite`] would return. Nothing is written.
pub fn preview(
    path: &Path,
    change: impl FnOnce(&str) -> Result<String, EditError>,
) -> Result<Diff> {
    let old = read_text(path, &link_target(path)?)?;
    Ok(diff(&old, &change(&old).map_err(|error| to_failure(error, path, &old))?))
}

/// Replaces the file's text atomically by what `change` makes of it. A missing file counts as
/// empty.
pub fn rewrite(
    path: &Path,
    change: impl FnOnce(&str) -> Result<String, EditError>,
) -> Result<Diff> {
    let file = LockedFile::new(path)?;
    let old = read_text(path, &file.real)?;
    let new = change(&old).map_err(|error| to_failure(error, path, &old))?;
    if new != old {
        file.check_writable()?;
        file.replace(new.as_bytes())?;
    }
    Ok(diff(&old, &new))
}

/// Empties a file, even one that does not parse, and returns the path of its backup. `None` if it
/// has no rule.
pub fn clear(path: &Path) -> Result<Option<PathBuf>> {
    if !fs::is_there(path) {
        return Ok(None);
    }
    let file = LockedFile::new(path)?;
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

/// A config file, locked against our other commands. Meanwhile root acts as the owner of its
/// directory.
struct LockedFile<'a> {
    path: &'a Path,
    /// The file itself, if `path` is a symbolic link.
    real: PathBuf,
    _lock: Option<nix::fcntl::Flock<File>>,
    _acting: Option<ActingAs>,
}

impl<'a> LockedFile<'a> {
    fn new(path: &'a Path) -> Result<Self> {
        let real = link_target(path)?;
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

    /// Refuses a read-only or special file. The rename that replaces it would not check either.
    fn check_writable(&self) -> Result {
        let (Ok(file), path) = (self.real.metadata(), self.path.display()) else { return Ok(()) };
        if !file.is_file() {
            return Err(Failure::new(format!(
                "{path} is not a regular file, so no rule can be saved in it"
            )));
        }
        if file.permissions().readonly() {
            return Err(Failure::new(format!(
                "{path} is read-only; run `chmod u+w` on it to allow the edit"
            )));
        }
        Ok(())
    }

    fn replace(&self, bytes: &[u8]) -> Result {
        fs::write_atomically(&self.real, bytes, 0o644).map_err(Failure::io("write", self.path))
    }
}

fn diff(old: &str, new: &str) -> Diff {
    let (old, new) = (Vec::from_iter(old.lines()), Vec::from_iter(new.lines()));
    let changes = TextDiff::from_slices(&old, &new);
    let changes = changes.iter_all_changes().filter(|line| line.tag() != ChangeTag::Equal);
    let shown = changes.filter(|line| !line.value().trim().is_empty());
    shown.map(|line| format!("{} {}", line.tag(), line.value())).collect()
}

/// Resolves symbolic links, so that a link into a repository of dotfiles stays a link. The target
/// need not exist yet.
fn link_target(path: &Path) -> Result<PathBuf> {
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
        Failure::usage(format!("{} is not UTF-8; convert it, or edit it by hand", path.display()))
    })
}

fn to_failure(error: EditError, path: &Path, text: &str) -> Failure {
    let shown = path.display();
    match error {
        EditError::UnclearBlock(glob) => Failure::usage(format!(
            "that program is not on the PATH, so it is unclear whether the block for {} in {shown} \
             matches it; give --app its full path",
            quoted(&glob)
        )),
        EditError::NotEditable => {
            let mut problems = Vec::new();
            ConfigFile::parse(path, &decode(text.as_bytes()), &mut problems);
            Failure::on_problems(&problems).err().unwrap_or_else(|| {
                Failure::usage(format!(
                    "{shown} uses TOML syntax that this command cannot edit; edit it by hand"
                ))
            })
        }
    }
}
