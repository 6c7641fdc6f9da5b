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
#[cfg_attr(feature = "cli", derive(serde::Serialize, serde::Deserialize), serde(default))]
pub struct Machine {
    pub environment: DriverEnvironment,
    #[cfg_attr(feature = "cli", serde(rename = "platform", skip_serializing_if = "Vec::is_empty"))]
    pub platforms: Vec<PlatformClaims>,
    /// Its tables stand at the top level of a file, beside these.
    #[cfg_attr(feature = "cli", serde(skip))]
    pub hardware: Hardware,
    /// For each platform, or empty: devices of a later arrival are numbered after all earlier ones.
    #[cfg_attr(feature = "cli", serde(skip))]
    pub arrivals: Vec<usize>,
}
