//! Causes that `doctor` must name rightly, each from a desktop or a job that people have had.

use crate::amd::desktops::*;
use crate::amd::findings;
use crate::bed::*;

const OVERRIDE: &str = "export HSA_OVERRIDE_GFX_VERSION=10.3.0";
const LIBRARIES: &str = "/usr/lib/x86_64-linux-gnu";

fn desktop(chips: &[Chip], site: &str, bashrc: &str) -> Bed {
    desktop_of(chips, Runtime::Trixie, site, bashrc)
}

fn without_opencl(bed: Bed) -> Bed {
    bed.in_old_session("rm /etc/OpenCL/vendors/*").expect(0);
    bed
}

/// Each line of a fix that is no comment.
fn commands(output: &Output) -> Vec<String> {
    let report = output.json();
    let findings = report["findings"].as_array().unwrap();
    let lines = findings.iter().flat_map(|finding| finding["fix"].as_array().unwrap());
    lines
        .map(|line| line.as_str().unwrap().to_owned())
        .filter(|line| !line.starts_with('#'))
        .collect()
}

#[test]
fn one_override_problem_has_one_fix() {
    let bed = desktop(&[RX_7800, RAPHAEL], "export HSA_OVERRIDE_GFX_VERSION=11.0.0", "");
    let fixes = || commands(&bed.after_login("clsteer doctor --json").expect(1));
    assert!(matches!(&fixes()[..], [fix] if fix.ends_with("clsteer doctor --fix")));
    bed.clsteer("install").expect(0);
    assert_eq!(fixes(), ["clsteer hide integrated"]);
}

#[test]
fn two_cards_that_need_different_isas_get_a_rule_and_neither_is_hidden() {
    let bed = desktop(&[MI210, RX_6700], "", OVERRIDE);
    bed.in_old_session("clsteer doctor --fix --yes")
        .expect(1)
        .says(&["+ override = [\"gfx1031 as gfx1030\"]", "Remove HSA_OVERRIDE_GFX_VERSION in"]);
    check!(bed.after_login("probe targets").json(), ["gfx1030@03", "gfx90a:sramecc+:xnack-@15"]);
}

#[test]
fn under_sudo_the_igpu_that_the_user_has_chosen_is_not_hidden() {
    let pinned = desktop(&[RAPHAEL, RX_7900], "", "").user_config("only = 'integrated'");
    let listed = desktop(&[RAPHAEL, RX_7900], "", "export HIP_VISIBLE_DEVICES=0");
    for bed in [pinned, listed] {
        bed.in_old_session("sudo clsteer doctor --fix --yes").expect(0);
        check!(bed.after_login("probe hip").json(), ["gfx1036@15"]);
    }
}

#[test]
fn with_no_opencl_the_retries_are_run_on_hip_and_a_report_holds_them() {
    let bed = without_opencl(desktop(&[RX_7900], "export HSA_OVERRIDE_GFX_VERSION=11.0.9", ""));
    let live = bed.in_old_session("clsteer doctor --json").expect(1).says(&[
        "HIP shows no device",
        "Tried again without HSA_OVERRIDE_GFX_VERSION, it shows 1 device",
    ]);
    let replay = "clsteer report >report; clsteer doctor --json --machine report";
    assert_eq!(bed.in_old_session(replay).expect(1).json(), live.json());
    check!(findings(&bed, 0), ["no-driver", "not-installed"]);
}

#[test]
fn amds_own_package_is_registered_and_no_second_rocm_is_advised() {
    let bed = without_opencl(desktop(&[RX_7900], "", ""));
    let opt = bed.path("opt");
    write(&opt.join("rocm/core-10.1/.info/version"), "10.1.0\n");
    let bed = bed.with_mounts(vec![(opt, "/opt".into())]);
    let unpack = format!(
        "cd /opt/rocm; ln -s core-10.1 core; mkdir -p core/lib/opencl
         cp {LIBRARIES}/libamdocl64.so* core/lib/opencl; ls core/lib/opencl/libamdocl64.so"
    );
    bed.in_old_session(&unpack).expect(0);
    let said = bed.clsteer("doctor --fix --yes").expect(0).says(&[
        "ROCm 10.1.0",
        "/opt/rocm/core/lib/opencl/libamdocl64.so is installed, but not registered",
    ]);
    assert!(!said.stdout.contains("apt install"), "{}", said.stdout);
    check!(bed.see("devices"), ["gfx1100@15"]);
    bed.clsteer("uninstall").expect(0);
    bed.in_old_session("rmdir /etc/OpenCL/vendors").expect(0);
}

