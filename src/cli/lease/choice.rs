//! What a job could lease: the visible GPUs, or their tiles, and the bytes that stand for each in the
//! lock file.

use std::collections::BTreeSet;

use crate::config::error::cite;
use crate::config::{AssumeTrue, Properties, Rule, Rules};
use crate::gpu::{Kind, PciAddress, Topology, Uuid, Vendor};
use crate::opencl::{Device, View};
use crate::policy::Verdict;

use super::lock_file::{ByteRange, overlap};
use crate::cli::probe::resolved::{ListedGpu, Resolved};

/// A unit that a job may be given.
#[derive(Clone)]
pub struct Choice {
    pub unit: LeaseUnit,
    /// The selector that picks the unit's first visible device, for `CLSTEER_ONLY`.
    pub selector: String,
    properties: Properties,
}

/// The bytes of a region that stand for units: one for each of 256 tiles, for each of 2^32 cards.
/// Two units that came to share a byte would only be leased in turn.
pub const UNIT_BYTES: ByteRange = 0..1 << 40;

/// What is leased as one: a card, a partition, or one tile of a card.
#[derive(Clone, PartialEq)]
pub struct LeaseUnit {
    /// Its PCI address or UUID, which is the same under every driver.
    pub key: String,
    /// Its part of [`UNIT_BYTES`]. A card's includes those of its tiles, so their leases exclude
    /// each other.
    pub bytes: ByteRange,
}

/// The visible units, in the order that programs see. A card that OpenCL shows as tiles is offered
/// as those.
pub fn all(resolved: &Resolved) -> Vec<Choice> {
    let (gpus, devices) = (whole_gpus(resolved), opencl_devices(resolved));
    if gpus.is_empty() {
        return devices;
    }
    let split = |card: Choice| {
        let is_its_tile =
            |other: &&Choice| other.unit != card.unit && other.unit.overlaps(&card.unit);
        let tiles: Vec<Choice> = devices.iter().filter(is_its_tile).cloned().collect();
        if tiles.is_empty() { vec![card] } else { tiles }
    };
    gpus.into_iter().flat_map(split).collect()
}

/// Those of [`all`] that a lease may take, and the reasons for leaving the others out.
pub fn leasable(resolved: &Resolved) -> (Vec<Choice>, BTreeSet<String>) {
    let Resolved { rules, gpus, view, .. } = resolved;
    let has_card = gpus.iter().any(|listed| listed.properties.kind == Kind::Discrete);
    let skips_igpus = has_card && rules.only.is_none() && view.allocation.is_none();
    let (mut allowed, mut reasons) = (Vec::new(), BTreeSet::new());
    for choice in all(resolved) {
        if let Some(rule) =
            rules.system.as_ref().and_then(|system| forbidding_rule(system, &choice.properties))
        {
            reasons.insert(format!("leases are limited by the system's {rule}"));
        } else if skips_igpus && choice.properties.kind == Kind::Integrated {
            reasons.insert("an iGPU is leased only if a pin names it, as `--only gpu` does".into());
        } else {
            allowed.push(choice);
        }
    }
    (allowed, reasons)
}

/// Cites the system's rule that forbids leasing a GPU. A rule that hides only one driver's device
/// does not forbid it.
fn forbidding_rule(system: &Rules, device: &Properties) -> Option<String> {
    let gpu = &Properties { opencl: None, ..device.clone() };
    if let Verdict::Hidden(rule) = Verdict::by_hide_and_show(gpu, AssumeTrue::WHOLE_GPU, system) {
        return Some(cite("hide", &rule));
    }
    let pin = system.only.as_ref()?;
    let is_named = pin.value.iter().any(|rule| rule.value.may_match(device, AssumeTrue::WHOLE_GPU));
    (!is_named).then(|| format!("pin ({})", pin.origin))
}

