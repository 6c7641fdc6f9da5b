//! One cause gets one finding from `doctor`, whose fix suits what is installed.

use super::doctor::finds;
use super::other_apis::{mixed, mixed_machine, with_cuda};
use crate::bed::*;

fn intel_igpu(id: &str) -> Machine {
    let machine = Machine::named("intel-and-nvidia").without("platform.0.device");
    machine.set("pci.0.id", id).set("pci.0.kernel_driver", "i915")
}

fn alone(machine: Machine) -> Machine {
    machine.without("platform.1").without("pci.2").without("pci.1")
}

#[test]
fn rusticl_that_is_installed_but_off_is_not_to_be_installed() {
    let apu =
        Machine::named("raphael-xtx").without("environment").without("kfd.2").without("pci.0");
    let apu = apu.without("platform.0.device").set("platform.0.name", "rusticl");
    let bed = apu.set("platform.0.library", "libRusticlOpenCL.so.1").bed();
    finds(&bed, &["gpu-without-driver"], &["installed, but off", "export RUSTICL_ENABLE=radeonsi"]);
    assert!(!bed.clsteer("doctor").stdout.contains("mesa-opencl-icd"));
}

#[test]
fn intels_driver_that_has_dropped_a_generation_is_not_to_be_installed_again() {
    let (kaby_lake, later) = (alone(intel_igpu("8086:5912")), alone(intel_igpu("8086:a780")));
    finds(&kaby_lake.bed(), &["gpu-without-driver"], &["dropped this generation", "legacy driver"]);
    finds(&kaby_lake.faulty(0, "no-platform").bed(), &["gpu-without-driver"], &["legacy driver"]);
    finds(&later.bed(), &["gpu-without-driver"], &["may be older than this GPU"]);
}

#[test]
fn an_unused_igpu_beside_a_card_is_a_note_and_empty_platforms_are_a_problem() {
    finds(
        &intel_igpu("8086:a780").bed(),
        &[],
        &["Note: The kernel has", "(00:02.0), and no OpenCL driver"],
    );
    finds(&alone(intel_igpu("8086:a780")).without("pci").bed(), &["no-device"], &[]);
}

#[test]
fn the_kernels_driver_is_named_where_it_is_the_cause() {
    finds(&idle_nvidia_card("nouveau").bed(), &["gpu-without-driver"], &["and it has nouveau"]);
}

/// Beside an Intel iGPU that works.
fn idle_nvidia_card(kernel_driver: &str) -> Machine {
    let machine = Machine::named("intel-and-nvidia").without("platform.1.device").without("pci.2");
    machine.set("pci.1.kernel_driver", kernel_driver)
}

#[test]
fn a_right_variable_or_rule_is_not_blamed_for_a_broken_driver() {
    let bed = idle_nvidia_card("nvidia").bed().env("CUDA_VISIBLE_DEVICES", "0");
    finds(&bed.config("only = 'vendor=nvidia'"), &["gpu-without-driver"], &["nvidia-smi"]);
    let crashing = Machine::named("intel-and-nvidia").faulty(1, "aborts-on-load").bed();
    finds(&crashing.config("hide = 'driver=nvidia'"), &["driver-crashes"], &[]);
}

#[test]
fn what_cannot_matter_is_at_most_a_note() {
    let server = intel_igpu("1002:515e")
        .set("pci.0.kernel_driver", "radeon")
        .set("pci.0.address", "0000:09:00.0");
    finds(&server.bed(), &[], &["too old"]);
    finds(&intel_igpu("8086:0412").bed(), &[], &["too old"]);
    finds(&bed("intel-and-nvidia").env("HSA_OVERRIDE_GFX_VERSION", "11.0"), &[], &["Note: HSA_"]);
}

#[test]
fn while_clsteer_is_turned_off_nothing_is_fixed() {
    let bed = bed("xtx-raphael").env("CLSTEER_DISABLE", "1");
    bed.clsteer("doctor --fix --yes")
        .expect(1)
        .says(&["unset CLSTEER_DISABLE", "Nothing of clsteer's"]);
}

