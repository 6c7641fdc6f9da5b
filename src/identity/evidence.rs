//! What a driver's claims prove about a device's chip, before any look at the hardware.

use super::Driver;
use super::cards::Card;
use super::chips::{Chip, Model};
use crate::machine::{AMD, DeviceClaims, DriverEnvironment, Isa, PciAddress, PciId};

pub struct Evidence<'a> {
    pub claims: &'a DeviceClaims,
    /// The ISA that an AMD runtime's name claims, and that its compiler targets.
    pub claimed_isa: Option<Isa>,
    /// An override is set, so `claimed_isa` may be false.
    pub under_override: bool,
    /// The ISA according to a name that no override can have changed.
    pub named_isa: Option<Isa>,
    pub id: Option<PciId>,
    pub chip: Option<Chip>,
    /// The driver's count, with its pairing of compute units undone.
    pub compute_units: Option<u32>,
}

impl<'a> Evidence<'a> {
    pub fn gather(
        claims: &'a DeviceClaims,
        driver: &Driver,
        environment: &DriverEnvironment,
    ) -> Self {
        let is_amd_card = claims.is_card() && claims.is_by(AMD);
        let claimed_isa = Isa::parse(&claims.name).filter(|_| is_amd_card && driver.is_amd());
        let under_override = claimed_isa.is_some()
            && driver.may_be_rocm()
            && environment.overrides().next().is_some();

        // Mesa's names are like `AMD Radeon RX 5700 XT (navi10, LLVM 15.0.6, DRM 3.49)`.
        let name = if is_amd_card && claimed_isa.is_none() {
            claims.name.to_lowercase()
        } else {
            String::new()
        };
        let mut words = name.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let named_chip = words.clone().find_map(Chip::with_code_name);
        let named_isa = match claimed_isa {
            Some(_) if under_override => None,
            Some(isa) => Some(isa),
            None => named_chip.map(|chip| chip.isa).or_else(|| words.find_map(Isa::parse)),
        };

        let vendor = u16::try_from(claims.vendor_id).ok();
        let id = vendor.zip(claims.pcie_id).map(|(vendor, device)| PciId { vendor, device });
        let paired =
            claimed_isa.is_some_and(|isa| isa.major >= 10) && environment.pairs_compute_units();
        let compute_units =
            claims.compute_units.and_then(|units| units.checked_mul(if paired { 2 } else { 1 }));
        let chip = id.and_then(Chip::with_id).or(named_chip);
        Self { claims, claimed_isa, under_override, named_isa, id, chip, compute_units }
    }

    /// An address that includes its domain.
    pub fn full_address(&self) -> Option<PciAddress> {
        self.claims.pci_bus_info.or(self.claims.nvidia_address)
    }

    /// Whether `card` has the right vendor and PCI id, as far as those are known.
    pub fn ids_allow(&self, card: &Card) -> bool {
        self.claims.is_by(card.vendor()) && !differ(self.id, card.id())
    }

    /// Whether `card` can be the chip that the device's name tells of.
    pub fn name_allows(&self, card: &Card) -> bool {
        match (self.chip, card.chip) {
            (Some(ours), Some(theirs)) => ours == theirs,
            // Drivers differ on a chip's step: Raven2 is gfx902 to some and gfx909 to others.
            _ => !differ(
                self.named_isa.map(|isa| (isa.major, isa.minor)),
                card.isa().map(|isa| (isa.major, isa.minor)),
            ),
        }
    }

    /// Signs that choose among cards but are too often off to rule out the last one. Each says
    /// whether the card fits, if it can tell.
    pub const HINTS: [fn(&Self, &Card) -> Option<bool>; 3] =
        [Self::isa_fits, Self::compute_units_fit, Self::memory_fits];

    fn isa_fits(&self, card: &Card) -> Option<bool> {
        Some(self.named_isa? == card.isa()?)
    }

    fn compute_units_fit(&self, card: &Card) -> Option<bool> {
        let (claimed, unpaired) = (self.claims.compute_units?, self.compute_units?);
        if let Some(units) = card.compute_units() {
            return Some(units == claimed || units / 2 == claimed);
        }
        let mut models = Model::with_id(card.id()?, card.revision()).peekable();
        if models.peek().is_some() {
            return Some(models.any(|model| model.compute_units == unpaired));
        }
        Some(unpaired <= card.chip?.most_compute_units)
    }

    /// Drivers keep back a little of a card's memory. An APU's figure says nothing.
    fn memory_fits(&self, card: &Card) -> Option<bool> {
        let pci = card.pci?;
        if card.chip.map(|chip| chip.integrated).or(pci.integrated) == Some(true) {
            return None;
        }
        Some((0.8..=1.05).contains(&(self.claims.memory? as f64 / pci.vram? as f64)))
    }
}

/// Whether both are known and they are not the same.
pub fn differ<T: PartialEq>(a: Option<T>, b: Option<T>) -> bool {
    a.zip(b).is_some_and(|(a, b)| a != b)
}
