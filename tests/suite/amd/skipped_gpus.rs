//! One GPU that the runtime cannot handle does not take the others down.

use super::{IGPU, XTX, desktop, findings};
use crate::bed::*;

for_each_runtime!(
    skipping_a_polaris_card_brings_the_other_back,
    doctor_names_a_render_node_that_costs_every_gpu,
    two_files_make_a_program_compute_beside_a_skipped_card_and_an_overridden_igpu,
    the_users_variables_still_name_the_same_gpus,
);

fn skipping_a_polaris_card_brings_the_other_back(runtime: Runtime) {
    const W6800: &str = "gfx1030@03";
    let machine = Machine::named("polaris-xtx").with_chip("03", "1002:73a3", 100300);
    let bed = machine.on(runtime).config("skip-gpus = ['gfx803']");
    check!(bed.see("targets hip"), [[W6800], [W6800]]);
    let bed = bed.executing();
    check!(bed.probe("saxpy hip-saxpy").json(), [ALL_RIGHT, ALL_RIGHT]);
    assert_eq!(bed.take_saxpy_gpus(), [W6800; 2]);
    bed.clsteer("list").expect(0).says(&["0000:0a:00.0", "skip-gpus `gfx803`"]);
    check!(findings(&bed, 0), []);
    check!(bed.mode(Mode::Last).see("devices"), [W6800]);
}

/// The system's linker does not search `/usr/local/lib`, as on Arch and Fedora.
fn two_files_make_a_program_compute_beside_a_skipped_card_and_an_overridden_igpu(runtime: Runtime) {
    let (mut machine, mut polaris) = (Machine::named("raphael-xtx"), Machine::named("polaris-xtx"));
    machine.list("kfd").push(polaris.list("kfd")[1].clone());
    machine.list("pci").push(polaris.list("pci")[1].clone());
    let machine = machine.set("kfd.3.node", 3).set("kfd.3.render_minor", 130);
    let bed = machine.on(runtime).with_own_system().executing();
    let bed = bed.user_config("skip-gpus = ['gfx803']");
    std::fs::remove_file(bed.path("system/etc/ld.so.conf.d/libc.conf")).unwrap();
    assert!(!bed.probe_command("saxpy").run().stdout.contains(ALL_RIGHT));
    bed.take_dispatches();

    bed.unpack_tarball();
    check!(bed.probe("devices saxpy saxpy:15").json(), [[XTX, IGPU], ALL_RIGHT, ALL_RIGHT]);
    assert_eq!(bed.take_saxpy_gpus(), [XTX, IGPU]);
}

fn doctor_names_a_render_node_that_costs_every_gpu(runtime: Runtime) {
    let denied = desktop(runtime).env("KFD_SIM_DENY", "128");
    check!(denied.probe("devices hip").json(), [[], []]);
    check!(findings(&denied, 1), ["no-permission"]);
    denied.clsteer("doctor").expect(1).says(&["no device at all", "usermod"]);

    let missing = desktop(runtime);
    std::fs::remove_file(missing.path("dev/dri/renderD128")).unwrap();
    check!(missing.probe("devices hip").json(), [[], []]);
    check!(findings(&missing, 1), ["missing-device-node"]);
}

fn the_users_variables_still_name_the_same_gpus(runtime: Runtime) {
    let mi210 = |bus| format!("gfx90a:sramecc+:xnack-@{bus}");
    // The kernel's order is 63, 43, e3, c3.
    let bed = amd(runtime, "four-mi210").config("skip-gpus = '63:00.0'");
    let bed = bed.env("GPU_DEVICE_ORDINAL", "1,3");
    check!(bed.see("devices"), [mi210("43"), mi210("c3")]);
    let bed = bed.unset("GPU_DEVICE_ORDINAL").env("ROCR_VISIBLE_DEVICES", "3,0,1");
    check!(bed.see("devices"), [mi210("c3"), mi210("43")]);
    let bed = bed.env("HIP_VISIBLE_DEVICES", "2");
    check!(bed.see("devices hip")[1], [mi210("43")]);
    let bed = bed.env("HIP_VISIBLE_DEVICES", "0,1,2");
    check!(bed.see("devices hip")[1], [mi210("c3"), mi210("43")]);
    // ROCm 5 takes no id there.
    if runtime.version() >= (6, 0) {
        let bed = bed.unset("ROCR_VISIBLE_DEVICES");
        let bed = bed.env("HIP_VISIBLE_DEVICES", "GPU-5555eeee6666ab43,2");
        check!(bed.see("devices hip")[1], [mi210("43"), mi210("e3")]);
    }

    let bed = amd(runtime, "raphael-7800xt").unset("HSA_OVERRIDE_GFX_VERSION");
    let bed = bed.config("skip-gpus = 'integrated'").env("HSA_OVERRIDE_GFX_VERSION_1", "10.3.0");
    let card = if runtime.version() >= (6, 3) { XTX } else { "gfx1101@03" };
    check!(bed.env("HSA_OVERRIDE_GFX_VERSION_2", "11.0.0").see("targets"), [card]);
}
