//! The OpenCL ICD and layer.

pub mod code_object;
pub mod device;
pub mod device_info;
pub mod ffi;
pub mod hooks;
pub mod icd;
pub mod identify;
pub mod layer;
pub mod loader;
pub mod patch;
pub mod platforms;
pub mod state;
pub mod vendors;
pub mod view;

pub use code_object::Relabelling;
pub use device::{Device, DeviceType, ReportedInfo, ReportedPlatform};
pub use identify::Location;
pub use view::View;
