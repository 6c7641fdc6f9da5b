//! How drivers are found: `.icd` files as they really are, and each loader's own sources.

use std::os::unix::fs::symlink;

use crate::bed::*;

const STEERED: [&str; 2] = ["gfx1100@03", "gfx1036@15"];

/// The start of a 32-bit ELF library, which is as far as a 64-bit process reads.
pub fn write_32_bit_library(path: &std::path::Path) {
    write(path, [&b"\x7fELF\x01\x01\x01"[..], &[0; 9], b"\x03\0\x03\0\x01", &[0; 1000]].concat());
}

#[test]
fn exclusive_loading_reads_untidy_files() {
    let mut bed = kept_bed("xtx-raphael").mode(Mode::Exclusive);
    let path = bed.drivers[0].trim().to_owned();
    for text in ["@", "@\r\n", "\n\n  @  \n\n", "\u{feff}@\r\n", "# AMD\n@ # ROCm\n"] {
        bed.drivers[0] = text.replace('@', &path);
        check!(bed.see("devices"), STEERED);
    }
}

fn useless_files_are_passed_over(loader: Loader) {
    for mode in INSTALLED {
        let mut bed = kept_bed("xtx-raphael").under(loader, mode);
        write_32_bit_library(&bed.path("lib32/libamdocl32.so"));
        let thirty_two = bed.path("lib32/libamdocl32.so").display().to_string();
        bed.drivers.extend([
            "/missing/libx.so".into(),
            thirty_two,
            "libm.so.6".into(),
            library().display().to_string(),
        ]);
        if mode == Mode::Exclusive {
            bed.drivers.extend([String::new(), "\0\0".into(), loader.path()]);
        }
        check!(bed.see("devices"), STEERED);
    }
}

fn a_driver_that_both_load_is_listed_once(loader: Loader) {
    for mode in [Mode::First, Mode::Last] {
        let bed = kept_bed("xtx-raphael").under(loader, mode);
        let library = bed.drivers[0].trim().to_owned();
        check!(bed.env("CLSTEER_VENDORS", library).see("devices"), STEERED);
    }
}

fn our_drivers_and_the_loaders_share_one_view(loader: Loader) {
    let mut bed = bed("clover-and-rocm").under(loader, Mode::Last).config("hide = 'duplicate'");
    let clover = bed.drivers.remove(0);
    let bed = bed.env("CLSTEER_VENDORS", clover.trim());
    check!(bed.see("platforms reachable"), [[AMD], ["gfx1010:xnack-@0c"]]);
    check!(bed.config("only = 'driver=rocm'").see("reachable"), ["gfx1010:xnack-@0c"]);
}

for_each_loader!(
    useless_files_are_passed_over,
    a_driver_that_both_load_is_listed_once,
    our_drivers_and_the_loaders_share_one_view
);

#[test]
fn clsteer_vendors_is_a_list_of_directories_files_and_libraries() {
    let mut bed = bed("intel-and-nvidia").mode(Mode::Exclusive).with(RealDriver::Pocl3);
    let [intel, nvidia, _] = std::mem::take(&mut bed.drivers).try_into().unwrap();
    write(&bed.path("real/intel"), intel);
    write(&bed.path("some/notes.txt"), "not a driver");
    symlink("../real/intel", bed.path("some/link.icd")).unwrap();
    symlink("nowhere", bed.path("some/dangling.icd")).unwrap();
    bed.command("mkfifo").args(["some/fifo.icd", "fifo.so"]).run().expect(0);
    write(&bed.path("nvidia.icd"), nvidia);
    let bed = bed.env("CLSTEER_VENDORS", "some::missing:./fifo.so:nvidia.icd:libpocl.so.2");
    check!(bed.see("platforms"), ["NVIDIA CUDA", "Intel(R) OpenCL Graphics", POCL]);
}

