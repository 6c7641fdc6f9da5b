//! Whatever is started under `run` or `env` keeps the OpenCL that it has without them.

use std::fs;

use serde_json::Value;

use crate::bed::*;

/// In the driver's own order.
const BOTH: [&str; 2] = ["gfx1100@c3", "gfx1100@03"];
const PINNED: [&str; 1] = ["gfx1100@c3"];

/// Each runs its argument under a pin.
const PRELUDE: &str = r#"
    under_run() { clsteer run --only c3:00.0 -- "$@"; }
    under_env() { (eval "$(clsteer env --only c3:00.0)"; "$@"); }
"#;

/// Like the real one it passes on the variables, and an app sees the user's files only on request.
const FLATPAK: &str = r#"#!/bin/sh
    shift
    file=/dev/null
    case $1 in --filesystem=*:ro) file=${1#*=}; file=${file%:ro}; shift ;; esac
    exec bwrap --dev-bind / / --tmpfs "$HOME" --tmpfs "$PWD/installed" --dev-bind "$file" "$file" "$@"
"#;

/// A machine whose programs are in `bin`, and on which only `Mode::Absent` has no clsteer.
fn machine(mode: Mode) -> Bed {
    let mut bed = bed("two-xtx").mode(mode);
    for directory in ["bin", "installed"] {
        fs::create_dir(bed.path(directory)).unwrap();
    }
    if mode != Mode::Absent {
        bed.library = bed.path("installed/libclsteer.so");
        fs::copy(env!("CLSTEER_LIBRARY"), &bed.library).unwrap();
    }
    let mut programs = vec![built("clsteer"), built("examples/probe")];
    // The host's own PATH may have the real flatpak.
    let tools = ["sh", "bwrap", "chmod", "clinfo", "grep", "nice", "rm", "setpriv", "sort"];
    programs.extend(tools.map(|name| ["/usr/bin", name].iter().collect()));
    for program in programs {
        let link = bed.path("bin").join(program.file_name().unwrap());
        std::os::unix::fs::symlink(program, link).unwrap();
    }
    bed
}

fn with_flatpak(bed: Bed) -> Bed {
    write(&bed.path("bin/flatpak"), FLATPAK);
    set_mode(&bed.path("bin/flatpak"), 0o755);
    bed
}

/// Runs a script as root, where the bed's vendor directory is the system's and no variable says so.
#[track_caller]
fn shell(bed: &Bed, script: &str) -> Output {
    let mut command = bed.command("env");
    command.env_remove("OCL_ICD_VENDORS").env_remove("CLSTEER_VENDORS");
    if !is_root() {
        command.args(["unshare", "--map-root-user", "--map-auto"]);
    }
    command.args(["bwrap", "--dev-bind", "/", "/", "--tmpfs", "/var/lib"]);
    command.args(["--bind", "vendors", "/etc/OpenCL/vendors", "--setenv", "PATH"]);
    command.arg(bed.path("bin")).args(["sh", "-ec", &format!("{PRELUDE}{script}")]);
    command.run().expect(0)
}

#[track_caller]
fn seen(bed: &Bed, script: &str) -> Value {
    shell(bed, &script.replace("DEVICES", "probe libOpenCL.so.1 devices")).json()
}

#[test]
fn where_this_build_is_installed_the_loader_is_not_redirected() {
    let bed = machine(Mode::First).env("CLSTEER_APIS", "opencl");
    let is_redirected = |bed: &Bed, flags| {
        let script = format!("clsteer run {flags} sh -c 'echo $OCL_ICD_VENDORS'");
        shell(bed, &script).stdout != "\n"
    };
    check!(seen(&bed, "under_run DEVICES; under_env DEVICES"), [PINNED, PINNED]);
    assert!(!is_redirected(&bed, "") && !bed.path("home/.local").exists());

    // A loader with no layers cannot be given the order of several platforms.
    write(&bed.path("cuda/libOpenCL.so.1"), "OCL_ICD_VENDORS OCL_ICD_FILENAMES");
    let cuda = bed.path("cuda");
    let bed = bed.env("LD_LIBRARY_PATH", cuda);
    assert!(!is_redirected(&bed, ""));
    let bed = bed.with(RealDriver::Pocl3);
    assert!(is_redirected(&bed, ""));
    let bed = bed.unset("LD_LIBRARY_PATH");
    assert!(!is_redirected(&bed, ""));
    assert!(is_redirected(&bed, "--skip-drivers pocl"));

    fs::write(&bed.library, [fs::read(&bed.library).unwrap(), vec![0]].concat()).unwrap();
    assert!(is_redirected(&bed, ""));
}

/// With nothing in the loader's directory, clsteer can come in only by the added variables.
fn the_added_variables_steer_a_loader_that_has_its_own_directory(loader: Loader) {
    let bed = machine(Mode::First).env("CLSTEER_APIS", "opencl");
    write(&bed.path("own/amd.icd"), &bed.drivers[0]);
    let probe = format!("sh -c 'OCL_ICD_VENDORS=own/ probe {} devices'", loader.path());
    let expected = if loader == Loader::OclIcd22 { &BOTH[..] } else { &PINNED };
    check!(seen(&bed, &format!("under_env {probe}")), expected);
}

for_each_loader!(the_added_variables_steer_a_loader_that_has_its_own_directory);

#[test]
fn a_program_that_drops_its_privileges_keeps_its_device_and_roots_pin() {
    for mode in [Mode::Absent, Mode::First] {
        let bed = machine(mode).user_config("only = 'c3:00.0'\napis = 'opencl'");
        let script = "
            chmod -R go+rX .; chmod 700 home; umask 077
            set -- setpriv --reuid=65534 --regid=65534 --clear-groups clinfo --list
            \"$@\" | grep -c Device
            clsteer run \"$@\" | grep -c Device
            under_env \"$@\" | grep -c Device
        ";
        check!(seen(&bed, script), [2, 1, 1]);
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_32_bit_child_keeps_its_drivers() {
    let program = compiled("narrow_loader.c", "narrow-loader", &["-m32"]);
    let driver = compiled("narrow_loader.c", "narrow-driver.so", &["-m32", "-shared"]);
    for mode in [Mode::Absent, Mode::First] {
        // One name stands for both builds, as Mesa's and NVIDIA's do. AMD's has a file of its own.
        let mut bed = machine(mode).env("CLSTEER_APIS", "opencl");
        let wide = std::path::PathBuf::from(bed.drivers[0].trim());
        let narrow = ["libamdocl32.so", "libamdocl64.so"].map(|name| bed.path("bin").join(name));
        narrow.iter().for_each(|path| _ = fs::copy(&driver, path).unwrap());
        bed.drivers = vec!["libamdocl64.so\n".into(), format!("{}\n", narrow[0].display())];
        let path = std::env::join_paths([wide.with_file_name(""), bed.path("bin")]).unwrap();
        let bed = bed.env("LD_LIBRARY_PATH", path);

        let expected = format!("{}\n{}\n", narrow[0].display(), narrow[1].display());
        for way in ["", "under_run", "under_env", "under_env clsteer run"] {
            let script = format!("{way} {} | sort", program.display());
            assert_eq!(shell(&bed, &script).quiet().stdout, expected, "{mode:?} {way}");
        }
        check!(seen(&bed, "under_run DEVICES"), PINNED);
    }
}

#[test]
fn a_flatpak_keeps_its_opencl_and_under_run_obeys_the_pin() {
    for mode in [Mode::Absent, Mode::First] {
        let bed = with_flatpak(machine(mode)).env("CLSTEER_APIS", "opencl");
        check!(seen(&bed, "under_run flatpak run DEVICES"), PINNED);
        check!(
            seen(&bed, "under_env flatpak run DEVICES; under_env DEVICES"),
            [&BOTH[..], &PINNED]
        );
        let wrapped = shell(&bed, "under_run nice flatpak run probe libOpenCL.so.1 devices");
        check!(wrapped.warns(&["the pin may not apply"]).json(), BOTH);
        let nested =
            "eval \"$(OCL_ICD_VENDORS=vendors clsteer env)\"; clsteer run flatpak run DEVICES";
        check!(seen(&bed, nested), ["gfx1100@03", "gfx1100@c3"]);
        let bed = bed.user_config("only = 'c3:00.0'");
        check!(seen(&bed, "clsteer run flatpak run DEVICES"), PINNED);
    }
}

#[test]
#[ignore = "needs conda-forge"]
fn a_conda_environment_that_is_activated_later_keeps_its_driver() {
    let prefix = dependency("pocl-7");
    let activated = format!(
        "sh -c 'export CONDA_PREFIX={}; \"$@\" probe $CONDA_PREFIX/lib/libOpenCL.so.1 devices' sh",
        prefix.display()
    );
    for mode in [Mode::Absent, Mode::First] {
        // The system has a PoCL too, which does not work beside conda's.
        let mut bed = machine(mode).with(RealDriver::Pocl3);
        bed.drivers.remove(0);
        let bare = seen(&bed, &activated);
        assert!(bare[0].as_str().unwrap().starts_with("cpu-minimal"), "{bare}");
        for way in ["clsteer run", "eval \"$(clsteer env)\";"] {
            let script = format!(
                "{way} {activated}; {way} {activated} clsteer run --only name=cpu-minimal
                export CLSTEER_HIDE=name=cpu-minimal; {way} {activated}"
            );
            check!(seen(&bed, &script), [bare, [bare[0]], [bare[1]]]);
        }
    }
}

#[test]
fn a_cleared_cache_costs_neither_the_devices_nor_the_pin() {
    let bed = machine(Mode::Absent).env("CLSTEER_APIS", "opencl");
    let cleared = "sh -c 'rm -rf ~/.cache; DEVICES'";
    check!(seen(&bed, &format!("under_run {cleared}; under_env {cleared}")), [PINNED, PINNED]);
}
