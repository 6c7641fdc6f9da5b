//! The state of clsteer's own installation. This is the `[setup.installation]` of a machine file,
//! so a field may be added but never renamed.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use clsteer::host::Variables;
use clsteer::opencl::registration::{self, EXCLUSIVE_VENDORS, Registration, SYSTEM_VENDORS};
use serde::{Deserialize, Serialize};

use super::sources::{Sources, conda_prefix};
use super::unfinished_install::UnfinishedInstall;
use super::{logins, vendor_order};
use crate::system::library_files::is_64_bit_clsteer;
use crate::system::vulkan_manifest;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Installed {
    /// Whether logins export the rules. Version 0.2 did not look.
    pub logins: Option<bool>,
    /// Whether Vulkan's loader has our manifest, and the library that it names.
    pub vulkan_layer: Option<bool>,
    /// AMD's `.icd` files that loaders read before ours.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ahead_of_us: Vec<String>,
    /// What a program must read to load the system's clsteer, and not every user may.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub closed_paths: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unfinished: Vec<UnfinishedInstall>,
}

impl Installed {
    pub fn examine(sources: &Sources, variables: &Variables) -> Self {
        let mut installed = Self { logins: Some(logins::are_set_up()), ..Self::default() };
        let is_there = |library: PathBuf| library.is_relative() || library.exists();
        installed.vulkan_layer = Some(vulkan_manifest::installed_library().is_some_and(is_there));
        let shown = |path: PathBuf| path.display().to_string();
        for vendors in sources.loaders.iter().filter(|source| is_of_an_installation(source)) {
            let mut ours = registration::in_directory(vendors, 0);
            ours.retain(is_64_bit_clsteer);
            if ours.is_empty() {
                continue;
            }
            installed.ahead_of_us.extend(vendor_order::ahead_of_us(vendors).into_iter().map(shown));
            if vendors == Path::new(SYSTEM_VENDORS) {
                installed.closed_paths.extend(closed_paths(&ours).into_iter().map(shown));
            }
        }
        installed.unfinished.extend(UnfinishedInstall::find(None));
        let in_conda =
            conda_prefix(variables).and_then(|prefix| UnfinishedInstall::find(Some(prefix)));
        installed.unfinished.extend(in_conda);
        installed
    }

    pub(super) fn paths_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let prefixes = self.unfinished.iter_mut().filter_map(|install| install.prefix.as_mut());
        self.ahead_of_us.iter_mut().chain(&mut self.closed_paths).chain(prefixes)
    }
}

/// Whether it is the system's vendor directory, or that of a prefix.
fn is_of_an_installation(source: &Path) -> bool {
    source.ends_with(SYSTEM_VENDORS.trim_start_matches('/'))
}

/// This goes by the modes, as root may read anything.
fn closed_paths(ours: &[Registration]) -> BTreeSet<PathBuf> {
    let files = ours.iter().filter_map(|found| found.file.as_deref());
    let libraries = ours.iter().filter_map(Registration::library).filter(|path| path.is_absolute());
    let read = files.chain(libraries).chain([SYSTEM_VENDORS, EXCLUSIVE_VENDORS].map(Path::new));
    let lacks = |path: &Path, right| path.metadata().is_ok_and(|found| found.mode() & right == 0);
    let mut closed = BTreeSet::new();
    for path in read.filter_map(|path| path.canonicalize().ok()) {
        let directories = path.ancestors().filter(|above| above.is_dir() && lacks(above, 0o001));
        closed.extend(directories.map(Path::to_owned));
        if lacks(&path, 0o004) {
            closed.insert(path);
        }
    }
    closed
}
