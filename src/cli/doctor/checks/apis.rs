//! Checks of what a program really got from OpenCL's loader, HIP, CUDA and Vulkan.

use crate::config::Api;
use crate::gpu::{Compat, Gpu, Isa, Kind, PciAddress, Vendor};
use crate::policy::amd;

use super::not_applied::{self, Needs, NotApplied};
use super::{overrides, retries};
use crate::cli::doctor::finding::{Finding, Id, Severity, Symptom};
use crate::cli::doctor::observe::{BUILD_OPTIONS, Observation};
use crate::cli::doctor::packages::{advise_on_build, is_dropped_by_rocm};
use crate::cli::doctor::subject::{Subject, describe_all, joined};
use crate::cli::probe::prober::{LAST_WORDS, ProbeResult, State};
use crate::cli::sys::output::quote;

/// What is wrong with what a program got from one API, the gravest first.
pub enum Fault {
    /// It crashed, hung or did not load.
    Fails,
    NoGpu,
    /// These GPUs get code that they cannot run.
    Incompatible(Vec<PciAddress>),
    /// It has these GPUs, which the rules hide.
    Hidden(Vec<PciAddress>),
    /// Most HIP programs take device 0, and the rules would make that a card.
    IgpuFirst(PciAddress),
}

/// Finds the faults of HIP, CUDA and Vulkan.
pub fn other_apis(subject: &Subject) -> Vec<Finding> {
    let (mut findings, mut not_applied) = (Vec::new(), Vec::new());
    for observation in subject.observations().iter().filter(|it| it.api != Api::OpenCl) {
        let last = observation.last_result();
        let retry = last.as_ref().and_then(|last| subject.best_retry(last));
        if let Some((last, retry)) = last.zip(retry) {
            let finding = retries::recovered(&last, retry, subject);
            findings.extend(finding.map(|it| it.symptoms(runtime_fails(observation.api))));
            continue;
        }
        let fault_in = |result| Fault::find(result, observation, subject);
        // A fault that lasts: neither a login nor a retry ends it.
        let Some(fault) = fault_in(&observation.now).and(fault_in(observation.settled())) else {
            not_applied.extend(NotApplied::until_login(observation, subject));
            not_applied.extend(NotApplied::for_order(observation, subject));
            findings.extend(emptied_by_rules(observation, subject));
            findings.extend(left_with_igpu(observation, subject));
            continue;
        };
        let needing = |needs| NotApplied::for_fault(observation, &fault, needs, subject);
        let works_under_run = observation.under_run.as_ref().is_some_and(ProbeResult::has_gpu);
        match fault {
            Fault::Fails | Fault::NoGpu if works_under_run => not_applied.push(needing(Needs::Run)),
            Fault::Fails | Fault::NoGpu => findings.push(api_fails(observation, &fault, subject)),
            // `overrides::incompatible_code` reports this for all APIs at once.
            Fault::Incompatible(_) => {}
            Fault::IgpuFirst(gpu) => {
                findings.extend(overrides::igpu_first(gpu, observation, subject))
            }
            Fault::Hidden(_) => match clash_with_users_mask(observation, subject) {
                Some(finding) => findings.push(finding),
                None => not_applied.push(needing(Needs::to_hide_from(observation.api, subject))),
            },
        }
    }
    findings.extend(not_applied::findings(&not_applied, subject));
    findings
}

/// Warns that a program's own HIP opens the GPUs of `skip-gpus`. We cannot try that HIP, but it has
/// the same runtime as the OpenCL driver that such a GPU stopped.
pub fn hip_opens_skipped_gpus(subject: &Subject) -> Option<Finding> {
    let hip = subject.observation(Api::Hip).filter(|hip| hip.is_predicted())?;
    let mut skipped = subject.gpus_at(&subject.machine().amd_runtime.skipped);
    skipped.retain(|gpu| subject.skips(gpu));
    if skipped.is_empty() || hip.expected.is_empty() {
        return None;
    }
    let cause = format!(
        "HIP still opens {}, which `skip-gpus` names{}",
        describe_all(&skipped),
        hip.basis()
    );
    let finding = Finding::note(Id::ApisDisagree, cause);
    Some(finding.say("If that stops a program, start it with:").suggest("clsteer run -- PROGRAM"))
}

/// Finds any fault in OpenCL. Most have a cause that the checks of drivers and the loader name.
pub fn opencl_fails(subject: &Subject) -> Option<Finding> {
    let opencl = subject.observation(Api::OpenCl)?;
    let effect = Fault::find(&opencl.now, opencl, subject)?.effect(&opencl.now, subject);
    let finding =
        Finding::problem(Id::ApiFails, format!("In OpenCL, a program {effect}{}", opencl.basis()))
            .symptoms([Symptom::UnknownCause]);
    Some(if subject.is_installed() {
        finding
            .say("Its loader ignores drivers that `run` finds, so start it with:")
            .suggest("clsteer run -- PROGRAM")
    } else {
        finding.say("clsteer does not reach it. To fix that:").install(None, false)
    })
}

