//! `doctor` finds causes by trying AMD's runtime, and `--fix` fixes them in a throwaway system.

use super::desktops::{RX_580, desktop_of};
use super::{IGPU, XTX, desktop, findings};
use crate::bed::*;

const OVERRIDE: &str = "HSA_OVERRIDE_GFX_VERSION";

for_each_runtime!(
    a_chip_that_rocm_has_dropped_is_sent_to_another_driver,
    the_override_is_traced_to_its_line_and_fixed,
    a_gpu_that_takes_the_others_down_is_found_by_a_retry_and_skipped,
    a_chip_that_the_runtime_does_not_know_gets_an_isa_of_its_family,
    a_harmful_variable_is_found_by_a_retry_among_harmless_ones,
    a_nodes_own_override_is_checked_for_the_runtime_that_is_installed,
    a_wrong_rule_is_named_and_not_put_into_force,
    hips_variables_are_checked_too,
    a_job_or_a_pod_with_one_gpu_of_four_is_healthy,
);

/// The W6800 has a card beside it on which every ROCm aborts, as the kernel gives no ISA for it.
fn with_unknown_card() -> Machine {
    Machine::named("polaris-xtx").with_chip("03", "1002:73a3", 100300).with_chip(
        "0a",
        "1002:7fff",
        0,
    )
}

fn the_override_is_traced_to_its_line_and_fixed(runtime: Runtime) {
    let bed = amd(runtime, "raphael-xtx").with_own_system();
    write(&bed.path("system/etc/environment"), format!("LANG=C\n{OVERRIDE}=11.0.0\n"));
    let (major, minor) = runtime.version();
    bed.clsteer("doctor").expect(1).says(&[
        "clsteer: not installed",
        "OpenCL by `clsteer run`",
        &format!("; ROCm {major}.{minor}"),
        "is a gfx1036, but HSA_OVERRIDE_GFX_VERSION (/etc/environment:2) makes OpenCL and HIP",
    ]);
    // The iGPU comes first, so only the user can decide to hide it from HIP.
    let said = ["write /etc/OpenCL/vendors/clsteer.icd", "clsteer hide --apis all integrated"];
    bed.clsteer("doctor --fix --yes").expect(1).says(&said);
    check!(bed.see("targets"), [XTX, IGPU]);
    bed.clsteer("doctor").expect(1).says(&["makes HIP compile for gfx1100"]);
}

fn a_gpu_that_takes_the_others_down_is_found_by_a_retry_and_skipped(runtime: Runtime) {
    let mut cases = vec![(with_unknown_card(), "driver-crashes", "Assertion")];
    if runtime.version() == (7, 2) {
        let polaris = Machine::named("polaris-xtx").with_chip("03", "1002:73a3", 100300);
        cases.push((polaris, "gpu-breaks-driver", "deprecated doorbell type"));
    }
    for (machine, id, message) in cases {
        let bed = machine.on(runtime).with_own_system();
        let live =
            bed.clsteer("doctor --json").expect(1).says(&[message, "(0a:00.0) skipped"]).json();
        check!(crate::names::each(&live["findings"], "id"), [id]);
        write(&bed.path("report"), bed.clsteer("report").expect(0).stdout);
        assert_eq!(bed.clsteer("doctor --json --machine report").expect(1).json(), live);

        let fixed = ["+ skip-gpus = [\"0000:0a:00.0 1002:", "In HIP", "clsteer run -- PROGRAM"];
        bed.clsteer("doctor --fix --yes").expect(1).says(&fixed);
        check!(bed.see("targets"), ["gfx1030@03"]);
    }
}

fn a_chip_that_the_runtime_does_not_know_gets_an_isa_of_its_family(runtime: Runtime) {
    // No ROCm has a gfx11 of this step. It is the only GPU, and its override is incompatible.
    let apu = Machine::named("raphael-xtx").with_chip("15", "1002:7fff", 110009);
    let bed = apu.without("kfd.2").without("pci.0").on(runtime).env(OVERRIDE, "10.3.0");
    let output = bed.clsteer("doctor").expect(1).says(&["compiled as gfx1100, it shows 1 device"]);
    assert!(
        ["hide", "skip", "unset"].iter().all(|advice| !output.stdout.contains(advice)),
        "{output:?}"
    );
    bed.clsteer("doctor --fix --yes").expect(1);
    bed.clsteer("doctor").expect(1).says(&["unset HSA_OVERRIDE_GFX_VERSION"]);
    check!(bed.see("targets"), ["gfx1100@15"]);
}

fn a_chip_that_rocm_has_dropped_is_sent_to_another_driver(runtime: Runtime) {
    let said = desktop_of(&[RX_580], runtime, "", "").clsteer("doctor");
    if runtime.version() == (5, 7) {
        said.expect(0);
    } else {
        said.expect(1).says(&[
            "has dropped this chip",
            "removes rocm-opencl-icd",
            "RUSTICL_ENABLE",
        ]);
    }
}

