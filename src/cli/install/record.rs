//! The installation record, `installation.toml`: what `uninstall` could not tell by looking. Every
//! later release must read it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use crate::sys::fs;
use crate::sys::text::decode;
use serde::{Deserialize, Serialize};

use super::layout::Layout;
use super::migrate;
use super::step::Step;
use crate::cli::error::{Failure, Result};
use crate::cli::sys::fs::{holds, is_later, is_there, parse};

pub const VERSION: u32 = 1;
/// The limit on a file that we compare. The largest of ours, the command, is far smaller.
const MAX_KIB: u64 = 1024 * 1024;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    version: u32,
    /// False if the file is missing or damaged, so that we went by what is installed.
    #[serde(skip)]
    pub is_stored: bool,
    pub exclusive: bool,
    /// `install --apis` has left logins out.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub without_logins: bool,
    /// The directories that we created, relative to the root or prefix.
    pub directories: BTreeSet<PathBuf>,
    /// The text of a `clsteer.icd` that was there before, as from an installation by hand.
    pub replaced_registration: Option<String>,
    /// The drivers of diverted files that have existed at some time.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub seen_libraries: BTreeSet<PathBuf>,
    /// Flatpak's override files to which we have added our entry. One may be in a user's home.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub flatpak_overrides: BTreeSet<PathBuf>,
    pub files: OwnFiles,
}

impl Record {
    /// Reads the record. A damaged one, as a full disk leaves it, counts as missing. That of a later
    /// release is an error.
    pub fn read(layout: &Layout) -> Result<Self> {
        let text = match fs::read(&layout.record, 1024) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            other => decode(&other.map_err(Failure::io("read", &layout.record))?),
        };
        let mut record = match parse(&layout.record, &text, VERSION) {
            Ok(record) => Self { is_stored: true, ..record },
            Err(failure) if is_later(&text, VERSION) => return Err(failure),
            Err(_) => {
                let files = migrate::files_without_record(layout);
                return Ok(Self { version: VERSION, files, ..Self::default() });
            }
        };
        if let Some(files) = migrate::files_of_old_record(layout, &text)? {
            record.files = files;
        }
        // We remove these, so none may lead out of the base.
        let stays_inside =
            |path: &Path| path.components().all(|part| matches!(part, Component::Normal(_)));
        record.directories.retain(|path| stays_inside(path));
        record.files.retain(stays_inside);
        Ok(record)
    }

    /// Plans writing the record. `None` if the file is up to date.
    pub fn store(&self, layout: &Layout) -> Result<Option<Step>> {
        let values = toml::to_string(self).map_err(Failure::new)?;
        let text = format!("# Written by `clsteer install`, for `clsteer uninstall`.\n{values}");
        let is_new = !holds(&layout.record, text.as_bytes());
        Ok(is_new.then(|| Step::Write {
            path: layout.record.clone(),
            bytes: text.into(),
            mode: 0o644,
        }))
    }

    /// Completes a plan: the record is stored first, so that `uninstall` knows of all that follows,
    /// and then the directories are created that `changes` need or name, as far as they are missing.
    pub fn store_before(mut self, layout: &Layout, mut changes: Vec<Step>) -> Result<Vec<Step>> {
        let needed = changes.iter().filter_map(|step| match step {
            Step::Write { path, .. } => path.parent(),
            Step::MakeDirectory(path) => Some(path),
            _ => None,
        });
        let for_record = missing_directories(layout.record.parent());
        let for_changes = &missing_directories(needed) - &for_record;
        changes.retain(|step| !matches!(step, Step::MakeDirectory(_)));

        let created = for_record.iter().chain(&for_changes);
        let inside = created.filter_map(|path| path.strip_prefix(&layout.base).ok());
        self.directories.extend(inside.filter(|path| *path != Path::new("")).map(Path::to_owned));

        let mut steps: Vec<Step> = for_record.into_iter().map(Step::MakeDirectory).collect();
        steps.extend(self.store(layout)?);
        steps.extend(for_changes.into_iter().map(Step::MakeDirectory).chain(changes));
        Ok(steps)
    }
}

