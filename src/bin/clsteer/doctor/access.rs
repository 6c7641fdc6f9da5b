//! Checks of the GPUs' device files.

use std::collections::BTreeSet;

use clsteer::config::Driver;
use clsteer::inventory::{Access, Gpu, Vendor};
use clsteer::plan::rocr;

use super::finding::Finding;
use super::id::Id;
use super::subject::Subject;
use crate::survey::DeviceNode;
use crate::system::shell::quote;

const KFD: &str = "/dev/kfd";

pub fn check(subject: &Subject) -> Vec<Finding> {
    let nodes = subject.setup.map_or(&[][..], |setup| &setup.device_nodes);
    let (denied, absent): (Vec<_>, Vec<_>) = nodes.iter().partition(|node| node.denied);
    let mut findings = Vec::new();
    if !denied.is_empty() {
        findings.push(no_permission(&denied, subject));
    }
    // What a container or a cgroup withholds is not ours, as long as something is.
    let has_amd_gpu = subject.view.gpus.iter().any(|gpu| gpu.kfd_node.is_some() && gpu.is_ours());
    let is_fatal = |gpu: &Gpu| rocr::stops_runtime(gpu) && !gpu.is_ours();
    let lacks_render_node =
        subject.view.gpus.iter().any(is_fatal) && subject.gpus_of(Driver::may_be_rocm).is_empty();
    let stops_rocm = has_amd_gpu
        && (lacks_render_node || absent.iter().any(|node| node.path == KFD))
        && subject.has_driver(Driver::may_be_rocm);
    let has_nothing =
        subject.unsteered.devices.is_empty() && !subject.view.gpus.iter().any(is_known_to_be_ours);
    if !absent.is_empty() && (stops_rocm || has_nothing) {
        findings.push(missing_nodes(&absent));
    }
    findings
}

fn is_known_to_be_ours(gpu: &Gpu) -> bool {
    gpu.is_of_compute_vendor() && matches!(gpu.access, Some(Access::Allowed | Access::Denied))
}

fn paths(nodes: &[&DeviceNode]) -> String {
    nodes.iter().map(|node| node.path.as_str()).collect::<Vec<_>>().join(", ")
}

fn no_permission(denied: &[&DeviceNode], subject: &Subject) -> Finding {
    let groups: BTreeSet<&str> =
        denied.iter().map(|node| node.group.as_deref().unwrap_or("render")).collect();
    let groups = Vec::from_iter(groups).join(",");
    let is_denied = |path: String| denied.iter().any(|node| node.path == path);
    let mut gpus: Vec<&Gpu> = subject.view.gpus.iter().collect();
    gpus.retain(|gpu| gpu.render_node.is_some_and(|node| is_denied(node.to_string())));

    let stops_rocm = is_denied(KFD.into()) || gpus.iter().any(|gpu| gpu.kfd_node.is_some());
    let has_any_gpu = subject.unsteered.devices.iter().any(|device| device.facts.kind.is_gpu());
    let (effect, is_harmless) = match stops_rocm {
        true => ("AMD's runtime shows no device at all", false),
        false => ("no driver can use that GPU", has_any_gpu),
    };
    let cause =
        format!("You may not open {}, so {effect}. That takes the {groups} group", paths(denied));
    let finding = Finding::problem(Id::NoPermission, cause)
        .run(format!("sudo usermod -aG {} \"$USER\"", quote(groups)))
        .say("Then log out and in again.")
        .explaining(stops_rocm.then_some(Vendor::Amd));
    let finding = gpus.iter().fold(finding, |finding, gpu| finding.explaining(gpu.vendor()));
    finding.only_a_note_if(is_harmless)
}

fn missing_nodes(absent: &[&DeviceNode]) -> Finding {
    let cause = format!(
        "The kernel has a GPU, but {} cannot be reached from here, as in a container or a job that \
         was not given it",
        paths(absent)
    );
    let flags: Vec<String> =
        absent.iter().map(|node| format!("--device {}", quote(&node.path))).collect();
    Finding::problem(Id::MissingDeviceNode, cause)
        .say(format!("Ask for a GPU, or start the container with: {}", flags.join(" ")))
        .explaining(Some(Vendor::Amd))
}
