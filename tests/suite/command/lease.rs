use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use crate::bed::*;
use crate::names::each;

/// Three GPUs with addresses, one of them under two drivers.
pub fn server() -> Bed {
    let mut machine = Machine::named("clover-and-rocm");
    let mut other = Machine::named("intel-and-nvidia");
    let nvidias = other.list("platform").remove(1);
    machine.list("pci").extend(other.list("pci").drain(1..));
    let in_kernel = |(device, address): (&toml::Value, &str)| -> toml::Table {
        format!("address = '{address}'\nuuid = {}", device["uuid"]).parse().unwrap()
    };
    let devices = nvidias["device"].as_array().unwrap().iter();
    let in_kernel = Vec::from_iter(devices.zip(["0000:81:00.0", "0000:01:00.0"]).map(in_kernel));
    machine.list("platform").push(nvidias);
    let machine = machine.set("nvidia", in_kernel);
    let bed = machine.bed().mode(Mode::Absent).config("names = '{pci}'");
    let locks = bed.path("locks");
    bed.env("CLSTEER_LOCKS", locks)
}

/// Four cards, for which no driver need be asked.
pub fn cards() -> Bed {
    let bed = bed("four-mi210");
    let locks = bed.path("locks");
    bed.env("CLSTEER_LOCKS", locks)
}

/// A job that has its lease, and ends with its standard input.
pub struct Job {
    pub process: Child,
    /// The program's process, which is not that of `run`.
    pub pid: u32,
    pub gpus: String,
}

