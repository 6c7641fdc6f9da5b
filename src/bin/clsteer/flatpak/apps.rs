//! The installed apps, and what keeps the rules from each.

use std::fmt;
use std::path::{Path, PathBuf};

use clsteer::host::text::decimal;
use clsteer::host::{file, flatpak as inside};
use serde::{Deserialize, Serialize};

use super::installations::Installations;
use super::{extension, overrides};
use crate::system::shell::{quote, sudo_clsteer};
use crate::system::{embedded, key_file};

pub struct App {
    pub id: String,
    /// The program that it starts.
    pub command: String,
    /// As `NAME/ARCH/BRANCH`.
    runtime: String,
    installation: PathBuf,
}

/// This is part of a machine file, so a variant may be added but never renamed.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Gap {
    /// Its runtime cannot take the library, for this reason.
    Runtime(String),
    NoLibrary,
    NoUsersRules,
}

impl App {
    pub fn all(flatpak: &Installations) -> Vec<Self> {
        let mut apps: Vec<Self> = Vec::new();
        for installation in flatpak.in_use() {
            for directory in file::sorted_entries(&installation.join("app")) {
                let app = Self::read(&directory, &installation);
                apps.extend(app.filter(|app| apps.iter().all(|earlier| earlier.id != app.id)));
            }
        }
        apps
    }

    fn read(directory: &Path, installation: &Path) -> Option<Self> {
        let metadata = key_file::read(&directory.join("current/active/metadata"));
        let value = |key| key_file::value(&metadata, "Application", key);
        Some(Self {
            id: directory.file_name()?.to_str()?.to_owned(),
            command: value("command").unwrap_or_default(),
            runtime: value("runtime")?,
            installation: installation.to_owned(),
        })
    }

    pub fn gap(&self, flatpak: &Installations) -> Option<Gap> {
        if let Some(why) = self.trouble_with_runtime(flatpak) {
            Some(Gap::Runtime(why))
        } else if !extension::is_there(flatpak) {
            Some(Gap::NoLibrary)
        } else {
            (!self.gets_users_rules(flatpak)).then_some(Gap::NoUsersRules)
        }
    }

    pub fn trouble_with_runtime(&self, flatpak: &Installations) -> Option<String> {
        let name = &self.runtime;
        let deployed =
            |installation: PathBuf| installation.join("runtime").join(name).join("active");
        let runtime = flatpak.in_use().into_iter().map(deployed).find(|path| path.exists())?;
        let metadata = key_file::read(&runtime.join("metadata"));
        let place =
            key_file::value(&metadata, "Extension org.freedesktop.Platform.GL", "directory");
        if place.map(PathBuf::from) != Some(inside::libraries().join("GL")) {
            return Some(format!("its runtime {name} does not take freedesktop's GL extensions"));
        }
        let libc = runtime.join("files").join(inside::libraries()).join("libc.so.6");
        let has = newest_glibc_in(&file::read(&libc, 64 * 1024).ok()?)?;
        let needs = newest_glibc_in(embedded::LIBRARY)?;
        (has < needs).then(|| {
            format!(
                "its runtime {name} has an older glibc than the 2.{needs} that this build needs"
            )
        })
    }

    /// The user's overrides outrank the system's, which do not hold for an app of the user's own.
    fn gets_users_rules(&self, flatpak: &Installations) -> bool {
        let files = |installation: &PathBuf| {
            let global = overrides::global_file(installation);
            [global.with_file_name(&self.id), global]
        };
        let mut all = flatpak.user.iter().chain([&self.installation]).flat_map(files);
        all.find_map(|path| overrides::shares_rules(&path)).unwrap_or(false)
    }
}

/// The highest N of the symbol versions `GLIBC_2.N` that a library defines or needs.
fn newest_glibc_in(library: &[u8]) -> Option<u32> {
    const START: &[u8] = b"\0GLIBC_2.";
    let minor = |at: usize| {
        let digits = library[at + START.len()..].split(|byte| !byte.is_ascii_digit()).next()?;
        decimal(std::str::from_utf8(digits).ok()?)
    };
    memchr::memmem::find_iter(library, START).filter_map(minor).max()
}

impl Gap {
    /// The command that closes it for the app of this id.
    pub fn fix(&self, id: &str) -> Option<String> {
        match self {
            Self::Runtime(_) => None,
            Self::NoLibrary => Some(format!("{} install --flatpak", sudo_clsteer())),
            Self::NoUsersRules => Some(format!(
                "flatpak override --user --filesystem={} {}",
                overrides::ENTRY,
                quote(id)
            )),
        }
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Runtime(why) => why,
            Self::NoLibrary => "it has an OpenCL of its own, without clsteer",
            Self::NoUsersRules => "it may not read your rules",
        })
    }
}
