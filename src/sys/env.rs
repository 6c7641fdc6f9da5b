//! Environment variables: a snapshot of them ([`Env`]), changes to it ([`EnvDiff`]), and access to
//! the C library's `environ`.
//!
//! `setenv` and `unsetenv` hold a lock that we must never wait for: a child that was forked while
//! another thread held it finds it held for ever. So we read `environ` without it, as `getenv`
//! does, while other threads may be changing it.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr, OsString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use once_cell::race::OnceBox;
use serde::{Deserialize, Serialize};

use super::process;

type StringMap = BTreeMap<String, String>;

/// The environment variables of a process, real or planned.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "StringMap", into = "StringMap")]
pub struct Env {
    /// Shared among clones until one of them is changed.
    values: Arc<BTreeMap<String, OsString>>,
    /// The process is setuid or setgid, so whoever set its environment is not trusted.
    pub privileged: bool,
}

impl Env {
    /// The environment variables of this process, as they are now. They are parsed only once,
    /// unless the host has changed them since.
    pub fn current() -> Self {
        static FIRST: OnceBox<(Vec<u8>, Env)> = OnceBox::new();
        let block = copy_environ();
        let (first_block, first) =
            FIRST.get_or_init(|| Box::new((block.clone(), Self::parse(&block))));
        if block == *first_block { first.clone() } else { Self::parse(&block) }
    }

    /// Parses the result of [`copy_environ`].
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

    /// A copy with these changes applied.
    pub fn with(&self, changes: &EnvDiff) -> Self {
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

    /// The value, even an empty one, if it is UTF-8.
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

    /// Whether a flag is set to anything but blank, `0`, `false`, `no` or `off`.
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

    /// One of the user's base directories: its variable's value, or else its default below the home.
    pub fn xdg_dir(&self, directory: XdgDir) -> Option<PathBuf> {
        let named = self.absolute_path(directory.variable()).map(Path::to_owned);
        named.or_else(|| Some(directory.default_in(&self.home()?)))
    }

    /// Where sysfs is mounted. `CLSTEER_SYSFS` names a staged one.
    pub fn sysfs(&self) -> &Path {
        self.path("CLSTEER_SYSFS").unwrap_or(Path::new("/sys"))
    }
}

impl From<StringMap> for Env {
    fn from(texts: StringMap) -> Self {
        let values = texts.into_iter().map(|(name, value)| (name, value.into())).collect();
        Self { values: Arc::new(values), privileged: false }
    }
}

impl From<Env> for StringMap {
    fn from(env: Env) -> Self {
        let text = |(name, value): (String, OsString)| (name, value.to_string_lossy().into_owned());
        Arc::unwrap_or_clone(env.values).into_iter().map(text).collect()
    }
}

/// Changes to environment variables. `None` unsets one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EnvDiff(BTreeMap<String, Option<OsString>>);

impl EnvDiff {
    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.set_or_unset(name, Some(value));
    }

    pub fn unset(&mut self, name: &str) {
        self.0.insert(name.to_owned(), None);
    }

    pub fn set_or_unset(&mut self, name: &str, value: Option<impl Into<OsString>>) {
        self.0.insert(name.to_owned(), value.map(Into::into));
    }

    /// Adds later changes, which replace earlier ones to the same variable.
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

/// A user's directory of the XDG Base Directory Specification.
#[derive(Clone, Copy)]
pub enum XdgDir {
    Config,
    Data,
    State,
}

impl XdgDir {
    pub fn variable(self) -> &'static str {
        match self {
            Self::Config => "XDG_CONFIG_HOME",
            Self::Data => "XDG_DATA_HOME",
            Self::State => "XDG_STATE_HOME",
        }
    }

    /// Where it is while its variable is unset.
    pub fn default_in(self, home: &Path) -> PathBuf {
        home.join(match self {
            Self::Config => ".config",
            Self::Data => ".local/share",
            Self::State => ".local/state",
        })
    }
}

/// One environment variable as it was when it was read.
pub struct Entry {
    /// Where its `NAME=value` string was.
    pub address: usize,
    pub value: Vec<u8>,
}

/// Reads one environment variable from `environ`, as `getenv` would.
pub fn entry(name: &str) -> Option<Entry> {
    let current = EnvironArray::read();
    let (position, value) = current.find(name)?;
    Some(Entry { address: current.entries[position].expose_provenance(), value: value.to_vec() })
}

