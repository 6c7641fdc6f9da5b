//! What `doctor --pid` and `--service` see of a program that a probe in their own place would not.

use super::services::System;
use crate::amd::{IGPU, XTX, planned_changes};
use crate::bed::*;

/// Starts a process that has mapped a library of which its environment tells nothing.
const MAPPING: &str = r#"mapping() {
    $2 /lib64/ld-linux-x86-64.so.2 --preload "$1" /bin/sleep 60 &
    until grep -qF "$1" /proc/$!/maps; do sleep 0.05; done
}"#;
const AS_ADA: &str = "'setpriv --reuid ada --regid ada --clear-groups'";

/// Installed, with a mask that leaves HIP the card alone.
fn healthy() -> System {
    let mut system = System::new();
    system.bed.clsteer("install").expect(0);
    system.bed = system.bed.env("HIP_VISIBLE_DEVICES", "1");
    system
}

/// A service that runs until it is stopped, and sees only the card.
fn serve(system: &System, name: &str, settings: &str) {
    system.unit(&format!("{name}.service"), "Environment=HIP_VISIBLE_DEVICES=1");
    let own = format!("Type=exec\nExecStart=sleep 100\n{settings}");
    system.unit(&format!("{name}.service.d/own.conf"), &own);
}

#[test]
fn the_hip_that_a_process_has_mapped_is_the_one_that_is_tried() {
    let hip = compiled("hip_runtime.c", "hip-fake.so", &["-shared"]);
    let said = healthy().shell(&format!(
        "{MAPPING}; unset HIP_VISIBLE_DEVICES; install -D {} /tmp/rocm/libamdhip64.so.9
         mapping /tmp/rocm/libamdhip64.so.9; clsteer doctor --pid $! && exit 1
         rm /tmp/rocm/*; clsteer doctor --pid $! || :",
        hip.display()
    ));
    said.expect(0).says(&[
        "Loaded: /tmp/rocm/libamdhip64.so.9",
        "only the iGPU",
        "That is with the HIP in /tmp/rocm/libamdhip64.so.9",
        "still runs with the old /tmp/rocm/libamdhip64.so.9",
    ]);
}

#[test]
fn the_rocblas_that_a_process_has_mapped_is_the_one_that_counts() {
    let any_library = compiled("hip_runtime.c", "hip-fake.so", &["-shared"]);
    let said = healthy().shell(&format!(
        "{MAPPING}; install -D {} /tmp/app/librocblas.so.5; code=/tmp/app/rocblas/library
         mkdir -p $code; touch $code/TensileLibrary_lazy_gfx90a.dat
         mapping /tmp/app/librocblas.so.5; clsteer doctor --pid $! && exit 1
         touch $code/TensileLibrary_lazy_gfx1100.dat; clsteer doctor --pid $! >&2",
        any_library.display()
    ));
    said.expect(0).says(&["/tmp/app/rocblas/library", "1 problem."]);
}

#[test]
fn root_loads_a_mapped_library_only_as_the_user_who_controls_it() {
    let library = compiled("record_user.c", "librecord-user.so", &["-shared"]);
    let said = healthy().shell(&format!(
        "{MAPPING}; install -m 666 /dev/null /tmp/loaded; as_ada cp {} /tmp/ada/libamdhip64.so
         for how in env {AS_ADA}; do
             mapping /tmp/ada/libamdhip64.so \"$how\"; sleep 0.5; : >/tmp/loaded
             clsteer doctor --pid $! >&2 || :; sort -u /tmp/loaded
         done",
        library.display()
    ));
    assert_eq!(said.expect(0).stdout, "1000\n1000\n");
}

#[test]
fn a_process_with_a_driver_and_without_clsteer_is_not_steered() {
    let system = healthy();
    let script = format!(
        "{MAPPING}; mapping /usr/lib/x86_64-linux-gnu/libamdocl64.so; clsteer doctor --pid $!"
    );
    system.shell(&script).expect(0);
    system.rules("hide = 'integrated'");
    system.shell(&script).expect(1).says(&["libamdocl64.so without clsteer", "Restart it"]);
}

#[test]
fn a_setting_under_which_no_kernel_builds_is_named_with_its_cure() {
    let (system, setting, cure) = (healthy(), "ProtectSystem=strict", "ReadWritePaths=/tmp");
    serve(&system, "confined", setting);
    serve(&system, "cured", &format!("{setting}\n{cure}"));
    for before in [":", "systemctl start confined cured"] {
        let script = format!(
            "{before}; clsteer doctor --service cured >&2 || exit 2
             clsteer doctor --service confined"
        );
        system.beside_systemd(&script).expect(1).says(&[setting, cure, "1 problem."]);
    }

    // A `doctor` that runs in such a unit itself shows what AMD's compiler does there.
    let inside = format!("ExecStart=-{} doctor --json\n{setting}", built("clsteer").display());
    system.unit("inside.service", &inside);
    system.unit("inside-cured.service", &format!("{inside}\n{cure}"));
    let fails = |unit| {
        let said = system.boot(&format!("start {unit}")).stdout;
        said.contains("kernel-does-not-build") || said.contains("api-fails")
    };
    assert_eq!(["inside", "inside-cured"].map(fails), [true, false]);
}

/// The sandbox has no real device file, so a plain file stands in for the one in `/dev`.
#[test]
fn device_files_that_a_unit_or_a_container_lacks_are_named() {
    let system = healthy();
    serve(&system, "private", "PrivateDevices=yes");
    serve(&system, "closed", "DevicePolicy=closed");
    serve(&system, "allowed", "DeviceAllow=/dev/kfd\nDeviceAllow=char-drm");
    let check = |name| system.beside_systemd(&format!("clsteer doctor --service {name}"));
    check("private").expect(1).says(&["PrivateDevices=yes keeps /dev/kfd", "PrivateDevices=no"]);
    check("closed").expect(1).says(&["DevicePolicy=closed keeps", "DeviceAllow=/dev/kfd"]);
    check("allowed").expect(0);

    let script = "LD_PRELOAD= touch /dev/kfd; mkfifo /tmp/pid
        unshare --mount sh -c 'mount -t tmpfs none /dev; echo $$ >/tmp/pid; exec sleep 60' &
        clsteer doctor --pid $(cat /tmp/pid)";
    system.shell(script).expect(1).says(&["Its sandbox keeps /dev/kfd", "--device /dev/kfd"]);
}

/// No udev runs here, so the test writes its record for the plain files that stand in for devices.
#[test]
fn a_service_that_started_before_the_driver_is_to_wait_for_it() {
    let system = healthy();
    serve(&system, "llm", "");
    let script = "set_up() {
            mkdir -p /run/udev/data; echo I:$(tr -d . </proc/uptime | cut -d ' ' -f 1)0000 >/run/udev/data/c0:0
        }
        systemctl start llm; sleep 0.1; set_up; clsteer doctor --service llm && exit 1
        systemctl restart llm; clsteer doctor --service llm >&2";
    let advice = ["started before the GPU's driver", "install --service llm", "1 problem."];
    system.boot(script).says(&advice);
}

#[test]
fn a_dry_run_shows_the_drop_in_that_a_new_rule_calls_for() {
    let system = System::on(amd(Runtime::Trixie, "xtx-raphael"));
    system.unit("boinc-client.service", "ExecStart=/usr/bin/boinc");
    // With Slurm's command in sight, a login would hide no iGPU.
    let script = "mount --bind /dev/null /usr/bin/sbatch; clsteer doctor --fix";
    let fix = |flag| system.beside_systemd(&format!("{script} {flag}"));
    let shown = fix("--dry-run").says(&["+ hide = [\"integrated\"]", "boinc-client.service.d"]);
    assert_eq!(planned_changes(&shown), planned_changes(&fix("--yes").expect(0)));
}

#[test]
fn no_drop_in_is_advised_that_would_leave_ollama_as_it_is() {
    let system = healthy();
    let probe = format!("ExecStart={} none hip", built("examples/probe").display());
    let advises_drop_in = |rules, settings| {
        system.rules(rules);
        system.unit("ollama.service", &format!("{probe}\n{settings}"));
        system.beside_systemd("clsteer doctor").stdout.contains("install --service ollama")
    };
    assert!(advises_drop_in("hide = 'integrated'", ""));
    assert!(!advises_drop_in("hide = 'integrated'", "DeviceAllow=char-drm\nDeviceAllow=/dev/kfd"));
    assert!(!advises_drop_in("order = 'discrete'", ""));
    let seen = system.boot("start ollama; clsteer install --service ollama >&2; start ollama");
    check!(seen.json(), [[IGPU, XTX], [IGPU, XTX]]);
}
