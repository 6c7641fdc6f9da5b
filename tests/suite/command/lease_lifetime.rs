//! A lease lasts as long as any process of its job.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use super::lease::{Job, cards};
use super::queue::signal;
use crate::bed::*;

pub const WAYS: [&str; 5] = ["subprocess", "multiprocessing", "closerange", "daemon", "relay"];

pub fn with_launcher(bed: Bed) -> Bed {
    fs::copy(repository().join("tests/hosts/launcher.py"), bed.path("launcher.py")).unwrap();
    bed
}

/// Starts a worker that ends with its input, and gives its id too.
fn launch(bed: &Bed, launcher: &str) -> (Child, u32) {
    let mut command = bed.clsteer_line(&format!("run --lease=4 {launcher} bash -c"));
    command.arg("exec 20>/dev/null; echo $$; exec cat");
    let mut job = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut worker = String::new();
    BufReader::new(job.stdout.as_mut().unwrap()).read_line(&mut worker).unwrap();
    (job, worker.trim().parse().unwrap())
}

/// The watchers of this bed's jobs, known by the file that they hold.
fn watchers(bed: &Bed) -> Vec<u32> {
    let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
    let holds_it = |pid: &u32| {
        fs::read_link(format!("/proc/{pid}/fd/1"))
            .is_ok_and(|file| file == bed.path("locks/leases"))
    };
    names.filter_map(|name| name.to_str()?.parse().ok()).filter(holds_it).collect()
}

#[track_caller]
fn holds_until_it_ends(bed: &Bed, mut job: Child) {
    bed.clsteer("run --lease --no-wait true").expect(75);
    drop(job.stdin.take());
    // A first process that no one has waited for holds nothing.
    bed.clsteer("run --lease=4 --timeout 60 true").expect(0);
    job.wait().unwrap();
}

#[test]
fn a_worker_keeps_the_lease_whatever_becomes_of_its_launcher_and_descriptors() {
    let bed = with_launcher(cards());
    for way in WAYS {
        holds_until_it_ends(&bed, launch(&bed, &format!("python3 launcher.py {way}")).0);
    }
}

#[test]
fn list_names_the_user_and_the_command_line_of_a_job_that_has_detached() {
    let bed = cards();
    let (job, worker) = launch(&bed, "setsid --fork");
    let user = bed.bare_command("id").arg("-un").run().stdout;
    let listed = bed.clsteer("list --json").expect(0).json();
    let lease = &listed["gpus"][0]["lease"];
    check!(lease["user"], user.trim());
    check!(lease["pid"], worker);
    assert!(lease["command"].as_str().unwrap().ends_with("cat"));
    holds_until_it_ends(&bed, job);
}

#[test]
fn a_killed_watcher_neither_frees_a_busy_gpu_nor_blocks_an_idle_one() {
    let bed = with_launcher(cards());
    for (name, launcher) in [("KILL", "env"), ("TERM", "python3 launcher.py daemon")] {
        while !watchers(&bed).is_empty() {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        let (job, _) = launch(&bed, launcher);
        let [watcher] = watchers(&bed).try_into().unwrap();
        signal(watcher, name);
        holds_until_it_ends(&bed, job);
    }
}

#[test]
fn a_nested_lease_keeps_all_of_the_outer_one() {
    let bed = with_launcher(cards());
    let inner = "python3 launcher.py daemon";
    let launcher = format!("python3 launcher.py closerange CLSTEER run --lease {inner}");
    holds_until_it_ends(&bed, launch(&bed, &launcher).0);
}

#[test]
fn the_program_has_no_child_of_ours_and_its_own_status() {
    let bed = cards();
    let mut command = bed.clsteer_line("run --lease python3 -c");
    command.arg("import os\ntry: os.wait()\nexcept ChildProcessError: exit(7)").run().expect(7);
    // It is free for a job that follows at once.
    Job::hold(&bed, "--lease=4 --no-wait").kill();
}

#[test]
fn a_job_that_a_server_would_start_is_refused_with_the_right_order() {
    let bed = cards();
    for program in ["docker", "podman", "systemd-run", "tmux"] {
        write(
            &bed.path(&format!("bin/{program}")),
            "#!/bin/sh\n[ \"$*\" != '-L none list-sessions' ]\n",
        );
        set_mode(&bed.path(&format!("bin/{program}")), 0o755);
    }
    for (line, advice) in [
        ("--lease bin/tmux new -d job", "tmux new -d clsteer run"),
        ("--only 63:00.0 bin/tmux -L own new-window job", "tmux new -d clsteer run"),
        ("--lease bin/docker run --rm --name x -itd image", "docker run -d ... IMAGE clsteer run"),
        ("--lease bin/podman run --detach image", "podman run -d"),
        ("--lease bin/systemd-run --user job", "systemd-run ... clsteer run"),
    ] {
        bed.clsteer(&format!("run {line}")).expect(2).warns(&[advice]);
    }
    for line in
        ["tmux -L none new -d job", "docker run --rm image job -d", "systemd-run --scope job"]
    {
        bed.clsteer(&format!("run --lease bin/{line}")).expect(0);
    }
}
