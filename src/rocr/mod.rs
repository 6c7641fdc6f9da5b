//! Hooks in ROCR, AMD's runtime, that give each GPU its own override and skip GPUs.

pub mod hip;
pub mod hooks;
pub mod startup;
pub mod tool;
