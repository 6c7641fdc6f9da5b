//! Plans the steps of `install` and `uninstall`.
//!
//! Each looks at what is there and plans the steps that are still missing, so a second run
//! completes one that was killed. After every step, each driver is loaded by the loader or by us.

mod carrying_out;
pub mod flatpak;
mod getting_ahead;
mod layout;
mod lease_space;
mod libraries;
mod logins;
mod own_files;
mod record;
mod registering;
pub mod services;
pub mod setting_up;
mod step;
mod system_files;
pub mod taking_down;
mod texts;
mod unrecorded;
mod user_managers;
mod vendors;
mod zprofile;

use std::path::Path;

use clsteer::host::Variables;

use crate::failure::Result;
pub use carrying_out::Installer;
pub use layout::{Layout, installed_stub};
pub use logins::Reach;
pub use registering::register_driver;
pub use step::Step;

/// Follows an edit of a config file, for all that keep a copy of the rules or of their result.
pub fn pass_on_edit(edited: &Path, variables: &Variables) -> Result {
    user_managers::renew(edited, variables);
    flatpak::pass_on_rules(edited)
}
