//! `-a` for CUDA, Vulkan and OpenGL, and in the commands. `amd/hip.rs` has HIP.

use std::fs;

use crate::bed::*;
use crate::names::each;

pub const FIRST: &str = "GPU-41414141-4141-4141-4141-414141414141";
pub const SECOND: &str = "GPU-42424242-4242-4242-4242-424242424242";

/// The desktop with two NVIDIA cards more, for which there is no OpenCL driver.
pub fn mixed_machine(kernel_tells_uuids: bool) -> Machine {
    let mut machine = Machine::named("xtx-raphael").without("environment");
    machine = machine.set("nvidia", toml::Value::Array(Vec::new()));
    for (bus, uuid) in [("41", FIRST), ("42", SECOND)] {
        let address = format!("address = '0000:{bus}:00.0'\n");
        let card = format!("{address}id = '10de:2330'\nkernel_driver = 'nvidia'");
        machine.list("pci").push(card.parse::<toml::Table>().unwrap().into());
        let uuid = if kernel_tells_uuids { format!("uuid = '{}'", &uuid[4..]) } else { "".into() };
        machine.list("nvidia").push((address + &uuid).parse::<toml::Table>().unwrap().into());
    }
    machine
}

pub fn mixed(kernel_tells_uuids: bool) -> Bed {
    mixed_machine(kernel_tells_uuids).bed().env("CLSTEER_LOCKS", "locks")
}

pub(super) fn with_cuda(bed: Bed) -> Bed {
    let driver = compiled("cuda_driver.c", "cuda-fake.so", &["-shared"]);
    fs::copy(driver, bed.path("libcuda.so.1")).unwrap();
    let directory = bed.path("");
    bed.env("LD_LIBRARY_PATH", directory)
}

/// The value that a program under these flags has for a variable.
#[track_caller]
fn under(bed: &Bed, flags: &str, name: &str) -> Option<String> {
    let output = bed.clsteer(&format!("run {flags} -- env")).expect(0).stdout;
    output.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
}

#[track_caller]
fn of_cuda(bed: &Bed, flags: &str) -> String {
    under(bed, flags, "CUDA_VISIBLE_DEVICES").unwrap()
}

#[test]
fn cuda_gets_uuids_where_it_would_not_get_its_plan_anyway() {
    let bed = mixed(true);
    for flags in
        ["--names keep", "--hide igpu", "--only vendor=nvidia", "--apis opencl --only 03:00.0"]
    {
        assert_eq!(under(&bed, flags, "CUDA_VISIBLE_DEVICES"), None, "{flags}");
    }
    assert_eq!(of_cuda(&bed, "--only 03:00.0"), "");
    assert_eq!(of_cuda(&bed, "--order 41:00.0"), format!("{FIRST},{SECOND}"));
    assert_eq!(of_cuda(&bed, "-a"), format!("{FIRST},{SECOND}"));
    assert_eq!(of_cuda(&bed, "-a --order 42:00.0"), format!("{SECOND},{FIRST}"));
    assert_eq!(of_cuda(&bed, "--apis cuda --hide GPU-4141"), SECOND);
    assert_eq!(of_cuda(&bed, "-a --only vendor=amd"), "");
    assert_eq!(of_cuda(&bed, "-a --only 3"), SECOND);
    assert_eq!(of_cuda(&bed, "-a --hide driver=nvidia,duplicate"), format!("{FIRST},{SECOND}"));
}

