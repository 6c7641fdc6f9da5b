//! The queue for leases. First come, first served: no job takes a GPU that an earlier one waits for.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;
use std::{io, thread};

use crate::config::load::LEASE_VARIABLE;
use crate::config::selector::split_list;
use crate::sys::Env;
use nix::sys::signal::{SigSet, SigmaskHow};

use super::choice::{Choice, LeaseUnit};
use super::keeper;
use super::lock_file::{
    ByteRange, DEPTHS, Field, HOLDERS, JobRecord, LockFile, TICKETS, now, overlap, within,
};
use crate::cli::error::{Failure, Result};
use crate::cli::sys::process;

/// The environment variable with the ids of the leases that a job is inside, outermost first.
const IDS_VARIABLE: &str = "CLSTEER_LEASE_IDS";
/// How often to try again when the kernel will not wake us.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The longest sleep of a waiter at the head of the queue, and of one far back. Each try costs more
/// in a longer queue.
const SLEEP_SECONDS: [u32; 2] = [5, 120];
/// How late a waiter may be before it counts as stopped, as by Ctrl-Z, and others may pass it.
const GRACE_SECONDS: u32 = 10;

/// A job's place in the queue.
pub struct QueueEntry {
    locks: LockFile,
    /// The number of our record.
    ticket: i64,
    nesting: Nesting,
    count: usize,
    /// The units that our record lists.
    wanted: Vec<LeaseUnit>,
    /// The locked bytes that made the last try fail.
    blockers: Vec<i64>,
    /// The longest time until the next try.
    sleep: Duration,
    watcher: LockWatcher,
}

impl QueueEntry {
    /// Joins the end of the queue, for `count` GPUs.
    pub fn new(count: usize, nesting: Nesting, env: &Env) -> Result<Self> {
        if !DEPTHS.contains(&nesting.depth().into()) {
            return Err(Failure::new(format!("leases nest at most {} deep", DEPTHS.end)));
        }
        let (locks, watcher) = (LockFile::create(env)?, LockWatcher::new(LockFile::create(env)?));
        let last = locks.last_used(TICKETS).map_err(failure)?;
        let tickets = (last.map_or(TICKETS.start, |last| last + 1)..TICKETS.end).chain(TICKETS);
        let record = JobRecord::take(&locks, tickets, [count as u32, nesting.depth()]);
        let ticket = record.map_err(failure)?.number;
        let (wanted, blockers) = Default::default();
        Ok(Self { locks, ticket, nesting, count, wanted, blockers, sleep: POLL_INTERVAL, watcher })
    }

    /// Takes the first free ones of `choices`, or else queues for them.
    pub fn try_take(&mut self, choices: &[Choice]) -> Result<Option<Lease>> {
        // A job that the rules leave too few GPUs must not keep others from those.
        let choices = if choices.len() < self.count { &[] } else { choices };
        self.blockers.clear();
        self.renew(choices).and_then(|()| self.take_if_enough(choices)).map_err(failure)
    }

    /// Sleeps until it is worth trying again, for at most `limit`.
    pub fn wait(&mut self, limit: Duration) {
        self.watcher.wait(&self.blockers, limit.min(self.sleep));
    }

    /// How many of `choices` no job holds.
    pub fn count_free(&self, choices: &[Choice]) -> usize {
        choices.iter().filter(|choice| matches!(self.lease_on(&choice.unit), Ok(None))).count()
    }

    /// Whether jobs whose `run` is alive leave too few of `choices`, so that no lease which is just
    /// ending could help.
    pub fn is_blocked_by_running_jobs(&self, choices: &[Choice]) -> bool {
        let mut left: Vec<&LeaseUnit> = choices.iter().map(|choice| &choice.unit).collect();
        for number in self.locks.all_used(HOLDERS).unwrap_or_default() {
            let record = JobRecord { locks: &self.locks, number };
            let competes = matches!(record.get(Field::Request), Ok(Some([_, depth])) if depth >= self.nesting.depth());
            if competes && record.process().and_then(process::command_line).is_some() {
                let mut held =
                    record.has_units(left.iter().copied()).unwrap_or_default().into_iter();
                left.retain(|_| held.next() != Some(true));
            }
        }
        left.len() < self.count
    }