#[test]
fn a_library_that_only_a_module_puts_on_the_path_is_one_problem() {
    let mut bed = bed("two-xtx");
    let module = std::path::Path::new(bed.drivers[0].trim()).parent().unwrap().to_owned();
    std::fs::create_dir(bed.path("rocm")).unwrap();
    std::os::unix::fs::symlink(&module, bed.path("rocm/lib")).unwrap();
    bed.drivers = vec!["libamdocl64.so\n".into(); 2];
    finds(&bed, &["missing-library"], &["names it too", "looked for on the library path"]);
    let rocm = bed.path("rocm");
    let bed = bed.env("ROCM_PATH", rocm);
    finds(&bed, &["missing-library"], &["rocm/lib, which is not on the library path"]);
    let fix = &bed.clsteer("doctor --json").json()["findings"][0]["fix"][1];
    let mut shell = bed.command("sh");
    shell.args(["-c", &format!("{}; \"$0\" list", fix.as_str().unwrap())]).arg(built("clsteer"));
    shell.run().expect(0).says(&["gfx1100"]);
}

#[test]
fn a_deleted_library_after_env_is_named_and_the_advice_restores_it() {
    let bed = bed("two-xtx").mode(Mode::Absent);
    let script = "eval \"$(clsteer env)\"; rm -r ~/.local/state; clsteer doctor --json";
    let shell = |script: &str| {
        let mut shell = bed.command("sh");
        shell.env_remove("CLSTEER_VENDORS").env("PATH", format!("{}:/bin", built("").display()));
        shell.args(["-c", script]).run()
    };
    let found = shell(script).expect(1).says(&["which does not exist"]).json();
    check!(crate::names::each(&found["findings"], "id"), ["dead-path"]);
    shell(&format!(
        "{script}; {}; clsteer doctor",
        found["findings"][0]["fix"][1].as_str().unwrap()
    ))
    .expect(0);
}

#[test]
fn a_stale_file_explains_the_gpus_that_lack_its_driver() {
    let mut bed = bed("two-xtx").config("only = '03:00.0'");
    bed.drivers = vec!["/opt/rocm-5.4/lib/libamdocl64.so\n".into()];
    finds(&bed, &["missing-library"], &[]);
}

#[test]
fn a_card_that_has_moved_is_found_and_pinned_again() {
    for pin in ["0000:07:00.0", "0000:15:00.0 1002:744c"] {
        let bed = bed("raphael-xtx").config(format!("only = '{pin}' # mine\napis = 'opencl'"));
        finds(
            &bed,
            &["rule-matches-nothing"],
            &["it is now AMD Radeon RX 7900 XTX (03:00.0)", "clsteer pin GPU-1111"],
        );
        bed.clsteer("doctor --fix --yes").expect(0);
        check!(bed.see("devices"), ["gfx1100@03"]);
    }
    // Of two cards, it would be a guess.
    let twins = bed("two-xtx").config("only = '0000:07:00.0'");
    twins.clsteer("doctor --fix --yes").expect(1).says(&["Nothing of clsteer's own"]);
}

#[test]
fn a_misspelt_program_is_noticed_everywhere() {
    let bed = bed("two-xtx");
    bed.clsteer("pin --app hashcta 0").expect(0).warns(&["no program `hashcta`", "`hashcat`?"]);
    finds(&bed, &[], &["for `hashcta`: only", "no such program; did you mean `hashcat`?"]);
    bed.clsteer("list --app hashcat").expect(0).warns(&["no [[app]] block matches `hashcat`"]);
}

#[test]
fn without_root_it_edits_the_users_file_and_prints_the_rest() {
    let bed = Machine::named("clover-and-rocm").faulty(0, "aborts-on-load").bed().user_config("");
    let mut fix = bed.unprivileged(&bed.clsteer_line("doctor --fix --yes"));
    set_mode(bed.user_config_path().parent().unwrap(), 0o777);
    fix.run().expect(1).says(&["install --exclusive", "an installation would not reach"]);
    let saved = std::fs::read_to_string(bed.user_config_path()).unwrap();
    assert_eq!(saved, "skip-drivers = [\"clover\"]\n");
}

