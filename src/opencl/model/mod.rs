//! From what the drivers claim to what a program is shown. Only `attach.rs` reads files.

#![forbid(unsafe_code)]

mod attach;
mod claims;
mod code_object;
mod device;
mod duplicate;
mod evidence;
mod identify;
mod join;
mod location;
mod model_name;
mod naming;
mod view;

pub use attach::{attach, machine_with, read_model_names};
pub use claims::{DeviceClaims, DeviceType, PlatformClaims};
pub use code_object::Relabelling;
pub use device::Device;
pub use location::Location;
pub use naming::{HiddenOverride, Naming};
pub use view::{PlatformView, Position, View};
