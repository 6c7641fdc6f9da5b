//! Words of a model's name in `pin`, `hide` and `show`.

use crate::bed::*;

/// The list that this edit saves in an empty file.
#[track_caller]
fn saved(bed: &Bed, line: &str) -> String {
    write(&bed.path("config.toml"), "");
    bed.clsteer(line).expect(0);
    let text = std::fs::read_to_string(bed.path("config.toml")).unwrap();
    text.split_once(" = ").unwrap().1.trim().replace(['[', '"', ']'], "")
}

#[test]
fn a_word_names_the_one_gpu_that_has_it() {
    let bed = kept_bed("xtx-raphael");
    for words in ["7900", "xtx", "XtX", "790", "rx7900", "7900 xtx", "AMD Radeon RX 7900 XTX"] {
        assert_eq!(saved(&bed, &format!("pin {words}")), "GPU-1111aaaa2222bbbb", "{words}");
    }
    check!(bed.see("devices"), ["gfx1100@03"]);
    assert_eq!(saved(&bed, "hide graphics,7900,xtx"), "0000:15:00.0, 0000:03:00.0");
    bed.clsteer("show xtx").expect(0);
    check!(bed.see("devices"), ["gfx1100@03"]);
}

#[test]
fn a_small_number_is_never_a_model() {
    let bed = kept_bed("xtx-raphael");
    assert_eq!(saved(&bed, "hide 0"), "0000:03:00.0");
    for number in ["7", "79"] {
        bed.clsteer(&format!("hide {number}")).expect(1).says(&["there is no device"]);
    }
}

#[test]
fn twins_are_all_named_and_so_is_each_driver_of_a_gpu() {
    assert_eq!(saved(&bed("two-xtx"), "hide xtx"), "0000:03:00.0, 0000:c3:00.0");
    let two_drivers = bed("clover-and-rocm");
    saved(&two_drivers, "pin 5700");
    assert_eq!(two_drivers.see("ids").as_array().unwrap().len(), 2);
    let no_addresses = bed("impossible-topology");
    saved(&no_addresses, "pin 7990");
    assert_eq!(no_addresses.see("devices").as_array().unwrap().len(), 2);
}

#[test]
fn several_models_are_listed_unless_whole_words_settle_it() {
    let machine =
        Machine::named("two-xtx").set("platform.0.device.0.board", "AMD Radeon RX 7900 XT");
    let bed = machine.bed();
    let both = "AMD Radeon RX 7900 XT, AMD Radeon RX 7900 XTX";
    bed.clsteer("hide 7900").expect(2).says(&["`7900` is part of several models' names", both]);
    bed.clsteer("hide amd").expect(2).says(&[both, "`vendor=amd` for all"]);
    assert_eq!(std::fs::read_to_string(bed.path("config.toml")).unwrap(), "");
    let (xt, xtx) = (saved(&bed, "hide 7900 xt"), saved(&bed, "hide xtx"));
    assert!(xt != xtx && !xt.contains(',') && !xtx.contains(','), "{xt} {xtx}");
}

#[test]
fn a_gpu_comes_before_a_cpu_and_needs_no_opencl_driver() {
    let ryzen = Machine::named("cpu-before-gpu");
    let with_cpu = ryzen.set("platform.0.device.0.name", "AMD Ryzen 480S").bed();
    assert_eq!(saved(&with_cpu, "hide 480"), "0000:09:00.0");
    assert!(saved(&with_cpu, "hide 480s").contains("ryzen"));
    saved(&with_cpu, "hide ryzen");
    check!(with_cpu.see("devices"), ["Ellesmere@09"]);
    let only_hip = Machine::named("xtx-raphael").without("platform").bed();
    assert_eq!(saved(&only_hip, "pin 7900"), "GPU-1111aaaa2222bbbb");
}
