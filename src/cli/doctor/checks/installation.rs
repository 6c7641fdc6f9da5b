//! Checks of clsteer's own installation.

use clsteer::config::{Api, Origin, Rules};
use clsteer::gpu::PciAddress;
use clsteer::policy::{RocrChanges, login};

use super::drivers::prefix_of;
use super::launchers;
use super::programs::Fault;
use crate::doctor::finding::{Finding, Id, Remedy};
use crate::doctor::scan::Observation;
use crate::doctor::scan::Setup;
use crate::doctor::subject::{Subject, joined};
use crate::flatpak::apps::Obstacle;
use crate::flatpak::status::{FlatpakStatus, UnsteeredApp};
use crate::install::status::UnfinishedInstall;
use crate::launch::login::{command_for_this_shell, explain};
use crate::probe::prober::{ProbeResult, State};
use crate::sys::output::{quote, sudo_clsteer};

pub fn check_installation(subject: &Subject, earlier: &[Finding]) -> Vec<Finding> {
    let Some(setup) = subject.setup else { return Vec::new() };
    let mut findings: Vec<Finding> = setup.installation.unfinished.iter().map(unfinished).collect();
    findings.extend(closed(setup).or_else(|| unusable_library(setup)));
    // Those two findings' fixes put us ahead as well.
    let is_told = |finding: &Finding| match finding.id {
        Id::IncompatibleOverride => setup.rocr_starts_first,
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
    let paths = &setup.installation.unreadable_paths;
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
    let is_unusable = |entry: &&ProbeResult| entry.is_lost_clsteer() || entry.is_broken_clsteer();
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
    let file = setup.installation.loaded_before_clsteer.first()?;
    let cause = format!(
        "{file} comes before clsteer in its directory, as can happen when a driver is installed or \
         upgraded. Under Khronos' and NVIDIA's loaders, AMD's runtime then starts before clsteer \
         can spare a GPU the override, or skip one"
    );
    let finding = if setup.rocr_starts_first { Finding::problem } else { Finding::note };
    Some(finding(Id::TooLate, cause).install(prefix_of(file), false))
}

// Checks that clsteer reaches programs.

pub fn check_reach(subject: &Subject) -> Vec<Finding> {
    let Some(setup) = subject.setup else { return Vec::new() };
    let checks =
        [not_installed(setup, subject), conda(setup), without_layers(setup, subject), sudo(setup)];
    checks.into_iter().flatten().collect()
}

fn not_installed(setup: &Setup, subject: &Subject) -> Option<Finding> {
    if setup.installed
        || setup.dead_path.is_some()
        || setup.entries.iter().any(|entry| entry.is_lost_clsteer() || entry.is_broken_clsteer())
    {
        return None;
    }
    let says_anything = |rules: &Rules| {
        !rules.selectors().is_empty() || !rules.skip_drivers.is_empty() || rules.names.is_some()
    };
    let cause = "clsteer is not installed, so it steers only what `clsteer run` starts";
    let finding = Finding::problem(Id::NotInstalled, cause).install(None, false);
    Some(finding.only_a_note_if(!says_anything(subject.rules)))
}

fn conda(setup: &Setup) -> Option<Finding> {
    let prefix = &setup.conda.as_ref().filter(|conda| !conda.installed)?.prefix;
    let cause = format!(
        "The loader of the conda environment {prefix} reads only its own prefix, so a system install \
         of clsteer does not reach its programs"
    );
    let finding = Finding::problem(Id::CondaNotReached, cause).install(Some(prefix), false);
    Some(finding.say("Or, for one program:").run("clsteer run -- python"))
}

fn without_layers(setup: &Setup, subject: &Subject) -> Option<Finding> {
    let loader = setup.loader.as_ref()?;
    let loads_drivers =
        setup.entries.iter().any(|entry| entry.state == State::Works && !entry.exclusive);
    if loader.has_layers || !loads_drivers {
        return None;
    }
    let cause = format!(
        "The loader {} has no layers, so under it clsteer steers devices but cannot order or drop \
         platforms",
        loader.path.display()
    );
    // A single platform has no order, and `--fix` is not to move a vendor's file for nothing.
    let finding = Finding::problem(Id::LoaderWithoutLayers, cause).install(None, true);
    Some(finding.only_a_note_if(subject.platforms.len() < 2))
}

fn sudo(setup: &Setup) -> Option<Finding> {
    let names: Vec<&str> = setup.host.lost_variables.iter().map(String::as_str).collect();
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
        .run(format!("{} doctor", sudo_clsteer().replacen("sudo", &flag, 1)));
    Some(finding)
}

// Findings for the APIs that work, but do not get here what the rules say.

/// What it takes for an API to get what the rules say. All APIs that lack the same share a finding.
#[derive(Clone, Copy, PartialEq)]
pub enum Lack {
    Installation,
    Login,
    /// No login can deliver it.
    Run,
    /// The setting `apis` leaves it out.
    Setting,
}

pub struct Shortfall<'s> {
    pub observation: &'s Observation,
    pub lack: Lack,
    /// It completes "a program …".
    pub effect: String,
    pub is_problem: bool,
}