pub fn kernel_does_not_build(subject: &Subject) -> Option<Finding> {
    let opencl = subject.observation(Api::OpenCl)?;
    let devices = opencl.now.seen.iter();
    let (names, errors): (Vec<_>, Vec<_>) =
        devices.filter_map(|device| Some((&device.name, device.build_failure.as_ref()?))).unzip();
    let error = errors.first()?;
    let cause = format!(
        "A small OpenCL kernel that reads an image, as darktable's do, does not build for {}: {error}",
        joined(&names)
    );
    let finding = Finding::note(Id::KernelDoesNotBuild, cause);
    let Some(options) = &opencl.builds_with else {
        return Some(advise_on_build(finding, error, subject));
    };
    let finding =
        finding.say("Tried again with this variable, it builds. Set it wherever you log in:");
    let command = format!("export {BUILD_OPTIONS}={}", quote(options));
    Some(subject.advise_changing(finding, BUILD_OPTIONS, &command))
}

impl Fault {
    /// The gravest fault in one of the observation's results.
    pub fn find(
        result: &ProbeResult,
        observation: &Observation,
        subject: &Subject,
    ) -> Option<Self> {
        let Observation { api, expected, hidden, .. } = observation;
        if result.state.has_failed() {
            return Some(Self::Fails);
        }
        if !result.has_gpu() {
            let should_have_one =
                !expected.is_empty() || (result.state != State::Works && hidden.is_empty());
            // Vulkan's loader comes with other packages, and often with no driver for the GPU.
            return (should_have_one && *api != Api::Vulkan).then_some(Self::NoGpu);
        }
        let incompatible = incompatible_gpus(*api, result, subject);
        if !incompatible.is_empty() {
            return Some(Self::Incompatible(
                incompatible.iter().map(|(gpu, _)| gpu.address).collect(),
            ));
        }
        let seen = result.addresses();
        let unwanted = Vec::from_iter(seen.iter().copied().filter(|gpu| hidden.contains(gpu)));
        if !unwanted.is_empty() {
            return Some(Self::Hidden(unwanted));
        }
        let (first, wanted) =
            (subject.gpu_at(*seen.first()?)?, subject.gpu_at(*expected.first()?)?);
        let is_igpu_first = *api == Api::Hip
            && first.kind == Kind::Integrated
            && wanted.kind != Kind::Integrated
            && seen.contains(&wanted.address);
        is_igpu_first.then_some(Self::IgpuFirst(first.address))
    }

    /// The words that complete "a program …".
    pub fn effect(&self, result: &ProbeResult, subject: &Subject) -> String {
        let named = |gpus: &[PciAddress]| describe_all(&subject.gpus_at(gpus));
        let ProbeResult { state, detail, message, .. } = result;
        match self {
            Self::Fails if *state == State::Hangs => format!("hangs as it starts: {detail}"),
            Self::Fails if *state == State::Crashes => format!("crashes as it starts: {detail}"),
            Self::Fails => format!("cannot start: {detail}"),
            Self::NoGpu if !message.is_empty() => {
                format!("gets no GPU, and the runtime says: {message}")
            }
            Self::NoGpu if !detail.is_empty() => format!("gets no GPU, as {detail}"),
            Self::NoGpu => "gets no GPU".into(),
            Self::Incompatible(gpus) => format!("gets {} with incompatible code", named(gpus)),
            Self::Hidden(gpus) => format!("still gets {}, which the rules hide", named(gpus)),
            Self::IgpuFirst(gpu) => format!("takes the iGPU {} first", named(&[*gpu])),
        }
    }
}

/// The GPUs that got an ISA which they cannot run, each with that ISA.
pub fn incompatible_gpus<'s>(
    api: Api,
    result: &ProbeResult,
    subject: &'s Subject,
) -> Vec<(&'s Gpu, Isa)> {
    // OpenCL's ISA is read from the device's name, which only an override can make wrong.
    let has_override = amd::overrides(subject.env()).next().is_some();
    if api == Api::OpenCl && !has_override && subject.rules.isa_rules().is_empty() {
        return Vec::new();
    }
    let with_isas = result.gpus().filter_map(|seen| subject.gpu_at(seen.address?).zip(seen.isa));
    with_isas
        .filter(|(gpu, given)| gpu.isa.is_some_and(|own| given.compat_with(own) == Compat::None))
        .collect()
}

