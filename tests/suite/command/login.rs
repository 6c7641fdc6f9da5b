//! What `env --login` exports, and what the edits say of that.

use std::collections::BTreeMap;

use super::other_apis::{FIRST, SECOND, mixed_machine};
use crate::bed::*;

const LOG_IN: &str = r#"eval "$("$0" env --login)""#;
const CARD: &str = "GPU-1111aaaa2222bbbb";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const VULKAN: &str = "CLSTEER_VULKAN";
const RECORD: &str = "CLSTEER_EXPORTED";

type Exports = BTreeMap<String, String>;

fn desktop() -> Machine {
    Machine::named("raphael-xtx").without("environment")
}

fn card_first() -> Machine {
    Machine::named("xtx-raphael").without("environment")
}

/// The variables that a script adds to a shell's, or changes. `$0` in it is the command.
#[track_caller]
fn after(bed: &Bed, script: &str) -> Exports {
    let variables = |script: &str| -> Exports {
        let mut shell = bed.command("sh");
        shell.args(["-ec", &format!("{script}\nenv")]).arg(built("clsteer"));
        let output = shell.run().expect(0).stdout;
        let pairs = output.lines().filter_map(|line| line.split_once('='));
        pairs.map(|(name, value)| (name.into(), value.into())).collect()
    };
    let before = variables("");
    variables(script).into_iter().filter(|(name, value)| before.get(name) != Some(value)).collect()
}

/// The same without our record, which must be there just if anything else is, and without the
/// switch of the Vulkan layer.
#[track_caller]
fn vendors_after(bed: &Bed, script: &str) -> serde_json::Value {
    let mut exports = after(bed, script);
    assert_eq!(exports.remove(RECORD).is_some(), !exports.is_empty(), "{exports:?}");
    exports.remove(VULKAN);
    serde_json::json!(exports)
}

#[track_caller]
fn login(bed: &Bed) -> serde_json::Value {
    vendors_after(bed, LOG_IN)
}

/// A bed that has inherited the variables of a login on another.
fn carrying(from: &Bed, bed: Bed, in_record: impl Fn(&str) -> String) -> Bed {
    let mut exports = after(from, LOG_IN);
    exports.insert(RECORD.into(), in_record(&exports[RECORD]));
    exports.iter().fold(bed, |bed, (name, value)| bed.env(name, value))
}

#[test]
fn with_no_rule_for_the_other_apis_nothing_is_exported() {
    let mut bed = mixed_machine(true).bed().env("HSA_OVERRIDE_GFX_VERSION", "11.0.0");
    for config in [
        "",
        "apis = 'all'",
        "names = 'keep'",
        "hide = 'duplicate,driver=clover'",
        "hide = 'integrated'\napis = 'opencl'",
        "[[app]]\nmatch = '*'\nnames = 'keep'",
    ] {
        bed = bed.config(config);
        assert_eq!(bed.clsteer("env --login").expect(0).quiet().stdout, "", "{config}");
    }
    for config in ["hide = 'cpu'", "[[app]]\nmatch = '*'\nhide = 'integrated'"] {
        bed = bed.config(config);
        assert_eq!(Vec::from_iter(after(&bed, LOG_IN).into_keys()), [RECORD, VULKAN], "{config}");
    }
}

#[test]
fn only_a_mask_that_hides_the_last_amd_gpus_is_exported() {
    for rule in ["hide = 'integrated'", "skip-gpus = 'integrated'", "only = 'discrete'"] {
        check!(login(&card_first().bed().config(rule)), {CUDA: "0"});
        check!(login(&desktop().bed().config(rule)), {});
    }
    check!(login(&desktop().bed().config("order = 'discrete'")), {});
    // The kernel's order is 63, 43, e3, c3.
    check!(login(&bed("four-mi210").config("hide = 'c3:00.0'")), {CUDA: "0,1,2"});
    check!(login(&bed("four-mi210").config("hide = 'e3:00.0'")), {});
    for name in [ROCR, HIP, CUDA] {
        check!(login(&card_first().bed().config("hide = 'integrated'").env(name, "0,1")), {});
    }
}

