//! Attaches the devices of every driver to the machine's GPUs.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::sync::Arc;

use log::debug;

use super::device::{Device, Findings, ReportedInfo, ReportedPlatform, SharedProperties};
use crate::config::{Driver, Family, Properties, Rules};
use crate::gpu::{
    Board, Chip, Detail, Gpu, Hardware, Isa, Kind, PciAddress, PciId, Topology, Vendor, names,
};
use crate::policy::nvidia::{self, CudaGpu};
use crate::policy::{Machine, amd};
use crate::sys::Env;

/// The devices of all drivers that are not skipped, in the default order.
pub fn identify(machine: &Machine, platforms: &[ReportedPlatform], rules: &Rules) -> Vec<Device> {
    let mut devices = Vec::new();
    for (platform, reported) in platforms.iter().enumerate() {
        if rules.skips(&reported.driver()).is_none() {
            devices.extend(devices_of(platform, machine, platforms));
        }
    }
    mark(&mut devices);
    let arrival = |device: &Device| platforms[device.platform].arrival;
    devices.sort_by(|a, b| (arrival(a), a.default_order()).cmp(&(arrival(b), b.default_order())));
    for (index, device) in devices.iter_mut().enumerate() {
        device.index = index;
        device.properties.index = Some(index);
    }
    share_models(&mut devices);
    devices
}

/// Drivers have their own tables of models. A GPU goes by that of the driver that we prefer.
fn share_models(devices: &mut [Device]) {
    for nth in 0..devices.len() {
        let Properties { address: Some(address), .. } = devices[nth].properties else { continue };
        if devices[nth].properties.is_duplicate() {
            let mut properties = devices.iter().map(|device| &device.properties);
            let preferred =
                properties.find(|other| other.address == Some(address) && !other.is_duplicate());
            if let Some(model) = preferred.and_then(|preferred| preferred.model.clone()) {
                devices[nth].properties.model = Some(model);
            }
        }
    }
}

/// In the driver's order.
fn devices_of(platform: usize, machine: &Machine, platforms: &[ReportedPlatform]) -> Vec<Device> {
    let Machine { hardware, amd_runtime, .. } = machine;
    let (driver, all_claims) = (platforms[platform].driver(), &platforms[platform].devices);
    let gather = |reported| MatchKey::gather(reported, &driver, machine);
    let mut devices = Vec::new();
    for group in Join::run(all_claims.iter().map(gather).collect(), &driver, machine) {
        let (match_key, location) = (&group.match_key, &group.location);
        let kernel = &SharedProperties::of(&group.candidates);
        for ordinal in group.ordinals {
            let reported = &all_claims[ordinal];
            let findings = Findings { reported, driver: &driver, match_key, location, kernel };
            let mut properties = findings.properties(&hardware.models);
            // Rules go by what the variables ask for, whatever we have made of that.
            if let (true, Some(address)) = (driver.may_be_rocm(), properties.address) {
                if let Some(change) = amd_runtime.isa_at(address) {
                    properties.asked_isa = change.asked;
                }
            }
            devices.push(Device {
                index: 0,
                platform,
                ordinal,
                reported: reported.clone(),
                driver: driver.clone(),
                location: location.clone(),
                compiles_for: match_key.reported_isa,
                properties,
            });
        }
    }
    devices.sort_by_key(|device| device.ordinal);
    devices
}

// How much is known of where a device is on the PCI bus.

#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    Certain(PciAddress),
    /// The driver's word, with no sysfs to confirm it. The domain is taken to be 0.
    Reported(PciAddress),
    /// One of these, in address order. All twins share one list, as there may be very many.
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
            Self::Reported(address) => write!(f, "{address}, by the driver's word alone"),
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

// What a driver's claims prove about a device's chip, before any look at the hardware.

/// Devices with equal evidence are twins: nothing that they claim tells them apart.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct MatchKey {
    pub is_card: bool,
    vendor_id: u32,
    pub full_address: Option<PciAddress>,
    pub topology: Option<Topology>,
    pub id: Option<PciId>,
    pub chip: Option<&'static Chip>,
    /// The ISA in the name that one of AMD's runtimes gives, and that its compiler targets.
    pub reported_isa: Option<Isa>,
    /// The ISA according to a name that no override can have changed.
    pub named_isa: Option<Isa>,
    reported_compute_units: Option<u32>,
    /// The driver's count, with its pairing of compute units undone.
    pub compute_units: Option<u32>,
    memory: Option<u64>,
}

/// A sign that chooses among GPUs, but is too often off to rule out the last one.
pub struct Hint {
    pub name: &'static str,
    /// `None` if it cannot tell.
    pub fits: fn(&MatchKey, &Gpu) -> Option<bool>,
}

