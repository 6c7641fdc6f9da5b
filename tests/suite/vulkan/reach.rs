//! Which programs the layer steers, and that the others lose nothing.

use super::*;

const HIDE: &str = "hide = '43:00.0'\n";
const STEERED: &str = "63 c3 e3";

fn registered() -> Bed {
    with_manifest(four_gpus(), &library()).config(HIDE)
}

#[track_caller]
fn after_login(bed: &Bed, steps: &str) -> String {
    seen(bed, &format!("{LOG_IN} vulkan-program {steps}"))
}

#[test]
fn it_is_not_loaded_unless_a_rule_has_enabled_it() {
    let (bed, steps) = (registered(), "name=ggml-vulkan devices library");
    let bare = format!("{ALL} | absent");
    assert_eq!(seen(&bed, &format!("vulkan-program {steps}")), bare);
    assert_eq!(under(&bed, "--apis hip", steps), bare);
    assert_eq!(after_login(&bed, steps), format!("{STEERED} | loaded"));
    let bed = bed.config("names = '{model}'\noverride = 'gfx1036 as gfx1030'");
    assert_eq!(after_login(&bed, steps), bare);
    assert_eq!(under(&bed, "", steps), bare);
}

#[test]
fn a_login_steers_compute_programs_and_leaves_compositors_and_games() {
    for bed in under_each_loader(GPUS) {
        let bed = with_manifest(bed, &library()).config(HIDE);
        let others = "devices groups name=game devices engine=wlroots devices";
        assert_eq!(after_login(&bed, others), [ALL; 4].join(" | "));
        // One program has an instance of each sort at a time.
        let both = "name=ggml-vulkan keep name=window devices kept";
        assert_eq!(after_login(&bed, both), format!("{ALL} | {STEERED}"));
    }
}

#[test]
fn a_block_alone_reaches_its_program_and_no_other() {
    let bed = registered().config("[[app]]\nmatch = 'vulkan-program'\nonly = 'c3:00.0'");
    assert_eq!(after_login(&bed, "devices"), "c3");
    // Mesa's layer puts the iGPU first, and not even the default order may undo that.
    let bed = bed.config("[[app]]\nmatch = 'another'\nonly = 'c3:00.0'");
    let steps = "env MESA_VK_DEVICE_SELECT=1002:164e vulkan-program name=ggml-vulkan devices";
    for way in [LOG_IN, "clsteer run --"] {
        assert_eq!(seen(&bed, &format!("{way} {steps}")), "e3 43 63 c3", "{way}");
    }
    let bed = bed.config(format!("{HIDE}[[app]]\nmatch = '*'\nnames = 'keep'"));
    assert_eq!(after_login(&bed, "devices"), ALL);
}

#[test]
fn no_state_of_the_rules_takes_a_compositors_gpus_after_a_login() {
    let bed = registered();
    for change in ["echo \"only = 'ff:00.0'\" >", "echo 'only = [' >", "rm"] {
        write(&bed.path("config.toml"), HIDE);
        let script =
            format!("{LOG_IN} {change} config.toml; vulkan-program engine=wlroots devices");
        assert_eq!(shell(&bed, &script).expect(0).stdout.trim(), ALL, "{change}");
    }
}

#[test]
fn a_switch_that_is_not_on_record_counts_as_a_logins() {
    let bed = registered().env("CLSTEER_VULKAN", "1");
    let script = "vulkan-program devices name=ggml-vulkan devices";
    assert_eq!(seen(&bed, script), format!("{ALL} | {STEERED}"));
    let bed = bed.env("CLSTEER_EXPORTED", "{\"changes\":[");
    assert_eq!(seen(&bed, script), format!("{ALL} | {STEERED}"));
    assert_eq!(seen(&bed.env("CLSTEER_ONLY", "1"), script), format!("{ALL} | {ALL}"));
}

#[test]
fn only_run_takes_a_gpu_from_a_known_compositor() {
    let bed = four_gpus().config(HIDE).env("NODEVICE_SELECT", "1");
    let steps = "devices engine=wlroots devices 'engine=mesa zink' devices";
    let script = format!(r#"eval "$(clsteer env)"; vulkan-program {steps}"#);
    assert_eq!(seen(&bed, &script), format!("{STEERED} | {ALL} | {ALL}"));
    assert_eq!(under(&bed, "", "name=gamescope devices"), STEERED);
    let bed = registered().config(format!("[[app]]\nmatch = '*'\n{HIDE}"));
    assert_eq!(after_login(&bed, "devices name=gamescope devices"), format!("{STEERED} | {ALL}"));
}

#[test]
fn clsteer_disable_leaves_the_list_alone_unless_its_value_means_off() {
    let bed = registered();
    let with = |variable: &str, steps: &str| {
        seen(&bed, &format!("{LOG_IN} env {variable} vulkan-program name=ggml-vulkan {steps}"))
    };
    for (value, expected) in [("1", ALL), ("0", STEERED), ("", STEERED)] {
        assert_eq!(with(&format!("CLSTEER_DISABLE={value}"), "devices"), expected);
        assert_eq!(under(&registered().env("CLSTEER_DISABLE", value), "", "devices"), expected);
    }
    assert_eq!(with("CLSTEER_NO_VULKAN_LAYER=1", "devices library"), format!("{ALL} | absent"));
}

#[test]
fn programs_run_while_the_library_is_missing_or_is_none() {
    for bed in under_each_loader(GPUS) {
        let library = bed.path("gone.so");
        let bed = with_manifest(bed, &library).config(HIDE);
        let script = format!("{LOG_IN} vulkan-program name=ggml-vulkan devices");
        assert_eq!(shell(&bed, &script).expect(0).stdout.trim(), ALL);
        write(&library, "");
        assert_eq!(shell(&bed, &script).expect(0).stdout.trim(), ALL);
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_32_bit_program_runs_unsteered_and_hears_nothing_of_us() {
    let loader = dependency("vulkan-i386/usr/lib/i386-linux-gnu/libvulkan.so.1");
    compiled("vulkan_program.c", "vulkan-program-32", &["-m32", loader.to_str().unwrap()]);
    let driver = compiled("vulkan_driver.c", "vulkan-fake-32.so", &["-m32", "-shared"]);
    let bed = with_drivers(registered(), &[driver]).env("NODEVICE_SELECT", "1");
    let bed = bed.env("LD_LIBRARY_PATH", loader.with_file_name("")).env("VK_LOADER_DEBUG", "error");
    for way in [LOG_IN, "clsteer run --"] {
        let script = format!("{way} vulkan-program-32 name=ggml-vulkan devices");
        assert_eq!(seen(&bed, &script), ALL, "{way}");
    }
}
