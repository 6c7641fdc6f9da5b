//! `doctor --fix` as root, in a throwaway system.

use std::process::Command;

use crate::amd::desktops::{RAPHAEL, RX_7900, desktop_of};
use crate::amd::{XTX, findings};
use crate::bed::*;

/// Two fake drivers for one card, of which the second aborts beside the first.
fn with_clashing_driver() -> Bed {
    let bed = Machine::default().on(Runtime::Trixie).with_own_system();
    on_host(&bed, "rm system/etc/OpenCL/vendors/*");
    for (file, platform) in [
        ("libamdocl64.so", format!("name = '{AMD}'\nsuffix = 'AMD'")),
        ("libRusticlOpenCL.so.1", "name = 'rusticl'\nfake.crashes_beside = 'libamdocl64'".into()),
    ] {
        std::fs::copy(built("examples/libfake_driver.so"), bed.path(file)).unwrap();
        let spec = format!(
            "[[platform]]\nversion = 'OpenCL 3.0'\n{platform}\n\
             [[platform.device]]\nname = 'gfx1100'\nvendor_id = 0x1002\npci_bus_info = '0000:03:00.0'\ntopology = '03:00.0'"
        );
        write(&bed.path(&format!("{file}.toml")), spec);
        let registration = bed.path(&format!("system/etc/OpenCL/vendors/{file}.icd"));
        write(&registration, format!("{}\n", bed.path(file).display()));
    }
    on_host(&bed, "cp -a system before");
    bed
}

#[track_caller]
pub fn on_host(bed: &Bed, line: &str) {
    Command::new("sh").args(["-ec", line]).current_dir(bed.path("")).run().expect(0);
}

pub const IS_UNCHANGED: &str = "diff --recursive --no-dereference before system";

#[test]
fn of_two_drivers_that_clash_one_is_skipped_and_that_can_be_undone() {
    let bed = with_clashing_driver();
    bed.clsteer("list").expect(0).says(&["fail in one process"]);
    bed.clsteer("doctor --fix --dry-run").expect(1).says(&["+ skip-drivers = [\"rusticl\"]"]);
    bed.clsteer("doctor --fix").expect(2).says(&["add --yes"]);
    bed.clsteer_on_terminal("doctor --fix", "n\n").expect(1).says(&["Nothing was changed"]);
    on_host(&bed, IS_UNCHANGED);

    bed.clsteer_on_terminal("doctor --fix", "y\n").expect(0).says(&["Starting the drivers ..."]);
    check!(bed.see("devices"), [XTX]);
    check!(findings(&bed, 0), ["driver-conflict"]);
    bed.clsteer("doctor --fix").expect(0).says(&["Nothing of clsteer's own needs to change"]);

    bed.clsteer("reset --all").expect(0).says(&["/etc/clsteer/config.toml.before-reset"]);
    bed.clsteer("uninstall").expect(0);
    on_host(&bed, "cd system/etc/clsteer; test ! -s config.toml; rm config.toml*; rmdir \"$PWD\"");
    on_host(&bed, IS_UNCHANGED);
}

#[test]
fn killed_at_any_step_it_is_completed_by_a_second_run() {
    let bed = with_clashing_driver();
    on_host(&bed, "mkdir -p system/run/lock before/run/lock");
    let run = bed.path("system/run");
    let bed = bed.with_mounts(vec![(run, "/run".into())]);
    let files = || {
        let list = "find /etc/clsteer /etc/OpenCL /usr/local /run -printf '%p %m %s\\n' | sort";
        bed.command("sh").args(["-c", list]).run().expect(0)
    };
    bed.clsteer("doctor --fix --yes").expect(0);
    check!(bed.see("devices"), [XTX]);
    let complete = files().says(&["/usr/local/bin/clsteer 755", "/run/lock/clsteer 755"]).stdout;

    let mut kills = 0;
    for calls in ["/^rename", "/^mkdir", "/^symlink"] {
        for nth in 1.. {
            on_host(&bed, "rm -r system; cp -a before system");
            let mut killed = bed.command("strace");
            killed.args(["-o/dev/null", &format!("-einject={calls}:signal=KILL:when={nth}")]);
            if killed.arg(built("clsteer")).args(["doctor", "--fix", "--yes"]).run().code == 0 {
                break;
            }
            bed.clsteer("doctor --fix --yes").expect(0);
            assert_eq!(files().stdout, complete, "{calls} {nth}");
            kills += 1;
        }
    }
    assert!(kills >= 15, "{kills}");
}

#[test]
fn under_sudo_it_checks_the_invokers_environment() {
    let bed = desktop_of(&[RAPHAEL, RX_7900], Runtime::Trixie, "", "");
    let line = "HSA_OVERRIDE_GFX_VERSION=11.0.0 HIP_VISIBLE_DEVICES=0 sudo clsteer doctor";
    bed.in_old_session(line).expect(1).gives("HIP", &["(15:00.0), compiled as gfx1100"]);
}

#[test]
fn a_skipped_driver_that_is_still_loaded_calls_for_exclusive_loading() {
    let bed = with_clashing_driver();
    on_host(&bed, "sed -i /crashes_beside/d *.so.1.toml");
    bed.clsteer("install").expect(0);
    write(
        &bed.path("system/etc/clsteer/config.toml"),
        "[[app]]\nmatch = 'x'\nskip-drivers = 'rusticl'",
    );
    check!(findings(&bed, 0), ["skipped-driver-loads", "duplicate-gpu"]);
    bed.clsteer("doctor --fix --yes").expect(0);
    check!(findings(&bed, 0), ["duplicate-gpu"]);
}
