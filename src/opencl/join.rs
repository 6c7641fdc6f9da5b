//! Matches the devices of one platform to the GPUs in sysfs.
//!
//! Drivers may report no PCI address, a wrong one, or one without its domain. So the join goes by
//! elimination:
//!
//! 1. A device's candidates are the GPUs at its address, or else all with its ids and chip.
//! 2. Weaker hints (ISA, compute units, memory) narrow those down.
//! 3. A GPU that is one device's only candidate is taken from all the others, until nothing changes.
//!
//! It never matches by position alone, as a visibility mask or a container can leave a driver any
//! subset of the GPUs. What stays ambiguous becomes [`Location::OneOf`]. The tests are in
//! `identify.rs`.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use log::debug;

use super::device::ReportedInfo;
use crate::config::{Driver, Family};
use crate::gpu::{Board, Chip, Gpu, Isa, Kind, PciAddress, PciId, Topology, Vendor};
use crate::policy::{Machine, amd};

/// Finds the GPU of each device. `devices` are one platform's, in its driver's order.
pub fn join<'g>(
    devices: &[ReportedInfo],
    driver: &'g Driver,
    machine: &'g Machine,
) -> Vec<Group<'g>> {
    let keys = devices.iter().map(|reported| MatchKey::new(reported, driver, machine));
    Join::run(keys.collect(), driver, machine)
}

/// Devices with equal [`MatchKey`]s, and the GPUs that they can be. Most groups have one device.
pub struct Group<'g> {
    pub match_key: MatchKey,
    /// The devices' positions in their driver's list.
    pub ordinals: Vec<usize>,
    pub location: Location,
    pub candidates: Vec<&'g Gpu>,
}

/// What is known of a device's PCI address.
#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    Certain(PciAddress),
    /// The driver reports it, but sysfs does not confirm it. The domain is assumed to be 0.
    Reported(PciAddress),
    /// One of these, in address order. Identical devices share the list, as there may be very many.
    OneOf(Arc<[PciAddress]>),
    Unknown,
}

impl Location {
    pub fn address(&self) -> Option<PciAddress> {
        match self {
            Self::Certain(address) | Self::Reported(address) => Some(*address),
            Self::OneOf(_) | Self::Unknown => None,
        }
    }

    /// Whether nothing rules this address out.
    pub fn may_be(&self, address: PciAddress) -> bool {
        match self {
            Self::Certain(own) | Self::Reported(own) => *own == address,
            Self::OneOf(addresses) => addresses.binary_search(&address).is_ok(),
            Self::Unknown => true,
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const MAX_SHOWN: usize = 8;
        match self {
            Self::Certain(address) => address.fmt(f),
            Self::Reported(address) => write!(f, "{address}, as its driver reports; not in sysfs"),
            Self::OneOf(addresses) if addresses.len() > MAX_SHOWN => {
                write!(f, "one of {}, from {} on", addresses.len(), addresses[0])
            }
            Self::OneOf(addresses) => {
                let addresses: Vec<String> = addresses.iter().map(ToString::to_string).collect();
                f.write_str(&addresses.join(" or "))
            }
            Self::Unknown => f.write_str("unknown"),
        }
    }
}

/// The state of one platform's join.
struct Join<'g> {
    gpus: &'g [Gpu],
    gpus_by_topology: BTreeMap<Topology, Vec<&'g Gpu>>,
    driver: &'g Driver,
    /// How many devices report each topology.
    devices_by_topology: BTreeMap<Topology, usize>,
}

impl<'g> Join<'g> {
    fn run(mut devices: Vec<MatchKey>, driver: &'g Driver, machine: &'g Machine) -> Vec<Group<'g>> {
        let gpus = &machine.gpus[..];
        let mut join = Self {
            gpus,
            gpus_by_topology: BTreeMap::new(),
            driver,
            devices_by_topology: BTreeMap::new(),
        };
        for gpu in gpus {
            join.gpus_by_topology.entry(gpu.address.topology).or_default().push(gpu);
        }
        for topology in devices.iter().filter_map(|device| device.topology) {
            *join.devices_by_topology.entry(topology).or_default() += 1;
        }
        if driver.is(Family::Rocm) {
            join.add_domains(&mut devices, &machine.expected_rocm_gpus());
        }

