//! Checks of what a program really got from HIP, CUDA and Vulkan.

use clsteer::config::error::cite;
use clsteer::config::{Api, Key, Selector};
use clsteer::gpu::{Compat, Gpu, Isa, Kind, PciAddress, Vendor};
use clsteer::policy::amd;

use super::installation::{self, Lack, Shortfall};
use super::overrides;
use crate::doctor::finding::{Finding, Id, Remedy};
use crate::doctor::packages::{advise_on_build, is_own_driver};
use crate::doctor::retries::{Trial, Tweak};
use crate::doctor::scan::{Observation, Outcome};
use crate::doctor::subject::{Subject, describe, describe_all, joined};
use crate::probe::prober::{LAST_WORDS, ProbeResult, State};
use crate::probe::stable_selector;
use crate::sys::output::sudo_clsteer;

/// What is found so far. The APIs whose shortfalls are alike will share one finding.
struct Judgement<'s> {
    subject: &'s Subject<'s>,
    earlier: &'s [Finding],
    findings: Vec<Finding>,
    shortfalls: Vec<Shortfall<'s>>,
}

pub fn check_programs(subject: &Subject, earlier: &[Finding]) -> Vec<Finding> {
    let mut judgement =
        Judgement { subject, earlier, findings: Vec::new(), shortfalls: Vec::new() };
    for observation in subject.observations().iter().filter(|found| found.api != Api::OpenCl) {
        judgement.add(observation);
    }
    let Judgement { mut findings, shortfalls, .. } = judgement;
    findings.extend(installation::findings(&shortfalls, subject, earlier));
    findings.extend(skip_needs_run(subject));
    findings
}

impl<'s> Judgement<'s> {
    fn add(&mut self, observation: &'s Observation) {
        let Self { subject, earlier, .. } = *self;
        let entry = observation.last_result();
        let cure = entry.as_ref().and_then(|entry| cure_for(entry, subject));
        if let Some((entry, cure)) = entry.zip(cure) {
            if !is_explained(observation, subject, earlier) {
                self.findings.extend(finding(&entry, cure, subject, earlier));
            }
        } else if let Some(fault) = Fault::of(&observation.now, observation, subject)
            .and(Fault::of(observation.settled(), observation, subject))
        {
            self.add_fault(observation, &fault);
        } else {
            self.shortfalls.extend(installation::until_login(observation, subject));
            self.shortfalls.extend(installation::in_another_order(observation, subject));
            self.findings.extend(left_without(observation, subject, earlier));
            self.findings.extend(left_with_igpu(observation, subject, earlier));
        }
    }

    /// For a fault that neither a login nor a trial ends.
    fn add_fault(&mut self, observation: &'s Observation, fault: &Fault) {
        let Self { subject, earlier, .. } = *self;
        let lacking = |lack| Shortfall {
            observation,
            lack,
            effect: fault.effect(observation.settled(), subject),
            is_problem: lack != Lack::Setting && subject.is_in_use(observation),
        };
        let is_cured_by_run = observation.under_run.as_ref().is_some_and(Outcome::has_gpu);
        let blames_override = earlier.iter().any(|found| found.id == Id::IncompatibleOverride);
        match fault {
            Fault::Fails | Fault::NoGpu if is_explained(observation, subject, earlier) => {}
            Fault::Fails | Fault::NoGpu if is_cured_by_run => {
                self.shortfalls.push(lacking(Lack::Run))
            }
            Fault::Fails | Fault::NoGpu => self.findings.push(failing(observation, fault, subject)),
            // The finding about the override has told of these two.
            Fault::Incompatible(_) => {}
            Fault::IgpuFirst(_) if blames_override => {}
            Fault::IgpuFirst(gpu) => {
                self.findings.extend(overrides::comes_first(*gpu, observation, subject))
            }
            Fault::Hidden(_) => match clash_with_own_mask(observation, subject) {
                Some(finding) => self.findings.push(finding),
                None => self
                    .shortfalls
                    .push(lacking(installation::lack_for_hiding(observation.api, subject))),
            },
        }
    }
}

