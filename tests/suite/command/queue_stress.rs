//! Many jobs of several sizes, users and launchers on 64 partitions, some of them killed, and
//! half of their outer keepers.

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;

use super::lease_file::on_own_host;
use super::lease_lifetime::{WAYS, outer_keepers, with_launcher};
use crate::bed::*;

/// MI300X in eight partitions each.
pub fn partitions(count: usize) -> Machine {
    let mut text = String::from("[[kfd]]\nnode = 0\n");
    for node in 0..count {
        let address =
            format!("address = '0000:{:02x}:00.{}'\nid = '1002:74a1'\n", node / 8 + 1, node % 8);
        text += &format!(
            "[[kfd]]\nnode = {}\n{address}gfx_target_version = 90402\ncompute_units = 38\n\
             render_minor = {}\n",
            node + 1,
            node + 128
        );
        if node % 8 == 0 {
            text += &format!("[[pci]]\n{address}");
        }
    }
    Machine(text.parse().unwrap())
}

/// A second lock on each GPU, which owes nothing to clsteer, fails if two jobs have that GPU.
/// A job that is to be killed waits for that, as on a fast machine it would end first.
const JOB: &str = r#"
    for gpu in ${0//,/ }; do
        exec {lock}<"witness/$gpu"
        flock --nonblock $lock || echo "$gpu" >>twice
    done
    [[ $IS_TO_BE_KILLED ]] && exec sleep 60
    sleep 0.02
    echo "$0" >>ran"#;

/// `scripts/stress` sets this.
pub fn rounds() -> Option<usize> {
    std::env::var("CLSTEER_TEST_ROUNDS").ok()?.parse().ok()
}

struct Submission {
    command: Command,
    killed_after: Option<Duration>,
}

fn submissions(bed: &Bed, count: usize) -> Vec<Submission> {
    let mut random = fastrand::Rng::with_seed(13);
    let template = bed.unprivileged(&bed.clsteer_line("run"));
    let submission = |_| {
        let size = random.choice([1, 1, 1, 1, 2, 2, 4, 8, 16, 64]).unwrap();
        let mut command = bed.bare_command(template.get_program());
        command.envs(template.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let killed_after =
            (random.u8(..10) == 0).then(|| Duration::from_millis(random.u64(..1500)));
        let launcher = match random.usize(..WAYS.len() + 2) {
            _ if killed_after.is_some() => String::new(),
            0 => String::new(),
            1 => "setsid --fork".into(),
            nth => format!("python3 launcher.py {}", WAYS[nth - 2]),
        };
        let script = format!(r#"exec {launcher} bash -c "$0" "$CLSTEER_LEASE""#);
        command.args(["run", &format!("--lease={size}"), "sh", "-c", &script, JOB]);
        if is_root() {
            command.uid(random.u32(60001..=60004));
        }
        command.env("TMPDIR", bed.path("shared")).stderr(Stdio::null());
        command.envs(killed_after.map(|_| ("IS_TO_BE_KILLED", "1")));
        Submission { command, killed_after }
    };
    (0..count).map(submission).collect()
}

#[test]
fn stress_no_gpu_is_held_twice_and_every_job_that_is_not_killed_runs() {
    const AT_ONCE: usize = 50;
    let count = rounds().map_or(60, |rounds| rounds / 2);
    let bed = with_launcher(partitions(64).bed()).env("CLSTEER_LOCKS", "shared/locks");
    for node in 0..64 {
        write(&bed.path(&format!("witness/0000:{:02x}:00.{}", node / 8 + 1, node % 8)), "");
    }
    bed.bare_command("sh")
        .args(["-ec", "umask 0; mkdir -m 1777 shared; touch twice ran"])
        .run()
        .expect(0);

    let (waiting, killed) = (Mutex::new(submissions(&bed, count)), Mutex::new(0));
    let next = || waiting.lock().pop();
    let mut killed_keepers = BTreeSet::new();
    std::thread::scope(|scope| {
        let users = [(); AT_ONCE].map(|()| {
            scope.spawn(|| {
                while let Some(Submission { mut command, killed_after }) = next() {
                    let Some(delay) = killed_after else {
                        // Some launchers crash. The pipe ends with the job's last process.
                        command.output().unwrap();
                        continue;
                    };
                    let mut job = command.spawn().unwrap();
                    std::thread::sleep(delay);
                    job.kill().unwrap();
                    *killed.lock() += usize::from(!job.wait().unwrap().success());
                }
            })
        });
        while !users.iter().all(|user| user.is_finished()) {
            for keeper in outer_keepers(&bed.path("shared/locks")) {
                if keeper % 2 == 0 && kill(Pid::from_raw(keeper as i32), Signal::SIGKILL).is_ok() {
                    killed_keepers.insert(keeper);
                }
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    });
    let read = |name| std::fs::read_to_string(bed.path(name)).unwrap();
    let (ran, killed) = (read("ran").lines().count(), killed.into_inner());
    println!("of {count} jobs, {killed} were killed and {ran} ran");
    println!("{} keepers were killed", killed_keepers.len());
    assert_eq!(read("twice"), "");
    assert!(killed > 0 && !killed_keepers.is_empty());
    assert_eq!(ran + killed, count);
}

#[test]
fn stress_a_long_queue_on_a_small_tmpfs_keeps_its_order_and_leaves_nothing() {
    let count = rounds().unwrap_or(12);
    // Each joins once the one before it waits, so no more than one is ever busy.
    let script = r#"
        install -m 666 /dev/null shared/ran
        mkfifo shared/told
        exec 3<>shared/told
        hold "$clsteer" run --lease
        for nth in $(seq "$COUNT"); do
            as $((60001 + nth % 4)) "$clsteer" run --lease=64 sh -c "echo $nth >>shared/ran" 2>&3 &
            read -r told <&3
            [[ $told == *waiting* ]] || { echo "$told" >&2; exit 1; }
        done
        release
        seq "$COUNT" | cmp - shared/ran
        find /run/lock -mindepth 1"#;
    let output = on_own_host(&partitions(64).bed().env("COUNT", count.to_string()), script);
    assert_eq!(output.stdout, "/run/lock/clsteer\n/run/lock/clsteer/leases\n");
    println!("{count} waiters ran in their order");
}
