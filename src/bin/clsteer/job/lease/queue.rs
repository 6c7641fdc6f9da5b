//! First come, first served: no job takes a GPU for which an earlier one waits.

use std::io;
use std::time::Duration;

use clsteer::host::Variables;

use super::choices::Choice;
use super::holding::{self, Lease};
use super::mark::Mark;
use super::nesting::Nesting;
use super::record::{self, Field, Record};
use super::space::{DEPTHS, Space, TICKETS, overlap, within};
use super::unit::Unit;
use super::watch::{Obstacle, POLL, Watch};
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
    /// What the last try ran into.
    obstacles: Vec<Obstacle>,
    /// As far as we know. To find them takes a look at every process, so only a job whose turn it
    /// is does that.
    orphans: Vec<Mark>,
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
        let record = Record::take(&space, tickets, [count as u32, nesting.depth()]);
        let ticket = record.map_err(failure)?.number;
        let (wanted, obstacles, orphans) = Default::default();
        Ok(Self { space, ticket, nesting, count, wanted, obstacles, orphans, nap: POLL, watch })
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
        let gone = self.watch.wait(&self.obstacles, limit.min(self.nap));
        self.orphans.retain(|&mark| !gone.contains(&Obstacle::Orphan(mark)));
    }

    /// How many of `choices` no job holds.
    pub fn count_free(&mut self, choices: &[Choice]) -> usize {
        let _ = self.find_orphans();
        let is_free =
            |unit| matches!(self.lease_on(unit), Ok(None)) && self.orphan_on(unit).is_none();
        choices.iter().filter(|choice| is_free(&choice.unit)).count()
    }

    /// Whether jobs that we see at work leave too few of `choices`, so that no lease which is just
    /// ending could help.
    pub fn is_shut_out(&self, choices: &[Choice]) -> bool {
        let mut left: Vec<&Unit> = choices.iter().map(|choice| &choice.unit).collect();
        for (mark, process) in Mark::living(&self.space).unwrap_or_default() {
            let counts = mark.depth() >= self.nesting.depth() && holding::is_at_work(process);
            if let Some(record) = mark.record(&self.space).filter(|_| counts) {
                let mut held = record.names(left.iter().copied()).unwrap_or_default().into_iter();
                left.retain(|_| held.next() != Some(true));
            }
        }
        left.len() < self.count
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
                self.obstacles.push(Obstacle::LockedByte(earlier.sign_of_life()));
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
            if let Some((byte, lease)) = self.lease_on(&choice.unit)? {
                self.obstacles.push(Obstacle::LockedByte(byte));
                leases.push(lease);
            } else if let Some(orphan) = self.orphan_on(&choice.unit) {
                self.obstacles.push(Obstacle::Orphan(orphan));
            } else {
                free.push(choice.clone());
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
                return self.give_back(POLL);
            }
        }
        // Only now that we have the locks, as a job can become an orphan at any time.
        self.find_orphans()?;
        if free.iter().any(|choice| self.orphan_on(&choice.unit).is_some()) {
            return self.give_back(Duration::ZERO);
        }
        self.space.clear(self.ticket)?;
        Lease::hold(&self.space, free, &self.nesting).map(Some)
    }

    fn give_back(&mut self, nap: Duration) -> io::Result<Option<Lease>> {
        self.nap = nap;
        self.space.clear(self.nesting.depth().into()).map(|()| None)
    }

    fn find_orphans(&mut self) -> io::Result<()> {
        self.orphans = Mark::living(&self.space)?.into_keys().collect();
        self.orphans.retain(|mark| mark.record(&self.space).is_none());
        Ok(())
    }

    fn orphan_on(&self, unit: &Unit) -> Option<Mark> {
        let mut orphans = self.orphans.iter().copied();
        orphans.find(|mark| mark.depth() >= self.nesting.depth() && mark.may_hold(unit))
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
