//! The list of GPUs that the tool hands to HIP.

#![forbid(unsafe_code)]

use log::warn;

use super::start::Start;
use crate::host::Variables;
use crate::inventory::{Gpu, PciAddress, addresses};
use crate::plan::{drivers_variables, hip, rocr};

/// What HIP is to be handed of the GPUs that the runtime has, which are `present`. With this list it
/// gets what its variables name, but for skipped GPUs and for surprising ones beside others.
pub fn gpus_for_hip(start: &Start, present: &[PciAddress]) -> Vec<PciAddress> {
    // A program may set HIP's variable at any time before HIP starts.
    let environment = drivers_variables(&Variables::of_process());
    let list = hip::visible_list(&environment);

    let mut counted: Vec<&Gpu> =
        start.offered_to_hip.iter().filter_map(|&gpu| start.machine.gpu_at(gpu)).collect();
    counted.retain(|gpu| {
        present.contains(&gpu.address) || start.machine.amd_runtime.skips(gpu.address)
    });
    let mut wanted = rocr::filter(&counted, list);
    wanted.retain(|gpu| present.contains(&gpu.address));
    let is_expected = |gpu: &&Gpu| !start.surprising.contains(&gpu.address);
    if wanted.iter().any(is_expected) {
        wanted.retain(is_expected);
    }
    let Some(list) = list else { return addresses(&wanted) };
    with_places_kept(&wanted, &counted, list).unwrap_or_else(|| {
        warn!("HIP's list names a skipped or spared GPU, so HIP gets none; use `clsteer run`");
        Vec::new()
    })
}

/// A list in which HIP's entries, which count in `counted`, find just the `wanted` GPUs. `None` if
/// HIP would then get a GPU twice.
fn with_places_kept(wanted: &[&Gpu], counted: &[&Gpu], list: &str) -> Option<Vec<PciAddress>> {
    let places = rocr::places_named(counted, list);
    let Some(&last_place) = places.iter().take(wanted.len()).max() else { return Some(Vec::new()) };
    // HIP never looks at a place that its list does not name.
    let mut handed = vec![wanted[0]; last_place + 1];
    for (&place, &gpu) in places.iter().zip(wanted) {
        handed[place] = gpu;
    }
    let found = addresses(&rocr::filter(&handed, Some(list)));
    (found == addresses(wanted)).then(|| addresses(&handed))
}
