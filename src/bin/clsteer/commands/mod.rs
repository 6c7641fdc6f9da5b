//! One module for each command. None imports another.

pub mod container;
pub mod doctor;
pub mod edit;
pub mod env;
pub mod install;
pub mod list;
pub mod manual;
pub mod probe;
pub mod report;
pub mod run;
pub mod service_start;
