//! Whether we are inside a lease. Each depth has its own locks, as a job's own sub-jobs compete only
//! with each other.

use clsteer::config::split_list;
use clsteer::host::Variables;

use super::record::{Field, Record};
use super::space::{HOLDERS, Space};

/// The records of the leases that a job is inside, from the outermost on.
pub const RECORDS_VARIABLE: &str = "CLSTEER_LEASE_RECORDS";

pub struct Nesting {
    /// Of the leases that still hold.
    pub records: Vec<i64>,
    /// The variables tell of a lease that has ended.
    pub is_outdated: bool,
}

impl Nesting {
    pub fn of(variables: &Variables) -> Self {
        let list = variables.text(RECORDS_VARIABLE).unwrap_or_default();
        let (space, mut records) = (Space::existing(variables), Vec::new());
        for text in split_list(&list) {
            let number = text.parse().ok().filter(|number| HOLDERS.contains(number));
            let record = space.as_ref().zip(number).map(|(space, number)| Record { space, number });
            match record.and_then(|record| record.get(Field::Demand).ok()?) {
                Some([_, depth]) if depth as usize == records.len() => records.extend(number),
                _ => return Self { records, is_outdated: true },
            }
        }
        Self { records, is_outdated: false }
    }

    pub fn depth(&self) -> u32 {
        self.records.len() as u32
    }
}
