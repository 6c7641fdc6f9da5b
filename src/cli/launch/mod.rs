//! `clsteer run`, `clsteer env` and logins: the environment that steers a program.
//!
//! [`launch_env`] builds it for [`run`] and [`env`]. [`login`] builds the smaller one of a login.

pub mod env;
mod extracted_library;
mod flatpak;
pub mod launch_env;
mod loader;
pub mod login;
pub mod not_applied;
pub mod run;
mod wrappers;
