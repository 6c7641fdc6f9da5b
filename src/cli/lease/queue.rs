//! The queue for leases. First come, first served: no job takes a GPU that an earlier one waits for.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;
use std::{io, thread};

use clsteer::config::load::LEASE_VARIABLE;
use clsteer::config::selector::split_list;
use clsteer::sys::Env;
use nix::sys::signal::{SigSet, SigmaskHow};

use super::lock_file::{
    self, Bytes, DEPTHS, Field, HOLDERS, LockFile, Record, TICKETS, now, overlap, within,
};
use super::{Choice, Unit, keeper};
use crate::error::{Failure, Result};
use crate::sys::process;

/// The ids of the leases that a job is inside, from the outermost on.
const IDS_VARIABLE: &str = "CLSTEER_LEASE_IDS";
/// How often to look where the kernel will not wake us.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// How many seconds a waiter sleeps at the head of the queue, and at most further back. Each look
/// costs more in a longer queue.
const SLEEP_SECONDS: [u32; 2] = [5, 120];
/// A waiter that oversleeps by so many seconds is stopped, as by Ctrl-Z, and others may pass it.
const GRACE_SECONDS: u32 = 10;

/// A job's place in the queue.
pub struct Place {
    space: LockFile,
    ticket: i64,
    nesting: Nesting,
    count: usize,
    /// What our record names.
    wanted: Vec<Unit>,
    /// The locked bytes that the last try ran into.
    obstacles: Vec<i64>,
    /// How long until the next try at the latest.
    sleep: Duration,
    watch: Watch,
}

fn failure(error: io::Error) -> Failure {
    Failure::new(format!("cannot take a lease: {error}"))
}

impl Place {
    pub fn new(count: usize, nesting: Nesting, env: &Env) -> Result<Self> {
        if !DEPTHS.contains(&nesting.depth().into()) {
            return Err(Failure::new(format!("leases nest at most {} deep", DEPTHS.end)));
        }
        let (space, watch) = (LockFile::create(env)?, Watch::new(LockFile::create(env)?));
        let last = space.last_used(TICKETS).map_err(failure)?;
        let tickets = (last.map_or(TICKETS.start, |last| last + 1)..TICKETS.end).chain(TICKETS);
        let record = Record::take(&space, tickets, [count as u32, nesting.depth()]);
        let ticket = record.map_err(failure)?.number;
        let (wanted, obstacles) = Default::default();
        Ok(Self { space, ticket, nesting, count, wanted, obstacles, sleep: POLL_INTERVAL, watch })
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
        self.watch.wait(&self.obstacles, limit.min(self.sleep));
    }

    /// How many of `choices` no job holds.
    pub fn count_free(&self, choices: &[Choice]) -> usize {
        choices.iter().filter(|choice| matches!(self.lease_on(&choice.unit), Ok(None))).count()
    }

    /// Whether jobs whose `run` is alive leave too few of `choices`, so that no lease which is just
    /// ending could help.
    pub fn is_shut_out(&self, choices: &[Choice]) -> bool {
        let mut left: Vec<&Unit> = choices.iter().map(|choice| &choice.unit).collect();
        for number in self.space.all_used(HOLDERS).unwrap_or_default() {
            let record = Record { space: &self.space, number };
            let is_rival = matches!(record.get(Field::Demand), Ok(Some([_, depth])) if depth >= self.nesting.depth());
            if is_rival && record.process().and_then(process::command_line).is_some() {
                let mut held = record.names(left.iter().copied()).unwrap_or_default().into_iter();
                left.retain(|_| held.next() != Some(true));
            }
        }
        left.len() < self.count
    }

