//! Checks of what a program really got from each API.

use clsteer::config::Api;
use clsteer::inventory::Vendor;
use clsteer::plan::hip;

use super::fault::Fault;
use super::finding::Finding;
use super::id::Id;
use super::packages::advise_on_build;
use super::shortfall::{self, Lack, Shortfall};
use super::subject::{Subject, describe_all, joined};
use super::support::is_own_driver;
use super::{igpu, trials};
use crate::survey::{Entry, LAST_WORDS, Observation, Outcome, State};

pub fn check(subject: &Subject, earlier: &[Finding]) -> Vec<Finding> {
    let (mut findings, mut shortfalls) = (Vec::new(), Vec::new());
    for observation in subject.observations().iter().filter(|found| found.api != Api::OpenCl) {
        let entry = Entry::of_api(observation);
        if let Some((entry, cure)) =
            entry.as_ref().and_then(|entry| Some((entry, trials::cure_for(entry, subject)?)))
        {
            findings.extend(
                trials::finding(entry, cure, subject, earlier)
                    .filter(|_| !is_explained(observation, subject, earlier)),
            );
            continue;
        }
        let Some(fault) = Fault::of(observation.settled(), observation, subject) else {
            shortfalls.extend(shortfall::until_login(observation, subject));
            findings.extend(left_without(observation, subject, earlier));
            continue;
        };
        let is_cured_by_run =
            observation.under_run.as_ref().is_some_and(|outcome| outcome.has_gpu());
        let lack = match &fault {
            Fault::Fails | Fault::NoGpu if is_explained(observation, subject, earlier) => None,
            Fault::Fails | Fault::NoGpu if is_cured_by_run => Some(Lack::Run),
            Fault::Fails | Fault::NoGpu => {
                findings.push(failing(observation, &fault, subject));
                None
            }
            // The finding about the override has told of it.
            Fault::Unfit(_) => None,
            Fault::IgpuFirst(_)
                if earlier.iter().any(|found| found.id == Id::IncompatibleOverride) =>
            {
                None
            }
            Fault::IgpuFirst(gpu) => {
                findings.extend(
                    subject
                        .gpu_at(*gpu)
                        .and_then(|gpu| igpu::comes_first(gpu, observation, subject)),
                );
                None
            }
            Fault::Hidden(_) => Some(shortfall::lack_for_hiding(observation.api, subject)),
        };
        shortfalls.extend(lack.map(|lack| Shortfall {
            observation,
            lack,
            effect: fault.effect(observation.settled(), subject),
            is_problem: lack != Lack::Setting && subject.is_in_use(observation),
        }));
    }
    findings.extend(shortfall::findings(&shortfalls, subject, earlier));
    findings.extend(skip_needs_run(subject));
    findings.extend(of_opencl(subject, earlier.iter().chain(&findings).any(Finding::is_problem)));
    findings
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
    if !message.is_empty() || detail.contains(LAST_WORDS) || *state == State::NoPlatform {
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
    let is_by_rule = planned.is_empty() && !hidden.is_empty() && !observation.settled().has_gpu();
    if !is_by_rule || observation.is_reasoned() || earlier.iter().any(Finding::is_problem) {
        return None;
    }
    let cause =
        format!("{api} has no GPU, as the rules hide {}", describe_all(&subject.gpus_at(hidden)));
    Some(Finding::note(Id::AllHidden, cause).run("clsteer list"))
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

/// The other checks know OpenCL's drivers and loader, so a fault is told here only if they found none.
fn of_opencl(subject: &Subject, has_problem: bool) -> Vec<Finding> {
    let Some(observation) = subject.observation_of(Api::OpenCl) else { return Vec::new() };
    let outcome = &observation.now;
    let mut findings = Vec::new();
    if let Some(fault) = Fault::of(outcome, observation, subject).filter(|_| !has_problem) {
        let finding = Finding::problem(
            Id::ApiFails,
            format!("In OpenCL, a program {}", fault.effect(outcome, subject)),
        );
        findings.push(match subject.is_installed_only_elsewhere() {
            true => finding
                .say("clsteer does not reach it. Start it with:")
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
