//! Checks of visibility masks such as `ROCR_VISIBLE_DEVICES`. No runtime reports a mistake in one.

use crate::config::Api;
use crate::gpu::{Gpu, Kind, PciAddress, Vendor, addresses};
use crate::policy::amd::{self, GPU_DEVICE_ORDINAL, HIP_VISIBLE_DEVICES, ROCR_VISIBLE_DEVICES};
use crate::policy::nvidia::CUDA_VISIBLE_DEVICES;
use crate::policy::{job, nvidia};
use crate::sys::text::quoted;

use crate::cli::doctor::finding::{Finding, Id, Severity};
use crate::cli::doctor::subject::{Subject, describe_all};
use crate::cli::probe::prober::State;

/// Finds the masks that leave an API no GPU, except those that `clsteer run` has set.
pub fn bad_masks(subject: &Subject) -> Vec<Finding> {
    let mut findings = amd_masks(subject);
    if let Some(finding) = cuda_mask(subject) {
        // HIP reads CUDA's mask too, so that is the one to correct first.
        findings.retain(|finding| !finding.tags.has_env_var(CUDA_VISIBLE_DEVICES));
        findings.push(finding);
    }
    findings
        .retain(|finding| !finding.tags.env_vars.iter().any(|name| subject.is_set_by_run(name)));
    findings
}

/// Finds that CUDA's indexes name other GPUs than those of `nvidia-smi` do.
pub fn cuda_order(subject: &Subject) -> Option<Finding> {
    let (machine, env) = (subject.machine(), subject.env());
    let all: Vec<PciAddress> = machine.nvidia_gpus().map(|gpu| gpu.address).collect();
    let by_index = |entry: &str| all.get(entry.parse::<usize>().ok()?).copied();
    let meant: Vec<PciAddress> = match env.get(CUDA_VISIBLE_DEVICES) {
        Some(mask) => mask.split(',').map(by_index).collect::<Option<_>>()?,
        None => all.clone(),
    };
    let seen: Vec<PciAddress> = machine.cuda.as_ref()?.iter().map(|gpu| gpu.address).collect();
    if nvidia::is_in_address_order(all.len(), env) || seen.len() != meant.len() {
        return None;
    }
    let (meant, seen) = meant.into_iter().zip(seen).find(|(meant, seen)| meant != seen)?;
    let cause = format!(
        "CUDA numbers the GPUs otherwise than nvidia-smi does. Index {} is {} there, but {} in CUDA",
        all.iter().position(|&gpu| gpu == meant)?,
        describe_all(&subject.gpus_at(&[meant])),
        describe_all(&subject.gpus_at(&[seen]))
    );
    let finding = Finding::note(Id::CudaOrder, cause).say("If you take indexes from nvidia-smi:");
    let name = "CUDA_DEVICE_ORDER";
    Some(subject.advise_changing(finding, name, &format!("export {name}=PCI_BUS_ID")))
}

fn amd_masks(subject: &Subject) -> Vec<Finding> {
    let (machine, gpus, env) = (subject.machine(), &subject.view.gpus, subject.env());
    if amd::numbered(gpus).is_empty() {
        return Vec::new();
    }
    if let Some(finding) = repeated_mask(subject) {
        return vec![finding];
    }
    let from_rocr = amd::visible_to_rocr(gpus, env);
    if from_rocr.is_empty() {
        // The kernel may have told us too little to follow the mask, so believe the driver.
        let has_device = !subject.gpus_shown_by(|driver| driver.may_be_rocm()).is_empty();
        let finding = names_no_gpu(ROCR_VISIBLE_DEVICES, "AMD's runtime", Vendor::Amd, subject);
        return if has_device { Vec::new() } else { vec![finding.affects([Vendor::Amd])] };
    }

    let names_only_skipped = machine.expected_rocm_gpus().is_empty()
        && from_rocr.iter().any(|gpu| !machine.amd_runtime.skips(gpu.address));
    let opencl =
        empty_api_mask(GPU_DEVICE_ORDINAL, "AMD's OpenCL", &from_rocr, subject).or_else(|| {
            names_only_skipped
                .then(|| names_no_gpu(GPU_DEVICE_ORDINAL, "AMD's OpenCL", Vendor::Amd, subject))
        });
    let hip = if env.has(HIP_VISIBLE_DEVICES) {
        empty_api_mask(HIP_VISIBLE_DEVICES, "HIP", &from_rocr, subject)
    } else {
        cuda_mask_in_hip(&from_rocr, subject)
    };
    opencl.map(|finding| finding.affects([Vendor::Amd])).into_iter().chain(hip).collect()
}

