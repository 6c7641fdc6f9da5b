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
pub mod layer;
mod patch;
mod placeholder;
mod registry;
mod served;
mod sorting;
mod start;
