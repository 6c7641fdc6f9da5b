//! The part that runs inside a host program: the ICD, the layer and the hooks.
//! `docs/architecture.md` explains the mechanism, and `docs/loaders.md` the traps.

mod answers;
mod caller;
mod context;
pub mod copies;
mod environ;
mod extensions;
mod hooks;
pub mod icd;
mod icd2;
mod known;
pub mod layer;
mod lock;
mod patch;
mod placeholder;
mod registry;
mod served;
mod snapshot;
mod sorting;
mod start;
