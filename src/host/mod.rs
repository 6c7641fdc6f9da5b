//! The process that we are a guest in: its variables, name, files, libraries and standard error.

pub mod environ;
pub mod file;
pub mod flatpak;
pub mod image;
pub mod imports;
pub(crate) mod latest;
pub mod library;
pub mod lock;
pub mod memory;
pub mod messages;
mod process;
mod program;
pub mod text;
mod variables;

pub use process::boot_id;
pub use program::Program;
pub use variables::{Changes, Variables};
