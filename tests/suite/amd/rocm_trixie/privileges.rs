//! Root's commands load nothing as root that a user can change.

use super::services::System;
use crate::bed::*;

/// Runs `script` as root, and gives the distinct users who loaded the library `$LIBRARY`.
#[track_caller]
fn users_who_load(script: &str) -> String {
    let mut system = System::new();
    std::fs::create_dir(system.bed.path("opt")).unwrap();
    let mounts = vec![(system.bed.path("opt"), "/opt".into())];
    system.bed = system.bed.with_mounts(mounts);
    let library = compiled("record_user.c", "librecord-user.so", &["-shared"]);
    let script = format!(
        "LIBRARY={}; install -m 666 /dev/null /tmp/loaded
         {{ {script}
         }} >&2; sort -u /tmp/loaded",
        library.display()
    );
    system.shell(&script).expect(0).stdout
}

#[test]
fn a_users_rocm_in_opt_is_probed_as_that_user_and_not_registered() {
    let script = "rm /etc/OpenCL/vendors/*
        install -D $LIBRARY /opt/rocm-9.0/lib/libamdocl64.so; chown -R ada /opt/rocm-9.0
        clsteer report >/dev/null
        cp /usr/lib/x86_64-linux-gnu/libamdocl64.so /opt/rocm-9.0/lib
        clsteer doctor --fix --yes 2>&1 | grep 'stays unregistered'
        if grep -r rocm-9.0 /etc/OpenCL/vendors; then exit 1; fi";
    assert_eq!(users_who_load(script), "1000\n");
}

#[test]
fn a_registered_driver_is_loaded_as_whoever_can_replace_it() {
    for (change, user) in [
        (":", "0\n"),
        ("chown ada /opt/a/b/libx.so", "1000\n"),
        ("chown ada /opt/a", "1000\n"),
        ("chmod 777 /opt/a/b", "65534\n"),
        ("chown ada /opt/a; chown ollama /opt/a/b", "65534\n"),
    ] {
        let script = format!(
            "rm /etc/OpenCL/vendors/*; install -D $LIBRARY /opt/a/b/libx.so; {change}
             ln -s a/b /opt/link; echo /opt/link/libx.so >/etc/OpenCL/vendors/x.icd
             for line in list doctor 'hide integrated' env; do clsteer $line || :; done"
        );
        assert_eq!(users_who_load(&script), user, "{change}");
    }
}

#[test]
fn a_users_environment_in_roots_hands_loads_nothing_as_root() {
    let script = "cd /tmp/ada; wheel=venv/lib/python3.13/site-packages/torch/lib
        as_ada install -D $LIBRARY $wheel/libamdhip64.so
        as_ada install -D $LIBRARY lib/libhsa-runtime64.so.1
        HOME=/tmp/ada VIRTUAL_ENV=/tmp/ada/venv SUDO_USER=ada clsteer doctor || :
        export LD_LIBRARY_PATH=lib CLSTEER_OVERRIDE='gfx1036 as gfx1030'
        for line in list 'env --login' install; do clsteer $line || :; done";
    assert_eq!(users_who_load(script), "1000\n");
}

#[test]
fn a_root_process_in_another_mount_namespace_chooses_no_library() {
    let script = "install -D $LIBRARY /opt/lib/libamdhip64.so; mkfifo /tmp/pid
        LD_LIBRARY_PATH=/opt/lib HIP_VISIBLE_DEVICES=1 unshare --mount \
            sh -c 'echo $$ >/tmp/pid; sleep 60; :' &
        clsteer doctor --pid $(cat /tmp/pid) | grep '^HIP .*(03:00.0)$'";
    assert_eq!(users_who_load(script), "");
}

#[test]
fn under_sudo_doctor_has_its_callers_permissions_and_fixes_as_root() {
    let script = "chmod 600 dev/kfd; SUDO_USER=ada clsteer doctor --fix --yes | grep 'may not open'
        chmod 666 dev/kfd; as_ada clsteer hide integrated; SUDO_USER=ada clsteer doctor --fix --yes || :
        stat -c 'owner %u %g' /etc/profile.d/zz-clsteer.sh";
    System::new().shell(script).expect(0).says(&["/dev/kfd", "owner 0 0"]);
}
