//! How the layer gets to programs, and what the commands say of it.

use super::*;
use crate::bed::flatpak::{DARKTABLE, Desktop};

const MANIFEST: &str = "system/etc/vulkan/implicit_layer.d/clsteer.json";

/// A system of its own, on which `install` has run.
fn installed() -> Bed {
    let bed = machine().on(Runtime::Trixie).with_own_system();
    let bed = with_fake_gpus(bed, GPUS);
    shell(&bed, "clsteer install").expect(0);
    bed
}

#[test]
fn run_and_env_add_one_directory_to_those_of_the_user() {
    let bed = four_gpus().config("hide = 'integrated'");
    let twice = r#"eval "$(clsteer env)"; clsteer run -- printenv XDG_CONFIG_DIRS"#;
    let directories = seen(&bed, twice);
    assert!(directories.starts_with("/etc/xdg:") && directories.matches(':').count() == 1);
    let bed = bed.env("XDG_CONFIG_DIRS", "/a:/b");
    assert_eq!(seen(&bed, twice), directories.replace("/etc/xdg", "/a:/b"));
}

#[test]
fn run_reaches_it_from_any_home_and_past_a_users_layer_path() {
    for bed in under_each_loader(GPUS) {
        let home = bed.path("a \"b\" \\ é");
        std::fs::create_dir(&home).unwrap();
        let bed = bed.env("HOME", &home).env("XDG_STATE_HOME", &home);
        assert_eq!(under(&bed, "--only 63:00.0", "devices"), "63");
        let bed = bed.env("VK_IMPLICIT_LAYER_PATH", "/usr/share/vulkan/implicit_layer.d");
        assert_eq!(under(&bed, "--only 63:00.0", "devices"), "63");
    }
}

#[test]
fn an_env_that_fails_under_a_pin_leaves_no_driver_until_one_succeeds() {
    let bed = four_gpus().config("only = '63:00.0'");
    let fail = r#"eval "$(OCL_ICD_VENDORS=a:b clsteer env 2>/dev/null)";"#;
    let closed = shell(&bed, &format!("{fail} vulkan-program devices"));
    assert!(closed.code != 0 && closed.stderr.contains("VK_SUCCESS"), "{closed:?}");
    let fixed = r#"unset OCL_ICD_VENDORS; eval "$(clsteer env)"; vulkan-program devices"#;
    assert_eq!(seen(&bed, &format!("{fail} {fixed}")), "63");
}

#[test]
fn install_brings_the_manifest_and_uninstall_takes_it_away() {
    let bed = installed();
    shell(&bed, "clsteer hide 43:00.0").expect(0).says(&["Vulkan compute", "next login"]);
    let program = format!("{} devices name=ggml-vulkan devices", program().display());
    let in_login = format!("bash -lc '{program}'");
    assert_eq!(seen(&bed, &in_login), format!("{ALL} | 63 c3 e3"));
    let job = "clsteer run -- sh -c 'vulkan-program devices; echo ${XDG_CONFIG_DIRS-unset}'";
    assert_eq!(seen(&bed, job), "63 c3 e3 | unset");

    // The installed library is now another build, and `run` brings its own.
    write(&bed.path("system/usr/local/lib/clsteer/libclsteer.so"), "");
    assert_eq!(shell(&bed, job).expect(0).stdout.lines().next(), Some("63 c3 e3"));
    shell(&bed, "clsteer install && clsteer uninstall").expect(0);
    assert!(!bed.path(MANIFEST).exists());
    assert_eq!(seen(&bed, &format!("CLSTEER_VULKAN=1 {program}")), format!("{ALL} | {ALL}"));
}

#[test]
fn a_flatpak_gets_it_from_run_or_from_the_extension() {
    let desktop = Desktop::new("raphael-xtx");
    let path = desktop.path("kernel/driver.json");
    write(&path, driver_manifest(&fake_vulkan_driver()));
    let app = format!(
        "flatpak run --env=VK_DRIVER_FILES={} --env=FAKE_GPUS=164e@15,744c@03 --command={} \
         {DARKTABLE} devices name=ggml-vulkan devices",
        path.display(),
        program().display()
    );
    let listed = |before: &str| desktop.shell(&format!("{before} {app}")).expect(0).stdout;
    assert_eq!(listed("clsteer run --only 15:00.0 --"), "15\n15\n");
    desktop.shell("clsteer install --flatpak && clsteer hide integrated").expect(0);
    assert_eq!(listed(LOG_IN), "03 15\n03\n");
    assert_eq!(listed("clsteer run --"), "03\n03\n");
}

#[test]
fn doctor_tells_while_vulkan_sees_a_hidden_gpu() {
    const CAUSE: &str = "In Vulkan, a program still gets AMD Radeon RX 7900 XTX (43:00.0)";
    let bed = installed().user_config("hide = '43:00.0'\napis = 'vulkan'");
    let doctor = |before: &str| shell(&bed, &format!("{before} clsteer doctor"));
    doctor("").says(&["Vulkan compute, by login", CAUSE, "Log in again"]);
    assert!(!doctor(LOG_IN).stdout.contains("In Vulkan"));
    std::fs::remove_file(bed.path(MANIFEST)).unwrap();
    doctor(LOG_IN).says(&["Vulkan by `clsteer run`", CAUSE, "install"]);
}

#[test]
fn list_gives_the_indexes_that_programs_get() {
    let (bed, flags) = (four_gpus(), "--hide 43:00.0 --order integrated,c3:00.0");
    let listed = shell(&bed, &format!("clsteer list --json {flags}")).expect(0).json();
    let mut gpus = listed["gpus"].as_array().unwrap().clone();
    gpus.retain(|gpu| !gpu["positions"]["vulkan"].is_null());
    gpus.sort_by_key(|gpu| gpu["positions"]["vulkan"].as_u64());
    let buses: Vec<&str> =
        gpus.iter().map(|gpu| &gpu["selector"].as_str().unwrap()[5..7]).collect();
    assert_eq!(buses, ["e3", "c3", "63"]);
    assert_eq!(under(&bed, flags, "devices"), buses.join(" "));
}

#[test]
fn doctor_blames_no_variable_for_a_gpu_that_the_layer_hides() {
    let bed = with_manifest(with_fake_gpus(machine().bed(), "164e@e3"), &library());
    let bed = bed.config("hide = 'integrated'").env("MESA_SHADER_CACHE_DISABLE", "1");
    let said = shell(&bed, &format!("{LOG_IN} clsteer doctor")).gives("Vulkan", &["no GPU"]);
    assert!(!said.stdout.contains("Tried again"), "{}", said.stdout);
}
