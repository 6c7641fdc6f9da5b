//! The machine's GPUs as the kernel reports them, with no driver loaded.
//!
//! [`Hardware`] is what sysfs and procfs say. [`Gpu::all`] merges its KFD nodes, PCI devices and
//! NVIDIA entries by PCI address.

pub mod chips;
pub mod ids;
pub mod isa;
pub mod names;
pub mod sysfs;

pub use chips::{Board, Chip};
pub use ids::{PciAddress, PciId, RenderNode, Topology, UniqueId, Uuid, Vendor};
pub use isa::{Compat, Isa, Needs};
pub use sysfs::{Access, Detail, Hardware, KfdNode, ModelName, SystemRoot};

use std::collections::BTreeMap;

use sysfs::{NvidiaGpu, PciDevice};

/// A GPU, or one partition of it. `None` stands for what the kernel does not tell.
#[derive(Clone, Debug)]
pub struct Gpu {
    pub address: PciAddress,
    pub vendor_id: u16,
    pub pci_id: Option<PciId>,
    /// The PCI revision, for AMD's GPUs only.
    pub revision: Option<u8>,
    pub chip: Option<&'static Chip>,
    pub kind: Kind,
    pub model: Option<String>,
    pub isa: Option<Isa>,
    pub compute_units: Option<u32>,
    /// The whole card's memory in bytes, even for a partition. For AMD's GPUs only.
    pub vram: Option<u64>,
    pub kernel_driver: Option<String>,
    pub render_node: Option<RenderNode>,
    pub numa_node: Option<u32>,
    /// The number of its directory in KFD's topology.
    pub kfd_node: Option<u32>,
    pub unique_id: Option<UniqueId>,
    /// NVIDIA's UUID. An AMD GPU has a [`Self::unique_id`] instead.
    pub uuid: Option<Uuid>,
    pub access: Option<Access>,
}

impl Gpu {
    /// All GPUs, in the default order: by kind, and then by address.
    pub fn all(hardware: &Hardware) -> Vec<Self> {
        let mut found: BTreeMap<PciAddress, KernelEntries> = BTreeMap::new();
        for device in hardware.pci.iter().filter(|device| is_gpu(device)) {
            found.entry(device.address).or_default().pci = Some(device);
        }
        for node in &hardware.kfd {
            let Some(address) = node.address else { continue };
            // Only a card's first partition has a PCI directory.
            let card = found.get(&address.first_function()).and_then(|first| first.pci);
            // Nothing says that there is a GPU behind a node with no ids, which the kernel gives as 0.
            if card.is_none()
                && node.id.is_none_or(|id| id.vendor == 0)
                && !found.contains_key(&address)
            {
                continue;
            }
            let entries = found.entry(address).or_default();
            entries.pci = entries.pci.or(card);
            entries.node.get_or_insert(node);
        }
        for gpu in &hardware.nvidia {
            found.entry(gpu.address).or_default().nvidia = Some(gpu);
        }
        let merge = |(address, entries)| Self::merge(address, entries, hardware);
        let mut gpus: Vec<Self> = found.into_iter().map(merge).collect();
        gpus.sort_by_key(|gpu| gpu.kind);
        gpus
    }

    fn merge(address: PciAddress, entries: KernelEntries, hardware: &Hardware) -> Self {
        let KernelEntries { pci, node, nvidia } = entries;
        let pci_id = pci.map(|pci| pci.id).or(node.and_then(|node| node.id));
        let vendor_without_pci = if nvidia.is_some() { Vendor::Nvidia } else { Vendor::Amd };
        let chip = pci_id.and_then(Chip::with_id);
        let mut gpu = Self {
            address,
            vendor_id: pci_id.map_or(vendor_without_pci.id(), |id| id.vendor),
            pci_id,
            revision: pci.and_then(|pci| pci.revision),
            chip,
            kind: Kind::Gpu,
            model: None,
            isa: isa(chip, node),
            compute_units: node
                .and_then(|node| node.compute_units)
                .filter(|&units| chip.is_none_or(|chip| chip.can_have(units))),
            vram: pci.and_then(|pci| pci.vram),
            kernel_driver: pci.and_then(|pci| pci.kernel_driver.clone()),
            render_node: node.map_or(pci.and_then(|pci| pci.render_node), |node| node.render_node),
            numa_node: pci.and_then(|pci| pci.numa_node),
            kfd_node: node.map(|node| node.node),
            unique_id: node.and_then(|node| node.unique_id),
            uuid: nvidia.and_then(|nvidia| nvidia.uuid),
            access: access(entries, hardware),
        };
        gpu.kind = gpu.find_kind(pci);
        gpu.model = nvidia.and_then(|nvidia| nvidia.model.clone());
        if gpu.model.is_none() {
            gpu.model = gpu.find_model(&hardware.models);
        }
        gpu
    }

    pub fn vendor(&self) -> Option<Vendor> {
        Vendor::with_id(self.vendor_id)
    }

    /// Whether it is AMD's, NVIDIA's or Intel's. Other vendors' PCI devices are mostly a server's
    /// management chip or a guest's display.
    pub fn has_compute_vendor(&self) -> bool {
        matches!(self.vendor(), Some(Vendor::Amd | Vendor::Nvidia | Vendor::Intel))
    }

    /// Whether NVIDIA's own driver runs it, as opposed to nouveau or none.
    pub fn has_nvidia_driver(&self) -> bool {
        self.kernel_driver.as_deref() == Some("nvidia") || self.uuid.is_some()
    }

    /// Whether this process was given the GPU: no container or device cgroup withholds it.
    pub fn is_available(&self) -> bool {
        !matches!(self.access, Some(Access::Missing | Access::Withheld))
    }

