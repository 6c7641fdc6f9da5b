//! The tests that need a GPU to keep the false name that the override gives it.

use super::differential::{assert_none, device_info_differences};
use super::{IGPU, XTX, findings};
use crate::bed::*;
use crate::names::each;

for_each_runtime!(
    a_false_name_is_repaired_but_the_compiler_is_not,
    list_and_doctor_tell_of_the_false_name,
    a_repair_changes_only_the_listed_answers,
);

/// A bed on which the machine's override reaches every GPU, also one for which it is incompatible.
fn overridden(runtime: Runtime, machine: &str) -> Bed {
    amd(runtime, machine).config("override = 'keep'")
}

fn a_false_name_is_repaired_but_the_compiler_is_not(runtime: Runtime) {
    let seen = overridden(runtime, "raphael-xtx").see("devices targets details");
    check!(seen[0], [XTX, IGPU]);
    check!(seen[1], [XTX, "gfx1100@15"]);
    check!(each(&seen[2], "gfxip"), [[11, 0], [10, 3]]);
    let version = seen[2][0]["driver_version"].as_str().unwrap();
    check!(seen[2][1]["driver_version"], format!("{version} [gfx1100]"));
    check!(overridden(runtime, "mi210-6700xt").see("devices"), ["gfx90a@63", "gfx1031@83"]);
}

fn list_and_doctor_tell_of_the_false_name(runtime: Runtime) {
    let bed = overridden(runtime, "raphael-xtx");
    bed.clsteer("list").expect(0).quiet().says(&["it is a gfx1036, but compiled as gfx1100"]);
    check!(findings(&bed, 1), ["incompatible-override"]);
}

fn a_repair_changes_only_the_listed_answers(runtime: Runtime) {
    assert_none(&device_info_differences(
        &overridden(runtime, "raphael-xtx").mode(Mode::Absent),
        &overridden(runtime, "raphael-xtx"),
        &["15 NAME", "15 DRIVER_VERSION", "15 GFXIP_MAJOR_AMD", "15 GFXIP_MINOR_AMD"],
    ));
}
