//! clsteer as users run it: under real loaders, in child processes, with private directories.

mod bed;
#[path = "../stage/mod.rs"]
mod stage;

mod configuration;
mod hiding;
mod names;
mod packaging;
mod programs;

mod discovery;
mod host;
mod icd2;
mod late_devices;
mod linked_in;
mod matrix;
mod platforms;
mod traps;

mod identity;
mod mistakes;
mod pins;
mod properties;
mod released;
mod selectors;

mod exports;
mod faults;
mod imports;

mod command;
mod vulkan;

mod amd;