/// Whether an earlier problem is about the runtime that this API shares with OpenCL.
fn is_explained(observation: &Observation, subject: &Subject, earlier: &[Finding]) -> bool {
    let vendor = match observation.api {
        Api::Hip => Some(Vendor::Amd),
        Api::Cuda => Some(Vendor::Nvidia),
        _ => return false,
    };
    let is_shared = |finding: &Finding| match finding.id {
        Id::NoPermission | Id::MissingDeviceNode | Id::MalformedOverride => true,
        Id::ClashingFilters | Id::VariableHidesGpus | Id::RuleHidesGpus | Id::GpuBreaksDriver => {
            true
        }
        Id::DriverCrashes | Id::DriverHangs | Id::GpuWithoutDriver => {
            subject.has_driver(|driver| is_own_driver(driver, vendor))
        }
        _ => false,
    };
    let blames_list = |finding: &Finding| {
        finding.blamed.iter().any(|name| amd::API_MASKS.contains(&name.as_str()))
    };
    let mut problems = earlier.iter().filter(|finding| finding.is_problem());
    problems.any(|finding| blames_list(finding) || (is_shared(finding) && finding.explains(vendor)))
}

fn failing(observation: &Observation, fault: &Fault, subject: &Subject) -> Finding {
    let Observation { api, .. } = observation;
    let effect = fault.effect(observation.settled(), subject);
    let cause = format!("In {api}, a program {effect}{}", subject.basis_of(observation));
    let finding =
        Finding::problem(Id::ApiFails, cause).only_a_note_if(!subject.is_in_use(observation));
    let Outcome { state, detail, message, .. } = observation.settled();
    let gives_reason = matches!(state, State::NoPlatform | State::DoesNotLoad);
    if gives_reason || !message.is_empty() || detail.contains(LAST_WORDS) {
        return finding.say("No trial brought a GPU back. Mend what it names, and check again.");
    }
    finding
        .say("No trial brought a GPU back. For a bug report to its vendor:")
        .run("clsteer report")
}

/// That is what the user asked for, as long as some API has a GPU.
fn left_without(
    observation: &Observation,
    subject: &Subject,
    earlier: &[Finding],
) -> Option<Finding> {
    let Observation { api, planned, hidden, .. } = observation;
    let has_gpu = observation.now.has_gpu() || observation.settled().has_gpu();
    // Vulkan may well have had no driver for those GPUs.
    let is_by_rule = planned.is_empty() && !hidden.is_empty() && !has_gpu && *api != Api::Vulkan;
    if !is_by_rule || observation.is_reasoned() || earlier.iter().any(Finding::is_problem) {
        return None;
    }
    let names = describe_all(&subject.gpus_at(hidden));
    if let Some(finding) = clash_with_own_mask(observation, subject) {
        return Some(finding);
    }
    let cause = format!("{api} has no GPU, as the rules hide {names}");
    Some(Finding::note(Id::AllHidden, cause).run("clsteer list"))
}

/// For a visibility mask of the user's that names only GPUs which the rules hide.
fn clash_with_own_mask(hip: &Observation, subject: &Subject) -> Option<Finding> {
    let (gpus, environment) = (&subject.view.gpus, &subject.machine.environment);
    let is_left = |gpu: &&Gpu| gpu.is_available() && !hip.hidden.contains(&gpu.address);
    let has_choice = hip.api == Api::Hip && subject.unsteered.allocation.is_none();
    let of_hip = amd::hip_mask_name(environment)
        .filter(|&name| amd::api_masks(gpus).any(|list| list == name));
    let of_rocr = Some(amd::ROCR_VISIBLE_DEVICES)
        .filter(|name| environment.has(name) && !subject.is_set_by_run(name));
    let clashes = has_choice && hip.planned.is_empty() && amd::numbered(gpus).iter().any(is_left);
    let mask = of_hip.or(of_rocr).filter(|_| clashes && subject.rules.steers(Api::Hip))?;
    let names = describe_all(&subject.gpus_at(&hip.hidden));
    let cause = format!("The rules hide {names}, and {mask} hides the other GPUs from HIP");
    Some(subject.advise_unsetting(Finding::problem(Id::ClashingFilters, cause), mask))
}

/// A HIP can be older than the card, whatever OpenCL's runtime takes.
fn left_with_igpu(hip: &Observation, subject: &Subject, earlier: &[Finding]) -> Option<Finding> {
    let cards_among = |gpus: &[PciAddress]| {
        let mut cards = subject.gpus_at(gpus);
        cards.retain(|gpu| gpu.kind != Kind::Integrated);
        cards
    };
    let (wanted, best) = (cards_among(&hip.planned), hip.under_run.as_ref()?);
    if wanted.is_empty()
        || !cards_among(&best.addresses()).is_empty()
        || earlier.iter().any(|finding| finding.explains(Some(Vendor::Amd)))
    {
        return None;
    }
    let cause = format!(
        "In HIP, a program gets only the iGPU, and not {}{}",
        describe_all(&wanted),
        subject.basis_of(hip)
    );
    let finding = Finding::problem(Id::ApiFails, cause);
    Some(finding.say("No trial brought it back. Try a build for a ROCm that supports its chip."))
}

