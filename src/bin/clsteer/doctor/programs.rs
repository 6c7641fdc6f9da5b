//! Checks of what a program really got from HIP, CUDA and Vulkan.

use clsteer::config::Api;
use clsteer::inventory::{Gpu, Kind, PciAddress, Vendor};
use clsteer::plan::{hip, rocr};

use super::fault::Fault;
use super::finding::Finding;
use super::id::Id;
use super::shortfall::{self, Lack, Shortfall};
use super::subject::{Subject, describe_all};
use super::support::is_own_driver;
use super::{igpu, trials};
use crate::survey::{Entry, LAST_WORDS, Observation, Outcome, State};

/// What is found so far. The APIs whose shortfalls are alike will share one finding.
struct Judgement<'s> {
    subject: &'s Subject<'s>,
    earlier: &'s [Finding],
    findings: Vec<Finding>,
    shortfalls: Vec<Shortfall<'s>>,
}

pub fn check(subject: &Subject, earlier: &[Finding]) -> Vec<Finding> {
    let mut judgement =
        Judgement { subject, earlier, findings: Vec::new(), shortfalls: Vec::new() };
    for observation in subject.observations().iter().filter(|found| found.api != Api::OpenCl) {
        judgement.add(observation);
    }
    let Judgement { mut findings, shortfalls, .. } = judgement;
    findings.extend(shortfall::findings(&shortfalls, subject, earlier));
    findings.extend(skip_needs_run(subject));
    findings
}

impl<'s> Judgement<'s> {
    fn add(&mut self, observation: &'s Observation) {
        let Self { subject, earlier, .. } = *self;
        let entry = Entry::of_api(observation);
        let cure = entry.as_ref().and_then(|entry| trials::cure_for(entry, subject));
        if let Some((entry, cure)) = entry.zip(cure) {
            if !is_explained(observation, subject, earlier) {
                self.findings.extend(trials::finding(&entry, cure, subject, earlier));
            }
        } else if let Some(fault) = Fault::of(&observation.now, observation, subject)
            .and(Fault::of(observation.settled(), observation, subject))
        {
            self.add_fault(observation, &fault);
        } else {
            self.shortfalls.extend(shortfall::until_login(observation, subject));
            self.shortfalls.extend(shortfall::in_another_order(observation, subject));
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
            Fault::Unfit(_) => {}
            Fault::IgpuFirst(_) if blames_override => {}
            Fault::IgpuFirst(gpu) => {
                self.findings.extend(igpu::comes_first(*gpu, observation, subject))
            }
            Fault::Hidden(_) => match clash_with_own_mask(observation, subject) {
                Some(finding) => self.findings.push(finding),
                None => self
                    .shortfalls
                    .push(lacking(shortfall::lack_for_hiding(observation.api, subject))),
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
        finding.blamed.iter().any(|name| hip::INNER_LISTS.contains(&name.as_str()))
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
    let is_left = |gpu: &&Gpu| gpu.is_ours() && !hip.hidden.contains(&gpu.address);
    let has_choice = hip.api == Api::Hip && subject.unsteered.grant.is_none();
    let of_hip = hip::list_variable(environment)
        .filter(|&name| hip::inner_lists(gpus).any(|list| list == name));
    let of_rocr = Some(rocr::VISIBLE_DEVICES)
        .filter(|name| environment.has(name) && !subject.is_set_by_run(name));
    let clashes = has_choice && hip.planned.is_empty() && rocr::numbered(gpus).iter().any(is_left);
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
    skipped.retain(|gpu| subject.rules.skips_gpu(&subject.facts_of(gpu)).is_some());
    let cause = format!(
        "HIP still opens {}, which `skip-gpus` names{}",
        describe_all(&skipped),
        subject.basis_of(hip)
    );
    let finding =
        Finding::note(Id::ApisDisagree, cause).say("If that stops a program, start it with:");
    (!skipped.is_empty() && !hip.planned.is_empty()).then(|| finding.run("clsteer run -- PROGRAM"))
}
