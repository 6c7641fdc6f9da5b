//! The state of clsteer's own installation, for `doctor` to check.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::opencl::vendors::{self, EXCLUSIVE_VENDORS, Registration, SYSTEM_VENDORS};
use crate::sys::Env;
use crate::sys::fs::read;
use serde::{Deserialize, Serialize};

use super::layout::{Layout, MARKER};
use crate::cli::error::{Failure, Result};
use crate::cli::launch::login;
use crate::cli::probe::sources::{self, Sources, conda_prefix};
use crate::cli::sys::embedded;
use crate::cli::sys::fs::{closed_to_others, write_atomically};
use crate::cli::sys::libraries::is_64_bit_clsteer;

/// The marker file's text if the installation was to be exclusive.
const EXCLUSIVE: &[u8] = b"exclusive\n";

/// The `[setup.installation]` of a machine file, so a stored name must never change.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct InstallStatus {
    /// Whether logins export the rules. `None` in a machine file of version 0.2.
    pub logins: Option<bool>,
    /// Whether Vulkan's loader has our manifest, and the library that it names.
    pub vulkan_layer: Option<bool>,
    /// AMD's `.icd` files that loaders read before ours.
    #[serde(rename = "ahead_of_us", skip_serializing_if = "Vec::is_empty")]
    pub loaded_before_clsteer: Vec<String>,
    /// The paths that a program must read to load the system's clsteer, and not every user may.
    #[serde(rename = "closed_paths", skip_serializing_if = "Vec::is_empty")]
    pub unreadable_paths: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unfinished: Vec<UnfinishedInstall>,
}

/// An `install` that was killed, as its marker file shows.
#[derive(Serialize, Deserialize)]
pub struct UnfinishedInstall {
    /// `None` for the system.
    pub prefix: Option<String>,
    pub exclusive: bool,
}

impl InstallStatus {
    pub fn examine(sources: &Sources, env: &Env) -> Self {
        let mut status = Self { logins: Some(login::are_set_up()), ..Self::default() };
        let exists = |library: PathBuf| library.is_relative() || library.exists();
        status.vulkan_layer = Some(embedded::installed_library().is_some_and(exists));
        let text = |path: PathBuf| path.display().to_string();
        // Only the vendor directory of the system or of a prefix can hold an installation.
        let directories = sources.loaders.iter();
        for vendors in directories.filter(|path| path.ends_with(&SYSTEM_VENDORS[1..])) {
            let mut ours = vendors::in_directory(vendors, 0);
            ours.retain(is_64_bit_clsteer);
            if ours.is_empty() {
                continue;
            }
            let before_us = sources::amd_files_before_clsteer(vendors);
            status.loaded_before_clsteer.extend(before_us.into_iter().map(text));
            if vendors == Path::new(SYSTEM_VENDORS) {
                status.unreadable_paths.extend(unreadable_paths(&ours).into_iter().map(text));
            }
        }
        status.unfinished.extend(UnfinishedInstall::find(None));
        let in_conda = conda_prefix(env).and_then(|prefix| UnfinishedInstall::find(Some(prefix)));
        status.unfinished.extend(in_conda);
        status
    }

    /// The paths that may name a user, for a report to redact.
    pub fn paths_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let prefixes = self.unfinished.iter_mut().filter_map(|install| install.prefix.as_mut());
        self.loaded_before_clsteer.iter_mut().chain(&mut self.unreadable_paths).chain(prefixes)
    }
}

impl UnfinishedInstall {
    /// Writes the marker file.
    pub(super) fn mark(Layout { marker, .. }: &Layout, exclusive: bool) -> Result {
        let text = if exclusive { EXCLUSIVE } else { b"" };
        write_atomically(marker, text, 0o644).map_err(Failure::io("write", marker))
    }

    fn find(prefix: Option<&Path>) -> Option<Self> {
        let text = read(&prefix.unwrap_or(Path::new("/")).join(MARKER), 1).ok()?;
        let prefix = prefix.map(|prefix| prefix.display().to_string());
        Some(Self { prefix, exclusive: text == EXCLUSIVE })
    }
}

/// Finds the files and directories whose modes keep other users from loading clsteer. Trying to
/// read them would not tell, as we may be root.
fn unreadable_paths(ours: &[Registration]) -> BTreeSet<PathBuf> {
    let files = ours.iter().filter_map(|found| found.file.as_deref());
    let libraries = ours.iter().filter_map(Registration::library).filter(|path| path.is_absolute());
    let needed = files.chain(libraries).chain([SYSTEM_VENDORS, EXCLUSIVE_VENDORS].map(Path::new));
    let real: Vec<PathBuf> = needed.filter_map(|path| path.canonicalize().ok()).collect();
    real.iter().flat_map(|path| closed_to_others(path)).map(Path::to_owned).collect()
}
