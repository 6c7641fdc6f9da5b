//! `list --json`. Scripts rely on these fields, so one may be added but never changed.

use std::collections::BTreeMap;

use crate::config::Api;
use crate::gpu::{Access, Isa, Kind, PciAddress, PciId, Uuid};
use crate::opencl::{Device, DeviceType, Location};
use serde::Serialize;

use crate::cli::error::Result;
use crate::cli::probe::resolved::{ListedGpu, Resolved};
use crate::cli::sys::output;

/// `holders` has the holder of each lease, by the `#` of what is leased. `waiters` is the queue.
pub fn print(
    resolved: &Resolved,
    holders: &BTreeMap<usize, impl Serialize>,
    waiters: &[impl Serialize],
) -> Result {
    output::print_json(&Document {
        version: 1,
        devices: resolved
            .devices()
            .map(|device| device_record(resolved, device, holders))
            .collect(),
        gpus: resolved.gpus.iter().map(|listed| gpu_record(resolved, listed, holders)).collect(),
        allocation: resolved.view.allocation.as_ref().map(|allocation| &allocation.gpus[..]),
        waiters,
    })
}

#[derive(Serialize)]
struct Document<'a, H, W> {
    version: u32,
    devices: Vec<DeviceRecord<'a, H>>,
    gpus: Vec<GpuRecord<'a, H>>,
    #[serde(rename = "grant")]
    allocation: Option<&'a [PciAddress]>,
    waiters: &'a [W],
}

#[derive(Serialize)]
struct DeviceRecord<'a, H> {
    index: usize,
    position: Option<String>,
    name: &'a str,
    reported_name: &'a str,
    model: Option<&'a str>,
    isa: Option<Isa>,
    reported_isa: Option<Isa>,
    compiles_for: Option<Isa>,
    r#type: DeviceType,
    kind: Kind,
    vendor: Option<&'a str>,
    driver: String,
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
    lease: Option<&'a H>,
}

#[derive(Serialize)]
struct GpuRecord<'a, H> {
    index: Option<usize>,
    pci: PciAddress,
    pci_id: Option<PciId>,
    vendor: Option<&'a str>,
    kind: Kind,
    model: Option<&'a str>,
    isa: Option<Isa>,
    compute_units: Option<u32>,
    kernel_driver: Option<&'a str>,
    render_node: Option<String>,
    numa_node: Option<u32>,
    unique_id: Option<String>,
    accessible: Option<bool>,
    selector: String,
    devices: &'a [usize],
    positions: BTreeMap<String, Option<usize>>,
    lease: Option<&'a H>,
}

fn device_record<'a, H>(
    resolved: &'a Resolved,
    device: &'a Device,
    holders: &'a BTreeMap<usize, H>,
) -> DeviceRecord<'a, H> {
    let (view, Device { properties, reported, .. }) = (&resolved.view, device);
    DeviceRecord {
        index: device.index,
        position: view.position(device).map(|position| position.to_string()),
        name: &view.naming(device).name,
        reported_name: &reported.name,
        model: properties.model.as_deref(),
        isa: properties.isa,
        reported_isa: device.compiles_for,
        compiles_for: device.compiles_for.or(properties.isa),
        r#type: reported.device_type,
        kind: properties.kind,
        vendor: properties.vendor.as_deref(),
        driver: device.driver.name(),
        platform: &resolved.scan.platforms[device.platform].name,
        pci: properties.address,
        pci_candidates: match &device.location {
            Location::OneOf(addresses) => addresses,
            _ => &[],
        },
        pci_id: properties.pci_id,
        uuid: properties.uuid,
        compute_units: properties.compute_units,
        reported_compute_units: reported.compute_units,
        memory: properties.memory,
        overridden: properties.is_overridden(),
        incompatible: properties.is_incompatible(),
        duplicate: properties.is_duplicate(),
        visible: view.verdict(device).is_visible(),
        reason: view.steps(device).join("; "),
        selector: resolved.stable_selector(properties).map(|selector| selector.to_string()),
        lease: holders.get(&device.index),
    }
}

fn gpu_record<'a, H>(
    resolved: &Resolved,
    listed: &'a ListedGpu,
    holders: &'a BTreeMap<usize, H>,
) -> GpuRecord<'a, H> {
    let ListedGpu { gpu, properties, devices, .. } = listed;
    let position = |api: Api| (api.name(), resolved.position(api, listed));
    GpuRecord {
        index: properties.index,
        pci: gpu.address,
        pci_id: gpu.pci_id,
        vendor: properties.vendor.as_deref(),
        kind: properties.kind,
        model: properties.model.as_deref(),
        isa: properties.isa,
        compute_units: properties.compute_units,
        kernel_driver: gpu.kernel_driver.as_deref(),
        render_node: gpu.render_node.map(|node| node.to_string()),
        numa_node: gpu.numa_node,
        unique_id: gpu.printed_id(),
        accessible: gpu.access.map(|access| access == Access::Allowed),
        selector: gpu.address.to_string(),
        devices,
        positions: resolved.rules.steered().map(position).collect(),
        lease: properties.index.and_then(|index| holders.get(&index)),
    }
}
