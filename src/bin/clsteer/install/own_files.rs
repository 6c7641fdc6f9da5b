//! The files that we wrote, and the only steps that write or remove a file of an installation.
//!
//! A path proves nothing: an administrator may have put a file there first, or changed ours since.
//! So a file is ours only while it has a checksum that the record lists for its path.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clsteer::host::file;
use serde::{Deserialize, Serialize};

use super::layout::Layout;
use super::step::Step;
use crate::system::{atomic, files};

/// Far more than the command has, which is the largest.
const MOST_KIB: u64 = 1024 * 1024;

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
    if path.is_symlink() { None } else { file::read(path, MOST_KIB).ok() }
}

fn checksum_of(path: &Path) -> Option<u32> {
    content_of(path).map(|bytes| crc32fast::hash(&bytes))
}

impl OwnFiles {
    pub fn look_at(&self, layout: &Layout, path: &Path) -> Found {
        match self.0.get(layout.relative(path)) {
            _ if !files::is_there(path) => Found::Nothing,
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
        if atomic::holds(path, bytes) {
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
