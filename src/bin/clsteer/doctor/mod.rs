//! `doctor`'s checks, and the mending of what they find. Each check is a pure function of a survey
//! and the rules, so a report can be replayed.

mod access;
mod drivers;
mod fault;
mod finding;
mod flatpaks;
mod gpus;
mod id;
mod igpu;
mod installation;
mod launched;
mod launchers;
mod lists;
mod loading;
pub mod mending;
mod opencl_programs;
mod other_program;
mod overrides;
mod packages;
mod programs;
mod reach;
mod rules;
mod shortfall;
mod subject;
mod support;
pub mod surveying;
mod trials;
mod unfit;
mod vendor_files;

pub use finding::{Finding, Remedy, Severity};
use id::Id;
pub use other_program::OtherProgram;
pub use subject::{AppRules, Subject, joined};

/// Problems first, and then notes. A check that gets the earlier findings leaves out what follows
/// from those, so that one cause has one finding.
pub fn examine(subject: &Subject) -> Vec<Finding> {
    let mut findings = vendor_files::check(subject);
    let mut around_drivers = access::check(subject);
    around_drivers.extend(lists::check(subject));
    around_drivers.extend(overrides::check(subject));
    around_drivers.extend(unfit::check(subject));
    findings.extend(drivers::check(subject, &around_drivers));
    findings.extend(around_drivers);
    findings.extend(installation::check(subject, &findings));
    findings.extend(gpus::check(subject, &findings));
    findings.extend(rules::check(subject, &findings));
    findings.extend(reach::check(subject));
    findings.extend(flatpaks::check(subject));
    findings.extend(programs::check(subject, &findings));
    findings.extend(opencl_programs::check(subject, &findings));
    findings.extend(overrides::needless(subject, &findings));
    let own = launchers::check(subject);
    if subject.service.is_some() {
        // Its own findings say the same, with a fix that is not for a shell.
        let repeats = |finding: &Finding, own: &Finding| {
            let is_about_steering = matches!(finding.id, Id::ApisDisagree | Id::IgpuFirst);
            (is_about_steering && own.is_problem())
                || own.id == finding.id
                || own.blamed.iter().any(|name| finding.blamed.contains(name))
        };
        findings.retain(|finding| !own.iter().any(|own| repeats(finding, own)));
    }
    findings.extend(own);
    let is_mendable = |finding: &Finding| finding.is_problem() && !finding.remedies.is_empty();
    if findings.iter().any(|finding| finding.id != Id::NotInstalled && is_mendable(finding)) {
        // Each remedy installs clsteer as well.
        findings.retain(|finding| finding.id != Id::NotInstalled);
    }
    gpus::excuse_absent_opencl(&mut findings, subject);
    findings.sort_by_key(|finding| finding.severity);
    if must_be_left_to_the_user(subject, &findings) {
        findings.iter_mut().for_each(|finding| finding.remedies.clear());
    }
    findings
}

/// With clsteer turned off no remedy would show. And to install it while its rules are wrong would
/// take away GPUs that programs have today.
fn must_be_left_to_the_user(subject: &Subject, findings: &[Finding]) -> bool {
    let costs_gpus = |finding: &Finding| match finding.id {
        Id::AllHidden | Id::RuleHidesGpus => finding.is_problem(),
        Id::BrokenConfig | Id::RuleMatchesNothing => {
            finding.remedies.is_empty()
                && subject.rules.is_pinned()
                && !subject.view.has_visible_device()
        }
        _ => false,
    };
    subject.rules.is_disabled || (!subject.is_installed() && findings.iter().any(costs_gpus))
}
