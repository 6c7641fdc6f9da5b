//! Inside AMD's runtime: this does what no variable can. It gives each GPU its own override, and
//! makes the runtime pass over skipped GPUs. `docs/architecture.md` has the mechanism and its reasons.

mod agent_list;
pub mod agents;
mod hip;
mod hooks;
mod install;
mod start;
pub mod tool;

pub use install::{Outcome, has_node_overrides, install};
pub use start::machine_at_start;
