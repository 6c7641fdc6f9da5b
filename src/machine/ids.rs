//! Addresses and ids, and their usual spellings.

use std::fmt;

use crate::text::hex;

pub const AMD: u16 = 0x1002;
pub const INTEL: u16 = 0x8086;
pub const NVIDIA: u16 = 0x10de;

/// Bus, device and function: a PCI address without its domain, as AMD's drivers give it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Topology {
    pub bus: u8,
    pub device: u8,
    pub function: u8,
}

impl Topology {
    /// Takes `03:00.0`, with any numbers that a driver could give.
    pub fn parse(text: &str) -> Option<Self> {
        let (bus, rest) = text.split_once(':')?;
        let (device, function) = rest.split_once('.')?;
        Some(Self { bus: hex(bus)?, device: hex(device)?, function: hex(function)? })
    }

    /// Unpacks PCI's own encoding of device and function in one byte.
    pub fn from_packed(bus: u8, slot: u8) -> Self {
        Self { bus, device: slot >> 3, function: slot & 7 }
    }

    pub fn is_well_formed(self) -> bool {
        self.device < 32 && self.function < 8
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:02x}:{:02x}.{:x}", self.bus, self.device, self.function)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PciAddress {
    pub domain: u32,
    pub topology: Topology,
}

impl PciAddress {
    /// Takes the spellings of lspci (where no domain means 0), nvidia-smi and Mesa.
    pub fn parse(text: &str) -> Option<Self> {
        if let Some(mesa) = text.strip_prefix("pci-") {
            return Self::parse_with_colons(&mesa.replacen('_', ":", 2).replacen('_', ".", 1));
        }
        Self::parse_with_colons(text)
    }

    fn parse_with_colons(text: &str) -> Option<Self> {
        let (domain, topology) = match Topology::parse(text) {
            Some(topology) => (0, topology),
            None => {
                let (domain, rest) = text.split_once(':')?;
                (hex(domain)?, Topology::parse(rest)?)
            }
        };
        topology.is_well_formed().then_some(Self { domain, topology })
    }

    /// Domain, bus, device and function, as `cl_khr_pci_bus_info` and Mesa's UUID lay them out.
    pub fn to_bytes(self) -> [u8; 16] {
        let Topology { bus, device, function } = self.topology;
        let words = [self.domain, bus.into(), device.into(), function.into()].map(u32::to_ne_bytes);
        std::array::from_fn(|i| words[i / 4][i % 4])
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:04x}:{}", self.domain, self.topology)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PciId {
    pub vendor: u16,
    pub device: u16,
}

impl PciId {
    pub fn parse(text: &str) -> Option<Self> {
        let (vendor, device) = text.split_once(':')?;
        if vendor.len() != 4 || device.len() != 4 {
            return None;
        }
        Some(Self { vendor: hex(vendor)?, device: hex(device)? })
    }
}

impl fmt::Display for PciId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:04x}:{:04x}", self.vendor, self.device)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Uuid(pub [u8; 16]);

impl Uuid {
    /// Takes 32 hexadecimal digits, with or without dashes.
    pub fn parse(text: &str) -> Option<Self> {
        let digits = text.replace('-', "");
        hex::<u128>(&digits).filter(|_| digits.len() == 32).map(|value| Self(value.to_be_bytes()))
    }

    pub fn digits(self) -> String {
        format!("{:032x}", u128::from_be_bytes(self.0))
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let d = self.digits();
        write!(f, "{}-{}-{}-{}-{}", &d[..8], &d[8..12], &d[12..16], &d[16..20], &d[20..])
    }
}

/// KFD's serial number of a GPU, which rocminfo prints after `GPU-`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UniqueId(pub u64);

impl UniqueId {
    pub fn parse(text: &str) -> Option<Self> {
        hex(text).map(Self)
    }
}

impl fmt::Display for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// Stores each type in files as the text that people know it by.
macro_rules! stored_as_text {
    ($($type:ty: $example:literal),*) => {$(
        #[cfg(feature = "cli")]
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        #[cfg(feature = "cli")]
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                Self::parse(&String::deserialize(from)?)
                    .ok_or_else(|| serde::de::Error::custom(concat!("expected a value like ", $example)))
            }
        }
    )*};
}

stored_as_text!(
    Topology: "03:00.0",
    PciAddress: "0000:03:00.0",
    PciId: "1002:744c",
    Uuid: "00000000-0300-0000-0000-000000000000",
    UniqueId: "1111aaaa2222bbbb"
);
