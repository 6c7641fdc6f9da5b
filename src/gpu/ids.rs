//! PCI addresses, ids and vendors, parsed and printed as the usual tools spell them.

use std::fmt;
use std::str::FromStr;

use crate::sys::text::{decimal, hex};

/// Bus, device and function: a PCI address without its domain, as AMD's drivers give it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Topology {
    pub bus: u8,
    pub device: u8,
    pub function: u8,
}

impl Topology {
    /// Unpacks PCI's own encoding, in which device and function share a byte.
    pub fn from_packed(packed: u16) -> Self {
        let [bus, slot] = packed.to_be_bytes();
        Self { bus, device: slot >> 3, function: slot & 7 }
    }

    pub fn is_well_formed(self) -> bool {
        self.device < 32 && self.function < 8
    }
}

/// Parses any numbers that a driver could give, even those that no PCI device can have.
impl FromStr for Topology {
    type Err = InvalidId;

    fn from_str(text: &str) -> Result<Self, InvalidId> {
        let parse = || {
            let (bus, rest) = text.split_once(':')?;
            let (device, function) = rest.split_once('.')?;
            Some(Self { bus: hex(bus)?, device: hex(device)?, function: hex(function)? })
        };
        parse().ok_or(InvalidId { example: "03:00.0" })
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:02x}:{:02x}.{:x}", self.bus, self.device, self.function)
    }
}

/// A PCI address, which also identifies a GPU. KFD gives each partition of a GPU its own function
/// number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PciAddress {
    pub domain: u32,
    pub topology: Topology,
}

impl PciAddress {
    pub fn first_function(self) -> Self {
        Self { topology: Topology { function: 0, ..self.topology }, ..self }
    }

    /// Domain, bus, device and function, as `cl_khr_pci_bus_info` and Mesa's UUID lay them out.
    pub fn to_bytes(self) -> [u8; 16] {
        let Topology { bus, device, function } = self.topology;
        bytemuck::cast([self.domain, bus.into(), device.into(), function.into()])
    }
}

/// Parses the spellings of lspci (where no domain means 0), nvidia-smi and Mesa.
impl FromStr for PciAddress {
    type Err = InvalidId;

    fn from_str(text: &str) -> Result<Self, InvalidId> {
        if let Some(mesa) = text.strip_prefix("pci-").filter(|rest| !rest.starts_with("pci-")) {
            return mesa.replacen('_', ":", 2).replacen('_', ".", 1).parse();
        }
        let (domain, topology) = match text.split_once(':') {
            Some((domain, rest)) if rest.contains(':') => (hex(domain), rest),
            _ => (Some(0), text),
        };
        match (domain, topology.parse::<Topology>()) {
            (Some(domain), Ok(topology)) if topology.is_well_formed() => {
                Ok(Self { domain, topology })
            }
            _ => Err(InvalidId { example: "0000:03:00.0" }),
        }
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
    pub fn is_by(self, vendor: Vendor) -> bool {
        self.vendor == vendor.id()
    }
}

impl FromStr for PciId {
    type Err = InvalidId;

    fn from_str(text: &str) -> Result<Self, InvalidId> {
        let four_digits = |part: &str| if part.len() == 4 { hex(part) } else { None };
        let parse = || {
            let (vendor, device) = text.split_once(':')?;
            Some(Self { vendor: four_digits(vendor)?, device: four_digits(device)? })
        };
        parse().ok_or(InvalidId { example: "1002:744c" })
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
    pub fn digits(self) -> String {
        format!("{:032x}", u128::from_be_bytes(self.0))
    }
}

/// Parses 32 hexadecimal digits, with or without dashes.
impl FromStr for Uuid {
    type Err = InvalidId;

    fn from_str(text: &str) -> Result<Self, InvalidId> {
        let digits = text.replace('-', "");
        match hex::<u128>(&digits) {
            Some(value) if digits.len() == 32 => Ok(Self(value.to_be_bytes())),
            _ => Err(InvalidId { example: "00000000-0300-0000-0000-000000000000" }),
        }
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let d = self.digits();
        write!(f, "{}-{}-{}-{}-{}", &d[..8], &d[8..12], &d[12..16], &d[16..20], &d[20..])
    }
}

/// KFD's serial number of a card, which rocminfo prints after `GPU-`. Partitions share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UniqueId(pub u64);

impl FromStr for UniqueId {
    type Err = InvalidId;

    fn from_str(text: &str) -> Result<Self, InvalidId> {
        hex(text).map(Self).ok_or(InvalidId { example: "1111aaaa2222bbbb" })
    }
}

impl fmt::Display for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// The device file through which programs use a GPU, by its minor number.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct RenderNode(pub u32);

/// Parses `renderD130` or `/dev/dri/renderD130`, in any case.
impl FromStr for RenderNode {
    type Err = InvalidId;

    fn from_str(text: &str) -> Result<Self, InvalidId> {
        let text = text.to_ascii_lowercase();
        let name = text.strip_prefix("/dev/dri/").unwrap_or(&text);
        let minor = name.strip_prefix("renderd").and_then(decimal);
        minor.map(Self).ok_or(InvalidId { example: "renderD128" })
    }
}

impl fmt::Display for RenderNode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "/dev/dri/renderD{}", self.0)
    }
}

/// The makers of GPUs that we know by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Amd,
    Nvidia,
    Intel,
    Arm,
    Qualcomm,
    Apple,
    Imagination,
    Broadcom,
}

impl Vendor {
    pub const ALL: [Self; 8] = [
        Self::Amd,
        Self::Nvidia,
        Self::Intel,
        Self::Arm,
        Self::Qualcomm,
        Self::Apple,
        Self::Imagination,
        Self::Broadcom,
    ];

    /// As selectors have it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amd => "amd",
            Self::Nvidia => "nvidia",
            Self::Intel => "intel",
            Self::Arm => "arm",
            Self::Qualcomm => "qualcomm",
            Self::Apple => "apple",
            Self::Imagination => "imagination",
            Self::Broadcom => "broadcom",
        }
    }

    /// Its PCI vendor id, which OpenCL uses too.
    pub const fn id(self) -> u16 {
        match self {
            Self::Amd => 0x1002,
            Self::Nvidia => 0x10de,
            Self::Intel => 0x8086,
            Self::Arm => 0x13b5,
            Self::Qualcomm => 0x5143,
            Self::Apple => 0x106b,
            Self::Imagination => 0x1010,
            Self::Broadcom => 0x14e4,
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|vendor| vendor.name() == name)
    }

    pub fn with_id(id: impl Into<u32>) -> Option<Self> {
        let id = id.into();
        Self::ALL.into_iter().find(|vendor| u32::from(vendor.id()) == id)
    }

    /// The vendor that a driver's or a processor's vendor string names. `text` is in lower case.
    pub fn described_as(text: &str) -> Option<Self> {
        if text.starts_with("advanced micro devices") || text.starts_with("authenticamd") {
            Some(Self::Amd)
        } else if text.starts_with("genuineintel") {
            Some(Self::Intel)
        } else {
            Self::ALL.into_iter().find(|vendor| text.starts_with(vendor.name()))
        }
    }
}

/// The text is not a value of the type that was asked for.
#[derive(Debug, PartialEq)]
pub struct InvalidId {
    pub example: &'static str,
}

impl fmt::Display for InvalidId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "expected a value like {}", self.example)
    }
}

/// Stores each type in files as the text that people know it by.
macro_rules! stored_as_text {
    ($($type:ty),*) => {$(
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}
pub(super) use stored_as_text;

stored_as_text!(Topology, PciAddress, PciId, Uuid, UniqueId);
