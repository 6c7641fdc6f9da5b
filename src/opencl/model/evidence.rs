//! What a driver's claims prove about a device's chip, before any look at the hardware.

use super::claims::DeviceClaims;
use crate::config::Driver;
use crate::inventory::{Board, Chip, Gpu, Isa, Kind, PciAddress, PciId, Topology, Vendor};
use crate::plan::{Machine, rocr};

/// Devices with equal evidence are twins: nothing that they claim tells them apart.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Evidence {
    pub is_card: bool,
    vendor_id: u32,
    pub full_address: Option<PciAddress>,
    pub topology: Option<Topology>,
    pub id: Option<PciId>,
    pub chip: Option<&'static Chip>,
    /// The ISA in the name that one of AMD's runtimes gives, and that its compiler targets.
    pub claimed_isa: Option<Isa>,
    /// The ISA according to a name that no override can have changed.
    pub named_isa: Option<Isa>,
    claimed_compute_units: Option<u32>,
    /// The driver's count, with its pairing of compute units undone.
    pub compute_units: Option<u32>,
    memory: Option<u64>,
}

/// A sign that chooses among GPUs, but is too often off to rule out the last one.
pub struct Hint {
    pub name: &'static str,
    /// `None` if it cannot tell.
    pub fits: fn(&Evidence, &Gpu) -> Option<bool>,
}

pub const HINTS: [Hint; 3] = [
    Hint { name: "ISA", fits: |evidence, gpu| Some(evidence.named_isa? == gpu.isa?) },
    Hint { name: "compute units", fits: Evidence::compute_units_fit },
    Hint { name: "memory", fits: Evidence::memory_fits },
];

impl Evidence {
    pub fn gather(claims: &DeviceClaims, driver: &Driver, machine: &Machine) -> Self {
        let mut evidence = Self {
            is_card: claims.is_card(),
            vendor_id: claims.vendor_id,
            full_address: claims.full_address(),
            topology: claims.topology,
            id: claims.pci_id(),
            chip: claims.pci_id().and_then(Chip::with_id),
            claimed_isa: None,
            named_isa: None,
            claimed_compute_units: claims.compute_units,
            compute_units: claims.compute_units,
            memory: claims.memory,
        };
        if claims.is_card() && claims.is_by(Vendor::Amd) {
            match claims.name.parse() {
                Ok(isa) if driver.is_amd() => evidence.add_claimed_isa(isa, driver, machine),
                _ => evidence.add_code_name(&claims.name),
            }
        }
        evidence
    }

    fn add_claimed_isa(&mut self, isa: Isa, driver: &Driver, machine: &Machine) {
        self.claimed_isa = Some(isa);
        let may_be_false = driver.may_be_rocm()
            && (rocr::overrides(&machine.environment).next().is_some()
                || !machine.amd_runtime.isas.is_empty());
        if !may_be_false {
            self.named_isa = Some(isa);
        }
        if isa.major >= 10 && rocr::pairs_compute_units(&machine.environment) {
            self.compute_units = self.compute_units.and_then(|pairs| pairs.checked_mul(2));
        }
    }

    /// Mesa's names are like `AMD Radeon RX 5700 XT (navi10, LLVM 15.0.6, DRM 3.49)`.
    fn add_code_name(&mut self, name: &str) {
        let name = name.to_lowercase();
        let words = || name.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let named_chip = words().find_map(Chip::with_code_name);
        self.chip = self.chip.or(named_chip);
        self.named_isa = match named_chip {
            Some(chip) => chip.isa,
            None => words().find_map(|word| word.parse().ok()),
        };
    }

    /// Whether `gpu` has the right vendor and PCI id, as far as those are known.
    pub fn ids_allow(&self, gpu: &Gpu) -> bool {
        self.vendor_id == u32::from(gpu.vendor_id) && !differ(self.id, gpu.pci_id)
    }

    /// Whether `gpu` can be the chip that the device's name tells of.
    pub fn name_allows(&self, gpu: &Gpu) -> bool {
        if let (Some(ours), Some(its)) = (self.chip, gpu.chip) {
            return std::ptr::eq(ours, its);
        }
        // Drivers differ on a chip's step: Raven2 is gfx902 to some and gfx909 to others.
        let without_step = |isa: Isa| (isa.major, isa.minor);
        !differ(self.named_isa.map(without_step), gpu.isa.map(without_step))
    }

    fn compute_units_fit(&self, gpu: &Gpu) -> Option<bool> {
        let (claimed, unpaired) = (self.claimed_compute_units?, self.compute_units?);
        if let Some(units) = gpu.compute_units {
            return Some(units == claimed || units / 2 == claimed);
        }
        let boards = Board::all_with(gpu.pci_id?, gpu.revision);
        if boards.is_empty() {
            Some(gpu.chip?.can_have(unpaired))
        } else {
            Some(boards.iter().any(|board| board.compute_units == unpaired))
        }
    }

    /// Drivers keep back a little of a card's memory. An APU's figure says nothing.
    fn memory_fits(&self, gpu: &Gpu) -> Option<bool> {
        if gpu.kind == Kind::Integrated {
            return None;
        }
        Some((0.8..=1.05).contains(&(self.memory? as f64 / gpu.vram? as f64)))
    }
}

/// Whether both are known and they are not the same.
pub fn differ<T: PartialEq>(a: Option<T>, b: Option<T>) -> bool {
    a.zip(b).is_some_and(|(a, b)| a != b)
}
