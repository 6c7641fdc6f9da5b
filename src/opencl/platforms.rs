//! Orders and filters the platform list.
//!
//! The order follows from the devices, but asking for those has a cost: PoCL and rusticl then start
//! their threads. A program may list the platforms, fork, and compute in the child, which would wait
//! for threads that it lacks. So where we can, we predict those two drivers' devices instead.

#![forbid(unsafe_code)]

use std::ffi::OsStr;

use super::device::{DeviceType, ReportedInfo, ReportedPlatform};
use super::ffi::sys::CL_PLATFORM_NOT_FOUND_KHR;
use super::ffi::{ListReply, PlatformId, Result};
use super::identify::read_machine;
use super::patch::{HookState, HookedPlatform};
use super::state;
use super::view::View;
use crate::config::load::{self, Settings};
use crate::config::{Family, Rules};
use crate::gpu::{Access, Detail, Gpu, Hardware, Vendor};
use crate::policy::env;
use crate::sys::Env;

/// Orders a loader's platforms, and drops those that are empty, repeated or skipped.
///
/// `loader_sorts` says that the loader has already queried every platform's devices, to sort them.
pub fn arrange(platforms: &[PlatformId], loader_sorts: bool) -> Vec<PlatformId> {
    let rules = &load::get().rules;
    if rules.is_disabled {
        return platforms.to_vec();
    }
    let is_usable = |hooked: &HookedPlatform| {
        let would_break_pin = hooked.hook_state == HookState::Untouched && rules.is_pinned();
        platforms.contains(&hooked.platform.id()) && !hooked.is_skipped && !would_break_pin
    };

    // A single platform needs no order, so its devices need not be started.
    let mut usable = state::platforms();
    usable.retain(|hooked| is_usable(hooked));
    match usable[..] {
        [] => return Vec::new(),
        [only] if !rules.may_skip(&only.platform.reported().driver()) => {
            return vec![only.platform.id()];
        }
        _ => {}
    }
    if !loader_sorts {
        if let Some(ordered) = predicted_order(&usable, load::get()) {
            return ordered;
        }
    }
    let snapshot = state::snapshot();
    let listed = snapshot.view.listed(|index| is_usable(snapshot.platforms[index]));
    listed.iter().map(|shown| snapshot.platforms[shown.platform].platform.id()).collect()
}

/// CachedInfo a `clGetPlatformIDs`.
pub fn send(platforms: &[PlatformId], mut reply: ListReply) -> Result {
    reply.send(platforms)?;
    if platforms.is_empty() { Err(CL_PLATFORM_NOT_FOUND_KHR) } else { Ok(()) }
}

/// The values of `POCL_DEVICES` that give a CPU.
const POCL_CPUS: [&str; 4] = ["pthread", "basic", "cpu", "cpu-minimal"];
/// The values of `RUSTICL_ENABLE` that give a CPU, and those that give a vendor's GPUs.
const RUSTICL_CPUS: [&str; 3] = ["llvmpipe", "swrast", "lp"];
const RUSTICL_GPUS: [(&str, Vendor); 2] = [("radeonsi", Vendor::Amd), ("iris", Vendor::Intel)];

/// Orders the platforms without querying PoCL's or rusticl's devices. `None` if that is not possible.
fn predicted_order(platforms: &[&HookedPlatform], settings: &Settings) -> Option<Vec<PlatformId>> {
    let Settings { rules, env } = settings;
    let types: Vec<Option<DeviceType>> =
        platforms.iter().map(|hooked| predicted_type(hooked, env)).collect();
    if types.iter().all(Option::is_none) || needs_devices(rules) {
        return None;
    }
    let reported = |(hooked, predicted): (&&HookedPlatform, &Option<DeviceType>)| match *predicted {
        Some(device_type) => ReportedPlatform {
            devices: vec![ReportedInfo { device_type, ..ReportedInfo::default() }],
            ..hooked.platform.reported().clone()
        },
        None => hooked.devices().reported(&hooked.platform),
    };
    let reported: Vec<ReportedPlatform> = platforms.iter().zip(&types).map(reported).collect();

    // Only rusticl's real devices tell how it ranks among other GPUs, or whether a job has them.
    let has_gpu = |reported: &&ReportedPlatform| reported.devices.iter().any(ReportedInfo::is_card);
    let is_in_job = env::job_id(env).is_some();
    let has_several_gpu_platforms = reported.iter().filter(has_gpu).count() > 1;
    if types.contains(&Some(DeviceType::Gpu)) && (has_several_gpu_platforms || is_in_job) {
        return None;
    }
    let view = View::new(&read_machine(&reported, env, Detail::Quick), &reported, rules);
    let listed = view.listed(|_| true);
    Some(listed.iter().map(|shown| platforms[shown.platform].platform.id()).collect())
}

fn needs_devices(rules: &Rules) -> bool {
    rules.is_pinned() || !rules.selectors().is_empty() || !rules.skip_drivers.is_empty()
}

/// The type of a platform's devices, by its environment variables. `None` if it must be queried.
fn predicted_type(hooked: &HookedPlatform, env: &Env) -> Option<DeviceType> {
    match hooked.platform.reported().driver().family? {
        Family::Pocl => {
            let devices = env.raw("POCL_DEVICES").map_or(Some("cpu"), OsStr::to_str)?;
            devices.split(' ').all(|name| POCL_CPUS.contains(&name)).then_some(DeviceType::Cpu)
        }
        Family::Rusticl => predicted_rusticl_type(env),
        _ => None,
    }
}

/// Predicts a device only if `RUSTICL_ENABLE` names one that this machine has, since an empty
/// platform must not come first. Querying rusticl is harmless if it has none: it starts no thread.
fn predicted_rusticl_type(env: &Env) -> Option<DeviceType> {
    let enabled = env.text("RUSTICL_ENABLE")?;
    if enabled.split(',').all(|name| RUSTICL_CPUS.contains(&name)) {
        return Some(DeviceType::Cpu);
    }
    let is_enabled = |gpu: &Gpu| {
        let serves =
            |name| gpu.vendor().is_some_and(|vendor| RUSTICL_GPUS.contains(&(name, vendor)));
        gpu.access == Some(Access::Allowed) && enabled.split(',').any(serves)
    };
    let gpus = Gpu::all(&Hardware::read(env.sysfs(), Detail::Quick));
    gpus.iter().any(is_enabled).then_some(DeviceType::Gpu)
}
