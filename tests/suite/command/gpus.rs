//! The GPUs that the kernel knows, whether or not a driver shows them.

use serde_json::{Value, json};

use crate::bed::*;
use crate::names::each;

fn gpus(bed: &Bed, flags: &str) -> Value {
    bed.clsteer(format!("list --json {flags}").trim()).expect(0).json()["gpus"].take()
}

/// Adds a PCI device with these keys.
fn with_pci(mut machine: Machine, keys: &str) -> Machine {
    machine.list("pci").push(keys.parse::<toml::Table>().unwrap().into());
    machine
}

#[test]
fn each_gpu_has_the_kernels_facts_and_its_position() {
    let machine = Machine::named("raphael-xtx").set("pci.0.numa_node", 1);
    let bed = machine.set("kfd.2.access", "allowed").set("kfd.1.access", "missing").bed();
    let gpus = gpus(&bed, "--hide igpu --apis opencl");
    check!(gpus[0], {
        "index": 0, "pci": "0000:03:00.0", "pci_id": "1002:744c", "vendor": "amd",
        "kind": "discrete", "model": "AMD Radeon RX 7900 XTX", "isa": "gfx1100", "compute_units": 96,
        "kernel_driver": "amdgpu", "render_node": "/dev/dri/renderD129", "numa_node": 1,
        "unique_id": "GPU-1111aaaa2222bbbb", "accessible": true, "selector": "0000:03:00.0",
        "devices": [0], "lease": null, "positions": { "opencl": 0 },
    });
    let igpu =
        ["kind", "numa_node", "unique_id", "accessible", "positions"].map(|key| &gpus[1][key]);
    check!(json!(igpu), ["integrated", null, null, false, { "opencl": null }]);
    for selector in ["numa=1", "renderD129", "/dev/dri/renderD129", "not RENDERD128"] {
        let output = bed.probe_command("devices").env("CLSTEER_ONLY", selector).run();
        check!(output.expect(0).quiet().json(), ["gfx1100@03"]);
    }
}

#[test]
fn with_no_driver_the_gpus_of_all_three_vendors_are_known() {
    let nvidia = "address = '0000:81:00.0'\nmodel = 'NVIDIA H200'\nminor = 1\naccess = 'allowed'\n\
                  uuid = '8932f937-d72c-4106-c12f-20bd9faed9f6'";
    let machine = Machine::named("intel-and-nvidia").without("platform");
    let machine = with_pci(machine, "address = '0000:c3:00.0'\nid = '1002:744c'\nrevision = 0xc8");
    let machine = machine.set("nvidia", vec![nvidia.parse::<toml::Table>().unwrap()]);
    let bed = with_pci(machine, "address = '0000:05:00.0'\nid = '1a03:2000'").bed();
    let gpus = &gpus(&bed, "");
    check!(each(gpus, "pci"), ["0000:01:00.0", "0000:81:00.0", "0000:c3:00.0", "0000:00:02.0"]);
    check!(each(gpus, "kind"), ["discrete", "discrete", "discrete", "integrated"]);
    check!(each(gpus, "kernel_driver"), ["nvidia", "nvidia", "amdgpu", "i915"]);
    check!(each(gpus, "accessible"), [false, true, null, null]);
    check!(each(gpus, "index"), [0, 1, 2, 3]);
    check!(gpus[1]["unique_id"], "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6");
    bed.clsteer("list").expect(0).says(&[
        "NVIDIA GeForce RTX 3090",
        "NVIDIA H200",
        "gfx1100 dGPU 0000:c3:00.0",
        "3 Intel ",
    ]);
    write(&bed.path("report.toml"), bed.clsteer("report --keep-ids").expect(0).stdout);
    assert_eq!(&bed.clsteer("list --json --machine report.toml").expect(0).json()["gpus"], gpus);
}

