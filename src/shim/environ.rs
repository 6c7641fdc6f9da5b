//! Adds clsteer to `OPENCL_LAYERS` while a loader starts, and takes it out again.
//!
//! `setenv` frees the array that another thread's `getenv` may be reading. So we publish a new
//! array each time and never free one. We never restore an old array either: a driver may have
//! called `setenv` since, and freed it.

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::driver::SONAME;

const PREFIX: &[u8] = b"OPENCL_LAYERS=";

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// Only the registry holds one, under its lock.
#[derive(Default)]
pub struct LayerRequests {
    /// The loaders that have started us as an ICD and not yet as a layer.
    waiting: Vec<usize>,
    /// The addresses of the entries that we made.
    ours: Vec<usize>,
    /// The address of the host's own entry, if it had one.
    hosts: Option<usize>,
}

impl LayerRequests {
    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn add(&mut self, loader: usize) {
        self.waiting.push(loader);
        replace_entry(|current| {
            let current = current.map(|entry| entry.expose_provenance());
            if !current.is_some_and(|entry| self.ours.contains(&entry)) {
                self.hosts = current;
            }
            // A fresh string each time, as ocl-icd cuts the one that it reads at every colon.
            let mut entry = [PREFIX, SONAME.as_bytes()].concat();
            if let Some(hosts) = self.hosts {
                // SAFETY: the C library never frees an entry, and a host must not while it is set.
                let value = unsafe { CStr::from_ptr(hosts as *const c_char) }.to_bytes();
                entry.push(b':');
                entry.extend(value.strip_prefix(PREFIX).unwrap_or_default());
            }
            entry.push(0);
            let entry = entry.leak().as_mut_ptr().cast::<c_char>();
            self.ours.push(entry.addr());
            Some(entry)
        });
    }

    pub fn remove(&mut self, loader: usize) {
        let was_waiting = self.waiting.contains(&loader);
        self.waiting.retain(|&other| other != loader);
        if was_waiting && self.waiting.is_empty() {
            replace_entry(|current| match current {
                Some(entry) if self.ours.contains(&entry.addr()) => {
                    self.hosts.map(|hosts| hosts as *mut c_char)
                }
                // The host has set it meanwhile, and its value stands.
                other => other,
            });
        }
    }
}

/// Publishes a copy of the environment in which `change` has replaced the variable's entry.
fn replace_entry(mut change: impl FnMut(Option<*mut c_char>) -> Option<*mut c_char>) {
    // SAFETY: `environ` is an aligned pointer that lives as long as the process.
    let published = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    loop {
        let old = published.load(Ordering::Acquire);
        // SAFETY: a non-NULL `environ` is an array that ends in NULL, and we stop there.
        let read = (0..).map_while(|nth| unsafe { old.as_ref().map(|_| *old.add(nth)) });
        let mut entries: Vec<*mut c_char> = read.take_while(|entry| !entry.is_null()).collect();
        // SAFETY: each entry is a C string.
        let place = entries
            .iter()
            .position(|&entry| unsafe { CStr::from_ptr(entry) }.to_bytes().starts_with(PREFIX));
        let current = place.map(|place| entries.remove(place));
        if let Some(entry) = change(current) {
            entries.insert(place.unwrap_or(entries.len()), entry);
        }
        entries.push(null_mut());
        let new = entries.leak().as_mut_ptr();
        if published.compare_exchange(old, new, Ordering::Release, Ordering::Relaxed).is_ok() {
            return;
        }
    }
}
