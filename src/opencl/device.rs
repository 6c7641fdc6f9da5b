//! What a driver says about its platform and devices, true or not.

use serde::{Deserialize, Serialize};

use super::identify::{Location, MatchKey};
use crate::config::{Driver, Family, OpenClProperties, Properties};
use crate::gpu::{
    Board, Chip, Compat, Gpu, Isa, Kind, ModelName, PciAddress, PciId, RenderNode, Topology,
    UniqueId, Uuid, Vendor, names,
};
use crate::policy::{amd, intel, nvidia};
use crate::sys::text::hex;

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
    /// Devices of a later arrival are numbered after all earlier ones. A second loader in a
    /// process can bring new platforms, which must not take over an index that a rule has used.
    #[serde(skip)]
    pub arrival: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceType {
    #[default]
    Gpu,
    Accelerator,
    Cpu,
    Custom,
}

/// `None` stands for a query that the driver does not answer.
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

impl ReportedPlatform {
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

    /// An address that includes its domain.
    pub fn full_address(&self) -> Option<PciAddress> {
        self.pci_bus_info.or(self.nvidia_address)
    }

    /// Whether the board name is empty, or libpci's stand-in such as `Device 73ff`.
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

// What one OpenCL device is.

#[derive(Clone, Debug)]
pub struct Device {
    /// The position in the default order, before any rule.
    pub index: usize,
    /// Which of the machine's platforms it is on.
    pub platform: usize,
    /// Its position in its driver's list.
    pub ordinal: usize,
    pub reported: ReportedInfo,
    pub driver: Driver,
    pub location: Location,
    /// The ISA that one of AMD's runtimes really compiles for.
    pub compiles_for: Option<Isa>,
    pub properties: Properties,
}

/// What is true of every GPU that a device can be.
pub struct SharedProperties {
    chip: Option<&'static Chip>,
    kind: Option<Kind>,
    isa: Option<Isa>,
    pci_id: Option<PciId>,
    revision: Option<u8>,
    unique_id: Option<UniqueId>,
    render_node: Option<RenderNode>,
    numa_node: Option<u32>,
    compute_units: Option<u32>,
}

impl SharedProperties {
    pub fn of(gpus: &[&Gpu]) -> Self {
        fn shared<T: PartialEq>(gpus: &[&Gpu], fact: fn(&Gpu) -> Option<T>) -> Option<T> {
            let value = fact(gpus.first()?);
            if gpus.iter().all(|gpu| fact(gpu) == value) { value } else { None }
        }
        Self {
            chip: shared(gpus, |gpu| gpu.chip),
            kind: shared(gpus, |gpu| Some(gpu.kind)),
            isa: shared(gpus, |gpu| gpu.isa),
            pci_id: shared(gpus, |gpu| gpu.pci_id),
            revision: shared(gpus, |gpu| gpu.revision),
            unique_id: shared(gpus, |gpu| gpu.unique_id),
            render_node: shared(gpus, |gpu| gpu.render_node),
            numa_node: shared(gpus, |gpu| gpu.numa_node),
            compute_units: shared(gpus, |gpu| gpu.compute_units),
        }
    }
}

/// All that is known about a device, from its driver and from the kernel.
pub struct Findings<'a> {
    pub reported: &'a ReportedInfo,
    pub driver: &'a Driver,
    pub match_key: &'a MatchKey,
    pub location: &'a Location,
    pub kernel: &'a SharedProperties,
}

