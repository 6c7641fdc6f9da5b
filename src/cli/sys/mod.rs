//! What the command needs of the operating system.

pub mod embedded;
pub mod fs;
pub mod key_file;
pub mod libraries;
pub mod output;
pub mod process;
pub mod unit_name;
pub mod users;
