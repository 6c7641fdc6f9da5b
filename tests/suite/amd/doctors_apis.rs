//! `doctor` starts HIP as a program does, and tells what that got.

use super::desktops::*;
use crate::bed::*;

for_each_runtime!(
    a_kernel_that_does_not_build_gets_the_option_that_was_seen_to_help,
    an_override_in_bashrc_is_a_problem_until_hip_is_right_too,
    an_igpu_that_aborts_the_runtime_stays_a_problem_for_hip,
);

const OVERRIDE: &str = "export HSA_OVERRIDE_GFX_VERSION=10.3.0";

fn an_override_in_bashrc_is_a_problem_until_hip_is_right_too(runtime: Runtime) {
    let bed = desktop_of(&[RX_6700, RADEON_780M], runtime, "", OVERRIDE);
    let said = bed.in_old_session("sudo clsteer doctor --fix --yes").expect(0);
    let said = said
        .gives("HIP", &["(15:00.0), compiled as gfx1030", "(03:00.0), compiled as gfx1030"])
        .says(&[
            ".bashrc:1) makes OpenCL and HIP compile for gfx1030",
            "+ hide = [\"integrated\"]",
            "Changed: added [\"integrated\"] to `hide`, in /etc/clsteer/config.toml",
            "Left for you to do: # Log in again.",
            "Only a new login is still needed",
        ]);
    let (_, outcome) = said.stdout.split_once("Checking again").unwrap();
    assert!(!outcome.contains("Problem:") && !outcome.contains("No problem found"), "{outcome}");
    check!(bed.after_login("probe hip").json(), ["gfx1030@15"]);
    bed.after_login("sudo clsteer doctor").expect(0);
}

fn a_kernel_that_does_not_build_gets_the_option_that_was_seen_to_help(runtime: Runtime) {
    const CURE: &str = "export AMD_OCL_BUILD_OPTIONS_APPEND=-cl-std=CL2.0";
    let bed = desktop_of(&[RX_7900], runtime, "", "");
    let said = bed.clsteer("doctor").expect(0).stdout.replace('\'', "");
    let fails = said.contains("A small OpenCL kernel");
    assert!(fails || runtime.version() != (6, 4), "{said}");
    assert_eq!([said.contains(CURE), !said.contains("No problem found")], [fails; 2], "{said}");
    bed.in_old_session(&format!("{CURE}; clsteer doctor")).says(&["No problem found."]);
}

fn an_igpu_that_aborts_the_runtime_stays_a_problem_for_hip(runtime: Runtime) {
    let bed = desktop_of(&[UNKNOWN_IGPU, RX_6700], runtime, "", "");
    let advice = ["In HIP, a program crashes as it starts", "clsteer run -- PROGRAM", "1 problem."];
    bed.in_old_session("clsteer doctor --fix --yes").expect(1).says(&advice);
    let script = "probe devices; clsteer run -- probe hip; clsteer run -- clsteer doctor >&2";
    check!(bed.after_login(script).expect(0).json(), [["gfx1031@03"], ["gfx1031@03"]]);
}
