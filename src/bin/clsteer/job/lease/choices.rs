//! What a job could lease.

use std::collections::BTreeSet;

use clsteer::config::{Doubt, Facts, Rule, Rules, cite};
use clsteer::inventory::{Kind, PciAddress, Vendor};
use clsteer::plan::Verdict;

use super::unit::Unit;
use crate::survey::{ListedGpu, Listing};

#[derive(Clone)]
pub struct Choice {
    pub unit: Unit,
    /// Picks the unit's first visible device.
    pub selector: String,
    facts: Facts,
}

/// In the order that programs see.
pub fn choices(listing: &Listing) -> Vec<Choice> {
    let (among_gpus, among_devices) = (choices_among_gpus(listing), choices_among_devices(listing));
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
pub fn for_lease(listing: &Listing) -> (Vec<Choice>, BTreeSet<String>) {
    let Listing { rules, gpus, view, .. } = listing;
    let has_card = gpus.iter().any(|listed| listed.facts.kind == Kind::Discrete);
    let spares_igpus = has_card && rules.only.is_none() && view.grant.is_none();
    let (mut allowed, mut reasons) = (Vec::new(), BTreeSet::new());
    for choice in choices(listing) {
        if let Some(rule) = rules.of_system.as_ref().and_then(|system| ban(system, &choice.facts)) {
            reasons.insert(format!("leases keep to the system's {rule}"));
        } else if spares_igpus && choice.facts.kind == Kind::Integrated {
            reasons.insert("an iGPU is leased only if a pin names it, as `--only gpu` does".into());
        } else {
            allowed.push(choice);
        }
    }
    (allowed, reasons)
}

/// The rule that keeps leases off a GPU. One that hides a driver's device leaves the GPU to others.
fn ban(system: &Rules, device: &Facts) -> Option<String> {
    let gpu = &Facts { opencl: None, ..device.clone() };
    if let Verdict::Hidden(rule) = Verdict::by_hide_and_show(gpu, Doubt::WHOLE_GPU, system) {
        return Some(cite("hide", &rule));
    }
    let pin = system.only.as_ref()?;
    let is_named = pin.value.iter().any(|rule| rule.value.may_match(device, Doubt::WHOLE_GPU));
    (!is_named).then(|| format!("pin ({})", pin.origin))
}

/// Whether a lease can do without OpenCL's devices. Only those tell an Intel card's tiles apart,
/// which GPUs a driver has, and what an index means.
pub fn has_gpus_to_offer(listing: &Listing) -> bool {
    let is_intels_card = |ListedGpu { gpu, facts, .. }: &ListedGpu| {
        gpu.vendor() == Some(Vendor::Intel) && facts.kind == Kind::Discrete
    };
    let needs_driver = |(_, rule): (_, Rule)| {
        listing.gpus.iter().any(|listed| rule.value.needs_driver_for(&listed.facts))
    };
    !choices_among_gpus(listing).is_empty()
        && !listing.rules.of_system.iter().flat_map(|system| system.selectors()).any(needs_driver)
        && !listing.gpus.iter().any(is_intels_card)
        && !listing.rules.pinned().iter().any(|pin| pin.value.is_about_opencl())
}

/// With other APIs steered, the whole GPUs on which a job can compute.
fn choices_among_gpus(listing: &Listing) -> Vec<Choice> {
    let Listing { plan, rules, gpus, .. } = listing;
    let choice = |&address: &PciAddress| {
        let ListedGpu { gpu, facts, .. } =
            gpus.iter().find(|listed| listed.gpu.address == address)?;
        let can_compute = match gpu.vendor()? {
            Vendor::Amd => plan.amd.hip.contains(&address) && plan.amd.opencl.contains(&address),
            Vendor::Nvidia => gpu.is_nvidias_own(),
            _ => facts.kind == Kind::Discrete,
        };
        // The pin may also name a driver, which must hold in the job too.
        let mut pins = rules.pinned().iter().map(|rule| &rule.value);
        let selector = match pins.find(|pin| pin.may_match(facts, Doubt::WHOLE_GPU)) {
            Some(pin) if pin.is_about_opencl() && pin.index().is_none() => {
                listing.view.visible().find(|device| device.facts.address == Some(address))?;
                format!("{address} {pin}")
            }
            _ => address.to_string(),
        };
        can_compute.then(|| Choice { unit: Unit::whole(address), selector, facts: facts.clone() })
    };
    if rules.steers_other_apis() {
        plan.usable.iter().filter_map(choice).collect()
    } else {
        Vec::new()
    }
}

fn choices_among_devices(listing: &Listing) -> Vec<Choice> {
    let mut choices: Vec<Choice> = Vec::new();
    for device in listing.view.visible() {
        let Some(unit) = Unit::of(device, &listing.view) else { continue };
        let Some(selector) = listing.lasting_selector(&device.facts) else { continue };
        if !choices.iter().any(|choice| choice.unit.overlaps(&unit)) {
            choices.push(Choice {
                unit,
                selector: selector.to_string(),
                facts: device.facts.clone(),
            });
        }
    }
    choices
}
