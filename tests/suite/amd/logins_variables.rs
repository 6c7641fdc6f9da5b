//! Programs that nobody wraps, under what `env --login` has exported.

use super::hip::buses;
use super::{IGPU, XTX, desktop};
use crate::bed::*;

for_each_runtime!(
    hip_obeys_from_the_login_on_and_users_own_masks_keep_their_meaning,
    a_card_that_is_plugged_in_after_the_login_works_with_its_own_isa,
    a_quoted_mask_names_the_same_gpu_under_run,
    a_login_bounds_no_pin_but_a_job_does,
    both_apis_compute_after_a_rule_was_loosened,
    the_users_index_counts_in_the_logins_list,
);

fn hip_obeys_from_the_login_on_and_users_own_masks_keep_their_meaning(runtime: Runtime) {
    let script = "log_in; probe hip devices; CUDA_VISIBLE_DEVICES=-1 probe hip";
    let card_first = amd(runtime, "xtx-raphael").config("hide = 'integrated'");
    check!(card_first.in_shell(script).quiet().json(), [[XTX], [XTX], []]);

    let script = "log_in; HIP_VISIBLE_DEVICES=1 probe hip; probe hip devices";
    let igpu_first = desktop(runtime).config("hide = 'integrated'");
    check!(igpu_first.in_shell(script).quiet().json(), [[XTX], [IGPU, XTX], [XTX]]);
}

fn a_card_that_is_plugged_in_after_the_login_works_with_its_own_isa(runtime: Runtime) {
    let docked = Machine::named("raphael-xtx").without("environment");
    let laptop = docked.clone().without("kfd.2").without("pci.0");
    let after_docking = |rule: &str| {
        let lines = laptop.on(runtime).config(rule).clsteer("env --login").expect(0).stdout;
        docked.on(runtime).config(rule).in_shell(&format!("{lines}\nprobe hip")).json()
    };
    check!(after_docking("hide = 'integrated'"), [IGPU, XTX]);
    // An older runtime has only the global override.
    if runtime.version() >= (6, 3) {
        check!(after_docking("override = 'gfx1036 as gfx1030'"), ["gfx1030@15", XTX]);
    }
}

fn a_quoted_mask_names_the_same_gpu_under_run(runtime: Runtime) {
    let bed = amd(runtime, "xtx-raphael").env("HIP_VISIBLE_DEVICES", "\"0\"");
    check!(bed.see("hip"), [XTX]);
    check!(bed.clsteer("run --hide integrated -- PROBE hip").expect(0).json(), [XTX]);
}

/// The buses of each list that this script prints after a login with the full masks. The kernel's
/// order is 63, 43, e3, c3.
#[track_caller]
fn after_login(runtime: Runtime, rules: &str, script: &str) -> Vec<Vec<String>> {
    let bed = amd(runtime, "four-mi210").config(format!("{rules}\napis = 'all'"));
    buses(&bed.in_shell(&format!("log_in; {script}")).json())
}

fn a_login_bounds_no_pin_but_a_job_does(runtime: Runtime) {
    let seen = |script| after_login(runtime, "only = ['e3:00.0', '43:00.0']", script);
    assert_eq!(seen(r#"clsteer run --only 1 "$PROBE" libOpenCL.so.1 hip devices"#), [["63"]; 2]);
    let disabled = r#"CLSTEER_DISABLE=1 clsteer run "$PROBE" libOpenCL.so.1 hip devices"#;
    assert_eq!(seen(disabled), [["63", "43", "e3", "c3"]; 2]);
    let in_job =
        r#"clsteer run --only 1,2 env CLSTEER_ONLY=all "$PROBE" libOpenCL.so.1 devices hip"#;
    assert_eq!(seen(in_job), [["63", "c3"]; 2]);
}

fn both_apis_compute_after_a_rule_was_loosened(runtime: Runtime) {
    let bed = amd(runtime, "xtx-raphael").executing().config("hide = 'integrated'");
    let script = "log_in; : >config.toml; probe saxpy:15 hip hip-saxpy:03 launch:03";
    check!(bed.in_shell(script).json(), [ALL_RIGHT, [XTX], ALL_RIGHT, 0]);
    assert_eq!(bed.take_saxpy_gpus(), [IGPU, XTX]);
}

fn the_users_index_counts_in_the_logins_list(runtime: Runtime) {
    let seen =
        |script: &str| after_login(runtime, "only = ['e3:00.0', 'c3:00.0']", script).remove(1);
    for script in [
        "HIP_VISIBLE_DEVICES=1 probe devices hip",
        ": >config.toml; CUDA_VISIBLE_DEVICES=1 probe devices hip",
        ": >config.toml; probe devices set:HIP_VISIBLE_DEVICES=1 hip",
        r#": >config.toml; HIP_VISIBLE_DEVICES=1 clsteer run "$PROBE" libOpenCL.so.1 devices hip"#,
    ] {
        assert_eq!(seen(script), ["c3"], "{script}");
    }
}
