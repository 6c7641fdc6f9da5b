//! Each GPU gets code that it can run. The proof is the code object, never the name.

use std::path::Path;

use super::{IGPU, XTX, desktop, findings};
use crate::bed::*;
use crate::names::each;

for_each_runtime!(
    the_igpu_keeps_its_native_isa_whichever_file_comes_first,
    each_gpu_keeps_a_compatible_override,
    a_rule_gives_each_gpu_its_isa,
    an_apu_is_exempt_from_the_override_for_a_compute_card,
    a_borrowed_isa_is_left_alone,
    the_users_own_variable_for_a_node_stands,
    keep_and_disable_turn_it_off,
    a_bad_entry_changes_nothing,
    the_environment_is_untouched_and_the_version_has_no_tag,
    list_shows_what_programs_get,
    an_exempt_gpu_is_gone_if_the_runtime_does_not_know_its_chip,
    no_gpu_gets_a_native_isa_on_which_the_runtime_aborts,
    run_gives_hip_no_isa_on_which_the_runtime_aborts,
    miopen_is_told_the_isa_that_the_driver_compiles_for,
);

const OVERRIDE: &str = "HSA_OVERRIDE_GFX_VERSION";
pub const OVERRIDDEN_IGPU: &str = "gfx1100@15";

fn the_igpu_keeps_its_native_isa_whichever_file_comes_first(runtime: Runtime) {
    for mode in INSTALLED {
        let bed = amd(runtime, "raphael-xtx").mode(mode);
        check!(bed.see("devices targets"), [[XTX, IGPU], [XTX, IGPU]]);
    }
}

fn each_gpu_keeps_a_compatible_override(runtime: Runtime) {
    let under = |value| amd(runtime, "raphael-7800xt").env(OVERRIDE, value).see("targets");
    check!(under("11.0.0"), ["gfx1100@03", "gfx1036@15"]);
    check!(under("10.3.0"), ["gfx1101@03", "gfx1030@15"]);
}

fn a_rule_gives_each_gpu_its_isa(runtime: Runtime) {
    let bed = amd(runtime, "raphael-7800xt").unset(OVERRIDE);
    let bed = bed.config("override = ['discrete as gfx1100', 'gpu as 10.3.0']");
    check!(
        bed.see("devices targets"),
        [["gfx1101@03", "gfx1036@15"], ["gfx1100@03", "gfx1030@15"]]
    );
    let bed = bed.env(OVERRIDE, "11.0.0").env("CLSTEER_OVERRIDE", "gfx1101 as native");
    check!(bed.see("targets"), ["gfx1101@03", "gfx1036@15"]);
}

fn an_apu_is_exempt_from_the_override_for_a_compute_card(runtime: Runtime) {
    let machine = Machine::named("raphael-xtx").with_chip("15", "1002:1636", 90012);
    let bed = machine.with_chip("03", "1002:740f", 90010).on(runtime).env(OVERRIDE, "9.0.10");
    let mi210 = "gfx90a:sramecc+:xnack-@03";
    check!(bed.see("targets"), [mi210, "gfx90c:xnack-@15"]);
    check!(bed.config("hide = 'incompatible'").see("targets"), [mi210]);
}

fn a_borrowed_isa_is_left_alone(runtime: Runtime) {
    let machine = Machine::named("raphael-xtx").with_chip("03", "1002:731f", 100100);
    let bed = machine.on(runtime).env(OVERRIDE, "10.3.0");
    check!(bed.see("targets"), ["gfx1030@03", "gfx1030@15"]);
    check!(findings(&bed, 0), ["borrowed-isa"]);
}

fn the_users_own_variable_for_a_node_stands(runtime: Runtime) {
    let bed = amd(runtime, "raphael-xtx").env("HSA_OVERRIDE_GFX_VERSION_1", "10.3.0");
    let igpu = if runtime.version() >= (6, 3) { "gfx1030@15" } else { IGPU };
    check!(bed.config("override = 'integrated as native'").see("targets"), [XTX, igpu]);
}

fn keep_and_disable_turn_it_off(runtime: Runtime) {
    let bed = || amd(runtime, "raphael-xtx").mode(Mode::Last);
    check!(bed().config("override = 'keep'").see("targets"), [XTX, OVERRIDDEN_IGPU]);
    check!(bed().env("CLSTEER_DISABLE", "1").see("targets"), [OVERRIDDEN_IGPU, XTX]);
}

