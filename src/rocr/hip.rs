//! Keeps our changes to ROCr from breaking HIP, which shares the runtime with OpenCL.
//!
//! A HIP program has kernels only for the ISAs that the environment leads it to expect, and one GPU
//! of another ISA in its list fails a launch on any GPU. Also, the indexes in HIP's and OpenCL's
//! visibility masks must name the same GPUs as without clsteer, even if we skip one.

#![forbid(unsafe_code)]

use log::{info, warn};

use super::startup::StartupPlan;
use crate::config::Rules;
use crate::gpu::{Gpu, PciAddress, addresses};
use crate::policy::env::driver_env;
use crate::policy::{AmdLists, IsaChange, Machine, Plan, RocrChanges, amd};
use crate::sys::Env;
use crate::sys::dl::LoadedObject;

/// Drops any ISA change that the `real` environment does not show, if HIP would see that GPU.
///
/// Returns the GPUs that keep such a change. The tool must not list those to HIP beside others.
pub fn revert_unexpected_isas(
    changes: &mut RocrChanges,
    offered: &[PciAddress],
    machine: &Machine,
    real: &Machine,
) -> Vec<PciAddress> {
    let mut unexpected_isa: Vec<&Gpu> =
        offered.iter().filter_map(|&gpu| machine.gpu_at(gpu)).collect();
    unexpected_isa.retain(|gpu| {
        !changes.skips(gpu.address)
            && changes.isa_of(gpu, machine) != real.asked_isa(gpu).or(gpu.isa)
    });
    if unexpected_isa.is_empty() {
        return Vec::new();
    }
    // A program that has loaded HIP may count its GPUs by the environment, as PyTorch does.
    let is_loaded = LoadedObject::all_named(HIP_LIBRARY).iter().any(is_hip);
    let (has_mask, hip_gpus) =
        (amd::hip_mask_name(&real.environment).is_some(), AmdLists::unsteered(real).hip);
    let hip_would_see = |gpu: &&Gpu| match has_mask {
        true => hip_gpus.contains(&gpu.address) && (is_loaded || hip_gpus.len() > 1),
        false => is_loaded,
    };
    let (seen, kept): (Vec<&Gpu>, Vec<&Gpu>) = unexpected_isa.into_iter().partition(hip_would_see);
    for gpu in seen {
        info!("{}: keeps the ISA that the environment asks for, as HIP would see it", gpu.address);
        let (address, asked, given) = (gpu.address, machine.asked_isa(gpu), real.asked_isa(gpu));
        changes.isas.retain(|change| change.address != address);
        changes.isas.extend((asked != given).then_some(IsaChange { address, asked, given }));
    }
    addresses(&kept)
}

/// The GPUs to list to HIP only if it would get no other. They are those with an `unexpected` ISA,
/// unless the rules give HIP just these.
pub fn last_resort(
    unexpected: &[PciAddress],
    offered: &[PciAddress],
    machine: &Machine,
    rules: &Rules,
) -> Vec<PciAddress> {
    if unexpected.is_empty() {
        return Vec::new();
    }
    let planned = Plan::new(machine, rules, None).amd.hip;
    let prefers_them = !planned.is_empty() && planned.iter().all(|gpu| unexpected.contains(gpu));
    offered.iter().copied().filter(|gpu| unexpected.contains(gpu) != prefers_them).collect()
}

/// The GPUs to list to HIP, out of those that the runtime has, which are `present`.
pub fn for_hip(plan: &StartupPlan, present: &[PciAddress]) -> Vec<PciAddress> {
    // A program may set HIP's mask at any time before HIP starts.
    let environment = driver_env(&Env::current());
    let mask = amd::hip_mask(&environment);
    list_for("HIP", mask, &plan.last_for_hip, plan, present)
}

/// The GPUs to list to OpenCL. `None` if the runtime's own list is right.
pub fn for_opencl(plan: &StartupPlan, present: &[PciAddress]) -> Option<Vec<PciAddress>> {
    let environment = driver_env(&Env::current());
    let mask = environment.get(amd::GPU_DEVICE_ORDINAL).filter(|_| plan.lists_skipped_gpu())?;
    Some(list_for("OpenCL", Some(mask), &[], plan, present))
}

/// The list to give an API, so that its `mask` selects the GPUs that it would without us. Those in
/// `last_resort` are left out unless there is no other.
fn list_for(
    api: &str,
    mask: Option<&str>,
    last_resort: &[PciAddress],
    plan: &StartupPlan,
    present: &[PciAddress],
) -> Vec<PciAddress> {
    let mut counted: Vec<&Gpu> =
        plan.listed.iter().filter_map(|&gpu| plan.machine.gpu_at(gpu)).collect();
    counted.retain(|gpu| {
        present.contains(&gpu.address) || plan.machine.amd_runtime.skips(gpu.address)
    });
    let mut wanted = amd::apply_mask(&counted, mask);
    wanted.retain(|gpu| present.contains(&gpu.address));
    let is_preferred = |gpu: &&Gpu| !last_resort.contains(&gpu.address);
    if wanted.iter().any(is_preferred) {
        wanted.retain(is_preferred);
    }
    let Some(mask) = mask else { return addresses(&wanted) };
    keeping_indexes(&wanted, &counted, mask).unwrap_or_else(|| {
        warn!("{api}'s visibility mask names a GPU that it cannot have, so it gets none; use `clsteer run`");
        Vec::new()
    })
}

/// Builds a list in which the mask, whose indexes count in `counted`, selects exactly the `wanted`
/// GPUs. `None` if it would select one twice.
fn keeping_indexes(wanted: &[&Gpu], counted: &[&Gpu], mask: &str) -> Option<Vec<PciAddress>> {
    let positions = amd::indexes_in_mask(counted, mask);
    let Some(&last_position) = positions.iter().take(wanted.len()).max() else {
        return Some(Vec::new());
    };
    // The API never looks at an index that its mask does not name.
    let mut list = vec![wanted[0]; last_position + 1];
    for (&position, &gpu) in positions.iter().zip(wanted) {
        list[position] = gpu;
    }
    let found = addresses(&amd::apply_mask(&list, Some(mask)));
    (found == addresses(wanted)).then(|| addresses(&list))
}

/// Part of the file name of HIP's library.
const HIP_LIBRARY: &str = "amdhip";

fn is_hip(object: &LoadedObject) -> bool {
    object.own_symbol(c"hipGetDeviceCount").is_some()
}

/// Whether this address is in HIP's library.
pub fn is_hip_code(address: usize) -> bool {
    LoadedObject::named_and_containing(HIP_LIBRARY, address).as_ref().is_some_and(is_hip)
}
