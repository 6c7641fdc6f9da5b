//! Findings for the APIs that work, but do not get here what the rules say.

use clsteer::config::{Api, Origin, Rules};
use clsteer::inventory::PciAddress;

use super::fault::Fault;
use super::finding::Finding;
use super::id::Id;
use super::launchers::services;
use super::subject::{Subject, joined};
use crate::job::login;
use crate::survey::{Observation, logins};
use crate::system::shell::{quote, sudo_clsteer};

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
    let is_unfit = matches!(fault, Some(Fault::Unfit(_)));
    let is_set_up = subject.is_installed() && subject.has_logins() == Some(true);
    Some(Shortfall {
        observation,
        lack: if is_set_up { Lack::Login } else { Lack::Installation },
        effect,
        is_problem: is_unfit || (fault.is_some() && subject.is_in_use(observation)),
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
    let variables = subject.shell.unwrap_or(&subject.machine.environment);
    Some(match (lack, subject.service) {
        (Lack::Setting, _) => finding
            .say("The setting `apis` asks for that. For one program:")
            .run("clsteer run --apis all -- PROGRAM"),
        (_, Some(service)) => services::advise_steering(finding, service, false),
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
            finding
                .say("Log in again. For this shell:")
                .run(login::command_for_this_shell(variables))
        }
        (Lack::Run, _) => {
            let has_hip = shortfalls.iter().any(|found| found.observation.api == Api::Hip);
            let reason = subject
                .no_hip_mask(subject.rules)
                .filter(|_| has_hip && !subject.rules.has_own_block);
            let why = reason.map_or("A new login would not change that", logins::explain);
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
        ([], Some(hide)) => ("hide", std::slice::from_ref(&hide.rule)),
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
