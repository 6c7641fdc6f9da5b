//! First come, first served: no job takes a GPU for which an earlier one waits.

use std::io;
use std::time::Duration;

use clsteer::host::Variables;

use super::choices::Choice;
use super::holding::Lease;
use super::nesting::Nesting;
use super::record::{self, Field, Record};
use super::space::{DEPTHS, Space, TICKETS, overlap, within};
use super::unit::Unit;
use super::watch::{POLL, Watch};
use crate::failure::{Failure, Result};
use crate::system::byte_locks::Bytes;
use crate::system::files;

/// How many seconds a waiter sleeps at the head of the queue, and at most further back. Each look
/// costs more in a longer queue.
const NAP: [u32; 2] = [5, 120];
/// A waiter that oversleeps by so many seconds is stopped, as by Ctrl-Z, and others may pass it.
const LENIENCE: u32 = 10;

/// A job's place in the queue.
pub struct Place {
    space: Space,
    ticket: i64,
    nesting: Nesting,
    count: usize,
    /// What our record names.
    wanted: Vec<Unit>,
    /// The locked bytes that the last try ran into.
    obstacles: Vec<i64>,
    /// How long until the next try at the latest.
    nap: Duration,
    watch: Watch,
}

fn failure(error: io::Error) -> Failure {
    Failure::new(format!("cannot take a lease: {error}"))
}

impl Place {
    pub fn new(count: usize, nesting: Nesting, variables: &Variables) -> Result<Self> {
        if !DEPTHS.contains(&nesting.depth().into()) {
            return Err(Failure::new(format!("leases nest at most {} deep", DEPTHS.end)));
        }
        let (space, watch) = (Space::create(variables)?, Watch::new(Space::create(variables)?));
        files::prepare_to_pass_on(&space.file).map_err(failure)?;
        let last = space.last_used(TICKETS).map_err(failure)?;
        let tickets = (last.map_or(TICKETS.start, |last| last + 1)..TICKETS.end).chain(TICKETS);
        let record = Record::take(&space, tickets, [count as u32, nesting.depth()], record::now());
        let ticket = record.map_err(failure)?.number;
        let (wanted, obstacles) = (Vec::new(), Vec::new());
        Ok(Self { space, ticket, nesting, count, wanted, obstacles, nap: POLL, watch })
    }

    /// Takes the first free ones of `choices`, or else queues for them.
    pub fn try_take(&mut self, choices: &[Choice]) -> Result<Option<Lease>> {
        // A job that the rules leave too few GPUs must not keep others from those.
        let choices = if choices.len() < self.count { &[] } else { choices };
        self.obstacles.clear();
        self.renew(choices).and_then(|()| self.take_free_ones(choices)).map_err(failure)
    }

    /// Sleeps until it is worth trying again, for at most `limit`.
    pub fn wait(&mut self, limit: Duration) {
        self.watch.wait(&self.obstacles, limit.min(self.nap));
    }

    /// How many of `choices` no job holds.
    pub fn count_free(&self, choices: &[Choice]) -> usize {
        choices.iter().filter(|choice| matches!(self.lease_on(&choice.unit), Ok(None))).count()
    }

    fn renew(&mut self, choices: &[Choice]) -> io::Result<()> {
        let record = Record { space: &self.space, number: self.ticket };
        let head = self.space.any_used(TICKETS.start..self.ticket)?.unwrap_or(self.ticket);
        let nap = (NAP[0] + (self.ticket - head) as u32 / 10).min(NAP[1]);
        self.nap = Duration::from_secs(nap.into());
        record.set(Field::Deadline, [record::now().saturating_add(nap + LENIENCE), 0])?;
        if !self.wanted.iter().eq(choices.iter().map(|choice| &choice.unit)) {
            self.wanted = choices.iter().map(|choice| choice.unit.clone()).collect();
            record.set_units(&self.wanted)?;
        }
        Ok(())
    }

    /// The choices for which no earlier job waits. For each of the others, the last such job is the
    /// obstacle, so a change at the queue's head does not wake the whole queue.
    fn not_awaited<'c>(&mut self, choices: &'c [Choice]) -> io::Result<Vec<&'c Choice>> {
        let (mut open, mut behind): (Vec<&Choice>, _) = (choices.iter().collect(), self.ticket);
        while !open.is_empty() {
            let Some(number) = self.space.last_used(TICKETS.start..behind)? else { break };
            behind = number;
            let earlier = Record { space: &self.space, number };
            let is_rival =
                earlier.get(Field::Demand)?.is_some_and(|[_, depth]| depth == self.nesting.depth());
            if !is_rival
                || earlier.get(Field::Deadline)?.is_none_or(|[time, _]| time < record::now())
            {
                continue;
            }
            let awaited = earlier.names(open.iter().map(|choice| &choice.unit))?;
            if awaited.contains(&true) {
                self.obstacles.push(earlier.sign_of_life());
                let mut awaited = awaited.into_iter();
                open.retain(|_| awaited.next() == Some(false));
            }
        }
        Ok(open)
    }

    /// All that the job needs, or none at all.
    fn take_free_ones(&mut self, choices: &[Choice]) -> io::Result<Option<Lease>> {
        let (mut free, mut leases) = (Vec::new(), Vec::new());
        for choice in self.not_awaited(choices)? {
            let bytes = self.bytes_of(&choice.unit);
            if leases.iter().any(|lease| overlap(lease, &bytes)) {
                continue;
            }
            match self.lease_on(&choice.unit)? {
                Some((byte, lease)) => {
                    self.obstacles.push(byte);
                    leases.push(lease);
                }
                None => free.push(choice.clone()),
            }
            if free.len() == self.count {
                return self.take(free);
            }
        }
        Ok(None)
    }

    fn take(&mut self, free: Vec<Choice>) -> io::Result<Option<Lease>> {
        for choice in &free {
            // Another job that came at the same instant, or a waiter that is just being woken.
            if !self.space.try_lock(&self.bytes_of(&choice.unit))? {
                self.nap = POLL;
                return self.space.clear(self.nesting.depth().into()).map(|()| None);
            }
        }
        self.space.clear(self.ticket)?;
        Lease::hold(&self.space, free, &self.nesting).map(Some)
    }

    fn bytes_of(&self, unit: &Unit) -> Bytes {
        within(self.nesting.depth().into(), &unit.bytes)
    }

    /// A locked byte of the unit, and its whole lock. A nested lease counts too, as it can outlast
    /// the one around it.
    fn lease_on(&self, unit: &Unit) -> io::Result<Option<(i64, Bytes)>> {
        for depth in self.nesting.depth().into()..DEPTHS.end {
            let bytes = within(depth, &unit.bytes);
            if let Some(lease) = self.space.find(&bytes)? {
                return Ok(Some((lease.start.max(bytes.start), lease)));
            }
        }
        Ok(None)
    }
}
