//! Steers systemd's services.

pub mod devices;
pub mod drop_in;
pub mod helper;
pub mod install;
pub mod launcher;
pub mod services;
pub mod unit;
pub mod user_managers;
