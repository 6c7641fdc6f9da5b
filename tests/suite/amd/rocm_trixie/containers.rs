//! The manual's recipe for containers, in mount namespaces. The image is the Debian root, which has
//! AMD's runtime and no clsteer.

use std::path::PathBuf;

use crate::amd::{IGPU, XTX};
use crate::bed::*;

/// A host with an exclusive installation that hides the iGPU.
fn host() -> Bed {
    let host = amd(Runtime::Trixie, "raphael-xtx").with_own_system();
    host.clsteer("install --exclusive").expect(0);
    host.clsteer("hide --system integrated").expect(0);
    std::fs::create_dir_all(host.path("system/run/lock/clsteer")).unwrap();
    host
}

fn container(host: &Bed, paths: &[&str]) -> Bed {
    let on_host = |path: &&str| (host.path(&format!("system{path}")), PathBuf::from(path));
    let image = amd(Runtime::Trixie, "raphael-xtx").with_own_system();
    image.with_mounts(paths.iter().map(on_host).collect())
}

fn paths_of_the_cdi_spec() -> Vec<&'static str> {
    let mounts = include_str!("../../../../config/cdi.yaml").split("hostPath: ").skip(1);
    mounts.map(|mount| mount.split(',').next().unwrap()).collect()
}

#[test]
fn the_recipe_brings_the_library_the_rules_and_a_readiness_probe() {
    let (host, paths) = (host(), paths_of_the_cdi_spec());
    let manual = std::fs::read_to_string(repository().join("docs/clusters.md")).unwrap();
    assert!(paths.len() == 5 && paths.iter().all(|path| manual.contains(path)));
    check!(container(&host, &[]).see("devices"), ["gfx1100@15", XTX]);
    check!(container(&host, &paths).see("reachable"), [XTX]);
    check!(container(&host, &paths).env("CLSTEER_SHOW", "igpu").see("targets"), [XTX, IGPU]);

    let probe = |render_minors| {
        let pod = container(&host, &paths).env("KFD_SIM_CGROUP", render_minors);
        pod.command("/usr/local/bin/clsteer").arg("doctor").run()
    };
    probe("129").expect(0);
    probe("0").expect(1).says(&["1 problem."]);
}

#[test]
fn containers_that_share_the_lock_directory_exclude_each_other() {
    let (host, paths) = (host(), paths_of_the_cdi_spec());
    let (first, second) = (container(&host, &paths), container(&host, &paths));
    let mut holder = crate::command::lease::Job::hold(&first, "--lease");
    assert_eq!(holder.gpus, "0000:03:00.0");
    second.clsteer("run --lease --no-wait true").expect(75);
    second.clsteer("list").expect(0).says(&["leased by root"]);
    holder.kill();
    second.clsteer("run --lease --timeout 60 true").expect(0);
}

#[test]
fn the_hosts_vendor_directory_alone_leaves_no_opencl_and_doctor_says_why() {
    let host = host();
    let container = container(&host, &["/etc/OpenCL"]);
    check!(container.probe("devices").json(), []);
    container.clsteer("doctor").expect(1).says(&["container"]);
}
