//! The folders of `src` have an order, and each uses only those before it.

use std::path::{Path, PathBuf};

use crate::bed::repository;

const LIBRARY: &[&str] = &["sys", "gpu", "config", "policy", "rocr", "opencl", "vulkan", "cli"];
#[rustfmt::skip]
const COMMAND: &[&str] = &[
    "error", "args", "sys", "context", "probe", "list", "edit", "lease", "launch", "install",
    "systemd", "flatpak", "container", "doctor", "report",
];

/// The Rust files of the module at this path, which has no extension.
fn files_of(module: &Path) -> Vec<PathBuf> {
    match module.read_dir() {
        Ok(entries) => entries.flat_map(|entry| files_of(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(Some(module.with_extension("rs")).filter(|file| file.exists())),
    }
}

/// The names of the modules that follow `prefix` in this text, alone or in a list in braces.
fn modules_after<'t>(prefix: &str, text: &'t str) -> Vec<&'t str> {
    let paths = text.split(prefix).skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap().split(',').collect(),
        None => vec![rest],
    });
    paths.filter_map(|path| path.trim().split(|c: char| !c.is_alphanumeric()).next()).collect()
}

#[test]
fn each_folder_uses_only_those_before_it() {
    let mut upward = Vec::new();
    for (directory, prefix, order) in
        [("src", "crate::", LIBRARY), ("src/cli", "crate::cli::", COMMAND)]
    {
        for (position, name) in order.iter().enumerate().filter(|(_, name)| **name != "cli") {
            let files = files_of(&repository().join(directory).join(name));
            assert!(!files.is_empty(), "{directory} has no {name}");
            for file in files {
                let text = std::fs::read_to_string(&file).unwrap();
                let used = modules_after(prefix, &text).into_iter();
                let later = used.filter(|used| order[position + 1..].contains(used));
                upward.extend(later.map(|used| format!("{} uses {used}", file.display())));
            }
        }
    }
    assert!(upward.is_empty(), "{upward:#?}");
}
