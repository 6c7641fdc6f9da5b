//! The topology of AMD's compute driver, which an HSA override does not touch.

use std::path::Path;

use super::{attribute, sorted_entries};
use crate::machine::{KfdNode, PciAddress, PciId, Topology, UniqueId};

pub(super) fn read(sysfs: &Path) -> Vec<KfdNode> {
    let nodes =
        sorted_entries(&sysfs.join("class/kfd/kfd/topology/nodes"), |name| name.parse().ok());
    // A node that a device cgroup denies cannot be read, and the runtime skips it too.
    let read = |(node, path): (u32, std::path::PathBuf)| {
        Some(parse(node, &attribute(&path.join("properties"))?))
    };
    nodes.into_iter().filter_map(read).collect()
}

/// Parses a node's `properties`: lines of a key and a decimal number.
pub fn parse(node: u32, properties: &str) -> KfdNode {
    let lines: Vec<(&str, &str)> =
        properties.lines().filter_map(|line| line.split_once(' ')).collect();
    let number = |key: &str| lines.iter().find(|line| line.0 == key)?.1.trim().parse::<u64>().ok();
    let positive = |key| number(key).filter(|&value| value > 0);
    let small = |key| u32::try_from(positive(key)?).ok();
    let Some(simd_count) = small("simd_count") else {
        return KfdNode { node, ..KfdNode::default() };
    };
    let address = || {
        let [bus, slot] = u16::try_from(number("location_id")?).ok()?.to_be_bytes();
        // Old kernels do not give the domain.
        let domain = number("domain").unwrap_or(0).try_into().ok()?;
        Some(PciAddress { domain, topology: Topology::from_packed(bus, slot) })
    };
    let id = || {
        let (vendor, device) = (positive("vendor_id")?, positive("device_id")?);
        Some(PciId { vendor: vendor.try_into().ok()?, device: device.try_into().ok()? })
    };
    KfdNode {
        node,
        address: address(),
        id: id(),
        gfx_target_version: small("gfx_target_version"),
        compute_units: small("simd_per_cu")
            .map(|per_unit| simd_count / per_unit)
            .filter(|&units| units > 0),
        unique_id: positive("unique_id").map(UniqueId),
        render_minor: small("drm_render_minor"),
    }
}