/// Those of these directories and their ancestors that do not exist, parents first.
pub fn missing_directories<'a>(needed: impl IntoIterator<Item = &'a Path>) -> BTreeSet<PathBuf> {
    let missing = |directory: &'a Path| directory.ancestors().take_while(|path| !path.exists());
    needed.into_iter().flat_map(missing).map(Path::to_owned).collect()
}

/// The files that we wrote: CRC-32s by path, relative to the root or prefix.
///
/// A path proves nothing, as an administrator may have put a file there first or changed ours
/// since. So a file is ours only while it has a checksum that is listed for its path. The record is
/// written before the files, so after an upgrade it lists both the old content and the new.
#[derive(Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct OwnFiles(BTreeMap<PathBuf, Vec<u32>>);

#[derive(Clone, Copy, PartialEq)]
pub enum FileState {
    Missing,
    Ours,
    /// We wrote a file here, and it has been edited, replaced or damaged.
    Changed,
    /// We never wrote a file here.
    Foreign,
}

impl OwnFiles {
    pub fn state(&self, layout: &Layout, path: &Path) -> FileState {
        match self.0.get(layout.relative(path)) {
            _ if !is_there(path) => FileState::Missing,
            None => FileState::Foreign,
            Some(sums) if checksum(path).is_some_and(|sum| sums.contains(&sum)) => FileState::Ours,
            Some(_) => FileState::Changed,
        }
    }

    /// Records an existing file as ours, with its present content.
    pub fn claim(&mut self, layout: &Layout, path: &Path) {
        if let Some(checksum) = checksum(path) {
            self.0.insert(layout.relative(path).to_owned(), vec![checksum]);
        }
    }

    /// Plans writing a file, or leaving one that is not ours. `None` if it has this content.
    pub fn write(&mut self, layout: &Layout, path: &Path, bytes: &[u8], mode: u32) -> Option<Step> {
        if holds(path, bytes) {
            return None;
        }
        Some(match self.state(layout, path) {
            FileState::Missing | FileState::Ours => self.overwrite(layout, path, bytes, mode),
            FileState::Changed | FileState::Foreign => Step::Leave(path.to_owned()),
        })
    }

    /// Plans writing a file whoever owns it. The caller must back up one that is not ours.
    pub fn overwrite(&mut self, layout: &Layout, path: &Path, bytes: &[u8], mode: u32) -> Step {
        let mut checksums = vec![crc32fast::hash(bytes)];
        if self.state(layout, path) == FileState::Ours {
            checksums.extend(checksum(path));
        }
        self.0.insert(layout.relative(path).to_owned(), checksums);
        Step::Write { path: path.to_owned(), bytes: bytes.to_vec(), mode }
    }

    /// Plans removing a file of ours, or leaving one that has changed since we wrote it.
    pub fn remove(&self, layout: &Layout, path: &Path) -> Option<Step> {
        match self.state(layout, path) {
            FileState::Ours => Some(Step::Remove(path.to_owned())),
            FileState::Changed => Some(Step::Leave(path.to_owned())),
            FileState::Missing | FileState::Foreign => None,
        }
    }

    /// Every path at which we have written a file. It may be gone or changed by now.
    pub fn paths(&self, layout: &Layout) -> Vec<PathBuf> {
        self.0.keys().map(|path| layout.base.join(path)).collect()
    }

    pub fn retain(&mut self, is_kept: impl Fn(&Path) -> bool) {
        self.0.retain(|path, _| is_kept(path));
    }
}

/// Reads a file that may be one of ours. `None` for a symbolic link, as we write none in its place.
pub fn read_regular_file(path: &Path) -> Option<Vec<u8>> {
    if path.is_symlink() { None } else { fs::read(path, MAX_KIB).ok() }
}

fn checksum(path: &Path) -> Option<u32> {
    read_regular_file(path).map(|bytes| crc32fast::hash(&bytes))
}
