//! What `uninstall` could not tell by looking. Every later release must read this file.

use std::io::ErrorKind;
use std::path::{Component, PathBuf};

use clsteer::host::file;
use serde::{Deserialize, Serialize};

use super::layout::Layout;
use crate::failure::{Failure, Result};
use crate::machine_file::parse_versioned;

const VERSION: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    version: u32,
    pub exclusive: bool,
    /// Those that we made, relative to the root or prefix.
    pub directories: Vec<PathBuf>,
    /// The text of a `clsteer.icd` that was there before, as from an installation by hand.
    pub replaced_registration: Option<String>,
}

impl Record {
    pub fn new(layout: &Layout, registration: &[u8]) -> Self {
        let before =
            file::read(&layout.registration, 64).ok().filter(|before| before != registration);
        let replaced_registration =
            before.map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self { version: VERSION, replaced_registration, ..Self::default() }
    }

    pub fn read(layout: &Layout) -> Result<Option<Self>> {
        let bytes = match file::read(&layout.record, 1024) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            other => other.map_err(Failure::io("read", &layout.record))?,
        };
        let mut record: Self =
            parse_versioned(&layout.record, &String::from_utf8_lossy(&bytes), VERSION)?;
        record.directories.retain(|directory| {
            directory.components().all(|part| matches!(part, Component::Normal(_)))
        });
        Ok(Some(record))
    }

    pub fn note_directories<'a>(
        &mut self,
        layout: &Layout,
        made: impl Iterator<Item = &'a PathBuf>,
    ) {
        let inside = made.filter_map(|directory| directory.strip_prefix(&layout.base).ok());
        self.directories.extend(
            inside.filter(|directory| !directory.as_os_str().is_empty()).map(PathBuf::from),
        );
        self.directories.sort();
        self.directories.dedup();
    }

    pub fn to_text(&self) -> Result<String> {
        Ok(format!(
            "# Written by `clsteer install`, for `clsteer uninstall`.\n{}",
            toml::to_string(self).map_err(Failure::new)?
        ))
    }
}
