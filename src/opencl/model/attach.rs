//! Adds to a machine what OpenCL's drivers tell about its GPUs.

use super::claims::{DeviceClaims, PlatformClaims};
use crate::config::Family;
use crate::host::Variables;
use crate::inventory::{Detail, Hardware, id_files};
use crate::plan::Machine;
use crate::plan::cuda::{self, CudaGpu};

/// This computer. With [`Detail::Quick`] it reads no more than these platforms' devices need.
pub fn machine_with(
    platforms: &[PlatformClaims],
    variables: &Variables,
    detail: Detail,
) -> Machine {
    let mut hardware = Hardware::default();
    if detail != Detail::Quick || devices(platforms).any(DeviceClaims::is_card) {
        hardware = Hardware::read(variables.sysfs(), detail);
    }
    let has_no_sysfs = hardware.models.is_empty() && detail == Detail::WithNames;
    let mut machine = Machine::new(hardware, variables);
    if has_no_sysfs {
        read_model_names(&mut machine, platforms);
    }
    attach(&mut machine, platforms);
    machine
}

/// NVIDIA's and Intel's OpenCL obey the same variables as CUDA and Level Zero, whose numbering is
/// the driver's own.
pub fn attach(machine: &mut Machine, platforms: &[PlatformClaims]) {
    if machine.hardware.models.is_empty() && devices(platforms).any(DeviceClaims::has_blank_board) {
        read_model_names(machine, platforms);
    }
    let devices_of = |family| {
        let is_its = move |platform: &&PlatformClaims| platform.driver().is(family);
        let mut platforms = platforms.iter().filter(is_its).map(|platform| &platform.devices);
        platforms.find(|devices| devices.iter().any(DeviceClaims::is_card))
    };
    let cuda_gpu = |(number, device): (usize, &DeviceClaims)| {
        let instance = cuda::instance_at(number, &machine.environment);
        Some(CudaGpu { address: device.full_address()?, uuid: device.uuid?, instance })
    };
    if let (None, Some(devices)) = (&machine.cuda, devices_of(Family::Nvidia)) {
        machine.cuda = devices.iter().enumerate().map(cuda_gpu).collect();
    }
    let intels = platforms.iter().filter(|platform| platform.driver().is(Family::Intel));
    let intels: Vec<_> = intels
        .flat_map(|platform| &platform.devices)
        .flat_map(DeviceClaims::full_address)
        .collect();
    machine.intel = (!intels.is_empty()).then_some(intels);
}

/// From this computer's id files, for the ids that the kernel or a driver gives.
pub fn read_model_names(machine: &mut Machine, platforms: &[PlatformClaims]) {
    let mut hardware = std::mem::take(&mut machine.hardware);
    let mut ids = hardware.ids();
    ids.extend(devices(platforms).filter_map(DeviceClaims::pci_id));
    hardware.models = id_files::names_for(&ids);
    *machine = std::mem::take(machine).on(hardware);
}

fn devices(platforms: &[PlatformClaims]) -> impl Iterator<Item = &DeviceClaims> {
    platforms.iter().flat_map(|platform| &platform.devices)
}
