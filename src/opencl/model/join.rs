//! Finds the GPU behind each device of one platform. It never goes by position alone, as a variable
//! or a container can leave a driver any subset of the GPUs.

use std::collections::{BTreeMap, BTreeSet};

use log::debug;

use super::evidence::{Evidence, HINTS};
use super::location::Location;
use crate::config::{Driver, Family};
use crate::inventory::{Gpu, PciAddress, Topology};
use crate::plan::Machine;

/// Devices that nothing tells apart, and what they can be. Most groups have one device.
pub struct Group<'g> {
    pub evidence: Evidence,
    /// The devices' positions in their driver's list.
    pub ordinals: Vec<usize>,
    pub location: Location,
    pub candidates: Vec<&'g Gpu>,
}

pub struct Join<'g> {
    gpus: &'g [Gpu],
    gpus_by_topology: BTreeMap<Topology, Vec<&'g Gpu>>,
    driver: &'g Driver,
    /// How many devices give each topology.
    claimants: BTreeMap<Topology, usize>,
}

impl<'g> Join<'g> {
    /// `devices` are in their driver's order.
    pub fn run(
        mut devices: Vec<Evidence>,
        driver: &'g Driver,
        machine: &'g Machine,
    ) -> Vec<Group<'g>> {
        let gpus = &machine.gpus[..];
        let mut join =
            Self { gpus, gpus_by_topology: BTreeMap::new(), driver, claimants: BTreeMap::new() };
        for gpu in gpus {
            join.gpus_by_topology.entry(gpu.address.topology).or_default().push(gpu);
        }
        for topology in devices.iter().filter_map(|device| device.topology) {
            *join.claimants.entry(topology).or_default() += 1;
        }
        if driver.is(Family::Rocm) {
            join.add_domains(&mut devices, &machine.expected_of_rocm());
        }

        let mut twins: BTreeMap<Evidence, Vec<usize>> = BTreeMap::new();
        for (ordinal, evidence) in devices.into_iter().enumerate() {
            twins.entry(evidence).or_default().push(ordinal);
        }
        let mut groups: Vec<Group> =
            twins.into_iter().map(|(evidence, ordinals)| join.group(evidence, ordinals)).collect();
        while join.settle_lone_candidates(&mut groups) {}
        for group in &mut groups {
            join.conclude(group);
        }
        groups
    }

    fn trace(&self, ordinals: &[usize], step: std::fmt::Arguments) {
        debug!("join: {} device {ordinals:?}: {step}", self.driver.name());
    }

    fn gpus_at(&self, topology: Topology) -> &[&'g Gpu] {
        self.gpus_by_topology.get(&topology).map_or(&[], Vec::as_slice)
    }

    /// AMD's topology has no domain, so cards in two domains can give the same one. But we know in
    /// which order ROCm lists the GPUs that its variables name. That settles it, if the devices are
    /// just the ones that we expect.
    fn add_domains(&self, devices: &mut [Evidence], expected: &[&Gpu]) {
        for (&topology, &count) in &self.claimants {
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

    fn group(&self, evidence: Evidence, ordinals: Vec<usize>) -> Group<'g> {
        let mut group =
            Group { evidence, ordinals, location: Location::Unknown, candidates: Vec::new() };
        if !group.evidence.is_card {
            return group;
        }
        if let Some(address) = group.evidence.full_address {
            group.location = Location::Certain(address);
            group.candidates = self.gpus_at(address.topology).to_vec();
            group.candidates.retain(|gpu| gpu.address == address && group.evidence.ids_allow(gpu));
            return group;
        }
        group.candidates = self.candidates(&group.evidence);
        self.trace(&group.ordinals, format_args!("{} GPUs fit its claims", group.candidates.len()));
        if let ([gpu], Some(topology)) = (&group.candidates[..], group.evidence.topology) {
            if gpu.address.topology == topology && self.claimants[&topology] == 1 {
                group.location = Location::Certain(gpu.address);
            }
        }
        self.narrow_by_hints(&mut group);
        group
    }

    fn candidates(&self, evidence: &Evidence) -> Vec<&'g Gpu> {
        if let Some(topology) = evidence.topology {
            let mut there = self.gpus_at(topology).to_vec();
            let has_room = self.claimants[&topology] <= there.len();
            there.retain(|gpu| evidence.ids_allow(gpu));
            // A valid address stands, even where sysfs shows no card there: a container may hide it.
            if (has_room && !there.is_empty()) || self.is_plausible_but_unseen(topology) {
                return there;
            }
        }
        self.gpus
            .iter()
            .filter(|gpu| evidence.ids_allow(gpu) && evidence.name_allows(gpu))
            .collect()
    }

    /// Not malformed, not the host bridge's, and not another device's or GPU's.
    fn is_plausible_but_unseen(&self, topology: Topology) -> bool {
        topology.is_well_formed()
            && (topology.bus, topology.device) != (0, 0)
            && self.claimants[&topology] == 1
            && self.gpus_at(topology).is_empty()
    }

    fn narrow_by_hints(&self, group: &mut Group) {
        let Group { evidence, ordinals, candidates, .. } = group;
        let mut prefer = |reason: &str, fits: &dyn Fn(&Gpu) -> bool| {
            let fitting = candidates.iter().filter(|gpu| fits(gpu)).count();
            if fitting > 0 && fitting < candidates.len() {
                candidates.retain(|gpu| fits(gpu));
                self.trace(ordinals, format_args!("{fitting} are left by {reason}"));
            }
        };
        if self.driver.may_be_rocm() {
            // ROCm cannot have a GPU whose node this process may not read.
            prefer("KFD's nodes", &|gpu| gpu.kfd_node.is_some());
        }
        for hint in HINTS {
            prefer(hint.name, &|gpu| (hint.fits)(evidence, gpu) != Some(false));
        }
    }

    /// Gives each device the only GPU that it can be, unless another device needs that GPU too.
    /// Returns whether that narrowed the choice of any other device.
    fn settle_lone_candidates(&self, groups: &mut [Group]) -> bool {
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

    fn conclude(&self, group: &mut Group) {
        if group.location == Location::Unknown && group.candidates.len() > 1 {
            let sorted: BTreeSet<_> = group.candidates.iter().map(|gpu| gpu.address).collect();
            group.location = Location::OneOf(sorted.into_iter().collect());
        } else if group.location == Location::Unknown {
            // A GPU that several devices need tells nothing about any of them.
            group.candidates.clear();
            match group.evidence.topology {
                Some(topology) if self.is_plausible_but_unseen(topology) => {
                    group.location = Location::Claimed(PciAddress { domain: 0, topology });
                }
                _ => {}
            }
        }
        self.trace(&group.ordinals, format_args!("its address is {}", group.location));
    }
}
