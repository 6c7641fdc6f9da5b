//! Loaders that are linked into a program, or into one of its libraries.

use std::path::PathBuf;

use crate::bed::*;

fn large_program() -> PathBuf {
    let loader = repository().join("tests/hosts/later_loader.c");
    compiled("large_program.c", "large_program", &[loader.to_str().unwrap()])
}

/// Runs it with the bed's vendor directory in the place of the system's. Gives its number of GPUs,
/// and its peak memory in KiB.
fn gpus_and_memory(bed: &Bed) -> (usize, usize) {
    let mut sandbox = bed.command("bwrap");
    sandbox.env_remove("OCL_ICD_VENDORS").args([
        "--unshare-user",
        "--dev-bind",
        "/",
        "/",
        "--bind",
    ]);
    sandbox.arg(bed.path("vendors")).arg("/etc/OpenCL/vendors").arg(large_program());
    let output = sandbox.run().expect(0).stdout;
    let first_number = |text: &str| text.split_whitespace().next().unwrap().parse().unwrap();
    (first_number(&output), first_number(output.split_once("VmHWM:").unwrap().1))
}

#[test]
fn a_large_programs_strings_are_not_read_and_do_not_open_its_pin() {
    let desktop = || kept_bed("xtx-raphael").config("only = 'dgpu'");
    let (gpus, bare_memory) = gpus_and_memory(&desktop().mode(Mode::Absent));
    assert_eq!(gpus, 2);
    for mode in [Mode::First, Mode::Last] {
        let (gpus, memory) = gpus_and_memory(&desktop().mode(mode));
        assert_eq!(gpus, 1, "{mode:?}");
        assert!(memory < bare_memory + 16 * 1024, "{memory} KiB against {bare_memory}");
    }
}

#[test]
fn a_stray_name_of_the_layers_variable_does_not_open_a_pin_on_an_icd_2_driver() {
    // A table that has only tags cannot be hooked before the loader comes, so the pin closes.
    for (table, slots, gpus_if_we_are_first) in
        [("icd2-with-functions", 149, 1), ("icd2-with-functions", 152, 1), ("icd2", 32, 0)]
    {
        let machine = Machine::named("xtx-raphael")
            .set("platform.0.version", "OpenCL 3.0")
            .set("platform.0.fake.table", table)
            .set("platform.0.fake.slots", slots);
        let gpus = |mode| gpus_and_memory(&machine.kept_bed().config("only = 'dgpu'").mode(mode)).0;
        let seen = [Mode::Absent, Mode::First, Mode::Last].map(gpus);
        assert_eq!(seen, [2, gpus_if_we_are_first, 1], "{table} {slots}");
    }
}

/// Under another file name, a real loader is one that is linked into a library.
fn a_loader_inside_a_library_is_recognised_and_steered_as_it_is_alone(loader: Loader) {
    for mode in INSTALLED {
        let bed = kept_bed("intel-and-nvidia").under(loader, mode).config("only = '81:00.0'");
        let file = match loader {
            Loader::Debian => {
                format!("/usr/lib/{}-linux-gnu/libOpenCL.so.1", std::env::consts::ARCH)
            }
            _ => loader.path(),
        };
        std::fs::copy(file, bed.path("libplug-in.so")).unwrap();
        let steps = "environment platforms devices environment";
        let mut probe = bed.probe_command(&format!("open:./libplug-in.so {steps}"));
        let output = probe.env("CLSTEER_LOG", "debug").run().expect(0);
        let (seen, alone) = (output.json(), bed.see(steps));
        assert_eq!([&seen[1], &seen[2], &seen[3]], [&alone[1], &alone[2], &seen[0]], "{mode:?}");
        let kind = if loader.is_ocl_icd() { "ocl-icd" } else { "Khronos' or a copy of that" };
        let layers = loader.has_layers();
        output.says(&[&format!(
            "{kind}, by what it asked for, as it is linked in; layers: {layers}"
        )]);
    }
}

for_each_loader!(a_loader_inside_a_library_is_recognised_and_steered_as_it_is_alone);
