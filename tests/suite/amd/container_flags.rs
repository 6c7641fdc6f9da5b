//! `env --format docker` on AMD's runtime. No engine runs here: a container is a mount namespace
//! with no clsteer, and only the device files and variables that the flags name.

use std::fs;

use super::{IGPU, XTX};
use crate::bed::*;

for_each_runtime!(
    an_old_card_does_not_cost_a_container_the_newer_one,
    the_order_and_the_overrides_count_within_the_container,
);

/// `host` is the same machine.
#[track_caller]
fn container(machine: &Machine, runtime: Runtime, host: &Bed, rules: &str) -> Bed {
    let output = host.clsteer(format!("env --format docker {rules}").trim()).expect(0);
    let mut image = machine.clone().without("environment").on(runtime).mode(Mode::Absent);
    let (mut devices, mut minors) = (Vec::new(), Vec::new());
    for flag in output.stdout.split_whitespace() {
        match flag.split_once('=').unwrap() {
            ("--device", path) => {
                devices.push(image.path(&path[1..]));
                minors.extend(path.strip_prefix("/dev/dri/renderD"));
            }
            ("--env", variable) => {
                let (name, value) = variable.split_once('=').unwrap();
                image = image.env(name, value);
            }
            _ => panic!("no engine has {flag}"),
        }
    }
    let nodes = image.path("dev/dri").read_dir().unwrap().map(|entry| entry.unwrap().path());
    for file in nodes.chain([image.path("dev/kfd")]).filter(|file| !devices.contains(file)) {
        fs::remove_file(file).unwrap();
    }
    image.env("KFD_SIM_CGROUP", minors.join(","))
}

fn an_old_card_does_not_cost_a_container_the_newer_one(runtime: Runtime) {
    const W6800: &str = "gfx1030@03";
    let machine = Machine::named("polaris-xtx").with_chip("03", "1002:73a3", 100300);
    let host = machine.on(runtime).mode(Mode::Absent);
    check!(container(&machine, runtime, &host, "").see("targets hip"), [[W6800], [W6800]]);
    host.clsteer("env --format docker").expect(0).warns(&["0000:0a:00.0 is left out"]);
    host.clsteer("env --format docker --only 0a:00.0").expect(0).quiet().says(&["renderD128"]);
}

fn the_order_and_the_overrides_count_within_the_container(runtime: Runtime) {
    let seen = |machine: &Machine, config: &str, rules| {
        let host = machine.on(runtime).mode(Mode::Absent).config(config);
        container(machine, runtime, &host, rules).see("targets hip")
    };
    // The host's override fits only the card, which needs none.
    let desktop = Machine::named("raphael-xtx");
    check!(seen(&desktop, "", ""), [[XTX], [XTX]]);
    check!(seen(&desktop.without("environment"), "", ""), [[XTX, IGPU], [XTX, IGPU]]);
    // This card does need it.
    check!(seen(&Machine::named("raphael-7800xt"), "", ""), [[XTX], [XTX]]);

    // The kernel's order is 63, 43, e3, c3, and without ids only indexes can name them.
    let server = (1..=4).fold(Machine::named("four-mi210"), |machine, node| {
        machine.without(&format!("kfd.{node}.unique_id"))
    });
    let chosen = ["c3", "43"].map(|bus| format!("gfx90a:sramecc+:xnack-@{bus}"));
    check!(seen(&server, "", "--only c3:00.0,43:00.0"), [chosen, chosen]);

    if runtime.version() >= (6, 3) {
        let server = server.with_chip("43", "1002:73df", 100301);
        let server = server.with_chip("c3", "1002:747e", 110001);
        let config = "only = ['gfx1031', 'gfx1101']\n\
                      override = ['gfx1031 as gfx1030', 'gfx1101 as gfx1100']";
        let both = ["gfx1030@43", "gfx1100@c3"];
        check!(seen(&server, config, ""), [both, both]);
    }
}

#[test]
fn docker_gets_a_gpu_that_only_its_daemon_may_open_on_rocm_trixie() {
    let host = super::desktop(Runtime::Trixie).mode(Mode::Absent).env("KFD_SIM_DENY", "128,129");
    let flags = host.clsteer("env --format docker --hide integrated").expect(0).stdout;
    assert_eq!(flags, "--device=/dev/kfd\n--device=/dev/dri/renderD129\n");
    assert_eq!(host.clsteer("env --format podman").expect(1).stdout, "");
}