/// We cannot try a program's own HIP on the GPU that stops OpenCL's copy of the same runtime.
fn skip_needs_run(subject: &Subject) -> Option<Finding> {
    let hip = subject.observation_of(Api::Hip).filter(|hip| hip.is_reasoned())?;
    let mut skipped = subject.gpus_at(&subject.machine.amd_runtime.skipped);
    skipped.retain(|gpu| subject.rules.skips_gpu(&subject.properties_of(gpu)).is_some());
    let cause = format!(
        "HIP still opens {}, which `skip-gpus` names{}",
        describe_all(&skipped),
        subject.basis_of(hip)
    );
    let finding =
        Finding::note(Id::ApisDisagree, cause).say("If that stops a program, start it with:");
    (!skipped.is_empty() && !hip.planned.is_empty()).then(|| finding.run("clsteer run -- PROGRAM"))
}

// Checks of what a program really got from OpenCL's loader.

/// The other checks know OpenCL's drivers and loader, so a fault is told here only if they found none.
pub fn check_opencl_programs(subject: &Subject, earlier: &[Finding]) -> Vec<Finding> {
    let Some(observation) = subject.observation_of(Api::OpenCl) else { return Vec::new() };
    let (outcome, has_problem) = (&observation.now, earlier.iter().any(Finding::is_problem));
    let mut findings = Vec::new();
    if let Some(fault) = Fault::of(outcome, observation, subject).filter(|_| !has_problem) {
        let finding = Finding::problem(
            Id::ApiFails,
            format!("In OpenCL, a program {}", fault.effect(outcome, subject)),
        );
        findings.push(match subject.is_installed() {
            true => finding
                .say("Its loader passes over what `run` finds, so start it with:")
                .run("clsteer run -- PROGRAM"),
            false => finding.say("clsteer does not reach it. To mend that:").install(None, false),
        });
    }
    let failing = || outcome.devices.iter().filter(|device| device.build_failure.is_some());
    if let Some(error) = failing().find_map(|device| device.build_failure.as_ref()) {
        let cause = format!(
            "A small OpenCL kernel that reads an image, as darktable's do, does not build for {}: {error}",
            joined(&Vec::from_iter(failing().map(|device| &device.name)))
        );
        findings.push(advise_on_build(
            Finding::note(Id::KernelDoesNotBuild, cause),
            error,
            subject,
        ));
    }
    findings
}

// What is wrong with what a program got from one API.

/// The gravest comes first.
#[derive(PartialEq)]
pub enum Fault {
    /// It crashed, hung or did not load.
    Fails,
    NoGpu,
    /// These get code that they cannot run.
    Incompatible(Vec<PciAddress>),
    Hidden(Vec<PciAddress>),
    /// Most HIP programs take device 0, and the rules would make that a card.
    IgpuFirst(PciAddress),
}

impl Fault {
    pub fn of(outcome: &Outcome, observation: &Observation, subject: &Subject) -> Option<Self> {
        let Observation { api, planned, hidden, .. } = observation;
        if outcome.state.has_failed() {
            return Some(Self::Fails);
        }
        if !outcome.has_gpu() {
            // Vulkan's loader comes with other packages, and often with no driver for the GPU.
            let is_owed =
                !planned.is_empty() || (outcome.state != State::Works && hidden.is_empty());
            return (is_owed && *api != Api::Vulkan).then_some(Self::NoGpu);
        }
        let unfit: Vec<_> =
            incompatible_gpus(*api, outcome, subject).iter().map(|(gpu, _)| gpu.address).collect();
        if !unfit.is_empty() {
            return Some(Self::Incompatible(unfit));
        }
        let mut seen = outcome.addresses();
        let (first, is_card) = (*seen.first()?, |gpu: &Gpu| gpu.kind != Kind::Integrated);
        let is_igpu_first = *api == Api::Hip
            && subject.gpu_at(first).is_some_and(|gpu| gpu.kind == Kind::Integrated)
            && planned
                .first()
                .is_some_and(|gpu| seen.contains(gpu) && subject.gpu_at(*gpu).is_some_and(is_card));
        seen.retain(|gpu| hidden.contains(gpu));
        if seen.is_empty() {
            is_igpu_first.then_some(Self::IgpuFirst(first))
        } else {
            Some(Self::Hidden(seen))
        }
    }

