//! Attaches the devices of every driver to the machine's GPUs.

use super::claims::PlatformClaims;
use super::device::{Device, Findings, SharedFacts};
use super::duplicate;
use super::evidence::Evidence;
use super::join::Join;
use crate::config::{Facts, Rules};
use crate::plan::Machine;

/// The devices of all drivers that are not skipped, in the default order.
pub fn identify(machine: &Machine, platforms: &[PlatformClaims], rules: &Rules) -> Vec<Device> {
    let mut devices = Vec::new();
    for (platform, claims) in platforms.iter().enumerate() {
        if rules.skips(&claims.driver()).is_none() {
            devices.extend(devices_of(platform, machine, platforms));
        }
    }
    duplicate::mark(&mut devices);
    let arrival = |device: &Device| platforms[device.platform].arrival;
    devices.sort_by(|a, b| (arrival(a), a.default_order()).cmp(&(arrival(b), b.default_order())));
    for (index, device) in devices.iter_mut().enumerate() {
        device.index = index;
        device.facts.index = Some(index);
    }
    share_models(&mut devices);
    devices
}

/// Drivers have their own tables of models. A GPU goes by that of the driver that we prefer.
fn share_models(devices: &mut [Device]) {
    for nth in 0..devices.len() {
        let Facts { address: Some(address), .. } = devices[nth].facts else { continue };
        if devices[nth].facts.is_duplicate() {
            let mut facts = devices.iter().map(|device| &device.facts);
            let preferred =
                facts.find(|other| other.address == Some(address) && !other.is_duplicate());
            if let Some(model) = preferred.and_then(|preferred| preferred.model.clone()) {
                devices[nth].facts.model = Some(model);
            }
        }
    }
}

/// In the driver's order.
fn devices_of(platform: usize, machine: &Machine, platforms: &[PlatformClaims]) -> Vec<Device> {
    let Machine { hardware, amd_runtime, .. } = machine;
    let (driver, all_claims) = (platforms[platform].driver(), &platforms[platform].devices);
    let gather = |claims| Evidence::gather(claims, &driver, machine);
    let mut devices = Vec::new();
    for group in Join::run(all_claims.iter().map(gather).collect(), &driver, machine) {
        let (evidence, location) = (&group.evidence, &group.location);
        let kernel = &SharedFacts::of(&group.candidates);
        for ordinal in group.ordinals {
            let claims = &all_claims[ordinal];
            let findings = Findings { claims, driver: &driver, evidence, location, kernel };
            let mut facts = findings.facts(&hardware.models);
            // Rules go by what the variables ask for, whatever we have made of that.
            if let (true, Some(address)) = (driver.may_be_rocm(), facts.address) {
                if let Some(change) = amd_runtime.isa_at(address) {
                    facts.asked_isa = change.asked;
                }
            }
            devices.push(Device {
                index: 0,
                platform,
                ordinal,
                claims: claims.clone(),
                driver: driver.clone(),
                location: location.clone(),
                compiles_for: evidence.claimed_isa,
                facts,
            });
        }
    }
    devices.sort_by_key(|device| device.ordinal);
    devices
}