/// For an API that a login gives all that it should have.
pub fn until_login<'s>(observation: &'s Observation, subject: &Subject) -> Option<Shortfall<'s>> {
    let (now, later) = (&observation.now, observation.after_login.as_ref()?);
    let fault = Fault::of(now, observation, subject);
    let effect = match &fault {
        Some(fault) => fault.effect(now, subject),
        None if now.addresses() == later.addresses() => return None,
        None if Fault::of(later, observation, subject).is_some() => return None,
        None => format!(
            "gets {}, and by the rules {}",
            list(&now.addresses()),
            list(&later.addresses())
        ),
    };
    let is_incompatible = matches!(fault, Some(Fault::Incompatible(_)));
    let is_set_up = subject.is_installed() && subject.has_logins() == Some(true);
    Some(Shortfall {
        observation,
        lack: if is_set_up { Lack::Login } else { Lack::Installation },
        effect,
        is_problem: is_incompatible || (fault.is_some() && subject.is_in_use(observation)),
    })
}

/// For a HIP that has the right GPUs, in an order that a login does not change.
pub fn in_another_order<'s>(hip: &'s Observation, subject: &Subject) -> Option<Shortfall<'s>> {
    let (seen, planned) = (hip.now.addresses(), &hip.planned);
    let is_reordered = seen != *planned && seen.len() == planned.len();
    (hip.api == Api::Hip && is_reordered && subject.no_hip_mask(subject.rules).is_some()).then(
        || {
            let effect = format!("gets {}, and by the rules {}", list(&seen), list(planned));
            Shortfall { observation: hip, lack: Lack::Run, effect, is_problem: false }
        },
    )
}

fn list(gpus: &[PciAddress]) -> String {
    if gpus.is_empty() { "no GPU".into() } else { joined(gpus) }
}

pub fn lack_for_hiding(api: Api, subject: &Subject) -> Lack {
    let has_layer =
        subject.setup.is_some_and(|setup| setup.installation.vulkan_layer == Some(true));
    let awaits_layer = api == Api::Vulkan
        && !has_layer
        && login::enables_vulkan_layer(subject.rules, &subject.machine.environment);
    match subject.rules.steers(api) {
        false => Lack::Setting,
        true if awaits_layer => Lack::Installation,
        true => Lack::Run,
    }
}

pub fn findings(shortfalls: &[Shortfall], subject: &Subject, earlier: &[Finding]) -> Vec<Finding> {
    // To bring a wrong rule to more APIs would only cost those their GPUs too.
    let is_about_rule = |finding: &Finding| {
        matches!(finding.id, Id::BrokenConfig | Id::RuleMatchesNothing | Id::AllHidden)
    };
    if earlier.iter().any(|finding| is_about_rule(finding) && finding.is_problem()) {
        return Vec::new();
    }
    let about = |lack| {
        let alike: Vec<&Shortfall> = shortfalls.iter().filter(|found| found.lack == lack).collect();
        lacking(&alike, subject, earlier)
    };
    [Lack::Installation, Lack::Login, Lack::Run, Lack::Setting]
        .into_iter()
        .filter_map(about)
        .collect()
}

/// All of `shortfalls` have one lack.
fn lacking(shortfalls: &[&Shortfall], subject: &Subject, earlier: &[Finding]) -> Option<Finding> {
    let lack = shortfalls.first()?.lack;
    let is_told = |finding: &Finding| finding.id == Id::NotInstalled && finding.is_problem();
    if lack == Lack::Installation && earlier.iter().any(is_told) {
        return None;
    }
    let sentence = |alike: &[&Shortfall]| {
        let apis: Vec<Api> = alike.iter().map(|found| found.observation.api).collect();
        format!("In {}, a program {}", joined(&apis), alike[0].effect.trim_end_matches('.'))
    };
    let mut cause =
        Vec::from_iter(shortfalls.chunk_by(|a, b| a.effect == b.effect).map(sentence)).join(". ");
    cause.extend(shortfalls.iter().map(|found| subject.basis_of(found.observation)));
    let mut finding = match shortfalls.iter().any(|found| found.is_problem) {
        true => Finding::problem(Id::ApisDisagree, cause),
        false => Finding::note(Id::ApisDisagree, cause),
    };
    let env = subject.shell.unwrap_or(&subject.machine.environment);
    Some(match (lack, subject.service) {
        (Lack::Setting, _) => finding
            .say("The setting `apis` asks for that. For one program:")
            .run("clsteer run --apis all -- PROGRAM"),
        (_, Some(service)) => launchers::advise_steering(finding, service, false),
        (Lack::Installation, _) => {
            let finding = finding
                .say("Logins are not set up to steer that. Set them up, and then log in again:");
            match subject.is_installed_only_elsewhere() {
                true => finding.run(format!("{} install", sudo_clsteer())),
                false => finding.install(None, false),
            }
        }
        (Lack::Login, _) => {
            finding.awaits_login = true;
            finding.say("Log in again. For this shell:").run(command_for_this_shell(env))
        }
        (Lack::Run, _) => {
            let has_hip = shortfalls.iter().any(|found| found.observation.api == Api::Hip);
            let reason = subject
                .no_hip_mask(subject.rules)
                .filter(|_| has_hip && !subject.rules.has_own_block);
            let why = reason.map_or("A new login would not change that", explain);
            let finding = finding
                .say(format!("{why}. Start such programs with:"))
                .run("clsteer run -- PROGRAM");
            match reason {
                Some(_) => advise_all_apis(finding, subject.rules),
                None => finding,
            }
        }
    })
}