#[test]
fn a_gpu_that_no_driver_shows_is_numbered_after_all_devices() {
    let bed = Machine::named("xtx-raphael").without("platform.0.device.0").bed();
    check!(each(&gpus(&bed, ""), "index"), [1, 0]);
    bed.clsteer("list").expect(0).says(&[
        "1 AMD Radeon RX 7900",
        "gfx1100 dGPU 24G 0000:03:00.0 - 0",
        "no OpenCL driver shows it",
    ]);
    bed.clsteer("hide 1").expect(0);
    assert_eq!(
        std::fs::read_to_string(bed.path("config.toml")).unwrap(),
        "hide = [\"GPU-1111aaaa2222bbbb\"]\n"
    );
}

#[test]
fn an_npu_and_a_card_that_is_passed_through_are_not_gpus() {
    let machine = with_pci(
        with_pci(
            Machine::named("two-xtx"),
            "address = '0000:00:0b.0'\nid = '8086:7d1d'\naccelerator = true",
        ),
        "address = '0000:41:00.0'\nid = '10de:2204'\nkernel_driver = 'vfio-pci'",
    );
    check!(each(&gpus(&machine.bed(), ""), "pci"), ["0000:03:00.0", "0000:c3:00.0"]);
    check!(machine.bed().clsteer("doctor --json").expect(0).json()["findings"], []);
}

#[test]
fn a_node_whose_ids_are_all_zero_is_no_gpu() {
    let mut machine = Machine::named("two-xtx");
    let node = "node = 9\naddress = '0000:00:00.0'\nid = '0000:0000'\ncompute_units = 2";
    machine.list("kfd").push(node.parse::<toml::Table>().unwrap().into());
    let bed = machine.bed();
    write(&bed.path("m.toml"), machine.0.to_string());
    for flags in ["", "--machine m.toml"] {
        check!(each(&gpus(&bed, flags), "pci"), ["0000:03:00.0", "0000:c3:00.0"]);
    }
    for line in ["list", "doctor", "env --only gpu"] {
        assert!(!bed.clsteer(line).expect(0).stdout.contains("00:00.0"), "{line}");
    }
}

#[test]
fn an_igpu_has_one_name_with_and_without_its_driver_and_in_every_command() {
    // pci.ids calls this chip Mendocino or Radeon 610M, and libdrm does not know the revision.
    let machine = Machine::named("xtx-raphael").with_chip("15", "1002:1506", 100307);
    let machine = machine.set("pci.1.revision", 0x42).set("platform.0.device.1.pcie_id", 0x1506);
    let with_driver = machine.kept_bed();
    let without = machine.without("platform.0.device.1").kept_bed();
    for bed in [with_driver, without] {
        check!(gpus(&bed, "")[1]["model"], "AMD Radeon Graphics");
        for line in ["list", "doctor", "run --only cpu -- true"] {
            let output = bed.clsteer(line).says(&["AMD Radeon Graphics"]);
            let text = format!("{output:?}");
            assert!(!text.contains("610M") && !text.contains("Mendocino"), "{line}: {text}");
        }
    }
}

#[test]
fn a_gpu_under_two_drivers_has_one_model() {
    let machine = Machine::named("clover-and-rocm").without("pci.0.revision");
    let bed = machine.set("platform.0.device.0.name", "Other (navi10, LLVM 15)").bed();
    check!(
        each(&super::list::devices(&bed, ""), "model"),
        ["AMD Radeon RX 5700 XT", "AMD Radeon RX 5700 XT"]
    );
}

#[test]
fn an_arc_card_on_a_guests_root_bus_is_discrete() {
    for (address, id) in [("0000:00:10.0", "8086:56a6"), ("0000:00:02.0", "8086:4905")] {
        let mut machine = Machine::named("intel-and-nvidia").without("platform.1");
        machine.list("pci").clear();
        let machine = with_pci(machine, &format!("address = '{address}'\nid = '{id}'"))
            .set("platform.0.device.0.pci_bus_info", address)
            .set("platform.0.device.0.unified_memory", false);
        let listed = machine.bed().clsteer("list --json").expect(0).json();
        check!(
            json!([listed["devices"][0]["kind"], listed["gpus"][0]["kind"]]),
            ["discrete", "discrete"]
        );
    }
}

