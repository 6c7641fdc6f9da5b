//! Fuzz targets for every parser that we wrote. Each must not panic or hang, and asserts what must
//! hold for any input.
//!
//! `cargo test` runs their seeds and past findings. `scripts/fuzz` links them to libFuzzer.

#![cfg(any(test, fuzzing))]

use std::fs;
use std::path::{Path, PathBuf};

use clsteer::sys::text::is_unprintable;
use tempfile::TempDir;

mod binaries;
#[cfg(test)]
mod findings;
mod launchers;
#[cfg(fuzzing)]
mod libfuzzer;
mod processes;
mod rules;

struct Target {
    name: &'static str,
    check: fn(&[u8]),
    seeds: &'static [&'static str],
}

fn all() -> impl Iterator<Item = &'static Target> {
    [rules::TARGETS, launchers::TARGETS, processes::TARGETS, binaries::TARGETS]
        .into_iter()
        .flatten()
}

fn named(name: &str) -> &'static Target {
    all().find(|target| target.name == name).expect("no such target")
}

fn assert_printable(text: &str, longest: usize) {
    assert!(text.chars().count() <= longest && !text.contains(is_unprintable), "{text:?}");
}

/// A directory for the parsers that read files. It is in memory, as edits wait for the disk.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        Self(tempfile::tempdir_in("/dev/shm").unwrap())
    }

    fn root(&self) -> &Path {
        self.0.path()
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.root().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }
}