    /// Moves our deadline on, and records which units we wait for.
    fn renew(&mut self, choices: &[Choice]) -> io::Result<()> {
        let record = JobRecord { locks: &self.locks, number: self.ticket };
        let head = self.locks.any_used(TICKETS.start..self.ticket)?.unwrap_or(self.ticket);
        let sleep = (SLEEP_SECONDS[0] + (self.ticket - head) as u32 / 10).min(SLEEP_SECONDS[1]);
        self.sleep = Duration::from_secs(sleep.into());
        record.set(Field::Deadline, [now().saturating_add(sleep + GRACE_SECONDS), 0])?;
        if !self.wanted.iter().eq(choices.iter().map(|choice| &choice.unit)) {
            self.wanted = choices.iter().map(|choice| choice.unit.clone()).collect();
            record.set_units(&self.wanted)?;
        }
        Ok(())
    }

    /// The choices for which no earlier job waits. For each of the others, only the last such job
    /// becomes a blocker, so that a change at the queue's head does not wake the whole queue.
    fn not_reserved<'c>(&mut self, choices: &'c [Choice]) -> io::Result<Vec<&'c Choice>> {
        let (mut open, mut behind): (Vec<&Choice>, _) = (choices.iter().collect(), self.ticket);
        while !open.is_empty() {
            let Some(number) = self.locks.last_used(TICKETS.start..behind)? else { break };
            behind = number;
            let earlier = JobRecord { locks: &self.locks, number };
            let competes = earlier
                .get(Field::Request)?
                .is_some_and(|[_, depth]| depth == self.nesting.depth());
            if !competes || earlier.get(Field::Deadline)?.is_none_or(|[time, _]| time < now()) {
                continue;
            }
            let reserved = earlier.has_units(open.iter().map(|choice| &choice.unit))?;
            if reserved.contains(&true) {
                self.blockers.push(earlier.liveness_byte());
                let mut reserved = reserved.into_iter();
                open.retain(|_| reserved.next() == Some(false));
            }
        }
        Ok(open)
    }

    /// Takes as many free choices as the job needs, or none at all.
    fn take_if_enough(&mut self, choices: &[Choice]) -> io::Result<Option<Lease>> {
        let (mut free, mut leases) = (Vec::new(), Vec::new());
        for choice in self.not_reserved(choices)? {
            let bytes = self.bytes_of(&choice.unit);
            if leases.iter().any(|lease| overlap(lease, &bytes)) {
                continue;
            }
            if let Some((byte, lease)) = self.lease_on(&choice.unit)? {
                self.blockers.push(byte);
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

    /// Locks these units, and leaves the queue. `None` if another job got one of them first.
    fn take(&mut self, free: Vec<Choice>) -> io::Result<Option<Lease>> {
        for choice in &free {
            // Another job that came at the same instant, or a waiter that is just being woken.
            if !self.locks.try_lock(&self.bytes_of(&choice.unit))? {
                self.sleep = POLL_INTERVAL;
                return self.locks.clear(self.nesting.depth().into()).map(|()| None);
            }
        }
        self.locks.clear(self.ticket)?;
        // At random, so that the variables of an ended lease do not name a later one.
        let numbers = (fastrand::i64(HOLDERS)..HOLDERS.end).chain(HOLDERS);
        let record =
            JobRecord::take(&self.locks, numbers, [free.len() as u32, self.nesting.depth()])?;
        record.set_units(&Vec::from_iter(free.iter().map(|choice| choice.unit.clone())))?;
        // The start time was locked through this open file, so only another one can read it.
        let id = JobRecord { locks: &self.watcher.locks, number: record.number }.id();
        let ids = Vec::from_iter(self.nesting.ids.iter().chain(&id).map(i64::to_string));
        let selectors = Vec::from_iter(free.iter().map(|choice| choice.selector.as_str()));
        let keys = Vec::from_iter(free.iter().map(|choice| choice.unit.key.as_str()));
        let env = [
            ("CLSTEER_ONLY", selectors.join(",")),
            (LEASE_VARIABLE, keys.join(",")),
            (IDS_VARIABLE, ids.join(",")),
        ];
        let locks = LockFile { file: self.locks.file.try_clone()? };
        Ok(Some(Lease { locks, record: record.number, env }))
    }

    fn bytes_of(&self, unit: &LeaseUnit) -> ByteRange {
        within(self.nesting.depth().into(), &unit.bytes)
    }

    /// Finds another job's lease on the unit, as one locked byte and the whole lock. A nested lease
    /// counts too, as it can outlast the one around it.
    fn lease_on(&self, unit: &LeaseUnit) -> io::Result<Option<(i64, ByteRange)>> {
        for depth in self.nesting.depth().into()..DEPTHS.end {
            let bytes = within(depth, &unit.bytes);
            if let Some(lease) = self.locks.find(&bytes)? {
                return Ok(Some((lease.start.max(bytes.start), lease)));
            }
        }
        Ok(None)
    }
}

/// GPUs that this process has taken.
pub struct Lease {
    locks: LockFile,
    record: i64,
    /// The environment variables that limit the program to the lease.
    pub env: [(&'static str, String); 3],
}

impl Lease {
    /// Makes the lease last as long as the job. Returns in a new process, which is to become the
    /// program.
    pub fn start_job(self) -> Result {
        let record = JobRecord { locks: &self.locks, number: self.record };
        keeper::start(&self.locks.file, |keepers| record.set(Field::Keepers, keepers))
            .map_err(failure)
    }
}

/// The leases that this process is inside. Each depth has its own locks, as a job's sub-jobs compete
/// only with each other.
pub struct Nesting {
    /// The ids, from the outermost lease to the innermost one that is still held.
    ids: Vec<i64>,
    /// Whether the environment names a lease that has ended.
    pub has_ended_lease: bool,
}

impl Nesting {
    pub fn current(env: &Env) -> Self {
        let list = env.text(IDS_VARIABLE).unwrap_or_default();
        let mut ids: Vec<i64> = split_list(&list).flat_map(str::parse).collect();
        let (locks, named) = (LockFile::existing(env), ids.len());
        let holds = |&id: &i64| {
            let record = locks.as_ref().map(|locks| JobRecord { locks, number: id >> 32 });
            HOLDERS.contains(&(id >> 32)) && record.and_then(JobRecord::id) == Some(id)
        };
        ids.truncate(ids.iter().rposition(holds).map_or(0, |innermost| innermost + 1));
        Self { has_ended_lease: ids.len() < named, ids }
    }

    fn depth(&self) -> u32 {
        self.ids.len() as u32
    }
}

/// Sleeps until another job releases a lock. The kernel wakes us, so waiting costs nothing.
struct LockWatcher {
    /// A second open file, as waiting through the one that holds our locks would change them.
    locks: Arc<LockFile>,
    /// The bytes for which a thread is waiting. One `fcntl` can wait for only one.
    watched: BTreeSet<i64>,
    sender: Sender<i64>,
    released: Receiver<i64>,
}

impl LockWatcher {
    fn new(locks: LockFile) -> Self {
        let (sender, released) = channel();
        Self { locks: locks.into(), watched: BTreeSet::new(), sender, released }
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
        let (locks, sender) = (self.locks.clone(), self.sender.clone());
        // The thread may outlast the wait, and must then not take the job's signals.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let thread = thread::Builder::new().stack_size(64 * 1024).spawn(move || {
            locks.wait_until_free(byte).unwrap_or_else(|_| thread::sleep(POLL_INTERVAL));
            let _ = sender.send(byte);
        });
        mask.thread_set_mask()?;
        thread?;
        self.watched.insert(byte);
        Ok(())
    }
}

fn failure(error: io::Error) -> Failure {
    Failure::new(format!("cannot take a lease: {error}"))
}
