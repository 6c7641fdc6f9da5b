//! A HIP launch that works without clsteer works with it, in a program built for the card alone.

use std::process::Command;

use super::native_isa::OVERRIDDEN_IGPU;
use super::{IGPU, XTX, desktop};
use crate::bed::*;

for_each_runtime!(
    hip_is_not_shown_the_exempt_gpu_after_opencl_has_started,
    no_gpu_is_exempt_once_hip_is_loaded,
    hips_variable_keeps_its_meaning,
    a_list_that_is_set_after_the_start_gets_no_exempt_gpu_and_none_twice,
    the_tool_is_loaded_beside_a_profiler,
    the_tool_does_not_disturb_other_callers,
    a_second_runtime_that_is_loaded_later_is_left_alone,
    hip_gets_an_exempt_gpu_that_stands_alone,
);

/// ROCm 7.2 may warn of the simulator's time stamps, so standard error is not checked.
fn see(bed: &Bed, steps: &str) -> serde_json::Value {
    bed.probe(steps).json()
}

fn hip_is_not_shown_the_exempt_gpu_after_opencl_has_started(runtime: Runtime) {
    for mode in [Mode::First, Mode::Last] {
        let bed = amd(runtime, "raphael-xtx").mode(mode);
        check!(see(&bed, "targets hip launch:03"), [[XTX, IGPU], [XTX], 0]);
    }
}

fn no_gpu_is_exempt_once_hip_is_loaded(runtime: Runtime) {
    let bed = amd(runtime, "raphael-xtx");
    check!(see(&bed, "hip launch:03"), [[OVERRIDDEN_IGPU, XTX], 0]);
    // This step loads HIP, and starts OpenCL before it.
    check!(see(&bed, "launch:03 hip"), [0, [OVERRIDDEN_IGPU, XTX]]);
    check!(see(&bed.env("HIP_VISIBLE_DEVICES", "1"), "hip launch:03"), [[XTX], 0]);
}

fn hips_variable_keeps_its_meaning(runtime: Runtime) {
    let seen =
        |name, list| see(&amd(runtime, "raphael-xtx").env(name, list), "targets hip launch:03");
    check!(seen("HIP_VISIBLE_DEVICES", "1"), [[XTX, IGPU], [XTX], 0]);
    // A GPU that the list names beside another keeps the override, and so OpenCL is not shown it.
    check!(seen("HIP_VISIBLE_DEVICES", "1,0"), [[XTX], [XTX, OVERRIDDEN_IGPU], 0]);
    check!(seen("CUDA_VISIBLE_DEVICES", "0,1"), [[XTX], [OVERRIDDEN_IGPU, XTX], 0]);
}

fn a_list_that_is_set_after_the_start_gets_no_exempt_gpu_and_none_twice(runtime: Runtime) {
    // The C library then fills new memory with junk, so HIP cannot rely on finding zeros.
    let bed = amd(runtime, "raphael-xtx").env("MALLOC_PERTURB_", "165");
    let under = |list| bed.probe(&format!("devices set:HIP_VISIBLE_DEVICES={list} hip launch:03"));
    for list in ["1", "0,1"] {
        check!(under(list).json(), [[XTX, IGPU], [XTX], 0]);
    }
    if runtime.version() >= (6, 0) {
        check!(under("0,GPU-1111aaaa2222bbbb").json(), [[XTX, IGPU], [XTX], 0]);
    }
    // No shorter list has a place 1.
    check!(
        under("1,0").says(&["HIP's visibility mask", "gets none"]).json(),
        [[XTX, IGPU], [], null]
    );
}

/// Debian's builds lack rocprofiler-register, so a fake does what that does in AMD's own.
fn the_tool_is_loaded_beside_a_profiler(runtime: Runtime) {
    let bed = amd(runtime, "raphael-xtx");
    let beside = |profiler, steps: &str| {
        let line = format!("LD_PRELOAD=$LD_PRELOAD:$0 probe {steps}");
        bed.shell(&line).arg(profiler).run().expect(0).json()
    };
    let with_no_way_out = compiled("profiler.c", "deaf-profiler.so", &["-shared", "-DIS_DEAF=1"]);
    check!(beside(with_no_way_out, "devices hip")[1], [IGPU, XTX]);
    let profiler = compiled("profiler.c", "profiler.so", &["-shared", "-DIS_DEAF=0"]);
    check!(beside(profiler, "targets hip launch:03"), [[XTX, IGPU], [XTX], 0]);
}

fn the_tool_does_not_disturb_other_callers(runtime: Runtime) {
    let program = compiled("hsa_program.cpp", "hsa-program", &["-lstdc++"]);
    let bed = desktop(runtime);
    check!(bed.command(&program).run().expect(0).json(), [7, true]);
    let bed = bed.config("skip-gpus = 'integrated'");
    check!(bed.clsteer_line("run").arg(&program).run().expect(0).json(), [7, true]);
}

/// A wheel brings HIP and the runtime under it, which then reads the variables for itself.
fn a_second_runtime_that_is_loaded_later_is_left_alone(runtime: Runtime) {
    let bed = amd(runtime, "raphael-xtx");
    bed.in_shell(
        "cp /usr/lib/*/libhsa-runtime64.so.1 libhsa-runtime64-own.so
         cp $(ls /usr/lib/*/libamdhip64.so.? | head -n 1) libamdhip64-own.so",
    );
    let rename = "patchelf --set-soname libhsa-runtime64-own.so libhsa-runtime64-own.so
        patchelf --replace-needed libhsa-runtime64.so.1 libhsa-runtime64-own.so libamdhip64-own.so";
    Command::new("sh").args(["-ec", rename]).current_dir(bed.path("")).run().expect(0);
    let steps = "devices set:ROCR_VISIBLE_DEVICES=1,0 set:HIP_VISIBLE_DEVICES=0 \
                 load:./libhsa-runtime64-own.so load:./libamdhip64-own.so hip";
    let seen = see(&bed, steps);
    check!(seen[0], [XTX, IGPU]);
    assert_eq!(seen[1], see(&bed.mode(Mode::Absent), steps)[1]);
    // Over the simulator, ROCm 5's second copy finds no GPU even without us.
    if runtime.version() >= (6, 0) {
        check!(seen[1], [XTX]);
    }
}

fn hip_gets_an_exempt_gpu_that_stands_alone(runtime: Runtime) {
    let bed = amd(runtime, "raphael-xtx").env("HIP_VISIBLE_DEVICES", "0");
    check!(see(&bed, "devices hip")[1], [IGPU]);
}
