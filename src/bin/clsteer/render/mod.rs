//! All that the command prints.

mod apis;
pub mod container;
pub mod findings;
pub mod json;
pub mod leases;
pub mod output;
pub mod reach;
pub mod table;
pub mod variables;
pub mod warnings;
