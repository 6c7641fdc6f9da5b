//! Whether we are inside a lease. Each depth has its own locks, as a job's own sub-jobs compete only
//! with each other.

use clsteer::config::{LEASE_VARIABLE, split_list};
use clsteer::host::Variables;

use super::entry::Entry;
use super::locks::{Locks, file_name};
use crate::system::files::Sharing;
use crate::system::processes::{self, FileLocks};

/// How many leases the job is inside.
pub const DEPTH_VARIABLE: &str = "CLSTEER_LEASE_DEPTH";
/// The name of the innermost one's entry.
pub const ENTRY_VARIABLE: &str = "CLSTEER_LEASE_ENTRY";

pub struct Nesting {
    pub depth: u16,
    /// The variables tell of a lease that has ended, as tmux keeps them.
    pub is_outdated: bool,
}

impl Nesting {
    pub fn of(variables: &Variables) -> Self {
        let claimed = variables.text(DEPTH_VARIABLE).and_then(|depth| depth.parse().ok());
        let (Some(claimed), Some(locks)) = (claimed, Locks::existing(variables)) else {
            return Self { depth: 0, is_outdated: false };
        };
        let _alone = locks.keep_others_out();
        let name = variables.text(ENTRY_VARIABLE).filter(|name| !name.contains('/'));
        let entry = name.and_then(|name| Entry::read(&locks, &name));
        if entry.is_some_and(|entry| entry.claim.depth.checked_add(1) == Some(claimed)) {
            return Self { depth: claimed, is_outdated: false };
        }

        // A lease further out may still hold.
        let keys = variables.text(LEASE_VARIABLE).unwrap_or_default();
        let (ancestors, file_locks) = (processes::own_ancestry(), FileLocks::read());
        let is_held_around_us = |depth: u16| {
            let files = split_list(&keys).map(|key| file_name(key, depth));
            let held = files.filter_map(|name| locks.if_held(&name, Sharing::Exclusive));
            held.filter_map(|file| file_locks.process_of(&file)).any(|pid| ancestors.contains(&pid))
        };
        let depth = (1..=claimed).rev().find(|depth| is_held_around_us(depth - 1)).unwrap_or(0);
        Self { depth, is_outdated: depth < claimed }
    }
}
