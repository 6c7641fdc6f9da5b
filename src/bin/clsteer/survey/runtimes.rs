//! Asks AMD's and NVIDIA's runtimes what the kernel cannot tell. Each question costs a child
//! process, and some a driver's start, so it is put only where the answer changes a plan.

use clsteer::config::{Api, Rules};
use clsteer::host::Variables;
use clsteer::inventory::addresses;
use clsteer::plan::{AmdLists, AmdStart, Machine, Plan, cuda, hip, job, rocr};

use super::prober::Prober;
use crate::failure::Result;

pub fn ask_runtimes(machine: &mut Machine, rules: &Rules, variables: &Variables) -> Result {
    let may_change_cuda =
        rules.concern_gpus() || rules.apis.is_some() || job::id(variables).is_some();
    if rules.steers(Api::Cuda) && may_change_cuda && machine.gpus_of_cuda(rules).is_none() {
        machine.cuda = Prober::new(variables)?.gpus_of_cuda()?;
    }
    ask_rocr_for_its_age(machine, rules, variables)?;
    ask_rocr_for_its_gpus(machine, rules, variables)
}

/// For a listing, which shows CUDA's own order where we leave that alone.
pub fn ask_cuda_for_its_order(
    machine: &mut Machine,
    rules: &Rules,
    variables: &Variables,
) -> Result {
    let count = machine.gpus.iter().filter(|gpu| gpu.is_nvidias_own()).count();
    let is_known =
        cuda::is_in_address_order(count, variables) && machine.gpus_of_cuda(rules).is_some();
    if rules.steers(Api::Cuda) && machine.cuda.is_none() && !is_known {
        machine.cuda = Prober::new(variables)?.gpus_of_cuda()?;
    }
    Ok(())
}

/// Which ISAs the GPUs can be given depends on that. The runtime is loaded, but not started.
pub fn ask_rocr_for_its_age(machine: &mut Machine, rules: &Rules, variables: &Variables) -> Result {
    let start = AmdStart::new(machine, rules);
    if !rules.steers(Api::Hip) || machine.has_node_overrides.is_some() || start.isas.is_empty() {
        return Ok(());
    }
    let older = Machine { has_node_overrides: Some(false), ..machine.clone() };
    if start != AmdStart::new(&older, rules)
        || Plan::new(machine, rules, None).needs_node_overrides(machine)
    {
        machine.has_node_overrides = Prober::new(variables)?.has_node_overrides()?;
    }
    Ok(())
}

/// The user's indexes for HIP and OpenCL do not count a chip that the runtime passes over, so we
/// must know of it before we renumber them.
fn ask_rocr_for_its_gpus(machine: &mut Machine, rules: &Rules, variables: &Variables) -> Result {
    let gpus = machine.gpus_of_rocr();
    let has_indexes =
        hip::list_variable(variables).is_some() || variables.has(rocr::OPENCL_VISIBLE_DEVICES);
    let are_alike = gpus.iter().all(|gpu| gpu.isa == gpus[0].isa);
    if !rules.steers(Api::Hip) || !has_indexes || are_alike {
        return Ok(());
    }
    let plan = Plan::new(machine, rules, None);
    let is_as_it_was = plan.amd.hip == AmdLists::unsteered(machine).hip && !rules.concern_gpus();
    if is_as_it_was {
        return Ok(());
    }
    if let Some(supported) = Prober::new(variables)?.gpus_of_rocr()? {
        let mut dropped = addresses(&gpus);
        // Another ISA may bring such a chip back.
        dropped.retain(|&gpu| !supported.contains(&gpu) && plan.amd_start.isa_at(gpu).is_none());
        machine.dropped_by_amd = dropped;
    }
    Ok(())
}
