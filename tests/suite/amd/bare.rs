//! What the runtime does without clsteer. The other tests, and the fake driver, rest on this.

use serde_json::{Value, json};

use super::{IGPU, XTX, desktop};
use crate::bed::*;

for_each_runtime!(
    starts,
    the_override_changes_the_compiler_and_hip,
    one_gpu_can_be_exempt_from_the_override_since_rocm_6_3,
    hip_launches_beside_an_igpu_only_if_that_is_overridden_or_hidden,
    a_polaris_card_costs_newer_runtimes_their_gpus,
);

/// `scripts/test` runs this first, and skips a newer runtime that cannot run over the simulator.
fn starts(runtime: Runtime) {
    let bed = desktop(runtime).mode(Mode::Absent);
    check!(
        bed.see("platforms devices targets hip"),
        [[AMD], [IGPU, XTX], [IGPU, XTX], [IGPU, XTX]]
    );
}

fn the_override_changes_the_compiler_and_hip(runtime: Runtime) {
    let bed = amd(runtime, "raphael-xtx").mode(Mode::Absent);
    let both = ["gfx1100@15", XTX];
    check!(bed.see("devices targets hip"), [both, both, both]);
}

fn one_gpu_can_be_exempt_from_the_override_since_rocm_6_3(runtime: Runtime) {
    let bed = amd(runtime, "raphael-7800xt").mode(Mode::Absent);
    let igpu = if runtime.version() >= (6, 3) { IGPU } else { "gfx1100@15" };
    let both = [igpu, "gfx1100@03"];
    check!(bed.env("HSA_OVERRIDE_GFX_VERSION_1", "0.0.0").see("targets hip"), [both, both]);
}

fn hip_launches_beside_an_igpu_only_if_that_is_overridden_or_hidden(runtime: Runtime) {
    // ROCm 7.2 may warn of the simulator's time stamps, so standard error is not checked.
    let launch = |bed: Bed| bed.mode(Mode::Absent).probe_command("launch:03").run();
    check!(launch(amd(runtime, "raphael-xtx")).expect(0).json(), 0);
    check!(launch(desktop(runtime).env("HIP_VISIBLE_DEVICES", "1")).expect(0).json(), 0);

    const INVALID_DEVICE_FUNCTION: i32 = 98;
    let output = launch(desktop(runtime));
    let refused = json!({"exit": 0, "status": INVALID_DEVICE_FUNCTION});
    let crashed = json!({"exit": 128 + libc::SIGSEGV, "status": []});
    behaves_as_known(
        runtime,
        json!({"exit": output.code, "status": output.json()}),
        &[((5, 7), refused.clone()), ((6, 4), refused), ((7, 2), crashed)],
    );
}

fn a_polaris_card_costs_newer_runtimes_their_gpus(runtime: Runtime) {
    const POLARIS: &str = "gfx803@0a";
    let bed = amd(runtime, "polaris-xtx").mode(Mode::Absent);
    let seen = || bed.probe("devices hip").json();
    let with_polaris = seen();
    // A missing render node costs every GPU, unless a device cgroup denies it too.
    std::fs::remove_file(bed.path("dev/dri/renderD128")).unwrap();
    check!(seen(), [[], []]);
    check!(bed.env("KFD_SIM_CGROUP", "129").probe("devices hip").json(), [[XTX], [XTX]]);
    behaves_as_known(
        runtime,
        with_polaris,
        &[
            ((5, 7), json!([[POLARIS, XTX], [POLARIS, XTX]])),
            ((6, 4), json!([[XTX], [POLARIS, XTX]])),
            ((7, 2), json!([[], []])),
        ],
    );
}

/// Checks a fault of AMD's against what each version is known to do, oldest first. Another version
/// is held to the one before it. If it differs AMD may have fixed the fault, so that is a skip.
#[track_caller]
fn behaves_as_known(runtime: Runtime, seen: Value, known: &[((u32, u32), Value)]) {
    let version @ (major, minor) = runtime.version();
    let (nearest, expected) = known.iter().rfind(|(other, _)| *other <= version).unwrap();
    if *nearest != version && seen != *expected {
        cannot_judge(&format!("ROCm {major}.{minor} is new, and gives {seen} for {expected}"));
    }
    assert_eq!(seen, *expected);
}
