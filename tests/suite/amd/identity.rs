//! GPUs that the runtime's answers alone cannot tell apart.

use crate::bed::*;
use crate::names::each;

for_each_runtime!(
    twins_come_in_pci_order_and_can_be_pinned,
    cards_in_two_domains_are_told_apart,
    each_partition_has_its_own_address,
    the_runtimes_variables_say_which_domain_a_card_is_in,
);

fn twins_come_in_pci_order_and_can_be_pinned(runtime: Runtime) {
    let bed = amd(runtime, "two-xtx");
    let seen = bed.see("devices details");
    check!(seen[0], ["gfx1100@03", "gfx1100@c3"]);
    check!(each(&seen[1], "bus_info"), [[0, 0x03, 0, 0], [0, 0xc3, 0, 0]]);
    check!(bed.config("only = 'c3:00.0'").see("reachable"), ["gfx1100@c3"]);
}

fn cards_in_two_domains_are_told_apart(runtime: Runtime) {
    // The second card is made smaller, so that its handle can be known apart from our own answers.
    let machine = Machine::named("two-domains").set("pci.1.vram", 16_i64 << 30);
    let listed = machine.on(runtime).clsteer("list --json").expect(0).json();
    check!(each(&listed["devices"], "pci"), ["0000:03:00.0", "0001:03:00.0"]);
    check!(listed["devices"][1]["memory"], 16_i64 << 30);

    let bed = amd(runtime, "two-domains").config("names = '{pci}'");
    check!(bed.see("devices"), ["0000:03:00.0@03", "0001:03:00.0@03"]);
    check!(bed.env("CLSTEER_ONLY", "0001:03:00.0").see("reachable"), ["0001:03:00.0@03"]);
}

fn each_partition_has_its_own_address(runtime: Runtime) {
    let bed = Machine::named("mi300x-partitions").without("environment").on(runtime);
    let details = bed.see("details");
    check!(each(&details, "bus_info"), [[0, 5, 0, 0], [0, 5, 0, 1]]);
    assert_ne!(details[0]["uuid"], details[1]["uuid"]);
    // The topology is the runtime's own answer, so it shows which handle the pin left.
    check!(each(&bed.config("only = '05:00.1'").see("details"), "topology"), [[5, 0, 1]]);
}

/// As four MI300As, which are all at 01:00.0. Each gets its own size, which shows what it is.
fn the_runtimes_variables_say_which_domain_a_card_is_in(runtime: Runtime) {
    let mut machine = Machine::named("four-mi210");
    for domain in 0..4 {
        let address = format!("000{domain}:01:00.0");
        machine = machine
            .set(&format!("kfd.{}.address", domain + 1), address.as_str())
            .set(&format!("kfd.{}.unique_id", domain + 1), format!("ab{domain}0000000000000"))
            .set(&format!("pci.{domain}.address"), address)
            .set(&format!("pci.{domain}.vram"), (64_i64 << 30) - (domain << 20));
    }
    for (variables, domains) in [
        (&[("ROCR_VISIBLE_DEVICES", "2")][..], &[2][..]),
        (&[("ROCR_VISIBLE_DEVICES", "3,gpu-AB1,3,0")], &[3, 1]),
        (&[("ROCR_VISIBLE_DEVICES", "3,1,0"), ("GPU_DEVICE_ORDINAL", "2,2,1")], &[0, 1]),
        (&[("ROCR_VISIBLE_DEVICES", "1"), ("KFD_SIM_CGROUP", "129,131")], &[3]),
    ] {
        let bed = machine.on(runtime).env("CLSTEER_LOCKS", "locks");
        let bed = variables.iter().fold(bed, |bed, (name, value)| bed.env(name, value));
        let listed = bed.clsteer("run --apis opencl --lease CLSTEER list --json").expect(0).json();
        let devices = listed["devices"].as_array().unwrap();
        assert_eq!(devices.len(), domains.len(), "{variables:?}");
        for (device, &domain) in devices.iter().zip(domains) {
            check!(device["pci"], format!("000{domain}:01:00.0"));
            check!(device["memory"], (64_i64 << 30) - (domain << 20));
        }
    }
}