#[test]
fn the_loaders_variable_can_name_our_file_or_our_library() {
    for ours in ["./clsteer.icd".into(), library()] {
        let bed = kept_bed("xtx-raphael").mode(Mode::Exclusive).env("OCL_ICD_VENDORS", ours);
        write(&bed.path("clsteer.icd"), library().to_str().unwrap());
        check!(bed.see("devices"), STEERED);
    }
}

#[test]
#[ignore = "needs conda-forge"]
fn without_layers_drivers_are_found_through_ocl_icd_filenames() {
    let mut bed = kept_bed("xtx-raphael").under(Loader::Nvidia, Mode::First);
    let driver = bed.drivers.remove(0);
    check!(bed.env("OCL_ICD_FILENAMES", driver.trim()).see("devices"), STEERED);
    let bed = kept_bed("xtx-raphael").under(Loader::Nvidia, Mode::Absent);
    check!(bed.env("OCL_ICD_FILENAMES", library()).see("devices"), STEERED);
}

#[test]
#[ignore = "needs conda-forge"]
fn without_layers_drivers_are_found_in_the_loaders_own_prefix() {
    let bed = kept_bed("xtx-raphael").under(Loader::OclIcd22, Mode::Last);
    // The copy's built-in directory is changed as conda changes it.
    let built_in = dependency("ocl-icd-2.2").canonicalize().unwrap().join("etc/OpenCL/vendors");
    let (old, new) = (built_in.to_str().unwrap().as_bytes(), b"/proc/self/cwd/OpenCL/vendors\0");
    let mut bytes = std::fs::read(Loader::OclIcd22.path()).unwrap();
    while let Some(start) = bytes.windows(old.len()).position(|window| window == old) {
        bytes[start..start + new.len()].copy_from_slice(new);
    }
    write(&bed.path("libOpenCL.so.1"), bytes);
    write(&bed.path("OpenCL/vendors/system/amd.icd"), &bed.drivers[0]);
    write(&bed.path("OpenCL/vendors/clsteer.icd"), library().to_str().unwrap());
    let mut probe = bed.command(built("examples/probe"));
    check!(
        probe
            .env_remove("OCL_ICD_VENDORS")
            .args(["./libOpenCL.so.1", "devices"])
            .run()
            .expect(0)
            .json(),
        STEERED
    );
}

#[test]
#[ignore = "needs conda-forge"]
fn a_driver_is_found_through_the_loaders_own_run_path() {
    for mode in INSTALLED {
        let mut bed = kept_bed("xtx-raphael").mode(mode);
        // That loader's run path is $ORIGIN/../../../lib, where the bed has its drivers.
        write(
            &bed.path("targets/x/lib/libOpenCL.so.1"),
            std::fs::read(Loader::Nvidia.path()).unwrap(),
        );
        bed.drivers = vec!["libamdocl64.so".into()];
        let mut probe = bed.command(built("examples/probe"));
        check!(
            probe
                .arg(bed.path("targets/x/lib/libOpenCL.so.1"))
                .arg("devices")
                .run()
                .expect(0)
                .json(),
            STEERED
        );
    }
}

#[test]
#[ignore = "needs conda-forge"]
fn a_platform_that_only_a_lenient_loader_lists_is_steered_too() {
    for mode in INSTALLED {
        let bed = Machine::named("xtx-raphael").faulty(0, "no-icd-extension").kept_bed();
        check!(bed.under(Loader::Nvidia, mode).see("devices"), STEERED);
    }
}

#[test]
#[ignore = "needs conda-forge"]
fn a_second_loader_is_followed_to_the_directory_that_the_host_has_set_since() {
    let mut bed = bed("clover-and-rocm").config("only = 'driver=rocm'");
    let clover = bed.drivers.remove(0);
    write_in_order(&bed.path("later"), &[library().display().to_string(), clover]);
    let seen = bed.see(&format!(
        "devices set:OCL_ICD_VENDORS=later/ open:{} platforms devices",
        Loader::Nvidia.path()
    ));
    check!(seen, [["gfx1010:xnack-@0c"], ["Clover"], []]);
}
