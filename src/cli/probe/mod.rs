//! Finds out what the machine has. Drivers are loaded only in child processes.

pub mod apis;
pub mod child;
pub mod flags;
pub mod model_words;
pub mod privileges;
pub mod prober;
pub mod resolved;
pub mod scan;
pub mod shell_files;
pub mod sources;
pub mod stable_selector;
