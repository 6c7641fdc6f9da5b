//! What a job says about itself, in the locks of one region.
//!
//! The first half of the region has the bytes of the GPUs that it holds or waits for. The second has
//! its fields. A field is two numbers: how far one lock reaches to either side of a middle byte.

use std::io;
use std::time::SystemTime;

use super::space::{Space, overlap, within};
use super::unit::{UNIT_BYTES, Unit};
use crate::system::byte_locks::Bytes;
use crate::system::{processes, users};

#[derive(Clone, Copy)]
pub enum Field {
    /// How many GPUs, and inside how many leases. Whoever locks this has the record.
    Demand,
    /// The user, and the time in seconds since 1970.
    UserAndStart,
    /// The process of `run`, and the namespace in which it has that id.
    Process,
    /// The time by which a waiter will have renewed this, unless it is stopped.
    Deadline,
    /// The ids of a holder's two keepers. Release 0.3 has another use for field 4.
    Keepers = 5,
}

#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub space: &'a Space,
    pub number: i64,
}

pub fn now() -> u32 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as u32
}

impl<'a> Record<'a> {
    /// Takes the first of these records that is free, for this process.
    pub fn take(
        space: &'a Space,
        numbers: impl Iterator<Item = i64>,
        demand: [u32; 2],
    ) -> io::Result<Self> {
        for record in numbers.map(|number| Self { space, number }) {
            if space.try_lock(&record.extent(Field::Demand, demand))? {
                record.set(Field::UserAndStart, [users::own_id(), now()])?;
                record.set(Field::Process, [std::process::id(), processes::own_namespace()])?;
                return Ok(record);
            }
        }
        Err(io::Error::other("another program has locked the whole file"))
    }

    /// Tells this job from others that had the record before. `None` if it has ended.
    pub fn id(self) -> Option<i64> {
        let [_, start] = self.get(Field::UserAndStart).ok()??;
        Some(self.number << 32 | i64::from(start))
    }

    /// The process of `run`, if it is in our namespace.
    pub fn process(self) -> Option<u32> {
        let [process, namespace] = self.get(Field::Process).ok()??;
        (namespace == processes::own_namespace()).then_some(process)
    }

    /// This is locked for as long as the record has a job.
    pub fn sign_of_life(self) -> i64 {
        self.middle(Field::Demand)
    }

    fn middle(self, field: Field) -> i64 {
        within(self.number, &UNIT_BYTES).end + ((field as i64 + 1) << 34)
    }

    fn extent(self, field: Field, [before, after]: [u32; 2]) -> Bytes {
        self.middle(field) - i64::from(before)..self.middle(field) + 1 + i64::from(after)
    }

    /// Its numbers can only grow.
    pub fn set(self, field: Field, values: [u32; 2]) -> io::Result<()> {
        self.space.try_lock(&self.extent(field, values)).map(drop)
    }

    pub fn get(self, field: Field) -> io::Result<Option<[u32; 2]>> {
        let middle = self.middle(field);
        let found = self.space.find(&(middle..middle + 1))?;
        Ok(found.map(|lock| [middle - lock.start, lock.end - middle - 1].map(|value| value as u32)))
    }

    pub fn set_units(self, units: &[Unit]) -> io::Result<()> {
        self.space.unlock(&within(self.number, &UNIT_BYTES))?;
        // Each call walks through all locks, so neighbours go in one.
        let mut runs: Vec<Bytes> = units.iter().map(|unit| unit.bytes.clone()).collect();
        runs.sort_by_key(|run| run.start);
        runs.dedup_by(|next, run| {
            let touches = next.start <= run.end;
            if touches {
                run.end = run.end.max(next.end);
            }
            touches
        });
        runs.iter().try_for_each(|run| self.space.try_lock(&within(self.number, run)).map(drop))
    }

    /// For each of `units`, whether the record names it.
    pub fn names<'u>(self, units: impl Iterator<Item = &'u Unit>) -> io::Result<Vec<bool>> {
        let (mut locks, mut named) = (Vec::new(), Vec::new());
        for bytes in units.map(|unit| within(self.number, &unit.bytes)) {
            let is_known = |locks: &[Bytes]| locks.iter().any(|lock| overlap(lock, &bytes));
            if !is_known(&locks) {
                locks.extend(self.space.find(&bytes)?);
            }
            named.push(is_known(&locks));
        }
        Ok(named)
    }
}
