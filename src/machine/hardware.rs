//! What the kernel and the system's id files know about GPUs.

use super::{PciAddress, PciId, UniqueId};

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "cli", derive(serde::Serialize, serde::Deserialize), serde(default))]
pub struct Hardware {
    /// The nodes that this process can read, in node order.
    #[cfg_attr(feature = "cli", serde(skip_serializing_if = "Vec::is_empty"))]
    pub kfd: Vec<KfdNode>,
    /// Display controllers and accelerators, in address order.
    #[cfg_attr(feature = "cli", serde(skip_serializing_if = "Vec::is_empty"))]
    pub pci: Vec<PciDevice>,
    /// PCI devices whose files cannot be read, so that any of them may be a GPU.
    #[cfg_attr(feature = "cli", serde(skip_serializing_if = "Vec::is_empty"))]
    pub unreadable: Vec<PciAddress>,
    /// Empty unless a model name is needed.
    #[cfg_attr(feature = "cli", serde(rename = "model", skip_serializing_if = "Vec::is_empty"))]
    pub models: Vec<ModelName>,
}

/// A node of AMD's compute driver. A CPU node has only its number.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "cli", derive(serde::Serialize, serde::Deserialize), serde(default))]
pub struct KfdNode {
    pub node: u32,
    /// On a partitioned GPU the function is the partition.
    pub address: Option<PciAddress>,
    pub id: Option<PciId>,
    pub gfx_target_version: Option<u32>,
    pub compute_units: Option<u32>,
    pub unique_id: Option<UniqueId>,
    pub render_minor: Option<u32>,
}

#[derive(Clone, Debug)]
#[cfg_attr(feature = "cli", derive(serde::Serialize, serde::Deserialize))]
pub struct PciDevice {
    pub address: PciAddress,
    pub id: PciId,
    pub revision: Option<u8>,
    pub vram: Option<u64>,
    /// What amdgpu's `board_info` and sensors suggest.
    pub integrated: Option<bool>,
}

/// A line of `amdgpu.ids`, which has a revision, or of `pci.ids`, which has none.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "cli", derive(serde::Serialize, serde::Deserialize))]
pub struct ModelName {
    pub id: PciId,
    pub revision: Option<u8>,
    pub name: String,
}
