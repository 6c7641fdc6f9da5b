//! A system's installation that is damaged, or lies in an unusual place.

use super::doctor_fix::on_host;
use crate::amd::{XTX, desktop, findings};
use crate::bed::*;

const LIBRARY: &str = "system/usr/local/lib/clsteer/libclsteer.so";

fn exclusive_installation() -> Bed {
    let bed =
        amd(Runtime::Trixie, "xtx-raphael").unset("HSA_OVERRIDE_GFX_VERSION").with_own_system();
    bed.clsteer("install --exclusive").expect(0);
    bed
}

#[test]
fn a_library_that_does_not_load_is_a_problem_that_doctor_fixes() {
    let bed = exclusive_installation();
    on_host(&bed, &format!("truncate --size=100 {LIBRARY}"));
    check!(bed.probe("devices").json(), []);
    check!(findings(&bed, 1), ["broken-install"]);
    bed.clsteer("doctor --fix --yes").expect(0).says(&["no driver is loaded"]);
    check!(bed.see("targets")[0], XTX);
}

#[test]
fn a_library_that_only_root_may_read_is_a_problem_for_root_too() {
    let bed = exclusive_installation();
    for (path, mode) in
        [(LIBRARY, 644), ("system/usr/local/lib/clsteer", 755), ("system/etc/clsteer/vendors", 755)]
    {
        on_host(&bed, &format!("chmod go= {path}"));
        check!(findings(&bed, 1), ["unreadable-install"]);
        bed.clsteer("doctor --fix --yes").expect(0).says(&["no driver is loaded"]);
        on_host(&bed, &format!("test $(stat --format=%a {path}) = {mode}"));
    }
}

#[test]
fn uninstall_completes_where_our_directory_is_a_mount_point() {
    let bed = desktop(Runtime::Trixie).with_own_system();
    on_host(&bed, "mkdir volume system/etc/clsteer; cp -a system before");
    let volume = bed.path("volume");
    let bed = bed.with_mounts(vec![(volume, "/etc/clsteer".into())]);
    bed.clsteer("install --exclusive").expect(0);
    for _ in 0..2 {
        bed.clsteer("uninstall").expect(0).quiet();
    }
    on_host(&bed, "rmdir volume");
    on_host(&bed, super::doctor_fix::IS_UNCHANGED);
}

#[test]
fn install_prints_what_is_steered_and_the_next_command() {
    let bed = desktop(Runtime::Trixie).with_own_system();
    assert_eq!(
        bed.clsteer("install").expect(0).stdout,
        "Done: clsteer is installed.
  OpenCL                     steered from each program's next start
  HIP, CUDA, Vulkan compute  steered from the next login
  OpenGL                     steered only under `clsteer run`
Next, check the result: clsteer doctor
"
    );
    assert_eq!(
        bed.clsteer("install --exclusive --apis opencl").expect(0).stdout,
        "Done: clsteer is installed.
  OpenCL                     steered from each program's next start
/etc/OpenCL/vendors/amdocl64.icd is diverted; `uninstall` restores it.
Next, check the result: clsteer doctor
"
    );
    assert_eq!(bed.clsteer("uninstall").expect(0).stdout, "Done: clsteer is not installed.\n");
}
