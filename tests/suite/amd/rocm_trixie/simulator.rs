//! The simulated kernel's own features, on one runtime.

use crate::amd::{IGPU, XTX, desktop};
use crate::bed::*;

#[test]
fn a_cgroup_leaves_only_its_render_nodes() {
    let within = |minors| desktop(Runtime::Trixie).env("KFD_SIM_CGROUP", minors).see("devices");
    check!(within("128,129"), [XTX, IGPU]);
    check!(within("1280,129"), [XTX]);
}

#[test]
fn every_way_to_ask_for_access_agrees_with_open() {
    // Bash's `test` calls faccessat or eaccess, coreutils' euidaccess, and Python access.
    let script = "for node in /dev/dri/renderD128 /dev/dri/renderD129; do
        test -w $node; echo $?
        /usr/bin/test -w $node; echo $?
        python3 -c \"import os; exit(not os.access('$node', os.W_OK))\"; echo $?
        cat $node >/dev/null; echo $?
    done";
    let bed = desktop(Runtime::Trixie).env("KFD_SIM_DENY", "128");
    check!(bed.command("bash").args(["-c", script]).run().json(), [1, 1, 1, 1, 0, 0, 0, 0]);
}

#[test]
fn sixty_four_gpus_start_and_come_in_pci_order() {
    let mut machine = Machine::named("four-mi210");
    let (node, card) = (machine.list("kfd")[1].clone(), machine.list("pci")[0].clone());
    machine.list("kfd").resize(1 + 64, node);
    machine.list("pci").resize(64, card);
    for nth in 0..64 {
        let address = format!("0000:{:02x}:00.0", 64 - nth);
        let node = nth + 1;
        machine = machine
            .set(&format!("kfd.{node}.node"), node)
            .set(&format!("kfd.{node}.address"), address.as_str())
            .set(&format!("kfd.{node}.unique_id"), format!("{node:016x}"))
            .set(&format!("kfd.{node}.render_minor"), 128 + nth)
            .set(&format!("pci.{nth}.address"), address);
    }
    let labels: Vec<_> = (1..=64).map(|bus| format!("gfx90a:sramecc+:xnack-@{bus:02x}")).collect();
    check!(machine.on(Runtime::Trixie).see("devices"), labels);
}

#[test]
#[should_panic(expected = "kfd_sim lacks `v_sqrt_f32")]
fn an_instruction_that_the_interpreter_lacks_is_named_and_fails_the_test() {
    let script = r#"
import pyopencl as cl
context = cl.create_some_context(False)
queue = cl.CommandQueue(context)
program = cl.Program(context, "kernel void k(global float *x) { *x = native_sqrt(*x); }").build()
buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)
program.k(queue, (1,), None, buffer).wait()
"#;
    desktop(Runtime::Trixie).executing().command("python3").args(["-c", script]).run();
}
