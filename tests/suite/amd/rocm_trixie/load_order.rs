//! A plain `install` gets us loaded before ROCr initialises, under a loader that starts each driver as it reads its file.
//!
//! Khronos' loader is no package here, so `CLSTEER_TEST_LOADER` puts it in place of the system's.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::doctor_fix::{IS_UNCHANGED, on_host};
use crate::amd::{IGPU, XTX, findings};
use crate::bed::*;

const VENDORS: &str = "/etc/OpenCL/vendors";

/// Makes a test of a function for each loader that reads the system's vendor directory.
macro_rules! for_each_systems_loader {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn debian() { super::$test(super::Loader::Debian) }
            #[test]
            #[ignore = "needs conda-forge"]
            fn nvidia() { super::$test(super::Loader::Nvidia) }
        }
    )*};
}

for_each_systems_loader!(
    install_fixes_the_load_order_and_leaves_amds_file_alone,
    doctor_notices_a_driver_that_now_loads_first,
    on_tmpfs_an_upgrade_undoes_it_and_install_redoes_it,
    on_overlayfs_amds_file_of_the_lower_layer_is_overtaken,
);

for_each_loader!(our_second_name_doubles_no_driver);

/// The overridden desktop, where programs and `doctor` find this loader.
fn desktop_under(loader: Loader) -> Bed {
    let bed = amd(Runtime::Trixie, "raphael-xtx").with_own_system().under(loader, Mode::Absent);
    if !Path::new(&loader.path()).is_absolute() {
        return bed;
    }
    symlink(loader.path(), bed.path("libOpenCL.so.1")).unwrap();
    let directory = bed.path("");
    bed.env("LD_LIBRARY_PATH", directory)
}

fn vendors_of(bed: &Bed) -> PathBuf {
    bed.path(&format!("system{VENDORS}"))
}