fn a_bad_entry_changes_nothing(runtime: Runtime) {
    for line in ["override = 'integrated as 10.3'", "skip-gpus = 'gfx1036 0'"] {
        let output = desktop(runtime).config(line).probe("targets");
        check!(output.warns(&["config.toml:1: "]).json(), [XTX, IGPU]);
    }
}

fn the_environment_is_untouched_and_the_version_has_no_tag(runtime: Runtime) {
    let seen = amd(runtime, "raphael-xtx").see("environment details environment");
    assert_eq!(seen[0], seen[2]);
    assert_eq!(seen[1][0]["driver_version"], seen[1][1]["driver_version"]);
}

fn list_shows_what_programs_get(runtime: Runtime) {
    let bed = amd(runtime, "raphael-xtx");
    let compiles_for = |line| each(&bed.clsteer(line).expect(0).json()["devices"], "compiles_for");
    check!(compiles_for("list --json"), ["gfx1100", "gfx1036"]);
    check!(compiles_for("list --json --override keep"), ["gfx1100", "gfx1100"]);
    bed.clsteer("list").expect(0).quiet().says(&["exempt from the override: compiled as gfx1036"]);
    check!(findings(&bed, 1), ["incompatible-override"]);
    // A stored rule still hides what it hid.
    check!(bed.config("hide = 'overridden'").see("devices"), [XTX]);
}

fn an_exempt_gpu_is_gone_if_the_runtime_does_not_know_its_chip(runtime: Runtime) {
    let of_the_future = Machine::named("raphael-xtx").set("kfd.1.gfx_target_version", 630000);
    let bed = of_the_future.on(runtime);
    check!(bed.probe("targets").json(), [XTX]);
    let listed = bed.clsteer("list --json").expect(0).json();
    check!(each(&listed["devices"], "compiles_for"), ["gfx1100"]);
    for api in ["opencl", "hip"] {
        check!(each(&each(&listed["gpus"], "positions"), api), [0, null]);
    }
    bed.clsteer("list").expect(0).says(&["0000:15:00.0", "exempt from the override"]);
}

fn no_gpu_gets_a_native_isa_on_which_the_runtime_aborts(runtime: Runtime) {
    let beside_card = |version| {
        let machine = Machine::named("raphael-xtx").with_chip("03", "1002:73df", 100301);
        machine.with_chip("15", "1002:7fff", version).on(runtime).env(OVERRIDE, "10.3.0")
    };
    let strix = if runtime.version() >= (6, 3) { "gfx1150@15" } else { "gfx1100@15" };
    check!(beside_card(110500).see("targets"), ["gfx1030@03", strix]);
    let carrizo = beside_card(80001);
    check!(carrizo.see("targets"), ["gfx1030@03"]);
    check!(findings(&carrizo, 1), ["incompatible-override"]);
    let shown = carrizo.config("show = 'all'").probe("targets").warns(&["cannot run the code"]);
    check!(shown.json(), ["gfx1030@03", "gfx1030@15"]);
}

fn run_gives_hip_no_isa_on_which_the_runtime_aborts(runtime: Runtime) {
    let machine = Machine::named("raphael-xtx").with_chip("03", "1002:73df", 100301);
    let bed = machine.with_chip("15", "1002:7fff", 110501).on(runtime).env(OVERRIDE, "10.3.0");
    let strix_halo = if runtime.version() >= (6, 3) { "gfx1151@15" } else { "gfx1100@15" };
    check!(bed.see("targets"), ["gfx1030@03", strix_halo]);
    let output = bed.mode(Mode::Absent).clsteer("run --only igpu -- PROBE hip targets");
    check!(output.expect(0).json(), [[strix_halo], [strix_halo]]);
}

fn miopen_is_told_the_isa_that_the_driver_compiles_for(runtime: Runtime) {
    let for_opencl = ["-shared", "-DUSES_OPENCL", "-lOpenCL"];
    let for_opencl = compiled("miopen.c", "libMIOpen-opencl.so.1", &for_opencl);
    let for_hip = compiled("miopen.c", "libMIOpen-hip.so.1", &["-shared"]);
    let names = |bed: &Bed, miopen: &Path| bed.see(&format!("load:{} devices", miopen.display()));
    // The card keeps the override, and the iGPU keeps its native ISA.
    let bed = amd(runtime, "raphael-7800xt").env(OVERRIDE, "11.0.0");
    check!(names(&bed, &for_opencl), ["gfx1100@03", IGPU]);
    check!(names(&bed, &for_hip), ["gfx1101@03", IGPU]);
    check!(names(&bed.config("names = '{isa}!'"), &for_opencl), ["gfx1101!@03", "gfx1036!@15"]);
}
