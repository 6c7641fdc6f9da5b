//! The process that we are a guest in: its variables, name, files, libraries and standard error.

pub mod file;
pub mod image;
pub mod messages;
mod program;
mod variables;

pub use program::Program;
pub use variables::Variables;
