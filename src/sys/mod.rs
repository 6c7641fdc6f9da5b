//! Access to the host process: its environment, files, loaded objects, locks and standard error.

pub mod dl;
pub mod env;
pub mod fs;
pub mod got;
pub mod logging;
pub mod process;
pub mod sync;
pub mod text;

pub use env::{Env, EnvDiff, XdgDir};
pub use process::Program;