    /// It completes "a program …".
    pub fn effect(&self, outcome: &Outcome, subject: &Subject) -> String {
        let named = |gpus: &[PciAddress]| describe_all(&subject.gpus_at(gpus));
        let Outcome { state, detail, message, .. } = outcome;
        match self {
            Self::Fails if *state == State::Hangs => format!("hangs as it starts: {detail}"),
            Self::Fails if *state == State::Crashes => format!("crashes as it starts: {detail}"),
            Self::Fails => format!("cannot start: {detail}"),
            Self::NoGpu if !message.is_empty() => {
                format!("gets no GPU, and the runtime says: {message}")
            }
            Self::NoGpu if !detail.is_empty() => format!("gets no GPU, as {detail}"),
            Self::NoGpu => "gets no GPU".into(),
            Self::Incompatible(gpus) => format!("gets {} with code that does not fit", named(gpus)),
            Self::Hidden(gpus) => format!("still gets {}, which the rules hide", named(gpus)),
            Self::IgpuFirst(gpu) => format!("takes the iGPU {} first", named(&[*gpu])),
        }
    }
}

/// Each with the ISA that it was given.
pub fn incompatible_gpus<'s>(
    api: Api,
    outcome: &Outcome,
    subject: &'s Subject,
) -> Vec<(&'s Gpu, Isa)> {
    // OpenCL's ISA is read from a name, and with no override that is not false, whatever it is.
    let has_override = amd::overrides(&subject.machine.environment).next().is_some();
    if api == Api::OpenCl && !has_override && subject.rules.isa_rules().is_empty() {
        return Vec::new();
    }
    let with_isas = outcome.gpus().filter_map(|seen| subject.gpu_at(seen.address?).zip(seen.isa));
    with_isas
        .filter(|(gpu, given)| gpu.isa.is_some_and(|own| given.compat_with(own) == Compat::None))
        .collect()
}

// Findings from the trials that brought the devices of a driver or an API back.

pub fn cure_for<'a>(entry: &ProbeResult, subject: &Subject<'a>) -> Option<&'a Trial> {
    Trial::best(&subject.setup?.trials, &entry.library, entry.devices)
}

/// Whether the cure of some driver skips this GPU, or gives it another ISA.
pub fn has_remedy_for(address: PciAddress, subject: &Subject) -> bool {
    let cures = subject.entries().iter().filter_map(|entry| cure_for(entry, subject));
    let is_for_it = |tweak: &Tweak| matches!(tweak, Tweak::Skip(gpu) | Tweak::Override { gpu, .. } if *gpu == address);
    cures.flat_map(|cure| &cure.tweaks).any(is_for_it)
}

