//! Makes a lease last as long as its job.
//!
//! The open file that has the locks is held twice. The job inherits it, and a watcher keeps it until
//! the last process with the job's mark has ended. So the job may close its descriptors, or the
//! watcher be killed.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use clsteer::config::LEASE_VARIABLE;

use super::choices::Choice;
use super::nesting::{Nesting, RECORDS_VARIABLE};
use super::record::{self, Record};
use super::space::{HOLDERS, Space};
use crate::arguments::WATCHER_COMMAND;
use crate::system::{files, marks};

pub struct Lease {
    taken: Vec<Choice>,
    /// Ours is the last.
    records: Vec<i64>,
}

/// What the processes of the job carry that has had this record since this time.
pub fn mark(record: i64, start: u32) -> u64 {
    ((record as u64) << 32) | u64::from(start)
}

/// The watcher's whole work. Its standard output has the locks.
pub fn watch_job(mark: u64) {
    // Someone may be waiting for the end of a pipe that the job was given.
    marks::close_inherited_descriptors();
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    marks::outlive(mark);
}

impl Lease {
    /// `space` has the locks on `taken`.
    pub(super) fn hold(space: &Space, taken: Vec<Choice>, nesting: &Nesting) -> io::Result<Self> {
        // At random, so that the variables of an ended lease do not name a later one.
        let numbers = (fastrand::i64(HOLDERS)..HOLDERS.end).chain(HOLDERS);
        let start = record::now();
        let record = Record::take(space, numbers, [taken.len() as u32, nesting.depth()], start)?;
        record.set_units(&Vec::from_iter(taken.iter().map(|choice| choice.unit.clone())))?;

        let mut watcher = Command::new("/proc/self/exe");
        watcher.arg0("clsteer").arg(WATCHER_COMMAND).env_clear().current_dir("/");
        watcher.stdout(space.file.try_clone()?).stderr(Stdio::null());
        marks::mark_and_watch(mark(record.number, start), &mut watcher)?;
        files::pass_on(&space.file)?;
        Ok(Self { taken, records: [&nesting.records[..], &[record.number]].concat() })
    }

    /// What bounds the program to the lease.
    pub fn variables(&self) -> [(&'static str, String); 3] {
        let selectors: Vec<&str> =
            self.taken.iter().map(|choice| choice.selector.as_str()).collect();
        let keys: Vec<&str> = self.taken.iter().map(|choice| choice.unit.key.as_str()).collect();
        let records: Vec<String> = self.records.iter().map(i64::to_string).collect();
        [
            ("CLSTEER_ONLY", selectors.join(",")),
            (LEASE_VARIABLE, keys.join(",")),
            (RECORDS_VARIABLE, records.join(",")),
        ]
    }
}
