//! Steers systemd's services, and keeps the users' managers up to date with the rules.
//!
//! `install --service` gives a unit a [`drop_in`], which pulls in a [`helper`] unit before each
//! start. That writes the unit's environment file, with the variables that [`service_env`] chooses.

pub mod devices;
pub mod drop_in;
mod env_file;
pub mod helper;
pub mod install;
pub mod launcher;
pub mod service_env;
pub mod services;
pub mod unit;
pub mod user_managers;