#[test]
fn an_inherited_list_bounds_cuda_and_its_indexes_are_never_guessed() {
    let inheriting = |list| mixed(true).env("CUDA_VISIBLE_DEVICES", list);
    assert_eq!(of_cuda(&inheriting("GPU-42,GPU-41"), "-a"), "GPU-42,GPU-41");
    assert_eq!(of_cuda(&inheriting("GPU-42,GPU-41"), "--only gpu"), format!("{FIRST},{SECOND}"));
    inheriting("GPU-42").clsteer("run --only 41:00.0 -- true").expect(1);
    // The driver's first GPU is the one at the second address.
    assert_eq!(of_cuda(&with_cuda(inheriting("0")), "--only 42:00.0"), "0");
    assert_eq!(of_cuda(&with_cuda(inheriting("0")), "--hide 42:00.0"), "");
    let by_address = inheriting("0,1").env("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
    assert_eq!(of_cuda(&by_address, "--hide 42:00.0"), FIRST);
    assert_eq!(of_cuda(&with_cuda(inheriting("MIG-1234")), "--only gpu"), "MIG-1234");
}

#[test]
fn with_no_uuid_from_the_kernel_the_driver_is_asked_or_run_refuses() {
    assert_eq!(of_cuda(&with_cuda(mixed(false)), "-a --only GPU-4242"), SECOND);
    // A library that is not CUDA's keeps a real one on this machine out of the test.
    let bed = with_cuda(mixed(false));
    fs::copy(library(), bed.path("libcuda.so.1")).unwrap();
    bed.clsteer("run -a -- touch started").expect(1).says(&["cannot steer CUDA"]);
    assert!(!bed.path("started").exists());
    bed.clsteer("env -a").expect(1).says(&["export CUDA_VISIBLE_DEVICES=''"]);
    assert_eq!(of_cuda(&bed, "-a --only vendor=amd"), "");
    bed.clsteer("env -a --only 2,3").expect(1).says(&["CLSTEER_ONLY='0000:41:00.0,0000:42:00.0'"]);
    assert_eq!(of_cuda(&real(RealDriver::Pocl3), "-a --only cpu"), "");
}

#[test]
fn run_and_leases_start_no_opencl_driver_unless_a_rule_needs_one() {
    let bed = Machine::named("two-xtx").faulty(0, "hangs").bed().env("CLSTEER_LOCKS", "locks");
    let bed = bed.env("CLSTEER_PROBE_TIMEOUT", "400");
    let line = "run -a --only gfx1100 --lease -- CLSTEER run --lease --no-wait -- true";
    bed.clsteer(line).expect(0).quiet();
    let bed = bed.env("CLSTEER_PROBE_TIMEOUT", "0.2");
    bed.clsteer("run -a --only min-memory=99G -- true").expect(1).says(&["no answer in"]);
}

#[test]
fn nvidias_gpus_are_steered_before_their_device_files_exist_unless_in_a_container() {
    let machine = mixed_machine(true).set("nvidia.0.access", "missing");
    let bed = machine.set("nvidia.1.access", "missing").bed().env("CLSTEER_LOCKS", "locks");
    bed.clsteer("list").expect(0).says(&["was not given it"]);
    write(&bed.path("dev/kmsg"), "");
    assert!(!bed.clsteer("list").expect(0).stdout.contains("was not given it"));
    for flags in ["--hide 41:00.0", "--only 42:00.0", "--lease --only 42:00.0"] {
        assert_eq!(of_cuda(&bed, flags), SECOND, "{flags}");
    }
}

#[test]
fn a_lease_binds_cuda_and_excludes_other_jobs() {
    let bed = mixed(true);
    let inner =
        "env -u CLSTEER_LEASE -u CLSTEER_LEASE_IDS -u CLSTEER_ONLY -u CUDA_VISIBLE_DEVICES CLSTEER";
    let first = "-a --only vendor=nvidia --lease";
    assert_eq!(of_cuda(&bed, first), FIRST);
    assert_eq!(of_cuda(&bed, &format!("{first} -- {inner} run {first}")), SECOND);
    bed.clsteer(&format!("run {first} -- {inner} list")).expect(0).says(&["leased by"]);
}

#[test]
fn list_shows_each_apis_index_side_by_side() {
    let bed = mixed(true);
    bed.clsteer("list -a --hide integrated,41:00.0").expect(0).quiet().says(&[
        "PCI OPENCL HIP CUDA",
        "0000:03:00.0 0.0 rocm 0 -",
        "OpenGL prefers it under `clsteer run` by hand: ROCR_VISIBLE_DEVICES=0",
        "0000:42:00.0 - - 0",
        "by hand: CUDA_VISIBLE_DEVICES=GPU-42424242",
    ]);
    let listed = bed.clsteer("list --apis cuda --json").expect(0).json();
    check!(
        each(&listed["gpus"], "positions"),
        [
            {"opencl": 0, "cuda": null},
            {"opencl": null, "cuda": 0},
            {"opencl": null, "cuda": 1},
            {"opencl": 1, "cuda": null}
        ]
    );
}

#[test]
fn an_unknown_api_is_a_clear_error_everywhere() {
    let bed = mixed(true);
    for line in ["run --apis cdua -- true", "pin --apis cdua gpu", "install --root . --apis cdua"] {
        bed.clsteer(line).expect(2).says(&["unknown API `cdua`", "did you mean `cuda`?"]);
    }
    bed.config("apis = 'metal'").probe("devices").warns(&["config.toml:1: ", "hip, cuda"]);
}

#[test]
fn pin_and_hide_save_the_apis() {
    let bed = mixed(true).config("# mine\n");
    let saved = || fs::read_to_string(bed.path("config.toml")).unwrap();
    bed.clsteer("pin -a 3").expect(0);
    assert_eq!(
        saved(),
        "# mine\nonly = [\"GPU-42424242424242424242424242424242\"]\napis = [\"all\"]\n"
    );
    assert_eq!(of_cuda(&bed, "--names keep"), SECOND);
    bed.clsteer("hide --apis hip,cuda igpu").expect(0);
    assert!(saved().contains("apis = [\"hip\", \"cuda\"]"));
}

#[test]
fn graphics_variables_follow_a_rule_and_never_replace_the_users() {
    let (bed, mesa, glx) = (mixed(true), "DRI_PRIME", "__GLX_VENDOR_LIBRARY_NAME");
    assert_eq!(under(&bed, "-a", mesa), None);
    assert_eq!(under(&bed, "--apis hip --only igpu", mesa), None);
    assert_eq!(under(&bed, "-a --only igpu", mesa).unwrap(), "pci-0000_15_00_0");
    assert_eq!(under(&bed, "-a --only vendor=nvidia", glx).unwrap(), "nvidia");
    let nested = "-a --order vendor=nvidia -- CLSTEER run --only igpu";
    assert_eq!(under(&bed, nested, glx), None);
    assert_eq!(under(&bed, nested, mesa).unwrap(), "pci-0000_15_00_0");
    let bed = bed.env(mesa, "1");
    assert_eq!(under(&bed, "-a --only igpu", mesa).unwrap(), "1");
    assert_eq!(under(&bed, "-a --only vendor=nvidia", glx), None);
    // An Instinct card cannot draw.
    assert_eq!(under(&crate::bed::bed("four-mi210"), "-a --only 43:00.0", mesa), None);
}

#[test]
fn cudas_mask_excludes_only_nvidias_gpus_from_vulkan_and_its_driver_says_which() {
    let bed = with_cuda(mixed(true).env("CUDA_VISIBLE_DEVICES", "0"));
    assert_eq!(under(&bed, "-a", "CLSTEER_VULKAN_MASKED").unwrap(), "0000:41:00.0");
    assert_eq!(under(&bed, "--names keep", "CLSTEER_VULKAN_MASKED").unwrap(), "0000:41:00.0");
    assert_eq!(under(&bed, "--apis cuda", "CLSTEER_VULKAN_MASKED"), None);
}
