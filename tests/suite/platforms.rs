//! The platform list: its order, and empty, doubled and skipped platforms.

use std::os::unix::fs::symlink;

use crate::bed::*;

/// The modes in which clsteer decides the list under this loader.
fn arranging_modes(loader: Loader) -> Vec<Mode> {
    if loader.has_layers() {
        vec![Mode::First, Mode::Last, Mode::Exclusive, Mode::LayerAlone]
    } else {
        vec![Mode::Exclusive]
    }
}

fn platforms_follow_their_first_device(loader: Loader) {
    for mode in arranging_modes(loader) {
        // Clover has more GPUs, which is what ocl-icd sorts by.
        let bed = bed("twins-and-raven2").under(loader, mode);
        check!(bed.see("platforms"), [AMD, "Clover"]);
        check!(bed.see("null-context:gpu ids:cpu"), [["gfx1032@03"], [-1, -1]]);
        let bed = bed.config("order = 'igpu'\nnames = '{isa}'");
        check!(bed.see("null-context:default platforms"), [["gfx902"], ["Clover", AMD]]);
    }
}

fn an_empty_platform_is_dropped_unless_kept_or_alone(loader: Loader) {
    let machine = Machine::named("clover-and-rocm").without("platform.0.device");
    for mode in arranging_modes(loader) {
        let bed = machine.bed().under(loader, mode);
        check!(bed.see("platforms"), [AMD]);
        let bed = bed.config("empty-platforms = 'keep'");
        check!(bed.see("platforms"), [AMD, "Clover"]);
        check!(bed.config("hide = 'all'").see("platforms ids"), [[AMD, "Clover"], [-1, -1]]);
    }
}

fn one_library_in_seven_files_is_one_platform(loader: Loader) {
    let bed = kept_bed("xtx-raphael");
    let directory = bed.path("lib");
    symlink("libamdocl64.so", directory.join("libamdocl64.so.2")).unwrap();
    symlink(&directory, bed.path("rocm")).unwrap();
    std::fs::hard_link(directory.join("libamdocl64.so"), directory.join("same.so")).unwrap();
    symlink("libamdocl64.so.toml", directory.join("same.so.toml")).unwrap();
    let mut bed = bed.env("LD_LIBRARY_PATH", &directory);
    let paths = [
        "lib/libamdocl64.so",
        "lib/libamdocl64.so.2",
        "rocm/libamdocl64.so",
        "lib/../lib/libamdocl64.so",
        "lib/same.so",
    ];
    let more: Vec<String> = paths.iter().map(|path| bed.path(path).display().to_string()).collect();
    bed.drivers.extend(more.into_iter().chain(["libamdocl64.so".into()]));
    for mode in arranging_modes(loader) {
        bed = bed.under(loader, mode);
        check!(bed.see("platforms devices"), [[AMD], ["gfx1100@03", "gfx1036@15"]]);
    }
}

fn a_skipped_driver_has_no_devices_and_is_not_listed(loader: Loader) {
    for (skip, left) in [("clover", AMD), ("libMesa*", AMD), ("amd", "Clover"), ("rocm", "Clover")]
    {
        for mode in INSTALLED {
            let bed = bed("clover-and-rocm").under(loader, mode).env("CLSTEER_SKIP_DRIVERS", skip);
            assert_eq!(bed.see("reachable").as_array().unwrap().len(), 1);
            if arranging_modes(loader).contains(&mode) {
                check!(bed.see("platforms"), [left]);
            }
        }
    }
}

fn a_driver_that_aborts_is_not_loaded_if_skipped(loader: Loader) {
    let bed = Machine::named("clover-and-rocm")
        .faulty(0, "aborts-on-load")
        .bed()
        .under(loader, Mode::Exclusive);
    bed.probe_command("platforms").run().expect(134);
    check!(
        bed.config("skip-drivers = ['clover']").see("platforms devices"),
        [[AMD], ["gfx1010:xnack-@0c"]]
    );
}

