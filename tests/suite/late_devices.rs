//! PoCL and rusticl start threads with their devices, and a child that is forked later lacks them.
//! NVIDIA's loader lists platforms without starting any device, and so must we.

use crate::bed::*;

const RUSTICL: &str = "rusticl";

fn with_both(machine: Machine, loader: Loader) -> Bed {
    let bed = machine.bed().with(RealDriver::Pocl3).with(RealDriver::Rusticl);
    bed.unset("POCL_DEVICES").under(loader, Mode::Absent)
}

#[track_caller]
fn under_run(bed: &Bed, flags_and_steps: &str) -> serde_json::Value {
    bed.clsteer(&format!("run {flags_and_steps}")).expect(0).json()
}

#[track_caller]
fn a_forked_child_computes(bed: &Bed, platforms: &[&str]) {
    let seen = under_run(bed, "PROBE platforms status:Threads fork compute");
    check!(seen[0], platforms);
    check!(seen[1], 1);
    check!(seen[2][1], true);
}

#[test]
#[ignore = "needs conda-forge"]
fn a_child_forked_after_a_list_of_several_platforms_still_computes() {
    let bed = with_both(Machine::default(), Loader::Nvidia);
    a_forked_child_computes(&bed, &[RUSTICL, POCL]);
    let bed = bed.env("POCL_DEVICES", "pthread");
    a_forked_child_computes(&bed, &[RUSTICL, POCL]);
    a_forked_child_computes(&bed.unset("RUSTICL_ENABLE"), &[POCL]);
}

fn a_gpu_comes_first_and_a_rule_still_counts(loader: Loader) {
    let mut bed = with_both(Machine::named("two-xtx"), loader);
    bed.drivers.reverse();
    check!(under_run(&bed, "PROBE platforms"), [AMD, RUSTICL, POCL]);
    check!(under_run(&bed, "--order driver=pocl PROBE platforms"), [POCL, AMD, RUSTICL]);
    check!(under_run(&bed, "--hide driver=rusticl PROBE platforms"), [AMD, POCL]);
}

fn an_empty_rusticl_is_dropped(loader: Loader) {
    let bed = || with_both(Machine::default(), loader);
    check!(under_run(&bed().unset("RUSTICL_ENABLE"), "PROBE platforms"), [POCL]);
    // The machine has no such GPU.
    for drivers in ["radeonsi", "iris:0", "misspelt"] {
        check!(under_run(&bed().env("RUSTICL_ENABLE", drivers), "PROBE platforms"), [POCL]);
    }
}

for_each_loader!(a_gpu_comes_first_and_a_rule_still_counts, an_empty_rusticl_is_dropped);
