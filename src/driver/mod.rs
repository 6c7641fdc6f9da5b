//! Finds drivers, opens them and reads what they claim.

mod claims;
mod library;
mod loader;
mod platform;
pub mod registration;

pub use claims::{DeviceList, Listed};
pub use library::{DriverLibrary, Refusal, SONAME, is_clsteer};
pub use loader::Loader;
pub use platform::{Calls, Platform};
pub use registration::Registration;
