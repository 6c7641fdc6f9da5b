//! Name repair, templates, and the answers that go with a name.

use serde_json::Value;

use crate::bed::*;

pub fn each(details: &Value, field: &str) -> Value {
    details.as_array().unwrap().iter().map(|device| device[field].clone()).collect()
}

#[test]
fn without_clsteer_two_gpus_have_one_name() {
    check!(kept_bed("xtx-raphael").mode(Mode::Absent).see("devices"), ["gfx1100@03", "gfx1100@15"]);
}

#[test]
fn a_false_name_is_repaired_whichever_gpu_is_found_first() {
    for machine in ["xtx-raphael", "raphael-xtx-rocm61"] {
        for mode in INSTALLED {
            check!(kept_bed(machine).mode(mode).see("devices"), ["gfx1100@03", "gfx1036@15"]);
        }
    }
}

#[test]
fn with_no_sysfs_names_come_from_the_pci_id() {
    for machine in ["xtx-raphael", "raphael-xtx-rocm61"] {
        let bed = Machine::named(machine).without("kfd").without("pci").kept_bed();
        check!(bed.see("devices"), ["gfx1100@03", "gfx1036@15"]);
        check!(
            bed.config("names = '{name} {cu}'").see("devices"),
            ["gfx1100 96@03", "gfx1036 2@15"]
        );
    }
}

#[test]
fn gfxip_and_driver_version_go_with_a_repaired_name_and_nothing_else_changes() {
    let details = kept_bed("xtx-raphael").see("details");
    check!(each(&details, "gfxip"), [[11, 0], [10, 3]]);
    check!(
        each(&details, "driver_version"),
        ["3635.0 (HSA1.1,LC)", "3635.0 (HSA1.1,LC) [gfx1100]"]
    );
    check!(each(&details, "compute_units"), [48, 1]);
    check!(each(&details, "board"), ["AMD Radeon RX 7900 XTX", "AMD Radeon Graphics"]);
}

#[test]
fn names_keep_leaves_all_of_it_false() {
    let details = kept_bed("xtx-raphael").config("names = 'keep'").see("details");
    check!(each(&details, "name"), ["gfx1100", "gfx1100"]);
    check!(each(&details, "gfxip"), [[11, 0], [11, 0]]);
    check!(each(&details, "driver_version"), ["3635.0 (HSA1.1,LC)", "3635.0 (HSA1.1,LC)"]);
}

#[test]
fn both_gpus_can_be_overridden_and_one_incompatible() {
    let bed = kept_bed("mi210-6700xt");
    check!(bed.see("devices"), ["gfx90a@63", "gfx1031@83"]);
    let bed = bed.env("CLSTEER_ONLY", "overridden");
    check!(bed.see("devices"), ["gfx90a@63", "gfx1031@83"]);
    check!(bed.env("CLSTEER_ONLY", "incompatible").see("devices"), ["gfx90a@63"]);
}

#[test]
fn a_repaired_name_keeps_only_features_that_the_true_isa_has() {
    check!(kept_bed("mi300x-partitions").see("devices")[0], "gfx942:sramecc+:xnack-@05");
    let as_vega = Machine::named("xtx-raphael").set("platform.0.device.0.name", "gfx900:xnack-");
    check!(as_vega.kept_bed().see("devices")[0], "gfx1100@03");
}

#[test]
fn without_an_override_no_name_is_false() {
    check!(
        Machine::named("xtx-raphael").without("environment").kept_bed().see("devices"),
        ["gfx1100@03", "gfx1100@15"]
    );
    check!(bed("vega").see("devices"), ["gfx900:xnack-@0a"]);
    check!(bed("vega").config("names = '{isa}'").see("devices"), ["gfx900@0a"]);
}

#[test]
fn an_override_for_one_node_counts() {
    let bed = Machine::named("xtx-raphael").without("environment").kept_bed();
    check!(bed.env("HSA_OVERRIDE_GFX_VERSION_2", "11.0.0").see("devices")[1], "gfx1036@15");
}

#[test]
fn a_chip_newer_than_our_table_is_known_through_kfd_or_not_at_all() {
    let new = Machine::named("xtx-raphael")
        .set("platform.0.device.1.pcie_id", 0x1fff)
        .set("kfd.2.id", "1002:1fff")
        .set("pci.1.id", "1002:1fff")
        .set("kfd.2.gfx_target_version", 130001)
        .set("platform.0.device.1.unified_memory", false);
    check!(new.kept_bed().env("CLSTEER_ONLY", "integrated").see("devices"), ["gfx1301@15"]);
    check!(new.without("kfd").kept_bed().see("devices")[1], "gfx1100@15");
}

#[test]
fn the_first_rename_wins_over_names_and_sets_the_board() {
    let config = "names = '{model} {{{index}}} {pci}'\n\
                  [[rename]]\ndevice = 'c3:00.0'\nname = '{model} #2'\n\
                  [[rename]]\ndevice = 'c3:00.0'\nname = 'never'\n";
    let details = bed("two-xtx").config(config).see("details");
    check!(
        each(&details, "name"),
        ["AMD Radeon RX 7900 XTX {0} 0000:03:00.0", "AMD Radeon RX 7900 XTX #2"]
    );
    assert_eq!(each(&details, "board"), each(&details, "name"));
}

#[test]
fn a_template_is_for_gpus_whose_facts_are_known() {
    check!(
        bed("cpu-before-gpu").config("names = 'x {cu}'").see("devices"),
        ["x 36@09", "AMD Ryzen 5 1600 Six-Core Processor"]
    );
    check!(
        bed("intel-and-nvidia").config("names = '{isa}'").see("devices")[0],
        "NVIDIA GeForce RTX 3090"
    );
}

#[test]
fn a_template_that_hides_an_override_tags_the_driver_version() {
    let details = kept_bed("xtx-raphael").config("names = 'GPU {index}'").see("details");
    check!(
        each(&details, "driver_version"),
        ["3635.0 (HSA1.1,LC)", "3635.0 (HSA1.1,LC) [gfx1100]"]
    );
}

#[test]
fn sub_devices_follow_their_parent() {
    check!(
        Machine::named("xtx-raphael").faulty(0, "has-sub-devices").kept_bed().see("sub-devices"),
        [["gfx1100@03"], ["gfx1036@15"]]
    );
    let pocl = real(RealDriver::Pocl3)
        .env("POCL_DEVICES", "pthread")
        .config("[[rename]]\ndevice = 'cpu'\nname = 'mine'");
    check!(pocl.see("sub-devices"), [["mine"]]);
}

#[test]
fn control_characters_never_reach_a_name_or_the_log() {
    let machine = Machine::named("two-xtx").set("platform.0.device.1.name", "a\x1b[2Jb");
    let bed = machine
        .bed()
        .config("[[rename]]\ndevice = 'c3:00.0'\nname = \"x\\u0000\\n\"")
        .env("CLSTEER_LOG", "info");
    let output = bed.probe("devices");
    check!(output.json(), ["a\\u{1b}[2Jb@03", "x\\u{0}\\n@c3"]);
    assert!(
        !output.stderr.contains(['\x1b', '\0']) && output.stderr.lines().count() == 2,
        "{output:?}"
    );
}
