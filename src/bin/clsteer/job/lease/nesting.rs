//! Whether we are inside a lease. Each depth has its own locks, as a job's own sub-jobs compete only
//! with each other.

use clsteer::config::split_list;
use clsteer::host::Variables;

use super::mark::Mark;
use super::space::Space;

/// The marks of the leases that a job is inside, from the outermost on.
pub const MARKS_VARIABLE: &str = "CLSTEER_LEASE_MARKS";

pub struct Nesting {
    /// Up to the innermost lease that still holds.
    pub(super) marks: Vec<Mark>,
    /// The variables tell of a lease that has ended.
    pub is_outdated: bool,
}

impl Nesting {
    pub fn of(variables: &Variables) -> Self {
        let list = variables.text(MARKS_VARIABLE).unwrap_or_default();
        let mut marks: Vec<Mark> = split_list(&list).flat_map(str::parse).map(Mark).collect();
        let (space, told) = (Space::existing(variables), marks.len());
        let holds = |mark: &Mark| {
            space.as_ref().is_some_and(|space| {
                mark.record(space).is_some()
                    || Mark::living(space).is_ok_and(|living| living.contains_key(mark))
            })
        };
        marks.truncate(marks.iter().rposition(holds).map_or(0, |innermost| innermost + 1));
        Self { is_outdated: marks.len() < told, marks }
    }

    pub fn depth(&self) -> u32 {
        self.marks.last().map_or(0, |mark| mark.depth() + 1)
    }
}
