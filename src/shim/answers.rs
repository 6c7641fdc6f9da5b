//! Our answers to `clGetDeviceInfo`, worked out once for each device.

use std::collections::BTreeMap;
use std::ffi::c_void;

use crate::cl::sys::*;
use crate::cl::{Handle, ask_bytes, ask_handles, ask_text, ask_value, handle_bytes};
use crate::driver::Platform;
use crate::identity::{Device, Place};
use crate::machine::AMD;
use crate::rules::Naming;
use crate::sort;

/// The queries that we ever answer.
const STEERED: [cl_uint; 16] = [
    CL_DEVICE_NAME,
    CL_DRIVER_VERSION,
    CL_DEVICE_BOARD_NAME_AMD,
    CL_DEVICE_GFXIP_MAJOR_AMD,
    CL_DEVICE_GFXIP_MINOR_AMD,
    CL_DEVICE_TOPOLOGY_AMD,
    CL_DEVICE_NUM_P2P_DEVICES_AMD,
    CL_DEVICE_P2P_DEVICES_AMD,
    CL_DEVICE_EXTENSIONS,
    CL_DEVICE_EXTENSIONS_WITH_VERSION,
    CL_DEVICE_PCI_BUS_INFO_KHR,
    CL_DEVICE_UUID_KHR,
    CL_DRIVER_UUID_KHR,
    CL_DEVICE_LUID_VALID_KHR,
    CL_DEVICE_LUID_KHR,
    CL_DEVICE_NODE_MASK_KHR,
];

/// Queries are looked up by their low byte, which differs for all of [`STEERED`].
pub const BUCKETS: usize = 256;

#[inline(always)]
pub const fn bucket(query: cl_uint) -> usize {
    query as usize % BUCKETS
}

/// For each bucket, the place in [`STEERED`] of the query that falls into it.
const PLACES: [u8; BUCKETS] = {
    let mut places = [u8::MAX; BUCKETS];
    let mut place = 0;
    while place < STEERED.len() {
        assert!(places[bucket(STEERED[place])] == u8::MAX, "two steered queries share a bucket");
        places[bucket(STEERED[place])] = place as u8;
        place += 1;
    }
    places
};

pub fn is_steered(query: cl_uint) -> bool {
    STEERED.contains(&query)
}

/// What we say for one device in place of its driver.
#[derive(Default)]
pub struct Answers([Option<Box<[u8]>>; STEERED.len()]);

impl Answers {
    /// `query` must be a steered one.
    #[inline(always)]
    pub fn get(&self, query: cl_uint) -> Option<&[u8]> {
        self.0[Self::place(query)].as_deref()
    }

    #[inline(always)]
    fn place(query: cl_uint) -> usize {
        usize::from(PLACES[bucket(query)]) % STEERED.len()
    }

    /// Each query that has an answer, with a bit that no other query has.
    pub fn queries(&self) -> impl Iterator<Item = (cl_uint, u32)> {
        STEERED
            .into_iter()
            .filter(|&query| self.get(query).is_some())
            .map(|query| (query, 1 << Self::place(query)))
    }

    fn set(&mut self, query: cl_uint, bytes: impl Into<Box<[u8]>>) {
        debug_assert!(is_steered(query));
        self.0[Self::place(query)] = Some(bytes.into());
    }

    fn set_text(&mut self, query: cl_uint, text: &str) {
        self.set(query, [text.as_bytes(), b"\0"].concat());
    }

    /// `visible` has the position of each of the platform's visible devices.
    ///
    /// # Safety
    /// `handle` is the platform's handle of `device`.
    pub unsafe fn new(
        platform: &Platform,
        handle: Handle,
        device: &Device,
        naming: &Naming,
        visible: &BTreeMap<Handle, usize>,
    ) -> Self {
        // SAFETY: the caller's promise, and only the `ask_…` functions call the result.
        let query = |name| unsafe { platform.query(handle, name) };
        let mut answers = Self::default();
        answers.rename(device, naming);
        if device.claims.is_by(AMD) {
            answers.locate(device, query);
            answers.filter_peers(visible, query);
        }
        answers
    }

    fn rename(&mut self, device: &Device, naming: &Naming) {
        if naming.name != device.claims.name {
            self.set_text(CL_DEVICE_NAME, &naming.name);
        }
        if let Some(board) = &naming.board {
            self.set_text(CL_DEVICE_BOARD_NAME_AMD, board);
        }
        if let Some((isa, target)) = naming.hidden_override {
            self.set(CL_DEVICE_GFXIP_MAJOR_AMD, u32::from(isa.major).to_ne_bytes());
            self.set(CL_DEVICE_GFXIP_MINOR_AMD, u32::from(isa.minor).to_ne_bytes());
            // Kernel caches key on name and version, and the code is still for the claimed ISA.
            self.set_text(
                CL_DRIVER_VERSION,
                &format!("{} [{target}]", device.claims.driver_version),
            );
        }
    }

