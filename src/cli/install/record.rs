//! What `uninstall` could not tell by looking. Every later release must read this file.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use clsteer::sys::fs;
use clsteer::sys::text::decode;
use serde::{Deserialize, Serialize};

use super::layout::Layout;
use super::migrate::{self, Hints};
use super::step::Step;
use crate::error::{Failure, Result};
use crate::sys::fs::{holds, is_later, is_there, parse};

const VERSION: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    version: u32,
    /// False for one that we have put together by looking.
    #[serde(skip)]
    pub is_stored: bool,
    pub exclusive: bool,
    /// `install --apis` has left logins out.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub without_logins: bool,
    /// Those that we made, relative to the root or prefix.
    pub directories: BTreeSet<PathBuf>,
    /// The text of a `clsteer.icd` that was there before, as from an installation by hand.
    pub replaced_registration: Option<String>,
    /// The drivers of set-aside files that we have found at some time.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub seen_libraries: BTreeSet<PathBuf>,
    /// Flatpak's files to which we have added our entry. One may be in a user's home.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub flatpak_overrides: BTreeSet<PathBuf>,
    pub files: OwnFiles,
}

/// Tells a record that lists its files from an older one.
#[derive(Deserialize)]
struct OlderRecord {
    files: Option<OwnFiles>,
    #[serde(default)]
    has_command: bool,
}

impl Record {
    /// A damaged file, as a full disk leaves it, counts as none. That of a later release is an error.
    pub fn read(layout: &Layout) -> Result<Self> {
        let text = match fs::read(&layout.record, 1024) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            other => decode(&other.map_err(Failure::io("read", &layout.record))?),
        };
        let mut record = match parse(&layout.record, &text, VERSION) {
            Ok(record) => Self { is_stored: true, ..record },
            Err(failure) if is_later(&text, VERSION) => return Err(failure),
            Err(_) => {
                let files = migrate::own_files(layout, &Hints::default());
                return Ok(Self { version: VERSION, files, ..Self::default() });
            }
        };
        if let OlderRecord { files: None, has_command } = parse(&layout.record, &text, VERSION)? {
            record.files = migrate::own_files(layout, &Hints { has_record: true, has_command });
        }
        // We remove these, so none may lead out of the base.
        let stays_inside =
            |path: &Path| path.components().all(|part| matches!(part, Component::Normal(_)));
        record.directories.retain(|path| stays_inside(path));
        record.files.retain(stays_inside);
        Ok(record)
    }

    /// The step that stores it, unless it is stored as it is.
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

    /// Notes those of these directories and their parents that are yet to be made, and gives them.
    pub fn note_missing<'a>(
        &mut self,
        layout: &Layout,
        needed: impl IntoIterator<Item = &'a Path>,
    ) -> BTreeSet<PathBuf> {
        let missing = |directory: &'a Path| directory.ancestors().take_while(|path| !path.exists());
        let missing: BTreeSet<PathBuf> =
            needed.into_iter().flat_map(missing).map(Path::to_owned).collect();
        let inside = missing.iter().filter_map(|made| made.strip_prefix(&layout.base).ok());
        self.directories.extend(inside.filter(|path| *path != Path::new("")).map(Path::to_owned));
        missing
    }
}

// The files that we wrote, and the only steps that write or remove a file of an installation.
//
// A path proves nothing: an administrator may have put a file there first, or changed ours since.
// So a file is ours only while it has a checksum that the record lists for its path.

/// Far more than the command has, which is the largest.
const MAX_KIB: u64 = 1024 * 1024;

/// CRC-32s by path, relative to the root or prefix. The record is written before the files, so
/// after an upgrade it lists the old content and the new.
#[derive(Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct OwnFiles(BTreeMap<PathBuf, Vec<u32>>);

#[derive(Clone, Copy, PartialEq)]
pub enum Found {
    Nothing,
    Ours,
    /// We wrote a file here, and it has been edited, replaced or damaged.
    Changed,
    Foreign,
}

/// `None` for a link, too, as we write none in a file's place.
pub fn content_of(path: &Path) -> Option<Vec<u8>> {
    if path.is_symlink() { None } else { fs::read(path, MAX_KIB).ok() }
}

fn checksum_of(path: &Path) -> Option<u32> {
    content_of(path).map(|bytes| crc32fast::hash(&bytes))
}

impl OwnFiles {
    pub fn look_at(&self, layout: &Layout, path: &Path) -> Found {
        match self.0.get(layout.relative(path)) {
            _ if !is_there(path) => Found::Nothing,
            None => Found::Foreign,
            Some(known) if checksum_of(path).is_some_and(|sum| known.contains(&sum)) => Found::Ours,
            Some(_) => Found::Changed,
        }
    }

    /// Takes a file for ours, as it is now.
    pub fn adopt(&mut self, layout: &Layout, path: &Path) {
        if let Some(checksum) = checksum_of(path) {
            self.0.insert(layout.relative(path).to_owned(), vec![checksum]);
        }
    }

    /// The step that gives a file this content, or says why it does not. `None` if it has it.
    pub fn write(&mut self, layout: &Layout, path: &Path, bytes: &[u8], mode: u32) -> Option<Step> {
        if holds(path, bytes) {
            return None;
        }
        Some(match self.look_at(layout, path) {
            Found::Nothing | Found::Ours => self.overwrite(layout, path, bytes, mode),
            Found::Changed | Found::Foreign => Step::Leave(path.to_owned()),
        })
    }

    /// For a caller that keeps whatever is there and is not ours.
    pub fn overwrite(&mut self, layout: &Layout, path: &Path, bytes: &[u8], mode: u32) -> Step {
        let mut checksums = vec![crc32fast::hash(bytes)];
        if self.look_at(layout, path) == Found::Ours {
            checksums.extend(checksum_of(path));
        }
        self.0.insert(layout.relative(path).to_owned(), checksums);
        Step::Write { path: path.to_owned(), bytes: bytes.to_vec(), mode }
    }

    /// The step that removes a file, or says why one that we wrote stays.
    pub fn remove(&self, layout: &Layout, path: &Path) -> Option<Step> {
        match self.look_at(layout, path) {
            Found::Ours => Some(Step::Remove(path.to_owned())),
            Found::Changed => Some(Step::Leave(path.to_owned())),
            Found::Nothing | Found::Foreign => None,
        }
    }

    /// Wherever we have written a file. It may be gone or changed.
    pub fn paths(&self, layout: &Layout) -> Vec<PathBuf> {
        self.0.keys().map(|path| layout.base.join(path)).collect()
    }

    pub fn retain(&mut self, is_kept: impl Fn(&Path) -> bool) {
        self.0.retain(|path, _| is_kept(path));
    }
}
