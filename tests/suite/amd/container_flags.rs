//! `env --format docker` on AMD's runtime. No engine runs here: a container is a mount namespace
//! with no clsteer, and only the device files and variables that the flags name.

use std::fs;

use super::{IGPU, XTX};
use crate::bed::*;

for_each_runtime!(
    an_old_card_does_not_cost_a_container_the_newer_one,
    the_order_and_the_overrides_count_within_the_container,
    a_rootless_container_gets_every_render_node_and_a_mask,
);

/// A host whose Docker daemon runs as root.
fn docker_host(machine: &Machine, runtime: Runtime) -> Bed {
    let host = machine.on(runtime).mode(Mode::Absent);
    let pid_file = host.path("docker.pid");
    write(&pid_file, "1");
    host.with_mounts(vec![(pid_file, "/run/docker.pid".into())])
}

/// A container of such a daemon, which has a device cgroup. `host` is the same machine.
#[track_caller]
fn container(machine: &Machine, runtime: Runtime, host: &Bed, rules: &str) -> Bed {
    let (image, minors) = without_cgroup(machine, runtime, host, &format!("docker {rules}"));
    image.env("KFD_SIM_CGROUP", minors)
}

/// A rootless container, and the minor numbers of its render nodes.
#[track_caller]
fn without_cgroup(
    machine: &Machine,
    runtime: Runtime,
    host: &Bed,
    arguments: &str,
) -> (Bed, String) {
    let output = host.clsteer(format!("env --format {arguments}").trim()).expect(0);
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
    (image, minors.join(","))
}

fn a_rootless_container_gets_every_render_node_and_a_mask(runtime: Runtime) {
    let desktop = Machine::named("raphael-xtx");
    let rootful = docker_host(&desktop, runtime);
    let rootless =
        docker_host(&desktop, runtime).env("DOCKER_HOST", "unix:///run/user/1000/docker.sock");
    for (host, engine) in [(&rootful, "podman"), (&rootless, "docker")] {
        let (image, minors) =
            without_cgroup(&desktop, runtime, host, &format!("{engine} --only discrete"));
        assert_eq!(minors, "128,129");
        check!(image.executing().see("targets hip saxpy"), [[XTX], [XTX], ALL_RIGHT]);
    }
    let with_polaris = amd(runtime, "polaris-xtx");
    with_polaris.clsteer("env --format podman").expect(0).warns(&["no GPU beside 0000:0a:00.0"]);
}

fn an_old_card_does_not_cost_a_container_the_newer_one(runtime: Runtime) {
    const W6800: &str = "gfx1030@03";
    let machine = Machine::named("polaris-xtx").with_chip("03", "1002:73a3", 100300);
    let host = docker_host(&machine, runtime);
    check!(container(&machine, runtime, &host, "").see("targets hip"), [[W6800], [W6800]]);
    host.clsteer("env --format docker").expect(0).warns(&["0000:0a:00.0 is left out"]);
    host.clsteer("env --format docker --only 0a:00.0").expect(0).quiet().says(&["renderD128"]);
}

fn the_order_and_the_overrides_count_within_the_container(runtime: Runtime) {
    let seen = |machine: &Machine, config: &str, rules| {
        let host = docker_host(machine, runtime).config(config);
        container(machine, runtime, &host, rules).see("targets hip")
    };
    // The host's override is compatible only with the card, which needs none.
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
    let host = docker_host(&Machine::named("raphael-xtx").without("environment"), Runtime::Trixie);
    let host = host.env("KFD_SIM_DENY", "128,129");
    let flags = host.clsteer("env --format docker --hide integrated").expect(0).stdout;
    assert_eq!(flags, "--device=/dev/kfd\n--device=/dev/dri/renderD129\n");
}
