//! Plain facts about one machine: what its drivers claim and what its kernel knows.
//!
//! These types are also the machine file (`docs/machine-files.md`). Stored files must keep
//! opening, so a field may be added but never renamed.

#![forbid(unsafe_code)]

mod claims;
mod environment;
mod hardware;
mod ids;
mod isa;

pub use claims::{DeviceClaims, DeviceType, PlatformClaims};
pub use environment::DriverEnvironment;
pub use hardware::{Hardware, KfdNode, ModelName, PciDevice};
pub use ids::{AMD, INTEL, NVIDIA, PciAddress, PciId, Topology, UniqueId, Uuid};
pub use isa::Isa;

#[derive(Clone, Debug, Default)]
pub struct Machine {
    pub environment: DriverEnvironment,
    pub platforms: Vec<PlatformClaims>,
    pub hardware: Hardware,
}
