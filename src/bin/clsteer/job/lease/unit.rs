//! What is leased as one: a card, a partition, or one tile of a card.

use clsteer::inventory::{PciAddress, Topology, Uuid};
use clsteer::opencl::model::{Device, View};

use super::space::overlap;
use crate::system::byte_locks::Bytes;

/// Each of 2^32 cards has a byte for each of 256 tiles. Two units that came to share a byte would
/// only be leased in turn.
pub const UNIT_BYTES: Bytes = 0..1 << 40;

#[derive(Clone, PartialEq)]
pub struct Unit {
    /// Names it under every driver.
    pub key: String,
    /// A whole card's include those of its tiles, so their leases exclude each other.
    pub bytes: Bytes,
}

impl Unit {
    pub fn whole(address: PciAddress) -> Self {
        let Topology { bus, device, function } = address.topology;
        let [high, low] = ((address.domain ^ (address.domain >> 16 << 12)) as u16).to_be_bytes();
        Self::card(
            address.to_string(),
            u32::from_be_bytes([high, low, bus, device << 3 | function]),
        )
    }

    fn card(key: String, number: u32) -> Self {
        let start = i64::from(number) << 8;
        Self { key, bytes: start..start + 256 }
    }

    /// Intel's driver numbers tiles in the last byte of their UUID.
    fn tile(address: PciAddress, uuid: Uuid) -> Self {
        let byte = Self::whole(address).bytes.start + i64::from(uuid.0[15]);
        Self { key: uuid.to_string(), bytes: byte..byte + 1 }
    }

    /// `None` for what is no GPU, or has neither a known address nor a UUID.
    pub fn of(device: &Device, view: &View) -> Option<Self> {
        match (device.facts.address, device.facts.uuid) {
            _ if !device.facts.kind.is_gpu() => None,
            (Some(address), Some(uuid)) if is_tile(device, view) => Some(Self::tile(address, uuid)),
            (Some(address), _) => Some(Self::whole(address)),
            (None, uuid) => uuid.map(|uuid| Self::card(uuid.to_string(), crc32fast::hash(&uuid.0))),
        }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        overlap(&self.bytes, &other.bytes)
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
