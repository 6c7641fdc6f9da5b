//! The physical GPUs: KFD's nodes and the PCI devices, merged by address.

use std::collections::BTreeMap;

use super::chips::Chip;
use crate::machine::{AMD, Hardware, Isa, KfdNode, PciAddress, PciDevice, PciId, Topology};
use crate::sort;

/// A GPU, or one partition of it.
#[derive(Clone, Copy, Debug)]
pub struct Card<'a> {
    pub address: PciAddress,
    pub node: Option<&'a KfdNode>,
    pub pci: Option<&'a PciDevice>,
    pub chip: Option<Chip>,
}

impl<'a> Card<'a> {
    /// KFD's GPUs in node order, then those that only PCI knows.
    pub fn all(hardware: &'a Hardware) -> Vec<Self> {
        let pci: BTreeMap<_, _> =
            sort::into_tree(hardware.pci.iter().map(|device| (device.address, device)));
        let mut cards = BTreeMap::new();
        for node in &hardware.kfd {
            let Some(address) = node.address else { continue };
            // Only a GPU's first partition has a PCI directory.
            let whole =
                PciAddress { topology: Topology { function: 0, ..address.topology }, ..address };
            let pci = pci.get(&address).or(pci.get(&whole)).copied();
            cards.entry(address).or_insert(Self { address, node: Some(node), pci, chip: None });
        }
        for (&address, &device) in &pci {
            cards.entry(address).or_insert(Self {
                address,
                node: None,
                pci: Some(device),
                chip: None,
            });
        }
        let mut cards: Vec<Self> = cards
            .into_values()
            .map(|card| Self { chip: card.id().and_then(Chip::with_id), ..card })
            .collect();
        sort::by_key(&mut cards, |card| card.node.map_or(u32::MAX, |node| node.node));
        cards
    }

    pub fn id(&self) -> Option<PciId> {
        self.pci.map(|device| device.id).or(self.node.and_then(|node| node.id))
    }

    pub fn vendor(&self) -> u16 {
        self.id().map_or(AMD, |id| id.vendor)
    }

    pub fn revision(&self) -> Option<u8> {
        self.pci?.revision
    }

    /// Up to gfx10 the PCI id beats the kernel's word, as it does in AMD's runtime.
    pub fn isa(&self) -> Option<Isa> {
        let by_id = self.chip.map(|chip| chip.isa);
        let by_kernel = || Isa::from_target_version(self.node?.gfx_target_version?);
        by_id.filter(|isa| isa.major <= 10).or_else(by_kernel).or(by_id)
    }

    pub fn compute_units(&self) -> Option<u32> {
        self.node?.compute_units
    }
}

/// What every one of `cards` says, if they agree.
pub fn agreed<'a, T: PartialEq>(
    cards: &[Card<'a>],
    fact: impl Fn(&Card<'a>) -> Option<T>,
) -> Option<T> {
    let (first, rest) = cards.split_first()?;
    let value = fact(first)?;
    rest.iter().all(|card| fact(card).as_ref() == Some(&value)).then_some(value)
}