#[test]
fn beside_nvidias_gpus_hip_has_a_mask_of_its_own() {
    let bed = mixed_machine(true).bed().config("hide = 'integrated'");
    check!(login(&bed), {HIP: "0"});
    let bed = bed.config("order = '42:00.0'");
    check!(login(&bed), {CUDA: format!("{SECOND},{FIRST}"), HIP: "0,1"});
    check!(login(&bed.config("hide = 'vendor=amd,41:00.0'")), {CUDA: SECOND});
}

#[test]
fn a_vendor_that_is_left_no_gpu_gets_no_mask() {
    let mut bed = mixed_machine(true).bed();
    for rule in ["hide = 'vendor=amd'", "hide = 'vendor=nvidia'", "only = '99:00.0'"] {
        bed = bed.config(rule);
        assert_eq!(login(&bed), serde_json::json!({}), "{rule}");
    }
    // Under WSL the kernel shows no GPU.
    check!(login(&Machine::default().bed().config("only = 'discrete'")), {});
}

#[test]
fn an_edit_says_that_a_login_leaves_cuda_its_last_gpu() {
    let bed = || mixed_machine(true).bed();
    let offer = ["does not hide every NVIDIA GPU", "CUDA programs with `clsteer run`"];
    bed().clsteer("hide vendor=nvidia").expect(0).says(&offer);
    bed().clsteer("hide --app blender vendor=nvidia").expect(0).says(&["only under `clsteer run`"]);
    assert!(!bed().clsteer("hide 41:00.0").expect(0).stdout.contains("CUDA programs"));

    let bed = bed();
    assert!(!bed.clsteer("hide --apis all vendor=nvidia").expect(0).stdout.contains(offer[0]));
    check!(login(&bed)[CUDA], "");
}

#[test]
fn a_host_that_can_submit_jobs_exports_nothing_for_hip_or_cuda() {
    for command in ["sbatch", "qsub"] {
        let bed =
            card_first().bed().config("hide = 'integrated'\noverride = 'discrete as gfx1101'");
        write(&bed.path("bin").join(command), "#!/bin/sh");
        set_mode(&bed.path("bin").join(command), 0o755);
        let path = format!("/usr/bin:{}", bed.path("bin").display());
        check!(login(&bed.env("PATH", path)), {});
    }
}

#[test]
fn with_apis_set_the_full_masks_are_exported() {
    let bed = desktop().bed().config("hide = 'integrated'\napis = 'all'");
    check!(login(&bed), {ROCR: CARD, HIP: "0"});
}

#[test]
fn an_override_rule_sets_the_global_variable_only_for_a_card() {
    let bed = card_first().bed().config("override = 'integrated as gfx1030'");
    check!(login(&bed), {"HSA_OVERRIDE_GFX_VERSION_2": "10.3.0"});
    check!(login(&bed.config("override = 'discrete as gfx1101'")), {
        "HSA_OVERRIDE_GFX_VERSION": "11.0.1",
        "HSA_OVERRIDE_GFX_VERSION_1": "11.0.1",
        "HSA_OVERRIDE_GFX_VERSION_2": "0.0.0",
    });
    // It would give the other card code that it cannot run, where only the global one is read.
    let bed = Machine::named("mi210-6700xt").without("environment").bed();
    let exports = login(&bed.config("override = 'gfx1031 as gfx1030'"));
    check!(exports, {"HSA_OVERRIDE_GFX_VERSION_2": "10.3.0"});
}

#[test]
fn nvidias_driver_is_asked_only_where_its_gpus_get_a_mask() {
    let asks = |bed: &Bed| {
        let mut strace = bed.command("strace");
        strace.arg("-etrace=openat").arg(built("clsteer")).args(["env", "--login"]);
        strace.run().expect(0).stderr.contains("driver/nvidia")
    };
    let mut laptop = mixed_machine(true);
    laptop.list("nvidia").pop();
    laptop.list("pci").retain(|device| device["address"] != "0000:42:00.0".into());
    for rule in ["hide = 'integrated'", "only = 'name=RTX'", &format!("only = '{FIRST}'")] {
        assert!(!asks(&laptop.bed().config(rule)), "{rule}");
    }
    assert!(!asks(&mixed_machine(true).bed().config("hide = 'integrated'")));
    assert!(asks(&mixed_machine(true).bed().config("hide = '41:00.0'")));
}

