//! Words of a model's name in the edits and in flags, and what the edits save for a GPU.

use super::other_apis::{FIRST, mixed};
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
    assert_eq!(saved(&bed, "hide graphics,7900,xtx"), "1002:164e, GPU-1111aaaa2222bbbb");
    bed.clsteer("show xtx").expect(0);
    check!(bed.see("devices"), ["gfx1100@03"]);
}

#[test]
fn a_small_number_is_never_a_model() {
    let bed = kept_bed("xtx-raphael");
    assert_eq!(saved(&bed, "hide 0"), "GPU-1111aaaa2222bbbb");
    for number in ["7", "79"] {
        bed.clsteer(&format!("hide {number}")).expect(1).says(&["there is no device"]);
    }
}

#[test]
fn twins_are_all_named_and_so_is_each_driver_of_a_gpu() {
    assert_eq!(saved(&bed("two-xtx"), "hide xtx"), "GPU-3333cccc4444dddd, GPU-1111aaaa2222bbbb");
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
    assert_eq!(saved(&with_cpu, "hide 480"), "1002:67df");
    assert!(saved(&with_cpu, "hide 480s").contains("ryzen"));
    saved(&with_cpu, "hide ryzen");
    check!(with_cpu.see("devices"), ["Ellesmere@09"]);
    let only_hip = Machine::named("xtx-raphael").without("platform").bed();
    assert_eq!(saved(&only_hip, "pin 7900"), "GPU-1111aaaa2222bbbb");
}

#[test]
fn a_hidden_gpu_stays_hidden_in_another_slot_and_a_new_card_in_its_slot_is_visible() {
    let before = kept_bed("xtx-raphael");
    let rule = format!("hide = '{}'", saved(&before, "hide 1"));
    let mut swapped = Machine::named("xtx-raphael");
    for (nth, bus) in [(0, "15"), (1, "16")] {
        let address = format!("0000:{bus}:00.0");
        swapped = swapped
            .set(&format!("kfd.{}.address", nth + 1), address.as_str())
            .set(&format!("pci.{nth}.address"), address.as_str())
            .set(&format!("platform.0.device.{nth}.topology"), &address[5..]);
    }
    check!(swapped.kept_bed().config(rule).see("devices"), ["gfx1100@15"]);
    assert_eq!(saved(&bed("mi300x-partitions"), "hide 1"), "0000:05:00.1 1002:74a1");
}

#[test]
fn hide_and_show_undo_each_other_even_where_the_file_has_an_address() {
    let text = |bed: &Bed| std::fs::read_to_string(bed.path("config.toml")).unwrap();
    for item in ["1002:164e", "15:00.0", "15:00.0 1002:164e"] {
        for (present, edit) in [("hide", "show"), ("show", "hide")] {
            let bed = kept_bed("xtx-raphael").config(format!("{present} = '{item}'"));
            bed.clsteer(&format!("{edit} 1")).expect(0);
            assert!(!text(&bed).contains(present), "{}", text(&bed));
        }
    }
}

#[test]
fn a_login_follows_a_hide_that_was_saved_by_uuid() {
    let bed = mixed(true);
    assert!(saved(&bed, "hide 3").contains("42424242"));
    bed.clsteer("env --login").expect(0).says(&[&format!("CUDA_VISIBLE_DEVICES={FIRST} export")]);
}

#[test]
fn flags_take_words_too() {
    let bed = kept_bed("xtx-raphael");
    for flags in ["--only 7900", "--only rx7900", "--hide graphics", "--hide gpu --show xtx"] {
        let output = bed.clsteer(&format!("run {flags} -- PROBE devices"));
        check!(output.expect(0).quiet().json(), ["gfx1100@03"]);
    }
    let output = bed.clsteer("run --only graphics,7900 -- PROBE devices");
    check!(output.expect(0).json(), ["gfx1036@15", "gfx1100@03"]);
    bed.clsteer("list --only 7900").expect(0);
    bed.clsteer("run --only 6800 -- true").expect(1).says(&["#6800"]);
    bed.clsteer("run --only integarted -- true").expect(2).says(&["`integrated`"]);
    bed.clsteer("run --hide radeon -- true").expect(2).says(&["--hide", "several models"]);
    bed.clsteer("env --only radeon").expect(2).says(&["HIP_VISIBLE_DEVICES=", "several models"]);
}

/// Whether `run` needs a probe for these flags. With an invalid timeout, none can start.
fn probes(bed: &Bed, flags: &str) -> bool {
    let mut command = bed.clsteer_line(&format!("run {flags} -- true"));
    command.env("CLSTEER_PROBE_TIMEOUT", "x").run().stderr.contains("CLSTEER_PROBE_TIMEOUT")
}

#[test]
fn no_driver_is_started_for_an_index_or_words_that_the_kernel_can_tell() {
    let desktop = Machine::named("raphael-xtx").without("environment");
    for flags in ["--only 0", "--only 1", "--hide 1", "--only 1,0", "--only 7900", "--hide 7900"] {
        assert!(!probes(&desktop.bed(), flags), "{flags}");
    }
    // If ROCm fails, the CPU is first. An old ROCm passes over a new chip, and a mask over any.
    assert!(probes(&desktop.bed().with(RealDriver::Pocl3), "--only 0"));
    assert!(probes(&desktop.clone().with_chip("03", "1002:7550", 120001).bed(), "--only 0"));
    assert!(probes(&desktop.bed().env("ROCR_VISIBLE_DEVICES", "0"), "--only 0"));
}

#[test]
fn an_index_under_run_names_the_device_that_list_numbers_so() {
    for file in std::fs::read_dir(repository().join("tests/machines")).unwrap() {
        let name = file.unwrap().path().file_stem().unwrap().to_str().unwrap().to_owned();
        let bed = kept_bed(&name);
        for index in 0..2 {
            // The library itself numbers the devices that the drivers list.
            let by_library =
                bed.probe_command("devices").env("CLSTEER_ONLY", index.to_string()).run();
            if !probes(&bed, &format!("--only {index}")) && by_library.stderr.is_empty() {
                let under_run = bed.clsteer(&format!("run --only {index} -- PROBE devices"));
                assert_eq!(under_run.stdout, by_library.stdout, "{name} {index}");
            }
        }
    }
}
