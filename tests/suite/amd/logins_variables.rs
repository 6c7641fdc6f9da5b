//! Programs that nobody wraps, under what `env --login` has exported. HIP follows those variables,
//! and OpenCL the rules as they are now.

use super::hip::buses;
use super::{IGPU, XTX, desktop};
use crate::bed::*;

for_each_runtime!(
    hip_obeys_from_the_login_on,
    opencl_obeys_a_changed_rule_at_once_and_hip_keeps_its_gpus,
    a_login_bounds_no_pin_but_a_job_does,
    both_apis_compute_after_a_rule_was_loosened,
    the_users_index_counts_in_the_logins_list,
    another_machines_variables_are_not_obeyed,
);

fn hip_obeys_from_the_login_on(runtime: Runtime) {
    let script = "probe hip; log_in; probe hip devices; probe devices hip";
    let seen = desktop(runtime).config("hide = 'integrated'").in_shell(script).quiet().json();
    check!(seen, [[IGPU, XTX], [XTX], [XTX], [XTX], [XTX]]);
}

/// What OpenCL and then HIP list in one program, which this script starts. The kernel's order is
/// 63, 43, e3, c3.
#[track_caller]
fn after_login(runtime: Runtime, rules: &str, script: &str) -> Vec<Vec<String>> {
    let bed = amd(runtime, "four-mi210").config(rules);
    buses(&bed.in_shell(&format!("log_in; {script}")).json())
}

fn opencl_obeys_a_changed_rule_at_once_and_hip_keeps_its_gpus(runtime: Runtime) {
    let (one, two) = ("only = 'e3:00.0'", "only = ['e3:00.0', '43:00.0']");
    for (before, now, of_opencl, of_hip) in [
        (one, "", &["43", "63", "c3", "e3"][..], &["e3"][..]),
        (one, "only = 'c3:00.0'", &["c3"], &["e3"]),
        (two, "hide = '63:00.0'", &["43", "c3", "e3"], &["e3", "43"]),
        (two, "only = '43:00.0'", &["43"], &["e3", "43"]),
        (two, "skip-gpus = 'e3:00.0'", &["43", "63", "c3"], &["43"]),
    ] {
        let script = format!("echo \"{now}\" >config.toml; probe devices hip");
        assert_eq!(after_login(runtime, before, &script), [of_opencl, of_hip], "{before}, {now}");
    }
    let again = ": >config.toml; log_in; probe hip devices";
    let unsteered = [["63", "43", "e3", "c3"], ["43", "63", "c3", "e3"]];
    assert_eq!(after_login(runtime, one, again), unsteered);
}

fn a_login_bounds_no_pin_but_a_job_does(runtime: Runtime) {
    let seen = |script| after_login(runtime, "only = ['e3:00.0', '43:00.0']", script);
    assert_eq!(seen("CLSTEER_ONLY=1 probe devices hip"), [&["63"][..], &["e3", "43"]]);
    assert_eq!(seen(r#"clsteer run --only 1 "$PROBE" libOpenCL.so.1 hip devices"#), [["63"]; 2]);
    let disabled = r#"CLSTEER_DISABLE=1 clsteer run "$PROBE" libOpenCL.so.1 hip devices"#;
    assert_eq!(seen(disabled), [["63", "43", "e3", "c3"]; 2]);
    let in_job =
        r#"clsteer run --only 1,2 env CLSTEER_ONLY=all "$PROBE" libOpenCL.so.1 devices hip"#;
    assert_eq!(seen(in_job), [["63", "c3"]; 2]);
}

fn both_apis_compute_after_a_rule_was_loosened(runtime: Runtime) {
    let bed = amd(runtime, "raphael-xtx").executing().config("hide = 'integrated'");
    let script = "log_in; : >config.toml; probe saxpy:15 hip hip-saxpy:03 launch:03";
    check!(bed.in_shell(script).json(), [ALL_RIGHT, [XTX], ALL_RIGHT, 0]);
    assert_eq!(bed.take_saxpy_gpus(), [IGPU, XTX]);

    // The login has taken the override away, which the card needs.
    let bed = amd(runtime, "raphael-7800xt").executing().config("only = 'integrated'");
    let script = "log_in; : >config.toml; probe targets hip hip-saxpy:15";
    check!(bed.in_shell(script).json(), [[XTX, IGPU], [IGPU], ALL_RIGHT]);
    assert_eq!(bed.take_saxpy_gpus(), [IGPU]);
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

fn another_machines_variables_are_not_obeyed(runtime: Runtime) {
    let elsewhere = amd(runtime, "four-mi210").config("only = ['e3:00.0', 'c3:00.0']");
    let lines = elsewhere.clsteer("env --login").expect(0).stdout;
    let script = format!("{lines}\nprobe hip; probe devices hip");
    let seen = desktop(runtime).config("hide = 'integrated'").in_shell(&script).json();
    check!(seen, [[], [XTX], [XTX]]);
}
