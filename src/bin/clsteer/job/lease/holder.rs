//! Who holds a lease, and who waits for one.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;

use clsteer::host::Variables;
use serde::Serialize;

use super::entry::{Claim, Entry, Role};
use super::locks::Locks;
use super::unit::Unit;
use crate::survey::Listing;
use crate::system::processes::{FileLocks, Process};
use crate::system::users;

/// The process is unknown if the job is in another container, or its first process has ended.
#[derive(Default, Serialize)]
pub struct Holder {
    pid: Option<u32>,
    user: Option<String>,
    command: Option<String>,
    /// In seconds since 1970. It is unknown if the job has lost its entry.
    pub since: Option<u64>,
    /// The system does not show us other users' processes.
    #[serde(skip)]
    pub is_hidden: bool,
}

#[derive(Serialize)]
pub struct Waiter {
    #[serde(flatten)]
    pub job: Holder,
    /// It needs this many of `gpus`.
    pub count: usize,
    pub gpus: Vec<String>,
}

#[derive(Default)]
pub struct Leases {
    /// By the index of the leased device or GPU.
    pub holders: BTreeMap<usize, Holder>,
    /// In their order. Jobs that wait inside another job's lease are left out.
    pub waiters: Vec<Waiter>,
}

impl Leases {
    pub fn read(listing: &Listing, variables: &Variables) -> Self {
        let mut leases = Self::default();
        let Some(locks) = Locks::existing(variables) else { return leases };
        let _alone = locks.keep_others_out();
        let file_locks = FileLocks::read();
        let outermost = |role: Role| {
            let entries =
                role.names(&locks).into_iter().flat_map(|name| Entry::read(&locks, &name));
            entries.filter(|entry| entry.claim.depth == 0)
        };

        let held: Vec<Claim> = outermost(Role::Holder).map(|entry| entry.claim).collect();
        for (index, unit) in units_by_index(listing) {
            if let Some(obstacle) = locks.obstacle(&unit, 0) {
                let since =
                    held.iter().find(|claim| claim.includes(&unit)).map(|claim| claim.since);
                leases.holders.insert(index, Holder::of(&obstacle.file, since, &file_locks));
            }
        }
        for Entry { claim, file, .. } in outermost(Role::Waiter) {
            leases.waiters.push(Waiter {
                job: Holder::of(&file, Some(claim.since), &file_locks),
                count: claim.count,
                gpus: claim.units.into_iter().map(|unit| unit.key).collect(),
            });
        }
        leases
    }
}

fn units_by_index(listing: &Listing) -> BTreeMap<usize, Unit> {
    let mut units = BTreeMap::new();
    for device in &listing.view.devices {
        units.extend(Unit::of(device, &listing.view).map(|unit| (device.index, unit)));
    }
    for listed in listing.gpus_without_driver() {
        units.extend(listed.facts.index.map(|index| (index, Unit::whole(listed.gpu.address))));
    }
    units
}

impl Holder {
    fn of(locked: &File, since: Option<u64>, file_locks: &FileLocks) -> Self {
        let pid = file_locks.process_of(locked);
        match pid.map_or(Process::Gone, Process::with_id) {
            Process::Visible { user, command } => {
                let user = users::name_of(user).unwrap_or(user.to_string());
                Self { pid, user: Some(user), command, since, is_hidden: false }
            }
            Process::Hidden => Self { since, is_hidden: true, ..Self::default() },
            Process::Gone => Self { since, ..Self::default() },
        }
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self { pid: Some(pid), user: Some(user), command, .. } => {
                write!(f, "{user} (process {pid}, {})", command.as_deref().unwrap_or("?"))
            }
            Self { is_hidden: true, .. } => f.write_str("another user"),
            _ => f.write_str("a job whose first process has ended, or is in another container"),
        }
    }
}
