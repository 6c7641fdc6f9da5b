//! Checks of the variables that list GPUs. A runtime never reports a mistake in one.

use clsteer::config::Api;
use clsteer::gpu::{Gpu, Kind, Vendor, addresses};
use clsteer::policy::{amd, job, nvidia};
use clsteer::sys::text::quoted;

use crate::doctor::finding::{Finding, Id};
use crate::doctor::subject::{Subject, describe_all};
use crate::probe::prober::State;

pub fn check(subject: &Subject) -> Vec<Finding> {
    let (mut findings, of_cuda) = (of_amd(subject), of_cuda(subject));
    if of_cuda.is_some() {
        // HIP reads that list too, and it is to be mended first.
        findings.retain(|finding| finding.blamed != [nvidia::CUDA_VISIBLE_DEVICES]);
    }
    findings.extend(of_cuda);
    findings.retain(|finding| !finding.blamed.iter().any(|name| subject.is_set_by_run(name)));
    findings
}

fn of_amd(subject: &Subject) -> Vec<Finding> {
    let (gpus, environment) = (&subject.view.gpus, &subject.machine.environment);
    if amd::numbered(gpus).is_empty() {
        return Vec::new();
    }
    if let Some(finding) = repeated(subject) {
        return vec![finding];
    }
    let from_rocr = amd::visible_to_rocr(gpus, environment);
    if from_rocr.is_empty() {
        // The kernel may have told us too little to follow the list.
        let has_device = !subject.gpus_of(|driver| driver.may_be_rocm()).is_empty();
        let finding =
            names_no_gpu(amd::ROCR_VISIBLE_DEVICES, "AMD's runtime", Vendor::Amd, subject);
        return if has_device { Vec::new() } else { vec![finding.explaining(Some(Vendor::Amd))] };
    }

    let mut findings = Vec::new();
    let of_opencl = leaves_nothing(amd::GPU_DEVICE_ORDINAL, "AMD's OpenCL", &from_rocr, subject);
    let has_skipped_all_named = subject.machine.expected_rocm_gpus().is_empty()
        && from_rocr.iter().any(|gpu| !subject.machine.amd_runtime.skips(gpu.address));
    let of_opencl = of_opencl.or_else(|| {
        has_skipped_all_named
            .then(|| names_no_gpu(amd::GPU_DEVICE_ORDINAL, "AMD's OpenCL", Vendor::Amd, subject))
    });
    findings.extend(of_opencl.map(|finding| finding.explaining(Some(Vendor::Amd))));
    if environment.has(amd::HIP_VISIBLE_DEVICES) {
        findings.extend(leaves_nothing(amd::HIP_VISIBLE_DEVICES, "HIP", &from_rocr, subject));
    } else if let Some(hip) = subject.observation_of(Api::Hip) {
        let of_hip = match subject.machine.has_nvidia_gpus() {
            true => emptied_by_cudas_list(&from_rocr, subject),
            false => leaves_nothing(nvidia::CUDA_VISIBLE_DEVICES, "HIP", &from_rocr, subject),
        };
        // Where a login or `run` has exported HIP's own list, HIP does not read CUDA's.
        let of_hip = of_hip.filter(|_| !hip.now.has_gpu());
        findings.extend(of_hip.map(|finding| finding.only_a_note_if(!subject.is_in_use(hip))));
    }
    findings
}

/// The list is meant for NVIDIA's GPUs, so it must stay.
fn emptied_by_cudas_list(from_rocr: &[&Gpu], subject: &Subject) -> Option<Finding> {
    let list = subject.machine.environment.get(nvidia::CUDA_VISIBLE_DEVICES)?;
    if !amd::apply_mask(from_rocr, Some(list)).is_empty() {
        return None;
    }
    let (cards, igpus): (Vec<&Gpu>, Vec<&Gpu>) =
        from_rocr.iter().partition(|gpu| gpu.kind != Kind::Integrated);
    let wanted = if cards.is_empty() { igpus } else { cards };
    let cause = format!(
        "{} is {}. That is meant for NVIDIA's GPUs, but HIP reads it too, and so has no device",
        nvidia::CUDA_VISIBLE_DEVICES,
        quoted(list)
    );
    let indexes = amd::indexes_of(&addresses(&wanted), &addresses(from_rocr));
    let mut finding = Finding::problem(Id::VariableHidesGpus, cause)
        .say("Leave it, and set HIP's own list wherever it is set:")
        .run(format!("export {}={indexes}", amd::HIP_VISIBLE_DEVICES));
    finding.blamed.push(nvidia::CUDA_VISIBLE_DEVICES.into());
    Some(finding)
}

fn repeated(subject: &Subject) -> Option<Finding> {
    let environment = &subject.machine.environment;
    let names = job::repeated_masks(environment);
    if names.is_empty() {
        return None;
    }
    let is_harmful = job::repetition_loses_gpus(&subject.view.gpus, environment);
    let cause = format!(
        "{} and {} hold the same list. AMD's runtime applies it twice, so {} GPUs of its grant",
        amd::ROCR_VISIBLE_DEVICES,
        names.join(" and "),
        if is_harmful { "this job loses" } else { "a job whose list does not start at 0 loses" }
    );
    let finding = Finding::problem(Id::ClashingFilters, cause)
        .say(
            "Either a start-up script of the job or of its image copies the list, or Slurm sets them \
             all, as it does unless gres.conf has Flags=amd_gpu_env. Until that is mended:",
        )
        .run("clsteer run -- PROGRAM");
    Some(finding.explaining(is_harmful.then_some(Vendor::Amd)).only_a_note_if(!is_harmful))
}