#[test]
fn a_compiler_without_its_headers_gets_a_note_with_the_package() {
    let bed = desktop(&[RX_7900], "", "");
    let empty = bed.path("empty");
    std::fs::create_dir(&empty).unwrap();
    let bed = bed.with_mounts(vec![(empty, "/usr/lib/llvm-17/lib/clang/17/include".into())]);
    bed.clsteer("doctor").expect(0).says(&[
        "reads an image",
        "does not build for gfx1100",
        "sudo apt install libclang-common-17-dev",
    ]);
}

#[test]
fn folding_at_home_is_told_of_the_name_that_it_opens() {
    let bed = desktop(&[RX_7900], "", "");
    bed.in_old_session("ln -s /bin/true /usr/local/sbin/fah-client").expect(0);
    bed.clsteer("doctor")
        .expect(0)
        .says(&["opens libOpenCL.so,", "apt install ocl-icd-opencl-dev"]);
    bed.in_old_session(&format!("ln -s {LIBRARIES}/libOpenCL.so.1 libOpenCL.so")).expect(0);
    let directory = bed.path("");
    check!(findings(&bed.env("LD_LIBRARY_PATH", directory), 0), ["not-installed"]);
}

#[test]
fn an_index_that_counts_the_whole_node_is_told_from_a_job_without_a_gpu() {
    for name in ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"] {
        let bed = amd(Runtime::Trixie, "four-mi210").env("KFD_SIM_CGROUP", "130");
        let bed = bed.env("FLUX_JOB_ID", "f7").env(name, "2");
        let said =
            bed.clsteer("doctor --json").expect(1).says(&["counts the GPUs of the whole node"]);
        assert_eq!(commands(&said), [format!("export {name}=0")]);
        check!(findings(&bed.env(name, "0"), 0), []);
    }
}

#[test]
fn a_mask_that_hides_nvidias_card_is_to_stay() {
    let mut machine = machine_of(&[RAPHAEL, RX_7900]);
    let card = toml::toml! { address = "0000:41:00.0" id = "10de:2330" kernel_driver = "nvidia" };
    machine.list("pci").push(card.into());
    let bed = machine.on(Runtime::Trixie).env("CUDA_VISIBLE_DEVICES", "-1");
    let said = bed.clsteer("doctor --json").expect(1).says(&["HIP reads it too"]);
    let fixes = commands(&said);
    assert!(
        fixes[0] == "export HIP_VISIBLE_DEVICES=1" && !said.stdout.contains("unset"),
        "{fixes:?}"
    );
    check!(bed.env("HIP_VISIBLE_DEVICES", "1").probe("hip").json(), ["gfx1100@03"]);
}

#[test]
fn a_mask_that_an_image_has_copied_is_not_blamed_on_slurm_alone() {
    let bed = amd(Runtime::Trixie, "four-mi210").env("SLURM_JOB_ID", "7");
    let bed = bed.env("ROCR_VISIBLE_DEVICES", "2").env("HIP_VISIBLE_DEVICES", "2");
    bed.clsteer("doctor").expect(1).says(&[
        "ROCR_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES hold the same visibility mask",
        "of its image",
        "gres.conf",
        "1 problem.",
    ]);
}

#[test]
fn a_rule_that_skips_the_last_gpu_is_not_put_into_force_beside_another_problem() {
    let bed = desktop(&[RX_7900], "", "").user_config("skip-gpus = 'gpu'");
    write(&bed.path("system/etc/OpenCL/vendors/gone.icd"), "/opt/libgone.so\n");
    bed.clsteer("doctor --fix --yes").expect(1).says(&["No device is left after skip-gpus"]);
    check!(bed.see("devices"), ["gfx1100@15"]);
}

