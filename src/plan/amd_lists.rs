//! The GPUs of AMD's OpenCL and HIP, which share ROCR.

use super::amd_start::AmdStart;
use super::gpus::{Chooser, Purpose};
use super::machine::Machine;
use super::{hip, rocr};
use crate::inventory::{PciAddress, addresses};

#[derive(Debug, Default, PartialEq)]
pub struct AmdLists {
    /// What either API gets, in OpenCL's order.
    pub rocr: Vec<PciAddress>,
    pub opencl: Vec<PciAddress>,
    pub hip: Vec<PciAddress>,
}

impl AmdLists {
    /// What the variables give without us.
    pub fn unsteered(machine: &Machine) -> Self {
        let (from_rocr, environment) = (machine.gpus_of_rocr(), &machine.environment);
        let opencl = rocr::filter(&from_rocr, environment.get(rocr::OPENCL_VISIBLE_DEVICES));
        let hip = hip::visible(&from_rocr, environment);
        Self { rocr: addresses(&from_rocr), opencl: addresses(&opencl), hip: addresses(&hip) }
    }

    pub(super) fn new(machine: &Machine, start: &AmdStart, chooser: &Chooser) -> Self {
        let (bare, environment) = (Self::unsteered(machine), &machine.environment);
        let is_users_order = rocr::OPENCL_FILTERS.iter().any(|name| environment.has(name));
        let started = |mut gpus: Vec<PciAddress>| {
            gpus.retain(|&gpu| !start.skips(gpu));
            gpus
        };
        let (of_opencl, of_hip) = (started(bare.opencl), started(bare.hip));

        let mut offered = of_opencl.clone();
        offered.extend(of_hip.iter().filter(|gpu| !of_opencl.contains(gpu)));
        let mut rocr = chooser.among(&offered, is_users_order, Purpose::Rocr).gpus;
        let chosen = chooser.among(&of_hip, true, Purpose::VendorsApi).gpus;
        rocr.retain(|gpu| of_opencl.contains(gpu) || chosen.contains(gpu));

        let within = |list: &[PciAddress], others: &[PciAddress]| -> Vec<PciAddress> {
            list.iter().copied().filter(|gpu| others.contains(gpu)).collect()
        };
        // Unless HIP has a list of its own it follows OpenCL, so that an index means one GPU in both.
        let hip = match hip::list_variable(environment) {
            Some(_) => within(&chosen, &rocr),
            None => within(&rocr, &chosen),
        };
        Self { opencl: within(&rocr, &of_opencl), hip: without_changed(hip, machine, start), rocr }
    }
}

/// HIP fails a launch on any GPU, or crashes, if the program lacks code for another that it sees.
/// So a GPU that loses the override is not shown beside one that keeps it.
fn without_changed(
    mut gpus: Vec<PciAddress>,
    machine: &Machine,
    start: &AmdStart,
) -> Vec<PciAddress> {
    let keeps_override = |&address: &PciAddress| {
        let asked = machine.gpu_at(address).and_then(|gpu| machine.asked_isa(gpu));
        asked.is_some() && start.isa_at(address).is_none()
    };
    if gpus.iter().any(keeps_override) {
        gpus.retain(|&gpu| start.isa_at(gpu).is_none());
    }
    gpus
}
