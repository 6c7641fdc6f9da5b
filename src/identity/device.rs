//! What one device is.

use super::cards::{Card, agreed};
use super::chips::Chip;
use super::evidence::Evidence;
use super::join::{Joined, Place};
use super::{Driver, model, vendor};
use crate::machine::{
    AMD, DeviceClaims, DeviceType, INTEL, Isa, ModelName, NVIDIA, PciId, UniqueId, Uuid,
};

/// Listed in the default order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Discrete,
    /// A GPU that shows no sign of being discrete or integrated.
    Gpu,
    Integrated,
    Accelerator,
    Cpu,
    Custom,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Discrete => "discrete",
            Self::Gpu => "gpu",
            Self::Integrated => "integrated",
            Self::Accelerator => "accelerator",
            Self::Cpu => "cpu",
            Self::Custom => "custom",
        }
    }
}

/// `None` stands for what the evidence does not settle.
#[derive(Clone, Debug)]
pub struct Device {
    /// The position in the default order, before any rule.
    pub index: usize,
    /// Where the claims are: which of the machine's platforms, and which of its devices.
    pub platform: usize,
    pub ordinal: usize,
    pub claims: DeviceClaims,
    pub driver: Driver,
    pub kind: Kind,
    pub vendor: Option<String>,
    pub model: Option<String>,
    pub isa: Option<Isa>,
    pub claimed_isa: Option<Isa>,
    pub place: Place,
    pub pci_id: Option<PciId>,
    pub uuid: Option<Uuid>,
    pub unique_id: Option<UniqueId>,
    pub compute_units: Option<u32>,
    /// A preferred driver offers the same GPU.
    pub duplicate: bool,
}

impl Device {
    pub(super) fn new(
        (platform, ordinal): (usize, usize),
        driver: &Driver,
        evidence: &Evidence,
        Joined { place, cards }: Joined,
        names: &[ModelName],
    ) -> Self {
        let claims = evidence.claims;
        let chip = evidence.chip.or_else(|| agreed(&cards, |card| card.chip));
        let isa = match evidence.claimed_isa {
            // Without an override, a name that differs from sysfs is not false.
            Some(claimed) if !evidence.under_override => Some(claimed),
            _ => agreed(&cards, Card::isa).or(chip.map(|chip| chip.isa)).or(evidence.named_isa),
        };
        let uuid_as_mesa_makes_it = match place {
            Place::Certain(address) if claims.is_by(AMD) => Some(Uuid(address.to_bytes())),
            _ => None,
        };
        let mut device = Self {
            index: 0,
            platform,
            ordinal,
            claims: claims.clone(),
            driver: driver.clone(),
            kind: kind(claims, driver, chip, isa, &cards),
            vendor: vendor::vendor(claims),
            model: None,
            isa,
            claimed_isa: evidence.claimed_isa,
            place,
            pci_id: evidence.id.or_else(|| agreed(&cards, Card::id)),
            uuid: claims.uuid.or(uuid_as_mesa_makes_it),
            unique_id: agreed(&cards, |card| card.node?.unique_id),
            compute_units: agreed(&cards, Card::compute_units).or(evidence.compute_units),
            duplicate: false,
        };
        device.model = model::model(&device, agreed(&cards, Card::revision), names);
        device
    }

    /// Whether the driver claims another ISA than the chip's.
    pub fn overridden(&self) -> Option<bool> {
        self.claimed_isa.map_or(Some(false), |claimed| Some(claimed != self.isa?))
    }

    /// Whether the claimed ISA is of another generation, so that its kernels will not run.
    pub fn incompatible(&self) -> Option<bool> {
        self.claimed_isa.map_or(Some(false), |claimed| Some(claimed.major != self.isa?.major))
    }

    /// The driver's name, repaired if an override made it false.
    pub fn true_name(&self) -> String {
        match self.isa {
            Some(isa) if self.overridden() == Some(true) => {
                let features =
                    self.claims.name.split(':').skip(1).filter(|feature| isa.has_feature(feature));
                features.fold(isa.to_string(), |name, feature| format!("{name}:{feature}"))
            }
            _ => self.claims.name.clone(),
        }
    }

    /// The default order. Only between devices that nothing tells apart does it follow the driver.
    pub(super) fn default_order(&self) -> impl Ord + '_ {
        let address = self.place.address();
        let uuid = self.uuid;
        let place = (address.is_none(), address, uuid.is_none(), uuid);
        (
            self.kind,
            self.driver.rank(),
            place,
            self.driver.file_name(),
            &self.driver.library,
            self.platform,
            self.ordinal,
        )
    }
}

fn kind(
    claims: &DeviceClaims,
    driver: &Driver,
    chip: Option<Chip>,
    isa: Option<Isa>,
    cards: &[Card],
) -> Kind {
    match claims.device_type {
        DeviceType::Accelerator => return Kind::Accelerator,
        DeviceType::Cpu => return Kind::Cpu,
        DeviceType::Custom => return Kind::Custom,
        DeviceType::Gpu => {}
    }
    let integrated = match u16::try_from(claims.vendor_id) {
        _ if claims.unified_memory == Some(true) => Some(true),
        // ROCm 6.1 and Clover deny that an APU's memory is unified.
        Ok(AMD) => (isa.filter(|isa| isa.is_apu_only()).map(|_| true))
            .or(chip.map(|chip| chip.integrated))
            .or_else(|| agreed(cards, |card| card.pci?.integrated)),
        Ok(NVIDIA) => Some(false),
        // Intel's integrated GPUs sit on the root bus.
        Ok(INTEL) if !cards.is_empty() => {
            agreed(cards, |card| Some(card.address.topology.bus == 0))
        }
        _ => claims.unified_memory.filter(|_| driver.family != "clover"),
    };
    match integrated {
        Some(true) => Kind::Integrated,
        Some(false) => Kind::Discrete,
        None => Kind::Gpu,
    }
}
