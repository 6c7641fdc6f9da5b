//! All that the command prints.

pub mod container;
pub mod findings;
pub mod json;
pub mod leases;
pub mod observations;
pub mod output;
pub mod reach;
mod rows;
pub mod table;
pub mod variables;
pub mod warnings;