        let mut twins: BTreeMap<MatchKey, Vec<usize>> = BTreeMap::new();
        for (ordinal, match_key) in devices.into_iter().enumerate() {
            twins.entry(match_key).or_default().push(ordinal);
        }
        let mut groups: Vec<Group> = twins
            .into_iter()
            .map(|(match_key, ordinals)| join.group(match_key, ordinals))
            .collect();
        while join.assign_sole_candidates(&mut groups) {}
        for group in &mut groups {
            join.conclude(group);
        }
        groups
    }

    fn trace(&self, ordinals: &[usize], step: fmt::Arguments) {
        debug!("join: {} device {ordinals:?}: {step}", self.driver.name());
    }

    fn gpus_at(&self, topology: Topology) -> &[&'g Gpu] {
        self.gpus_by_topology.get(&topology).map_or(&[], Vec::as_slice)
    }

    /// Adds the PCI domain to ROCm's devices where cards in two domains report the same topology.
    ///
    /// We know in which order ROCm lists the GPUs that its visibility masks name. That decides it,
    /// provided that the devices are exactly the ones that we expect.
    fn add_domains(&self, devices: &mut [MatchKey], expected: &[&Gpu]) {
        for (&topology, &count) in &self.devices_by_topology {
            if self.gpus_at(topology).len() < 2 {
                continue;
            }
            let there: Vec<&&Gpu> =
                expected.iter().filter(|gpu| gpu.address.topology == topology).collect();
            let ordinals: Vec<usize> =
                (0..devices.len()).filter(|&nth| devices[nth].topology == Some(topology)).collect();
            let mut pairs = ordinals.iter().zip(&there);
            if there.len() != count || !pairs.all(|(&nth, gpu)| devices[nth].ids_allow(gpu)) {
                continue;
            }
            for (&nth, gpu) in ordinals.iter().zip(there) {
                self.trace(&[nth], format_args!("ROCm's numbering gives its domain"));
                devices[nth].full_address.get_or_insert(gpu.address);
            }
        }
    }

    /// Finds the candidates for the devices with this key.
    fn group(&self, match_key: MatchKey, ordinals: Vec<usize>) -> Group<'g> {
        let mut group =
            Group { match_key, ordinals, location: Location::Unknown, candidates: Vec::new() };
        if !group.match_key.is_card {
            return group;
        }
        if let Some(address) = group.match_key.full_address {
            group.location = Location::Certain(address);
            group.candidates = self.gpus_at(address.topology).to_vec();
            group.candidates.retain(|gpu| gpu.address == address && group.match_key.ids_allow(gpu));
            return group;
        }
        group.candidates = self.candidates(&group.match_key);
        self.trace(
            &group.ordinals,
            format_args!("{} GPUs match what it reports", group.candidates.len()),
        );
        if let ([gpu], Some(topology)) = (&group.candidates[..], group.match_key.topology) {
            if gpu.address.topology == topology && self.devices_by_topology[&topology] == 1 {
                group.location = Location::Certain(gpu.address);
            }
        }
        self.narrow_by_hints(&mut group);
        group
    }

    /// The GPUs at the reported topology. If that cannot be right, all with the right ids and chip.
    fn candidates(&self, match_key: &MatchKey) -> Vec<&'g Gpu> {
        if let Some(topology) = match_key.topology {
            let mut there = self.gpus_at(topology).to_vec();
            let has_room = self.devices_by_topology[&topology] <= there.len();
            there.retain(|gpu| match_key.ids_allow(gpu));
            // A valid address stands, even where sysfs shows no card there: a container may hide it.
            if (has_room && !there.is_empty()) || self.is_plausible_but_unseen(topology) {
                return there;
            }
        }
        self.gpus
            .iter()
            .filter(|gpu| match_key.ids_allow(gpu) && match_key.name_allows(gpu))
            .collect()
    }

    /// Whether a topology may be that of a GPU which sysfs does not show: it is well-formed, and is not
    /// the host bridge's, another device's or a known GPU's.
    fn is_plausible_but_unseen(&self, topology: Topology) -> bool {
        topology.is_well_formed()
            && (topology.bus, topology.device) != (0, 0)
            && self.devices_by_topology[&topology] == 1
            && self.gpus_at(topology).is_empty()
    }

    /// Drops the candidates that a hint speaks against, unless that would drop all of them.
    fn narrow_by_hints(&self, group: &mut Group) {
        let Group { match_key, ordinals, candidates, .. } = group;
        let mut prefer = |reason: &str, matches: &dyn Fn(&Gpu) -> bool| {
            let matching = candidates.iter().filter(|gpu| matches(gpu)).count();
            if matching > 0 && matching < candidates.len() {
                candidates.retain(|gpu| matches(gpu));
                self.trace(ordinals, format_args!("{matching} are left by {reason}"));
            }
        };
        if self.driver.may_be_rocm() {
            // ROCm cannot have a GPU whose node this process may not read.
            prefer("KFD's nodes", &|gpu| gpu.kfd_node.is_some());
        }
        for hint in HINTS {
            prefer(hint.name, &|gpu| (hint.matches)(match_key, gpu) != Some(false));
        }
    }

    /// Gives each device the only GPU that it can be, unless another device needs that GPU too.
    /// Returns whether that narrowed the choice of any other device.
    fn assign_sole_candidates(&self, groups: &mut [Group]) -> bool {
        let mut devices_needing: BTreeMap<PciAddress, usize> = BTreeMap::new();
        for group in groups.iter() {
            if let [gpu] = group.candidates[..] {
                *devices_needing.entry(gpu.address).or_default() += group.ordinals.len();
            }
        }
        let mut has_narrowed = false;
        for group in groups.iter_mut().filter(|group| group.location == Location::Unknown) {
            if let [gpu] = group.candidates[..] {
                if devices_needing[&gpu.address] == 1 {
                    group.location = Location::Certain(gpu.address);
                }
                continue;
            }
            let before = group.candidates.len();
            group.candidates.retain(|gpu| !devices_needing.contains_key(&gpu.address));
            if group.candidates.len() < before {
                let left = group.candidates.len();
                self.trace(&group.ordinals, format_args!("other devices leave it {left}"));
                has_narrowed = true;
            }
        }
        has_narrowed
    }

    /// Sets the location of a group that is still not certain.
    fn conclude(&self, group: &mut Group) {
        if group.location == Location::Unknown && group.candidates.len() > 1 {
            let sorted: BTreeSet<_> = group.candidates.iter().map(|gpu| gpu.address).collect();
            group.location = Location::OneOf(sorted.into_iter().collect());
        } else if group.location == Location::Unknown {
            // A GPU that several devices need tells nothing about any of them.
            group.candidates.clear();
            match group.match_key.topology {
                Some(topology) if self.is_plausible_but_unseen(topology) => {
                    group.location = Location::Reported(PciAddress { domain: 0, topology });
                }
                _ => {}
            }
        }
        self.trace(&group.ordinals, format_args!("its address is {}", group.location));
    }
}

