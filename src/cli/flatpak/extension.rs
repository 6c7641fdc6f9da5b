//! The steps of `install --flatpak`, those that keep it current, and those that undo it.

use std::env::consts::ARCH;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use clsteer::config::load;
use clsteer::opencl::vendors::icd_file_text;
use clsteer::sys::fs::{below, sorted_entries};
use clsteer::sys::process;

use super::apps::Installations;
use crate::edit::file;
use crate::error::{Failure, Result};
use crate::sys::embedded;
use crate::sys::fs::{closed_to_others, holds};
use crate::sys::key_file::{self, Line};

// What the extension holds, and where it is on the host.

/// No other name would do: Flatpak mounts only `host`, `default` and NVIDIA's.
const NAME: &str = "org.freedesktop.Platform.GL.host";
/// Every runtime accepts this one beside its own.
const BRANCH: &str = "1.4";
const REGISTRATION: &str = "OpenCL/vendors/clsteer.icd";

pub struct File {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
    pub mode: u32,
}

impl File {
    pub fn is_in_place(&self) -> bool {
        holds(&self.path, &self.bytes) && self.has_its_mode()
    }

    pub fn has_its_mode(&self) -> bool {
        self.path.metadata().is_ok_and(|found| found.mode() & 0o777 == self.mode)
    }
}

pub fn directory(flatpak: &Installations) -> PathBuf {
    flatpak.system.join("extension").join(NAME).join(ARCH).join(BRANCH)
}

/// All of its files but the rules. The library comes before whatever names it.
pub fn code(flatpak: &Installations) -> Vec<File> {
    // By a bare name it would be missed where we join an extension, as no linker cache is rebuilt.
    let library = process::flatpak_extension().join(process::FLATPAK_LIBRARY);
    let files = [
        (process::FLATPAK_LIBRARY, embedded::LIBRARY.to_vec()),
        (REGISTRATION, icd_file_text(&library)),
        (embedded::IN_CONFIG_DIRECTORY, embedded::vulkan_manifest(&library).into()),
    ];
    let directory = directory(flatpak);
    files.map(|(name, bytes)| File { path: directory.join(name), bytes, mode: 0o644 }).into()
}

pub fn is_there(flatpak: &Installations) -> bool {
    [process::FLATPAK_LIBRARY, REGISTRATION]
        .iter()
        .all(|name| directory(flatpak).join(name).exists())
}

/// The copies of the system's rules as they ought to be. One is closed to users if its original is.
pub fn rules(flatpak: &Installations) -> Result<Vec<File>> {
    let main = below(&flatpak.root, load::SYSTEM_FILE);
    let (from, to) = (main.with_file_name(""), main_copy(flatpak).with_file_name(""));
    let copy = |original: &PathBuf| {
        let is_open = !closed_to_others(original).any(|part| part.starts_with(&from));
        Ok(File {
            path: to.join(original.strip_prefix(&from).map_err(Failure::new)?),
            bytes: load::read_file(original).map_err(Failure::io("read", original))?,
            mode: if is_open { 0o644 } else { 0o600 },
        })
    };
    load::system_files(&main)
        .iter()
        .filter(|path| crate::sys::fs::is_there(path))
        .map(copy)
        .collect()
}

/// The copies that are there although their originals have gone.
pub fn surplus_rules(flatpak: &Installations, rules: &[File]) -> Vec<PathBuf> {
    let mut copies = load::system_files(&main_copy(flatpak));
    copies.retain(|copy| copy.exists() && rules.iter().all(|file| file.path != *copy));
    copies
}

/// False too if this user cannot tell.
pub fn has_stale_rules(flatpak: &Installations) -> bool {
    let is_stale = |rules: Vec<File>| {
        !rules.iter().all(File::is_in_place) || !surplus_rules(flatpak, &rules).is_empty()
    };
    is_there(flatpak) && rules(flatpak).is_ok_and(is_stale)
}

fn main_copy(flatpak: &Installations) -> PathBuf {
    directory(flatpak).join(process::FLATPAK_SYSTEM_FILE)
}

/// An extension of the same name that we cannot join. Flatpak mounts only one of them, and the other
/// may hold the graphics driver.
pub fn rival(flatpak: &Installations) -> Option<PathBuf> {
    let ours = directory(flatpak);
    let kinds =
        |installation: PathBuf| ["extension", "runtime"].map(|kind| installation.join(kind));
    let branches = |kind: PathBuf| sorted_entries(&kind.join(NAME).join(ARCH));
    let mut all = flatpak.of_everyone().into_iter().flat_map(kinds).flat_map(branches);
    // A link leads into some package's own directory.
    all.find(|other| *other != ours || other.is_symlink())
}

// Our entry in Flatpak's overrides, with which an app can read the user's rules.
//
// `flatpak override` can only add an entry, deny it or reset the whole file, so we edit the text.

pub const ENTRY: &str = "xdg-config/clsteer:ro";
const GROUP: &str = "Context";
const KEY: &str = "filesystems";

/// The file for all apps of an installation.
pub fn global_file(installation: &Path) -> PathBuf {
    installation.join("overrides/global")
}

/// Whether this file grants the directory or denies it. `None` if it does not name it.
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

pub fn remove_entry(path: &Path) -> Result {
    file::rewrite(path, |text| Ok(without_entry(text)))?;
    if path.symlink_metadata().is_ok_and(|file| file.len() == 0) {
        fs::remove_file(path).map_err(Failure::io("remove", path))?;
    }
    Ok(())
}

fn lines_of(text: &str) -> Vec<String> {
    text.lines().map(|line| format!("{line}\n")).collect()
}

fn with_entry(text: &str) -> String {
    let mut lines = lines_of(text);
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
    let mut lines = lines_of(text);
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
    fn taking_the_entry_back_leaves_the_text_as_it_was() {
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
