//! Checks that clsteer's installation is whole, and reaches programs, also in conda and Flatpaks.

use crate::policy::RocrChanges;

use super::icd_files::install_prefix;
use crate::cli::doctor::finding::{Finding, Id, Severity, Symptom};
use crate::cli::doctor::scan::Setup;
use crate::cli::doctor::subject::Subject;
use crate::cli::flatpak::apps::Obstacle;
use crate::cli::flatpak::status::UnsteeredApp;
use crate::cli::install::InstallRequest;
use crate::cli::install::status::UnfinishedInstall;
use crate::cli::probe::prober::{ProbeResult, State};
use crate::cli::sys::output::{quote, sudo_clsteer};

pub fn unfinished(subject: &Subject) -> Vec<Finding> {
    let finding = |UnfinishedInstall { prefix, exclusive }: &UnfinishedInstall| {
        let place = prefix.as_ref().map(|prefix| format!(" in {prefix}")).unwrap_or_default();
        let cause =
            format!("An installation of clsteer{place} was cut short, so parts may be missing");
        Finding::problem(Id::UnfinishedInstall, cause).install(prefix.as_deref(), *exclusive)
    };
    subject.setup.iter().flat_map(|setup| &setup.installation.unfinished).map(finding).collect()
}

/// Finds installed files that some users cannot read, or else a library that does not load.
pub fn unusable(subject: &Subject) -> Option<Finding> {
    let setup = subject.setup()?;
    unreadable_files(setup).or_else(|| unusable_library(setup))
}

/// Finds AMD's `.icd` file ahead of ours. That is a problem if this machine's loader starts drivers
/// in that order. Otherwise it affects only a program that brings such a loader.
pub fn load_order(subject: &Subject) -> Option<Finding> {
    let setup = subject.setup().filter(|setup| unusable_icd(setup).is_none())?;
    let file = setup.installation.loaded_before_clsteer.first()?;
    let cause = format!(
        "{file} comes before clsteer in its directory, as can happen when a driver is installed or \
         upgraded. Under Khronos' and NVIDIA's loaders, AMD's runtime then starts before clsteer \
         can exempt a GPU from the override, or skip one"
    );
    let finding =
        Finding::new(Id::LoadOrder, Severity::problem_if(subject.rocr_starts_first()), cause);
    Some(finding.install(install_prefix(file), false).symptoms([Symptom::LoadOrder]))
}

/// Finds that clsteer is not installed, which is a problem if the user has written rules.
pub fn not_installed(subject: &Subject) -> Option<Finding> {
    let setup = subject.setup()?;
    if setup.installed || setup.dead_path.is_some() || unusable_icd(setup).is_some() {
        return None;
    }
    let rules = &subject.rules;
    let has_rules =
        !rules.selectors().is_empty() || !rules.skip_drivers.is_empty() || rules.names.is_some();
    let cause = "clsteer is not installed, so it steers only what `clsteer run` starts";
    Some(
        Finding::new(Id::NotInstalled, Severity::problem_if(has_rules), cause).install(None, false),
    )
}

pub fn conda_not_reached(subject: &Subject) -> Option<Finding> {
    let prefix = &subject.setup()?.conda.as_ref().filter(|conda| !conda.installed)?.prefix;
    let cause = format!(
        "The loader of the conda environment {prefix} reads only its own prefix, so a system install \
         of clsteer does not reach its programs"
    );
    let finding = Finding::problem(Id::CondaNotReached, cause).install(Some(prefix), false);
    Some(finding.say("Or, for one program:").suggest("clsteer run -- python"))
}

pub fn loader_without_layers(subject: &Subject) -> Option<Finding> {
    let loader = subject.setup()?.loader.as_ref()?;
    let loads_drivers =
        subject.icds().iter().any(|icd| icd.state == State::Works && !icd.exclusive);
    if loader.has_layers || !loads_drivers {
        return None;
    }
    let cause = format!(
        "The loader {} has no layers, so under it clsteer steers devices but cannot order or drop \
         platforms",
        loader.path.display()
    );
    // A single platform has no order, and `--fix` should not divert a vendor's file for nothing.
    let severity = Severity::problem_if(subject.scan.platforms.len() > 1);
    Some(Finding::new(Id::LoaderWithoutLayers, severity, cause).install(None, true))
}

/// Only a report of version 0.3 has these.
pub fn variables_dropped_by_sudo(subject: &Subject) -> Option<Finding> {
    let names: Vec<&str> = subject.host()?.lost_variables.iter().map(String::as_str).collect();
    if names.is_empty() {
        return None;
    }
    let cause = format!(
        "sudo did not pass on your {}, so your programs may meet what this check did not",
        names.join(", ")
    );
    let flag = format!("sudo --preserve-env={}", quote(names.join(",")));
    let finding = Finding::note(Id::VariablesNotPassedOn, cause)
        .say("Run `clsteer doctor` without sudo too, or:")
        .suggest(format!("{} doctor", sudo_clsteer().replacen("sudo", &flag, 1)));
    Some(finding)
}

