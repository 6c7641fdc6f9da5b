//! Plans the steps of `install` and `uninstall`.
//!
//! Each looks at what is there and plans the steps that are still missing, so a second run
//! completes one that was killed. After every step, each driver is loaded by the loader or by us.

mod carrying_out;
mod getting_ahead;
mod layout;
mod libraries;
mod other_apis;
mod own_files;
mod record;
mod registering;
pub mod setting_up;
mod step;
mod system_files;
pub mod taking_down;
mod unrecorded;
mod vendors;

pub use carrying_out::Installer;
pub use layout::Layout;
pub use step::Step;
