//! Decides which GPUs each API gets, and the environment variables that say so. It does no I/O.

pub mod amd;
pub mod env;
pub mod env_journal;
pub mod graphics;
pub mod intel;
pub mod job;
pub mod login;
pub mod machine;
pub mod nvidia;
pub mod plan;
pub mod select;
#[cfg(test)]
mod tests;

pub use amd::{AmdLists, IsaChange, RocrChanges};
pub use job::{Allocation, JobLimits, JobStatus};
pub use machine::{Machine, VisibleGpu};
pub use plan::Plan;
pub use select::{Candidate, RuntimeIndex, Selection, Verdict};
