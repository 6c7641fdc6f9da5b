//! Flatpak's metadata and overrides, which are groups of `key=value` lines.

use std::path::Path;

use clsteer::host::file;
use clsteer::host::text::decode;

/// Empty if it cannot be read.
pub fn read(path: &Path) -> String {
    decode(&file::read(path, 1024).unwrap_or_default())
}

/// The number of the line that gives a key its value, and that value.
pub fn find<'t>(text: &'t str, group: &str, key: &str) -> Option<(usize, &'t str)> {
    let (mut current, mut found) = (None, None);
    for (number, line) in text.lines().enumerate() {
        current = group_of(line).or(current);
        match line.split_once('=') {
            Some((name, value)) if current == Some(group) && name.trim() == key => {
                found = Some((number, value.trim()));
            }
            _ => {}
        }
    }
    found
}

pub fn value<'t>(text: &'t str, group: &str, key: &str) -> Option<&'t str> {
    Some(find(text, group, key)?.1)
}

/// The group that this line starts.
pub fn group_of(line: &str) -> Option<&str> {
    line.trim().strip_prefix('[')?.strip_suffix(']')
}