    fn renew(&mut self, choices: &[Choice]) -> io::Result<()> {
        let record = Record { space: &self.space, number: self.ticket };
        let head = self.space.any_used(TICKETS.start..self.ticket)?.unwrap_or(self.ticket);
        let sleep = (SLEEP_SECONDS[0] + (self.ticket - head) as u32 / 10).min(SLEEP_SECONDS[1]);
        self.sleep = Duration::from_secs(sleep.into());
        record.set(Field::Deadline, [now().saturating_add(sleep + GRACE_SECONDS), 0])?;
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
            if !is_rival || earlier.get(Field::Deadline)?.is_none_or(|[time, _]| time < now()) {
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
            if let Some((byte, lease)) = self.lease_on(&choice.unit)? {
                self.obstacles.push(byte);
                leases.push(lease);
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
                self.sleep = POLL_INTERVAL;
                return self.space.clear(self.nesting.depth().into()).map(|()| None);
            }
        }
        self.space.clear(self.ticket)?;
        // At random, so that the variables of an ended lease do not name a later one.
        let numbers = (fastrand::i64(HOLDERS)..HOLDERS.end).chain(HOLDERS);
        let record = Record::take(&self.space, numbers, [free.len() as u32, self.nesting.depth()])?;
        record.set_units(&Vec::from_iter(free.iter().map(|choice| choice.unit.clone())))?;
        // The start time was locked through this open file, so only another one can read it.
        let id = Record { space: &self.watch.space, number: record.number }.id();
        let ids = Vec::from_iter(self.nesting.ids.iter().chain(&id).map(i64::to_string));
        let selectors = Vec::from_iter(free.iter().map(|choice| choice.selector.as_str()));
        let keys = Vec::from_iter(free.iter().map(|choice| choice.unit.key.as_str()));
        let env = [
            ("CLSTEER_ONLY", selectors.join(",")),
            (LEASE_VARIABLE, keys.join(",")),
            (IDS_VARIABLE, ids.join(",")),
        ];
        let space = LockFile { file: self.space.file.try_clone()? };
        Ok(Some(Lease { space, record: record.number, env }))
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

/// GPUs that this process has taken.
pub struct Lease {
    space: LockFile,
    record: i64,
    /// The environment variables that limit the program to the lease.
    pub env: [(&'static str, String); 3],
}

impl Lease {
    /// Makes the lease last as long as the job. Returns in a new process, which is to become the
    /// program.
    pub fn start_job(self) -> Result {
        let record = Record { space: &self.space, number: self.record };
        keeper::start(&self.space.file, |keepers| record.set(Field::Keepers, keepers))
            .map_err(failure)
    }
}

/// The leases that this process is inside. Each depth has its own locks, as a job's sub-jobs compete
/// only with each other.
pub struct Nesting {
    /// From the outermost lease up to the innermost one that still holds.
    ids: Vec<i64>,
    /// The environment names a lease that has ended.
    pub is_outdated: bool,
}

impl Nesting {
    pub fn current(env: &Env) -> Self {
        let list = env.text(IDS_VARIABLE).unwrap_or_default();
        let mut ids: Vec<i64> = split_list(&list).flat_map(str::parse).collect();
        let (space, named) = (LockFile::existing(env), ids.len());
        let holds = |&id: &i64| {
            let record = space.as_ref().map(|space| Record { space, number: id >> 32 });
            HOLDERS.contains(&(id >> 32)) && record.and_then(Record::id) == Some(id)
        };
        ids.truncate(ids.iter().rposition(holds).map_or(0, |innermost| innermost + 1));
        Self { is_outdated: ids.len() < named, ids }
    }

    fn depth(&self) -> u32 {
        self.ids.len() as u32
    }
}

/// Sleeps until another job releases a lock. The kernel wakes us, so waiting costs nothing.
struct Watch {
    /// Not the open file that holds our locks, which a wait would change.
    space: Arc<LockFile>,
    /// A thread waits for each of these bytes, as one call can wait for only one.
    watched: BTreeSet<i64>,
    sender: Sender<i64>,
    released: Receiver<i64>,
}

impl Watch {
    fn new(space: LockFile) -> Self {
        let (sender, released) = channel();
        Self { space: space.into(), watched: BTreeSet::new(), sender, released }
    }

    /// Returns as soon as one of `bytes` may be free, or after `timeout`.
    fn wait(&mut self, bytes: &[i64], mut timeout: Duration) {
        for &byte in bytes {
            if !self.watched.contains(&byte) && self.start(byte).is_err() {
                timeout = timeout.min(POLL_INTERVAL);
            }
        }
        for byte in self.released.recv_timeout(timeout).into_iter().chain(self.released.try_iter())
        {
            self.watched.remove(&byte);
        }
    }

    fn start(&mut self, byte: i64) -> io::Result<()> {
        let (space, sender) = (self.space.clone(), self.sender.clone());
        // The thread may outlast the wait, and must then not take the job's signals.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let thread = thread::Builder::new().stack_size(64 * 1024).spawn(move || {
            lock_file::wait_until_free(&space.file, byte)
                .unwrap_or_else(|_| thread::sleep(POLL_INTERVAL));
            let _ = sender.send(byte);
        });
        mask.thread_set_mask()?;
        thread?;
        self.watched.insert(byte);
        Ok(())
    }
}
