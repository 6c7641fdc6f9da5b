//! Programs that ship a binary for each device name, and the builds that make those.

use super::desktop;
use crate::bed::*;

for_each_runtime!(
    a_binary_for_the_repaired_name_computes,
    other_binaries_get_the_drivers_own_verdict,
    an_offline_build_gets_one_binary_for_each_name,
    a_build_host_keeps_amds_platform_last,
);

const BUILD_FAILURE: i32 = -11;

/// A machine with one card under an override.
fn overridden(runtime: Runtime, id: &str, gfx_target_version: i64, value: &str) -> Bed {
    let machine = Machine::named("xtx-raphael").with_chip("03", id, gfx_target_version);
    let bed = machine.on(runtime).env("ROCR_VISIBLE_DEVICES", "0");
    bed.env("HSA_OVERRIDE_GFX_VERSION", value).executing()
}

fn rx_6700_xt(runtime: Runtime) -> Bed {
    overridden(runtime, "1002:73df", 100301, "10.3.0")
}

/// Writes `NAME.co` for each name, without clsteer.
fn with_binaries(bed: Bed, names: &str) -> Bed {
    let bed = bed.mode(Mode::Absent);
    bed.probe(&format!("compile-offline:{names}"));
    bed.mode(Mode::First)
}

fn a_binary_for_the_repaired_name_computes(runtime: Runtime) {
    for (bed, names, gpu) in [
        (rx_6700_xt(runtime), "gfx1030,gfx1031", "gfx1031@03"),
        (overridden(runtime, "1002:7fff", 110003, "11.0.0"), "gfx1100,gfx1103", "gfx1103@03"),
    ] {
        let bed = with_binaries(bed, names);
        check!(bed.see("devices binary-saxpy"), [[gpu], ALL_RIGHT]);
        let bed = bed.mode(Mode::Absent);
        check!(bed.see("binary-saxpy"), ALL_RIGHT);
        assert_eq!(bed.take_saxpy_gpus(), [gpu; 2]);
    }
}

fn other_binaries_get_the_drivers_own_verdict(runtime: Runtime) {
    let mut bed = with_binaries(rx_6700_xt(runtime), "gfx1030,gfx1031,gfx1100");
    let [for_override, for_chip, for_another_chip] = ["gfx1030.co", "gfx1031.co", "gfx1100.co"]
        .map(|name| std::fs::read(bed.path(name)).unwrap());
    for binary in [&for_override[..], &for_another_chip, &for_chip[..40], b"not an ELF file"] {
        write(&bed.path("gfx1030.co"), binary);
        write(&bed.path("gfx1031.co"), binary);
        let verdict = |bed: &Bed| {
            let output = bed.probe_command("binary-saxpy").run();
            (output.code, output.stdout)
        };
        let steered = verdict(&bed);
        bed = bed.mode(Mode::Absent);
        assert_eq!(steered, verdict(&bed));
        bed = bed.mode(Mode::First);
    }

    // A name that is not repaired invites no binary for the true chip.
    write(&bed.path("gfx1030.co"), for_chip);
    if runtime.version() >= (6, 4) {
        check!(bed.config("names = 'keep'").probe("binary-saxpy").json(), BUILD_FAILURE);
    }
}

fn an_offline_build_gets_one_binary_for_each_name(runtime: Runtime) {
    let compiled = ["gfx1030=gfx1030", "gfx1031=gfx1031"];
    let steps = "devices compile-offline:gfx1030,gfx1031 devices";
    check!(rx_6700_xt(runtime).see(steps), [["gfx1031@03"], compiled, ["gfx1030@03"]]);
}

fn a_build_host_keeps_amds_platform_last(runtime: Runtime) {
    let cpu = Machine::named("cpu-before-gpu").without("platform.0.device.1");
    let cpu = cpu.set("platform.0.name", POCL).set("platform.0.suffix", "POCL");
    let cpu = cpu.set("platform.0.library", "libpocl.so").bed();
    let with_cpu = |mut bed: Bed| {
        bed.drivers.extend(cpu.drivers.clone());
        bed.with_mounts(vec![(cpu.path("lib"), cpu.path("lib"))])
    };
    let no_gpu = with_cpu(desktop(runtime).env("KFD_SIM_CGROUP", "0"));
    check!(no_gpu.probe("platforms").json(), [POCL, AMD]);
    for rule in ["hide = 'gpu'", "skip-gpus = 'gpu'"] {
        check!(with_cpu(desktop(runtime)).config(rule).probe("platforms").json(), [POCL]);
    }
}
