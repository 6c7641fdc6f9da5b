//! The other loaders, and other builds of the runtime, from outside the root.

use crate::amd::got::assert_is_hooked;
use crate::amd::steering::steers_the_desktop;
use crate::amd::{IGPU, XTX};
use crate::bed::*;

for_each_loader!(every_loader_steers_amds_runtime, we_load_before_rocr_or_say_how_to);

fn overridden_desktop() -> Bed {
    amd(Runtime::Trixie, "raphael-xtx")
}

fn every_loader_steers_amds_runtime(loader: Loader) {
    for mode in INSTALLED {
        steers_the_desktop(Runtime::Trixie, loader, mode);
    }
}

fn we_load_before_rocr_or_say_how_to(loader: Loader) {
    for mode in [Mode::First, Mode::Exclusive] {
        check!(overridden_desktop().under(loader, mode).see("targets"), [XTX, IGPU]);
    }
    let bed = overridden_desktop().under(loader, Mode::Last);
    if loader.is_ocl_icd() {
        return check!(bed.see("targets"), [XTX, IGPU]);
    }
    check!(bed.see("devices targets"), [[XTX], [XTX]]);
    let bed = bed.env("CLSTEER_LOG", "info");
    bed.probe("devices").says(&["keeps the override", "clsteer install"]);

    // `doctor` asks the loader that programs would find.
    std::os::unix::fs::symlink(loader.path(), bed.path("libOpenCL.so.1")).unwrap();
    let directory = bed.path("");
    let bed = bed.unset("CLSTEER_LOG").env("LD_LIBRARY_PATH", directory);
    // HIP gets only the card, so that OpenCL alone is at issue.
    let bed = bed.env("HIP_VISIBLE_DEVICES", "1");
    bed.clsteer("doctor").expect(1).says(&["To fix the load order", "clsteer install"]);
    check!(bed.clsteer("run -- PROBE targets").expect(0).quiet().json(), [XTX, IGPU]);
    bed.mode(Mode::Exclusive).clsteer("doctor").expect(0);
}

/// The fake of Khronos' loader cannot build a kernel, so this goes by the log.
#[test]
fn a_loader_that_starts_drivers_one_by_one_needs_us_first() {
    let log = |mode, devices: &[&str]| {
        let bed = overridden_desktop().under(Loader::Later, mode).env("CLSTEER_LOG", "info");
        let output = bed.probe("devices");
        check!(output.json(), devices);
        output
    };
    log(Mode::Last, &[XTX]).says(&["keeps the override", "clsteer install"]);
    for mode in [Mode::First, Mode::Exclusive] {
        log(mode, &[XTX, IGPU]).says(&["exempt from the override: compiled as gfx1036"]);
    }
}

/// The older has a separate libhsakmt and no per-node overrides; the newer is the reverse.
#[test]
#[ignore = "needs conda-forge"]
fn conda_forges_builds_of_the_runtime_are_hooked() {
    for version in ["6.0.2", "6.3.3"] {
        let library = dependency(&format!("rocr-{version}/lib/libhsa-runtime64.so.1"));
        assert_is_hooked(overridden_desktop(), &library);
    }
}

#[test]
fn a_library_that_only_has_the_runtimes_name_is_left_alone() {
    let decoy = compiled("decoy_runtime.c", "libhsa-runtime64-decoy.so", &["-shared"]);
    let bed = overridden_desktop().env("CLSTEER_LOG", "info");
    let output = bed.probe(&format!("load:{} targets", decoy.display()));
    let output = output.says(&["libhsa-runtime64-decoy.so: left alone"]);
    check!(output.json(), [[XTX, IGPU], "11.0.0"]);
}
