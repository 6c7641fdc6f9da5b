//! `doctor --fix` as root, in a throwaway system whose drivers are AMD's and the fake one.

use std::process::Command;

use crate::amd::{IGPU, XTX, findings};
use crate::bed::*;

/// The desktop with no override, and a second driver for its card that aborts beside AMD's.
fn with_clashing_driver() -> Bed {
    let bed =
        amd(Runtime::Trixie, "raphael-xtx").unset("HSA_OVERRIDE_GFX_VERSION").with_own_system();
    let library = bed.path("libRusticlOpenCL.so.1");
    std::fs::copy(built("examples/libfake_driver.so"), &library).unwrap();
    let spec = "[[platform]]\nname = 'rusticl'\nversion = 'OpenCL 3.0'\nsuffix = 'MESA'\n\
                fake.crashes_beside = 'libamdocl64'\n\
                [[platform.device]]\nname = 'XTX'\nvendor_id = 0x1002\npci_bus_info = '0000:03:00.0'";
    write(&bed.path("libRusticlOpenCL.so.1.toml"), spec);
    write(&bed.path("system/etc/OpenCL/vendors/rusticl.icd"), format!("{}\n", library.display()));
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
    check!(bed.see("devices"), [XTX, IGPU]);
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
    check!(bed.see("devices"), [XTX, IGPU]);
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
fn under_sudo_it_names_the_variables_that_it_lacks_and_cures_the_override_all_the_same() {
    let bed = amd(Runtime::Trixie, "raphael-xtx").with_own_system().env("SUDO_USER", "nobody");
    // A shell of that name stands in for sudo, which cannot change users in here.
    on_host(&bed, "ln -s /bin/sh sudo");
    let mut sudo = bed.command(bed.path("sudo"));
    let line = "env -u HSA_OVERRIDE_GFX_VERSION \"$0\" doctor --fix --yes; exit";
    sudo.args(["-c", line]).arg(built("clsteer"));
    sudo.run().expect(0).says(&["sudo did not pass on your HSA_OVERRIDE_GFX_VERSION"]);
    check!(bed.see("targets"), [XTX, IGPU]);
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
