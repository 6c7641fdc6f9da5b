//! The file by which a job says which GPUs it waits for, or holds.
//!
//! It is written once, and counts only while its job keeps it locked. So a killed job leaves nothing
//! that anyone would have to clean up before going on.

use std::fs::File;
use std::io::{Read, Write};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::locks::Locks;
use super::unit::Unit;
use crate::failure::{Failure, Result};
use crate::system::files::Sharing;

/// How often a waiter touches its entry.
pub const HEARTBEAT: Duration = Duration::from_secs(5);
/// A waiter that has not done so for this long is stopped, as by Ctrl-Z, and others may pass it.
const LONGEST_SILENCE: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Waiter,
    Holder,
}

/// Jobs of other releases read this, so a field may be added but never renamed.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    /// How many leases the job is inside.
    pub depth: u16,
    /// It needs this many of `units`.
    pub count: usize,
    pub units: Vec<Unit>,
    /// In seconds since 1970.
    pub since: u64,
}

pub struct Entry {
    /// Names sort in the order in which their jobs came.
    pub name: String,
    pub claim: Claim,
    pub file: File,
}

impl Role {
    fn suffix(self) -> &'static str {
        match self {
            Self::Waiter => ".waiter",
            Self::Holder => ".holder",
        }
    }

    /// The names of all such entries, live or not, oldest first.
    pub fn names(self, locks: &Locks) -> Vec<String> {
        let mut names = locks.names();
        names.retain(|name| name.ends_with(self.suffix()));
        names.sort();
        names
    }
}

pub fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// What the name of an entry starts with, for a job that came at this time.
pub fn name_start(arrival: Duration) -> String {
    format!("{:020}", arrival.as_nanos())
}

impl Entry {
    /// Call this only while others are kept out, who could take the new file for a dead job's.
    pub fn create(locks: &Locks, role: Role, arrival: Duration, claim: Claim) -> Result<Self> {
        let name = format!("{}-{:08x}{}", name_start(arrival), fastrand::u32(..), role.suffix());
        let mut file = locks.create_locked(&name)?;
        let text = serde_json::to_vec(&claim).map_err(Failure::new)?;
        file.write_all(&text).map_err(|error| locks.unusable(&name, error))?;
        Ok(Self { name, claim, file })
    }

    /// `None` if its job has ended, or if the file is no entry.
    pub fn read(locks: &Locks, name: &str) -> Option<Self> {
        let file = locks.if_held(name, Sharing::Shared)?;
        let mut text = Vec::new();
        (&file).take(1 << 20).read_to_end(&mut text).ok()?;
        Some(Self { name: name.to_owned(), claim: serde_json::from_slice(&text).ok()?, file })
    }

    pub fn touch(&self) {
        // If this fails, all that happens is that other waiters may pass.
        let _ = self.file.set_modified(SystemTime::now());
    }

    pub fn is_stopped(&self) -> bool {
        let touched = self.file.metadata().and_then(|file| file.modified());
        touched.is_ok_and(|time| time.elapsed().is_ok_and(|silence| silence > LONGEST_SILENCE))
    }
}

impl Claim {
    pub fn includes(&self, unit: &Unit) -> bool {
        self.units.iter().any(|own| own.overlaps(unit))
    }
}

/// Removes the entries of jobs that have ended. Call this only while others are kept out.
pub fn sweep(locks: &Locks) {
    for name in [Role::Waiter, Role::Holder].iter().flat_map(|role| role.names(locks)) {
        if locks.if_held(&name, Sharing::Shared).is_none() {
            locks.remove(&name);
        }
    }
}