impl Job {
    pub fn hold(bed: &Bed, flags: &str) -> Self {
        let mut command = bed.clsteer_line(&format!("run {flags} sh -c"));
        let mut child = command
            .arg("echo $$ $CLSTEER_ONLY; exec cat")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let (pid, gpus) = line.trim().split_once(' ').unwrap();
        Self { process: child, pid: pid.parse().unwrap(), gpus: gpus.to_owned() }
    }

    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

#[test]
fn thirty_jobs_racing_for_three_gpus_never_share_one() {
    let bed = server();
    // A directory named for what the job really sees can be made by only one job at a time.
    let script = "gpu=$(\"$0\" libOpenCL.so.1 devices) && mkdir \"busy$gpu\" && sleep 0.1 && rmdir \"busy$gpu\" && echo \"$gpu\"";
    let probe = built("examples/probe");
    let mut jobs: Vec<_> = (0..30)
        .map(|_| {
            bed.clsteer_command(&["run", "--lease", "sh", "-c", script, probe.to_str().unwrap()])
        })
        .collect();
    let seen: std::collections::BTreeSet<String> = std::thread::scope(|scope| {
        let running: Vec<_> = jobs
            .iter_mut()
            .map(|job| scope.spawn(|| job.run().expect(0).json().to_string()))
            .collect();
        running.into_iter().map(|job| job.join().unwrap()).collect()
    });
    assert_eq!(
        Vec::from_iter(seen),
        [r#"["0000:01:00.0"]"#, r#"["0000:0c:00.0@0c","0000:0c:00.0"]"#, r#"["0000:81:00.0"]"#]
    );
}

#[test]
fn gpus_are_taken_all_or_nothing_and_a_killed_holder_frees_them() {
    let bed = server();
    let mut holder = Job::hold(&bed, "--lease=2");
    assert_eq!(holder.gpus, "0000:01:00.0,0000:0c:00.0");
    bed.clsteer("run --lease=2 --no-wait true").expect(75);
    bed.clsteer("run --lease=2 --timeout 0.3 true").expect(75).says(&["waiting for 2 of 3"]);

    bed.clsteer("run --lease --no-wait true").expect(0);
    let mut waiter = bed.clsteer_line("run --lease=3 true").stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(waiter.stderr.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    holder.kill();
    assert!(waiter.wait().unwrap().success());
}

#[test]
fn a_bare_lease_takes_an_igpu_only_on_a_machine_with_no_card() {
    let bed = kept_bed("raphael-xtx").env("CLSTEER_LOCKS", "locks");
    let mut holder = Job::hold(&bed, "--lease");
    assert_eq!(holder.gpus, "0000:03:00.0");
    bed.clsteer("run --lease --no-wait true").expect(75).says(&["0 of 1 GPUs are free"]);
    bed.clsteer("run --lease=2 true").expect(1).says(&["--only gpu"]);
    bed.clsteer("run --only gpu --lease --no-wait true").expect(0);
    holder.kill();
    let laptop = Machine::named("intel-and-nvidia").without("platform.1");
    let laptop = laptop.without("pci.2").without("pci.1").bed().env("CLSTEER_LOCKS", "locks");
    laptop.clsteer("run --lease true").expect(0);
}

#[test]
fn a_gpu_is_drained_each_time_that_it_is_hidden() {
    let bed = cards().config("# why\nshow = '63:00.0'\n");
    for (edit, status) in [("hide", 1), ("show", 0), ("hide", 1)] {
        bed.clsteer(&format!("{edit} 63:00.0")).expect(0);
        bed.clsteer("run --lease=4 true").expect(status);
    }
    let config = std::fs::read_to_string(bed.path("config.toml")).unwrap();
    assert!(config.starts_with("# why\nhide = ") && !config.contains("show"), "{config}");
}

#[test]
fn a_gpu_has_one_lease_whichever_driver_shows_it_and_list_says_whose() {
    let bed = server();
    let mut holder = Job::hold(&bed, "--lease --only driver=clover");
    assert_eq!(holder.gpus, "0000:0c:00.0 driver=clover");
    bed.clsteer("run --lease --no-wait --only driver=rocm true").expect(75);
    let pid = holder.pid;
    check!(each(&each(&super::list::devices(&bed, ""), "lease"), "pid"), [null, null, pid, pid]);
    bed.clsteer("list").expect(0).says(&["leased by", &format!("(process {pid}, ")]);
    holder.kill();
}

#[test]
fn partitions_are_leased_one_by_one() {
    let bed = bed("mi300x-partitions").env("CLSTEER_LOCKS", "locks");
    let mut jobs = [(); 2].map(|()| Job::hold(&bed, "--lease --no-wait"));
    assert_eq!([&jobs[0].gpus, &jobs[1].gpus], ["0000:05:00.0", "0000:05:00.1"]);
    jobs.iter_mut().for_each(Job::kill);
}

#[test]
fn a_nested_run_or_lease_chooses_within_the_lease() {
    let bed = server();
    check!(
        bed.clsteer("run --lease CLSTEER run --only all PROBE reachable").expect(0).json(),
        ["0000:01:00.0"]
    );
    bed.clsteer("run --lease CLSTEER run --only 81:00.0 true")
        .expect(1)
        .says(&["not in this job's lease"]);
    bed.clsteer("run --lease CLSTEER run --lease=2 true").expect(1);
    check!(
        bed.clsteer("run --lease=2 CLSTEER run --lease --no-wait PROBE devices").expect(0).json(),
        ["0000:01:00.0"]
    );

    // While one sub-job has the first GPU, its sibling gets the second.
    let mut outer = bed.clsteer_line("run --lease=2 sh -c");
    let script = r#"
        mkfifo over
        "$0" run --lease sh -c 'echo held; cat over' | {
            read -r held || exit
            "$0" run --lease --no-wait printenv CLSTEER_ONLY
            : >over
        }"#;
    assert_eq!(outer.arg(script).arg(built("clsteer")).run().expect(0).stdout, "0000:0c:00.0\n");
}

#[test]
fn an_impossible_count_or_an_unusable_directory_fails_at_once() {
    server().clsteer("run --lease=4 true").expect(1).says(&["cannot lease 4 of the 3"]);
    server().clsteer("run --lease=0 true").expect(1);
    server()
        .env("CLSTEER_LOCKS", "config.toml/x")
        .clsteer("run --lease true")
        .expect(1)
        .warns(&["config.toml/x", "CLSTEER_LOCKS"]);
}

#[test]
fn a_cards_two_tiles_are_two_leases_and_both_exclude_one_of_the_whole_card() {
    let whole = Machine::named("intel-and-nvidia").without("platform.1");
    let whole = whole.without("pci.2").without("pci.1").set("pci.0.id", "8086:0bd5");
    let whole = whole.set("pci.0.address", "0000:29:00.0");
    let whole = whole.set("platform.0.device.0.pci_bus_info", "0000:29:00.0");
    let whole = whole.set("platform.0.device.0.unified_memory", false);
    let mut tiled = whole.clone().set("platform.0.device.0.uuid", "a1".repeat(16));
    let first = tiled.list("platform.0.device")[0].clone();
    tiled.list("platform.0.device").push(first);
    let tiled = tiled.set("platform.0.device.1.uuid", "a2".repeat(16)).bed();
    let locks = tiled.path("locks");
    let [tiled, whole] = [tiled, whole.bed()].map(|bed| bed.env("CLSTEER_LOCKS", &locks));

    let mut first = Job::hold(&tiled, "--lease --no-wait");
    let second = tiled.clsteer("run --lease --no-wait PROBE details").expect(0).json();
    check!(each(&second, "uuid"), ["a2".repeat(16)]);
    whole.clsteer("run --lease --no-wait true").expect(75);
    first.kill();
    let mut card = Job::hold(&whole, "--lease --no-wait");
    tiled.clsteer("run --lease --no-wait true").expect(75);
    card.kill();
}