impl Findings<'_> {
    pub fn properties(&self, model_names: &[ModelName]) -> Properties {
        let Self { reported, match_key, kernel, .. } = *self;
        let mut properties = Properties {
            index: None,
            kind: self.kind(),
            vendor: reported.vendor_name(),
            name: Some(self.true_name()),
            model: None,
            isa: self.isa(),
            asked_isa: match_key.reported_isa,
            address: self.location.address(),
            pci_id: match_key.id.or(kernel.pci_id),
            uuid: self.uuid(),
            unique_id: kernel.unique_id,
            render_node: kernel.render_node,
            numa_node: kernel.numa_node,
            compute_units: self.compute_units(),
            memory: reported.memory,
            opencl: Some(OpenClProperties { driver: self.driver.clone(), is_duplicate: false }),
        };
        properties.model = model_name(reported, &properties, kernel.revision, model_names);
        properties
    }

    fn chip(&self) -> Option<&'static Chip> {
        self.match_key.chip.or(self.kernel.chip)
    }

    fn isa(&self) -> Option<Isa> {
        let MatchKey { reported_isa, named_isa, .. } = *self.match_key;
        // Without an override, AMD's runtime is right even where it differs from sysfs.
        if reported_isa.is_some() && reported_isa == named_isa {
            return reported_isa;
        }
        let by_chip = self.chip().and_then(|chip| chip.isa);
        self.kernel.isa.or(by_chip).or(named_isa)
    }

    /// A false name is an ISA and that ISA's features, as `gfx900:xnack-`.
    fn true_name(&self) -> String {
        match (self.isa(), self.match_key.reported_isa) {
            (Some(isa), Some(claimed)) if isa != claimed => {
                let mut name = isa.to_string();
                for feature in self.reported.name.split(':').filter(|part| isa.has_feature(part)) {
                    name += &format!(":{feature}");
                }
                name
            }
            _ => self.reported.name.clone(),
        }
    }

    fn uuid(&self) -> Option<Uuid> {
        match self.location {
            _ if self.reported.uuid.is_some() => self.reported.uuid,
            // This is the UUID that Mesa gives the same GPU.
            Location::Certain(address) if self.reported.is_by(Vendor::Amd) => {
                Some(Uuid(address.to_bytes()))
            }
            _ => None,
        }
    }

    fn compute_units(&self) -> Option<u32> {
        let units = self.kernel.compute_units.or(self.match_key.compute_units)?;
        self.chip().is_none_or(|chip| chip.can_have(units)).then_some(units)
    }

    fn kind(&self) -> Kind {
        match self.reported.device_type {
            DeviceType::Gpu => Kind::for_gpu(self.is_integrated()),
            DeviceType::Accelerator => Kind::Accelerator,
            DeviceType::Cpu => Kind::Cpu,
            DeviceType::Custom => Kind::Custom,
        }
    }

    fn is_integrated(&self) -> Option<bool> {
        let has_unified_memory = self.reported.unified_memory;
        if has_unified_memory == Some(true) {
            return Some(true);
        }
        let by_kernel = self.kernel.kind.and_then(Kind::is_integrated);
        // A denial counts for little: ROCm 6.1 and Clover deny it of an APU too.
        let by_denial = if self.driver.is(Family::Clover) { None } else { has_unified_memory };
        match Vendor::with_id(self.reported.vendor_id) {
            Some(Vendor::Amd) if self.isa().is_some_and(Isa::is_apu_only) => Some(true),
            Some(Vendor::Amd) => self.chip().map(|chip| chip.integrated).or(by_kernel),
            Some(Vendor::Nvidia) => Some(false),
            // Intel's own driver knows better than an address, which a virtual machine makes up.
            Some(Vendor::Intel) if self.driver.is(Family::Intel) => by_denial.or(by_kernel),
            Some(Vendor::Intel) => by_kernel.or(by_denial),
            _ => by_denial,
        }
    }
}

impl Device {
    /// The default order. Only between devices that nothing tells apart does it follow the driver.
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

    /// Whether the code that its driver builds runs on it.
    pub fn compat(&self) -> Option<Compat> {
        Some(self.compiles_for?.compat_with(self.properties.isa?))
    }

    /// The vendor's variables by which its driver chooses GPUs.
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

// The name that a device is sold under.

pub fn model_name(
    reported: &ReportedInfo,
    properties: &Properties,
    revision: Option<u8>,
    names: &[ModelName],
) -> Option<String> {
    // Other vendors' drivers call a device by its model.
    if !reported.is_by(Vendor::Amd) || !reported.is_card() {
        let name = reported.name.trim();
        return (!name.is_empty()).then(|| name.to_owned());
    }
    let id = properties.pci_id;
    let board = if reported.has_blank_board() { None } else { reported.board.as_deref() };
    let board = board.map(|board| board.trim().to_owned());
    let is_generic = board.as_deref() == Some(names::GENERIC);
    let best_first = [
        id.and_then(|id| Board::name_of(id, revision, properties.compute_units)),
        if is_generic { None } else { board.clone() },
        id.and_then(|id| names::board_name(names, id, revision)),
        // Mesa's name is the board's, then the chip and versions in brackets.
        reported.name.split_once(" (").map(|(name, _)| name.to_owned()),
        // Many APUs are sold under the generic name.
        if properties.kind == Kind::Integrated { board.clone() } else { None },
        id.and_then(|id| names::chip_name(names, id)),
        board,
    ];
    best_first.into_iter().flatten().next()
}
