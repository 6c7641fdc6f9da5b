//! What is leased as one: a card, a partition, or one tile of a card.

use clsteer::inventory::PciAddress;
use clsteer::opencl::model::{Device, View};
use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Unit {
    /// Names it under every driver, both as a selector and as a lock.
    pub key: String,
    /// For a tile, the key of its card. A lease of the whole card must exclude the tile's.
    pub card: Option<String>,
}

impl Unit {
    pub fn whole(address: PciAddress) -> Self {
        Self { key: address.to_string(), card: None }
    }

    /// `None` for what is no GPU, or has neither a known address nor a UUID.
    pub fn of(device: &Device, view: &View) -> Option<Self> {
        if !device.facts.kind.is_gpu() {
            return None;
        }
        let uuid = device.facts.uuid.map(|uuid| uuid.to_string());
        let address = device.facts.address.map(|address| address.to_string());
        if address.is_some() && uuid.is_some() && is_tile(device, view) {
            return Some(Self { key: uuid?, card: address });
        }
        Some(Self { key: address.or(uuid)?, card: None })
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.key == other.key
            || self.card.as_ref() == Some(&other.key)
            || other.card.as_ref() == Some(&self.key)
    }
}

/// Intel's driver shows a card's tiles as devices with one address and different UUIDs.
fn is_tile(device: &Device, view: &View) -> bool {
    view.devices.iter().any(|other| {
        other.platform == device.platform
            && other.facts.address == device.facts.address
            && other.facts.uuid != device.facts.uuid
    })
}
