//! `list --json`. Scripts rely on these fields, so one may be added but never changed.

use clsteer::identity::{Device, Place};
use clsteer::machine::{DeviceType, Isa, PciAddress, PciId, Uuid};
use clsteer::rules::lasting_selector;
use serde::Serialize;

use super::Listing;
use crate::lease::Holder;

#[derive(Serialize)]
pub struct Document<'a> {
    version: u32,
    devices: Vec<Row<'a>>,
}

#[derive(Serialize)]
struct Row<'a> {
    index: usize,
    position: Option<String>,
    name: &'a str,
    reported_name: &'a str,
    model: Option<&'a str>,
    isa: Option<String>,
    reported_isa: Option<String>,
    r#type: DeviceType,
    kind: &'static str,
    vendor: Option<&'a str>,
    driver: &'a str,
    platform: &'a str,
    pci: Option<PciAddress>,
    pci_candidates: &'a [PciAddress],
    pci_id: Option<PciId>,
    uuid: Option<Uuid>,
    compute_units: Option<u32>,
    reported_compute_units: Option<u32>,
    memory: Option<u64>,
    overridden: Option<bool>,
    incompatible: Option<bool>,
    duplicate: bool,
    visible: bool,
    reason: String,
    selector: Option<String>,
    lease: Option<&'a Holder>,
}

pub fn document<'a>(listing: &'a Listing) -> Document<'a> {
    let view = &listing.view;
    let row = |device: &'a Device| Row {
        index: device.index,
        position: view.position(device),
        name: &view.outcomes[device.index].naming.name,
        reported_name: &device.claims.name,
        model: device.model.as_deref(),
        isa: device.isa.as_ref().map(Isa::to_string),
        reported_isa: device.claimed_isa.as_ref().map(Isa::to_string),
        r#type: device.claims.device_type,
        kind: device.kind.name(),
        vendor: device.vendor.as_deref(),
        driver: &device.driver.family,
        platform: &listing.survey.machine.platforms[device.platform].name,
        pci: device.place.address(),
        pci_candidates: if let Place::OneOf(addresses) = &device.place { addresses } else { &[] },
        pci_id: device.pci_id,
        uuid: device.uuid,
        compute_units: device.compute_units,
        reported_compute_units: device.claims.compute_units,
        memory: device.claims.memory,
        overridden: device.overridden(),
        incompatible: device.incompatible(),
        duplicate: device.duplicate,
        visible: view.outcomes[device.index].verdict.is_visible(),
        reason: view.steps(device).join("; "),
        selector: lasting_selector(device, &view.devices).map(|selector| selector.to_string()),
        lease: listing.holders.get(&device.index),
    };
    Document { version: 1, devices: listing.devices().map(row).collect() }
}