/// Adds the edit that saves a rule again, with the setting under which a login exports full masks.
fn advise_all_apis(finding: Finding, rules: &Rules) -> Finding {
    let (verb, saved) = match (rules.pinned(), rules.hide.first()) {
        ([], Some(hide)) => ("hide", std::slice::from_ref(hide)),
        (pins, _) => ("pin", pins),
    };
    let advice = "Or accept that for all programs, from the next login";
    let Some(first) = saved.first() else {
        return finding.say(format!("{advice}, with apis = \"all\" in the config file."));
    };
    let is_systems =
        matches!(&first.origin, Origin::Line(path, _) if path.starts_with("/etc/clsteer"));
    let command = if is_systems { sudo_clsteer() } else { "clsteer".into() };
    let selectors: Vec<String> = saved.iter().map(|rule| rule.value.to_string()).collect();
    finding
        .say(format!("{advice}:"))
        .run(format!("{command} {verb} --apis all {}", quote(selectors.join(","))))
}

// Checks that clsteer reaches the Flatpaks that use OpenCL.

pub fn check_flatpaks(subject: &Subject) -> Vec<Finding> {
    let Some(flatpaks) = subject.setup.and_then(|setup| setup.flatpak.as_ref()) else {
        return Vec::new();
    };
    let unreached = flatpaks.unsteered.iter().filter_map(|app| not_reached(app, flatpaks, subject));
    unreached.chain(stale_rules(flatpaks)).chain(rival(flatpaks)).collect()
}

/// An app for which clsteer would change nothing gets no finding.
fn not_reached(app: &UnsteeredApp, flatpaks: &FlatpakStatus, subject: &Subject) -> Option<Finding> {
    let UnsteeredApp { id, has_block, obstacle: gap } = app;
    let has_rules = *has_block || !subject.rules.selectors().is_empty();
    let needs_cure = *gap != Obstacle::NoUsersRules
        && !RocrChanges::new(subject.machine, subject.rules).is_empty();
    let lacks = match (has_rules, needs_cure) {
        (false, false) => return None,
        (true, false) => "Your rules do not reach",
        (false, true) => "What clsteer mends in AMD's runtime does not reach",
        (true, true) => "Neither your rules nor what clsteer mends in AMD's runtime reach",
    };
    let finding =
        Finding::problem(Id::FlatpakNotReached, format!("{lacks} the Flatpak {id}: {gap}"));
    Some(match (gap, gap.fix(id), &flatpaks.conflicting_extension) {
        (Obstacle::NoLibrary, _, Some(rival)) => finding
            .say(format!("`install --flatpak` could hide the extension {rival}, so it refuses."))
            .only_a_note_if(true),
        (Obstacle::NoLibrary, Some(command), None) => finding.run(command).remedy(Remedy::Flatpak),
        (_, Some(command), _) => finding.run(command),
        (_, None, _) => {
            finding.say("`flatpak update` may bring another runtime.").only_a_note_if(true)
        }
    })
}

fn stale_rules(flatpaks: &FlatpakStatus) -> Option<Finding> {
    let cause =
        "The rules in /etc/clsteer have changed, and Flatpaks still have a copy of the old ones";
    flatpaks
        .has_stale_rules
        .then(|| Finding::problem(Id::FlatpakStaleRules, cause).install(None, false))
}

fn rival(flatpaks: &FlatpakStatus) -> Option<Finding> {
    let rival = flatpaks.conflicting_extension.as_ref().filter(|_| flatpaks.has_extension)?;
    let cause = format!(
        "Flatpak mounts only one of clsteer's extension and {rival}, which may be the graphics driver"
    );
    let command = format!("{} uninstall --flatpak", sudo_clsteer());
    Some(Finding::problem(Id::FlatpakExtensionsClash, cause).run(command))
}