/// Gives a variable this entry, or removes it.
///
/// `setenv` frees the array that another thread's `getenv` may be reading. So we publish a new
/// array, and never free one. Nor do we ever put an old array back, as `setenv` may have freed it.
///
/// # Safety
/// `entry` is a `NAME=value` C string that stays valid while it is in the environment.
pub unsafe fn replace_environ_entry(name: &str, entry: Option<*mut c_char>) {
    for _ in 0..MAX_TRIES {
        let current = EnvironArray::read();
        let position = current.find(name).map(|(position, _)| position);
        // On later rounds, this finds that no writer has undone our change.
        if position.map(|position| current.entries[position]) == entry {
            return;
        }
        let EnvironArray { array, mut entries } = current;
        match position {
            Some(position) => drop(entries.splice(position..=position, entry)),
            // `unsetenv` moves the entries behind the one that it removes, and `getenv` can miss
            // those. The first entry never moves.
            None => drop(entries.splice(0..0, entry)),
        }
        entries.push(null_mut());
        let new = entries.leak().as_mut_ptr();
        let _ =
            environ_pointer().compare_exchange(array, new, Ordering::Release, Ordering::Relaxed);
    }
}

/// How often to retry while another thread changes `environ`. Even against a thread that does
/// nothing else, a few tries are enough.
const MAX_TRIES: usize = 100;

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

fn environ_pointer() -> &'static AtomicPtr<*mut c_char> {
    // SAFETY: `environ` is an aligned pointer that lives as long as the process.
    unsafe { AtomicPtr::from_ptr(&raw mut environ) }
}

/// The array that `environ` pointed to, and a copy of its entries.
#[derive(PartialEq)]
struct EnvironArray {
    array: *mut *mut c_char,
    entries: Vec<*mut c_char>,
}

impl EnvironArray {
    fn read_once() -> Self {
        let array = environ_pointer().load(Ordering::Acquire);
        let mut entries = Vec::with_capacity(256);
        while !array.is_null() {
            // SAFETY: the array ends in NULL, and we stop there. Like `getenv`, we rely on its
            // memory staying mapped if `setenv` frees it meanwhile.
            let entry = unsafe { array.add(entries.len()).read_volatile() };
            if entry.is_null() {
                break;
            }
            entries.push(entry);
        }
        Self { array, entries }
    }

    /// Reads until two readings agree, so that no entry is from an array that was being changed.
    fn read() -> Self {
        let mut current = Self::read_once();
        for _ in 0..MAX_TRIES {
            let again = Self::read_once();
            if again == current {
                break;
            }
            current = again;
        }
        current
    }

    /// The `NAME=value` entries. They are the host's, so each is to be used or copied at once.
    fn texts(&self) -> impl Iterator<Item = &[u8]> {
        // SAFETY: each entry is a C string that was in the environment a moment ago. The C library
        // never frees one, and a host that frees its own while a library runs breaks `getenv` too.
        self.entries.iter().map(|&entry| unsafe { CStr::from_ptr(entry) }.to_bytes())
    }

    /// The position and the value of a variable's first entry, which is the one that counts.
    fn find(&self, name: &str) -> Option<(usize, &[u8])> {
        self.texts().enumerate().find_map(|(position, entry)| {
            Some((position, entry.strip_prefix(name.as_bytes())?.strip_prefix(b"=")?))
        })
    }
}

/// A copy of every `NAME=value` entry, each with a NUL after it, as in `/proc/PID/environ`.
fn copy_environ() -> Vec<u8> {
    let mut block = Vec::with_capacity(4096);
    for entry in EnvironArray::read().texts() {
        block.extend_from_slice(entry);
        block.push(0);
    }
    block
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_read_is_a_copy_and_a_string_changed_in_place_is_noticed() {
        const NAME: &str = "CLSTEER_TEST_ENTRY";
        let string = format!("{NAME}=1\0").into_bytes().leak().as_mut_ptr();
        // SAFETY: it is a C string for this variable, and it is leaked.
        unsafe { replace_environ_entry(NAME, Some(string.cast())) };
        let (one, all) = (entry(NAME).unwrap(), Env::current());
        // SAFETY: that is the value's byte, which a host may change after `putenv`.
        unsafe { string.add(NAME.len() + 1).write(b'2') };
        assert_eq!((one.value.as_slice(), all.get(NAME)), (&b"1"[..], Some("1")));
        assert_eq!(Env::current().get(NAME), Some("2"));
    }
}
