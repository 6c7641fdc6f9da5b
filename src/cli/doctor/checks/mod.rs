//! The checks, each a pure function from a subject to findings.

pub mod drivers;
pub mod gpus;
pub mod installation;
pub mod launchers;
pub mod masks;
pub mod overrides;
pub mod programs;
pub mod rules;
