//! Turns the devices that all drivers report into one list of [`Device`]s.
//!
//! Each device is matched to a GPU by [`super::join`]. A GPU that several drivers offer is then
//! marked as a duplicate in all but the preferred one.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::device::{Device, ReportedInfo, ReportedPlatform};
use super::join::{self, Location, differ};
use super::properties::{MatchedDevice, SharedProperties};
use crate::config::{Family, Properties, Rules};
use crate::gpu::{Detail, Hardware, PciAddress, names};
use crate::policy::Machine;
use crate::policy::nvidia::{self, CudaGpu};
use crate::sys::Env;

/// Identifies the devices of all drivers that are not skipped, and sorts them into the default order.
pub fn identify(machine: &Machine, platforms: &[ReportedPlatform], rules: &Rules) -> Vec<Device> {
    let mut devices = Vec::new();
    for (platform, reported) in platforms.iter().enumerate() {
        if rules.skips(&reported.driver()).is_none() {
            devices.extend(identify_platform(platform, machine, platforms));
        }
    }
    mark_duplicates(&mut devices);
    let generation = |device: &Device| platforms[device.platform].generation;
    devices.sort_by(|a, b| {
        (generation(a), a.default_order()).cmp(&(generation(b), b.default_order()))
    });
    for (index, device) in devices.iter_mut().enumerate() {
        device.index = index;
        device.properties.index = Some(index);
    }
    share_models(&mut devices);
    devices
}

