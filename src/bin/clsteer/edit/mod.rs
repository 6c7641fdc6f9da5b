//! Edits config files.

pub mod app_blocks;
mod document;
mod file;
pub mod program_names;
mod readers;

pub use document::{Change, Edit, TargetApp, apply};
pub use file::{clear, file_to_edit, preview, rewrite};
pub use readers::closed_to_other_users;
