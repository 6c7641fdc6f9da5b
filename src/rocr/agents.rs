//! Which of the runtime's GPUs HIP is handed.

#![forbid(unsafe_code)]

use log::{info, warn};

use super::handover::{Handover, hand_over};
use super::start;
use crate::apis::rocr::{self, Changes, Runtime};
use crate::apis::{AmdPlan, DriverEnvironment, hip, job};
use crate::config::{Api, Rules};
use crate::host::Variables;
use crate::host::image::Image;
use crate::inventory::{Gpu, Hardware, PciAddress, addresses};
use crate::policy::GpuPolicy;
use crate::settings::{self, Settings};

/// `present` are the GPUs that the runtime has. `None` leaves its list as it is.
pub fn for_hip(hip_library: &Image, present: &[PciAddress]) -> Option<Handover> {
    let Settings { rules, variables } = &settings::current();
    let changes = &start::changes_made().cloned().unwrap_or_default();
    if !rules.steers(Api::Hip) && changes.is_empty() {
        return None;
    }
    let hardware = &Hardware::read(variables.sysfs(), rules.needed_detail());
    let (gpus, of_settings) = (&Gpu::all(hardware), &DriverEnvironment::of(variables));
    let at_start = start::environment_at_start().unwrap_or(of_settings);
    let Some(from_rocr) = without_us(gpus, at_start, present, changes) else {
        info!("AMD's runtime has other GPUs than the kernel shows us, so we cannot choose for HIP");
        return (rules.steers(Api::Hip) && rules.is_pinned()).then(Handover::default);
    };

    // A program may set HIP's variable at any time before HIP starts.
    let environment = &DriverEnvironment::of(&Variables::of_process());
    let is_there = |gpu| present.contains(&gpu);
    let wanted = if rules.steers(Api::Hip) {
        // Only a runtime without per-node overrides leaves a start of that kind.
        let has_node_overrides = start::decided(false).is_none();
        let runtime = Runtime { hardware, gpus, environment: at_start, has_node_overrides };
        let grant = job::grant(gpus, at_start, job::Listed::default);
        let policy = GpuPolicy::new(gpus.iter().map(|gpu| runtime.facts_of(gpu)), rules, grant);
        let plan = AmdPlan::new(&from_rocr, is_there, environment, changes, &policy);
        warn_of_surprises(rules, &policy);
        plan.hip
    } else {
        let mut named = addresses(&hip::visible(&from_rocr, environment));
        named.retain(|&gpu| is_there(gpu));
        hip::without_changed(named, changes)
    };
    info!("HIP gets [{}]", wanted.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "));
    let handover = hand_over(&from_rocr, present, &wanted, environment);
    // ROCm 5 frees an uninitialised pointer when a GPU fails to start. This symbol came with 6.
    let can_refuse = hip_library.own_symbol(c"hipGetDevicePropertiesR0600").is_some();
    Some(if can_refuse { handover } else { handover.without_refusals(&wanted) })
}

/// The GPUs that HIP would have been handed without us, which is what its variable counts.
fn without_us<'g>(
    gpus: &'g [Gpu],
    environment: &DriverEnvironment,
    present: &[PciAddress],
    changes: &Changes,
) -> Option<Vec<&'g Gpu>> {
    let is_absent_by_us = |gpu| changes.skips(gpu) || changes.spares(gpu);
    let mut expected = rocr::visible(gpus, environment);
    expected.retain(|gpu| present.contains(&gpu.address) || is_absent_by_us(gpu.address));
    if present.iter().all(|gpu| addresses(&expected).contains(gpu)) {
        return Some(expected);
    }
    // The program has changed ROCR's variable since we read it.
    present.iter().map(|&address| gpus.iter().find(|gpu| gpu.address == address)).collect()
}

fn warn_of_surprises(rules: &Rules, policy: &GpuPolicy) {
    if rules.uses_indexes() {
        warn!("an index names no GPU for HIP; use a PCI address, or `clsteer run`");
    } else if !rules.pinned().is_empty() && policy.choose_among_all().is_empty() {
        warn!("`only` matches no visible GPU, so HIP is shown none; see `clsteer list -a`");
    }
}