    /// Repairs the topology, and adds Khronos' two identity extensions where they are missing.
    fn locate<Q: Fn(usize, *mut c_void, *mut usize) -> cl_int>(
        &mut self,
        device: &Device,
        query: impl Fn(cl_uint) -> Q,
    ) {
        let (claims, &Place::Certain(address)) = (&device.claims, &device.place) else { return };
        if claims.topology.is_some_and(|claimed| claimed != address.topology) {
            let crate::machine::Topology { bus, device, function } = address.topology;
            let topology =
                AmdTopology { kind: AmdTopology::PCIE, unused: [0; 17], bus, device, function };
            self.set(CL_DEVICE_TOPOLOGY_AMD, topology.to_bytes());
        }
        let mut added = Vec::new();
        if claims.pci_bus_info.is_none() {
            self.set(CL_DEVICE_PCI_BUS_INFO_KHR, address.to_bytes());
            added.push("cl_khr_pci_bus_info");
        }
        if let (None, Some(uuid)) = (claims.uuid, device.uuid) {
            self.set(CL_DEVICE_UUID_KHR, uuid.0);
            self.set(CL_DRIVER_UUID_KHR, driver_uuid(device));
            // A LUID is a Windows notion.
            self.set(CL_DEVICE_LUID_VALID_KHR, [0; 4]);
            self.set(CL_DEVICE_LUID_KHR, [0; 8]);
            self.set(CL_DEVICE_NODE_MASK_KHR, [0; 4]);
            added.push("cl_khr_device_uuid");
        }
        let Some(listed) = ask_text(query(CL_DEVICE_EXTENSIONS)) else { return };
        added.retain(|extension| !listed.split(' ').any(|known| known == *extension));
        if added.is_empty() {
            return;
        }
        // Some programs search for a name and the space after it, where the driver has one.
        let end = if listed.ends_with(' ') { " " } else { "" };
        self.set_text(
            CL_DEVICE_EXTENSIONS,
            format!("{} {}{end}", listed.trim_end(), added.join(" ")).trim_start(),
        );
        if let Ok(mut versions) = ask_bytes(query(CL_DEVICE_EXTENSIONS_WITH_VERSION)) {
            versions.extend(added.into_iter().flat_map(name_version));
            self.set(CL_DEVICE_EXTENSIONS_WITH_VERSION, versions);
        }
    }

    fn filter_peers<Q: Fn(usize, *mut c_void, *mut usize) -> cl_int>(
        &mut self,
        visible: &BTreeMap<Handle, usize>,
        query: impl Fn(cl_uint) -> Q,
    ) {
        let Some(count @ 1..) = ask_value::<u32>(query(CL_DEVICE_NUM_P2P_DEVICES_AMD)) else {
            return;
        };
        let mut peers =
            ask_handles(count as usize, query(CL_DEVICE_P2P_DEVICES_AMD)).unwrap_or_default();
        peers.retain(|peer| visible.contains_key(peer));
        sort::by_key(&mut peers, |peer| visible[peer]);
        self.set(CL_DEVICE_NUM_P2P_DEVICES_AMD, (peers.len() as u32).to_ne_bytes());
        self.set(CL_DEVICE_P2P_DEVICES_AMD, handle_bytes(&peers));
    }
}

/// A `cl_name_version` for version 1.0.0 of an extension.
fn name_version(extension: &str) -> Vec<u8> {
    let mut entry = [&(1_u32 << 22).to_ne_bytes(), extension.as_bytes()].concat();
    entry.resize(4 + 64, 0);
    entry
}

/// The same for one release of one driver in every process: its 128-bit FNV-1a hash.
fn driver_uuid(device: &Device) -> [u8; 16] {
    const OFFSET_BASIS: u128 = 0x6c62_272e_07bb_0142_62b8_2175_6295_c58d;
    const PRIME: u128 = (1 << 88) + 0x13b;
    let text = device.driver.family.bytes().chain(device.claims.driver_version.bytes());
    text.fold(OFFSET_BASIS, |hash, byte| (hash ^ u128::from(byte)).wrapping_mul(PRIME))
        .to_be_bytes()
}
