//! What one OpenCL device is.

use super::claims::{DeviceClaims, DeviceType};
use super::evidence::Evidence;
use super::location::Location;
use super::model_name::model_name;
use crate::config::{Driver, Facts, Family, OpenClFacts};
use crate::inventory::{
    Chip, Fit, Gpu, Isa, Kind, ModelName, PciId, RenderNode, UniqueId, Uuid, Vendor,
};
use crate::plan::{cuda, level_zero, rocr};

#[derive(Clone, Debug)]
pub struct Device {
    /// The position in the default order, before any rule.
    pub index: usize,
    /// Which of the machine's platforms it is on.
    pub platform: usize,
    /// Its position in its driver's list.
    pub ordinal: usize,
    pub claims: DeviceClaims,
    pub driver: Driver,
    pub location: Location,
    /// The ISA that one of AMD's runtimes really compiles for.
    pub compiles_for: Option<Isa>,
    pub facts: Facts,
}

/// What is true of every GPU that a device can be.
pub(super) struct SharedFacts {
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

impl SharedFacts {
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
pub(super) struct Findings<'a> {
    pub claims: &'a DeviceClaims,
    pub driver: &'a Driver,
    pub evidence: &'a Evidence,
    pub location: &'a Location,
    pub kernel: &'a SharedFacts,
}

impl Findings<'_> {
    pub fn facts(&self, model_names: &[ModelName]) -> Facts {
        let Self { claims, evidence, kernel, .. } = *self;
        let mut facts = Facts {
            index: None,
            kind: self.kind(),
            vendor: claims.vendor_name(),
            name: Some(self.true_name()),
            model: None,
            isa: self.isa(),
            asked_isa: evidence.claimed_isa,
            address: self.location.address(),
            pci_id: evidence.id.or(kernel.pci_id),
            uuid: self.uuid(),
            unique_id: kernel.unique_id,
            render_node: kernel.render_node,
            numa_node: kernel.numa_node,
            compute_units: self.compute_units(),
            memory: claims.memory,
            opencl: Some(OpenClFacts { driver: self.driver.clone(), is_duplicate: false }),
        };
        facts.model = model_name(claims, &facts, kernel.revision, model_names);
        facts
    }

    fn chip(&self) -> Option<&'static Chip> {
        self.evidence.chip.or(self.kernel.chip)
    }

    fn isa(&self) -> Option<Isa> {
        let Evidence { claimed_isa, named_isa, .. } = *self.evidence;
        // Without an override, AMD's runtime is right even where it differs from sysfs.
        if claimed_isa.is_some() && claimed_isa == named_isa {
            return claimed_isa;
        }
        let by_chip = self.chip().and_then(|chip| chip.isa);
        self.kernel.isa.or(by_chip).or(named_isa)
    }

    /// A false name is an ISA and that ISA's features, as `gfx900:xnack-`.
    fn true_name(&self) -> String {
        match (self.isa(), self.evidence.claimed_isa) {
            (Some(isa), Some(claimed)) if isa != claimed => {
                let mut name = isa.to_string();
                for feature in self.claims.name.split(':').filter(|part| isa.has_feature(part)) {
                    name += &format!(":{feature}");
                }
                name
            }
            _ => self.claims.name.clone(),
        }
    }

    fn uuid(&self) -> Option<Uuid> {
        match self.location {
            _ if self.claims.uuid.is_some() => self.claims.uuid,
            // This is the UUID that Mesa gives the same GPU.
            Location::Certain(address) if self.claims.is_by(Vendor::Amd) => {
                Some(Uuid(address.to_bytes()))
            }
            _ => None,
        }
    }

    fn compute_units(&self) -> Option<u32> {
        let units = self.kernel.compute_units.or(self.evidence.compute_units)?;
        self.chip().is_none_or(|chip| chip.can_have(units)).then_some(units)
    }

    fn kind(&self) -> Kind {
        match self.claims.device_type {
            DeviceType::Gpu => Kind::of_gpu(self.is_integrated()),
            DeviceType::Accelerator => Kind::Accelerator,
            DeviceType::Cpu => Kind::Cpu,
            DeviceType::Custom => Kind::Custom,
        }
    }

    fn is_integrated(&self) -> Option<bool> {
        let has_unified_memory = self.claims.unified_memory;
        if has_unified_memory == Some(true) {
            return Some(true);
        }
        let by_kernel = self.kernel.kind.and_then(Kind::is_integrated);
        // A denial counts for little: ROCm 6.1 and Clover deny it of an APU too.
        let by_denial = if self.driver.is(Family::Clover) { None } else { has_unified_memory };
        match Vendor::with_id(self.claims.vendor_id) {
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
    pub(super) fn default_order(&self) -> impl Ord + '_ {
        // An unknown value comes after every known one.
        fn unknown_last<T>(value: Option<T>) -> (bool, Option<T>) {
            (value.is_none(), value)
        }
        (
            self.facts.kind,
            self.driver.rank(),
            unknown_last(self.facts.address),
            unknown_last(self.facts.uuid),
            self.driver.file_name(),
            &self.driver.library,
            self.platform,
            self.ordinal,
        )
    }

    /// Whether the code that its driver builds runs on it.
    pub fn fit(&self) -> Option<Fit> {
        Some(self.compiles_for?.fit_on(self.facts.isa?))
    }

    /// The vendor's variables by which its driver chooses GPUs.
    pub fn filters(&self) -> &'static [&'static str] {
        match self.driver.family {
            Some(Family::Amd | Family::Rocm) => &rocr::OPENCL_FILTERS,
            Some(Family::AmdgpuPro) => &[rocr::OPENCL_VISIBLE_DEVICES],
            Some(Family::Nvidia) => &[cuda::VISIBLE_DEVICES],
            Some(Family::Pocl) if self.claims.is_by(Vendor::Nvidia) => &[cuda::VISIBLE_DEVICES],
            Some(Family::Intel) => &[level_zero::AFFINITY_MASK],
            _ => &[],
        }
    }

    /// Whether nothing rules out that it is this GPU.
    pub fn may_be(&self, gpu: &Gpu) -> bool {
        let is_same_vendor = self.claims.vendor_id == u32::from(gpu.vendor_id);
        self.claims.is_card()
            && self.location.may_be(gpu.address)
            && (is_same_vendor || self.location != Location::Unknown)
    }
}