/// The symptom of a failure in this API, if it shares a runtime with an OpenCL driver.
pub fn runtime_fails(api: Api) -> Option<Symptom> {
    match api {
        Api::Hip => Some(Symptom::RuntimeFails(Vendor::Amd)),
        Api::Cuda => Some(Symptom::RuntimeFails(Vendor::Nvidia)),
        _ => None,
    }
}

fn api_fails(observation: &Observation, fault: &Fault, subject: &Subject) -> Finding {
    let (api, result) = (observation.api, observation.settled());
    let cause =
        format!("In {api}, a program {}{}", fault.effect(result, subject), observation.basis());
    let severity = Severity::problem_if(subject.is_in_use(observation));
    let finding = Finding::new(Id::ApiFails, severity, cause).symptoms(runtime_fails(api));
    let wanted = subject.gpus_at(&observation.expected);
    if api == Api::Hip && !wanted.is_empty() && wanted.iter().all(|gpu| is_dropped_by_rocm(gpu)) {
        return finding
            .say("Newer releases of ROCm have dropped this chip. Use Vulkan, or ROCm 5.7.");
    }
    let gives_reason = matches!(result.state, State::NoPlatform | State::DoesNotLoad)
        || !result.message.is_empty()
        || result.detail.contains(LAST_WORDS);
    if gives_reason {
        return finding.say("No retry brought a GPU back. Fix the error above, and check again.");
    }
    finding
        .say("No retry brought a GPU back. For a bug report to its vendor:")
        .suggest("clsteer report")
}

/// The finding for an API to which the rules leave no GPU. That is the user's choice, so it is a
/// note, unless a visibility mask plays a part.
fn emptied_by_rules(observation: &Observation, subject: &Subject) -> Option<Finding> {
    let Observation { api, expected, hidden, .. } = observation;
    let has_gpu = observation.now.has_gpu() || observation.settled().has_gpu();
    // Vulkan may well have had no driver for those GPUs.
    let is_by_rule = expected.is_empty() && !hidden.is_empty() && !has_gpu && *api != Api::Vulkan;
    if !is_by_rule || observation.is_predicted() {
        return None;
    }
    let finding = clash_with_users_mask(observation, subject).unwrap_or_else(|| {
        let names = describe_all(&subject.gpus_at(hidden));
        let cause = format!("{api} has no GPU, as the rules hide {names}");
        Finding::note(Id::AllHidden, cause).suggest("clsteer list")
    });
    Some(finding.symptoms([Symptom::UnknownCause]))
}

/// The finding for a visibility mask of the user's that names only GPUs which the rules hide.
fn clash_with_users_mask(hip: &Observation, subject: &Subject) -> Option<Finding> {
    let (gpus, env) = (&subject.view.gpus, subject.env());
    let is_left = |gpu: &&Gpu| gpu.is_available() && !hip.hidden.contains(&gpu.address);
    let has_choice = hip.api == Api::Hip && subject.unsteered.allocation.is_none();
    let hip_mask =
        amd::hip_mask_name(env).filter(|&name| amd::api_masks(gpus).any(|other| other == name));
    let rocr_mask = Some(amd::ROCR_VISIBLE_DEVICES)
        .filter(|name| env.has(name) && !subject.is_set_by_run(name));
    let clashes = has_choice && hip.expected.is_empty() && amd::numbered(gpus).iter().any(is_left);
    let mask = hip_mask.or(rocr_mask).filter(|_| clashes && subject.rules.steers(Api::Hip))?;
    let names = describe_all(&subject.gpus_at(&hip.hidden));
    let cause = format!("The rules hide {names}, and {mask} hides the other GPUs from HIP");
    Some(subject.advise_unsetting(Finding::problem(Id::ClashingFilters, cause), mask))
}

/// The finding for a HIP that shows only the iGPU. It can be older than the card, even if OpenCL's
/// runtime is not.
fn left_with_igpu(hip: &Observation, subject: &Subject) -> Option<Finding> {
    let cards_among = |gpus: &[PciAddress]| {
        let mut cards = subject.gpus_at(gpus);
        cards.retain(|gpu| gpu.kind != Kind::Integrated);
        cards
    };
    let wanted = cards_among(&hip.expected);
    let symptom = Symptom::MissingGpu(wanted.first()?.address);
    if !cards_among(&hip.under_run.as_ref()?.addresses()).is_empty() {
        return None;
    }
    let cause = format!(
        "In HIP, a program gets only the iGPU, and not {}{}",
        describe_all(&wanted),
        hip.basis()
    );
    let finding = Finding::problem(Id::ApiFails, cause).symptoms([symptom]);
    Some(finding.say("No retry brought it back. Try a build for a ROCm that supports its chip."))
}
