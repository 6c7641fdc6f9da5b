//! Every kind of term, under a real loader.

use crate::bed::*;

/// Checks which devices each selector leaves, by their positions in the default order.
#[track_caller]
fn check_all(bed: Bed, cases: &[(&str, &str)]) {
    let bed = bed.config("[[rename]]\ndevice = 'all'\nname = '{index}'");
    for (selector, expected) in cases {
        let devices = bed
            .probe_command("devices")
            .env("CLSTEER_HIDE", "all")
            .env("CLSTEER_SHOW", selector)
            .run()
            .expect(0)
            .quiet()
            .json();
        let indices: String =
            devices.as_array().unwrap().iter().map(|label| &label.as_str().unwrap()[..1]).collect();
        assert_eq!(indices, *expected, "{selector}");
    }
}

#[test]
fn terms_on_an_amd_machine() {
    #[rustfmt::skip]
    check_all(kept_bed("xtx-raphael"), &[
        ("all", "01"), ("GPU", "01"), ("cpu", ""), ("accelerator", ""), ("not cpu", "01"),
        ("discrete", "0"), ("dgpu", "0"), ("integrated", "1"), ("APU", "1"), ("not igpu", "0"), ("not not igpu", "1"),
        ("0000:15:00.0", "1"), ("15:00.0", "1"), ("pci-0000_15_00_0", "1"), ("00000000:15:00.0", "1"), ("0001:15:00.0", ""),
        ("1002:744C", "0"), ("gfx1100", "0"), ("gfx103*", "1"), ("gfx1036:xnack-", "1"), ("gfx1???", "01"),
        ("GPU-1111aaaa", "0"), ("gpu-1111AAAA2222BBBB", "0"), ("GPU-0000", ""), ("00000000-1500-0000-0000-000000000000", "1"),
        ("0", "0"), ("1", "1"), ("not 0", "1"),
        ("name=7900", "0"), ("name=\"RX 7900*\"", "0"), ("name='*7900 XT'", ""), ("name=gfx1100", "0"), ("name=gfx1036", "1"),
        ("name='a, b', igpu", "1"), ("name='RX\u{a0}7900'", "0"),
        ("vendor=amd", "01"), ("vendor=nvidia", ""),
        ("driver=amd", "01"), ("driver=rocm", "01"), ("driver=amdgpu-pro", ""), ("driver=libamdocl*", "01"),
        ("cu=96", "0"), ("cu=48", ""), ("cu>=96", "0"), ("cu > 96", ""), ("cu<96", "1"), ("min-cu=2", "01"), ("max-cu=2", "1"),
        ("min-memory=24G", "0"), ("memory=24GiB", "0"), ("max-memory=16gb", "1"), ("memory<0.5T", "01"), ("memory>24G", ""),
        ("overridden", "1"), ("not incompatible", "0"), ("duplicate", ""), ("gpu vendor=amd not dgpu", "1"),
    ]);
}

#[test]
fn terms_on_intels_and_nvidias_devices() {
    #[rustfmt::skip]
    check_all(bed("intel-and-nvidia"), &[
        ("01:00.0", "0"), ("81:00.0", "1"), ("igpu", "2"), ("10de:2204", "01"), ("8086:4680", "2"),
        ("GPU-8932f937", "1"), ("GPU-8932f937-d72c-4106-c12f-20bd9faed9f6", "1"), ("1c9a4e0277b152d09e3a0b6f4d8c2a15", "0"),
        ("vendor=intel", "2"), ("driver=nvidia", "01"), ("driver=libnvidia-opencl.so", "01"), ("name=rtx", "01"),
        ("not overridden", "012"),
    ]);
}

#[test]
fn a_term_about_an_unknown_fact_is_false_and_so_is_its_not() {
    // Two GPUs with addresses, twins without, and a CPU.
    #[rustfmt::skip]
    check_all(bed("impossible-topology"), &[
        ("05:00.0", ""), ("not 05:00.0", "01"), ("gfx600", "23"), ("not gfx600", "01"), ("not GPU-12", ""),
    ]);
    let unknown = Machine::named("xtx-raphael")
        .without("kfd")
        .without("pci")
        .set("platform.0.device.0.pcie_id", 0x7fff);
    check_all(
        unknown.kept_bed(),
        &[("overridden, not overridden", "1"), ("dgpu, not dgpu", "1"), ("name=gfx1100", "")],
    );
}
