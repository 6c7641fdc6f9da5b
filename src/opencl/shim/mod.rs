//! The part that runs inside a host program: the ICD, the layer and the hooks.
//! `docs/architecture.md` has the mechanism and the start-up sequence, and `docs/loaders.md` the traps.

mod adopted;
mod adoption;
mod answers;
mod caller;
mod context;
pub mod copies;
mod devices;
mod extensions;
mod hooks;
pub mod icd;
pub mod layer;
mod layer_chain;
mod layer_request;
mod layer_table;
mod placeholder;
mod platform_list;
mod presumed;
mod registry;
mod served;
mod snapshot;
mod sorting;
mod start;
mod tables;
