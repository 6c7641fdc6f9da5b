//! Kernels run, and their numbers are checked. The simulator's record says which GPU ran them.

use super::{IGPU, XTX};
use crate::bed::*;

for_each_runtime!(
    gfx9_computes_with_its_native_isa,
    gfx10_3_computes_with_its_native_isa,
    gfx11_computes_with_its_native_isa,
    gfx12_computes_with_its_native_isa,
    run_gives_hip_the_gpu_and_its_code,
);

/// The RX 6700 XT is the usual reason for `HSA_OVERRIDE_GFX_VERSION=10.3.0`.
pub const RX_6700_XT: &str = "gfx1031@03";

/// A GPU of this ISA on bus 15, found before an RX 6700 XT with its override.
pub fn beside_an_rx_6700_xt(runtime: Runtime, id: &str, gfx_target_version: i64) -> Bed {
    let machine = Machine::named("raphael-xtx").with_chip("03", "1002:73df", 100301);
    let bed = machine.with_chip("15", id, gfx_target_version).on(runtime);
    bed.env("HSA_OVERRIDE_GFX_VERSION", "10.3.0")
}

fn gfx9_computes_with_its_native_isa(runtime: Runtime) {
    computes_with_native_isa(
        beside_an_rx_6700_xt(runtime, "1002:1636", 90012),
        "gfx90c@15",
        RX_6700_XT,
    );
}

fn gfx10_3_computes_with_its_native_isa(runtime: Runtime) {
    computes_with_native_isa(amd(runtime, "raphael-xtx"), IGPU, XTX);
}

fn gfx11_computes_with_its_native_isa(runtime: Runtime) {
    computes_with_native_isa(
        beside_an_rx_6700_xt(runtime, "1002:7fff", 110003),
        "gfx1103@15",
        RX_6700_XT,
    );
}

fn gfx12_computes_with_its_native_isa(runtime: Runtime) {
    let bed = beside_an_rx_6700_xt(runtime, "1002:7fff", 120001);
    if runtime.version() >= (6, 4) {
        computes_with_native_isa(bed, "gfx1201@15", RX_6700_XT);
    } else {
        // This runtime has no code for the chip, so the fix is that programs do not get it.
        let bed = bed.executing();
        check!(bed.probe("saxpy:15 saxpy hip-saxpy").json(), [null, ALL_RIGHT, ALL_RIGHT]);
        assert_eq!(bed.take_saxpy_gpus(), [RX_6700_XT; 2]);
    }
}

/// The override suits `card` on bus 03, and not `victim` on bus 15, which the runtime finds first.
fn computes_with_native_isa(bed: Bed, victim: &str, card: &str) {
    let bed = bed.executing().mode(Mode::Absent);
    for step in ["saxpy", "mapped-saxpy", "hip-saxpy"] {
        goes_wrong(&bed, step, victim);
    }

    let bed = bed.mode(Mode::First);
    let steps = "saxpy saxpy:15 mapped-saxpy:15 hip-saxpy";
    check!(bed.probe(steps).json(), vec![ALL_RIGHT; 4]);
    assert_eq!(bed.take_saxpy_gpus(), [card, victim, victim, card]);

    // HIP is shown a GPU that is exempt from the override only alone.
    let bed = bed.env("HIP_VISIBLE_DEVICES", "0");
    check!(bed.probe("hip-saxpy:15").json(), ALL_RIGHT);
    assert_eq!(bed.take_saxpy_gpus(), [victim]);

    let bed = bed.env("CLSTEER_DISABLE", "1");
    for step in ["saxpy", "hip-saxpy"] {
        goes_wrong(&bed, step, victim);
    }
}

/// Code for another ISA faults, or runs to its end and leaves wrong numbers.
#[track_caller]
pub fn goes_wrong(bed: &Bed, step: &str, gpu: &str) {
    let output = bed.probe_command(step).run();
    let dispatches = bed.take_dispatches();
    let context = format!("{step}: {output:?} {dispatches:?}");
    assert!(!dispatches.is_empty(), "{context}");
    assert!(dispatches.iter().all(|dispatch| dispatch.gpu == gpu), "{context}");
    assert!(!output.stdout.contains(ALL_RIGHT), "{context}");
    if dispatches.iter().any(|dispatch| dispatch.faulted) {
        // Older runtimes then abort. ROCm 7.2 may let the program go on.
        assert!(output.stderr.contains("HSA_STATUS_ERROR_"), "{context}");
    } else {
        assert!(output.expect(0).json().is_string(), "{context}");
    }
}

fn run_gives_hip_the_gpu_and_its_code(runtime: Runtime) {
    let bed = amd(runtime, "raphael-xtx").executing().mode(Mode::Absent);
    for (line, gpu) in [("run", XTX), ("run --only integrated", IGPU)] {
        check!(bed.clsteer(&format!("{line} -- PROBE hip-saxpy")).expect(0).json(), ALL_RIGHT);
        assert_eq!(bed.take_saxpy_gpus(), [gpu]);
    }
}
