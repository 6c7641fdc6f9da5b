//! An OpenCL device: what its driver reports, which may be false, and what we have found it to be.

#![forbid(unsafe_code)]

use serde::{Deserialize, Serialize};

use super::join::Location;
use crate::config::{Driver, Family, Properties};
use crate::gpu::{Compat, Gpu, Isa, PciAddress, PciId, Topology, Uuid, Vendor};
use crate::policy::{amd, intel, nvidia};
use crate::sys::text::hex;

/// A device that has been matched to the machine's GPUs.
#[derive(Clone, Debug)]
pub struct Device {
    /// The position in the default order, before any rule.
    pub index: usize,
    /// The index of its platform.
    pub platform: usize,
    /// Its position in its driver's list.
    pub ordinal: usize,
    pub reported: ReportedInfo,
    pub driver: Driver,
    pub location: Location,
    /// The ISA that its driver compiles for, if that is one of AMD's.
    pub compiles_for: Option<Isa>,
    /// Its true properties, which selectors match against.
    pub properties: Properties,
}

impl Device {
    /// The sort key of the default order. The driver's own order only breaks ties.
    pub fn default_order(&self) -> impl Ord + '_ {
        // An unknown value comes after every known one.
        fn unknown_last<T>(value: Option<T>) -> (bool, Option<T>) {
            (value.is_none(), value)
        }
        (
            self.properties.kind,
            self.driver.rank(),
            unknown_last(self.properties.address),
            unknown_last(self.properties.uuid),
            self.driver.file_name(),
            &self.driver.library,
            self.platform,
            self.ordinal,
        )
    }

    /// Whether the ISA that its driver compiles for is compatible with the chip.
    pub fn compat(&self) -> Option<Compat> {
        Some(self.compiles_for?.compat_with(self.properties.isa?))
    }

    /// The environment variables by which its driver selects GPUs.
    pub fn visibility_masks(&self) -> &'static [&'static str] {
        match self.driver.family {
            Some(Family::Amd | Family::Rocm) => &amd::OPENCL_MASKS,
            Some(Family::AmdgpuPro) => &[amd::GPU_DEVICE_ORDINAL],
            Some(Family::Nvidia) => &[nvidia::CUDA_VISIBLE_DEVICES],
            Some(Family::Pocl) if self.reported.is_by(Vendor::Nvidia) => {
                &[nvidia::CUDA_VISIBLE_DEVICES]
            }
            Some(Family::Intel) => &[intel::ZE_AFFINITY_MASK],
            _ => &[],
        }
    }

    /// Whether nothing rules out that it is this GPU.
    pub fn may_be(&self, gpu: &Gpu) -> bool {
        let is_same_vendor = self.reported.vendor_id == u32::from(gpu.vendor_id);
        self.reported.is_card()
            && self.location.may_be(gpu.address)
            && (is_same_vendor || self.location != Location::Unknown)
    }
}

/// A driver's answers to `clGetPlatformInfo`, and its devices. Machine files store this.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ReportedPlatform {
    /// The driver's library, as it was opened.
    pub library: String,
    pub name: String,
    pub vendor: String,
    pub version: String,
    /// What the names of this platform's extension functions end in.
    pub suffix: String,
    #[serde(rename = "device", skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<ReportedInfo>,
    /// Devices of a later generation are numbered after all earlier ones. A second loader in a
    /// process can bring new platforms, which must not take over an index that a rule has used.
    #[serde(skip)]
    pub generation: usize,
}

/// `CL_DEVICE_TYPE`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceType {
    #[default]
    Gpu,
    Accelerator,
    Cpu,
    Custom,
}

/// A driver's answers to `clGetDeviceInfo`. `None` stands for a query that it does not answer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ReportedInfo {
    pub name: String,
    #[serde(rename = "type")]
    pub device_type: DeviceType,
    pub vendor: String,
    pub vendor_id: u32,
    pub driver_version: String,
    pub compute_units: Option<u32>,
    pub memory: Option<u64>,
    pub unified_memory: Option<bool>,
    /// `CL_DEVICE_BOARD_NAME_AMD`.
    pub board: Option<String>,
    /// The PCI device id.
    pub pcie_id: Option<u16>,
    /// `CL_DEVICE_TOPOLOGY_AMD`: a PCI address without its domain.
    pub topology: Option<Topology>,
    /// From `cl_khr_pci_bus_info`.
    pub pci_bus_info: Option<PciAddress>,
    /// From `cl_nv_device_attribute_query`.
    pub nvidia_address: Option<PciAddress>,
    pub uuid: Option<Uuid>,
}

impl ReportedPlatform {
    /// Identifies the platform's driver.
    pub fn driver(&self) -> Driver {
        let mut driver = Driver::for_platform(&self.library, &self.name);
        // Of AMD's two runtimes, only ROCm has HSA in its GPUs' driver version.
        let has_version = |device: &&ReportedInfo| !device.driver_version.is_empty();
        let card = self.devices.iter().filter(has_version).find(|device| device.is_card());
        if let (true, Some(card)) = (driver.is_amd(), card) {
            let is_rocm = card.driver_version.contains("HSA");
            driver.family = Some(if is_rocm { Family::Rocm } else { Family::AmdgpuPro });
        }
        driver
    }
}

impl ReportedInfo {
    /// Whether it can be a PCI device.
    pub fn is_card(&self) -> bool {
        matches!(self.device_type, DeviceType::Gpu | DeviceType::Accelerator)
    }

    pub fn is_by(&self, vendor: Vendor) -> bool {
        self.vendor_id == u32::from(vendor.id())
    }

    pub fn pci_id(&self) -> Option<PciId> {
        Some(PciId { vendor: self.vendor_id.try_into().ok()?, device: self.pcie_id? })
    }

    /// The PCI address, if the driver reports one with its domain.
    pub fn full_address(&self) -> Option<PciAddress> {
        self.pci_bus_info.or(self.nvidia_address)
    }

    /// Whether the board name is empty, or a placeholder from libpci such as `Device 73ff`.
    pub fn has_blank_board(&self) -> bool {
        let Some(board) = self.board.as_deref().map(str::trim) else { return false };
        board.is_empty() || board.strip_prefix("Device ").and_then(hex::<u16>).is_some()
    }

    /// The name of a vendor that we know, or else the driver's string in lower case.
    pub fn vendor_name(&self) -> Option<String> {
        let text = self.vendor.trim().to_lowercase();
        let (by_id, by_text) = (Vendor::with_id(self.vendor_id), Vendor::described_as(&text));
        // PoCL gives Intel's id to AMD's processors.
        let known = if self.is_card() { by_id.or(by_text) } else { by_text.or(by_id) };
        match known {
            Some(vendor) => Some(vendor.name().to_owned()),
            None if text.is_empty() => None,
            None => Some(text),
        }
    }
}
