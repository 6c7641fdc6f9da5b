//! A snapshot of the environment, and changes to it.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use once_cell::race::OnceBox;
use serde::{Deserialize, Serialize};

use super::{environ, process};

type Texts = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Texts", into = "Texts")]
pub struct Variables {
    /// Shared among clones until one of them is changed.
    values: Arc<BTreeMap<String, OsString>>,
    /// The process is setuid or setgid, so whoever set its environment is not trusted.
    pub privileged: bool,
}

/// `None` unsets a variable.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Changes(BTreeMap<String, Option<OsString>>);

impl Changes {
    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.set_or_unset(name, Some(value));
    }

    pub fn unset(&mut self, name: &str) {
        self.0.insert(name.to_owned(), None);
    }

    pub fn set_or_unset(&mut self, name: &str, value: Option<impl Into<OsString>>) {
        self.0.insert(name.to_owned(), value.map(Into::into));
    }

    /// Of two changes to one variable, the later one counts.
    pub fn extend(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    pub fn touches(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, Option<&OsStr>)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_deref()))
    }
}

impl From<Texts> for Variables {
    fn from(texts: Texts) -> Self {
        let values = texts.into_iter().map(|(name, value)| (name, value.into())).collect();
        Self { values: Arc::new(values), privileged: false }
    }
}

impl From<Variables> for Texts {
    fn from(variables: Variables) -> Self {
        let text = |(name, value): (String, OsString)| (name, value.to_string_lossy().into_owned());
        Arc::unwrap_or_clone(variables.values).into_iter().map(text).collect()
    }
}

impl Variables {
    /// The environment variables of this process, as they are now. They are parsed only once,
    /// unless the host has changed them since.
    pub fn of_process() -> Self {
        static FIRST: OnceBox<(Vec<u8>, Variables)> = OnceBox::new();
        let block = environ::copy();
        let (first_block, first) =
            FIRST.get_or_init(|| Box::new((block.clone(), Self::parse(&block))));
        if block == *first_block { first.clone() } else { Self::parse(&block) }
    }

    /// Takes the result of [`environ::copy`].
    fn parse(block: &[u8]) -> Self {
        let (mut values, mut start) = (BTreeMap::new(), 0);
        for end in memchr::memchr_iter(0, block) {
            let entry = &block[std::mem::replace(&mut start, end + 1)..end];
            let Some(equals) = memchr::memchr(b'=', entry) else { continue };
            let Ok(name) = std::str::from_utf8(&entry[..equals]) else { continue };
            let value = OsStr::from_bytes(&entry[equals + 1..]);
            // Of two entries with one name, getenv takes the first.
            values.entry(name.to_owned()).or_insert_with(|| value.into());
        }
        Self { values: Arc::new(values), privileged: process::is_privileged() }
    }

    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        Arc::make_mut(&mut self.values).insert(name.to_owned(), value.into());
    }

    pub fn remove(&mut self, name: &str) {
        Arc::make_mut(&mut self.values).remove(name);
    }

    pub fn with(&self, changes: &Changes) -> Self {
        let mut changed = self.clone();
        for (name, value) in changes.iter() {
            match value {
                Some(value) => changed.set(name, value),
                None => changed.remove(name),
            }
        }
        changed
    }

    /// Every variable, even in a privileged process. Drivers obey theirs there too, so we need
    /// them to understand the drivers' answers.
    pub fn untrusted(&self) -> impl Iterator<Item = (&str, &OsStr)> {
        self.values.iter().map(|(name, value)| (name.as_str(), value.as_os_str()))
    }

    /// The value, even an empty one. To a privileged process every variable is unset.
    pub fn raw(&self, name: &str) -> Option<&OsStr> {
        if self.privileged { None } else { self.values.get(name).map(OsString::as_os_str) }
    }

    /// The same, if it is text.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.raw(name)?.to_str()
    }

    pub fn has(&self, name: &str) -> bool {
        self.raw(name).is_some()
    }

    /// The value, where empty means unset.
    pub fn path(&self, name: &str) -> Option<&Path> {
        self.raw(name).filter(|value| !value.is_empty()).map(Path::new)
    }

    /// The value, where a relative path means unset, as the XDG specification has it.
    pub fn absolute_path(&self, name: &str) -> Option<&Path> {
        self.path(name).filter(|path| path.is_absolute())
    }

    /// The items of a colon list.
    pub fn paths(&self, name: &str) -> Vec<PathBuf> {
        let items = self.raw(name).into_iter().flat_map(std::env::split_paths);
        items.filter(|item| !item.as_os_str().is_empty()).collect()
    }

    /// The value as text, where blank means unset.
    pub fn text(&self, name: &str) -> Option<String> {
        let value = self.raw(name)?.to_string_lossy().trim().to_owned();
        (!value.is_empty()).then_some(value)
    }

    pub fn is_on(&self, name: &str) -> bool {
        let is_off = |value: &str| matches!(value, "0" | "false" | "no" | "off");
        self.text(name).is_some_and(|value| !is_off(&value.to_lowercase()))
    }

    /// `HOME`, or where that is unset, the user's directory in the password file.
    pub fn home(&self) -> Option<PathBuf> {
        let home = match self.path("HOME") {
            Some(home) => home.to_owned(),
            None if self.privileged => return None,
            None => nix::unistd::User::from_uid(nix::unistd::getuid()).ok()??.dir,
        };
        home.is_absolute().then_some(home)
    }

    pub fn sysfs(&self) -> &Path {
        self.path("CLSTEER_SYSFS").unwrap_or(Path::new("/sys"))
    }
}
