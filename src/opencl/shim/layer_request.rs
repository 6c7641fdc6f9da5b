//! Adds clsteer to `OPENCL_LAYERS` while a loader starts, and takes it out again.

use std::ptr;

use super::caller::LoaderId;
use crate::host::environ::{self, Entry};
use crate::opencl::registration::SONAME;

const VARIABLE: &str = "OPENCL_LAYERS";

pub struct LayerRequests {
    /// The loaders that have started us as an ICD and not yet as a layer.
    waiting: Vec<LoaderId>,
    /// The addresses of the entries that we made.
    own_entries: Vec<usize>,
    hosts_entry: Option<Entry>,
}

impl LayerRequests {
    pub const fn new() -> Self {
        Self { waiting: Vec::new(), own_entries: Vec::new(), hosts_entry: None }
    }

    fn is_own(&self, entry: Option<&Entry>) -> bool {
        entry.is_some_and(|entry| self.own_entries.contains(&entry.address))
    }

    pub fn add(&mut self, loader: LoaderId) {
        self.waiting.push(loader);
        let current = environ::entry(VARIABLE);
        if !self.is_own(current.as_ref()) {
            self.hosts_entry = current;
        }
        // A fresh string each time, as ocl-icd cuts the one that it reads at every colon.
        let mut entry = format!("{VARIABLE}={SONAME}").into_bytes();
        if let Some(hosts_entry) = &self.hosts_entry {
            entry.push(b':');
            entry.extend(&hosts_entry.value);
        }
        entry.push(0);
        let entry = entry.leak().as_mut_ptr();
        self.own_entries.push(entry.addr());
        // SAFETY: the entry is a C string for this variable, and it is leaked.
        unsafe { environ::replace(VARIABLE, Some(entry.cast())) };
    }

    pub fn remove(&mut self, loader: LoaderId) {
        let was_waiting = self.waiting.contains(&loader);
        self.waiting.retain(|&other| other != loader);
        // If the host has set the variable meanwhile, its value stands.
        if was_waiting && self.waiting.is_empty() && self.is_own(environ::entry(VARIABLE).as_ref())
        {
            let address = self.hosts_entry.take().map(|entry| entry.address);
            // SAFETY: it is the entry that the host had. The host has not replaced the variable,
            // so it must still keep that string valid.
            unsafe { environ::replace(VARIABLE, address.map(ptr::with_exposed_provenance_mut)) };
        }
    }
}