/// The parts of a device's [`ReportedInfo`] that identify its GPU. Devices with equal keys cannot
/// be told apart.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct MatchKey {
    is_card: bool,
    vendor_id: u32,
    full_address: Option<PciAddress>,
    topology: Option<Topology>,
    pub id: Option<PciId>,
    pub chip: Option<&'static Chip>,
    /// The ISA in the name that one of AMD's drivers reports, which its compiler targets.
    pub reported_isa: Option<Isa>,
    /// The chip's native ISA, if it follows from a name that no override can have changed.
    pub named_isa: Option<Isa>,
    reported_compute_units: Option<u32>,
    /// The number of compute units. From gfx10 on AMD's drivers count pairs, which this undoes.
    pub compute_units: Option<u32>,
    memory: Option<u64>,
}

/// A property that helps to choose among GPUs, but is too often wrong to rule out the last one.
struct Hint {
    name: &'static str,
    /// `None` if it cannot tell.
    matches: fn(&MatchKey, &Gpu) -> Option<bool>,
}

const HINTS: [Hint; 3] = [
    Hint { name: "ISA", matches: |match_key, gpu| Some(match_key.named_isa? == gpu.isa?) },
    Hint { name: "compute units", matches: MatchKey::compute_units_match },
    Hint { name: "memory", matches: MatchKey::memory_matches },
];

