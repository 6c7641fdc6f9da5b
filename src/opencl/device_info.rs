//! The `clGetDeviceInfo` queries that we answer in place of the driver, precomputed for each device.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;

use super::code_object::Relabelling;
use super::device::Device;
use super::ffi::reply::ask_bytes;
use super::ffi::sys::*;
use super::ffi::{DeviceId, DriverDevice, InfoReply, Result};
use super::join::Location;
use super::view::{HiddenOverride, Naming};
use crate::gpu::{PciAddress, Topology, Vendor};

/// Whether we answer this query for any device. All others go straight to the driver.
#[inline(always)]
pub fn is_intercepted(param_name: cl_uint) -> bool {
    matches!(
        param_name,
        CL_DEVICE_NAME
            | CL_DRIVER_VERSION
            | CL_DEVICE_BOARD_NAME_AMD
            | CL_DEVICE_GFXIP_MAJOR_AMD
            | CL_DEVICE_GFXIP_MINOR_AMD
            | CL_DEVICE_TOPOLOGY_AMD
            | CL_DEVICE_NUM_P2P_DEVICES_AMD
            | CL_DEVICE_P2P_DEVICES_AMD
            | CL_DEVICE_EXTENSIONS
            | CL_DEVICE_EXTENSIONS_WITH_VERSION
            | CL_DEVICE_PCI_BUS_INFO_KHR
            | CL_DEVICE_UUID_KHR
            | CL_DRIVER_UUID_KHR
            | CL_DEVICE_LUID_VALID_KHR
            | CL_DEVICE_LUID_KHR
            | CL_DEVICE_NODE_MASK_KHR
    )
}

/// The values that replace or add to a driver's answers for one device.
pub struct CachedInfo {
    /// Sorted by query.
    values: Vec<(cl_uint, Vec<u8>)>,
    /// The driver is AMD's, whose quirks programs may rely on.
    is_amd: bool,
    pub relabelling: Option<Relabelling>,
}

impl CachedInfo {
    /// Computes the values. `positions` maps the platform's visible devices to their positions.
    pub fn new(
        handle: DriverDevice,
        device: &Device,
        naming: &Naming,
        positions: &BTreeMap<DeviceId, usize>,
    ) -> Self {
        let (is_amd, relabelling) = (device.driver.is_amd(), naming.relabelling);
        let mut info = Self { values: Vec::new(), is_amd, relabelling };
        info.rename(device, naming);
        if device.reported.is_by(Vendor::Amd) {
            if let Location::Certain(address) = device.location {
                info.repair_topology(device, address.topology);
                info.add_identity_extensions(handle, device, address);
            }
            info.filter_peers(handle, positions);
        }
        info.values.sort_by_key(|&(param_name, _)| param_name);
        info
    }

    pub fn get(&self, param_name: cl_uint) -> Option<&[u8]> {
        let found = self.values.iter().find(|&&(known, _)| known >= param_name);
        found.filter(|&&(known, _)| known == param_name).map(|(_, value)| value.as_slice())
    }

    /// Writes one of our values to the caller's buffer, with the quirks of the device's driver.
    pub fn send(&self, param_name: cl_uint, value: &[u8], mut reply: InfoReply) -> Result {
        if !self.is_amd {
            return reply.send(value);
        }
        // AMD's runtime does not tell the size of its list of peers.
        if param_name == CL_DEVICE_P2P_DEVICES_AMD && reply.capacity() < value.len().max(1) {
            return Err(CL_INVALID_VALUE);
        }
        let result = reply.send(value);
        // AMD's runtime zeroes the rest of the buffer, so programs read its 32-bit answers into
        // wider variables. It truncates a list of extensions that does not fit.
        if result.is_ok() {
            reply.zero_from(value.len());
        } else if param_name == CL_DEVICE_EXTENSIONS && reply.capacity() > 0 {
            reply.write_truncated(value);
            reply.zero_from(reply.capacity() - 1);
        }
        result
    }

    fn set(&mut self, param_name: cl_uint, value: impl Into<Vec<u8>>) {
        debug_assert!(is_intercepted(param_name));
        self.values.push((param_name, value.into()));
    }

    fn set_text(&mut self, param_name: cl_uint, text: &str) {
        self.set(param_name, [text.as_bytes(), b"\0"].concat());
    }