for_each_loader!(
    platforms_follow_their_first_device,
    an_empty_platform_is_dropped_unless_kept_or_alone,
    one_library_in_seven_files_is_one_platform,
    a_skipped_driver_has_no_devices_and_is_not_listed,
    a_driver_that_aborts_is_not_loaded_if_skipped,
);

#[test]
fn amds_two_runtimes_are_told_apart_by_their_devices() {
    check!(
        kept_bed("xtx-raphael").env("CLSTEER_SKIP_DRIVERS", "amdgpu-pro").see("platforms"),
        [AMD]
    );
    check!(kept_bed("xtx-raphael").env("CLSTEER_SKIP_DRIVERS", "rocm").see("platforms"), []);
}

#[test]
fn the_null_platform_is_the_first_of_our_list_or_the_one_that_the_user_chose() {
    let bed = bed("twins-and-raven2");
    check!(bed.see("null-platform null-ids"), [AMD, ["gfx1032@03"]]);
    let bed = bed.env("OCL_ICD_DEFAULT_PLATFORM", "1");
    check!(bed.see("null-platform"), "Clover");
    check!(bed.env("OCL_ICD_DEFAULT_PLATFORM", "2").see("null-platform null-context"), [-32, -32]);
}

#[test]
fn two_platforms_of_one_library_are_steered_apart() {
    let machine = Machine::named("intel-and-nvidia").set("platform.1.library", "libigdrcl.so");
    let bed = machine.bed().config("names = '{pci}'\nhide = '01:00.0'");
    check!(bed.see("ids null-context"), [[["0000:81:00.0"], ["0000:00:02.0"]], ["0000:81:00.0"]]);
}

#[test]
fn a_build_machine_keeps_its_offline_devices_and_their_names() {
    const OFFLINE: [&str; 4] = ["gfx900", "gfx900:xnack-", "gfx1036", "gfx1100"];
    let config = "hide = 'all'\nnames = 'renamed'";
    let no_gpu = Machine::named("clover-and-rocm").without("platform.1.device");
    let mut alone = no_gpu.clone().without("platform.0").kept_bed().config(config);
    alone.drivers = vec!["libamdocl64.so".into()];
    let mut probe = alone.probe_command("offline");
    probe
        .env_remove("OCL_ICD_VENDORS")
        .env("OPENCL_VENDOR_PATH", alone.path("vendors"))
        .env("LD_LIBRARY_PATH", alone.path("lib"));
    check!(probe.run().expect(0).json(), [OFFLINE]);

    check!(no_gpu.kept_bed().config("empty-platforms = 'keep'").see("offline")[1], OFFLINE);
    let with_gpus = kept_bed("xtx-raphael").config(config).see("offline");
    assert_eq!(with_gpus[0].as_array().unwrap()[2..], OFFLINE);
    // To another driver the property means nothing, so it must not open a way past a pin.
    check!(
        bed("intel-and-nvidia").config("only = '01:00.0'").see("offline"),
        [["NVIDIA GeForce RTX 3090"]]
    );
}

#[test]
fn a_loader_that_has_no_variable_for_the_default_platform_is_not_given_one() {
    let bed = kept_bed("xtx-raphael").under(Loader::Later, Mode::First);
    check!(bed.env("OCL_ICD_DEFAULT_PLATFORM", "1").see("null-platform"), AMD);
}

#[test]
fn a_custom_device_stays_the_default_where_it_is_the_only_one() {
    let machine = Machine::named("hawaii").set("platform.0.device.0.type", "custom");
    let steps = "ids:default context:default ids:all";
    let bare = machine.bed().mode(Mode::Absent).see(steps);
    check!(bare, [[["Hawaii@01"]], [["Hawaii@01"]], [-1]]);
    assert_eq!(machine.bed().see(steps), bare);
}
