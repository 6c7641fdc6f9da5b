//! What no variable can say reaches a HIP program through the stub that `run` preloads.

use super::{IGPU, XTX, desktop};
use crate::bed::*;

for_each_runtime!(
    a_hip_program_starts_beside_a_polaris_card,
    each_gpu_has_its_own_override,
    it_is_preloaded_only_where_needed_and_after_the_users_own,
    a_nested_run_takes_it_back,
    a_private_copy_of_the_runtime_is_reached,
);

const STUB: &str = "libclsteer-stub.so";
const W6800: &str = "gfx1030@03";

fn polaris_is_skipped(runtime: Runtime) -> Bed {
    let machine = Machine::named("polaris-xtx").with_chip("03", "1002:73a3", 100300);
    machine.on(runtime).mode(Mode::Absent).config("skip-gpus = 'gfx803'")
}

fn two_overrides(runtime: Runtime) -> Bed {
    let bed = amd(runtime, "raphael-7800xt").unset("HSA_OVERRIDE_GFX_VERSION").mode(Mode::Absent);
    bed.config("override = ['discrete as gfx1100', 'integrated as gfx1030']")
}

/// The file names in `LD_PRELOAD` after the simulator's, under this command.
#[track_caller]
fn preloaded(bed: &Bed, command: &str) -> Vec<String> {
    let list = bed.in_shell(&format!("{command} printenv LD_PRELOAD")).stdout;
    list.trim().split(':').skip(1).map(|path| path.rsplit('/').next().unwrap().into()).collect()
}

fn a_hip_program_starts_beside_a_polaris_card(runtime: Runtime) {
    let bed = polaris_is_skipped(runtime);
    check!(bed.clsteer("run -- PROBE hip launch:03").expect(0).json(), [[W6800], 0]);
    // The runtime is then mapped before the program starts, as in one that is linked with HIP.
    let linked = r#"
        LD_PRELOAD=$LD_PRELOAD:$(ls /usr/lib/*/libamdhip64.so.? | head -n 1)
        CLSTEER_LOG=info clsteer run -- "$PROBE" none hip
    "#;
    check!(bed.in_shell(linked).says(&["0000:0a:00.0: AMD's runtime skips it"]).json(), [W6800]);
    bed.clsteer("env").expect(0).warns(&["variables cannot skip a GPU", "clsteer run"]);
}

fn each_gpu_has_its_own_override(runtime: Runtime) {
    let bed = two_overrides(runtime);
    let seen = |line: &str| bed.clsteer(line).expect(0).json();
    let (both, names) = ([XTX, "gfx1030@15"], ["gfx1101@03", IGPU]);
    check!(seen("run -- PROBE hip targets devices"), [both, both, names]);
    check!(seen("run -- PROBE targets hip"), [both, both]);
    check!(seen("run --only dgpu -- PROBE hip targets"), [[XTX], [XTX]]);
}

fn it_is_preloaded_only_where_needed_and_after_the_users_own(runtime: Runtime) {
    let bed = two_overrides(runtime);
    let is_old = runtime.version() < (6, 3);
    assert_eq!(preloaded(&bed, "clsteer run"), if is_old { &[STUB][..] } else { &[] });
    assert_eq!(preloaded(&bed, "clsteer run --only discrete"), [""; 0]);
    for bed in [desktop(runtime).config("hide = 'integrated'"), amd(runtime, "raphael-xtx")] {
        assert_eq!(preloaded(&bed, "clsteer run"), [""; 0]);
    }
    let bed = polaris_is_skipped(runtime);
    for command in ["clsteer run --apis opencl", "log_in;", "eval \"$(clsteer env)\";"] {
        assert_eq!(preloaded(&bed, command), [""; 0], "{command}");
    }
    let with_own = "LD_PRELOAD=$LD_PRELOAD:libm.so.6 clsteer run";
    assert_eq!(preloaded(&bed, with_own), ["libm.so.6", STUB]);
}

fn a_nested_run_takes_it_back(runtime: Runtime) {
    let bed = polaris_is_skipped(runtime);
    let nested = "LD_PRELOAD=$LD_PRELOAD:libm.so.6 clsteer run -- \"$OWN\" run";
    assert_eq!(preloaded(&bed, nested), ["libm.so.6", STUB]);
    assert_eq!(preloaded(&bed, &format!("{nested} --apis opencl")), ["libm.so.6"]);
    check!(bed.clsteer("run -- CLSTEER run -- PROBE hip").expect(0).json(), [W6800]);

    // What the outer `run` has set is not taken for the user's own.
    let kept = two_overrides(runtime).clsteer("run -- CLSTEER run --override keep -- PROBE hip");
    check!(kept.expect(0).json(), ["gfx1101@03", IGPU]);
}

/// As a Python wheel has one, under another name and opened `RTLD_LOCAL`.
fn a_private_copy_of_the_runtime_is_reached(runtime: Runtime) {
    // Without our hooks, a chip that the kernel gives no ISA aborts the runtime.
    let machine =
        Machine::named("raphael-xtx").without("environment").with_chip("15", "1002:7fff", 0);
    let bed = machine.on(runtime).mode(Mode::Absent).config("skip-gpus = '15:00.0'");
    let script = r#"
        cp /usr/lib/*/libhsa-runtime64.so.1 libhsa-runtime64-3f2a9c1e.so.1
        set -- "$PROBE" none load:./libhsa-runtime64-3f2a9c1e.so.1 hip
        "$@" || echo []
        clsteer run -- "$@"
    "#;
    check!(bed.in_shell(script).json(), [[], [XTX]]);
}
