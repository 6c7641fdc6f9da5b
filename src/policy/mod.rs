//! Decides which GPUs each API gets, and the environment variables that tell it so. It does no I/O.
//!
//! [`select::decide`] applies the rules to a list of GPUs or devices, for every API. [`Plan`] calls
//! it for the APIs other than OpenCL, [`Plan::env`] turns a plan into environment variables, and
//! [`login::Login`] picks those that are safe for a whole session.

pub mod amd;
pub mod env;
pub mod env_journal;
#[cfg(test)]
mod fixtures;
pub mod graphics;
pub mod intel;
pub mod job;
pub mod login;
pub mod machine;
pub mod nvidia;
pub mod plan;
pub mod select;

pub use amd::{AmdLists, IsaChange, RocrChanges};
pub use job::{Allocation, JobLimits, JobStatus};
pub use machine::{Machine, VisibleGpu};
pub use plan::Plan;
pub use select::{Candidate, RuntimeIndex, Selection, Verdict};
