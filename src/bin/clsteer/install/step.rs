//! One change to the file system, which happens whole or not at all.

use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use clsteer::host::Variables;

use super::lease_space;
use crate::failure::{Failure, Result};
use crate::flatpak::overrides;
use crate::service::Units;
use crate::survey::{Prober, State};
use crate::system::{atomic, files};

/// Why a directory that is in use cannot be removed. The last two are those of a mount point.
const IN_USE: [ErrorKind; 3] =
    [ErrorKind::DirectoryNotEmpty, ErrorKind::ResourceBusy, ErrorKind::ReadOnlyFilesystem];

pub enum Step {
    /// This changes nothing, but explains what is or is not done.
    Tell(String),
    /// Nor does this: it names a file that is not as we wrote it.
    Leave(PathBuf),
    MakeDirectory(PathBuf),
    MakeLeaseSpace(PathBuf),
    OpenToAll {
        path: PathBuf,
        mode: u32,
    },
    Write {
        path: PathBuf,
        bytes: Vec<u8>,
        mode: u32,
    },
    /// In a file that is not ours. The bytes are all that it is to hold.
    AddLine {
        path: PathBuf,
        bytes: Vec<u8>,
    },
    RemoveLine {
        path: PathBuf,
        bytes: Vec<u8>,
    },
    /// Gives a file a second name, under which it outlasts being replaced.
    Keep {
        path: PathBuf,
        backup: PathBuf,
    },
    /// It stands for steps that only trying can find, which the `Installer` takes in its place.
    GetAheadOf(Vec<PathBuf>),
    /// Before the drivers depend on it.
    CheckLibrary(PathBuf),
    Link {
        path: PathBuf,
        target: PathBuf,
    },
    Rename {
        from: PathBuf,
        to: PathBuf,
    },
    /// Adds our entry to one of Flatpak's overrides.
    ShareRules(PathBuf),
    UnshareRules(PathBuf),
    Remove(PathBuf),
    /// A file or a directory of a run that was killed.
    RemoveLeftover(PathBuf),
    RemoveIfEmpty(PathBuf),
    ReloadSystemd,
}

impl Step {
    /// `None` if there is no such file.
    pub fn remove(path: &Path) -> Option<Self> {
        files::is_there(path).then(|| Self::Remove(path.to_owned()))
    }

    pub fn changes_something(&self) -> bool {
        !matches!(self, Self::Tell(_) | Self::Leave(_))
    }

    /// The directory that must be there for this step to write its file.
    pub fn needed_directory(&self) -> Option<&Path> {
        match self {
            Self::Write { path, .. } => path.parent(),
            _ => None,
        }
    }

    pub(super) fn take(&self, variables: &Variables) -> Result {
        match self {
            Self::Tell(_) | Self::Leave(_) | Self::GetAheadOf(_) => Ok(()),
            Self::MakeDirectory(path) => files::with_umask(0o022, || fs::create_dir(path))
                .map_err(Failure::io("create", path)),
            Self::Write { path, bytes, mode } => {
                atomic::write(path, bytes, *mode).map_err(Failure::io("write", path))
            }
            Self::AddLine { path, bytes } | Self::RemoveLine { path, bytes } => {
                atomic::write(path, bytes, 0o644).map_err(Failure::io("write", path))
            }
            Self::MakeLeaseSpace(path) => {
                lease_space::make(path).map_err(Failure::io("set up", path))
            }
            Self::OpenToAll { path, mode } => {
                fs::set_permissions(path, fs::Permissions::from_mode(*mode))
                    .map_err(Failure::io("change the mode of", path))
            }
            Self::Keep { path, backup } => {
                fs::hard_link(path, backup).map_err(Failure::io("create", backup))
            }
            Self::CheckLibrary(path) => check_library(path, variables),
            Self::Link { path, target } => {
                std::os::unix::fs::symlink(target, path).map_err(Failure::io("create", path))
            }
            Self::Rename { from, to } => fs::rename(from, to).map_err(Failure::io("rename", from)),
            Self::ReloadSystemd => {
                Units::of_system(Path::new("/")).systemctl(&["daemon-reload"]).map(drop)
            }
            Self::ShareRules(path) => overrides::add_entry(path),
            Self::UnshareRules(path) => overrides::remove_entry(path),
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
        }
    }
}

fn check_library(path: &Path, variables: &Variables) -> Result {
    let answer = Prober::new(variables)?.together(&[path])?;
    if answer.state == State::Clsteer {
        return Ok(());
    }
    let cause = answer.detail;
    Err(Failure::new(format!(
        "the library does not load, so the drivers stay as they are: {cause}"
    )))
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::ReloadSystemd => f.write_str("reload systemd"),
            Self::Tell(message) => f.write_str(message),
            Self::MakeDirectory(path) => {
                write!(f, "create {}", path.display())
            }
            Self::Leave(path) => {
                write!(
                    f,
                    "{} stays as it is, as `install` did not write what it holds",
                    path.display()
                )
            }
            Self::Write { path, .. } => write!(f, "write {}", path.display()),
            Self::AddLine { path, .. } => write!(f, "add a line to {}", path.display()),
            Self::RemoveLine { path, .. } => {
                write!(f, "remove clsteer's line from {}", path.display())
            }
            Self::OpenToAll { path, .. } => write!(f, "let all users read {}", path.display()),
            Self::Keep { path, backup } => {
                write!(f, "keep the changed {} as {}", path.display(), backup.display())
            }
            Self::GetAheadOf(files) => {
                let files: Vec<_> = files.iter().map(|file| file.to_string_lossy()).collect();
                write!(f, "have loaders read clsteer before {}", files.join(" and "))
            }
            Self::MakeLeaseSpace(path) => write!(f, "set up {} for leases", path.display()),
            Self::CheckLibrary(path) => write!(f, "check that {} loads", path.display()),
            Self::Link { path, target } => {
                write!(f, "link {} to {}", path.display(), target.display())
            }
            Self::Rename { from, to } => write!(f, "rename {} to {}", from.display(), to.display()),
            Self::Remove(path) | Self::RemoveLeftover(path) => {
                write!(f, "remove {}", path.display())
            }
            Self::ShareRules(path) => write!(f, "add {} to {}", overrides::ENTRY, path.display()),
            Self::UnshareRules(path) => {
                write!(f, "take {} out of {}", overrides::ENTRY, path.display())
            }
            Self::RemoveIfEmpty(path) => write!(f, "remove {} if it is empty", path.display()),
        }
    }
}