/// For a list that counts within what ROCR's own leaves.
fn leaves_nothing(name: &str, api: &str, from_rocr: &[&Gpu], subject: &Subject) -> Option<Finding> {
    let environment = &subject.machine.environment;
    let list = environment.get(name)?;
    if !amd::apply_mask(from_rocr, Some(list)).is_empty() {
        return None;
    }
    let would_name_a_gpu =
        !amd::apply_mask(&amd::numbered(&subject.view.gpus), Some(list)).is_empty();
    let (Some(outer), true) = (environment.get(amd::ROCR_VISIBLE_DEVICES), would_name_a_gpu) else {
        return Some(names_no_gpu(name, api, Vendor::Amd, subject));
    };
    let cause = format!(
        "{} is {} and {name} is {}. The second counts within the {} that the first leaves, so {api} \
         has no device",
        amd::ROCR_VISIBLE_DEVICES,
        quoted(outer),
        quoted(list),
        from_rocr.len()
    );
    Some(subject.advise_unsetting(Finding::problem(Id::ClashingFilters, cause), name))
}

fn names_no_gpu(name: &str, api: &str, vendor: Vendor, subject: &Subject) -> Finding {
    let list = subject.machine.environment.get(name).unwrap_or_default();
    if let Some(finding) = counts_whole_node(name, list, api, vendor, subject) {
        return finding;
    }
    let value = match subject.shell.and_then(|shell| shell.get(name)).filter(|&own| own != list) {
        Some(own) => format!("{}, which counts within the GPUs that the rules leave", quoted(own)),
        None if list.is_empty() => "set but empty".into(),
        None => format!("{}, which names no GPU", quoted(list)),
    };
    let cause = format!("{name} is {value}, so {api} has no device");
    subject.advise_unsetting(Finding::problem(Id::VariableHidesGpus, cause), name)
}

/// A runtime numbers only the GPUs that a cgroup or a container lets it open.
fn counts_whole_node(
    name: &str,
    list: &str,
    api: &str,
    vendor: Vendor,
    subject: &Subject,
) -> Option<Finding> {
    let indexes: Vec<usize> =
        list.split(',').map(|entry| entry.parse().ok()).collect::<Option<_>>()?;
    let of_vendor = subject.view.gpus.iter().filter(|gpu| gpu.vendor() == Some(vendor));
    let (ours, others): (Vec<&Gpu>, Vec<&Gpu>) = of_vendor.partition(|gpu| gpu.is_available());
    // With more GPUs than it names, a list from 0 could name another job's.
    if others.is_empty() || ours.len() != indexes.len() {
        return None;
    }
    let cause = format!(
        "{name} is {}, which counts the GPUs of the whole node. Only {} can be opened here, and {api} \
         counts from 0 among those, so it has no device",
        quoted(list),
        describe_all(&ours)
    );
    let command =
        format!("export {name}={}", amd::indexes_of(&addresses(&ours), &addresses(&ours)));
    Some(subject.advise_changing(Finding::problem(Id::VariableHidesGpus, cause), name, &command))
}

fn of_cuda(subject: &Subject) -> Option<Finding> {
    let Subject { machine, unsteered, rules, .. } = subject;
    let has_gpu = unsteered.gpus.iter().any(|gpu| gpu.has_nvidia_driver() && gpu.is_available());
    let is_empty = match subject.observation_of(Api::Cuda) {
        Some(cuda) => {
            !cuda.now.has_gpu() && cuda.now.state == State::Works && cuda.hidden.is_empty()
        }
        None => machine.cuda_gpus(rules)?.is_empty(),
    };
    let list =
        machine.environment.get(nvidia::CUDA_VISIBLE_DEVICES).filter(|_| has_gpu && is_empty)?;
    let hip = subject.observation_of(Api::Hip).filter(|hip| subject.is_in_use(hip));
    let has_other_gpu =
        hip.is_some() || unsteered.devices.iter().any(|device| device.properties.kind.is_gpu());
    // Beside another vendor's GPU, the user or the scheduler may want CUDA to have none. But an
    // index or a UUID was meant to name a GPU, unless it is one of HIP's.
    let is_to_name_one = list.starts_with(|first: char| first.is_ascii_digit())
        || ["GPU-", "MIG-"].iter().any(|start| list.starts_with(start));
    let is_for_hip = subject.observation_of(Api::Hip).is_some_and(|hip| hip.now.has_gpu())
        && !machine.environment.has(amd::HIP_VISIBLE_DEVICES);
    if has_other_gpu && (!is_to_name_one || is_for_hip) {
        return None;
    }
    let finding =
        names_no_gpu(nvidia::CUDA_VISIBLE_DEVICES, "NVIDIA's runtime", Vendor::Nvidia, subject);
    Some(finding.explaining(Some(Vendor::Nvidia)))
}
