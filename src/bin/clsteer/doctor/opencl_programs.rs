//! Checks of what a program really got from OpenCL's loader.

use clsteer::config::Api;

use super::fault::Fault;
use super::finding::Finding;
use super::id::Id;
use super::packages::advise_on_build;
use super::subject::{Subject, joined};

/// The other checks know OpenCL's drivers and loader, so a fault is told here only if they found none.
pub fn check(subject: &Subject, earlier: &[Finding]) -> Vec<Finding> {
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
