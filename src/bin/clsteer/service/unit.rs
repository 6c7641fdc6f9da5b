//! What a service's files say.

use std::path::{Path, PathBuf};

use clsteer::host::text::decode;
use clsteer::host::{Variables, file};
use serde::{Deserialize, Serialize};

use super::environment_file;
use super::name::UnitName;
use crate::system::key_file::{self, Line, words};

/// The name of ours. It sorts after `override.conf`, so that our environment file is read last.
pub const DROP_IN: &str = "zz-clsteer.conf";

/// The system's systemd, or a user's own.
#[derive(Clone, Copy, PartialEq)]
pub enum Manager {
    System,
    User,
}

/// A key or a variable, and where it is given its value.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setting {
    pub name: String,
    pub value: String,
    pub file: String,
    pub line: usize,
}

impl Setting {
    pub fn new(name: &str, value: &str, path: &Path, line: usize) -> Self {
        Self { name: name.into(), value: value.into(), file: path.display().to_string(), line }
    }

    pub fn place(&self) -> String {
        format!("{}:{}", self.file, self.line)
    }
}

pub struct Unit {
    pub name: UnitName,
    pub manager: Manager,
    /// Its own, and then the drop-ins.
    pub files: Vec<PathBuf>,
    /// Those of `[Service]`, but for ours.
    settings: Vec<Setting>,
    home: PathBuf,
}

impl Unit {
    pub(super) fn read(manager: Manager, home: &Path, files: Vec<PathBuf>, name: UnitName) -> Self {
        let mut settings: Vec<Setting> = Vec::new();
        for path in files.iter().filter(|path| !path.ends_with(DROP_IN)) {
            for Line { number, section, key, value } in key_file::lines_of_unit(path) {
                if section == "Service" && value.is_empty() {
                    settings.retain(|earlier| earlier.name != key);
                } else if section == "Service" {
                    settings.push(Setting::new(&key, &value, path, number));
                }
            }
        }
        Self { name, manager, files, settings, home: home.to_owned() }
    }

    /// Ours, which may be its template's.
    pub fn drop_in(&self) -> Option<&PathBuf> {
        self.files.iter().find(|path| path.ends_with(DROP_IN) && path.is_file())
    }

    pub(super) fn settings(&self, key: &str) -> impl Iterator<Item = &Setting> {
        self.settings.iter().filter(move |setting| setting.name == key)
    }

    /// Of all the lines with this key.
    pub fn words(&self, key: &str) -> Vec<String> {
        let all = self.settings(key).flat_map(|setting| words(&setting.value));
        all.map(|word| self.expanded(&word)).collect()
    }

    pub(super) fn environment_files(&self) -> impl Iterator<Item = (PathBuf, &Setting)> {
        let path = |setting: &Setting| self.expanded(setting.value.trim_start_matches('-')).into();
        self.settings("EnvironmentFile").map(move |setting| (path(setting), setting))
    }

    /// The one that counts of each variable. A file that we may not read adds none.
    pub fn assignments(&self) -> Vec<Setting> {
        let mut all = Vec::new();
        for setting in self.settings("Environment") {
            for word in words(&setting.value).iter().map(|word| self.expanded(word)) {
                let Some((name, value)) = word.split_once('=') else { continue };
                all.push(Setting { name: name.into(), value: value.into(), ..setting.clone() });
            }
        }
        for (path, _) in self.environment_files() {
            let text = decode(&file::read(&path, 1024).unwrap_or_default());
            for (line, name, value) in environment_file::parse(&text) {
                all.push(Setting::new(name, &value, &path, line));
            }
        }
        let (unset, mut counting) = (self.words("UnsetEnvironment"), Vec::<Setting>::new());
        for assignment in all.into_iter().filter(|assignment| !unset.contains(&assignment.name)) {
            counting.retain(|earlier| earlier.name != assignment.name);
            counting.push(assignment);
        }
        counting
    }

    /// Adds the unit's variables to these.
    pub fn variables_over(&self, mut variables: Variables) -> Variables {
        for Setting { name, value, .. } in self.assignments() {
            variables.set(&name, value);
        }
        variables
    }

    /// Specifiers that we do not know stay as they are, and so does a template's instance.
    fn expanded(&self, text: &str) -> String {
        let mut parts: Vec<String> = text.split("%%").map(Into::into).collect();
        for part in &mut parts {
            if let Some(instance) = self.name.instance().filter(|_| !self.name.is_template()) {
                *part = part.replace("%i", instance).replace("%I", instance);
            }
            *part = part
                .replace("%n", &self.name.to_string())
                .replace("%N", self.name.stem())
                .replace("%p", self.name.prefix())
                .replace("%h", &self.home.to_string_lossy());
        }
        parts.join("%")
    }
}
