//! Reads and replaces the C library's `environ`, while other threads may be changing it.
//!
//! `setenv` and `unsetenv` hold a lock that we must never wait for: a child that was forked while
//! another thread held it finds it held for ever. So we read without it, as `getenv` does.

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

/// Against a thread that does nothing but change the environment, a few tries are enough.
const TRIES: usize = 100;

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

fn published() -> &'static AtomicPtr<*mut c_char> {
    // SAFETY: `environ` is an aligned pointer that lives as long as the process.
    unsafe { AtomicPtr::from_ptr(&raw mut environ) }
}

/// The array that `environ` pointed to, and a copy of its entries.
#[derive(PartialEq)]
struct Snapshot {
    array: *mut *mut c_char,
    entries: Vec<*mut c_char>,
}

impl Snapshot {
    fn take_once() -> Self {
        let array = published().load(Ordering::Acquire);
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
    fn take() -> Self {
        let mut snapshot = Self::take_once();
        for _ in 0..TRIES {
            let again = Self::take_once();
            if again == snapshot {
                break;
            }
            snapshot = again;
        }
        snapshot
    }

    fn texts(&self) -> impl Iterator<Item = &'static CStr> {
        // SAFETY: each entry is a C string. The C library never frees one, and a host that gave
        // one to `putenv` must keep it.
        self.entries.iter().map(|&entry| unsafe { CStr::from_ptr(entry) })
    }

    fn position(&self, name: &str) -> Option<usize> {
        let has_name = |entry: &CStr| split(entry).is_some_and(|(own, _)| own == name.as_bytes());
        self.texts().position(has_name)
    }

    fn find(&self, name: &str) -> Option<&'static CStr> {
        self.texts().nth(self.position(name)?)
    }
}

/// An entry's name and value.
pub fn split(entry: &CStr) -> Option<(&[u8], &[u8])> {
    let bytes = entry.to_bytes();
    let equals = memchr::memchr(b'=', bytes)?;
    Some((&bytes[..equals], &bytes[equals + 1..]))
}

/// Every `NAME=value` entry.
pub fn entries() -> Vec<&'static CStr> {
    Snapshot::take().texts().collect()
}

/// The `NAME=value` entry of one variable.
pub fn entry(name: &str) -> Option<&'static CStr> {
    Snapshot::take().find(name)
}

/// Gives a variable this entry, or removes it.
///
/// `setenv` frees the array that another thread's `getenv` may be reading. So we publish a new
/// array, and never free one. Nor do we ever put an old array back, as `setenv` may have freed it.
///
/// # Safety
/// `entry` is a `NAME=value` C string that is never freed.
pub unsafe fn replace(name: &str, entry: Option<*mut c_char>) {
    for _ in 0..TRIES {
        let snapshot = Snapshot::take();
        let position = snapshot.position(name);
        // On later rounds, this finds that no writer has undone our change.
        if position.map(|position| snapshot.entries[position]) == entry {
            return;
        }
        let Snapshot { array, mut entries } = snapshot;
        match position {
            Some(position) => drop(entries.splice(position..=position, entry)),
            // `unsetenv` moves the entries behind the one that it removes, and `getenv` can miss
            // those. The first entry never moves.
            None => drop(entries.splice(0..0, entry)),
        }
        entries.push(null_mut());
        let new = entries.leak().as_mut_ptr();
        let _ = published().compare_exchange(array, new, Ordering::Release, Ordering::Relaxed);
    }
}
