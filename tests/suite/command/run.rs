use std::os::unix::fs::{MetadataExt, symlink};

use super::HOSTILE;
use crate::bed::*;

const STEERED: [&str; 2] = ["gfx1100@03", "gfx1036@15"];

/// A machine on which clsteer is not installed.
fn bare(machine: &str) -> Bed {
    kept_bed(machine).mode(Mode::Absent)
}

#[track_caller]
fn seen(bed: &Bed, line: &str) -> serde_json::Value {
    bed.clsteer(line).expect(0).quiet().json()
}

fn run_steers_with_nothing_installed(loader: Loader) {
    let bed = bed("twins-and-raven2").under(loader, Mode::Absent);
    check!(
        seen(&bed, "run --hide duplicate --order igpu --names {isa} -- PROBE ids"),
        [["gfx902", "gfx1032"], ["gfx1032@03"]]
    );
    let crashing = Machine::named("clover-and-rocm")
        .faulty(0, "aborts-on-load")
        .bed()
        .under(loader, Mode::Absent);
    check!(seen(&crashing, "run --skip-drivers clover PROBE platforms"), [AMD]);
}

for_each_loader!(run_steers_with_nothing_installed);

#[test]
fn run_execs_so_status_and_signals_are_the_programs() {
    let bed = bare("xtx-raphael");
    let sh = |script| bed.clsteer_command(&["run", "--", "sh", "-c", script]).run();
    sh("exit 42").expect(42);
    sh("kill -PIPE $$").expect(128 + 13);
    assert_eq!(sh("echo $PPID").stdout.trim(), std::process::id().to_string());
    bed.clsteer("run missing").expect(127).warns(&["cannot run missing"]);
}

#[test]
fn run_refuses_a_pin_on_nothing_and_a_broken_configuration() {
    let bed = bare("xtx-raphael");
    let output = bed
        .clsteer("run --only gfx1201 touch ran")
        .expect(1)
        .says(&["matches no visible device", "gfx1036"]);
    assert_eq!(output.stdout, "");
    bed.clsteer("run --order dicsrete touch ran").expect(2);
    assert!(!bed.path("ran").exists());
    check!(seen(&bed, "run --only= PROBE reachable"), []);
}

#[test]
fn flags_outrank_variables_in_run_as_in_list() {
    for (variable, value, flags, expected) in [
        ("CLSTEER_ONLY", "dgpu", "--only igpu", &STEERED[1..]),
        ("CLSTEER_HIDE", "igpu", "--show igpu", &STEERED[..]),
        ("CLSTEER_HIDE", "igpu", "--hide dgpu", &[]),
        ("CLSTEER_SHOW", "igpu", "--hide igpu", &STEERED[..1]),
        ("CLSTEER_DISABLE", "1", "--only 1", &STEERED[1..]),
    ] {
        let bed = bare("xtx-raphael").env(variable, value);
        check!(seen(&bed, &format!("run {flags} PROBE devices")), expected);
        let listed = super::list::devices(&bed, flags).to_string();
        assert_eq!(
            listed.matches("\"visible\":true").count(),
            expected.len(),
            "{variable} {flags}"
        );
    }
}

#[test]
fn run_nests_and_works_beside_an_install() {
    for mode in [Mode::Absent, Mode::First, Mode::Exclusive, Mode::LayerAlone] {
        let bed = bed("two-xtx").mode(mode);
        check!(seen(&bed, "run --names {name}! CLSTEER run --hide 0 PROBE ids"), [["gfx1100!@c3"]]);
    }
    let bed = bare("xtx-raphael").env("CLSTEER_SHOW", "all");
    check!(seen(&bed, "run --hide igpu CLSTEER run --show igpu PROBE devices"), STEERED);
}

#[test]
fn run_uses_the_programs_own_app_block() {
    let bed = bare("xtx-raphael").config("only = 'gfx1201'\n[[app]]\nmatch = 'probe'\nonly = 'igpu'\n[[app]]\nmatch = 'x'\nonly = 'dgpu'");
    check!(seen(&bed, "run PROBE devices"), ["gfx1036@15"]);
    check!(seen(&bed, "run --app x PROBE devices"), ["gfx1100@03"]);
}

#[test]
fn drivers_come_from_clsteer_vendors_before_the_loaders_variables() {
    let mut bed = bare("clover-and-rocm");
    let rocm = bed.drivers.remove(1);
    check!(
        bed.clsteer_line("run PROBE platforms")
            .env("OCL_ICD_FILENAMES", rocm.trim())
            .run()
            .expect(0)
            .json(),
        [AMD, "Clover"]
    );
    check!(
        bed.clsteer_line("run PROBE platforms")
            .env("CLSTEER_VENDORS", rocm.trim())
            .run()
            .expect(0)
            .json(),
        [AMD]
    );
    // Only conda's loader reads subdirectories; elsewhere they hold what was switched off.
    write(&bed.path("other/off/rocm.icd"), &rocm);
    check!(
        bed.clsteer_line("run PROBE platforms")
            .env("OCL_ICD_VENDORS", "other")
            .run()
            .expect(0)
            .json(),
        []
    );
}