    /// Whether it shares its card with another of the machine's GPUs.
    pub fn is_partition(&self, all: &[Self]) -> bool {
        let card = self.address.first_function();
        all.iter()
            .any(|other| other.address != self.address && other.address.first_function() == card)
    }

    /// The `GPU-…` id that rocminfo or nvidia-smi prints.
    pub fn printed_id(&self) -> Option<String> {
        match (self.unique_id, self.uuid) {
            (Some(id), _) => Some(format!("GPU-{id}")),
            (None, Some(uuid)) => Some(format!("GPU-{uuid}")),
            (None, None) => None,
        }
    }

    fn find_kind(&self, pci: Option<&PciDevice>) -> Kind {
        match self.vendor() {
            Some(Vendor::Amd) if self.isa.is_some_and(Isa::is_apu_only) => Kind::Integrated,
            Some(Vendor::Amd) => {
                let by_sensors = pci.and_then(|pci| pci.integrated);
                Kind::for_gpu(self.chip.map(|chip| chip.integrated).or(by_sensors))
            }
            Some(Vendor::Nvidia) => Kind::Discrete,
            Some(Vendor::Intel) => self.intel_kind(),
            _ if pci.is_some_and(|pci| pci.accelerator) => Kind::Accelerator,
            _ => Kind::Gpu,
        }
    }

    /// The kind of an Intel GPU. The integrated one is always device 2 of the root bus. But in a
    /// virtual machine a card can be on the root bus too, so the ids of Arc A, Arc B and Max cards
    /// come first.
    fn intel_kind(&self) -> Kind {
        let device_id = self.pci_id.map_or(0, |id| id.device);
        if matches!(device_id, 0x5690..=0x56ff | 0xe200..=0xe2ff | 0x0bd0..=0x0bdf) {
            return Kind::Discrete;
        }
        match (self.address.topology.bus, self.address.topology.device) {
            (0, 2) => Kind::Integrated,
            (0, _) => Kind::Gpu,
            _ => Kind::Discrete,
        }
    }

    fn find_model(&self, names: &[ModelName]) -> Option<String> {
        let id = self.pci_id?;
        // `pci.ids` has a code name for an APU, or the model of one of its variants.
        let is_amds_apu = self.kind == Kind::Integrated && id.is_by(Vendor::Amd);
        let as_amds_drivers_do = |name| if is_amds_apu { names::GENERIC.into() } else { name };
        Board::name_for(id, self.revision, self.compute_units)
            .or_else(|| names::board_name(names, id, self.revision))
            .or_else(|| names::chip_name(names, id).map(as_amds_drivers_do))
    }
}

/// What sort of device something is. The variants are in the default order of devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Discrete,
    /// A GPU that shows no sign of being discrete or integrated.
    #[default]
    Gpu,
    Integrated,
    Accelerator,
    Cpu,
    Custom,
}

impl Kind {
    pub fn for_gpu(is_integrated: Option<bool>) -> Self {
        match is_integrated {
            Some(true) => Self::Integrated,
            Some(false) => Self::Discrete,
            None => Self::Gpu,
        }
    }

    pub fn is_gpu(self) -> bool {
        matches!(self, Self::Discrete | Self::Gpu | Self::Integrated)
    }

    /// Whether it can be a PCI device.
    pub fn is_card(self) -> bool {
        self.is_gpu() || self == Self::Accelerator
    }

    /// Whether it is an integrated GPU; `None` for a GPU that may be either.
    pub fn is_integrated(self) -> Option<bool> {
        (self != Self::Gpu).then_some(self == Self::Integrated)
    }
}

pub fn addresses(gpus: &[&Gpu]) -> Vec<PciAddress> {
    gpus.iter().map(|gpu| gpu.address).collect()
}

/// The entries of [`Hardware`] at one PCI address.
#[derive(Clone, Copy, Default)]
struct KernelEntries<'a> {
    pci: Option<&'a PciDevice>,
    node: Option<&'a KfdNode>,
    nvidia: Option<&'a NvidiaGpu>,
}

fn is_gpu(device: &PciDevice) -> bool {
    // AMD's Instinct cards are accelerators by class too. Intel's only ones are NPUs.
    let is_npu = device.accelerator && device.id.is_by(Vendor::Intel);
    // These drivers keep a card for a virtual machine. Its vendor's own form is like `xe-vfio-pci`.
    let is_passed_through = device.kernel_driver.as_deref().is_some_and(|driver| {
        driver.replace('_', "-").ends_with("vfio-pci") || matches!(driver, "pci-stub" | "pciback")
    });
    !is_npu && !is_passed_through
}

/// The native ISA. Up to gfx10 the PCI id takes precedence over KFD, as it does in AMD's runtime.
fn isa(chip: Option<&Chip>, node: Option<&KfdNode>) -> Option<Isa> {
    let by_id = chip.and_then(|chip| chip.isa);
    let by_kernel = node.and_then(|node| Isa::from_target_version(node.gfx_target_version?));
    match by_id {
        Some(isa) if isa.major <= 10 => Some(isa),
        _ => by_kernel.or(by_id),
    }
}

/// This process's access to the device file that the GPU's compute driver opens.
fn access(entries: KernelEntries, hardware: &Hardware) -> Option<Access> {
    if let Some(node) = entries.node {
        return node.access;
    }
    if let Some(nvidia) = entries.nvidia {
        return nvidia.access;
    }
    let pci = entries.pci?;
    if pci.kernel_driver.as_deref() != Some("nvidia") {
        return pci.access;
    }
    // A container gets the entries of only its own GPUs.
    (!hardware.nvidia.is_empty()).then_some(Access::Missing)
}