/// HIP reads `CUDA_VISIBLE_DEVICES`, unless it has a mask of its own, as from a login or `run`.
fn cuda_mask_in_hip(from_rocr: &[&Gpu], subject: &Subject) -> Option<Finding> {
    let hip = subject.observation(Api::Hip).filter(|hip| !hip.now.has_gpu())?;
    let finding = if subject.machine().has_nvidia_gpus() {
        meant_for_nvidia(from_rocr, subject)
    } else {
        empty_api_mask(CUDA_VISIBLE_DEVICES, "HIP", from_rocr, subject)
    }?;
    Some(Finding { severity: Severity::problem_if(subject.is_in_use(hip)), ..finding })
}

/// The finding for a `CUDA_VISIBLE_DEVICES` that empties HIP, but must stay for NVIDIA's GPUs.
fn meant_for_nvidia(from_rocr: &[&Gpu], subject: &Subject) -> Option<Finding> {
    let mask = subject.env().get(CUDA_VISIBLE_DEVICES)?;
    if !amd::apply_mask(from_rocr, Some(mask)).is_empty() {
        return None;
    }
    let (cards, igpus): (Vec<&Gpu>, Vec<&Gpu>) =
        from_rocr.iter().partition(|gpu| gpu.kind != Kind::Integrated);
    let wanted = if cards.is_empty() { igpus } else { cards };
    let cause = format!(
        "{CUDA_VISIBLE_DEVICES} is {}. That is meant for NVIDIA's GPUs, but HIP reads it too, and so \
         has no device",
        quoted(mask)
    );
    let indexes = amd::indexes_of(&addresses(&wanted), &addresses(from_rocr));
    let finding = Finding::problem(Id::VariableHidesGpus, cause)
        .say("Leave it, and set HIP's own visibility mask wherever it is set:")
        .suggest(format!("export {HIP_VISIBLE_DEVICES}={indexes}"));
    Some(finding.about_env_var(CUDA_VISIBLE_DEVICES))
}

/// The finding for a job that has its allocation in ROCr's mask and again in an API's.
fn repeated_mask(subject: &Subject) -> Option<Finding> {
    let names = job::repeated_masks(subject.env());
    if names.is_empty() {
        return None;
    }
    let is_harmful = job::repetition_loses_gpus(&subject.view.gpus, subject.env());
    let cause = format!(
        "{ROCR_VISIBLE_DEVICES} and {} hold the same visibility mask. AMD's runtime applies it twice, so \
         {} GPUs of its allocation",
        names.join(" and "),
        if is_harmful { "this job loses" } else { "a job whose mask does not start at 0 loses" }
    );
    let finding = Finding::new(Id::ClashingFilters, Severity::problem_if(is_harmful), cause)
        .say(
            "Either a start-up script of the job or of its image copies the mask, or Slurm sets them \
             all, as it does unless gres.conf has Flags=amd_gpu_env. Until that is fixed:",
        )
        .suggest("clsteer run -- PROGRAM");
    Some(finding.affects(is_harmful.then_some(Vendor::Amd)))
}

/// The finding for an API's mask that leaves no GPU. Its indexes count within `from_rocr`.
fn empty_api_mask(name: &str, api: &str, from_rocr: &[&Gpu], subject: &Subject) -> Option<Finding> {
    let mask = subject.env().get(name)?;
    if !amd::apply_mask(from_rocr, Some(mask)).is_empty() {
        return None;
    }
    let works_alone = !amd::apply_mask(&amd::numbered(&subject.view.gpus), Some(mask)).is_empty();
    let Some(rocr_mask) = subject.env().get(ROCR_VISIBLE_DEVICES).filter(|_| works_alone) else {
        return Some(names_no_gpu(name, api, Vendor::Amd, subject));
    };
    let cause = format!(
        "{ROCR_VISIBLE_DEVICES} is {} and {name} is {}. The second counts within the {} that the \
         first leaves, so {api} has no device",
        quoted(rocr_mask),
        quoted(mask),
        from_rocr.len()
    );
    Some(subject.advise_unsetting(Finding::problem(Id::ClashingFilters, cause), name))
}

