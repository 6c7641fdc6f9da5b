//! One change to the file system, which happens whole or not at all.

use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use clsteer::sys::Env;
use clsteer::sys::fs::read;
use serde::{Deserialize, Serialize};

use super::layout::Layout;
use super::vendors;
use crate::error::{Failure, Result};
use crate::flatpak::extension;
use crate::probe::prober::{Prober, State};
use crate::probe::sources;
use crate::sys::fs::{is_there, with_umask, write_atomically};
use crate::systemd::unit::Units;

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
        is_there(path).then(|| Self::Remove(path.to_owned()))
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

    pub fn take(&self, env: &Env) -> Result {
        match self {
            Self::Tell(_) | Self::Leave(_) | Self::GetAheadOf(_) => Ok(()),
            Self::MakeDirectory(path) => {
                with_umask(0o022, || fs::create_dir(path)).map_err(Failure::io("create", path))
            }
            Self::Write { path, bytes, mode } => {
                write_atomically(path, bytes, *mode).map_err(Failure::io("write", path))
            }
            Self::AddLine { path, bytes } | Self::RemoveLine { path, bytes } => {
                write_atomically(path, bytes, 0o644).map_err(Failure::io("write", path))
            }
            Self::MakeLeaseSpace(path) => {
                crate::lease::directory::set_up(path).map_err(Failure::io("set up", path))
            }
            Self::OpenToAll { path, mode } => {
                fs::set_permissions(path, fs::Permissions::from_mode(*mode))
                    .map_err(Failure::io("change the mode of", path))
            }
            Self::Keep { path, backup } => {
                fs::hard_link(path, backup).map_err(Failure::io("create", backup))
            }
            Self::CheckLibrary(path) => check_library(path, env),
            Self::Link { path, target } => {
                std::os::unix::fs::symlink(target, path).map_err(Failure::io("create", path))
            }
            Self::Rename { from, to } => fs::rename(from, to).map_err(Failure::io("rename", from)),
            Self::ReloadSystemd => {
                Units::of_system(Path::new("/")).systemctl(&["daemon-reload"]).map(drop)
            }
            Self::ShareRules(path) => extension::add_entry(path),
            Self::UnshareRules(path) => extension::remove_entry(path),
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

fn check_library(path: &Path, env: &Env) -> Result {
    let answer = Prober::new(env)?.together(&[path])?;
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
            Self::ShareRules(path) => write!(f, "add {} to {}", extension::ENTRY, path.display()),
            Self::UnshareRules(path) => {
                write!(f, "take {} out of {}", extension::ENTRY, path.display())
            }
            Self::RemoveIfEmpty(path) => write!(f, "remove {} if it is empty", path.display()),
        }
    }
}

// Takes the steps of an installation.

pub struct Installer<'a> {
    pub layout: &'a Layout,
    pub env: &'a Env,
    /// Is told of each step that has been taken.
    pub report: &'a dyn Fn(&Step) -> Result,
}

impl Installer<'_> {
    pub fn take(&self, step: &Step) -> Result {
        step.take(self.env)?;
        (self.report)(step)
    }

    /// Takes the steps of `setting_up::plan`. From the record on, a marker says that more are to come.
    pub fn install(&self, steps: &[Step], exclusive: bool) -> Result {
        let Layout { marker, record, .. } = self.layout;
        let mut is_marked = false;
        for step in steps {
            if !is_marked && step.changes_something() && is_there(record) {
                write_atomically(marker, marker_text(exclusive), 0o644)
                    .map_err(Failure::io("write", marker))?;
                is_marked = true;
            }
            match step {
                Step::GetAheadOf(_) => self.get_ahead()?,
                _ => self.take(step)?,
            }
        }
        Step::remove(marker).map_or(Ok(()), |step| step.take(self.env))
    }

    fn get_ahead(&self) -> Result {
        let ahead = || sources::ahead_of_us(&self.layout.vendors);
        for way in vendors::ways(self.layout) {
            let files = ahead();
            if files.is_empty() {
                break;
            }
            let take_all = |steps: Vec<Step>| steps.iter().try_for_each(|step| self.take(step));
            // The installation works as it is, and the next way may not need what this one lacked.
            if let Err(failure) = way(self.layout, &files).and_then(take_all) {
                self.take(&Step::Tell(failure.lines.join("; ")))?;
            }
        }
        ahead().iter().try_for_each(|file| {
            self.take(&Step::Tell(format!(
                "Khronos' and NVIDIA's loaders still read {} before clsteer, which is too late for \
                 `override` and `skip-gpus`; under those, use `clsteer run`",
                file.display()
            )))
        })
    }
}

// The file that is there while `install` runs, so that `doctor` can tell that one was cut short.

const EXCLUSIVE: &[u8] = b"exclusive\n";

/// This is also a `[[setup.installation.unfinished]]` of a machine file.
#[derive(Serialize, Deserialize)]
pub struct UnfinishedInstall {
    /// `None` for the system.
    pub prefix: Option<String>,
    pub exclusive: bool,
}

/// `base` is the root or a prefix.
pub fn marker_in(base: &Path) -> PathBuf {
    base.join("etc/clsteer/.installing")
}

pub fn marker_text(exclusive: bool) -> &'static [u8] {
    if exclusive { EXCLUSIVE } else { b"" }
}

impl UnfinishedInstall {
    pub fn find(prefix: Option<&Path>) -> Option<Self> {
        let text = read(&marker_in(prefix.unwrap_or(Path::new("/"))), 1).ok()?;
        let prefix = prefix.map(|prefix| prefix.display().to_string());
        Some(Self { prefix, exclusive: text == EXCLUSIVE })
    }
}
