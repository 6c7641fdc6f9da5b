//! ICD 2.0 drivers, whose tags make a loader build a table of its own.

use crate::bed::*;

const STEERED: [&str; 2] = ["gfx1100@03", "gfx1036@15"];
const UNSUPPORTED: i32 = -59;

/// Each kind of table, and its length. The page after a table faults.
const TABLES: [(&str, i64); 7] = [
    ("icd2", 32),
    ("icd2", 149),
    ("icd2", 152),
    ("icd2-with-functions", 146),
    ("icd2-with-functions", 149),
    ("icd2-with-functions", 150),
    ("icd2-with-functions", 152),
];

fn tagged(kind: &str, slots: i64) -> Machine {
    let version = if slots < 149 { "OpenCL 2.1" } else { "OpenCL 3.0" };
    Machine::named("xtx-raphael")
        .set("platform.0.version", version)
        .set("platform.0.fake.table", kind)
        .set("platform.0.fake.slots", slots)
}

fn an_icd_2_driver_is_steered_and_its_missing_functions_fail_cleanly(loader: Loader) {
    // Older loaders cannot use a driver that has nothing but tags, unless we go first.
    let knows_icd2 = matches!(loader, Loader::OclIcd234 | Loader::Wheel);
    for &mode in if knows_icd2 { &INSTALLED[..] } else { &[Mode::Exclusive] } {
        let bed = tagged("icd2", 149).kept_bed().under(loader, mode);
        check!(bed.see("devices missing-functions"), [STEERED, [UNSUPPORTED, 0, UNSUPPORTED]]);
        check!(bed.config("hide = 'igpu'").see("reachable"), ["gfx1100@03"]);
    }
}

for_each_loader!(an_icd_2_driver_is_steered_and_its_missing_functions_fail_cleanly);

#[test]
fn a_table_of_any_length_is_steered_and_never_written_past_its_end() {
    for (kind, slots) in TABLES {
        for mode in INSTALLED {
            let bed = tagged(kind, slots).kept_bed().under(Loader::Wheel, mode);
            assert_eq!(bed.see("devices"), serde_json::json!(STEERED), "{kind} {slots} {mode:?}");
        }
    }
}

#[test]
fn the_functions_of_a_later_opencl_fail_as_they_do_without_us() {
    let failing = [UNSUPPORTED; 2];
    for (kind, slots) in TABLES {
        let bed = |loader, mode| tagged(kind, slots).kept_bed().under(loader, mode);
        check!(bed(Loader::Later, Mode::Absent).see("later-functions"), failing);
        for (loader, mode) in [
            (Loader::Later, Mode::First),
            (Loader::Later, Mode::Last),
            (Loader::Later, Mode::Exclusive),
            (Loader::LaterWithoutLayers, Mode::Last),
            (Loader::LaterWithoutLayers, Mode::Exclusive),
        ] {
            assert_eq!(
                bed(loader, mode).see("devices later-functions"),
                serde_json::json!([STEERED, failing]),
                "{kind} {slots} {loader:?} {mode:?}"
            );
        }
    }
}

#[test]
fn a_tagged_driver_that_comes_after_us_with_no_layer_cannot_break_a_pin() {
    let bed = tagged("icd2", 149).kept_bed().under(Loader::LaterWithoutLayers, Mode::First);
    let warning = ["cannot steer", "ICD 2.0"];
    check!(bed.probe("devices").warns(&warning).json(), ["gfx1100@03", "gfx1100@15"]);
    check!(bed.config("only = 'dgpu'").probe("devices").warns(&warning).json(), []);
}

#[test]
fn a_tagged_platform_that_we_only_report_does_not_vanish() {
    let bed = tagged("icd2", 149).kept_bed().under(Loader::Wheel, Mode::Exclusive);
    check!(bed.see("devices"), STEERED);
    check!(bed.env("CLSTEER_DISABLE", "1").see("devices"), ["gfx1100@03", "gfx1100@15"]);
}
