//! systemd's services, and the drop-in that steers one.
//!
//! Units are read from their files. That needs no running systemd, and tells each setting's line.

mod account;
pub mod drop_in;
mod environment_file;
mod name;
mod obstacles;
mod unit;
mod units;

pub use account::Account;
pub use name::UnitName;
pub use unit::{Manager, Setting, Unit};
pub use units::Units;
