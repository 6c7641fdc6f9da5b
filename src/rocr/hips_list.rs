//! The list of GPUs that the tool hands to HIP.

#![forbid(unsafe_code)]

use log::warn;

use super::start::Start;
use crate::host::Variables;
use crate::inventory::{Gpu, PciAddress, addresses};
use crate::plan::{drivers_variables, hip, rocr};

/// What HIP is to be handed of the GPUs that the runtime has, which are `present`.
pub fn gpus_for_hip(start: &Start, present: &[PciAddress]) -> Vec<PciAddress> {
    // A program may set HIP's variable at any time before HIP starts.
    let environment = drivers_variables(&Variables::of_process());
    let Some(list) = hip::visible_list(&environment) else {
        let mut expected = present.to_vec();
        expected.retain(|gpu| !start.surprising.contains(gpu));
        return if expected.is_empty() { present.to_vec() } else { expected };
    };
    let mut counted: Vec<&Gpu> =
        start.listed.iter().filter_map(|&gpu| start.machine.gpu_at(gpu)).collect();
    counted.retain(|gpu| {
        present.contains(&gpu.address) || start.machine.amd_runtime.skips(gpu.address)
    });
    if counted.len() <= present.len() || list.contains("GPU-") {
        return present.to_vec();
    }
    with_places_kept(&counted, list, present).unwrap_or_else(|| {
        warn!("HIP's list of GPUs names a skipped one, so HIP gets none; use `clsteer run`");
        Vec::new()
    })
}

/// A list in which HIP's indexes find the GPUs that they name among `counted`, but for the skipped
/// ones. `None` if every such list would give HIP a GPU twice.
fn with_places_kept(
    counted: &[&Gpu],
    list: &str,
    present: &[PciAddress],
) -> Option<Vec<PciAddress>> {
    let places = rocr::places_named(counted, list);
    let mut wanted: Vec<&Gpu> = places.iter().map(|&place| counted[place]).collect();
    wanted.retain(|gpu| present.contains(&gpu.address));
    let Some(&last_place) = places.iter().take(wanted.len()).max() else { return Some(Vec::new()) };
    // HIP never looks at a place that its list does not name.
    let mut handed = vec![wanted[0]; last_place + 1];
    for (&place, &gpu) in places.iter().zip(&wanted) {
        handed[place] = gpu;
    }
    (rocr::places_named(&handed, list).len() == wanted.len()).then(|| addresses(&handed))
}