fn listing(directory: &Path) -> Vec<PathBuf> {
    directory.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// Renames the other file of the directory until it is listed before `clsteer.icd`.
fn put_amds_file_first(vendors: &Path) {
    let ours = vendors.join("clsteer.icd");
    // This is for a file system that lists the oldest entry first.
    fs::rename(&ours, vendors.join("away")).unwrap();
    fs::rename(vendors.join("away"), &ours).unwrap();
    let is_first = (0..100_000).any(|nth| {
        let [first, second] = listing(vendors).try_into().unwrap();
        if first == ours {
            fs::rename(second, vendors.join(format!("amdocl64_{nth}.icd"))).unwrap();
        }
        first != ours
    });
    assert!(is_first);
}

fn install_fixes_the_load_order_and_leaves_amds_file_alone(loader: Loader) {
    let bed = desktop_under(loader);
    let vendors = vendors_of(&bed);
    write(&vendors.join("clsteer.icd"), format!("{}\n", library().display()));
    put_amds_file_first(&vendors);
    // An iGPU that could not keep its native ISA is hidden.
    check!(bed.see("targets"), if loader.is_ocl_icd() { &[XTX, IGPU][..] } else { &[XTX] });
    fs::remove_file(vendors.join("clsteer.icd")).unwrap();
    let [amds_file] = listing(&vendors).try_into().unwrap();
    on_host(&bed, "cp -a system before");

    bed.clsteer("install").expect(0).quiet();
    assert!(amds_file.is_file());
    check!(bed.see("platforms devices targets"), [[AMD], [XTX, IGPU], [XTX, IGPU]]);
    assert!(!bed.clsteer("doctor --json").stdout.contains("too-late"));
    bed.clsteer("install").expect(0).says(&["Nothing to do"]);
    let bed = bed.env("CLSTEER_SKIP_GPUS", "integrated");
    check!(bed.see("targets hip"), [[XTX], [XTX]]);

    bed.clsteer("uninstall").expect(0);
    on_host(&bed, IS_UNCHANGED);
}

/// An installation that was made before AMD's driver came.
fn overtaken(loader: Loader) -> Bed {
    let bed = desktop_under(loader);
    let vendors = vendors_of(&bed);
    let [amds_file] = listing(&vendors).try_into().unwrap();
    fs::rename(&amds_file, bed.path("away")).unwrap();
    bed.clsteer("install").expect(0);
    fs::rename(bed.path("away"), &amds_file).unwrap();
    put_amds_file_first(&vendors);
    bed
}

fn our_second_name_doubles_no_driver(loader: Loader) {
    let bed = overtaken(loader).env("OCL_ICD_VENDORS", format!("{VENDORS}/"));
    bed.clsteer("install --verbose").expect(0).says(&["clsteer-early-"]);
    // This loader needs an empty platform of ours, and lists it for each of our names.
    let empty = vec!["clsteer (no devices)"; if loader == Loader::OclIcd22 { 2 } else { 0 }];
    let platforms = [vec![AMD], empty].concat();
    check!(bed.see("platforms devices"), [platforms, [XTX, IGPU]]);
    bed.clsteer("install --exclusive").expect(0);
    check!(bed.see("platforms devices"), [[AMD], [XTX, IGPU]]);
}

fn doctor_notices_a_driver_that_now_loads_first(loader: Loader) {
    // Even with no override, as `skip-gpus` or a later override would then do nothing.
    let bed = overtaken(loader).unset("HSA_OVERRIDE_GFX_VERSION");
    assert_eq!(findings(&bed, i32::from(!loader.is_ocl_icd()))[0], "too-late");
    bed.clsteer("doctor --fix --yes").says(&["have loaders read clsteer before"]);
    let bed = bed.env("HSA_OVERRIDE_GFX_VERSION", "11.0.0").env("CLSTEER_SHOW", "integrated");
    check!(bed.see("targets"), [XTX, IGPU]);
    assert!(!bed.clsteer("doctor --json").stdout.contains("too-late"));
}

fn on_tmpfs_an_upgrade_undoes_it_and_install_redoes_it(loader: Loader) {
    let (bed, tmpfs) = (desktop_under(loader), tempfile::tempdir_in("/dev/shm").unwrap());
    let [original] = listing(&vendors_of(&bed)).try_into().unwrap();
    let bed = bed.with_mounts(vec![(tmpfs.path().into(), VENDORS.into())]);
    let amds_file = tmpfs.path().join("amdocl64.icd");
    fs::copy(&original, &amds_file).unwrap();
    bed.clsteer("install").expect(0);
    for _ in 0..2 {
        fs::remove_file(&amds_file).unwrap();
        fs::copy(&original, &amds_file).unwrap();
        bed.clsteer("install").expect(0).quiet();
        check!(bed.see("targets"), [XTX, IGPU]);
        assert!(amds_file.is_file());
    }
    bed.clsteer("uninstall").expect(0);
    assert_eq!(listing(tmpfs.path()), [amds_file]);
}

/// As in a container whose image brings the driver. The mount lasts for one shell.
fn on_overlayfs_amds_file_of_the_lower_layer_is_overtaken(loader: Loader) {
    let bed = desktop_under(loader).with_daemons();
    let script = format!(
        "mkdir /tmp/upper /tmp/work
         mount -t overlay -o userxattr,lowerdir={VENDORS},upperdir=/tmp/upper,workdir=/tmp/work \
               overlay {VENDORS}
         before=$(grep -r . {VENDORS})
         \"$0\" install >/dev/null
         \"$1\" \"$2\" platforms targets
         HIP_VISIBLE_DEVICES=1 \"$0\" doctor >/dev/null
         \"$0\" uninstall >/dev/null
         test \"$before\" = \"$(grep -r . {VENDORS})\""
    );
    let mut shell = bed.command("sh");
    shell.args(["-ec", &script]).args([built("clsteer"), built("examples/probe")]);
    check!(shell.arg(loader.path()).run().expect(0).quiet().json(), [[AMD], [XTX, IGPU]]);
}

#[test]
#[ignore = "needs conda-forge"]
fn a_pinned_gpu_that_is_left_with_incompatible_code_gets_one_warning_with_the_fix() {
    let bed = amd(Runtime::Trixie, "raphael-xtx").under(Loader::Nvidia, Mode::Last);
    let bed = bed.config("only = 'integrated'").executing();
    let fix = format!("OCL_ICD_FILENAMES={}", bed.library.display());
    let output = bed.probe("devices targets").warns(&["cannot run the code", &fix]);
    assert_eq!(output.stderr.lines().count(), 1, "{}", output.stderr);

    let library = bed.library.clone();
    check!(bed.env("OCL_ICD_FILENAMES", library).see("targets saxpy"), [[IGPU], ALL_RIGHT]);
}
