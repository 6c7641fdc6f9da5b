//! Our entry in Flatpak's override files, which lets an app read the user's rules.
//!
//! `flatpak override` can only add an entry, deny it or reset the whole file, so we edit the text.

use std::fs;
use std::path::{Path, PathBuf};

use crate::cli::edit::file;
use crate::cli::error::{Failure, Result};
use crate::cli::sys::key_file::{self, Line};

pub const ENTRY: &str = "xdg-config/clsteer:ro";
const GROUP: &str = "Context";
const KEY: &str = "filesystems";

/// The override file for all apps of an installation.
pub fn global_file(installation: &Path) -> PathBuf {
    installation.join("overrides/global")
}

/// Whether this file grants our config directory or denies it. `None` if it does not name it.
pub fn shares_rules(path: &Path) -> Option<bool> {
    let entries = key_file::value(&key_file::read(path), GROUP, KEY)?;
    let directory = |entry: &'_ str| entry.split(':').next().map(str::to_owned);
    let is_ours = |entry: &&str| directory(entry.trim_start_matches('!')) == directory(ENTRY);
    let ours = entries.rsplit(';').find(is_ours)?;
    Some(!ours.starts_with('!'))
}

pub fn has_entry(path: &Path) -> bool {
    let text = key_file::read(path);
    without_entry(&text) != text
}

pub fn add_entry(path: &Path) -> Result {
    file::rewrite(path, |text| Ok(with_entry(text))).map(drop)
}

/// Removes our entry, and the file if nothing else is in it.
pub fn remove_entry(path: &Path) -> Result {
    file::rewrite(path, |text| Ok(without_entry(text)))?;
    if path.symlink_metadata().is_ok_and(|file| file.len() == 0) {
        fs::remove_file(path).map_err(Failure::io("remove", path))?;
    }
    Ok(())
}

fn split_lines(text: &str) -> Vec<String> {
    text.lines().map(|line| format!("{line}\n")).collect()
}

fn with_entry(text: &str) -> String {
    let mut lines = split_lines(text);
    let header = lines.iter().position(|line| key_file::heading(line) == Some(GROUP));
    match (key_file::find(text, GROUP, KEY), header) {
        (Some(Line { number, value, .. }), _) => {
            lines[number - 1] = format!("{KEY}={ENTRY};{value}\n")
        }
        (None, Some(header)) => lines.insert(header + 1, format!("{KEY}={ENTRY};\n")),
        (None, None) => lines.push(format!("[{GROUP}]\n{KEY}={ENTRY};\n")),
    }
    lines.concat()
}

fn without_entry(text: &str) -> String {
    let found = key_file::find(text, GROUP, KEY);
    let Some(found) = found.filter(|line| line.value.split(';').any(|entry| entry == ENTRY)) else {
        return text.to_owned();
    };
    let (number, all) = (found.number - 1, found.value);
    let others = all.split(';').filter(|&entry| entry != ENTRY).collect::<Vec<_>>().join(";");
    let mut lines = split_lines(text);
    // Without the line, an earlier one of its key would count again.
    if others.is_empty() && key_file::find(&lines[..number].concat(), GROUP, KEY).is_none() {
        let is_group = |line: &String| key_file::heading(line).is_some();
        let next = lines[number + 1..].iter().find(|line| !line.trim().is_empty());
        let is_alone = is_group(&lines[number - 1]) && next.is_none_or(is_group);
        lines.drain(number - usize::from(is_alone)..=number);
    } else {
        lines[number] = format!("{KEY}={others}\n");
    }
    lines.concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removing_the_entry_leaves_the_text_as_it_was() {
        for text in [
            "",
            "[Environment]\nfilesystems=x\n",
            "# Mine\n[Context]\ndevices=all;\n\n[Environment]\nA=b\n",
            "[Context]\nfilesystems=!home;/a\\;b:ro;\n",
            "[Environment]\nA=b\\\\\n[Context]\nfilesystems=/a\\\\\ndevices=all;\n",
            "[Context]\nfilesystems=xdg-config/clsteer2:ro\n",
        ] {
            let with_ours = with_entry(text);
            assert!(key_file::value(&with_ours, GROUP, KEY).unwrap().starts_with(ENTRY), "{text}");
            assert_eq!(without_entry(&with_ours), text);
            assert_eq!(without_entry(text), text);
        }
    }
}
