//! Checks of the variables that list GPUs. A runtime never reports a mistake in one.

use clsteer::config::Api;
use clsteer::host::text::quoted;
use clsteer::inventory::{Gpu, Vendor};
use clsteer::plan::{cuda, hip, job, rocr};

use super::finding::Finding;
use super::id::Id;
use super::subject::Subject;

pub fn check(subject: &Subject) -> Vec<Finding> {
    let mut findings = of_amd(subject);
    findings.extend(of_cuda(subject));
    findings
}

fn of_amd(subject: &Subject) -> Vec<Finding> {
    let (gpus, environment) = (&subject.view.gpus, &subject.machine.environment);
    if rocr::numbered(gpus).is_empty() {
        return Vec::new();
    }
    if let Some(finding) = repeated(subject) {
        return vec![finding];
    }
    let from_rocr = rocr::visible(gpus, environment);
    if from_rocr.is_empty() {
        // The kernel may have told us too little to follow the list.
        let has_device = !subject.gpus_of(|driver| driver.may_be_rocm()).is_empty();
        let finding = names_no_gpu(rocr::VISIBLE_DEVICES, "AMD's runtime", subject);
        return if has_device { Vec::new() } else { vec![finding.explaining(Some(Vendor::Amd))] };
    }

    let mut findings = Vec::new();
    let of_opencl =
        leaves_nothing(rocr::OPENCL_VISIBLE_DEVICES, "AMD's OpenCL", &from_rocr, subject);
    findings.extend(of_opencl.map(|finding| finding.explaining(Some(Vendor::Amd))));
    if environment.has(hip::VISIBLE_DEVICES) {
        findings.extend(leaves_nothing(hip::VISIBLE_DEVICES, "HIP", &from_rocr, subject));
    } else if subject.has_api(Api::Hip) {
        let is_meant_for_cuda = gpus.iter().any(Gpu::is_nvidias_own);
        let of_hip = leaves_nothing(cuda::VISIBLE_DEVICES, "HIP", &from_rocr, subject);
        findings.extend(of_hip.map(|finding| finding.only_a_note_if(is_meant_for_cuda)));
    }
    findings
}

fn repeated(subject: &Subject) -> Option<Finding> {
    let environment = &subject.machine.environment;
    let names = job::repeated_lists(environment);
    if names.is_empty() {
        return None;
    }
    let is_harmful = job::repetition_loses_gpus(&subject.view.gpus, environment);
    let cause = format!(
        "The scheduler gave one list to {} and {}. AMD's runtime applies it twice, so {} GPUs of \
         its grant",
        rocr::VISIBLE_DEVICES,
        names.join(" and "),
        if is_harmful { "this job loses" } else { "a job whose list does not start at 0 loses" }
    );
    let finding = Finding::problem(Id::ClashingFilters, cause)
        .say("Have Slurm's administrator add Flags=amd_gpu_env to the GPUs in gres.conf. Until then:")
        .run("clsteer run -- PROGRAM");
    Some(finding.explaining(is_harmful.then_some(Vendor::Amd)).only_a_note_if(!is_harmful))
}

/// For a list that counts within what ROCR's own leaves.
fn leaves_nothing(name: &str, api: &str, from_rocr: &[&Gpu], subject: &Subject) -> Option<Finding> {
    let environment = &subject.machine.environment;
    let list = environment.get(name)?;
    if !rocr::filter(from_rocr, Some(list)).is_empty() {
        return None;
    }
    let would_name_a_gpu =
        !rocr::filter(&rocr::numbered(&subject.view.gpus), Some(list)).is_empty();
    let (Some(outer), true) = (environment.get(rocr::VISIBLE_DEVICES), would_name_a_gpu) else {
        return Some(names_no_gpu(name, api, subject));
    };
    let cause = format!(
        "{} is {} and {name} is {}. The second counts within the {} that the first leaves, so {api} \
         has no device",
        rocr::VISIBLE_DEVICES,
        quoted(outer),
        quoted(list),
        from_rocr.len()
    );
    Some(subject.advise_unsetting(Finding::problem(Id::ClashingFilters, cause), name))
}

fn names_no_gpu(name: &str, api: &str, subject: &Subject) -> Finding {
    let value = match subject.machine.environment.get(name) {
        Some("") | None => "set but empty".into(),
        Some(list) => format!("{}, which names no GPU", quoted(list)),
    };
    let cause = format!("{name} is {value}, so {api} has no device");
    subject.advise_unsetting(Finding::problem(Id::VariableHidesGpus, cause), name)
}

fn of_cuda(subject: &Subject) -> Option<Finding> {
    let Subject { machine, unsteered, rules, .. } = subject;
    let has_gpu = unsteered.gpus.iter().any(|gpu| gpu.is_nvidias_own() && gpu.is_ours());
    let listed = machine.gpus_of_cuda(rules)?;
    if !has_gpu || !listed.is_empty() || !machine.environment.has(cuda::VISIBLE_DEVICES) {
        return None;
    }
    // Beside another vendor's GPU, that may be just what the user or the scheduler wants.
    let has_other_gpu = unsteered.devices.iter().any(|device| device.facts.kind.is_gpu());
    let finding = names_no_gpu(cuda::VISIBLE_DEVICES, "NVIDIA's runtime", subject);
    if has_other_gpu { None } else { Some(finding.explaining(Some(Vendor::Nvidia))) }
}
