//! systemd's services: their settings, and the drop-in and the helper unit that steer one.

mod account;
pub mod devices;
pub mod drop_in;
mod environment_file;
mod name;
mod unit;

pub use account::Account;
pub use name::UnitName;
pub use unit::{Manager, Setting, Unit, Units, is_systemd_running};
