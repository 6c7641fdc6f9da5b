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
pub fn copy() -> Vec<u8> {
    let mut block = Vec::with_capacity(4096);
    for entry in Snapshot::take().texts() {
        block.extend_from_slice(entry);
        block.push(0);
    }
    block
}

/// One environment variable as it was when it was read.
pub struct Entry {
    /// Where its `NAME=value` string was.
    pub address: usize,
    pub value: Vec<u8>,
}

pub fn entry(name: &str) -> Option<Entry> {
    let snapshot = Snapshot::take();
    let (position, value) = snapshot.find(name)?;
    Some(Entry { address: snapshot.entries[position].expose_provenance(), value: value.to_vec() })
}

/// Gives a variable this entry, or removes it.
///
/// `setenv` frees the array that another thread's `getenv` may be reading. So we publish a new
/// array, and never free one. Nor do we ever put an old array back, as `setenv` may have freed it.
///
/// # Safety
/// `entry` is a `NAME=value` C string that stays valid while it is in the environment.
pub unsafe fn replace(name: &str, entry: Option<*mut c_char>) {
    for _ in 0..TRIES {
        let snapshot = Snapshot::take();
        let position = snapshot.find(name).map(|(position, _)| position);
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

#[cfg(test)]
mod tests {
    use crate::host::Variables;

    use super::*;

    #[test]
    fn what_was_read_is_a_copy_and_a_string_changed_in_place_is_noticed() {
        const NAME: &str = "CLSTEER_TEST_ENTRY";
        let string = format!("{NAME}=1\0").into_bytes().leak().as_mut_ptr();
        // SAFETY: it is a C string for this variable, and it is leaked.
        unsafe { replace(NAME, Some(string.cast())) };
        let (one, all) = (entry(NAME).unwrap(), Variables::of_process());
        // SAFETY: that is the value's byte, which a host may change after `putenv`.
        unsafe { string.add(NAME.len() + 1).write(b'2') };
        assert_eq!((one.value.as_slice(), all.get(NAME)), (&b"1"[..], Some("1")));
        assert_eq!(Variables::of_process().get(NAME), Some("2"));
    }
}
