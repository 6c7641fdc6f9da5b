//! Leases, which keep jobs from sharing a GPU.

pub mod directory;
pub mod holders;
pub mod keeper;
pub mod lock_file;
pub mod queue;

use std::collections::BTreeSet;

use clsteer::config::error::cite;
use clsteer::config::{AssumeTrue, Properties, Rule, Rules};
use clsteer::gpu::{Kind, PciAddress, Topology, Uuid, Vendor};
use clsteer::opencl::{Device, View};
use clsteer::policy::Verdict;

use crate::probe::resolved::{ListedGpu, Resolved};
use lock_file::{ByteRange, overlap};

// What a job could lease.

#[derive(Clone)]
pub struct Choice {
    pub unit: Unit,
    /// Picks the unit's first visible device.
    pub selector: String,
    properties: Properties,
}

/// In the order that programs see.
pub fn choices(resolved: &Resolved) -> Vec<Choice> {
    let (among_gpus, among_devices) =
        (choices_among_gpus(resolved), choices_among_devices(resolved));
    if among_gpus.is_empty() {
        return among_devices;
    }
    let split = |card: Choice| {
        let is_its_tile =
            |other: &&Choice| other.unit != card.unit && other.unit.overlaps(&card.unit);
        let tiles: Vec<Choice> = among_devices.iter().filter(is_its_tile).cloned().collect();
        if tiles.is_empty() { vec![card] } else { tiles }
    };
    among_gpus.into_iter().flat_map(split).collect()
}

/// Those of [`choices`] that a lease may take, and why it may not take the others.
pub fn for_lease(resolved: &Resolved) -> (Vec<Choice>, BTreeSet<String>) {
    let Resolved { rules, gpus, view, .. } = resolved;
    let has_card = gpus.iter().any(|listed| listed.properties.kind == Kind::Discrete);
    let spares_igpus = has_card && rules.only.is_none() && view.allocation.is_none();
    let (mut allowed, mut reasons) = (Vec::new(), BTreeSet::new());
    for choice in choices(resolved) {
        if let Some(rule) = rules.system.as_ref().and_then(|system| ban(system, &choice.properties))
        {
            reasons.insert(format!("leases keep to the system's {rule}"));
        } else if spares_igpus && choice.properties.kind == Kind::Integrated {
            reasons.insert("an iGPU is leased only if a pin names it, as `--only gpu` does".into());
        } else {
            allowed.push(choice);
        }
    }
    (allowed, reasons)
}

/// The rule that keeps leases off a GPU. One that hides a driver's device leaves the GPU to others.
fn ban(system: &Rules, device: &Properties) -> Option<String> {
    let gpu = &Properties { opencl: None, ..device.clone() };
    if let Verdict::Hidden(rule) = Verdict::by_hide_and_show(gpu, AssumeTrue::WHOLE_GPU, system) {
        return Some(cite("hide", &rule));
    }
    let pin = system.only.as_ref()?;
    let is_named = pin.value.iter().any(|rule| rule.value.may_match(device, AssumeTrue::WHOLE_GPU));
    (!is_named).then(|| format!("pin ({})", pin.origin))
}

/// Whether a lease can do without OpenCL's devices. Only those tell an Intel card's tiles apart,
/// which GPUs a driver has, and what an index means.
pub fn has_gpus_to_offer(resolved: &Resolved) -> bool {
    let is_intels_card = |ListedGpu { gpu, properties, .. }: &ListedGpu| {
        gpu.vendor() == Some(Vendor::Intel) && properties.kind == Kind::Discrete
    };
    let needs_driver = |(_, rule): (_, Rule)| {
        resolved.gpus.iter().any(|listed| rule.value.needs_driver_for(&listed.properties))
    };
    !choices_among_gpus(resolved).is_empty()
        && !resolved.rules.system.iter().flat_map(|system| system.selectors()).any(needs_driver)
        && !resolved.gpus.iter().any(is_intels_card)
        && !resolved.rules.pinned().iter().any(|pin| pin.value.is_about_opencl())
}

/// With other APIs steered, the whole GPUs on which a job can compute.
fn choices_among_gpus(resolved: &Resolved) -> Vec<Choice> {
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
            unit: Unit::whole(address),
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

fn choices_among_devices(resolved: &Resolved) -> Vec<Choice> {
    let mut choices: Vec<Choice> = Vec::new();
    for device in resolved.view.visible() {
        let Some(unit) = Unit::of(device, &resolved.view) else { continue };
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

/// Each of 2^32 cards has a byte for each of 256 tiles. Two units that came to share a byte would
/// only be leased in turn.
pub const UNIT_BYTES: ByteRange = 0..1 << 40;

/// What is leased as one: a card, a partition, or one tile of a card.
#[derive(Clone, PartialEq)]
pub struct Unit {
    /// Names it under every driver.
    pub key: String,
    /// A whole card's include those of its tiles, so their leases exclude each other.
    pub bytes: ByteRange,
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

/// Intel's driver shows a card's tiles as devices with one address and different UUIDs.
fn is_tile(device: &Device, view: &View) -> bool {
    view.devices.iter().any(|other| {
        other.platform == device.platform
            && other.properties.address == device.properties.address
            && other.properties.uuid != device.properties.uuid
    })
}