#[test]
fn opencls_own_mask_is_blamed_where_it_names_only_a_skipped_gpu() {
    let bed = desktop(&[RX_7900, RX_580], "", "").user_config("skip-gpus = 'gfx803'");
    bed.clsteer("install").expect(0);
    check!(findings(&bed.env("GPU_DEVICE_ORDINAL", "1"), 1), ["variable-hides-gpus"]);
}

#[test]
fn a_stale_file_beside_amds_own_package_is_part_of_one_finding() {
    let bed = without_opencl(desktop(&[RX_7900], "", ""));
    let unpack = format!(
        "mkdir -p rocm/lib; cp {LIBRARIES}/libamdocl64.so* rocm/lib
         echo /opt/rocm-5.4/lib/libamdocl64.so >/etc/OpenCL/vendors/old.icd
         ROCM_PATH=$PWD/rocm clsteer doctor"
    );
    bed.in_old_session(&unpack).expect(1).says(&["but not registered", "old.icd", "1 problem."]);
}

#[test]
fn a_wheels_hip_is_checked_beside_the_systems() {
    let bed = desktop(&[RAPHAEL, RX_7900], "", "");
    let (environment, hip) =
        (bed.path("venv"), bed.path("venv/lib/python3.13/site-packages/torch/lib/libamdhip64.so"));
    let bed = bed.env("VIRTUAL_ENV", environment);
    write(&hip, "");
    let basis = format!("That is with the HIP in {}", hip.display());
    bed.clsteer("doctor").expect(1).says(&["file too short", &basis, "Fix the error above"]);
    std::fs::copy(compiled("hip_runtime.c", "hip-fake.so", &["-shared"]), &hip).unwrap();
    bed.clsteer("doctor")
        .expect(1)
        .says(&["only the iGPU, and not AMD Radeon RX 7900 XTX (03:00.0)", &basis]);
}

#[test]
fn a_programs_own_rule_is_not_said_to_await_a_login() {
    let bed = desktop(&[RAPHAEL, RX_7900], "", "");
    let bed = bed.user_config("[[app]]\nmatch = 'bash'\nhide = 'integrated'");
    let said = bed.in_old_session("clsteer doctor --json --pid $$; exit").expect(1);
    assert_eq!(commands(&said).last().unwrap(), "clsteer run -- PROGRAM");
}

#[test]
fn the_mask_that_keeps_a_job_to_its_gpus_is_not_to_be_unset() {
    let bed = desktop(&[RX_7900, RX_7800], "", "");
    let said = bed.in_old_session("clsteer run --only 1 -- clsteer doctor");
    assert!(!said.gives("HIP", &["(15:00.0)"]).stdout.contains("unset"));
}

#[test]
fn a_replay_under_other_rules_says_what_it_leaves_out_and_keeps_a_crash() {
    let replay = "clsteer report >report; rm -r ~/.config; clsteer doctor --machine report";
    let bed = desktop(&[RX_7900, RAPHAEL], "", "").user_config("hide = 'integrated'");
    bed.in_old_session(replay).expect(0).says(&["is left out", "No problem found in the rest."]);
    let bed = desktop(&[UNKNOWN_IGPU, RX_7900], "", "").user_config("skip-gpus = '15:00.0'");
    bed.in_old_session(replay).expect(1).gives("HIP", &["it fails to start"]);
}

#[test]
fn a_mask_that_names_only_what_the_rules_hide_is_a_problem() {
    let bed = desktop(&[RAPHAEL, RX_7900], "export HIP_VISIBLE_DEVICES=0", "");
    let bed = bed.user_config("hide = 'integrated'");
    bed.clsteer("install").expect(0);
    bed.after_login("clsteer doctor").expect(1).says(&["unset HIP_VISIBLE_DEVICES", "1 problem."]);
}

#[test]
fn list_names_the_line_of_a_stale_override_and_advises_no_further_login() {
    let bed = desktop(&[RX_7900], "", "");
    write(&bed.path("home/.profile"), format!("# GPUs\n{OVERRIDE}\n"));
    bed.in_old_session("clsteer install; clsteer pin 15:00.0").expect(0);
    for line in ["clsteer list", "clsteer doctor"] {
        let said = bed.after_login(line).says(&[".profile:2", "unset HSA_OVERRIDE_GFX_VERSION"]);
        assert!(!said.stdout.contains("Log in again"), "{}", said.stdout);
    }
}

