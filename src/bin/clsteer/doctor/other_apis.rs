//! Checks of the APIs that are installed but not steered.

use clsteer::config::Api;
use clsteer::inventory::PciAddress;
use clsteer::plan::AmdLists;

use super::finding::Finding;
use super::subject::Subject;
use crate::system::shell::sudo_clsteer;

pub fn check(subject: &Subject) -> Vec<Finding> {
    let Subject { machine, rules, .. } = subject;
    let is_free = |api| subject.has_api(api) && !rules.steers(api);
    let mut findings = Vec::new();
    if is_free(Api::Hip) {
        let mut of_hip = AmdLists::unsteered(machine).hip;
        of_hip.retain(|&gpu| !machine.amd_runtime.skips(gpu));
        let cause =
            sees_hidden(Api::Hip, &of_hip, subject).or_else(|| other_order(&of_hip, subject));
        findings.extend(cause.map(|cause| {
            let finding = Finding::note("apis-disagree", cause).say("To steer HIP too:");
            finding.run(format!("{} install --apis all", sudo_clsteer()))
        }));
    }
    if is_free(Api::Cuda) {
        let of_cuda = machine.gpus_of_cuda(rules);
        let of_cuda: Vec<PciAddress> = of_cuda.iter().flatten().map(|gpu| gpu.address).collect();
        findings.extend(sees_hidden(Api::Cuda, &of_cuda, subject).map(|cause| {
            let finding = Finding::note("apis-disagree", cause).say("To steer CUDA too:");
            finding.run("clsteer run -a -- PROGRAM")
        }));
    }
    findings
}

fn sees_hidden(api: Api, gpus: &[PciAddress], subject: &Subject) -> Option<String> {
    let view = &subject.view;
    let is_hidden = |&&gpu: &&PciAddress| {
        view.devices.iter().any(|device| device.facts.address == Some(gpu))
            && view.visible().all(|device| device.facts.address != Some(gpu))
    };
    let hidden: Vec<String> = gpus.iter().filter(is_hidden).map(PciAddress::to_string).collect();
    (!hidden.is_empty()).then(|| {
        format!("{api} still sees {}, which the rules hide from OpenCL", hidden.join(", "))
    })
}

fn other_order(of_hip: &[PciAddress], subject: &Subject) -> Option<String> {
    let mut of_opencl = subject.view.visible().filter_map(|device| device.facts.address);
    let (opencls_first, hips_first) = (of_opencl.find(|gpu| of_hip.contains(gpu))?, of_hip[0]);
    (opencls_first != hips_first)
        .then(|| format!("OpenCL's first AMD GPU is {opencls_first}, but HIP's is {hips_first}"))
}