pub const HINTS: [Hint; 3] = [
    Hint { name: "ISA", fits: |match_key, gpu| Some(match_key.named_isa? == gpu.isa?) },
    Hint { name: "compute units", fits: MatchKey::compute_units_fit },
    Hint { name: "memory", fits: MatchKey::memory_fits },
];

impl MatchKey {
    pub fn gather(reported: &ReportedInfo, driver: &Driver, machine: &Machine) -> Self {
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
                Ok(isa) if driver.is_amd() => match_key.add_claimed_isa(isa, driver, machine),
                _ => match_key.add_code_name(&reported.name),
            }
        }
        match_key
    }

    fn add_claimed_isa(&mut self, isa: Isa, driver: &Driver, machine: &Machine) {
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

    /// Mesa's names are like `AMD Radeon RX 5700 XT (navi10, LLVM 15.0.6, DRM 3.49)`.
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
    pub fn ids_allow(&self, gpu: &Gpu) -> bool {
        self.vendor_id == u32::from(gpu.vendor_id) && !differ(self.id, gpu.pci_id)
    }

    /// Whether `gpu` can be the chip that the device's name tells of.
    pub fn name_allows(&self, gpu: &Gpu) -> bool {
        if let (Some(ours), Some(its)) = (self.chip, gpu.chip) {
            return std::ptr::eq(ours, its);
        }
        // Drivers differ on a chip's step: Raven2 is gfx902 to some and gfx909 to others.
        let without_step = |isa: Isa| (isa.major, isa.minor);
        !differ(self.named_isa.map(without_step), gpu.isa.map(without_step))
    }

    fn compute_units_fit(&self, gpu: &Gpu) -> Option<bool> {
        let (claimed, unpaired) = (self.reported_compute_units?, self.compute_units?);
        if let Some(units) = gpu.compute_units {
            return Some(units == claimed || units / 2 == claimed);
        }
        let boards = Board::all_with(gpu.pci_id?, gpu.revision);
        if boards.is_empty() {
            Some(gpu.chip?.can_have(unpaired))
        } else {
            Some(boards.iter().any(|board| board.compute_units == unpaired))
        }
    }

    /// Drivers keep back a little of a card's memory. An APU's figure says nothing.
    fn memory_fits(&self, gpu: &Gpu) -> Option<bool> {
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

// Finds the GPU behind each device of one platform. It never goes by position alone, as a variable
// or a container can leave a driver any subset of the GPUs.

/// Devices that nothing tells apart, and what they can be. Most groups have one device.
pub struct Group<'g> {
    pub match_key: MatchKey,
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
        mut devices: Vec<MatchKey>,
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
    fn add_domains(&self, devices: &mut [MatchKey], expected: &[&Gpu]) {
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
        self.trace(&group.ordinals, format_args!("{} GPUs fit its claims", group.candidates.len()));
        if let ([gpu], Some(topology)) = (&group.candidates[..], group.match_key.topology) {
            if gpu.address.topology == topology && self.claimants[&topology] == 1 {
                group.location = Location::Certain(gpu.address);
            }
        }
        self.narrow_by_hints(&mut group);
        group
    }

    fn candidates(&self, match_key: &MatchKey) -> Vec<&'g Gpu> {
        if let Some(topology) = match_key.topology {
            let mut there = self.gpus_at(topology).to_vec();
            let has_room = self.claimants[&topology] <= there.len();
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

    /// Not malformed, not the host bridge's, and not another device's or GPU's.
    fn is_plausible_but_unseen(&self, topology: Topology) -> bool {
        topology.is_well_formed()
            && (topology.bus, topology.device) != (0, 0)
            && self.claimants[&topology] == 1
            && self.gpus_at(topology).is_empty()
    }

    fn narrow_by_hints(&self, group: &mut Group) {
        let Group { match_key, ordinals, candidates, .. } = group;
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
            prefer(hint.name, &|gpu| (hint.fits)(match_key, gpu) != Some(false));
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

// Finds the GPUs that a preferred driver offers too.

pub fn mark(devices: &mut [Device]) {
    let mut by_platform: BTreeMap<usize, Vec<&Device>> = BTreeMap::new();
    for device in devices.iter().filter(|device| device.reported.is_card()) {
        by_platform.entry(device.platform).or_default().push(device);
    }
    let mut platforms: Vec<Vec<&Device>> = by_platform.into_values().collect();
    platforms.sort_by(|a, b| a[0].driver.preference().cmp(&b[0].driver.preference()));

    let mut duplicates = BTreeSet::new();
    for (nth, lesser) in platforms.iter().enumerate() {
        for preferred in &platforms[..nth] {
            let found = offered_by_both(preferred, lesser);
            duplicates.extend(found.iter().map(|device| (device.platform, device.ordinal)));
        }
    }
    for device in devices {
        if let Some(opencl) = &mut device.properties.opencl {
            opencl.is_duplicate = duplicates.contains(&(device.platform, device.ordinal));
        }
    }
}

/// Those of `lesser` that `preferred` has too: by address, else one to one by chip.
fn offered_by_both<'d>(preferred: &[&Device], lesser: &[&'d Device]) -> Vec<&'d Device> {
    let shared: BTreeSet<PciAddress> = &addresses(preferred) & &addresses(lesser);
    let is_shared =
        |device: &Device| device.properties.address.is_some_and(|at| shared.contains(&at));
    let mut unpaired: VecDeque<&Device> =
        preferred.iter().copied().filter(|device| !is_shared(device)).collect();
    let mut found = Vec::new();
    for &device in lesser {
        if is_shared(device) {
            found.push(device);
        } else if let Some(twin) = unpaired.iter().position(|other| may_be_one_gpu(device, other)) {
            unpaired.remove(twin);
            found.push(device);
        }
    }
    found
}

fn addresses(devices: &[&Device]) -> BTreeSet<PciAddress> {
    devices.iter().filter_map(|device| device.properties.address).collect()
}

fn may_be_one_gpu(a: &Device, b: &Device) -> bool {
    let may_be_at_one_address = match &a.location {
        Location::Certain(address) | Location::Reported(address) => b.location.may_be(*address),
        Location::OneOf(addresses) => addresses.iter().any(|&address| b.location.may_be(address)),
        Location::Unknown => true,
    };
    let (a, b) = (&a.properties, &b.properties);
    let is_same_chip = if a.pci_id.is_some() && b.pci_id.is_some() {
        a.pci_id == b.pci_id
    } else if a.isa.is_some() && b.isa.is_some() {
        a.isa == b.isa && !differ(a.compute_units, b.compute_units)
    } else {
        a.uuid.is_some() && a.uuid == b.uuid
    };
    is_same_chip && may_be_at_one_address
}

// Adds to a machine what OpenCL's drivers tell about its GPUs.

/// This computer. With [`Detail::Quick`] it reads no more than these platforms' devices need.
pub fn read_machine(platforms: &[ReportedPlatform], env: &Env, detail: Detail) -> Machine {
    let mut hardware = Hardware::default();
    if detail != Detail::Quick || devices(platforms).any(ReportedInfo::is_card) {
        hardware = Hardware::read(env.sysfs(), detail);
    }
    let has_no_sysfs = hardware.models.is_empty() && detail == Detail::WithNames;
    let mut machine = Machine::new(hardware, env);
    if has_no_sysfs {
        read_model_names(&mut machine, platforms);
    }
    add_driver_info(&mut machine, platforms);
    machine
}

/// NVIDIA's and Intel's OpenCL obey the same variables as CUDA and Level Zero, whose numbering is
/// the driver's own.
pub fn add_driver_info(machine: &mut Machine, platforms: &[ReportedPlatform]) {
    if machine.hardware.models.is_empty() && devices(platforms).any(ReportedInfo::has_blank_board) {
        read_model_names(machine, platforms);
    }
    let devices_of = |family| {
        let is_its = move |platform: &&ReportedPlatform| platform.driver().is(family);
        let mut platforms = platforms.iter().filter(is_its).map(|platform| &platform.devices);
        platforms.find(|devices| devices.iter().any(ReportedInfo::is_card))
    };
    let cuda_gpu = |(number, device): (usize, &ReportedInfo)| {
        let instance = nvidia::instance_at(number, &machine.environment);
        Some(CudaGpu { address: device.full_address()?, uuid: device.uuid?, instance })
    };
    if let (None, Some(devices)) = (&machine.cuda, devices_of(Family::Nvidia)) {
        machine.cuda = devices.iter().enumerate().map(cuda_gpu).collect();
    }
    let intels = platforms.iter().filter(|platform| platform.driver().is(Family::Intel));
    let intels: Vec<_> = intels
        .flat_map(|platform| &platform.devices)
        .flat_map(ReportedInfo::full_address)
        .collect();
    machine.intel = (!intels.is_empty()).then_some(intels);
}

/// From this computer's id files, for the ids that the kernel or a driver gives.
pub fn read_model_names(machine: &mut Machine, platforms: &[ReportedPlatform]) {
    let mut hardware = std::mem::take(&mut machine.hardware);
    let mut ids = hardware.ids();
    ids.extend(devices(platforms).filter_map(ReportedInfo::pci_id));
    hardware.models = names::names_for(&ids);
    *machine = std::mem::take(machine).with_hardware(hardware);
}

fn devices(platforms: &[ReportedPlatform]) -> impl Iterator<Item = &ReportedInfo> {
    platforms.iter().flat_map(|platform| &platform.devices)
}
