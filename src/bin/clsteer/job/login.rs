//! What a login exports: the stored rules, for HIP and CUDA, and the switch of our Vulkan layer.
//!
//! Nobody watches a login, and its variables last for days. So where `run` would fail or close an
//! API for want of a fact, a login leaves that API as it is.

use clsteer::config::{Api, Apis, Rules};
use clsteer::host::{Changes, Variables};
use clsteer::inventory::{Access, Gpu, Vendor};
use clsteer::plan::{Machine, Plan, job, vulkan};

use crate::survey;

/// In seconds. A library that hangs as it is loaded must not hold a login up.
const PATIENCE: &str = "3";

pub fn variables(rules: &Rules, inherited: &Variables) -> Changes {
    if !has_work(rules, inherited) {
        return for_vulkan(rules, inherited);
    }
    let mut machine = machine_with_access(rules, inherited);
    let mut for_probe = inherited.clone();
    for_probe.set("CLSTEER_PROBE_TIMEOUT", PATIENCE);
    // Without an answer we go by a current runtime.
    let _ = survey::ask_rocr_for_its_age(&mut machine, rules, &for_probe);
    variables_on(&machine, rules)
}

/// What gives a running shell the variables of a login.
pub fn command_for_this_shell(variables: &Variables) -> &'static str {
    match variables.path("SHELL") {
        Some(shell) if shell.ends_with("fish") => "clsteer env --login --format fish | source",
        _ => "eval \"$(clsteer env --login)\"",
    }
}

fn has_work(rules: &Rules, variables: &Variables) -> bool {
    // Only OpenCL's drivers can say what an index names, and a login starts none.
    rules.concern_gpus() && !rules.uses_indexes() && job::id(variables).is_none()
}

/// The layer reads the rules in each program, so this depends on no GPU.
pub fn enables_vulkan_layer(rules: &Rules, variables: &Variables) -> bool {
    vulkan::needs_layer(rules) && !rules.uses_indexes() && job::id(variables).is_none()
}

fn for_vulkan(rules: &Rules, variables: &Variables) -> Changes {
    let mut changes = Changes::default();
    if enables_vulkan_layer(rules, variables) {
        changes.set(vulkan::ENABLE, vulkan::ENABLED);
    }
    changes
}

pub fn variables_on(machine: &Machine, rules: &Rules) -> Changes {
    let mut changes = for_hip_and_cuda(machine, rules);
    changes.extend(for_vulkan(rules, &machine.environment));
    changes
}

fn for_hip_and_cuda(machine: &Machine, rules: &Rules) -> Changes {
    if !has_work(rules, &machine.environment) {
        return Changes::default();
    }
    let mut rules = rules.clone();
    let mut plan = Plan::new(machine, &rules, None);
    if !rules.problems.is_empty() && plan.usable.is_empty() {
        (rules.only, rules.lost_pin) = (None, None);
        plan = Plan::new(machine, &rules, None);
    }
    // The default order alone is no reason to change a whole desktop's variables.
    let has_rule = |gpu| {
        let facts = machine.facts_of(gpu);
        rules.isa_rule_for(&facts).is_some() || rules.skips_gpu(&facts).is_some()
    };
    if !(plan.has_effect || rules.is_pinned() || machine.gpus.iter().any(has_rule)) {
        return Changes::default();
    }
    let is_settled =
        |vendor| !machine.gpus.iter().any(|gpu| is_awaited(gpu, vendor, &plan, machine, &rules));
    let mut apis = Apis::new();
    apis.extend(is_settled(Vendor::Amd).then_some(Api::Hip));
    apis.extend((is_settled(Vendor::Nvidia) && plan.cuda.is_some()).then_some(Api::Cuda));
    apis.retain(|&api| rules.steers(api));
    plan.variables(machine, &apis)
}

/// A seat's user is given the device files only as the desktop starts, and at boot they may not
/// exist yet.
fn machine_with_access(rules: &Rules, inherited: &Variables) -> Machine {
    let machine = survey::of_kernel(rules, inherited).machine;
    let mut hardware = machine.hardware.clone();
    let of_nvidia = hardware.nvidia.iter_mut().map(|gpu| &mut gpu.access);
    let of_pci = hardware.pci.iter_mut().map(|device| &mut device.access);
    let of_kfd = hardware.kfd.iter_mut().map(|node| &mut node.access);
    for access in of_nvidia.chain(of_pci).chain(of_kfd) {
        access.take_if(|access| *access == Access::Denied);
    }
    machine.on(hardware)
}

/// Whether this vendor's list, if we made it now, might lack a GPU that the rules will choose once
/// its kernel driver has started.
fn is_awaited(gpu: &Gpu, vendor: Vendor, plan: &Plan, machine: &Machine, rules: &Rules) -> bool {
    let has_started = match gpu.kernel_driver.as_deref() {
        Some("amdgpu") => gpu.kfd_node.is_some() || gpu.render_node.is_some(),
        // NVIDIA's device files are made on first use.
        Some("nvidia") => gpu.uuid.is_some() && gpu.access != Some(Access::Missing),
        driver => driver.is_some() || gpu.kfd_node.is_some() || !gpu.is_of_compute_vendor(),
    };
    if has_started {
        return false;
    }
    // A pin that matches nothing yet may be for this GPU, and would then close no other vendor's.
    if rules.is_pinned() && plan.usable.is_empty() {
        return true;
    }
    let mut usable = plan.usable.iter().filter_map(|&address| machine.gpu_at(address));
    let pins_another = rules.is_pinned() && usable.any(|other| other.vendor() == Some(vendor));
    let is_hidden = rules.hide.iter().any(|hide| hide.rule.value.matches(&machine.facts_of(gpu)));
    gpu.vendor() == Some(vendor)
        && (plan.usable.contains(&gpu.address) || !(pins_another || is_hidden))
}
