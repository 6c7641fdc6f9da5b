//! The steps of an installation. Each is one change, which happens whole or not at all.

use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use crate::sys::Env;

use crate::cli::error::{Failure, Result};
use crate::cli::probe::prober::{Prober, State};
use crate::cli::sys::fs::{is_there, with_umask, write_atomically};

/// The errors of removing a directory that is in use. The last two are those of a mount point.
const IN_USE: [ErrorKind; 3] =
    [ErrorKind::DirectoryNotEmpty, ErrorKind::ResourceBusy, ErrorKind::ReadOnlyFilesystem];

pub enum Step {
    /// Changes nothing, but explains what is or is not done.
    Tell(String),
    /// Changes nothing, but names a file that we leave alone as it is not as we wrote it.
    Leave(PathBuf),
    MakeDirectory(PathBuf),
    MakeReadable {
        path: PathBuf,
        mode: u32,
    },
    Write {
        path: PathBuf,
        bytes: Vec<u8>,
        mode: u32,
    },
    /// Hard-links a file to a second name, under which it survives being replaced.
    BackUp {
        path: PathBuf,
        backup: PathBuf,
    },
    /// Has loaders read clsteer before these `.icd` files. Only trying shows which steps achieve
    /// that, so [`Installer::apply`](super::Installer::apply) finds and applies them in its place.
    FixLoadOrder(Vec<PathBuf>),
    /// Fails unless our library loads. It comes before the drivers depend on that.
    CheckLibrary(PathBuf),
    Link {
        path: PathBuf,
        target: PathBuf,
    },
    Rename {
        from: PathBuf,
        to: PathBuf,
    },
    Remove(PathBuf),
    /// Removes a temporary file, or a directory with all that is in it.
    RemoveLeftover(PathBuf),
    RemoveIfEmpty(PathBuf),
    /// A change that only one feature makes.
    Custom {
        description: String,
        action: Box<dyn Fn() -> Result>,
    },
}

impl Step {
    /// The description is an imperative in lower case, such as "reload systemd".
    pub fn custom(description: impl Into<String>, action: impl Fn() -> Result + 'static) -> Self {
        Self::Custom { description: description.into(), action: Box::new(action) }
    }

    /// Removes a file. `None` if there is none.
    pub fn remove(path: &Path) -> Option<Self> {
        is_there(path).then(|| Self::Remove(path.to_owned()))
    }

    pub fn changes_something(&self) -> bool {
        !matches!(self, Self::Tell(_) | Self::Leave(_))
    }

    pub fn apply(&self, env: &Env) -> Result {
        match self {
            Self::Tell(_) | Self::Leave(_) | Self::FixLoadOrder(_) => Ok(()),
            Self::MakeDirectory(path) => {
                with_umask(0o022, || fs::create_dir(path)).map_err(Failure::io("create", path))
            }
            Self::MakeReadable { path, mode } => {
                fs::set_permissions(path, fs::Permissions::from_mode(*mode))
                    .map_err(Failure::io("change the mode of", path))
            }
            Self::Write { path, bytes, mode } => {
                write_atomically(path, bytes, *mode).map_err(Failure::io("write", path))
            }
            Self::BackUp { path, backup } => {
                fs::hard_link(path, backup).map_err(Failure::io("create", backup))
            }
            Self::CheckLibrary(path) => check_library(path, env),
            Self::Link { path, target } => {
                std::os::unix::fs::symlink(target, path).map_err(Failure::io("create", path))
            }
            Self::Rename { from, to } => fs::rename(from, to).map_err(Failure::io("rename", from)),
            Self::RemoveLeftover(path) if path.is_dir() => {
                fs::remove_dir_all(path).map_err(Failure::io("remove", path))
            }
            Self::Remove(path) | Self::RemoveLeftover(path) => {
                fs::remove_file(path).map_err(Failure::io("remove", path))
            }
            Self::RemoveIfEmpty(path) => match fs::remove_dir(path) {
                Err(error) if IN_USE.contains(&error.kind()) => Ok(()),
                other => other.map_err(Failure::io("remove", path)),
            },
            Self::Custom { action, .. } => action(),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tell(text) | Self::Custom { description: text, .. } => f.write_str(text),
            Self::Leave(path) => write!(
                f,
                "{} stays as it is, because `install` did not write its content",
                path.display()
            ),
            Self::MakeDirectory(path) => write!(f, "create {}", path.display()),
            Self::MakeReadable { path, .. } => write!(f, "let all users read {}", path.display()),
            Self::Write { path, .. } => write!(f, "write {}", path.display()),
            Self::BackUp { path, backup } => {
                write!(f, "back up the changed {} as {}", path.display(), backup.display())
            }
            Self::FixLoadOrder(files) => {
                let files: Vec<_> = files.iter().map(|file| file.to_string_lossy()).collect();
                write!(f, "have loaders read clsteer before {}", files.join(" and "))
            }
            Self::CheckLibrary(path) => write!(f, "check that {} loads", path.display()),
            Self::Link { path, target } => {
                write!(f, "link {} to {}", path.display(), target.display())
            }
            Self::Rename { from, to } => write!(f, "rename {} to {}", from.display(), to.display()),
            Self::Remove(path) | Self::RemoveLeftover(path) => {
                write!(f, "remove {}", path.display())
            }
            Self::RemoveIfEmpty(path) => write!(f, "remove {} if it is empty", path.display()),
        }
    }
}

fn check_library(path: &Path, env: &Env) -> Result {
    let answer = Prober::new(env)?.together(&[path])?;
    if answer.state == State::Clsteer {
        return Ok(());
    }
    let cause = answer.detail;
    Err(Failure::new(format!("clsteer's library does not load, so no driver is diverted: {cause}")))
}
