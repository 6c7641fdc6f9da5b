//! What each device is: address, model, UUID and duplicates.

use crate::bed::*;
use crate::names::each;

fn named(machine: &Machine, template: &str) -> serde_json::Value {
    each(&machine.kept_bed().env("CLSTEER_NAMES", template).see("details"), "name")
}

#[test]
fn compute_units_tell_an_r9_290x_from_an_r9_290() {
    let hawaii = Machine::named("hawaii");
    check!(hawaii.bed().see("devices"), ["Hawaii@01"]);
    check!(named(&hawaii, "{model} {isa}"), ["AMD Radeon R9 290X gfx701"]);
    let smaller = hawaii.set("pci.0.id", "1002:67b1").set("platform.0.device.0.compute_units", 40);
    check!(named(&smaller, "{model}"), ["AMD Radeon R9 290"]);
}

#[test]
fn an_impossible_topology_is_repaired_only_where_the_hardware_settles_it() {
    let machine =
        Machine::named("impossible-topology").set("platform.0.device.1.board", "first twin");
    let details = machine.bed().see("details");
    check!(each(&details, "topology"), [[1, 0, 0], [9, 0, 0], [0, 0, 1], [0, 0, 1], -30]);
    check!(each(&details, "compute_units"), [32, 36, 32, 32, 12]);
    check!(each(&details, "bus_info"), [[0, 1, 0, 0], [0, 9, 0, 0], -30, -30, -30]);
    check!(details[2]["board"], "first twin");
    assert!(!details[2]["extensions"].as_str().unwrap().contains("uuid"));
}

#[test]
fn memory_alone_or_compute_units_alone_settle_which_card_is_which() {
    let machine = Machine::named("impossible-topology");
    let by_memory = machine.clone().without("pci.0.revision").without("pci.3.revision");
    let by_units = machine.without("pci.0.vram").without("pci.3.vram");
    for machine in [&by_memory, &by_units] {
        let names = named(machine, "{pci} {cu}");
        assert_eq!([&names[0], &names[1]], ["0000:01:00.0 32", "0000:09:00.0 36"]);
    }
    check!(named(&by_memory.without("pci.0.vram").without("pci.3.vram"), "{pci}")[0], "Ellesmere");
}

#[test]
fn twins_have_two_uuids_whatever_is_hidden() {
    let uuids = ["00000000030000000000000000000000", "00000000c30000000000000000000000"];
    check!(each(&bed("two-xtx").see("details"), "uuid"), uuids);
    check!(
        each(&bed("two-xtx").config("hide = ['03:00.0', 'duplicate']").see("details"), "uuid"),
        [uuids[1]]
    );
}

#[test]
fn cards_in_two_domains_get_their_domains() {
    let machine = Machine::named("two-domains").set("platform.0.device.0.board", "first node");
    let details = machine.bed().see("details");
    check!(each(&details, "bus_info"), [[0, 3, 0, 0], [1, 3, 0, 0]]);
    check!(details[1]["board"], "first node");
}

#[test]
fn a_subset_is_never_joined_by_position() {
    let second_alone = Machine::named("xtx-raphael")
        .without("platform.0.device.0")
        .set("environment.ROCR_VISIBLE_DEVICES", "1");
    check!(named(&second_alone, "{isa} {pci}"), ["gfx1036 0000:15:00.0"]);

    let domains = Machine::named("two-domains");
    let reordered = domains.clone().set("environment.ROCR_VISIBLE_DEVICES", "1,0");
    check!(each(&reordered.kept_bed().see("details"), "bus_info"), [[0, 3, 0, 0], [1, 3, 0, 0]]);
    let one = domains.without("platform.0.device.0");
    check!(named(&one, "{pci}"), ["gfx1100"]);
    check!(named(&one, "{isa} {cu}"), ["gfx1100 96"]);
    // In a container the other card's node cannot be read, which settles it.
    check!(named(&one.without("kfd.2"), "{pci}"), ["0001:03:00.0"]);
}

#[test]
fn partitions_are_told_apart() {
    let bed = kept_bed("mi300x-partitions")
        .config("hide = 'duplicate'\nnames = '{pci} {cu} {model}'")
        .env("CLSTEER_ONLY", "GPU-7777");
    let details = bed.see("details");
    check!(
        each(&details, "name"),
        ["0000:05:00.0 38 AMD Instinct MI300X", "0000:05:00.1 38 AMD Instinct MI300X"]
    );
    assert_ne!(details[0]["uuid"], details[1]["uuid"]);
}

