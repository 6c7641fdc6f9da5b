//! What the processes of a job carry.
//!
//! A mark says what its job holds, so that the lease outlasts its locks. Those are lost if the job
//! closes its descriptors and its watcher is killed. Such a job is an orphan.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;

use super::record::{Field, Record};
use super::space::{DEPTHS, HOLDERS, Space};
use super::unit::Unit;
use crate::system::marks;

/// From the lowest bit on: a Bloom filter of the cards, the record, the depth and the space.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark(pub u64);

const RECORD_AT: u32 = 30;
const DEPTH_AT: u32 = RECORD_AT + HOLDERS.end.ilog2();
const SPACE_AT: u32 = DEPTH_AT + DEPTHS.end.ilog2();

/// Tells a space from one that `CLSTEER_LOCKS` names. No ordinary limit has such a number.
fn number_of(space: &Space) -> io::Result<u64> {
    const PRIME: u64 = 16381;
    let file = space.file.metadata()?;
    Ok(1 + file.ino().wrapping_add(file.dev() << 20) % PRIME)
}

fn bits_of(unit: &Unit) -> u64 {
    let hash = crc32fast::hash(&unit.card_number().to_le_bytes());
    [0, 10, 20].iter().fold(0, |bits, shift| bits | 1 << ((hash >> shift) % RECORD_AT))
}

impl Mark {
    /// Also notes it in the record.
    pub fn give(record: Record, depth: u32, units: &[Unit]) -> io::Result<Self> {
        let job = number_of(record.space)? << SPACE_AT
            | u64::from(depth) << DEPTH_AT
            | (record.number as u64) << RECORD_AT;
        let mark = units.iter().fold(job, |mark, unit| mark | bits_of(unit));
        record.set(Field::Mark, [(mark >> 32) as u32, mark as u32])?;
        Ok(Self(mark))
    }

    pub fn of(record: Record) -> io::Result<Option<Self>> {
        let halves = record.get(Field::Mark)?;
        Ok(halves.map(|[high, low]| Self(u64::from(high) << 32 | u64::from(low))))
    }

    /// Of the jobs that we can see, each with one of its processes.
    pub fn living(space: &Space) -> io::Result<BTreeMap<Self, u32>> {
        let ours = number_of(space)?;
        let mut all = BTreeMap::new();
        for process in marks::living(|mark| mark >> SPACE_AT == ours) {
            all.entry(Self(process.mark)).or_insert(process.id);
        }
        Ok(all)
    }

    /// Inside how many leases its job is.
    pub fn depth(self) -> u32 {
        ((self.0 >> DEPTH_AT) % DEPTHS.end as u64) as u32
    }

    /// `None` if the job has ended, or is an orphan.
    pub fn record(self, space: &Space) -> Option<Record<'_>> {
        let record = Record { space, number: (self.0 >> RECORD_AT) as i64 % HOLDERS.end };
        Self::of(record).is_ok_and(|found| found == Some(self)).then_some(record)
    }

    /// True for each unit that the job holds, and by chance for others.
    pub fn may_hold(self, unit: &Unit) -> bool {
        self.0 & bits_of(unit) == bits_of(unit)
    }
}
