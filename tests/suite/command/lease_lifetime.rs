//! A lease lasts as long as any process of its job, which behaves as if `run` had become it.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use super::lease::{Job, cards, server};
use crate::bed::*;

pub const WAYS: [&str; 5] = ["subprocess", "multiprocessing", "closerange", "daemon", "relay"];

pub fn with_launcher(bed: Bed) -> Bed {
    fs::copy(repository().join("tests/hosts/launcher.py"), bed.path("launcher.py")).unwrap();
    bed
}

fn pid(id: u32) -> Pid {
    Pid::from_raw(id as i32)
}

/// Starts `run --lease=4 LINE SCRIPT` in its own process group, as a shell with job control does.
fn start(bed: &Bed, line: &str, script: &str) -> Child {
    let mut command = bed.clsteer_line(&format!("run --lease=4 {line}"));
    command.arg(script).process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
    command.spawn().unwrap()
}

fn next_line(job: &mut Child) -> String {
    let mut line = String::new();
    BufReader::with_capacity(1, job.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    line.trim().into()
}

/// Starts a worker that ends with its input, and gives its id too.
fn launch(bed: &Bed, launcher: &str) -> (Child, u32) {
    let mut job = start(bed, &format!("{launcher} bash -c"), "echo $$; exec cat");
    let worker = next_line(&mut job).parse().unwrap();
    (job, worker)
}

/// The state of a process and its parent, unless it is gone.
fn state_and_parent(process: u32) -> Option<(char, u32)> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
}

fn parent(process: u32) -> u32 {
    state_and_parent(process).unwrap().1
}

