//! The file that all users' leases depend on.

use std::fs;
use std::os::unix::fs::symlink;

use super::lease::{Job, cards};
use super::queue_stress::{partitions, rounds};
use crate::bed::*;

/// Runs a script as root with its own processes, `/proc`, and a `/run/lock` of 16 KiB. In it, `as N`
/// runs a command as user N, and `hold COMMAND` starts a job that ends once `release` is called.
pub fn on_own_host(bed: &Bed, script: &str) -> Output {
    let template = bed.unprivileged(&bed.clsteer_line("list"));
    let mut unshare = bed.command("env");
    // A long queue can outlast a command's time limit, and to kill it all at once stalls a machine.
    unshare.args(rounds().map(|_| "--ignore-signal=ALRM")).arg("unshare");
    if !is_root() {
        unshare.args(["--map-auto", "--map-root-user"]);
    }
    let start = r#"
        mount -t proc -o hidepid=2 proc /proc
        mount -t tmpfs -o size=16k,nr_inodes=64,mode=1777 tmpfs /run/lock
        mkdir -m 1777 shared
        mkfifo -m 666 shared/held shared/over
        export TMPDIR=$PWD/shared clsteer=$0
        as() { user=$1; shift; setpriv --reuid "$user" --regid "$user" --clear-groups "$@"; }
        hold() { "$@" sh -c 'echo >shared/held; cat shared/over' & read -r _ <shared/held; }
        release() { : >shared/over; wait; }
        status() { "$@" && echo "status 0" || echo "status $?"; }
    "#;
    unshare.args([
        "--mount",
        "--pid",
        "--fork",
        "--kill-child",
        "bash",
        "-ec",
        &format!("{start}{script}"),
    ]);
    unshare.arg(template.get_program()).env_remove("CLSTEER_VENDORS").env_remove("CLSTEER_LOCKS");
    unshare.run().expect(0)
}

#[test]
fn install_gives_a_users_lease_file_to_root_so_that_no_user_can_undo_a_lease() {
    let script = r#"
        umask 077
        hold as 60001 "$clsteer" run --lease=3
        mkdir -p root/run/lock
        mount --bind /run/lock root/run/lock
        "$clsteer" install --root root >/dev/null
        as 60001 rm -rf /run/lock/clsteer || :
        as 60001 chmod 600 /run/lock/clsteer/leases || :
        as 60001 dd if=/dev/zero of=/run/lock/full || :
        status as 60002 "$clsteer" run --lease=2 --no-wait true
        status as 60002 "$clsteer" run --lease --no-wait true
        as 60002 "$clsteer" list >&2
        "$clsteer" uninstall --root root >/dev/null
        release
        find /run/lock/clsteer -printf '%y %m %U %s\n' | cut -d' ' -f1-3"#;
    let output = on_own_host(&cards(), script).says(&["leased by 60001 (hidden"]);
    assert_eq!(output.stdout, "status 75\nstatus 0\nd 755 0\np 666 0\n");
}

#[test]
fn on_a_read_only_mount_leases_hold_or_the_advice_is_to_open_it() {
    let script = r#"
        read_only() { unshare --mount sh -c 'mount -o remount,bind,ro /run/lock && exec "$@"' - "$@"; }
        status read_only "$clsteer" run --lease true
        hold "$clsteer" run --lease=3
        status read_only "$clsteer" run --lease=2 --no-wait true
        status read_only "$clsteer" run --lease --no-wait true
        release"#;
    let output = on_own_host(&cards(), script).says(&["ReadWritePaths=/run/lock"]);
    assert_eq!(output.stdout, "status 1\nstatus 75\nstatus 0\n");
    assert!(!output.stderr.contains("CLSTEER_LOCKS"));
}

#[test]
fn a_job_needs_no_descriptor_for_each_gpu() {
    let script = r#"
        ulimit -n 1024
        hold as 60001 "$clsteer" run --lease=639
        as 60002 "$clsteer" run --lease --no-wait printenv CLSTEER_LEASE
        release
        ulimit -n 48
        "$clsteer" run --lease=640 printenv CLSTEER_LEASE | tr , '\n' | wc -l"#;
    assert_eq!(on_own_host(&partitions(640).bed(), script).stdout, "0000:50:00.7\n640\n");
}

#[test]
fn a_link_is_never_followed_and_install_replaces_what_is_in_the_way() {
    let bed = cards().env("CLSTEER_LOCKS", "root/run/lock/clsteer/");
    let locks = bed.path("root/run/lock/clsteer");
    let is_refused_until_install = |cause| {
        bed.clsteer("run --lease true").expect(1).warns(&[cause]);
        bed.clsteer("install --root root").expect(0);
        bed.clsteer("run --lease true").expect(0);
        fs::remove_file(locks.join("leases")).unwrap();
    };
    write(&bed.path("victim/precious"), "mine");
    fs::create_dir_all(bed.path("root/run/lock")).unwrap();
    symlink(bed.path("victim"), &locks).unwrap();
    is_refused_until_install("symbolic link");
    symlink(bed.path("victim/created"), locks.join("leases")).unwrap();
    is_refused_until_install("symbolic link");
    fs::hard_link(bed.path("victim/precious"), locks.join("leases")).unwrap();
    is_refused_until_install("not a FIFO");
    assert_eq!(
        bed.bare_command("grep").args(["-r", "", "victim"]).run().stdout,
        "victim/precious:mine\n"
    );
}

#[test]
fn with_no_installation_the_first_job_makes_it_for_all_and_leaves_no_more() {
    let bed = cards().env("CLSTEER_LOCKS", "a/locks");
    Job::hold(&bed, "--lease").kill();
    let found = bed.bare_command("find").args(["a", "-printf", "%p %m\\n"]).run().stdout;
    assert_eq!(found, "a 755\na/locks 1777\na/locks/leases 666\n");
}

/// The `TaskProlog` that the manual gives.
pub fn slurm_prolog() -> String {
    let manual = fs::read_to_string(repository().join("docs/clusters.md")).unwrap();
    manual.split_once("#!/bin/sh\n").unwrap().1.split_once("```").unwrap().0.into()
}

#[test]
fn the_manuals_prolog_finds_a_packages_command_whatever_the_jobs_path() {
    let bed = cards().env("CLSTEER_ONLY", "63:00.0");
    write(&bed.path("prolog"), slurm_prolog());
    let script = r#"
        mkdir package
        cp "$clsteer" package/clsteer
        mount -t tmpfs tmpfs /usr/local/bin
        mount -t overlay -o lowerdir=package:/usr/bin overlay /usr/bin
        PATH=/nowhere /bin/sh prolog"#;
    on_own_host(&bed, script).says(&["export ROCR_VISIBLE_DEVICES="]);
}