#[test]
#[ignore = "needs conda-forge"]
fn a_conda_environments_drivers_are_steered() {
    // The system has a PoCL too, which does not work beside this one.
    let prefix = dependency("pocl-7");
    let bed = real(RealDriver::Pocl7)
        .env("CONDA_PREFIX", &prefix)
        .env("CLSTEER_SKIP_DRIVERS", "rusticl,clover");
    let mut run = bed.bare_command(built("clsteer"));
    run.args(["run", "--only", "name=cpu-minimal", "--"]).arg(built("examples/probe"));
    let seen = run
        .arg(prefix.join("lib/libOpenCL.so.1"))
        .args(["devices", "compute"])
        .run()
        .expect(0)
        .json();
    assert!(
        seen[0].as_array().unwrap().len() == 1
            && seen[0][0].as_str().unwrap().starts_with("cpu-minimal"),
        "{seen}"
    );
    check!(seen[1][1], true);
}

#[test]
fn a_wheels_bundled_driver_is_steered() {
    let bed = bare("xtx-raphael").env("POCL_DEVICES", "pthread basic");
    let python = dependency("wheel/bin/python");
    let script = "import pyopencl; print([d.name.split('-')[0] for p in pyopencl.get_platforms() for d in p.get_devices()])";
    let names = |flag, value| {
        bed.clsteer_command(&["run", flag, value, python.to_str().unwrap(), "-c", script])
            .run()
            .expect(0)
            .quiet()
            .stdout
    };
    assert_eq!(names("--only", "name=pthread"), "['pthread']\n");
    assert_eq!(names("--hide", "name=pthread"), "['gfx1100', 'gfx1036', 'basic']\n");
}

#[test]
fn env_gives_a_shell_the_same_and_its_text_stays_text() {
    let bed = bare("xtx-raphael");
    let script =
        "eval \"$(\"$0\" env --only igpu --names \"$1\")\" && exec \"$2\" libOpenCL.so.1 devices";
    let mut sh = bed.command("sh");
    sh.env_remove("CLSTEER_VENDORS")
        .args(["-c", script])
        .arg(built("clsteer"))
        .arg(HOSTILE)
        .arg(built("examples/probe"));
    check!(sh.run().expect(0).json(), [format!("{HOSTILE}@15")]);
    assert!(!bed.path("harmed").exists());
    bed.clsteer("env --only gfx1201").expect(1).says(&["export CLSTEER_ONLY=gfx1201"]);
}

#[test]
fn the_library_is_extracted_to_a_private_directory_and_repaired_there() {
    let bed = bare("xtx-raphael");
    std::thread::scope(|scope| {
        (0..8).for_each(|_| {
            let mut racer = bed.clsteer_line("run PROBE devices");
            scope.spawn(move || check!(racer.run().expect(0).json(), STEERED));
        })
    });
    let private = bed.path("home/.local/state/clsteer");
    assert_eq!(private.metadata().unwrap().mode() & 0o777, if is_root() { 0o755 } else { 0o700 });
    let library = private.read_dir().unwrap().next().unwrap().unwrap().path().join("libclsteer.so");
    write(&library, "cut short");
    check!(seen(&bed, "run PROBE devices"), STEERED);
}

#[test]
fn with_a_read_only_home_it_goes_elsewhere_but_never_into_a_planted_directory() {
    let bed = bare("xtx-raphael");
    let (temporary, planted) = (bed.path("tmp"), bed.path("planted"));
    for directory in [&temporary, &planted] {
        std::fs::create_dir(directory).unwrap();
        set_mode(directory, 0o1777);
    }
    set_mode(&bed.path("home"), 0o555);
    let mut run =
        bed.unprivileged(bed.clsteer_line("run --hide igpu clinfo -l").env("TMPDIR", &temporary));
    assert!(!run.run().expect(0).says(&["gfx1100"]).stdout.contains("Device #1"));

    let used = temporary.read_dir().unwrap().next().unwrap().unwrap().path();
    std::fs::remove_dir_all(&used).unwrap();
    symlink(&planted, &used).unwrap();
    let output =
        bed.unprivileged(bed.clsteer_line("env").env("TMPDIR", &temporary)).run().expect(0);
    assert!(
        !output.stdout.contains(used.to_str().unwrap()) && planted.read_dir().unwrap().count() == 0,
        "{output:?}"
    );
}

#[test]
fn ignored_signals_neither_stop_the_command_nor_change_for_the_job() {
    let bed = bare("xtx-raphael");
    let with_ignored = |signals: &str, line: &str| {
        let mut env = bed.command("env");
        env.env_remove("CLSTEER_VENDORS").arg(format!("--ignore-signal={signals}"));
        let line = line.replace("CLSTEER", built("clsteer").to_str().unwrap());
        env.args(line.split(' ')).run().expect(0).stdout
    };
    let ignored = "grep SigIgn /proc/self/status";
    for signals in ["CHLD", "PIPE", "CHLD,PIPE", "HUP"] {
        assert!(with_ignored(signals, "CLSTEER list").contains("gfx1036"));
        let in_job = with_ignored(signals, &format!("CLSTEER run --only 0 {ignored}"));
        assert_eq!(in_job, with_ignored(signals, ignored), "{signals}");
    }
}
