//! What `uninstall` could not tell by looking. Every later release must read this file.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use clsteer::host::file;
use clsteer::host::text::decode;
use serde::{Deserialize, Serialize};

use super::layout::Layout;
use super::own_files::OwnFiles;
use super::step::Step;
use super::unrecorded::{self, Hints};
use crate::failure::{Failure, Result};
use crate::system::atomic;
use crate::system::stored;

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
        let text = match file::read(&layout.record, 1024) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            other => decode(&other.map_err(Failure::io("read", &layout.record))?),
        };
        let mut record = match stored::parse(&layout.record, &text, VERSION) {
            Ok(record) => Self { is_stored: true, ..record },
            Err(failure) if stored::is_later(&text, VERSION) => return Err(failure),
            Err(_) => {
                let files = unrecorded::own_files(layout, &Hints::default());
                return Ok(Self { version: VERSION, files, ..Self::default() });
            }
        };
        if let OlderRecord { files: None, has_command } =
            stored::parse(&layout.record, &text, VERSION)?
        {
            record.files = unrecorded::own_files(layout, &Hints { has_record: true, has_command });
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
        let is_new = !atomic::holds(&layout.record, text.as_bytes());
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
