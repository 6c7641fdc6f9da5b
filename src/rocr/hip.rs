//! Keeps what we do for OpenCL from harming HIP in the same process, as the two share one ROCR.
//!
//! HIP is steered by its variables alone, and its programs hold code only for the ISAs that those
//! lead them to expect. One GPU of another ISA in its list fails a launch on any GPU.

#![forbid(unsafe_code)]

use log::{info, warn};

use super::startup::Start;
use crate::gpu::{Gpu, PciAddress, addresses};
use crate::policy::env::driver_env;
use crate::policy::{AmdLists, IsaChange, Machine, RocrChanges, amd};
use crate::sys::Env;
use crate::sys::dl::LoadedObject;

const IN_HIPS_NAME: &str = "amdhip";

fn is_hip(image: &LoadedObject) -> bool {
    image.own_symbol(c"hipGetDeviceCount").is_some()
}

pub fn is_hips_code(address: usize) -> bool {
    LoadedObject::named_and_containing(IN_HIPS_NAME, address).as_ref().is_some_and(is_hip)
}

/// Takes back each change of an ISA that HIP would meet, where the `real` variables do not announce
/// it. The result is the unannounced changes that stay, which the tool must keep from HIP.
pub fn withhold_surprises(
    changes: &mut RocrChanges,
    offered: &[PciAddress],
    machine: &Machine,
    real: &Machine,
) -> Vec<PciAddress> {
    let mut surprising: Vec<&Gpu> = offered.iter().filter_map(|&gpu| machine.gpu_at(gpu)).collect();
    surprising.retain(|gpu| {
        !changes.skips(gpu.address)
            && changes.isa_of(gpu, machine) != real.asked_isa(gpu).or(gpu.isa)
    });
    if surprising.is_empty() {
        return Vec::new();
    }
    // A program that has loaded HIP may count its GPUs by the variables, as PyTorch does.
    let is_loaded = LoadedObject::all_named(IN_HIPS_NAME).iter().any(is_hip);
    let (has_list, of_hip) =
        (amd::hip_mask_name(&real.environment).is_some(), AmdLists::unsteered(real).hip);
    let would_meet = |gpu: &&Gpu| match has_list {
        true => of_hip.contains(&gpu.address) && (is_loaded || of_hip.len() > 1),
        false => is_loaded,
    };
    let (met, kept): (Vec<&Gpu>, Vec<&Gpu>) = surprising.into_iter().partition(would_meet);
    for gpu in met {
        info!("{}: keeps the ISA that the variables ask for, as HIP would see it", gpu.address);
        let (address, asked, given) = (gpu.address, machine.asked_isa(gpu), real.asked_isa(gpu));
        changes.isas.retain(|change| change.address != address);
        changes.isas.extend((asked != given).then_some(IsaChange { address, asked, given }));
    }
    addresses(&kept)
}

// The GPUs that the HSA tool lists to HIP and to OpenCL, so that the indexes in their visibility
// masks name the same GPUs as without clsteer.

/// The GPUs to list to HIP, out of those that the runtime has, which are `present`.
///
/// A GPU whose ISA the environment does not show is listed only if HIP would get no other.
pub fn for_hip(start: &Start, present: &[PciAddress]) -> Vec<PciAddress> {
    // A program may set HIP's mask at any time before HIP starts.
    let environment = driver_env(&Env::current());
    let mask = amd::hip_mask(&environment);
    list_for("HIP", mask, &start.surprising, start, present)
}

/// The GPUs to list to OpenCL. `None` if the runtime's own list is right.
pub fn for_opencl(start: &Start, present: &[PciAddress]) -> Option<Vec<PciAddress>> {
    let environment = driver_env(&Env::current());
    let mask = environment.get(amd::GPU_DEVICE_ORDINAL).filter(|_| start.lists_skipped_gpu())?;
    Some(list_for("OpenCL", Some(mask), &[], start, present))
}

fn list_for(
    api: &str,
    mask: Option<&str>,
    last_resort: &[PciAddress],
    start: &Start,
    present: &[PciAddress],
) -> Vec<PciAddress> {
    let mut counted: Vec<&Gpu> =
        start.listed.iter().filter_map(|&gpu| start.machine.gpu_at(gpu)).collect();
    counted.retain(|gpu| {
        present.contains(&gpu.address) || start.machine.amd_runtime.skips(gpu.address)
    });
    let mut wanted = amd::apply_mask(&counted, mask);
    wanted.retain(|gpu| present.contains(&gpu.address));
    let is_preferred = |gpu: &&Gpu| !last_resort.contains(&gpu.address);
    if wanted.iter().any(is_preferred) {
        wanted.retain(is_preferred);
    }
    let Some(mask) = mask else { return addresses(&wanted) };
    with_places_kept(&wanted, &counted, mask).unwrap_or_else(|| {
        warn!("{api}'s visibility mask names a GPU that it cannot have, so it gets none; use `clsteer run`");
        Vec::new()
    })
}

/// A list in which the mask's entries, which count in `counted`, find just the `wanted` GPUs. `None`
/// if they would find a GPU twice.
fn with_places_kept(wanted: &[&Gpu], counted: &[&Gpu], list: &str) -> Option<Vec<PciAddress>> {
    let places = amd::indexes_in_mask(counted, list);
    let Some(&last_place) = places.iter().take(wanted.len()).max() else { return Some(Vec::new()) };
    // The API never looks at an index that its mask does not name.
    let mut handed = vec![wanted[0]; last_place + 1];
    for (&place, &gpu) in places.iter().zip(wanted) {
        handed[place] = gpu;
    }
    let found = addresses(&amd::apply_mask(&handed, Some(list)));
    (found == addresses(wanted)).then(|| addresses(&handed))
}
