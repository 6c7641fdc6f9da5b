//! Makes a lease last as long as its job.
//!
//! The open file that has the locks is held twice. The job inherits it, and a watcher keeps it until
//! the last process with the job's mark has ended. So the job may close its descriptors, or the
//! watcher be killed. If both happen, other jobs go by the mark alone.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use clsteer::config::LEASE_VARIABLE;

use super::choices::Choice;
use super::mark::Mark;
use super::nesting::{MARKS_VARIABLE, Nesting};
use super::record::Record;
use super::space::{HOLDERS, Space};
use crate::arguments::WATCHER_COMMAND;
use crate::system::{files, marks, processes};

pub struct Lease {
    taken: Vec<Choice>,
    /// Ours is the last.
    marks: Vec<Mark>,
}

/// The watcher's whole work. Its standard output has the locks.
pub fn watch_job(mark: u64) {
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    marks::outlive(mark);
}

/// Whether a process of a job is more than the watcher of a nested lease, and is not just ending.
pub fn is_at_work(process: u32) -> bool {
    processes::command_line(process).is_some_and(|line| !line.contains(WATCHER_COMMAND))
}

impl Lease {
    /// `space` has the locks on `taken`.
    pub(super) fn hold(space: &Space, taken: Vec<Choice>, nesting: &Nesting) -> io::Result<Self> {
        // At random, so that the variables of an ended lease do not name a later one.
        let numbers = (fastrand::i64(HOLDERS)..HOLDERS.end).chain(HOLDERS);
        let demand = [taken.len() as u32, nesting.depth()];
        let record = Record::take(space, numbers, demand)?;
        let units = Vec::from_iter(taken.iter().map(|choice| choice.unit.clone()));
        record.set_units(&units)?;
        let mark = Mark::give(record, nesting.depth(), &units)?;

        let mut watcher = Command::new("/proc/self/exe");
        watcher.arg0("clsteer").arg(WATCHER_COMMAND).env_clear().current_dir("/");
        watcher.stdout(space.file.try_clone()?).stderr(Stdio::null());
        marks::mark_and_watch(mark.0, &mut watcher)?;
        files::pass_on(&space.file)?;
        Ok(Self { taken, marks: [&nesting.marks[..], &[mark]].concat() })
    }

    /// What bounds the program to the lease.
    pub fn variables(&self) -> [(&'static str, String); 3] {
        let selectors: Vec<&str> =
            self.taken.iter().map(|choice| choice.selector.as_str()).collect();
        let keys: Vec<&str> = self.taken.iter().map(|choice| choice.unit.key.as_str()).collect();
        let marks: Vec<String> = self.marks.iter().map(|mark| mark.0.to_string()).collect();
        [
            ("CLSTEER_ONLY", selectors.join(",")),
            (LEASE_VARIABLE, keys.join(",")),
            (MARKS_VARIABLE, marks.join(",")),
        ]
    }
}
