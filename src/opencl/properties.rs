//! Derives a device's true properties from what its driver reports and what sysfs says.

#![forbid(unsafe_code)]

use super::device::{DeviceType, ReportedInfo};
use super::join::{Location, MatchKey};
use crate::config::{Driver, Family, OpenClProperties, Properties};
use crate::gpu::{
    Board, Chip, Gpu, Isa, Kind, ModelName, PciId, RenderNode, UniqueId, Uuid, Vendor, names,
};

/// A device with the result of the join, from which its properties follow.
pub struct MatchedDevice<'a> {
    pub reported: &'a ReportedInfo,
    pub driver: &'a Driver,
    pub match_key: &'a MatchKey,
    pub location: &'a Location,
    pub kernel: &'a SharedProperties,
}

impl MatchedDevice<'_> {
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

    /// The chip's native ISA.
    fn isa(&self) -> Option<Isa> {
        let MatchKey { reported_isa, named_isa, .. } = *self.match_key;
        // Without an override, AMD's runtime is right even where it differs from sysfs.
        if reported_isa.is_some() && reported_isa == named_isa {
            return reported_isa;
        }
        let by_chip = self.chip().and_then(|chip| chip.isa);
        self.kernel.isa.or(by_chip).or(named_isa)
    }

    /// The reported name, with an overridden ISA replaced by the native one. AMD's names are an ISA
    /// and its features, as in `gfx900:xnack-`.
    fn true_name(&self) -> String {
        match (self.isa(), self.match_key.reported_isa) {
            (Some(isa), Some(reported)) if isa != reported => {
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
        // "No unified memory" is weak evidence: ROCm 6.1 and Clover report it for an APU too.
        let by_driver = if self.driver.is(Family::Clover) { None } else { has_unified_memory };
        match Vendor::with_id(self.reported.vendor_id) {
            Some(Vendor::Amd) if self.isa().is_some_and(Isa::is_apu_only) => Some(true),
            Some(Vendor::Amd) => self.chip().map(|chip| chip.integrated).or(by_kernel),
            Some(Vendor::Nvidia) => Some(false),
            // Intel's own driver knows better than an address, which a virtual machine makes up.
            Some(Vendor::Intel) if self.driver.is(Family::Intel) => by_driver.or(by_kernel),
            Some(Vendor::Intel) => by_kernel.or(by_driver),
            _ => by_driver,
        }
    }
}

/// The name that a device is sold under.
fn model_name(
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
        id.and_then(|id| Board::name_for(id, revision, properties.compute_units)),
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

/// The properties in sysfs on which all of a device's candidate GPUs agree.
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
    pub fn new(gpus: &[&Gpu]) -> Self {
        fn shared<T: PartialEq>(gpus: &[&Gpu], property: fn(&Gpu) -> Option<T>) -> Option<T> {
            let value = property(gpus.first()?);
            if gpus.iter().all(|gpu| property(gpu) == value) { value } else { None }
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