fn names_no_gpu(name: &str, api: &str, vendor: Vendor, subject: &Subject) -> Finding {
    let mask = subject.env().get(name).unwrap_or_default();
    if let Some(finding) = counts_whole_node(name, mask, api, vendor, subject) {
        return finding;
    }
    let value = match subject.shell_env().get(name).filter(|&own| own != mask) {
        Some(own) => format!("{}, which counts within the GPUs that the rules leave", quoted(own)),
        None if mask.is_empty() => "set but empty".into(),
        None => format!("{}, which names no GPU", quoted(mask)),
    };
    let cause = format!("{name} is {value}, so {api} has no device");
    subject.advise_unsetting(Finding::problem(Id::VariableHidesGpus, cause), name)
}

/// The finding for indexes that count all GPUs of the node. A runtime numbers only those that a
/// cgroup or a container lets it open.
fn counts_whole_node(
    name: &str,
    mask: &str,
    api: &str,
    vendor: Vendor,
    subject: &Subject,
) -> Option<Finding> {
    let indexes: Vec<usize> =
        mask.split(',').map(|entry| entry.parse().ok()).collect::<Option<_>>()?;
    let gpus = subject.view.gpus.iter().filter(|gpu| gpu.vendor() == Some(vendor));
    let (ours, others): (Vec<&Gpu>, Vec<&Gpu>) = gpus.partition(|gpu| gpu.is_available());
    // If we can open more GPUs than it names, a mask from 0 could name another job's.
    if others.is_empty() || ours.len() != indexes.len() {
        return None;
    }
    let cause = format!(
        "{name} is {}, which counts the GPUs of the whole node. Only {} can be opened here, and {api} \
         counts from 0 among those, so it has no device",
        quoted(mask),
        describe_all(&ours)
    );
    let command =
        format!("export {name}={}", amd::indexes_of(&addresses(&ours), &addresses(&ours)));
    Some(subject.advise_changing(Finding::problem(Id::VariableHidesGpus, cause), name, &command))
}

fn cuda_mask(subject: &Subject) -> Option<Finding> {
    let has_gpu =
        subject.unsteered.gpus.iter().any(|gpu| gpu.has_nvidia_driver() && gpu.is_available());
    let is_empty = match subject.observation(Api::Cuda) {
        Some(cuda) => {
            !cuda.now.has_gpu() && cuda.now.state == State::Works && cuda.hidden.is_empty()
        }
        None => subject.machine().cuda_gpus(&subject.rules)?.is_empty(),
    };
    let mask = subject.env().get(CUDA_VISIBLE_DEVICES).filter(|_| has_gpu && is_empty)?;
    let hip = subject.observation(Api::Hip);
    let has_other_gpu = hip.is_some_and(|hip| subject.is_in_use(hip)) || subject.has_opencl_gpu();
    // Beside another vendor's GPU, the user or the scheduler may want CUDA to have none. But an
    // index or a UUID was meant to name a GPU, unless it is one of HIP's.
    let is_meant_to_name_one = mask.starts_with(|first: char| first.is_ascii_digit())
        || ["GPU-", "MIG-"].iter().any(|start| mask.starts_with(start));
    let is_for_hip =
        hip.is_some_and(|hip| hip.now.has_gpu()) && !subject.env().has(HIP_VISIBLE_DEVICES);
    if has_other_gpu && (!is_meant_to_name_one || is_for_hip) {
        return None;
    }
    let finding = names_no_gpu(CUDA_VISIBLE_DEVICES, "NVIDIA's runtime", Vendor::Nvidia, subject);
    Some(finding.affects([Vendor::Nvidia]))
}