#[test]
fn a_wrong_count_of_compute_units_does_not_veto_an_address() {
    check!(
        Machine::named("xtx-raphael").set("kfd.2.compute_units", 11).kept_bed().see("devices")[1],
        "gfx1036@15"
    );
}

#[test]
fn a_blank_board_gets_a_model_name() {
    let machine = Machine::named("blank-board");
    let board =
        |machine: &Machine| machine.bed().see("details")[0]["board"].as_str().unwrap().to_owned();
    assert_eq!(board(&machine), "AMD Radeon RX 6600 XT");
    assert_eq!(
        board(&machine.clone().set("platform.0.device.0.board", "")),
        "AMD Radeon RX 6600 XT"
    );
    // amdgpu.ids does not know this revision, so pci.ids names the family.
    assert!(board(&machine.set("pci.0.revision", 0x42)).starts_with("AMD Radeon RX 6600/"));
}

#[test]
fn a_gpu_under_two_drivers_is_a_duplicate_under_the_lesser() {
    let bed = bed("clover-and-rocm").config("hide = ['duplicate']");
    check!(bed.see("platforms devices"), [[AMD], ["gfx1010:xnack-@0c"]]);
    check!(bed.env("CLSTEER_SKIP_DRIVERS", "rocm").see("platforms"), ["Clover"]);
    let no_sysfs = Machine::named("clover-and-rocm").without("kfd").without("pci");
    check!(no_sysfs.bed().config("hide = 'duplicate'").see("platforms"), [AMD]);
}

#[test]
fn of_twins_with_no_address_exactly_one_is_the_duplicate() {
    let bed = bed("twins-and-raven2").config("hide = 'duplicate'\nnames = '{isa}'");
    check!(bed.see("ids"), [["gfx1032@03"], ["gfx1032", "gfx902"]]);
    check!(
        bed.config("only = 'integrated'\nnames = '{pci} {model}'").see("devices")[0]
            .as_str()
            .unwrap()[..12],
        "0000:0a:00.0"
    );
}

#[test]
fn the_identity_extensions_are_complete() {
    let machine = Machine::named("xtx-raphael");
    let details = machine.kept_bed().see("details");
    check!(details[1]["luid"], [0, "0000000000000000", 0]);
    assert_eq!(details[0]["driver_uuid"], details[1]["driver_uuid"]);
    assert_ne!(
        details[0]["driver_uuid"],
        kept_bed("raphael-xtx-rocm61").see("details")[0]["driver_uuid"]
    );
    assert!(
        details[1]["extensions"]
            .as_str()
            .unwrap()
            .ends_with(" cl_amd_assembly_program cl_khr_pci_bus_info cl_khr_device_uuid ")
    );
    check!(details[1]["versioned"], -30);

    let newer = machine
        .clone()
        .set("platform.0.version", "OpenCL 3.0")
        .set("platform.0.device.0.uuid", "ab".repeat(16));
    let details = newer.kept_bed().see("details");
    check!(details[0]["uuid"], "ab".repeat(16));
    check!(details[0]["versioned"], [["cl_khr_fp64", 1 << 22], ["cl_khr_pci_bus_info", 1 << 22]]);
    check!(details[1]["versioned"][2], ["cl_khr_device_uuid", 1 << 22]);

    // With no sysfs the domain is not certain, and other vendors' devices are not ours to extend.
    check!(
        each(&machine.without("kfd").without("pci").kept_bed().see("details"), "uuid"),
        [-30, -30]
    );
    check!(bed("intel-and-nvidia").see("details")[0]["bus_info"], -30);
}

#[test]
fn clinfo_shows_the_added_extensions_without_an_error() {
    let output = kept_bed("xtx-raphael").command("clinfo").run().expect(0);
    let is_ours = |line: &&str| {
        ["UUID", "LUID", "Node Mask", "PCI bus info"].iter().any(|label| line.contains(label))
    };
    assert!(
        !output.stdout.lines().filter(is_ours).any(|line| line.contains("error")),
        "{}",
        output.stdout
    );
    output.says(&[
        "Device UUID 00000000-1500-0000-0000-000000000000",
        "Valid Device LUID No",
        "PCI bus info (KHR) PCI-E, 0000:15:00.0",
    ]);
}