#[test]
fn inside_a_schedulers_job_nothing_is_exported() {
    for name in ["SLURM_JOB_ID", "FLUX_JOB_ID", "PBS_JOBID"] {
        let bed = desktop().bed().config("hide = 'integrated'").env(name, "7");
        assert_eq!(bed.clsteer("env --login").expect(0).quiet().stdout, "");
    }
}

#[test]
fn a_stored_pin_hides_another_vendors_cards_only_with_apis_set() {
    let bed = mixed_machine(true).bed().config("only = '03:00.0'");
    check!(login(&bed), {HIP: "0"});
    let bed = bed.config("only = '03:00.0'\napis = 'all'");
    check!(login(&bed), {ROCR: CARD, HIP: "0", CUDA: ""});
    let closed = login(&bed.config("only = '99:00.0'\napis = 'all'"));
    assert_eq!([&closed[HIP], &closed[CUDA]], ["", ""]);
}

#[test]
fn a_broken_config_costs_no_gpu() {
    let mut bed = mixed_machine(true).bed();
    for config in [&b"only = [\n"[..], b"only = 'dicsrete'", b"onyl = 'discrete'", b"\xff\0\x01"] {
        bed = bed.config(config);
        check!(login(&bed), {});
    }
    check!(login(&bed.env("CLSTEER_CONFIG", "missing.toml")), {});
}

#[test]
fn a_gpu_whose_kernel_driver_has_not_started_is_not_shut_out() {
    let unbind = |bed: &Bed, address: &str| {
        let device = bed.path("sys/bus/pci/devices").join(address);
        std::fs::remove_file(device.join("driver")).unwrap();
    };
    let mut machine = desktop();
    machine.list("kfd").retain(|node| node.get("address") != Some(&"0000:03:00.0".into()));
    let mut bed = machine.bed();
    unbind(&bed, "0000:03:00.0");
    for config in ["hide = 'integrated'", "only = 'discrete'", &format!("only = '{CARD}'")] {
        bed = bed.config(format!("{config}\napis = 'all'"));
        assert_eq!(login(&bed), serde_json::json!({}), "{config}");
    }

    let mut machine = mixed_machine(true);
    machine.list("nvidia").pop();
    let bed = machine.bed().config("hide = '41:00.0,integrated'");
    unbind(&bed, "0000:42:00.0");
    check!(login(&bed), {HIP: "0"});
}

#[test]
fn a_second_login_takes_back_what_the_rules_no_longer_ask_for() {
    for edit in ["reset", "show integrated"] {
        let bed = card_first().bed().config("hide = 'integrated'");
        check!(vendors_after(&bed, &format!("{LOG_IN}; {LOG_IN}")), {CUDA: "0"});
        check!(vendors_after(&bed, &format!("{LOG_IN}; \"$0\" {edit} >&2; {LOG_IN}")), {});
    }
    let bed = desktop().bed().config("hide = 'integrated'\napis = 'all'").env(ROCR, "1,0");
    check!(vendors_after(&bed, &format!("{LOG_IN}; \"$0\" reset >&2; {LOG_IN}")), {});
}

#[test]
fn a_login_within_run_keeps_the_jobs_gpus() {
    let bed = desktop().bed().config("order = 'integrated'");
    let nested = bed.clsteer("run --only 03:00.0 -- CLSTEER env --login");
    assert_eq!(nested.expect(0).quiet().stdout, "");
}