/// Identifies one platform's devices, in the driver's order.
fn identify_platform(
    platform: usize,
    machine: &Machine,
    platforms: &[ReportedPlatform],
) -> Vec<Device> {
    let Machine { hardware, amd_runtime, .. } = machine;
    let (driver, all_reported) = (platforms[platform].driver(), &platforms[platform].devices);
    let mut devices = Vec::new();
    for group in join::join(all_reported, &driver, machine) {
        let (match_key, location) = (&group.match_key, &group.location);
        let kernel = &SharedProperties::new(&group.candidates);
        for ordinal in group.ordinals {
            let reported = &all_reported[ordinal];
            let matched = MatchedDevice { reported, driver: &driver, match_key, location, kernel };
            let mut properties = matched.properties(&hardware.models);
            // Rules match the ISA that the environment asks for, even where our hooks changed it.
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

/// Gives a duplicate the preferred driver's model name, as each driver has its own table of those.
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

/// Marks each device whose GPU a preferred driver offers too.
fn mark_duplicates(devices: &mut [Device]) {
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

/// The devices of `lesser` that `preferred` has too: matched by address, or else one to one by chip.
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

/// Reads this machine's GPUs. With [`Detail::Quick`], sysfs is read only if a platform has a card.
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

/// Adds the device lists of NVIDIA's and Intel's drivers to the machine, and model names if needed.
///
/// Their OpenCL obeys the same visibility masks as CUDA and Level Zero, whose indexes count in the
/// driver's own list.
pub fn add_driver_info(machine: &mut Machine, platforms: &[ReportedPlatform]) {
    if machine.hardware.models.is_empty() && devices(platforms).any(ReportedInfo::has_blank_board) {
        read_model_names(machine, platforms);
    }
    let devices_of = |family| {
        let has_family = move |platform: &&ReportedPlatform| platform.driver().is(family);
        let mut platforms = platforms.iter().filter(has_family).map(|platform| &platform.devices);
        platforms.find(|devices| devices.iter().any(ReportedInfo::is_card))
    };
    let cuda_gpu = |(number, device): (usize, &ReportedInfo)| {
        let instance = nvidia::instance_at(number, &machine.environment);
        Some(CudaGpu { address: device.full_address()?, uuid: device.uuid?, instance })
    };
    if let (None, Some(devices)) = (&machine.cuda, devices_of(Family::Nvidia)) {
        machine.cuda = devices.iter().enumerate().map(cuda_gpu).collect();
    }
    let intel = platforms.iter().filter(|platform| platform.driver().is(Family::Intel));
    let intel: Vec<_> =
        intel.flat_map(|platform| &platform.devices).flat_map(ReportedInfo::full_address).collect();
    machine.intel = (!intel.is_empty()).then_some(intel);
}

/// Looks up model names in this machine's id files, for the PCI ids that sysfs or a driver reports.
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::{Chip, Gpu, Kind, PciId, Vendor};
    use crate::opencl::DeviceType;

    const XTX: u16 = 0x744c;
    const RAPHAEL: u16 = 0x164e;
    const NAVI_21: u16 = 0x73bf;

    fn address(text: &str) -> PciAddress {
        text.parse().unwrap()
    }

    fn gpu(at: &str, device: u16, isa: &str, compute_units: u32) -> Gpu {
        let id = PciId { vendor: Vendor::Amd.id(), device };
        Gpu {
            address: address(at),
            vendor_id: id.vendor,
            pci_id: Some(id),
            revision: None,
            chip: Chip::with_id(id),
            kind: if device == RAPHAEL { Kind::Integrated } else { Kind::Discrete },
            model: None,
            isa: isa.parse().ok(),
            compute_units: Some(compute_units),
            vram: None,
            kernel_driver: None,
            render_node: None,
            numa_node: None,
            kfd_node: Some(address(at).topology.bus.into()),
            unique_id: None,
            uuid: None,
            access: None,
        }
    }

    fn xtx(at: &str) -> Gpu {
        gpu(at, XTX, "gfx1100", 96)
    }

    fn raphael() -> Gpu {
        gpu("0000:15:00.0", RAPHAEL, "gfx1036", 2)
    }

    /// An AMD device that reports only its name.
    fn named(name: &str) -> ReportedInfo {
        let vendor_id = Vendor::Amd.id().into();
        ReportedInfo { name: name.into(), vendor_id, ..ReportedInfo::default() }
    }

    /// A device as ROCm reports it: the address has no domain.
    fn rocm_device(name: &str, id: u16, at: &str) -> ReportedInfo {
        ReportedInfo {
            driver_version: "3581.0 (HSA1.1,LC)".into(),
            pcie_id: Some(id),
            topology: Some(address(at).topology),
            ..named(name)
        }
    }

    fn platform(library: &str, name: &str, devices: &[ReportedInfo]) -> ReportedPlatform {
        let (library, name, devices) = (library.into(), name.into(), devices.to_vec());
        ReportedPlatform { library, name, devices, ..ReportedPlatform::default() }
    }

    fn rocm(devices: &[ReportedInfo]) -> ReportedPlatform {
        platform("libamdocl64.so", "AMD Accelerated Parallel Processing", devices)
    }

    fn clover(devices: &[ReportedInfo]) -> ReportedPlatform {
        platform("libMesaOpenCL.so.1", "Clover", devices)
    }

    fn machine(gpus: &[Gpu]) -> Machine {
        Machine { gpus: gpus.to_vec(), ..Machine::default() }
    }

    /// Where each device is, in its driver's order.
    fn locations(machine: &Machine, platform: ReportedPlatform) -> Vec<Location> {
        let devices = identify_platform(0, machine, &[platform]);
        devices.into_iter().map(|device| device.location).collect()
    }

    fn certain(at: &str) -> Location {
        Location::Certain(address(at))
    }

    #[test]
    fn devices_are_matched_by_address_and_sorted_discrete_first() {
        let listed = rocm(&[
            rocm_device("gfx1036", RAPHAEL, "0000:15:00.0"),
            rocm_device("gfx1100", XTX, "0000:03:00.0"),
        ]);
        let machine = machine(&[xtx("0000:03:00.0"), raphael()]);
        let found: Vec<_> = identify(&machine, &[listed], &Rules::default())
            .into_iter()
            .map(|device| (device.index, device.ordinal, device.location))
            .collect();
        assert_eq!(found, [(0, 1, certain("0000:03:00.0")), (1, 0, certain("0000:15:00.0"))]);
    }

    #[test]
    fn an_overridden_device_gets_the_isa_and_name_of_its_chip() {
        let mut machine = machine(&[xtx("0000:03:00.0"), raphael()]);
        machine.environment.set("HSA_OVERRIDE_GFX_VERSION", "11.0.0");
        let listed = rocm(&[rocm_device("gfx1100", RAPHAEL, "0000:15:00.0")]);
        let device = identify_platform(0, &machine, &[listed]).remove(0);
        assert_eq!(device.properties.name.as_deref(), Some("gfx1036"));
        assert_eq!(device.properties.isa, "gfx1036".parse().ok());
        assert_eq!(device.compiles_for, "gfx1100".parse().ok());
    }

    #[test]
    fn a_wrong_address_gives_way_to_the_only_gpu_with_that_id() {
        let listed = rocm(&[rocm_device("gfx1036", RAPHAEL, "0000:03:00.0")]);
        let machine = machine(&[xtx("0000:03:00.0"), raphael()]);
        assert_eq!(locations(&machine, listed), [certain("0000:15:00.0")]);
    }

    #[test]
    fn an_address_that_sysfs_lacks_is_only_reported() {
        let listed = rocm(&[rocm_device("gfx1100", XTX, "0000:03:00.0")]);
        assert_eq!(locations(&machine(&[]), listed), [Location::Reported(address("0000:03:00.0"))]);
    }

    #[test]
    fn identical_cards_without_addresses_are_never_matched_by_position() {
        let cards = ["0000:03:00.0", "0000:07:00.0"];
        let device = named("AMD Radeon RX 7900 XTX (navi31, LLVM 15.0.6)");
        let either = Location::OneOf(cards.map(address).into());
        let found = locations(&machine(&cards.map(xtx)), clover(&[device.clone(), device]));
        assert_eq!(found, [either.clone(), either]);
    }

    #[test]
    fn compute_units_tell_two_boards_of_one_chip_apart() {
        let machine = machine(&[
            gpu("0000:03:00.0", NAVI_21, "gfx1030", 60),
            gpu("0000:07:00.0", NAVI_21, "gfx1030", 80),
        ]);
        let device = ReportedInfo { compute_units: Some(80), ..named("AMD Radeon (navi21)") };
        assert_eq!(locations(&machine, clover(&[device])), [certain("0000:07:00.0")]);
    }

    #[test]
    fn a_device_gets_the_gpu_that_the_others_leave() {
        let listed = clover(&[named("AMD Radeon"), named("AMD Radeon (navi31)")]);
        let found = locations(&machine(&[xtx("0000:03:00.0"), raphael()]), listed);
        assert_eq!(found, [certain("0000:15:00.0"), certain("0000:03:00.0")]);
    }

    #[test]
    fn a_gpu_that_two_devices_need_identifies_neither() {
        let listed = clover(&[named("AMD Radeon (navi31)"), named("AMD Radeon (navi31)")]);
        let found = locations(&machine(&[xtx("0000:03:00.0")]), listed);
        assert_eq!(found, [Location::Unknown, Location::Unknown]);
    }

    #[test]
    fn rocms_order_tells_cards_in_two_domains_apart() {
        let mut cards = ["0000:03:00.0", "0001:03:00.0"].map(xtx);
        (cards[0].kfd_node, cards[1].kfd_node) = (Some(2), Some(1));
        let device = rocm_device("gfx1100", XTX, "0000:03:00.0");
        let found = locations(&machine(&cards), rocm(&[device.clone(), device]));
        assert_eq!(found, [certain("0001:03:00.0"), certain("0000:03:00.0")]);
    }

    #[test]
    fn a_cpu_is_matched_to_no_gpu() {
        let cpu = ReportedInfo { device_type: DeviceType::Cpu, ..named("AMD Ryzen 9") };
        let listed = platform("libpocl.so.2", "Portable Computing Language", &[cpu]);
        assert_eq!(locations(&machine(&[raphael()]), listed), [Location::Unknown]);
    }

    #[test]
    fn a_gpu_of_two_drivers_is_a_duplicate_in_the_less_preferred_one() {
        let platforms = [
            clover(&[named("AMD Radeon (navi31)")]),
            rocm(&[rocm_device("gfx1100", XTX, "0000:03:00.0")]),
        ];
        let found: Vec<_> =
            identify(&machine(&[xtx("0000:03:00.0")]), &platforms, &Rules::default())
                .iter()
                .map(|device| (device.platform, device.properties.is_duplicate()))
                .collect();
        assert_eq!(found, [(1, false), (0, true)]);
    }
}
