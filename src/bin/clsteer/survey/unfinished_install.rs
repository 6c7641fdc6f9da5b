//! The file that is there while `install` runs, so that `doctor` can tell that one was cut short.

use std::path::{Path, PathBuf};

use clsteer::host::file;
use serde::{Deserialize, Serialize};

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
        let text = file::read(&marker_in(prefix.unwrap_or(Path::new("/"))), 1).ok()?;
        let prefix = prefix.map(|prefix| prefix.display().to_string());
        Some(Self { prefix, exclusive: text == EXCLUSIVE })
    }
}