#[test]
fn variables_from_another_machine_are_replaced() {
    let home = desktop().bed().config("hide = 'integrated'\napis = 'all'");
    let elsewhere = || {
        let boot = |record: &str| record.replace("\"boot\":\"", "\"boot\":\"other-");
        carrying(&home, bed("four-mi210"), boot)
    };
    let unset = format!("unset {RECORD}\nunset {VULKAN}\nunset {HIP}\nunset {ROCR}\n");
    assert_eq!(elsewhere().clsteer("env --login").expect(0).stdout, unset);
    let in_job = elsewhere().env("SLURM_JOB_ID", "7").config("hide = '43:00.0'");
    assert_eq!(in_job.clsteer("env --login").expect(0).stdout, unset);

    let fresh = after(&bed("four-mi210").config("only = '63:00.0'\napis = 'all'"), LOG_IN);
    assert_eq!(
        after(&elsewhere().config("only = '63:00.0'\napis = 'all'"), LOG_IN)[ROCR],
        fresh[ROCR]
    );
}

#[test]
fn in_a_later_job_the_logins_index_does_not_narrow_the_allocation() {
    let bed = || bed("four-mi210").config("only = '63:00.0'\napis = 'all'");
    let job = carrying(&bed(), bed(), str::to_owned).env("SLURM_JOB_ID", "7").env(ROCR, "2,3");
    assert_eq!(
        job.clsteer("env --login").expect(0).stdout,
        format!("unset {RECORD}\nunset {VULKAN}\nunset {HIP}\n")
    );
}

#[test]
fn no_driver_is_started() {
    let bed = mixed_machine(true).bed().config("hide = 'integrated,41:00.0,min-memory=99G'");
    let mut strace = bed.command("strace");
    strace.args(["-f", "-etrace=execve,openat"]).arg(built("clsteer")).args(["env", "--login"]);
    let calls = strace.run().expect(0).says(&[HIP, SECOND]).stderr;
    assert_eq!(calls.matches("execve(").count(), 1);
    for part in ["libamdocl", "libOpenCL", "libhsa", "libcuda", "\"/dev/kfd", "\"/dev/nvidia"] {
        assert!(!calls.contains(part), "{part} is in {calls}");
    }
}

#[test]
fn an_edit_says_once_if_it_changes_what_a_login_exports() {
    let bed = card_first().bed();
    for (edit, is_told) in [
        ("hide integrated", true),
        ("hide integrated", false),
        ("pin discrete", false),
        ("reset", true),
        ("hide driver=clover", false),
        ("hide integrated", true),
        ("reset --all", true),
    ] {
        let said = bed.clsteer(edit).expect(0).stdout;
        let count = said.matches("in this shell: eval \"$(clsteer env --login)\"\n").count();
        assert_eq!(count, usize::from(is_told), "{edit}: {said}");
    }
    let for_app = bed.clsteer("hide --app sh integrated").expect(0);
    assert!(!for_app.says(&["own rules apply only under `clsteer run`"]).stdout.contains("login"));
    let in_fish = bed.env("SHELL", "/usr/bin/fish");
    in_fish.clsteer("hide integrated").says(&["clsteer env --login --format fish | source"]);
}

#[test]
fn an_edit_warns_of_the_users_own_mask_beside_the_full_masks() {
    for (name, value) in [HIP, ROCR, CUDA, "GPU_DEVICE_ORDINAL"].map(|name| (name, "0,1")) {
        let bed = desktop().bed().env(name, value);
        write(&bed.path("home/.bashrc"), format!("export AMD_LOG_LEVEL=0\nexport {name}={value}"));
        bed.clsteer("hide -a integrated").expect(0).warns(&[
            ".bashrc:2 sets",
            name,
            "can conflict",
        ]);
        bed.clsteer("reset").expect(0).quiet();
    }
}

#[test]
fn pin_says_which_cards_it_leaves_to_their_vendors_api() {
    let bed = mixed_machine(true).bed();
    let said = |line: &str| bed.clsteer(line).expect(0);
    said("pin 03:00.0").says(&["CUDA keeps NVIDIA's cards", "`clsteer hide vendor=nvidia`"]);
    said("pin 41:00.0").says(&["HIP keeps AMD's cards"]);
    for line in ["pin 03:00.0,41:00.0", "hide vendor=nvidia", "pin 03:00.0"] {
        assert!(!said(line).stdout.contains("keeps"), "{line}");
    }
}
