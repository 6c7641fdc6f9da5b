//! `clsteer run`, `clsteer env` and logins: the environment that steers a program.

pub mod env;
pub mod extracted_library;
mod flatpak;
pub mod launch_env;
pub mod loader;
pub mod login;
pub mod not_applied;
pub mod run;
