//! From a [`Machine`] and the rules to a [`Plan`], and from a plan to the vendors' variables.
//!
//! All of it is pure. The library and the command share it, so what `clsteer list` shows is what
//! programs get.

#![forbid(unsafe_code)]

mod amd_lists;
mod amd_rules;
mod amd_start;
mod apis;
mod bound;
mod candidate;
mod container;
pub mod cuda;
mod decide;
mod environment;
pub mod exported;
mod gpus;
pub mod graphics;
pub mod hip;
pub mod job;
pub mod level_zero;
pub mod login;
mod machine;
pub mod rocr;
mod seen;
#[cfg(test)]
mod tests;
mod variables;
mod verdict;
pub mod vulkan;

pub use amd_lists::AmdLists;
pub use amd_start::{AmdStart, IsaChange};
pub use apis::Plan;
pub use bound::{Bound, Grant, Place};
pub use candidate::{Candidate, Slot};
pub use container::Container;
pub use decide::{Selection, decide};
pub use environment::{drivers_variables, is_drivers_variable};
pub use machine::Machine;
pub use seen::Seen;
pub use verdict::Verdict;
