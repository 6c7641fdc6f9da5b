//! Orders platforms without starting the devices of PoCL and rusticl.
//!
//! Those two start their threads when they are first asked for a device. A program may list the
//! platforms, fork, and compute in the child, which would then wait for threads that it lacks.

#![forbid(unsafe_code)]

use std::ffi::OsStr;

use super::adopted::AdoptedPlatform;
use crate::config::{Family, Rules};
use crate::host::Variables;
use crate::inventory::{Access, Detail, Gpu, Hardware, Vendor};
use crate::opencl::ffi::PlatformId;
use crate::opencl::model::{DeviceClaims, DeviceType, PlatformClaims, View, machine_with};
use crate::plan::job;
use crate::settings::Settings;

/// The values of `POCL_DEVICES` that give a CPU.
const POCL_CPUS: [&str; 4] = ["pthread", "basic", "cpu", "cpu-minimal"];
/// The values of `RUSTICL_ENABLE` that give a CPU, and those that give a vendor's GPUs.
const RUSTICL_CPUS: [&str; 3] = ["llvmpipe", "swrast", "lp"];
const RUSTICL_GPUS: [(&str, Vendor); 2] = [("radeonsi", Vendor::Amd), ("iris", Vendor::Intel)];

/// `None` if the order takes a look at every device.
pub fn order(platforms: &[&AdoptedPlatform], settings: &Settings) -> Option<Vec<PlatformId>> {
    let Settings { rules, variables } = settings;
    let types: Vec<Option<DeviceType>> =
        platforms.iter().map(|adopted| presumed_type(adopted, variables)).collect();
    if types.iter().all(Option::is_none) || needs_devices(rules) {
        return None;
    }
    let claims = |(adopted, presumed): (&&AdoptedPlatform, &Option<DeviceType>)| match *presumed {
        Some(device_type) => PlatformClaims {
            devices: vec![DeviceClaims { device_type, ..DeviceClaims::default() }],
            ..adopted.platform.claims().clone()
        },
        None => adopted.devices().claims(&adopted.platform),
    };
    let claims: Vec<PlatformClaims> = platforms.iter().zip(&types).map(claims).collect();

    // Only its devices tell where rusticl stands among other GPUs, or whether a job was given them.
    let has_gpu = |claims: &&PlatformClaims| claims.devices.iter().any(DeviceClaims::is_card);
    let is_in_job = job::id(variables).is_some();
    let has_rival = claims.iter().filter(has_gpu).count() > 1;
    if types.contains(&Some(DeviceType::Gpu)) && (has_rival || is_in_job) {
        return None;
    }
    let view = View::new(&machine_with(&claims, variables, Detail::Quick), &claims, rules);
    let listed = view.listed(|_| true);
    Some(listed.iter().map(|shown| platforms[shown.platform].platform.id()).collect())
}

fn needs_devices(rules: &Rules) -> bool {
    rules.is_pinned() || !rules.selectors().is_empty() || !rules.skip_drivers.is_empty()
}

/// `None` for a driver that is to be asked.
fn presumed_type(adopted: &AdoptedPlatform, variables: &Variables) -> Option<DeviceType> {
    match adopted.platform.claims().driver().family? {
        Family::Pocl => {
            let devices = variables.raw("POCL_DEVICES").map_or(Some("cpu"), OsStr::to_str)?;
            devices.split(' ').all(|name| POCL_CPUS.contains(&name)).then_some(DeviceType::Cpu)
        }
        Family::Rusticl => presumed_type_of_rusticl(variables),
        _ => None,
    }
}

/// An empty platform must not come first. So rusticl is asked unless its variable names a device
/// that this machine has; with no device it starts no thread.
fn presumed_type_of_rusticl(variables: &Variables) -> Option<DeviceType> {
    let enabled = variables.text("RUSTICL_ENABLE")?;
    if enabled.split(',').all(|name| RUSTICL_CPUS.contains(&name)) {
        return Some(DeviceType::Cpu);
    }
    let is_enabled = |gpu: &Gpu| {
        let serves =
            |name| gpu.vendor().is_some_and(|vendor| RUSTICL_GPUS.contains(&(name, vendor)));
        gpu.access == Some(Access::Allowed) && enabled.split(',').any(serves)
    };
    let gpus = Gpu::all(&Hardware::read(variables.sysfs(), Detail::Quick));
    gpus.iter().any(is_enabled).then_some(DeviceType::Gpu)
}