#[test]
fn no_fix_takes_away_a_gpu_that_works() {
    let clash =
        Machine::named("intel-and-nvidia").set("platform.0.fake.crashes_beside", "libnvidia");
    let alone = Machine::named("two-xtx").faulty(0, "aborts-on-load");
    for (machine, advice) in [(clash, "so choose"), (alone, "No other driver has a device")] {
        let output = machine.bed().clsteer("doctor --fix --yes").expect(1);
        output.says(&[advice, "1 problem.", "Nothing of clsteer's own"]);
    }
    let bed = bed("xtx-raphael");
    bed.clsteer("doctor --fix --yes").says(&["+ hide = [\"integrated\"]"]);
    check!(bed.see("devices"), ["gfx1100@03"]);
}

#[test]
fn package_names_follow_the_distribution() {
    let bed = Machine::default().bed();
    for (distribution, version, advice) in [
        ("debian", "13", "sudo apt install rocm-opencl-icd"),
        ("debian", "12", "Install ROCm's OpenCL driver, from AMD"),
        ("linuxmint ubuntu debian", "22", "sudo apt install ocl-icd-libopencl1"),
        ("fedora", "43", "sudo dnf install mesa-libOpenCL"),
        ("manjaro arch", "", "sudo pacman -S rocm-opencl-runtime"),
        ("opensuse", "", "Install the OpenCL loader"),
    ] {
        let machine = Machine::named("two-xtx")
            .without("platform")
            .set("setup.host.distribution", distribution);
        write(
            &bed.path("report"),
            machine.set("setup.host.distribution_version", version).0.to_string(),
        );
        bed.clsteer("doctor --machine report").expect(1).says(&[advice]);
    }
}

#[test]
fn a_drivers_own_reason_stands_in_place_of_stock_advice() {
    let bed = alone(intel_igpu("8086:56a0")).faulty(0, "chatters").bed();
    finds(&bed, &["gpu-without-driver"], &["Its driver says: fake driver: hello"]);
    let said = bed.clsteer("doctor").stdout.to_lowercase();
    assert!(!said.contains("upgrade") && !said.contains("apt install"), "{said}");
}

#[test]
fn a_second_driver_for_a_gpu_is_to_be_skipped_as_hiding_would_still_load_it() {
    let bed = bed("clover-and-rocm");
    finds(&bed, &[], &["one GPU twice", "skip-drivers = [\"clover\"]"]);
    assert!(!bed.clsteer("doctor").stdout.contains("hide duplicate"));
}

#[test]
fn cudas_own_reason_is_given_where_it_does_not_start() {
    let bed = with_cuda(mixed(true));
    finds(&bed, &[], &[]).gives("CUDA", &["(42:00.0)", "(41:00.0)"]);
    let reason = "In CUDA, a program gets no GPU, as cuInit gives error 803: the versions differ";
    finds(&bed.env("FAKE_STATUS", "803"), &["gpu-without-driver", "api-fails"], &[reason]);
}

fn cuda_answering(machine: Machine, status: &str) -> Bed {
    with_cuda(machine.bed()).env("FAKE_STATUS", status)
}

#[test]
fn an_index_that_names_no_card_is_a_mistake_also_beside_another_vendors_gpu() {
    let with_list =
        |list| cuda_answering(mixed_machine(true), "100").env("CUDA_VISIBLE_DEVICES", list);
    finds(&with_list("5"), &["variable-hides-gpus"], &["`5`, which names no GPU, so NVIDIA's"]);
    finds(&with_list("-1"), &[], &[]);
}

#[test]
fn cudas_mask_is_to_stay_where_only_hip_has_amds_card() {
    let bed = cuda_answering(mixed_machine(true).without("platform"), "100");
    let said = bed.env("CUDA_VISIBLE_DEVICES", "-1").clsteer("doctor").expect(1);
    assert!(!said.says(&["export HIP_VISIBLE_DEVICES=0", "1 problem."]).stdout.contains("unset"));
}