/// `None` if earlier findings have said it all.
pub fn finding(
    entry: &ProbeResult,
    cure: &Trial,
    subject: &Subject,
    earlier: &[Finding],
) -> Option<Finding> {
    let (mut unset, mut skipped, mut isas) = (Vec::new(), Vec::new(), Vec::new());
    for tweak in &cure.tweaks {
        match tweak {
            Tweak::Unset(name) => unset.push(name),
            Tweak::Skip(gpu) => skipped.push(subject.gpu_at(*gpu)?),
            Tweak::Override { gpu, isa } => isas.push((subject.gpu_at(*gpu)?, isa)),
        }
    }
    unset.retain(|name| earlier.iter().all(|finding| !finding.blamed.contains(name)));
    let own_rule =
        isas.iter().find_map(|(gpu, _)| subject.rules.isa_rule_for(&subject.properties_of(gpu)));
    if let Some(rule) = own_rule {
        let cause =
            format!("{}. So {} is wrong", cause(entry, cure, subject), cite("override", rule));
        let finding = Finding::problem(Id::RuleHidesGpus, cause).explaining_driver(&entry.library);
        return Some(subject.advise_going_to(finding, &rule.origin));
    }
    let id = match entry.state {
        _ if unset.is_empty() && skipped.is_empty() && isas.is_empty() => return None,
        State::Crashes => Id::DriverCrashes,
        State::Hangs => Id::DriverHangs,
        State::DoesNotLoad => Id::DriverDoesNotLoad,
        _ if !skipped.is_empty() => Id::GpuBreaksDriver,
        _ if !unset.is_empty() => Id::VariableHidesGpus,
        _ => Id::GpuWithoutDriver,
    };
    let mut finding = Finding::problem(id, cause(entry, cure, subject));
    for name in &unset {
        finding = if *name == "LD_LIBRARY_PATH" {
            let finding =
                finding.say("One of its directories has a wrong library; take out that one.");
            subject.advise_changing(finding, name, "env -u LD_LIBRARY_PATH PROGRAM")
        } else {
            subject.advise_unsetting(finding, name)
        };
    }
    if !skipped.is_empty() {
        finding = advise_skipping(finding, &skipped, subject);
    }
    if !isas.is_empty() {
        // The first match wins, and a file's list replaces those of lower sources.
        let new = isas.iter().map(|(gpu, isa)| format!("{} as {isa}", selector(gpu)));
        let old = subject.rules.isa_rules().iter().map(|rule| rule.value.to_string());
        let items: Vec<String> = new.chain(old).collect();
        finding = finding
            .say(format!("Upgrade ROCm, or put override = {items:?} into the config file."))
            .remedy(Remedy::Replace(Key::Override, items, None));
    }
    // An iGPU that no one uses is no problem beside a card that works.
    let is_idle_igpu = |gpu: &Gpu| gpu.kind == Kind::Integrated && entry.devices > 0;
    let is_harmless = id == Id::GpuWithoutDriver && isas.iter().all(|(gpu, _)| is_idle_igpu(gpu));
    finding = finding.only_a_note_if(is_harmless);
    if !finding.remedies.is_empty() {
        if subject.setup.is_some_and(|setup| setup.rocr_starts_first) {
            finding = finding.remedy(Remedy::INSTALL);
        }
        finding = finding.run(format!("{} doctor --fix", sudo_clsteer()));
    }
    Some(finding.explaining_driver(&entry.library))
}

fn cause(entry: &ProbeResult, cure: &Trial, subject: &Subject) -> String {
    let name = match entry.api {
        Some(_) if entry.library.contains('/') => entry.title(),
        Some(_) => entry.name(),
        None => format!("The driver {}", entry.name()),
    };
    let mut before = format!("{name} shows {}", count(entry.devices));
    if !entry.message.is_empty() {
        before += &format!(", and says: {}", entry.message.trim_end_matches('.'));
    }
    let name_of = |gpu: &PciAddress| subject.gpu_at(*gpu).map(describe).unwrap_or_default();
    let tweak = |tweak: &Tweak| match tweak {
        Tweak::Unset(_) => tweak.to_string(),
        Tweak::Skip(gpu) => format!("with {} skipped", name_of(gpu)),
        Tweak::Override { gpu, isa } => format!("with {} taken for a {isa}", name_of(gpu)),
    };
    let tweaks: Vec<String> = cure.tweaks.iter().map(tweak).collect();
    let has_failed = !matches!(entry.state, State::Works | State::NoPlatform);
    let is_spared = |tweak: &Tweak| matches!(tweak, Tweak::Override { gpu, .. } if subject.machine.amd_runtime.keeps_native_isa(*gpu));
    let start = if cure.tweaks.iter().any(is_spared) {
        "An override does not fit a GPU, so clsteer gives that its own ISA. "
    } else {
        ""
    };
    format!(
        "{start}{}. Tried again {}, it shows {}",
        entry.trouble().filter(|_| has_failed).unwrap_or(before),
        tweaks.join(" and "),
        count(cure.devices)
    )
}

fn count(devices: usize) -> String {
    match devices {
        0 => "no device".into(),
        1 => "1 device".into(),
        _ => format!("{devices} devices"),
    }
}

/// With its PCI id, so that another card in that slot is left alone.
fn selector(gpu: &Gpu) -> Selector {
    stable_selector::for_slot(gpu.address, gpu.pci_id)
}

fn advise_skipping(finding: Finding, gpus: &[&Gpu], subject: &Subject) -> Finding {
    let items: Vec<String> = gpus.iter().map(|gpu| selector(gpu).to_string()).collect();
    let finding = finding.say(format!("Put skip-gpus = {items:?} into the config file."));
    let working = subject.gpus_of(|_| true);
    if gpus.iter().any(|gpu| working.contains(&gpu.address)) {
        finding.say(
            "That takes it from another driver too, under which it works, so the choice is yours.",
        )
    } else {
        finding.remedy(Remedy::Add(Key::SkipGpus, items))
    }
}
