//! The `clsteer` command on AMD's runtime.

use std::process::Command;

use super::{IGPU, XTX, desktop, findings};
use crate::bed::*;
use crate::names::each;

for_each_runtime!(
    list_says_what_each_gpu_is,
    a_report_replays_and_the_fake_driver_then_answers_as_the_runtime,
    run_steers_with_nothing_installed,
    install_steers_the_system_and_uninstall_restores_it,
);

fn list_says_what_each_gpu_is(runtime: Runtime) {
    desktop(runtime).clsteer("list --hide igpu").expect(0).quiet().says(&[
        "0 AMD Radeon RX 7900 XTX gfx1100 dGPU 24G 0000:03:00.0 0.0 rocm 0",
        "1 AMD Radeon Graphics gfx1036 iGPU",
        "0000:15:00.0 - rocm -",
        "hidden by hide `integrated` (--hide)",
    ]);
}

fn a_report_replays_and_the_fake_driver_then_answers_as_the_runtime(runtime: Runtime) {
    let bed = desktop(runtime);
    let report = bed.clsteer("report --keep-ids").expect(0).quiet().stdout;
    let elsewhere = Machine::default().bed();
    write(&elsewhere.path("report.toml"), &report);
    assert_eq!(
        elsewhere.clsteer("list --json --machine report.toml").expect(0).json(),
        bed.clsteer("list --json").expect(0).json()
    );
    let (fake, real) = (Machine(report.parse().unwrap()).bed().see("details"), bed.see("details"));
    for field in ["name", "board", "driver_version", "gfxip", "compute_units", "topology", "uuid"] {
        assert_eq!(each(&fake, field), each(&real, field));
    }
}

fn run_steers_with_nothing_installed(runtime: Runtime) {
    let bed = desktop(runtime).with_own_system();
    check!(bed.clsteer("run --hide igpu -- PROBE reachable").expect(0).quiet().json(), [XTX]);
}

fn install_steers_the_system_and_uninstall_restores_it(runtime: Runtime) {
    for (install, is_exclusive) in [("install", false), ("install --exclusive", true)] {
        let bed = desktop(runtime).with_own_system();
        let on_host = |line: &str| {
            Command::new("sh").args(["-c", line]).current_dir(bed.path("")).run().expect(0)
        };
        on_host("cp -a system before");
        check!(bed.see("devices"), [IGPU, XTX]);

        bed.clsteer(install).expect(0);
        assert!(bed.path("system/usr/local/lib/clsteer/libclsteer.so").exists());
        let mut vendor_files = bed.path("system/etc/OpenCL/vendors").read_dir().unwrap();
        let is_diverted =
            vendor_files.any(|file| file.unwrap().path().extension().unwrap() == "clsteer-off");
        assert_eq!(is_diverted, is_exclusive);
        check!(bed.see("platforms devices"), [[AMD], [XTX, IGPU]]);
        bed.clsteer("hide --system integrated").expect(0);
        check!(bed.see("reachable"), [XTX]);
        check!(findings(&bed, 0), []);

        bed.clsteer("uninstall").expect(0);
        check!(bed.see("devices"), [IGPU, XTX]);
        // Only the rule that we added is left.
        on_host("cd system/etc && rm clsteer/config.toml && rmdir clsteer");
        on_host("diff --recursive --no-dereference before system");
    }
}
