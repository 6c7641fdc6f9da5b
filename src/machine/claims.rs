//! What a driver says about its platform and devices, true or not.

use super::{PciAddress, Topology, Uuid};

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "cli", derive(serde::Serialize, serde::Deserialize), serde(default))]
pub struct PlatformClaims {
    /// The driver's library, as it was opened.
    pub library: String,
    pub name: String,
    pub vendor: String,
    pub version: String,
    /// What the names of this platform's extension functions end in.
    pub suffix: String,
    #[cfg_attr(feature = "cli", serde(rename = "device", skip_serializing_if = "Vec::is_empty"))]
    pub devices: Vec<DeviceClaims>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "cli", serde(rename_all = "lowercase"))]
pub enum DeviceType {
    #[default]
    Gpu,
    Accelerator,
    Cpu,
    Custom,
}

/// `None` stands for a query that the driver does not answer.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "cli", derive(serde::Serialize, serde::Deserialize), serde(default))]
pub struct DeviceClaims {
    pub name: String,
    #[cfg_attr(feature = "cli", serde(rename = "type"))]
    pub device_type: DeviceType,
    pub vendor: String,
    pub vendor_id: u32,
    pub driver_version: String,
    pub compute_units: Option<u32>,
    pub memory: Option<u64>,
    pub unified_memory: Option<bool>,
    pub board: Option<String>,
    /// The PCI device id.
    pub pcie_id: Option<u16>,
    pub topology: Option<Topology>,
    /// From `cl_khr_pci_bus_info`.
    pub pci_bus_info: Option<PciAddress>,
    /// From `cl_nv_device_attribute_query`.
    pub nvidia_address: Option<PciAddress>,
    pub uuid: Option<Uuid>,
}

impl PlatformClaims {
    /// Whether any device can be a PCI card, so that sysfs is worth reading.
    pub fn has_cards(&self) -> bool {
        self.devices.iter().any(DeviceClaims::is_card)
    }
}

impl DeviceClaims {
    pub fn is_card(&self) -> bool {
        matches!(self.device_type, DeviceType::Gpu | DeviceType::Accelerator)
    }

    pub fn is_by(&self, vendor: u16) -> bool {
        self.vendor_id == u32::from(vendor)
    }

    /// Whether the board name is empty, or libpci's stand-in such as `Device 73ff`.
    pub fn has_blank_board(&self) -> bool {
        self.board.as_deref().map(str::trim).is_some_and(|board| {
            board.is_empty()
                || board.strip_prefix("Device ").and_then(crate::text::hex::<u16>).is_some()
        })
    }
}
