//! Reads who holds a lease and who waits for one, and describes them for `clsteer list`.

use std::collections::BTreeMap;
use std::{fmt, io};

use crate::sys::Env;
use crate::sys::text::shortened;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Serialize;

use super::choice::LeaseUnit;
use super::keeper;
use super::lock_file::{Field, HOLDERS, JobRecord, LockFile, TICKETS};
use crate::cli::list::table::Notes;
use crate::cli::probe::resolved::Resolved;
use crate::cli::sys::{process, users};

/// A job that holds a lease. Within a [`Waiter`], it is the job that waits.
#[derive(Clone, Serialize)]
pub struct Holder {
    /// The process that waits, or that keeps the lease. It is unknown if the job is in another
    /// container, or `/proc` hides it.
    pid: Option<u32>,
    user: String,
    command: Option<String>,
    /// In seconds since 1970.
    pub since: u32,
}

/// A job in the queue.
#[derive(Serialize)]
pub struct Waiter {
    #[serde(flatten)]
    pub job: Holder,
    /// How many of `gpus` it needs.
    pub count: u32,
    pub gpus: Vec<String>,
}

/// All current leases and waiters, except the jobs inside another job's lease.
#[derive(Default)]
pub struct Leases {
    /// By the index of the leased device or GPU.
    pub holders: BTreeMap<usize, Holder>,
    /// In the queue's order.
    pub waiters: Vec<Waiter>,
}

impl Leases {
    pub fn read(resolved: &Resolved, env: &Env) -> Self {
        let read = |locks| Self::read_from(&locks, &units_by_index(resolved)).ok();
        LockFile::existing(env).and_then(read).unwrap_or_default()
    }

    /// The holders and the waiters, for the table of `list`.
    pub fn notes(&self) -> Notes {
        let by_index = self.holders.iter().map(|(&index, job)| (index, holder(job))).collect();
        Notes { by_index, below: self.waiters.iter().map(waiter).collect() }
    }

    fn read_from(locks: &LockFile, units: &BTreeMap<usize, LeaseUnit>) -> io::Result<Self> {
        let mut leases = Self::default();
        for number in locks.all_used(HOLDERS.start..TICKETS.end)? {
            let record = JobRecord { locks, number };
            let Some([count, 0]) = record.get(Field::Request)? else { continue };
            let Some(job) = Holder::from_record(record)? else { continue };
            let named = units.iter().zip(record.has_units(units.values())?);
            let named = named.filter_map(|(unit, is_named)| is_named.then_some(unit));
            if HOLDERS.contains(&number) {
                leases.holders.extend(named.map(|(&index, _)| (index, job.clone())));
            } else {
                let mut gpus: Vec<String> = named.map(|(_, unit)| unit.key.clone()).collect();
                gpus.sort();
                gpus.dedup();
                leases.waiters.push(Waiter { job, count, gpus });
            }
        }
        Ok(leases)
    }
}

/// The unit behind each number of `clsteer list`.
fn units_by_index(resolved: &Resolved) -> BTreeMap<usize, LeaseUnit> {
    let mut units = BTreeMap::new();
    for device in &resolved.view.devices {
        units.extend(
            LeaseUnit::from_device(device, &resolved.view).map(|unit| (device.index, unit)),
        );
    }
    for listed in resolved.gpus_without_driver() {
        units.extend(
            listed.properties.index.map(|index| (index, LeaseUnit::whole(listed.gpu.address))),
        );
    }
    units
}

impl Holder {
    /// Reads a job's record. `None` if the job has just ended.
    fn from_record(record: JobRecord) -> io::Result<Option<Self>> {
        let Some([user, since]) = record.get(Field::UserAndStart)? else { return Ok(None) };
        let process = match (record.process(), record.get(Field::Keepers)?) {
            (Some(_), Some(keepers)) => keepers.into_iter().find_map(keeper::kept_process),
            (run, _) => run,
        };
        let command = process.and_then(process::command_line);
        let user = users::user_name(user).unwrap_or(user.to_string());
        Ok(Some(Self { pid: process.filter(|_| command.is_some()), user, command, since }))
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self { pid: Some(pid), user, command: Some(command), .. } => {
                write!(f, "{user} (process {pid}, {})", shortened(command, 60))
            }
            Self { user, .. } => write!(f, "{user} (hidden, or in another container)"),
        }
    }
}

/// The note on a leased GPU.
pub fn holder(holder: &Holder) -> String {
    format!("leased by {holder}{}", since(holder))
}

/// The line about a waiting job.
pub fn waiter(Waiter { job, count, gpus }: &Waiter) -> String {
    const MAX_SHOWN: usize = 4;
    let wanted = match gpus.len() {
        0 => "more GPUs than its rules allow".into(),
        1..=MAX_SHOWN => format!("{count} of {}", gpus.join(", ")),
        all => format!("{count} of {all} GPUs"),
    };
    format!("{job} waits for {wanted}{}", since(job))
}

/// The job's start in local time, as a clause to append.
fn since(job: &Holder) -> String {
    let time = Timestamp::from_second(job.since.into()).unwrap_or_default();
    time.to_zoned(TimeZone::system()).strftime(", since %F %T").to_string()
}