fn a_harmful_variable_is_found_by_a_retry_among_harmless_ones(runtime: Runtime) {
    let bed = || amd(runtime, "two-xtx").env("GPU_MAX_HEAP_SIZE", "100").env("HSA_XNACK", "0");
    for (name, value, id) in [
        (OVERRIDE, "11.0.9", "variable-hides-gpus"),
        ("ROCR_VISIBLE_DEVICES", "1,,0", "driver-crashes"),
    ] {
        let bed = bed().env(name, value);
        write(&bed.path("home/.bashrc"), format!("\nexport {name}={value}\n"));
        check!(findings(&bed, 1), [id]);
        let retry = format!("Tried again without {name}, it shows 2 devices");
        bed.clsteer("doctor").says(&[&retry, "home/.bashrc:2", &format!("unset {name}")]);
        check!(findings(&bed.unset(name), 0), []);
    }
    check!(findings(&bed().env(OVERRIDE, "gfx1100"), 1), ["malformed-override"]);
}

fn a_nodes_own_override_is_checked_for_the_runtime_that_is_installed(runtime: Runtime) {
    let with = |node, value| desktop(runtime).env(&format!("{OVERRIDE}_{node}"), value);
    if runtime.version() < (6, 3) {
        for bed in [with(1, "11.0.0"), with(2, "nonsense")] {
            check!(findings(&bed, 0), ["idle-override"]);
            bed.clsteer("doctor").says(&["older than ROCm 6.3"]);
        }
        return;
    }
    with(0, "11.0.0").clsteer("doctor").says(&["_0 does nothing", "first GPU has 1"]);
    with(1, "11.0.0").clsteer("doctor").expect(1).says(&["unset HSA_OVERRIDE_GFX_VERSION_1"]);
    check!(findings(&with(2, "0.0.0"), 0), []);
    check!(findings(&with(2, "63.0.0"), 1), ["variable-hides-gpus"]);
}

fn hips_variables_are_checked_too(runtime: Runtime) {
    let bed = desktop(runtime).env("ROCR_VISIBLE_DEVICES", "1").env("HIP_VISIBLE_DEVICES", "1");
    check!(bed.probe("hip").json(), []);
    check!(findings(&bed, 1), ["clashing-filters", "gpu-filtered"]);
    bed.clsteer("doctor").says(&["so HIP has no device", "unset HIP_VISIBLE_DEVICES"]);

    let bed = bed.unset("HIP_VISIBLE_DEVICES").env("ROCR_VISIBLE_DEVICES", "gpu-1111aaaa2222bbbb");
    check!(bed.see("hip"), [XTX]);
    check!(findings(&bed.env("GPU_DEVICE_ORDINAL", "0"), 0), ["gpu-filtered"]);

    let hidden = desktop(runtime).config("hide = 'integrated'");
    let said =
        ["In HIP, a program still gets", "(15:00.0), which the rules hide", "does not renumber"];
    hidden.clsteer("doctor").expect(1).says(&said);
}

fn a_job_or_a_pod_with_one_gpu_of_four_is_healthy(runtime: Runtime) {
    let pod = amd(runtime, "four-mi210").env("KFD_SIM_CGROUP", "130");
    check!(findings(&pod, 0), []);
    let job = |allocation| {
        amd(runtime, "four-mi210").env("SLURM_JOB_ID", "7").env("ROCR_VISIBLE_DEVICES", allocation)
    };
    check!(findings(&job("2"), 0), []);
    job("2").clsteer("doctor").says(&["job 7, which is allocated 0000:e3:00.0"]);
    let without =
        job("").clsteer("doctor").expect(1).says(&["is this job's allocation, so leave it"]);
    assert!(!without.stdout.contains("unset"));
}

fn a_wrong_rule_is_named_and_not_put_into_force(runtime: Runtime) {
    for (rule, id) in [
        ("only = 'name=6700'", "rule-matches-nothing"),
        ("hide = 'gpu'", "all-hidden"),
        ("skip-gpus = 'discrete'", "all-hidden"),
        ("skip-drivers = 'amd'", "all-hidden"),
        ("override = 'gfx1100 as gfx1109'", "rule-hides-gpus"),
    ] {
        let bed = amd(runtime, "two-xtx").with_own_system();
        write(&bed.path("system/etc/clsteer/config.toml"), rule);
        assert_eq!(findings(&bed, 1).as_array().unwrap()[..2], [id, "not-installed"], "{rule}");
        bed.clsteer("doctor --fix --yes").expect(1).says(&["+1 /etc/clsteer/config.toml"]);
        check!(bed.see("devices"), ["gfx1100@c3", XTX]);
    }
}