#[test]
fn an_override_that_no_shell_has_is_not_acted_on() {
    let bed = desktop(&[MI210, RX_6700], "", &format!("unused() {{\n{OVERRIDE}\n}}"));
    write(&bed.path("home/.zshrc"), OVERRIDE);
    for sudo in ["", "sudo"] {
        let said = bed.in_old_session(&format!("{sudo} clsteer doctor --fix --yes")).expect(0);
        assert!(!said.stdout.contains("HSA_OVERRIDE"), "{}", said.stdout);
    }
    assert!(!bed.path("system/etc/clsteer/config.toml").exists());
}

#[test]
fn under_sudo_the_callers_pin_on_a_card_that_is_gone_is_named() {
    let bed = desktop(&[RX_7800], "", "").user_config("only = '15:00.0 1002:744c'");
    bed.clsteer("install").expect(0);
    let said = bed.after_login("sudo clsteer doctor --fix --yes").expect(1);
    let said = said.says(&[".config/clsteer/config.toml:1", "clsteer reset", "1 problem."]);
    assert!(!said.stdout.contains("new login"), "{}", said.stdout);
}

#[test]
fn where_a_login_would_renumber_gpus_the_edit_and_doctor_offer_what_works() {
    for (chips, rule) in
        [([RAPHAEL, RX_7900], "hide integrated"), ([RX_7800, RX_7900], "pin 03:00.0")]
    {
        let bed = desktop(&chips, "", "");
        bed.clsteer("install").expect(0);
        let offers = ["does not renumber", "clsteer run", "--apis all"];
        assert!(!bed.clsteer(rule).expect(0).says(&offers).stdout.contains("CUDA this applies"));
        bed.after_login("clsteer list").expect(0).says(&offers);
        let said = bed.after_login("clsteer doctor --fix --yes").expect(1).says(&offers);
        assert!(!said.stdout.contains("Log in again"), "{}", said.stdout);
        assert_eq!(bed.after_login("probe hip").json().as_array().unwrap().len(), 2);

        let fixes = commands(&bed.after_login("clsteer doctor --json"));
        bed.in_old_session(fixes.last().unwrap()).expect(0).says(&["from your next login"]);
        check!(bed.after_login("clsteer doctor >&2 && probe hip").json(), ["gfx1100@03"]);
    }
}

#[test]
fn an_order_that_a_login_does_not_give_hip_is_noted() {
    let bed = desktop(&[RX_7800, RX_7900], "", "").user_config("order = '03:00.0'");
    bed.clsteer("install").expect(0);
    bed.after_login("clsteer doctor").expect(0).says(&["Note: In HIP", "does not renumber"]);
}

#[test]
fn no_login_is_advised_against_an_override_that_is_set_after_it() {
    let bed = desktop(&[RAPHAEL, RX_7800], "", OVERRIDE);
    let advice = "Remove HSA_OVERRIDE_GFX_VERSION in";
    bed.in_old_session("clsteer doctor --fix --yes").expect(1).says(&[advice]);
    let said = bed.after_login("clsteer doctor").expect(1).says(&[advice]);
    assert!(!said.stdout.contains("Log in again"), "{}", said.stdout);
}

#[test]
fn a_driver_for_32_bit_programs_alone_is_left_alone() {
    let bed = desktop(&[RX_7900], "", "");
    write(&bed.path("system/etc/OpenCL/vendors/pocl.icd"), "libpocl.so.2\n");
    check!(findings(&bed, 1), ["missing-library", "not-installed"]);
    let library = "/usr/local/lib/i386-linux-gnu/libpocl.so.2";
    crate::discovery::write_32_bit_library(&bed.path(&format!("system{library}")));
    // This adds the path to the linker's cache, for which ldconfig would want a whole library.
    bed.in_old_session(&format!("printf '\\0%s\\0' {library} >>/etc/ld.so.cache")).expect(0);
    check!(findings(&bed, 0), ["not-installed"]);
}
