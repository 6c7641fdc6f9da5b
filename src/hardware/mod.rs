//! Reads what the kernel knows about GPUs. Whatever is missing or odd is left unknown.

#![forbid(unsafe_code)]

pub mod id_files;
pub mod kfd;
mod pci;

use std::path::Path;

use crate::host::file;
use crate::machine::{Hardware, Machine};
use crate::sort;

impl Hardware {
    pub fn read(sysfs: &Path) -> Self {
        let (pci, unreadable) = pci::read(sysfs);
        Self { kfd: kfd::read(sysfs), pci, unreadable, models: Vec::new() }
    }
}

impl Machine {
    /// Adds what the kernel knows to the drivers' claims, reading no more than is needed.
    pub fn read_hardware(&mut self, sysfs: &Path, needs_models: bool) {
        if !self.platforms.iter().any(|platform| platform.has_cards()) {
            return;
        }
        self.hardware = Hardware::read(sysfs);
        let mut devices = self.platforms.iter().flat_map(|platform| &platform.devices);
        if needs_models || devices.any(|device| device.has_blank_board()) {
            self.hardware.models = id_files::names_for(self);
        }
    }
}

/// The text of a sysfs file, which the kernel keeps within one page.
fn attribute(path: &Path) -> Option<String> {
    String::from_utf8(file::read(path, 64).ok()?).ok()
}

/// The entries of a directory whose names `parse` takes, in the order of what it makes of them.
fn sorted_entries<K: Ord>(
    directory: &Path,
    parse: impl Fn(&str) -> Option<K>,
) -> Vec<(K, std::path::PathBuf)> {
    let entries = directory.read_dir().into_iter().flatten().flatten();
    let mut found: Vec<_> = entries
        .filter_map(|entry| Some((parse(entry.file_name().to_str()?)?, entry.path())))
        .collect();
    sort::by(&mut found, |a, b| a.0.cmp(&b.0));
    found
}