#[test]
fn more_compute_units_than_the_chip_has_are_unknown() {
    let machine =
        Machine::named("xtx-raphael").without("environment").without("platform.0.device.0");
    let renoir = |kernels: i64, drivers: i64| {
        let machine = (machine.clone().without("pci").set("kfd.2.id", "1002:1636"))
            .set("kfd.2.compute_units", kernels)
            .set("platform.0.device.0.name", "gfx90c")
            .set("platform.0.device.0.pcie_id", 0x1636)
            .set("platform.0.device.0.compute_units", drivers);
        super::list::devices(&machine.bed(), "")[0]["compute_units"].clone()
    };
    check!(json!([renoir(27, 27), renoir(27, 7), renoir(8, 8)]), [null, 7, 8]);
}

#[test]
fn rare_chips_are_known_by_their_ids() {
    let mut machine = Machine::default().set("pci", Vec::<toml::Value>::new());
    for (bus, id) in ["73f0", "73ce", "6666", "684c", "13e9", "15ff"].into_iter().enumerate() {
        machine = with_pci(machine, &format!("address = '0000:1{bus}:00.0'\nid = '1002:{id}'"));
    }
    let node = |node, version| {
        let text = format!(
            "node = {node}\naddress = '0000:2{node}:00.0'\nid = '1002:ffff'\ncompute_units = 4\n\
             gfx_target_version = {version}"
        );
        text.parse::<toml::Table>().unwrap()
    };
    let bed = machine.set("kfd", vec![node(1, 110700), node(2, 110701)]).bed();
    let gpus = &gpus(&bed, "");
    check!(
        each(gpus, "isa"),
        ["gfx1102", "gfx1031", "gfx602", "gfx601", null, null, "gfx1170", "gfx1171"]
    );
    check!(each(gpus, "kind"), [["discrete"; 4], ["integrated"; 4]].concat());
}

#[test]
fn without_sysfs_neither_a_model_nor_compute_units_are_guessed() {
    let machine = Machine::named("xtx-raphael").without("kfd").without("pci");
    let machine = machine.set(
        "model",
        vec![toml::toml! { id = "1002:164e" revision = 0xd8 name = "AMD Radeon 610M" }],
    );
    let bed = machine.bed();
    write(&bed.path("m.toml"), machine.0.to_string());
    check!(super::list::devices(&bed, "--machine m.toml")[1]["model"], "AMD Radeon Graphics");
    for (mode, units) in [("off", 48), ("0", 48), ("", 48), ("TRUE", 48), ("true", 96), ("2", 96)] {
        let bed = machine.bed().env("GPU_ENABLE_WGP_MODE", mode);
        assert_eq!(super::list::devices(&bed, "")[0]["compute_units"], units, "{mode}");
    }
}

#[test]
fn twins_with_no_address_take_memory_in_proportion_to_their_number() {
    let peak_kib = |count: usize| {
        let mut machine =
            Machine::named("two-xtx").without("kfd").without("platform.0.device.0.topology");
        let device = machine.list("platform.0.device")[0].clone();
        *machine.list("platform.0.device") = vec![device; count];
        machine.list("pci").clear();
        for nth in 0..count {
            let address = format!("0000:{:02x}:{:02x}.0", nth % 128 + 1, nth / 128);
            machine = with_pci(machine, &format!("address = '{address}'\nid = '1002:744c'"));
        }
        let bed = machine.bed();
        let peak = |bed: &Bed| bed.see("start-up status:VmHWM")[1].as_i64().unwrap();
        peak(&bed) - peak(&bed.mode(Mode::Absent))
    };
    let added = peak_kib(1280);
    assert!(added < 8 * 1024, "{added} KiB");
}