impl MatchKey {
    fn new(reported: &ReportedInfo, driver: &Driver, machine: &Machine) -> Self {
        let mut match_key = Self {
            is_card: reported.is_card(),
            vendor_id: reported.vendor_id,
            full_address: reported.full_address(),
            topology: reported.topology,
            id: reported.pci_id(),
            chip: reported.pci_id().and_then(Chip::with_id),
            reported_isa: None,
            named_isa: None,
            reported_compute_units: reported.compute_units,
            compute_units: reported.compute_units,
            memory: reported.memory,
        };
        if reported.is_card() && reported.is_by(Vendor::Amd) {
            match reported.name.parse() {
                Ok(isa) if driver.is_amd() => match_key.add_reported_isa(isa, driver, machine),
                _ => match_key.add_code_name(&reported.name),
            }
        }
        match_key
    }

    fn add_reported_isa(&mut self, isa: Isa, driver: &Driver, machine: &Machine) {
        self.reported_isa = Some(isa);
        let may_be_false = driver.may_be_rocm()
            && (amd::overrides(&machine.environment).next().is_some()
                || !machine.amd_runtime.isas.is_empty());
        if !may_be_false {
            self.named_isa = Some(isa);
        }
        if isa.major >= 10 && amd::pairs_compute_units(&machine.environment) {
            self.compute_units = self.compute_units.and_then(|pairs| pairs.checked_mul(2));
        }
    }

    /// Finds the chip in a name of Mesa's, such as `AMD Radeon RX 5700 XT (navi10, LLVM 15.0.6)`.
    fn add_code_name(&mut self, name: &str) {
        let name = name.to_lowercase();
        let words = || name.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let named_chip = words().find_map(Chip::with_code_name);
        self.chip = self.chip.or(named_chip);
        self.named_isa = match named_chip {
            Some(chip) => chip.isa,
            None => words().find_map(|word| word.parse().ok()),
        };
    }

    /// Whether `gpu` has the right vendor and PCI id, as far as those are known.
    fn ids_allow(&self, gpu: &Gpu) -> bool {
        self.vendor_id == u32::from(gpu.vendor_id) && !differ(self.id, gpu.pci_id)
    }

    /// Whether `gpu` can be the chip that the device's name implies.
    fn name_allows(&self, gpu: &Gpu) -> bool {
        if let (Some(ours), Some(its)) = (self.chip, gpu.chip) {
            return std::ptr::eq(ours, its);
        }
        // Drivers differ on a chip's step: Raven2 is gfx902 to some and gfx909 to others.
        let without_step = |isa: Isa| (isa.major, isa.minor);
        !differ(self.named_isa.map(without_step), gpu.isa.map(without_step))
    }

    fn compute_units_match(&self, gpu: &Gpu) -> Option<bool> {
        let (reported, unpaired) = (self.reported_compute_units?, self.compute_units?);
        if let Some(units) = gpu.compute_units {
            return Some(units == reported || units / 2 == reported);
        }
        let boards = Board::all_with(gpu.pci_id?, gpu.revision);
        if boards.is_empty() {
            Some(gpu.chip?.can_have(unpaired))
        } else {
            Some(boards.iter().any(|board| board.compute_units == unpaired))
        }
    }

    /// Compares memory sizes. Drivers reserve a little of a card's, and an APU's figure means nothing.
    fn memory_matches(&self, gpu: &Gpu) -> Option<bool> {
        if gpu.kind == Kind::Integrated {
            return None;
        }
        Some((0.8..=1.05).contains(&(self.memory? as f64 / gpu.vram? as f64)))
    }
}

/// Whether both are known and they are not the same.
pub fn differ<T: PartialEq>(a: Option<T>, b: Option<T>) -> bool {
    a.zip(b).is_some_and(|(a, b)| a != b)
}
