//! Whether a selector holds for a device.

use std::cmp::Ordering;

use wildmatch::WildMatch;

use super::{Comparison, Keyword, Selector, Test};
use crate::identity::{Device, Kind, VENDORS};
use crate::machine::{AMD, DeviceType};
use crate::text::printable;

impl Selector {
    /// A term about an unknown fact is false, and so is its `not`.
    pub fn matches(&self, device: &Device) -> bool {
        self.0.iter().all(|term| term.test.holds(device) == Some(!term.negated))
    }
}

impl Test {
    /// `None` where the fact is unknown.
    fn holds(&self, device: &Device) -> Option<bool> {
        Some(match self {
            Self::Is(keyword) => keyword.holds(device)?,
            Self::Address(address) => device.place.address()? == *address,
            Self::Id(id) => device.pci_id? == *id,
            Self::Isa(glob) => WildMatch::new(glob).matches(&device.isa?.to_string()),
            Self::Serial(digits) => serial(device, digits.len())?.starts_with(digits),
            Self::Uuid(uuid) => device.uuid? == *uuid,
            Self::Index(index) => device.index == *index,
            Self::Name(pattern) => name_holds(pattern, device)?,
            Self::Vendor(name) if VENDORS.iter().any(|(known, ..)| known == name) => {
                device.vendor.as_ref()? == name
            }
            Self::Vendor(part) => device.vendor.as_ref()?.contains(part),
            Self::Driver(pattern) => pattern.matches(&device.driver)?,
            Self::ComputeUnits(sign, units) => sign.holds(device.compute_units?.cmp(units)),
            Self::Memory(sign, bytes) => {
                // A 24 GB card reports a little less, and should still be `min-memory=24G`.
                let memory = device.claims.memory?;
                sign.holds(if memory.abs_diff(*bytes) <= bytes / 32 {
                    Ordering::Equal
                } else {
                    memory.cmp(bytes)
                })
            }
        })
    }
}

impl Keyword {
    fn holds(self, device: &Device) -> Option<bool> {
        let device_type = device.claims.device_type;
        match self {
            Self::All => Some(true),
            Self::Gpu => Some(device_type == DeviceType::Gpu),
            Self::Cpu => Some(device_type == DeviceType::Cpu),
            Self::Accelerator => Some(device_type == DeviceType::Accelerator),
            Self::Discrete | Self::Integrated if device.kind == Kind::Gpu => None,
            Self::Discrete => Some(device.kind == Kind::Discrete),
            Self::Integrated => Some(device.kind == Kind::Integrated),
            Self::Overridden => device.overridden(),
            Self::Incompatible => device.incompatible(),
            Self::Duplicate => Some(device.duplicate),
        }
    }
}

impl Comparison {
    fn holds(self, ordering: Ordering) -> bool {
        match self {
            Self::AtMost => ordering.is_le(),
            Self::AtLeast => ordering.is_ge(),
            Self::Less => ordering.is_lt(),
            Self::More => ordering.is_gt(),
            Self::Equal => ordering.is_eq(),
        }
    }
}

/// What rocminfo or nvidia-smi prints after `GPU-`. The UUID of an AMD GPU counts only whole,
/// as they all start alike.
fn serial(device: &Device, digits: usize) -> Option<String> {
    if device.claims.is_by(AMD) && digits < 32 {
        device.unique_id.map(|id| id.to_string())
    } else {
        device.uuid.map(|uuid| uuid.digits())
    }
}

/// A glob may start anywhere in the name, so that `RX 7900*` finds `AMD Radeon RX 7900 XTX`.
fn name_holds(pattern: &str, device: &Device) -> Option<bool> {
    // While the chip is unknown, the driver's name may be the false one.
    let true_name = device.overridden().map(|_| device.true_name());
    let mut names =
        device.model.iter().chain(&true_name).map(|name| printable(name).to_lowercase()).peekable();
    names.peek()?;
    let glob = pattern.contains(['*', '?']).then(|| WildMatch::new(&format!("*{pattern}")));
    Some(names.any(|name| {
        name.contains(pattern) || glob.as_ref().is_some_and(|glob| glob.matches(&name))
    }))
}