/// Finds the Flatpaks that use OpenCL without clsteer, if that would change anything for them.
pub fn flatpaks_not_reached(subject: &Subject) -> Vec<Finding> {
    let Some(flatpaks) = subject.flatpaks() else { return Vec::new() };
    let check = |UnsteeredApp { id, has_block, obstacle }: &UnsteeredApp| {
        let has_rules = *has_block || !subject.rules.selectors().is_empty();
        let needs_workaround = *obstacle != Obstacle::NoUsersRules
            && !RocrChanges::new(subject.machine(), &subject.rules).is_empty();
        let lacks = match (has_rules, needs_workaround) {
            (false, false) => return None,
            (true, false) => "Your rules do not reach",
            (false, true) => "clsteer's workarounds for AMD's runtime do not reach",
            (true, true) => "Neither your rules nor clsteer's workarounds for AMD's runtime reach",
        };
        let cause = format!("{lacks} the Flatpak {id}: {obstacle}");
        Some(match (obstacle, obstacle.fix(id), &flatpaks.conflicting_extension) {
            (Obstacle::NoLibrary, _, Some(other)) => Finding::note(Id::FlatpakNotReached, cause)
                .say(format!(
                    "`install --flatpak` could hide the extension {other}, so it refuses."
                )),
            (Obstacle::NoLibrary, Some(command), None) => {
                Finding::problem(Id::FlatpakNotReached, cause)
                    .suggest(command)
                    .fix_by_install(InstallRequest { flatpak: true, ..InstallRequest::default() })
            }
            (_, Some(command), _) => {
                Finding::problem(Id::FlatpakNotReached, cause).suggest(command)
            }
            (_, None, _) => Finding::note(Id::FlatpakNotReached, cause)
                .say("`flatpak update` may bring another runtime."),
        })
    };
    flatpaks.unsteered.iter().filter_map(check).collect()
}

pub fn flatpaks_without_driver(subject: &Subject) -> Vec<Finding> {
    let finding = |id: &String| {
        let cause = format!(
            "The Flatpak {id} has no OpenCL driver, as its runtime brings none and it cannot load \
             the system's. So it computes on the CPU"
        );
        Finding::note(Id::FlatpakWithoutDriver, cause)
            .say("Install the program outside Flatpak, or see whether a newer runtime has one:")
            .suggest("flatpak update")
    };
    subject.flatpaks().iter().flat_map(|flatpaks| &flatpaks.without_driver).map(finding).collect()
}

pub fn stale_flatpak_rules(subject: &Subject) -> Option<Finding> {
    subject.flatpaks().filter(|flatpaks| flatpaks.has_stale_rules)?;
    let cause =
        "The rules in /etc/clsteer have changed, and Flatpaks still have a copy of the old ones";
    Some(Finding::problem(Id::FlatpakStaleRules, cause).install(None, false))
}

pub fn flatpak_extensions_clash(subject: &Subject) -> Option<Finding> {
    let other = subject
        .flatpaks()
        .filter(|flatpaks| flatpaks.has_extension)?
        .conflicting_extension
        .as_ref()?;
    let cause = format!(
        "Flatpak mounts only one of clsteer's extension and {other}, which may be the graphics driver"
    );
    let command = format!("{} uninstall --flatpak", sudo_clsteer());
    Some(Finding::problem(Id::FlatpakExtensionsClash, cause).suggest(command))
}

fn unreadable_files(setup: &Setup) -> Option<Finding> {
    let paths = &setup.installation.unreadable_paths;
    if paths.is_empty() {
        return None;
    }
    let cause = format!(
        "Not every user may read {}, so in other users' programs {}",
        paths.join(" and "),
        effect(setup)
    );
    let quoted: Vec<String> = paths.iter().map(quote).collect();
    let finding = Finding::problem(Id::UnreadableInstall, cause)
        .install(None, false)
        .say("That makes the files of `install` readable. For any others:")
        .suggest(format!("sudo chmod a+rX {}", quoted.join(" ")));
    Some(finding)
}

fn unusable_library(setup: &Setup) -> Option<Finding> {
    let icd = unusable_icd(setup)?;
    let prefix = icd.file.as_deref().and_then(install_prefix);
    let finding = if icd.is_lost_clsteer() {
        let cause = format!("clsteer's own {} is missing, so {}", icd.title(), effect(setup));
        Finding::problem(Id::MissingLibrary, cause)
            .install(prefix, false)
            .say("A container needs more of its host than /etc/OpenCL; see docs/clusters.md.")
    } else {
        let cause = format!("clsteer's own {}. So {}", icd.trouble()?, effect(setup));
        let uninstall = match prefix {
            Some(prefix) => format!("clsteer uninstall --prefix {}", quote(prefix)),
            None => format!("{} uninstall", sudo_clsteer()),
        };
        Finding::problem(Id::BrokenInstall, cause).install(prefix, false).say(format!(
            "If it still does not load, `{uninstall}` gives the loader its drivers back."
        ))
    };
    Some(if is_exclusive(setup) { finding.affects_all() } else { finding })
}

/// A registration of clsteer whose library is gone or does not work. Of several that lead to it,
/// the last is `clsteer.icd`, which has the plainest name.
fn unusable_icd(setup: &Setup) -> Option<&ProbeResult> {
    setup.entries.iter().rfind(|icd| icd.is_lost_clsteer() || icd.is_broken_clsteer())
}

/// Whether drivers depend on clsteer to be loaded.
fn is_exclusive(setup: &Setup) -> bool {
    !setup.orphans.is_empty() || setup.entries.iter().any(|icd| icd.exclusive)
}

fn effect(setup: &Setup) -> &'static str {
    if is_exclusive(setup) { "no driver is loaded" } else { "nothing is steered" }
}
