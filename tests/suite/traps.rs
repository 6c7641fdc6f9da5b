//! The traps of `docs/loaders.md` that are not a host program's doing; `host.rs` has those.

use crate::bed::*;

const STEERED: [&str; 2] = ["gfx1100@03", "gfx1036@15"];

fn with_table(kind: &str) -> Machine {
    Machine::named("xtx-raphael").set("platform.0.fake.table", kind)
}

fn a_vendor_function_is_found_when_our_file_comes_first(loader: Loader) {
    for sort in ["devices", "none"] {
        let bed =
            kept_bed("xtx-raphael").under(loader, Mode::First).env("OCL_ICD_PLATFORM_SORT", sort);
        let seen =
            bed.see("vendor-function:clFakeAMD vendor-function:clFakeOther platforms devices");
        check!(serde_json::json!([seen[0], seen[1], seen[2][0]]), ["libamdocl64.so", null, AMD]);
        check!(serde_json::json!([seen[3][0], seen[3][1]]), STEERED);
    }
}

fn drivers_that_share_a_suffix_are_each_asked(loader: Loader) {
    let machine = Machine::named("clover-and-rocm").set("platform.1.suffix", "MESA");
    for (lacking, other) in [(0, "libamdocl64.so"), (1, "libMesaOpenCL.so.1")] {
        let bed = machine
            .clone()
            .faulty(lacking, "no-vendor-function")
            .kept_bed()
            .under(loader, Mode::Exclusive);
        check!(bed.see("vendor-function:clFakeMESA"), other);
    }
}

fn a_read_only_table_is_steered_and_stays_read_only(loader: Loader) {
    for mode in INSTALLED {
        check!(
            with_table("read-only").kept_bed().under(loader, mode).see("devices table-rights"),
            [STEERED, "r--p"]
        );
    }
    check!(real(RealDriver::Rusticl).under(loader, Mode::Last).see("table-rights"), "r--p");
}

fn a_table_that_cannot_be_written_is_left_alone_and_dropped_under_a_pin(loader: Loader) {
    let mode = if loader.has_layers() { Mode::First } else { Mode::Exclusive };
    let bed = with_table("sealed").kept_bed().under(loader, mode);
    let warning = ["cannot steer", "libamdocl64.so", "Permission denied"];
    check!(bed.probe("devices").warns(&warning).json(), ["gfx1100@03", "gfx1100@15"]);
    check!(
        bed.config("only = 'dgpu'").probe("platforms reachable").warns(&warning).json(),
        [[], []]
    );
}

fn two_copies_of_us_act_as_one(loader: Loader) {
    for mode in INSTALLED {
        let mut bed = kept_bed("xtx-raphael")
            .under(loader, mode)
            .config("names = '{name}!'")
            .env("CLSTEER_LOG", "info");
        std::fs::copy(library(), bed.path("lib/libcopy.so")).unwrap();
        bed.drivers.push(bed.path("lib/libcopy.so").display().to_string());
        let output = bed.probe("devices environment");
        check!(output.json()[0], ["gfx1100!@03", "gfx1036!@15"]);
        assert_eq!(output.stderr.matches("#0").count(), 1);
        assert!(!output.stdout.contains("OPENCL_LAYERS"));
    }
}

fn two_loaders_in_one_process_get_the_same_view(loader: Loader) {
    let other = if loader == Loader::Wheel { Loader::Debian } else { Loader::Wheel }.path();
    for mode in INSTALLED {
        let bed = kept_bed("raphael-xtx-rocm61").under(loader, mode).config("hide = 'igpu'");
        let seen = bed.see(&format!("reachable open:{other} reachable back reachable"));
        check!(seen, [["gfx1100@03"], ["gfx1100@03"], ["gfx1100@03"]]);
    }
}

for_each_loader!(
    a_vendor_function_is_found_when_our_file_comes_first,
    drivers_that_share_a_suffix_are_each_asked,
    a_read_only_table_is_steered_and_stays_read_only,
    a_table_that_cannot_be_written_is_left_alone_and_dropped_under_a_pin,
    two_copies_of_us_act_as_one,
    two_loaders_in_one_process_get_the_same_view,
);

#[test]
fn a_second_loader_can_bring_new_drivers() {
    let mut bed = bed("clover-and-rocm").config("hide = 'duplicate'\nnames = '{isa}'");
    let rocm = bed.drivers.remove(1);
    // Only the wheel's loader reads this variable.
    let bed = bed.env("OCL_ICD_FILENAMES", rocm.trim());
    let seen = bed.see(&format!("devices open:{} platforms devices", Loader::Wheel.path()));
    check!(seen, [["gfx1010"], [AMD], ["gfx1010@0c"]]);
    // But they do not take over an index that is pinned.
    let pinned = bed.config("names = '{isa}'").env("CLSTEER_ONLY", "0");
    check!(
        pinned.see(&format!("devices open:{} devices", Loader::Wheel.path())),
        [["gfx1010"], ["gfx1010"]]
    );
}

#[test]
fn a_loader_that_is_linked_in_does_not_capture_our_functions() {
    // Its symbols are then global, and come before ours of the same names.
    for mode in INSTALLED {
        check!(
            kept_bed("xtx-raphael")
                .mode(mode)
                .env("LD_PRELOAD", Loader::Debian.path())
                .see("devices"),
            STEERED
        );
    }
}

#[test]
fn a_driver_that_calls_its_own_table_gets_itself() {
    check!(
        Machine::named("xtx-raphael")
            .faulty(0, "calls-itself")
            .kept_bed()
            .mode(Mode::Last)
            .see("devices"),
        STEERED
    );
}

#[test]
fn where_the_test_for_writability_is_refused_no_live_page_is_write_protected() {
    let bed = real(RealDriver::Pocl3).config("[[rename]]\ndevice = 'all'\nname = 'steered'");
    check!(bed.see("refuse-futex-op devices table-rights"), [["steered", "steered"], "rw-p"]);
}
