//! Allocations, ranks and the formats of `env`. `amd/rocm_trixie/slurm.rs` has a real scheduler.

use serde_json::Value;

use super::HOSTILE;
use crate::bed::*;
use crate::names::each;

/// Four MI210s whose order in the kernel is 63, 43, e3, c3. ROCm lists those at these places, as it
/// would under its variable, and rusticl lists all.
fn node(places: &[usize]) -> Machine {
    let mut machine = Machine::named("four-mi210");
    let all = std::mem::take(machine.list("platform.0.device"));
    machine.list("platform.0.device").extend(places.iter().map(|&place| all[place].clone()));
    let device = |bus| {
        format!(
            "[[device]]\nname = 'AMD Instinct MI210 (radeonsi, aldebaran)'\nvendor_id = 0x1002\n\
             pci_bus_info = '0000:{bus}:00.0'\n"
        )
    };
    let rusticl = "library = 'libRusticlOpenCL.so.1'\nname = 'rusticl'\nversion = 'OpenCL 3.0'\n\
                   suffix = 'MESA'\n";
    let text = rusticl.to_owned() + &["43", "63", "c3", "e3"].map(device).concat();
    machine.list("platform").push(text.parse::<toml::Table>().unwrap().into());
    machine
}

fn job(machine: &Machine, allocation: &str) -> Bed {
    let bed = machine.bed().env("CLSTEER_NAMES", "{pci}").env("CLSTEER_LOCKS", "locks");
    bed.env("SLURM_JOB_ID", "7").env("ROCR_VISIBLE_DEVICES", allocation)
}

fn buses(devices: &Value) -> Vec<&str> {
    devices.as_array().unwrap().iter().map(|label| &label.as_str().unwrap()[5..7]).collect()
}

#[test]
fn an_allocation_binds_every_driver_inside_any_schedulers_job_and_not_outside() {
    let outside = || job(&node(&[2]), "2").unset("SLURM_JOB_ID");
    assert_eq!(buses(&outside().see("devices")), ["e3", "43", "63", "c3", "e3"]);
    for id in ["SLURM_JOB_ID", "FLUX_JOB_ID", "PBS_JOBID"] {
        let bed = outside().env(id, "7").config("show = 'all'");
        assert_eq!(buses(&bed.see("devices")), ["e3", "e3"]);
        assert_eq!(buses(&bed.see("reachable")), ["e3", "e3"]);
    }
    let bed = job(&node(&[2]), "GPU-5555eeee6666abe3");
    assert_eq!(buses(&bed.see("devices")), ["e3", "e3"]);
    check!(bed.clsteer("list --json").expect(0).json()["grant"], ["0000:e3:00.0"]);
    bed.clsteer("list").expect(0).quiet().says(&["hidden: not in this job's allocation"]);
    let without_rusticl = job(&node(&[2]).without("platform.1"), "2").clsteer("list -a").expect(0);
    assert_eq!(without_rusticl.stdout.matches("not in this job's allocation").count(), 3);
    assert_eq!(without_rusticl.stdout.matches("ROCR_VISIBLE_DEVICES=").count(), 1);
    check!(job(&node(&[]), "").see("devices"), []);
}

#[test]
fn an_allocations_order_stands_and_a_pin_chooses_within_it() {
    let bed = job(&node(&[2, 0]), "2,0");
    assert_eq!(buses(&bed.see("devices")), ["e3", "63", "e3", "63"]);
    let bed = bed.config("order = '63:00.0'");
    assert_eq!(buses(&bed.see("devices")), ["63", "e3", "63", "e3"]);
    let bed = bed.config("only = '43:00.0, e3:00.0 driver=rusticl'");
    assert_eq!(buses(&bed.see("devices")), ["e3"]);
    let (bed, message) = (bed.config("only = '43:00.0'"), "allocation: 0000:e3:00.0, 0000:63:00.0");
    check!(bed.probe("devices").warns(&[message, "ROCR_VISIBLE_DEVICES"]).json(), []);
    bed.clsteer("run true").expect(1).says(&[message]);
}

#[test]
fn under_a_device_cgroup_the_indexes_count_what_is_left() {
    let mut machine = node(&[3]);
    for (nth, access) in [(1, "withheld"), (2, "withheld"), (3, "allowed"), (4, "allowed")] {
        machine = machine.set(&format!("kfd.{nth}.access"), access);
    }
    let bed = job(&machine, "1");
    assert_eq!(buses(&bed.see("devices")), ["c3", "c3"]);
    bed.clsteer("run --lease=2 true").expect(1).says(&["2 of the 1", "allocation is 0000:c3:00.0"]);
    // Here the scheduler confines the job, and needs no variable.
    let confined = bed.unset("ROCR_VISIBLE_DEVICES");
    confined.clsteer("run --lease=2 true").expect(0).quiet();
    confined.clsteer("run --lease=3 true").expect(1);
}