    fn rename(&mut self, device: &Device, naming: &Naming) {
        if naming.name != device.reported.name {
            self.set_text(CL_DEVICE_NAME, &naming.name);
        }
        if let Some(board) = &naming.board {
            self.set_text(CL_DEVICE_BOARD_NAME_AMD, board);
        }
        if let Some(HiddenOverride { true_isa, compiles_for }) = naming.hidden_override {
            self.set(CL_DEVICE_GFXIP_MAJOR_AMD, u32::from(true_isa.major).to_ne_bytes());
            self.set(CL_DEVICE_GFXIP_MINOR_AMD, u32::from(true_isa.minor).to_ne_bytes());
            // Kernel caches key on name and version, and the code is still for the override's ISA.
            let version = &device.reported.driver_version;
            self.set_text(CL_DRIVER_VERSION, &format!("{version} [{compiles_for}]"));
        }
    }

    /// Corrects `CL_DEVICE_TOPOLOGY_AMD` if the driver reports a wrong PCI address.
    fn repair_topology(&mut self, device: &Device, topology: Topology) {
        if device.reported.topology.is_some_and(|reported| reported != topology) {
            let mut answer: AmdTopology = [0; 24];
            answer[..4].copy_from_slice(&CL_DEVICE_TOPOLOGY_TYPE_PCIE_AMD.to_ne_bytes());
            answer[21..].copy_from_slice(&[topology.bus, topology.device, topology.function]);
            self.set(CL_DEVICE_TOPOLOGY_AMD, answer);
        }
    }

    /// Adds those of `cl_khr_pci_bus_info` and `cl_khr_device_uuid` that the driver lacks.
    fn add_identity_extensions(&mut self, handle: DriverDevice, device: &Device, at: PciAddress) {
        let mut added = Vec::new();
        if device.reported.pci_bus_info.is_none() {
            self.set(CL_DEVICE_PCI_BUS_INFO_KHR, at.to_bytes());
            added.push("cl_khr_pci_bus_info");
        }
        if let (None, Some(uuid)) = (device.reported.uuid, device.properties.uuid) {
            self.set(CL_DEVICE_UUID_KHR, uuid.0);
            self.set(CL_DRIVER_UUID_KHR, driver_uuid(device));
            // Only Windows has a LUID.
            self.set(CL_DEVICE_LUID_VALID_KHR, [0; 4]);
            self.set(CL_DEVICE_LUID_KHR, [0; 8]);
            self.set(CL_DEVICE_NODE_MASK_KHR, [0; 4]);
            added.push("cl_khr_device_uuid");
        }
        self.list_extensions(handle, added);
    }

    fn list_extensions(&mut self, handle: DriverDevice, mut added: Vec<&str>) {
        let Some(listed) = handle.text(CL_DEVICE_EXTENSIONS) else { return };
        added.retain(|extension| !listed.split(' ').any(|known| known == *extension));
        if added.is_empty() {
            return;
        }
        // Some programs search for a name and the space after it, where the driver has one.
        let end = if listed.ends_with(' ') { " " } else { "" };
        let extended = format!("{} {}{end}", listed.trim_end(), added.join(" "));
        self.set_text(CL_DEVICE_EXTENSIONS, extended.trim_start());

        let versions = ask_bytes(|reply| handle.info(CL_DEVICE_EXTENSIONS_WITH_VERSION, reply));
        if let Ok(mut versions) = versions {
            versions.extend(added.into_iter().flat_map(name_version));
            self.set(CL_DEVICE_EXTENSIONS_WITH_VERSION, versions);
        }
    }

    /// Removes hidden devices from `CL_DEVICE_P2P_DEVICES_AMD`, and puts the others in our order.
    fn filter_peers(&mut self, handle: DriverDevice, positions: &BTreeMap<DeviceId, usize>) {
        let Some(mut peers) = handle.peers() else { return };
        peers.retain(|peer| positions.contains_key(peer));
        peers.sort_by_key(|peer| positions[peer]);
        self.set(CL_DEVICE_NUM_P2P_DEVICES_AMD, (peers.len() as u32).to_ne_bytes());
        self.set(CL_DEVICE_P2P_DEVICES_AMD, DeviceId::to_bytes(&peers));
    }
}

/// A `cl_name_version` for version 1.0.0 of an extension.
fn name_version(extension: &str) -> Vec<u8> {
    let mut entry = [&(1_u32 << 22).to_ne_bytes(), extension.as_bytes()].concat();
    entry.resize(4 + 64, 0);
    entry
}

/// A `CL_DRIVER_UUID_KHR` that is the same in every process: a hash of the driver's name and version.
fn driver_uuid(device: &Device) -> [u8; 16] {
    let text = format!("{}{}", device.driver.name(), device.reported.driver_version);
    const_fnv1a_hash::fnv1a_hash_str_128(&text).to_be_bytes()
}
