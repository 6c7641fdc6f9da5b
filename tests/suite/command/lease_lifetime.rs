//! A lease lasts as long as any process of its job.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::UNIX_EPOCH;

use super::lease::{Job, cards};
use super::queue::enqueue;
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

/// The watchers of the jobs that lease in this directory, known by the file that they hold.
pub fn watchers(locks: &Path) -> Vec<u32> {
    let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
    let holds_it = |pid: &u32| {
        fs::read_link(format!("/proc/{pid}/fd/1")).is_ok_and(|file| file == locks.join("leases"))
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

/// Returns once they have let go of their locks.
fn kill_watchers(bed: &Bed) {
    let locks = bed.path("locks");
    while let Some(watcher) = watchers(&locks).pop() {
        bed.bare_command("sh").args(["-c", &format!("kill -KILL {watcher}")]).run();
    }
}

#[test]
fn a_killed_watcher_neither_frees_a_busy_gpu_nor_blocks_an_idle_one() {
    let bed = with_launcher(cards());
    for launcher in ["env", "python3 launcher.py closerange", "python3 launcher.py daemon"] {
        let (job, worker) = launch(&bed, launcher);
        assert!(!watchers(&bed.path("locks")).is_empty());
        kill_watchers(&bed);
        let lease = &bed.clsteer("list --json").expect(0).json()["gpus"][3]["lease"];
        check!(lease["pid"], worker);
        let age =
            UNIX_EPOCH.elapsed().unwrap().as_secs().abs_diff(lease["since"].as_u64().unwrap());
        assert!(age < 600, "{lease}");
        holds_until_it_ends(&bed, job);
    }
}

#[test]
fn a_job_that_has_lost_its_locks_keeps_its_own_gpu_for_its_sub_jobs_until_it_ends() {
    let bed = with_launcher(cards());
    let script = r#"echo; read -r; "$0" run --lease --no-wait printenv CLSTEER_LEASE; exec cat"#;
    let mut command = bed.clsteer_line("run --lease python3 launcher.py closerange bash -c");
    command.arg(script).arg(built("clsteer")).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut job = command.spawn().unwrap();
    let mut said = BufReader::new(job.stdout.take().unwrap()).lines().map(Result::unwrap);
    said.next();
    kill_watchers(&bed);

    let others = bed.clsteer("run --lease=3 --no-wait printenv CLSTEER_LEASE").expect(0).stdout;
    assert_eq!(others, "0000:63:00.0,0000:c3:00.0,0000:e3:00.0\n");
    writeln!(job.stdin.as_mut().unwrap()).unwrap();
    assert_eq!(said.next().unwrap(), "0000:43:00.0");
    // Jobs with another directory are no rivals.
    cards().clsteer("run --lease=4 --no-wait true").expect(0);
    let mut waiter = enqueue(&bed, "--lease=4", "waiter");
    bed.clsteer("run --lease --no-wait true").expect(75).says(&["3 of 4 GPUs are free, but kept"]);
    assert!(job.wait().unwrap().success() && waiter.wait().unwrap().success());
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
        ("--lease bin/docker run --gpus all image", "docker run $(clsteer env --format docker)"),
        ("--lease bin/systemd-run --user job", "systemd-run ... clsteer run"),
    ] {
        bed.clsteer(&format!("run {line}")).expect(2).warns(&[advice]);
    }
    for line in [
        "tmux -L none new -d job",
        "docker run -e ROCR_VISIBLE_DEVICES image job -d",
        "systemd-run --scope job",
    ] {
        bed.clsteer(&format!("run --lease bin/{line}")).expect(0);
    }
}

#[test]
fn the_watcher_keeps_no_descriptor_that_the_job_was_given() {
    let bed = cards();
    let mut shell = bed.clsteer_line("run --lease bash -c");
    shell.arg(format!(
        "exec 7>given; exec {:?} run --lease bash -c 'echo; exec cat'",
        built("clsteer")
    ));
    let mut job = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(job.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let has_it = |pid: u32| Path::new(&format!("/proc/{pid}/fd/7")).exists();
    let watchers = watchers(&bed.path("locks"));
    assert_eq!((watchers.len(), has_it(job.id())), (2, true));
    assert!(!watchers.into_iter().any(has_it));
    drop(job.stdin.take());
    job.wait().unwrap();
}