#[test]
fn partitions_and_nvidias_gpus_are_allocated_one_by_one() {
    let machine = Machine::named("mi300x-partitions").without("platform.0.device.0");
    let listed = job(&machine, "1").clsteer("list --json").expect(0).json();
    check!(listed["grant"], ["0000:05:00.1"]);

    let mut machine = Machine::named("intel-and-nvidia").without("platform.1.device.1");
    for nth in [1, 2] {
        machine = machine.set(&format!("pci.{nth}.kernel_driver"), "nvidia");
    }
    let bed = job(&machine, "0").env("CUDA_VISIBLE_DEVICES", "0");
    assert_eq!(buses(&bed.see("devices")), ["81"]);
}

#[test]
fn a_list_that_is_repeated_in_stacking_variables_is_delivered_once() {
    let bed = job(&node(&[2]), "1,2").env("GPU_DEVICE_ORDINAL", "1,2");
    let bed = bed.env("CUDA_VISIBLE_DEVICES", "1,2");
    let lines = bed.clsteer("env").expect(0).stdout;
    assert!(lines.contains("unset GPU_DEVICE_ORDINAL") && lines.contains("unset CUDA_VISIBLE"));
    assert!(!lines.contains("ROCR_VISIBLE_DEVICES"));
    bed.clsteer("list").expect(0).warns(&["twice", "clsteer run"]);
    let findings = bed.clsteer("doctor --json").expect(1).says(&["Flags=amd_gpu_env"]).json();
    check!(findings["findings"][0]["id"], "clashing-filters");
    // Outside a job, the user may have meant it.
    assert!(!bed.unset("SLURM_JOB_ID").clsteer("env").expect(0).stdout.contains("unset"));
}

#[test]
fn each_launchers_local_rank_picks_a_gpu_in_turn() {
    let bed = || bed("two-xtx").env("SLURM_LOCALID", "0");
    let line = "run --per-rank PROBE reachable";
    for name in [
        "SLURM_LOCALID",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "MPI_LOCALRANKID",
        "FLUX_TASK_LOCAL_ID",
        "LOCAL_RANK",
    ] {
        check!(bed().env(name, "1").clsteer(line).expect(0).json(), ["gfx1100@c3"]);
    }
    check!(bed().env("LOCAL_RANK", "2").clsteer(line).expect(0).json(), ["gfx1100@03"]);
    bed().env("LOCAL_RANK", "-1").clsteer(line).expect(2).warns(&["LOCAL_RANK", "not a rank"]);
    bed().unset("SLURM_LOCALID").clsteer(line).expect(2).warns(&["srun clsteer run"]);
}

#[test]
fn text_stays_text_in_every_format_of_env() {
    let (bed, name) = (bed("two-xtx"), format!("{HOSTILE} \\' end"));
    let lines =
        |format, name| bed.clsteer_command(&["env", "--format", format, "--app", name]).run();
    for shell in ["sh", "fish"] {
        let script = lines(shell, &name).expect(0).stdout + "printenv CLSTEER_APP";
        let printed = bed.bare_command(shell).args(["-c", &script]).run().expect(0).stdout;
        assert_eq!(printed, format!("{name}\n"));
    }
    assert!(!bed.path("harmed").exists());
    for (format, start) in [("slurm", "export "), ("env-file", "")] {
        let line = format!("{start}CLSTEER_APP={name}");
        assert!(lines(format, &name).expect(0).stdout.lines().any(|printed| printed == line));
        assert_eq!(lines(format, "a\nexport B=c").expect(2).warns(&["line break"]).stdout, "");
    }
}

#[test]
fn a_fleets_config_is_checked_against_each_report() {
    let ci = Machine::default().bed();
    for node in ["two-xtx", "four-mi210"] {
        write(&ci.path(node), bed(node).clsteer("report").expect(0).stdout);
    }
    let statuses = |config: &str| {
        write(&ci.path("config.toml"), config);
        ["two-xtx", "four-mi210"].map(|node| ci.clsteer(&format!("doctor --machine {node}")).code)
    };
    assert_eq!(statuses("only = 'discrete'"), [0, 0]);
    assert_eq!(statuses("only = 'gfx90a'"), [1, 0]);
    assert_eq!(statuses("[[app]]\nmatch = 'solver'\nonly = 'gfx1100'"), [0, 1]);
    let found = ci.clsteer("doctor --json --machine four-mi210").expect(1).json();
    check!(each(&found["findings"], "id"), ["rule-matches-nothing"]);
    assert_eq!(statuses("onyl = 'discrete'"), [1, 1]);
    ci.clsteer("doctor --machine absent").expect(2);
}
