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
mod vendors;
mod zprofile;

pub use carrying_out::Installer;
pub use layout::{Layout, installed_stub};
pub use logins::Reach;
pub use registering::register_driver;
pub use step::Step;