#[test]
fn a_processors_own_gpu_beside_cards_for_cuda_needs_no_hip() {
    let machine = mixed_machine(true).without("platform").without("kfd.1").without("pci.0");
    finds(&with_cuda(machine.bed()).env("CUDA_VISIBLE_DEVICES", "1"), &[], &[])
        .gives("CUDA", &["(41:00.0)"]);
}

#[test]
fn cudas_reason_stands_for_nvidias_opencl_too() {
    let machine = mixed_machine(true).without("platform.0.device").without("kfd").without("pci.1");
    let machine = machine.without("pci.0").set("platform.0.library", "libnvidia-opencl.so.1");
    let bed = cuda_answering(machine.set("platform.0.name", "NVIDIA CUDA"), "803");
    finds(
        &bed,
        &["gpu-without-driver"],
        &["Its driver says: cuInit gives error 803: the versions"],
    );
}

#[test]
fn a_cards_missing_driver_is_the_one_problem_unless_the_rules_hide_that_card() {
    let machine = mixed_machine(true).without("platform.0.device.0").without("kfd.1");
    let bed = with_cuda(machine.without("pci.0").bed()).config("hide = 'integrated'");
    finds(&bed, &["gpu-without-driver"], &["no OpenCL driver shows them"]);
    let said = bed.config("hide = 'vendor=nvidia'").clsteer("doctor");
    said.says(&["Note: The kernel has", "(41:00.0) and"]);
}

#[test]
fn a_driver_that_only_an_ignored_variable_names_is_to_be_registered() {
    let mut bed = bed("two-xtx");
    let library = bed.drivers.remove(0);
    let bed = bed.env("OCL_ICD_FILENAMES", library.trim());
    check!(bed.probe("devices").json(), []);
    finds(
        &bed,
        &["unregistered-driver"],
        &["ignores that variable", "sudo tee /etc/OpenCL/vendors/"],
    );
}

#[test]
fn no_package_is_advised_that_removes_a_working_driver_or_has_dropped_the_chip() {
    let bed = Machine::default().bed();
    let advice = |machine: Machine, distribution, version| {
        let machine = machine.set("setup.host.distribution", distribution);
        let machine = machine.set("setup.host.distribution_version", version);
        write(&bed.path("report"), machine.0.to_string());
        bed.clsteer("doctor --machine report").expect(1).stdout
    };
    let one_of_two = || Machine::named("two-xtx").without("platform.0.device.0");
    assert!(!advice(one_of_two(), "debian", "13").contains("mesa-opencl-icd"));
    assert!(advice(one_of_two(), "fedora", "43").contains("dnf install mesa-libOpenCL"));
    let from_amd = one_of_two().set("platform.0.library", "/opt/rocm/lib/libamdocl64.so");
    assert!(advice(from_amd, "debian", "13").contains("apt install mesa-opencl-icd"));

    let hd_530 = || alone(intel_igpu("8086:1912")).without("platform");
    assert!(advice(hd_530(), "debian", "12").contains("apt install intel-opencl-icd"));
    let said = advice(hd_530(), "arch", "");
    assert!(said.contains("legacy") && !said.contains("-S intel-compute-runtime"), "{said}");
}

#[test]
fn cudas_order_is_noted_where_it_is_not_nvidia_smis() {
    let bed = || with_cuda(mixed(true));
    let note = ["otherwise than nvidia-smi", "export CUDA_DEVICE_ORDER=PCI_BUS_ID"];
    bed().clsteer("doctor").says(&note);
    bed().env("CUDA_VISIBLE_DEVICES", "1").clsteer("doctor").says(&note).says(&["Index 1 is"]);
    let said = bed().env("CUDA_DEVICE_ORDER", "PCI_BUS_ID").clsteer("doctor").stdout;
    assert!(!said.contains("otherwise than"), "{said}");
}
