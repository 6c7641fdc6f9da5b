//! The order in which waiting jobs get their leases.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use super::lease::{Job, server};
use crate::bed::*;
use crate::names::each;

/// Starts a job that has to wait, and returns once it does. It then adds its name and GPUs to `log`.
pub fn enqueue(bed: &Bed, flags: &str, name: &str) -> Child {
    let mut command = bed.clsteer_line(&format!("run {flags} sh -c"));
    command.arg(format!("echo {name} $CLSTEER_LEASE >>log")).stderr(Stdio::piped());
    let mut job = command.spawn().unwrap();
    let mut line = String::new();
    BufReader::new(job.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert!(line.contains("waiting for"), "{line}");
    job
}

fn finish(bed: &Bed, jobs: impl IntoIterator<Item = Child>) -> String {
    jobs.into_iter().for_each(|mut job| assert!(job.wait().unwrap().success()));
    fs::read_to_string(bed.path("log")).unwrap()
}

fn signal(process: u32, name: &str) {
    let script = format!("kill -{name} {process}");
    Command::new("sh").args(["-c", &script]).run().expect(0);
}

#[test]
fn jobs_start_in_the_order_in_which_they_came_and_a_killed_one_holds_up_no_one() {
    let bed = server();
    let mut holder = Job::hold(&bed, "--lease --only 01:00.0");
    let names = ["a", "b", "killed", "c", "d"];
    let mut jobs = Vec::from(names.map(|name| enqueue(&bed, "--lease --only 01:00.0", name)));
    let listed = bed.clsteer("list --json").expect(0).json();
    check!(each(&listed["waiters"], "pid"), Vec::from_iter(jobs.iter().map(Child::id)));
    assert!(listed["waiters"][0]["since"].is_u64());
    bed.clsteer("list").expect(0).says(&["waits for 1", "0000:01:00.0,", "since"]);
    // No one waits for the other GPUs.
    bed.clsteer("run --lease=2 --no-wait true").expect(0);

    let mut killed = jobs.remove(2);
    killed.kill().unwrap();
    killed.wait().unwrap();
    holder.kill();
    assert_eq!(finish(&bed, jobs).replace(" 0000:01:00.0\n", ""), "abcd");
}

#[test]
fn small_jobs_that_come_later_do_not_starve_a_large_one() {
    let bed = server();
    let mut holder = Job::hold(&bed, "--lease");
    let large = enqueue(&bed, "--lease=3", "large");
    // Two GPUs are free, and kept for the large job.
    let small = [(); 5].map(|()| enqueue(&bed, "--lease", "small"));
    let reason = "2 of 3 GPUs are free, but reserved for jobs earlier in the queue";
    bed.clsteer("run --lease --no-wait true").expect(75).says(&[reason]);
    holder.kill();
    let log = finish(&bed, small.into_iter().chain([large]));
    assert!(log.starts_with("large") && log.lines().count() == 6, "{log}");
}

#[test]
fn a_waiter_that_is_stopped_is_passed() {
    let bed = server();
    let mut holder = Job::hold(&bed, "--lease");
    let stopped = enqueue(&bed, "--lease=3", "stopped");
    signal(stopped.id(), "STOP");
    bed.clsteer("run --lease --timeout 60 true").expect(0);
    signal(stopped.id(), "CONT");
    holder.kill();
    assert!(finish(&bed, [stopped]).starts_with("stopped"));
}

#[test]
fn a_gpu_that_is_hidden_while_a_job_waits_is_not_taken() {
    let bed = server();
    let mut first = Job::hold(&bed, "--lease");
    let mut others = Job::hold(&bed, "--lease=2");
    let mut job = enqueue(&bed, "--lease", "job");
    write(&bed.path("config.toml"), format!("hide = '{}'", first.gpus));
    first.kill();
    let mut line = String::new();
    BufReader::new(job.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert!(line.contains("waiting for 1 of 2"), "{line}");
    others.kill();
    let log = finish(&bed, [job]);
    assert!(log.starts_with("job 0000:") && !log.contains(&first.gpus), "{log}");
}

#[test]
fn the_variables_of_a_lease_that_has_ended_give_no_right_to_its_gpu() {
    let bed = server();
    let stale = bed.clsteer("run --lease env").expect(0).stdout;
    let in_tmux = || {
        let mut command = bed.clsteer_line("run --lease --no-wait true");
        command.envs(stale.lines().filter_map(|line| line.split_once('='))).run()
    };
    let mut holder = Job::hold(&bed, "--lease");
    in_tmux().expect(75).says(&["left over from a lease that has ended"]);
    holder.kill();
    in_tmux().expect(0);
}

#[test]
fn on_a_terminal_a_waiter_says_who_is_ahead() {
    let bed = server();
    let mut holder = Job::hold(&bed, "--lease=3");
    let earlier = enqueue(&bed, "--lease", "earlier");
    bed.clsteer_on_terminal("run --lease --timeout 0.1 true", "").expect(75).says(&[
        "0000:01:00.0 is leased by",
        &format!("(process {}, ", holder.pid),
        "other jobs that wait for them: 1",
    ]);
    holder.kill();
    finish(&bed, [earlier]);
}
