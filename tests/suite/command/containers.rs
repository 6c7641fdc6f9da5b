//! `env --format docker` and `podman`. `amd/container_flags.rs` has what AMD's runtime makes of them.

use super::other_apis::{FIRST, SECOND, mixed, with_cuda};
use crate::bed::*;

const KFD: &str = "--device=/dev/kfd";
const NO_NVIDIA: &str = "--env=NVIDIA_VISIBLE_DEVICES=void";

#[track_caller]
fn flags(bed: &Bed, arguments: &str, status: i32) -> Vec<String> {
    let output = bed.clsteer(&format!("env --format {arguments}")).expect(status);
    output.stdout.lines().map(str::to_owned).collect()
}

#[test]
fn nvidias_gpus_go_by_uuid_as_each_engine_reads_them() {
    let bed = mixed(true);
    write(&bed.path("run/docker.pid"), "1");
    assert_eq!(flags(&bed, "docker --only 42:00.0", 0), [format!("--gpus=device={SECOND}")]);
    let both = format!("--gpus=\"device={FIRST},{SECOND}\"");
    assert_eq!(flags(&bed, "docker --only vendor=nvidia", 0), [both]);
    assert_eq!(
        flags(&bed, "podman --only 42:00.0,03:00.0,41:00.0", 0),
        [
            KFD,
            "--device=/dev/dri/renderD128",
            "--device=/dev/dri/renderD129",
            &format!("--device=nvidia.com/gpu={SECOND}"),
            &format!("--device=nvidia.com/gpu={FIRST}"),
            &format!("--env=CUDA_VISIBLE_DEVICES={SECOND},{FIRST}"),
            "--env=HIP_VISIBLE_DEVICES=0",
            "--env=ROCR_VISIBLE_DEVICES=GPU-1111aaaa2222bbbb",
        ]
    );
    let of_amd = [KFD, "--device=/dev/dri/renderD128", NO_NVIDIA];
    assert_eq!(flags(&bed, "docker --only 03:00.0", 0), of_amd);
    assert_eq!(flags(&bed, "docker --apis opencl --only 03:00.0", 0), of_amd);
    let in_a_job = bed.env("CUDA_VISIBLE_DEVICES", "GPU-42");
    assert_eq!(flags(&in_a_job, "docker", 0), [format!("--gpus=device={SECOND}")]);
}

#[test]
fn the_driver_is_asked_for_uuids_that_the_kernel_does_not_tell() {
    let bed = with_cuda(mixed(false));
    assert_eq!(flags(&bed, "docker", 0).iter().filter(|flag| flag.contains(FIRST)).count(), 1);
    // A library that is not CUDA's keeps a real one on this machine out of the test.
    std::fs::copy(library(), bed.path("libcuda.so.1")).unwrap();
    bed.clsteer("env --format docker").expect(1).says(&["nvidia-smi -L", NO_NVIDIA]);
}

#[test]
fn an_intel_gpu_needs_only_its_render_node() {
    let bed = Machine::named("intel-and-nvidia").set("pci.0.render_minor", 128).bed();
    let expected = ["--device=/dev/dri/renderD128", NO_NVIDIA];
    assert_eq!(flags(&bed, "docker --only vendor=intel", 0), expected);
}

#[test]
fn a_pin_that_is_lost_or_matches_nothing_gives_no_gpu() {
    for (config, arguments, status) in [
        ("", "docker --only dicsrete", 2),
        ("onyl = 'discrete'", "docker", 2),
        ("only = ['discrete'", "podman", 2),
        ("only = '77:00.0'", "docker", 1),
    ] {
        assert_eq!(flags(&mixed(true).config(config), arguments, status), [NO_NVIDIA], "{config}");
    }
}

#[test]
fn an_engine_gets_the_same_words_by_substitution_and_from_a_pasted_line() {
    let bed = mixed(true).config("names = '$(touch x) *'").env("CLSTEER", built("clsteer"));
    let command = "$CLSTEER env --format docker --order 42:00.0,integrated --app 'a; b'";
    let shell = |name, script: &str| bed.command(name).args(["-c", script]).run().expect(0).stdout;
    let words = shell("sh", command);
    assert!(words.contains(&format!("--gpus=\"device={SECOND},{FIRST}\"\n")), "{words}");
    assert_eq!(shell("sh", &format!("printf '%s\\n' $({command})")), words);
    assert_eq!(shell("fish", &format!("printf '%s\\n' ({command})")), words);

    let on_a_terminal = bed.command("script").args(["-qec", command, "/dev/null"]).run().expect(0);
    for name in ["sh", "fish"] {
        assert_eq!(shell(name, &format!("printf '%s\\n' {}", on_a_terminal.stdout.trim())), words);
    }
}
