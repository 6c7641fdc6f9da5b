//! Checks of clsteer's own installation.

use super::finding::Finding;
use super::id::Id;
use super::subject::Subject;
use super::vendor_files::prefix_of;
use crate::survey::unfinished_install::UnfinishedInstall;
use crate::survey::{Entry, Setup};
use crate::system::shell::{quote, sudo_clsteer};

pub fn check(subject: &Subject, earlier: &[Finding]) -> Vec<Finding> {
    let Some(setup) = subject.setup else { return Vec::new() };
    let mut findings: Vec<Finding> = setup.installation.unfinished.iter().map(unfinished).collect();
    findings.extend(closed(setup).or_else(|| unusable_library(setup)));
    // Those two findings' fixes put us ahead as well.
    let is_told = |finding: &Finding| match finding.id {
        Id::IncompatibleOverride => setup.too_late,
        id => id == Id::VendorFileIsBack,
    };
    if findings.is_empty() && !earlier.iter().any(is_told) {
        findings.extend(too_late(setup));
    }
    findings
}

fn unfinished(UnfinishedInstall { prefix, exclusive }: &UnfinishedInstall) -> Finding {
    let place = prefix.as_ref().map(|prefix| format!(" in {prefix}")).unwrap_or_default();
    let cause = format!("An installation of clsteer{place} was cut short, so parts may be missing");
    Finding::problem(Id::UnfinishedInstall, cause).install(prefix.as_deref(), *exclusive)
}

/// Whether drivers depend on us to be loaded.
fn is_exclusive(setup: &Setup) -> bool {
    !setup.orphans.is_empty() || setup.entries.iter().any(|entry| entry.exclusive)
}

fn effect(setup: &Setup) -> &'static str {
    if is_exclusive(setup) { "no driver is loaded" } else { "nothing is steered" }
}

fn closed(setup: &Setup) -> Option<Finding> {
    let paths = &setup.installation.closed_paths;
    if paths.is_empty() {
        return None;
    }
    let cause = format!(
        "Not every user may read {}, so in the others' programs {}",
        paths.join(" and "),
        effect(setup)
    );
    let quoted: Vec<String> = paths.iter().map(|path| quote(path).to_string()).collect();
    let finding = Finding::problem(Id::UnreadableInstall, cause)
        .install(None, false)
        .say("That opens what `install` made. For anything else:")
        .run(format!("sudo chmod a+rX {}", quoted.join(" ")));
    Some(finding)
}

fn unusable_library(setup: &Setup) -> Option<Finding> {
    let is_unusable = |entry: &&Entry| entry.is_lost_clsteer() || entry.is_broken_clsteer();
    // `clsteer.icd` has the plainest name, of all that lead to it.
    let entry = setup.entries.iter().rfind(is_unusable)?;
    let prefix = entry.file.as_deref().and_then(prefix_of);
    let finding = if entry.is_lost_clsteer() {
        let cause = format!("clsteer's own {} is missing, so {}", entry.title(), effect(setup));
        Finding::problem(Id::MissingLibrary, cause).install(prefix, false).say(
            "A container needs more of its host than /etc/OpenCL; see \"Servers and clusters\" in \
             the manual.",
        )
    } else {
        let cause = format!("clsteer's own {}. So {}", entry.trouble()?, effect(setup));
        let uninstall = match prefix {
            Some(prefix) => format!("clsteer uninstall --prefix {}", quote(prefix)),
            None => format!("{} uninstall", sudo_clsteer()),
        };
        Finding::problem(Id::BrokenInstall, cause).install(prefix, false).say(format!(
            "If it still does not load, `{uninstall}` gives the loader its drivers back."
        ))
    };
    Some(if is_exclusive(setup) { finding.explaining_all() } else { finding })
}

/// It is a problem under this machine's own loader. Else only a program that brings one meets it.
fn too_late(setup: &Setup) -> Option<Finding> {
    let file = setup.installation.ahead_of_us.first()?;
    let cause = format!(
        "{file} comes before clsteer in its directory, as can happen when a driver is installed or \
         upgraded. Under Khronos' and NVIDIA's loaders, AMD's runtime then starts before clsteer \
         can spare a GPU the override, or skip one"
    );
    let finding = if setup.too_late { Finding::problem } else { Finding::note };
    Some(finding(Id::TooLate, cause).install(prefix_of(file), false))
}
