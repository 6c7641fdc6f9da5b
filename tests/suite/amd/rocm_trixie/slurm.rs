//! A real Slurm with one node of four MI210s, whose order in the kernel is 63, 43, e3, c3.

use crate::amd::hip::buses;
use crate::bed::*;
use crate::command::lease_file::slurm_prolog;

fn node() -> Bed {
    let bed = amd(Runtime::Trixie, "four-mi210").with_own_system().with_daemons();
    let (probe, clsteer) = (built("examples/probe"), built("clsteer"));
    // A job's `see NAME` saves what OpenCL and HIP list.
    let see = format!("exec {} libOpenCL.so.1 devices hip >\"$1$SLURM_PROCID\"", probe.display());
    write_script(&bed, "system/usr/local/bin/see", &see);
    std::fs::copy(clsteer, bed.path("system/usr/local/bin/clsteer")).unwrap();
    std::fs::copy(repository().join("tests/hosts/cluster.sh"), bed.path("cluster.sh")).unwrap();
    let no_groups = compiled("no_groups.c", "no-groups.so", &["-shared"]);
    bed.env("PATH", "/usr/local/bin:/usr/bin:/usr/sbin").env("FOR_DAEMONS", no_groups)
}

fn write_script(bed: &Bed, name: &str, text: &str) {
    write(&bed.path(name), format!("#!/bin/sh\n{text}\n"));
    set_mode(&bed.path(name), 0o755);
}

/// Runs a shell script beside the cluster. `flags` end the line of `gres.conf`.
#[track_caller]
fn submit(bed: &Bed, flags: &str, script: &str) -> Output {
    bed.command("sh").args(["cluster.sh", flags, "sh", "-ec", script]).run().expect(0)
}

/// The buses that OpenCL and HIP both listed to `see`. Its name ends in the task's rank.
#[track_caller]
fn seen(bed: &Bed, name: &str) -> Vec<String> {
    let stdout = std::fs::read_to_string(bed.path(name)).unwrap();
    let [of_opencl, of_hip] =
        buses(&Output { code: 0, stdout, stderr: String::new() }.json()).try_into().unwrap();
    assert_eq!(of_opencl, of_hip, "{name}");
    of_opencl
}

#[test]
fn with_each_flavour_of_gres_two_jobs_get_their_own_gpus_in_both_apis() {
    // The first job ends only once the second has run, and so they ran at once.
    let two_jobs = "
        srun --gres=gpu:1 sh -c 'clsteer run see first; until [ -e over ]; do sleep 0.1; done' &
        until [ -e first0 ]; do sleep 0.1; done
        srun --gres=gpu:2 sh -c 'see bare; clsteer run see second; clsteer doctor >doctor || :'
        touch over
        wait";
    for flags in ["", "Flags=amd_gpu_env", "Flags=opencl_env"] {
        let bed = node();
        submit(&bed, flags, two_jobs);
        assert_eq!(seen(&bed, "first0"), ["63"], "{flags}");
        assert_eq!(seen(&bed, "second0"), ["43", "e3"], "{flags}");
        let doctor = std::fs::read_to_string(bed.path("doctor")).unwrap();
        assert_eq!(doctor.contains("Flags=amd_gpu_env"), flags.is_empty(), "{doctor}");
        assert_eq!(doctor.contains("No problem found"), !flags.is_empty(), "{doctor}");
        if flags.is_empty() {
            // Without us the list `1,2` is applied twice.
            assert_eq!(seen(&bed, "bare0"), ["e3"]);
        }
    }
}

#[test]
fn ranks_get_a_gpu_each_and_a_job_with_no_gpu_is_warned() {
    let bed = node().env("CLSTEER_LOCKS", "locks");
    let jobs = "
        sbatch --wait -n4 --gres=gpu:4 --wrap 'srun clsteer run --per-rank see rank'
        srun -n2 --gpus-per-task=1 clsteer run --per-rank see bound
        srun clsteer run --lease see none";
    submit(&bed, "", jobs).says(&["this job has no GPU allocated", "--gres=gpu:1"]);
    let ranks = ["rank0", "rank1", "rank2", "rank3", "bound0", "bound1", "none0"];
    assert_eq!(
        ranks.map(|name| seen(&bed, name).join(",")),
        ["63", "43", "e3", "c3", "63", "43", "43"]
    );
}

#[test]
fn a_task_prolog_steers_jobs_whose_users_change_nothing() {
    let bed = node();
    write_script(&bed, "prolog", &slurm_prolog());
    let jobs = "
        sbatch --gres=gpu:1 --wrap 'see first; until [ -e over ]; do sleep 0.1; done'
        until [ -e first0 ]; do sleep 0.1; done
        srun --gres=gpu:2 see step
        sbatch --wait --gres=gpu:2 --wrap 'see batch; srun see inner'
        CLSTEER_ONLY=63:00.0 srun --gres=gpu:2 see outside
        srun see unallocated
        sbatch --wait --wrap 'see submitter; sbatch --wait --gres=gpu:2 --wrap \"see submitted\"'
        echo 'hdie = 1' >typo.toml
        CLSTEER_CONFIG=$PWD/typo.toml srun --gres=gpu:2 see typo
        touch over";
    submit(&bed, "", jobs);
    assert_eq!(seen(&bed, "first0"), ["63"]);
    for name in ["step0", "batch0", "inner0", "submitted0", "typo0"] {
        assert_eq!(seen(&bed, name), ["43", "e3"], "{name}");
    }
    for name in ["outside0", "unallocated0", "submitter0"] {
        assert_eq!(seen(&bed, name), [""; 0], "{name}");
    }
}

#[test]
#[ignore = "needs conda-forge"]
fn under_the_prolog_a_conda_environment_that_the_job_chooses_keeps_its_driver() {
    let bed = node().env("PROBE", built("examples/probe")).env("CHOSEN", dependency("pocl-7"));
    write_script(&bed, "prolog", &slurm_prolog());
    let job = "CONDA_PREFIX=$CHOSEN $PROBE $CHOSEN/lib/libOpenCL.so.1 devices";
    let devices = submit(&bed, "", &format!("srun --gres=gpu:1 sh -c '{job}'")).stdout;
    assert!(devices.contains("cpu-") && devices.matches("gfx90a").count() == 1, "{devices}");
}

#[test]
fn a_job_gets_all_its_gpus_after_a_login_on_the_submitting_host() {
    let bed = node();
    write(&bed.path("login.toml"), "only = '63:00.0'");
    let script = r#"
        eval "$(CLSTEER_CONFIG=$PWD/login.toml clsteer env --login)"
        srun --gres=gpu:4 see job"#;
    submit(&bed, "Flags=amd_gpu_env", script);
    assert_eq!(seen(&bed, "job0"), ["63", "43", "e3", "c3"]);
}