/// Whether OpenCL's drivers must be started to find the choices, given what the kernel alone shows.
/// Only they tell an Intel card's tiles apart, which GPUs a driver has, and what an index means.
pub fn needs_opencl_devices(resolved: &Resolved) -> bool {
    let is_intel_card = |ListedGpu { gpu, properties, .. }: &ListedGpu| {
        gpu.vendor() == Some(Vendor::Intel) && properties.kind == Kind::Discrete
    };
    let needs_driver = |(_, rule): (_, Rule)| {
        resolved.gpus.iter().any(|listed| rule.value.needs_driver_for(&listed.properties))
    };
    whole_gpus(resolved).is_empty()
        || resolved.rules.system.iter().flat_map(|system| system.selectors()).any(needs_driver)
        || resolved.gpus.iter().any(is_intel_card)
        || resolved.rules.pinned().iter().any(|pin| pin.value.is_about_opencl())
}

/// The whole GPUs on which a job can compute. Empty if only OpenCL is steered.
fn whole_gpus(resolved: &Resolved) -> Vec<Choice> {
    let Resolved { plan, rules, gpus, .. } = resolved;
    let choice = |&address: &PciAddress| {
        let ListedGpu { gpu, properties, .. } =
            gpus.iter().find(|listed| listed.gpu.address == address)?;
        let can_compute = match gpu.vendor()? {
            Vendor::Amd => plan.amd.hip.contains(&address) && plan.amd.opencl.contains(&address),
            Vendor::Nvidia => gpu.has_nvidia_driver(),
            _ => properties.kind == Kind::Discrete,
        };
        // The pin may also name a driver, which must hold in the job too.
        let mut pins = rules.pinned().iter().map(|rule| &rule.value);
        let selector = match pins.find(|pin| pin.may_match(properties, AssumeTrue::WHOLE_GPU)) {
            Some(pin) if pin.is_about_opencl() && pin.index().is_none() => {
                resolved
                    .view
                    .visible()
                    .find(|device| device.properties.address == Some(address))?;
                format!("{address} {pin}")
            }
            _ => address.to_string(),
        };
        can_compute.then(|| Choice {
            unit: LeaseUnit::whole(address),
            selector,
            properties: properties.clone(),
        })
    };
    if rules.steers_other_apis() {
        plan.usable.iter().filter_map(choice).collect()
    } else {
        Vec::new()
    }
}

/// The units behind OpenCL's visible devices, each once.
fn opencl_devices(resolved: &Resolved) -> Vec<Choice> {
    let mut choices: Vec<Choice> = Vec::new();
    for device in resolved.view.visible() {
        let Some(unit) = LeaseUnit::from_device(device, &resolved.view) else { continue };
        let Some(selector) = resolved.stable_selector(&device.properties) else { continue };
        if !choices.iter().any(|choice| choice.unit.overlaps(&unit)) {
            choices.push(Choice {
                unit,
                selector: selector.to_string(),
                properties: device.properties.clone(),
            });
        }
    }
    choices
}

impl LeaseUnit {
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

    /// One tile of a card. Intel's driver numbers them in the last byte of their UUID.
    fn tile(address: PciAddress, uuid: Uuid) -> Self {
        let byte = Self::whole(address).bytes.start + i64::from(uuid.0[15]);
        Self { key: uuid.to_string(), bytes: byte..byte + 1 }
    }

    /// The unit that a device is on. `None` if it is no GPU, or has neither a known address nor a
    /// UUID.
    pub fn from_device(device: &Device, view: &View) -> Option<Self> {
        match (device.properties.address, device.properties.uuid) {
            _ if !device.properties.kind.is_gpu() => None,
            (Some(address), Some(uuid)) if is_tile(device, view) => Some(Self::tile(address, uuid)),
            (Some(address), _) => Some(Self::whole(address)),
            (None, uuid) => uuid.map(|uuid| Self::card(uuid.to_string(), crc32fast::hash(&uuid.0))),
        }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        overlap(&self.bytes, &other.bytes)
    }
}

/// Whether a device is one tile of a card. Intel's driver shows those with one address and
/// different UUIDs.
fn is_tile(device: &Device, view: &View) -> bool {
    view.devices.iter().any(|other| {
        other.platform == device.platform
            && other.properties.address == device.properties.address
            && other.properties.uuid != device.properties.uuid
    })
}