#[track_caller]
fn eventually(mut is_true: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_true() {
        assert!(start.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn has_ended(process: u32) -> bool {
    state_and_parent(process).is_none_or(|(state, _)| state == 'Z')
}

/// The outer keepers of the jobs that lease in this directory, known by the file that they hold.
pub fn outer_keepers(locks: &Path) -> Vec<u32> {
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

fn listed_lease(bed: &Bed) -> serde_json::Value {
    bed.clsteer("list --json").expect(0).json()["gpus"][0]["lease"].clone()
}

#[test]
fn a_worker_keeps_the_lease_whatever_becomes_of_its_launcher_and_descriptors() {
    let bed = with_launcher(cards());
    for way in WAYS {
        holds_until_it_ends(&bed, launch(&bed, &format!("python3 launcher.py {way}")).0);
    }
    // As pam_limits does under sudo and su.
    let launcher = "prlimit --locks=unlimited python3 launcher.py daemon";
    holds_until_it_ends(&bed, launch(&bed, launcher).0);
}

#[test]
fn run_ends_with_the_program_and_list_names_the_process_that_keeps_the_lease() {
    let bed = cards();
    let mut job = start(&bed, "bash -c", "cat <&0 >/dev/null & echo $!; exit 3");
    let (input, mut worker) = (job.stdin.take(), String::new());
    // The output ends too, as no process of ours keeps it open.
    job.stdout.as_mut().unwrap().read_to_string(&mut worker).unwrap();
    assert_eq!(job.wait().unwrap().code(), Some(3));
    let lease = listed_lease(&bed);
    check!(lease["user"], bed.bare_command("id").arg("-un").run().stdout.trim());
    check!(lease["pid"], worker.trim().parse::<u32>().unwrap());
    check!(lease["command"], "cat");
    job.stdin = input;
    holds_until_it_ends(&bed, job);
}

#[test]
fn a_job_without_its_descriptors_keeps_the_lease_whichever_of_our_processes_is_killed() {
    let bed = with_launcher(cards());
    let script =
        "python3 launcher.py daemon bash -c 'echo $$; exec cat'; echo $$ >first; exec sleep 300";
    for victims in ["run", "inner", "outer", "run inner", "run outer", "group"] {
        let _ = fs::remove_file(bed.path("first"));
        let mut job = start(&bed, "bash -c", script);
        let worker: u32 = next_line(&mut job).parse().unwrap();
        let first = || fs::read_to_string(bed.path("first")).ok()?.trim().parse::<u32>().ok();
        eventually(|| first().is_some());
        let (run, program) = (job.id(), first().unwrap());
        let (inner, outer) = (parent(program), parent(parent(program)));
        for victim in victims.split(' ') {
            match victim {
                "run" => kill(pid(run), Signal::SIGKILL),
                "inner" => kill(pid(inner), Signal::SIGKILL),
                "outer" => kill(pid(outer), Signal::SIGKILL),
                _ => killpg(pid(run), Signal::SIGKILL),
            }
            .unwrap();
        }
        if victims == "outer" {
            eventually(|| has_ended(outer));
            check!(listed_lease(&bed)["pid"], program);
            kill(pid(program), Signal::SIGKILL).unwrap();
        }
        let input = job.stdin.take();
        assert_eq!(job.wait().unwrap().signal(), Some(9), "{victims}");
        eventually(|| has_ended(program) && listed_lease(&bed)["pid"] == worker);
        job.stdin = input;
        holds_until_it_ends(&bed, job);
    }
}

#[test]
fn with_both_keepers_killed_the_inherited_descriptor_keeps_the_lease() {
    let bed = cards();
    let mut job = start(&bed, "bash -c", "cat <&0 & echo $$; wait");
    let inner = parent(next_line(&mut job).parse().unwrap());
    for keeper in [parent(inner), inner] {
        kill(pid(keeper), Signal::SIGKILL).unwrap();
        eventually(|| has_ended(keeper));
    }
    holds_until_it_ends(&bed, job);
}

#[test]
fn a_nested_lease_keeps_all_of_the_outer_one() {
    let bed = with_launcher(cards());
    let inner = "python3 launcher.py daemon";
    let launcher = format!("python3 launcher.py closerange CLSTEER run --lease {inner}");
    holds_until_it_ends(&bed, launch(&bed, &launcher).0);
}

#[test]
fn helpers_that_outlive_the_job_do_not_keep_its_lease() {
    let bed = cards();
    // Each is `cat` or Python under a helper's name and command line, and inherits the locks.
    let script = r#"
        ln -sf "$(command -v cat)" "$NAME"
        [[ $LINE ]] && ln -sf "$(python3 -c 'import sys; print(sys.executable)')" "$NAME"
        (sleep 0.1; exec "./$NAME" ${LINE:+-c 'import sys; sys.stdin.read()'} $LINE) <&0 &
        echo $!"#;
    for (name, line, is_helper) in [
        ("ssh-agent", "", true),
        ("gpg-agent", "", true),
        ("dbus-daemon", "", true),
        ("podman pause", "", true),
        ("catatonit", "-P", true),
        ("ssh", "/tmp/control [mux]", true),
        ("ssh", "-W [host]:22 jump", true),
        ("ssh", "host program", false),
        ("catatonit", "-- program", false),
    ] {
        let mut command = bed.clsteer_line("run --lease=4 bash -c");
        command.arg(script).env("NAME", name).env("LINE", line);
        let mut job = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let process: u32 = next_line(&mut job).parse().unwrap();
        let comm = || fs::read_to_string(format!("/proc/{process}/comm")).unwrap();
        eventually(|| comm().trim() == name);
        if is_helper {
            bed.clsteer("run --lease=4 --timeout 60 true").expect(0);
            assert!(!has_ended(process), "{name}");
            job.wait().unwrap();
        } else {
            holds_until_it_ends(&bed, job);
        }
    }
}

#[test]
fn the_program_has_no_child_of_ours_and_its_own_status() {
    let bed = cards();
    let mut command = bed.clsteer_line("run --lease python3 -c");
    command.arg("import os\ntry: os.wait()\nexcept ChildProcessError: exit(7)").run().expect(7);
    bed.clsteer("run --lease no-such-program").expect(127).says(&["cannot run"]);
    for signal in [libc::SIGINT, libc::SIGSEGV, libc::SIGKILL, libc::SIGPIPE, libc::SIGRTMIN() + 1]
    {
        let mut job = start(&bed, "sh -c", &format!("ulimit -c 0; kill -{signal} $$"));
        assert_eq!(job.wait().unwrap().signal(), Some(signal));
    }
    // It is free for a job that follows at once.
    Job::hold(&bed, "--lease=4 --no-wait").kill();
}

#[test]
fn the_program_has_the_signal_settings_and_process_group_that_it_has_without_a_lease() {
    let bed = cards();
    let seen = |flags: &str| {
        let mut command = bed.command("env");
        command.args(["--ignore-signal=HUP,CHLD", "--block-signal=USR1"]).arg(built("clsteer"));
        command.args(flags.split(' ')).args(["grep", "-E", "^(Sig[BI]|NSpgid|NSsid)"]);
        command.arg("/proc/self/status").run().expect(0).stdout
    };
    assert_eq!(seen("run --lease"), seen("run"));
}

/// Prints each signal that it gets. Real-time signals are queued, so a duplicate would show.
const PRINTS_SIGNALS: &str = "
import os, signal
wanted = [signal.SIGTERM, signal.SIGRTMIN, signal.SIGRTMIN + 1]
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print(os.getpid(), flush=True)
while (got := signal.sigwait(wanted)) != signal.SIGTERM: print(got - signal.SIGRTMIN, flush=True)";

#[test]
fn a_signal_to_run_or_to_its_process_group_reaches_the_program_once() {
    let bed = cards();
    let own_group = format!("import os; os.setpgid(0, 0){PRINTS_SIGNALS}");
    for script in [PRINTS_SIGNALS, &own_group] {
        let mut job = start(&bed, "python3 -c", script);
        next_line(&mut job);
        let run = job.id() as i32;
        for (target, nth) in [(-run, 0), (run, 1), (run, 0), (-run, 1), (run, 0)] {
            // SAFETY: the call takes no pointer.
            unsafe { libc::kill(target, libc::SIGRTMIN() + nth) };
            assert_eq!(next_line(&mut job), nth.to_string());
        }
        kill(pid(job.id()), Signal::SIGTERM).unwrap();
        assert_eq!(next_line(&mut job), "");
        assert!(job.wait().unwrap().success());
    }
}

#[test]
fn run_stops_and_continues_with_the_program() {
    let bed = cards();
    let (job, program) = launch(&bed, "env");
    let (run, group) = (pid(job.id()), Pid::from_raw(-(job.id() as i32)));
    for (target, signal) in [
        (group, Signal::SIGTSTP),
        (run, Signal::SIGTSTP),
        (pid(program), Signal::SIGTTIN),
        (pid(program), Signal::SIGSTOP),
        (group, Signal::SIGSTOP),
    ] {
        let is_stopped = || state_and_parent(program).unwrap().0 == 'T';
        kill(target, signal).unwrap();
        assert_eq!(
            waitpid(run, Some(WaitPidFlag::WUNTRACED)),
            Ok(WaitStatus::Stopped(run, signal))
        );
        eventually(is_stopped);
        kill(target, Signal::SIGCONT).unwrap();
        assert_eq!(waitpid(run, Some(WaitPidFlag::WCONTINUED)), Ok(WaitStatus::Continued(run)));
        let is_idle = |process| state_and_parent(process).unwrap().0 == 'S';
        eventually(|| [program, parent(program), job.id()].into_iter().all(is_idle));
    }
    holds_until_it_ends(&bed, job);
}

#[test]
fn activated_sockets_are_the_programs() {
    let script = r#"LISTEN_PID=$$ exec "$0" run --lease sh -c '[ "$LISTEN_PID" = $$ ]'"#;
    cards().command("sh").args(["-c", script]).arg(built("clsteer")).run().expect(0);
}

#[test]
fn the_program_reads_the_terminal() {
    let line = "run --lease sh -c 'read -r word </dev/tty; echo got $word; exit 4'";
    cards().clsteer_on_terminal(line, "typed\n").expect(4).says(&["got typed"]);
}

#[test]
fn only_a_command_that_is_certain_to_lose_the_environment_is_refused() {
    let bed = server();
    for program in ["docker", "podman", "su", "sudo", "systemd-run", "tmux"] {
        let path = bed.path(&format!("bin/{program}"));
        write(&path, "#!/bin/sh\n[ \"$*\" != '-L none list-sessions' ]\n");
        set_mode(&path, 0o755);
    }
    for (line, advice) in [
        ("--lease bin/sudo job", "sudo clsteer run"),
        ("--lease bin/sudo podman run image", "sudo clsteer run"),
        ("--only 01:00.0 bin/sudo -u other -i job -E", "sudo clsteer run"),
        ("--lease bin/su - other -c job", "su - USER -c 'clsteer run"),
        ("--lease bin/tmux new -d job", "tmux new -d clsteer run"),
        ("--only 01:00.0 bin/tmux -L own new-window job", "tmux new -d clsteer run"),
        ("--lease bin/docker run --rm --name x -itd image", "docker run -d ... IMAGE clsteer run"),
        ("--lease bin/docker run --gpus all image", "docker run $(clsteer env --format docker)"),
        ("--lease bin/systemd-run --user job", "systemd-run ... clsteer run"),
    ] {
        bed.clsteer(&format!("run {line}")).expect(2).warns(&[advice]);
    }
    for line in [
        "--lease bin/sudo -E job",
        "--lease bin/sudo --preserve-env=CUDA_VISIBLE_DEVICES job",
        "--lease bin/su other -c job",
        "--lease bin/su - -w CUDA_VISIBLE_DEVICES other",
        "--lease bin/tmux -L none new -d job",
        "--lease bin/tmux send-keys new",
        "--lease bin/docker run -e CUDA_VISIBLE_DEVICES --gpus all image job -d",
        "--lease=3 bin/docker run --gpus all image",
        "--lease bin/podman run -d --env-host image",
        "--lease bin/systemd-run --scope job",
        "--only 0 bin/systemd-run -E CUDA_VISIBLE_DEVICES job",
        "--only 0 bin/docker exec web npm run build",
        "--only 0 bin/docker run -d --device /dev/kfd --device /dev/dri/renderD128 image",
        "--hide 01:00.0 bin/sudo job",
    ] {
        bed.clsteer(&format!("run {line}")).expect(0);
    }
}
