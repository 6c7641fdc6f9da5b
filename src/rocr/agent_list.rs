//! The GPUs that the HSA tool lists to HIP and to OpenCL, so that the indexes in their visibility
//! masks name the same GPUs as without clsteer.

#![forbid(unsafe_code)]

use log::warn;

use super::start::Start;
use crate::host::Variables;
use crate::inventory::{Gpu, PciAddress, addresses};
use crate::plan::{drivers_variables, hip, rocr};

/// The GPUs to list to HIP, out of those that the runtime has, which are `present`.
///
/// A GPU whose ISA the environment does not show is listed only if HIP would get no other.
pub fn for_hip(start: &Start, present: &[PciAddress]) -> Vec<PciAddress> {
    // A program may set HIP's mask at any time before HIP starts.
    let environment = drivers_variables(&Variables::of_process());
    let mask = hip::visible_list(&environment);
    list_for("HIP", mask, &start.surprising, start, present)
}

/// The GPUs to list to OpenCL. `None` if the runtime's own list is right.
pub fn for_opencl(start: &Start, present: &[PciAddress]) -> Option<Vec<PciAddress>> {
    let environment = drivers_variables(&Variables::of_process());
    let mask =
        environment.get(rocr::OPENCL_VISIBLE_DEVICES).filter(|_| start.lists_skipped_gpu())?;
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
    let mut wanted = rocr::filter(&counted, mask);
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
    let places = rocr::places_named(counted, list);
    let Some(&last_place) = places.iter().take(wanted.len()).max() else { return Some(Vec::new()) };
    // The API never looks at an index that its mask does not name.
    let mut handed = vec![wanted[0]; last_place + 1];
    for (&place, &gpu) in places.iter().zip(wanted) {
        handed[place] = gpu;
    }
    let found = addresses(&rocr::filter(&handed, Some(list)));
    (found == addresses(wanted)).then(|| addresses(&handed))
}
