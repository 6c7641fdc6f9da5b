//! First come, first served: no job takes a GPU for which an earlier one waits.

use std::fs::File;
use std::time::Duration;

use clsteer::config::LEASE_VARIABLE;
use clsteer::host::Variables;

use super::choices::Choice;
use super::entry::{self, Claim, Entry, HEARTBEAT, Role};
use super::locks::{Attempt, Locks, Obstacle};
use super::nesting::{DEPTH_VARIABLE, ENTRY_VARIABLE};
use super::watch::Watch;
use crate::failure::{Failure, Result};
use crate::system::files::{self, Sharing};

/// A job's place in the queue.
pub struct Place {
    locks: Locks,
    depth: u16,
    count: usize,
    arrival: Duration,
    /// `None` until the job has had to wait.
    entry: Option<Entry>,
    /// What the last try ran into.
    obstacles: Vec<Obstacle>,
    watch: Watch,
}

pub struct Lease {
    taken: Vec<Choice>,
    depth: u16,
    entry_name: String,
}

impl Place {
    pub fn new(count: usize, depth: u16, variables: &Variables) -> Result<Self> {
        let (locks, arrival) = (Locks::create(variables)?, entry::since_1970());
        let (obstacles, watch) = (Vec::new(), Watch::new());
        Ok(Self { locks, depth, count, arrival, entry: None, obstacles, watch })
    }

    /// Takes the first free ones of `choices`. Otherwise a job that will wait joins the queue for them.
    pub fn try_take(&mut self, choices: &[Choice], will_wait: bool) -> Result<Option<Lease>> {
        // A job that the rules leave too few GPUs must not keep others from those.
        let choices = if choices.len() < self.count { &[] } else { choices };
        if let Some(entry) = &self.entry {
            entry.touch();
        }
        // Most waiters have others ahead for every GPU, and so need not keep anyone out.
        if self.is_queued_for(choices) && self.not_awaited(choices).is_empty() {
            return Ok(None);
        }

        let _alone = self.locks.keep_others_out();
        if self.entry.is_none() {
            entry::sweep(&self.locks);
            self.arrival = entry::since_1970();
        }
        if let Some(lease) = self.take_free_ones(choices)? {
            self.leave_queue();
            return Ok(Some(lease));
        }
        if will_wait && !self.is_queued_for(choices) {
            let claim = self.claim_of(choices, self.arrival);
            let entry = Entry::create(&self.locks, Role::Waiter, self.arrival, claim)?;
            self.leave_queue();
            self.entry = Some(entry);
        }
        Ok(None)
    }

    /// Sleeps until it is worth trying again, for at most `limit`.
    pub fn wait(&mut self, limit: Duration) {
        self.watch.wait(std::mem::take(&mut self.obstacles), limit.min(HEARTBEAT));
    }

    fn is_queued_for(&self, choices: &[Choice]) -> bool {
        self.entry.as_ref().is_some_and(|entry| entry.claim == self.claim_of(choices, self.arrival))
    }

    fn claim_of(&self, choices: &[Choice], since: Duration) -> Claim {
        let units = choices.iter().map(|choice| choice.unit.clone()).collect();
        Claim { depth: self.depth, count: self.count, units, since: since.as_secs() }
    }

    /// The choices for which no earlier job waits. For each of the others, the last such job is the
    /// obstacle, so a change at the queue's head does not wake the whole queue.
    fn not_awaited<'c>(&mut self, choices: &'c [Choice]) -> Vec<&'c Choice> {
        let mut open: Vec<&Choice> = choices.iter().collect();
        let own_start = entry::name_start(self.arrival);
        let mut earlier = Role::Waiter.names(&self.locks);
        earlier.retain(|name| *name < own_start);
        self.obstacles.clear();
        while let (Some(name), false) = (earlier.pop(), open.is_empty()) {
            let Some(waiter) = Entry::read(&self.locks, &name) else { continue };
            let before = open.len();
            if waiter.claim.depth == self.depth && !waiter.is_stopped() {
                open.retain(|choice| !waiter.claim.includes(&choice.unit));
            }
            if open.len() < before {
                self.obstacles.push(Obstacle { name, file: waiter.file, sharing: Sharing::Shared });
            }
        }
        open
    }

    /// All that the job needs, or none at all.
    fn take_free_ones(&mut self, choices: &[Choice]) -> Result<Option<Lease>> {
        let (mut taken, mut held) = (Vec::new(), Vec::new());
        for choice in self.not_awaited(choices) {
            match self.locks.try_lock(&choice.unit, self.depth)? {
                Attempt::Blocked(obstacle) => self.obstacles.push(obstacle),
                Attempt::Locked(files) => {
                    taken.push(choice.clone());
                    held.extend(files);
                }
            }
            if taken.len() == self.count {
                return self.hold(taken, &held).map(Some);
            }
        }
        Ok(None)
    }

    fn hold(&self, taken: Vec<Choice>, locked: &[File]) -> Result<Lease> {
        let now = entry::since_1970();
        let entry = Entry::create(&self.locks, Role::Holder, now, self.claim_of(&taken, now))?;
        let cannot_pass_on = |error| Failure::new(format!("cannot pass the lease on: {error}"));
        locked.iter().chain([&entry.file]).try_for_each(files::pass_on).map_err(cannot_pass_on)?;
        Ok(Lease { taken, depth: self.depth, entry_name: entry.name })
    }

    fn leave_queue(&mut self) {
        if let Some(entry) = self.entry.take() {
            self.locks.remove(&entry.name);
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.leave_queue();
    }
}

impl Lease {
    /// What bounds the program to the lease.
    pub fn variables(&self) -> [(&'static str, String); 4] {
        let selectors: Vec<&str> =
            self.taken.iter().map(|choice| choice.selector.as_str()).collect();
        let keys: Vec<&str> = self.taken.iter().map(|choice| choice.unit.key.as_str()).collect();
        [
            ("CLSTEER_ONLY", selectors.join(",")),
            (LEASE_VARIABLE, keys.join(",")),
            (DEPTH_VARIABLE, self.depth.saturating_add(1).to_string()),
            (ENTRY_VARIABLE, self.entry_name.clone()),
        ]
    }
}
