//! Findings for the APIs to which the rules are not applied here, with what it takes to apply them.

use crate::config::{Api, Origin, Rules};
use crate::gpu::PciAddress;
use crate::policy::login;

use super::apis::{Fault, runtime_fails};
use super::launchers;
use crate::cli::doctor::finding::{Finding, Id, Severity, Symptom};
use crate::cli::doctor::observe::Observation;
use crate::cli::doctor::subject::{Subject, describe, joined};
use crate::cli::launch::login::{command_for_this_shell, explain};
use crate::cli::sys::output::{quote, sudo_clsteer};

/// One API that does not get what the rules say.
pub struct NotApplied<'s> {
    observation: &'s Observation,
    needs: Needs,
    /// The words that complete "a program …".
    effect: String,
    is_problem: bool,
    symptom: Option<Symptom>,
}

/// What it takes for an API to get what the rules say.
#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    Installation,
    Login,
    /// `clsteer run`, as a login would not do.
    Run,
    /// A change of the setting `apis`, which leaves this API out.
    Setting,
}

/// Merges the APIs that need the same fix into one finding.
pub fn findings(all: &[NotApplied], subject: &Subject) -> Vec<Finding> {
    let merge = |needs| {
        let apis: Vec<&NotApplied> = all.iter().filter(|api| api.needs == needs).collect();
        (!apis.is_empty()).then(|| advise(merged(&apis), &apis, subject))
    };
    [Needs::Installation, Needs::Login, Needs::Run, Needs::Setting]
        .into_iter()
        .filter_map(merge)
        .collect()
}

impl<'s> NotApplied<'s> {
    /// For a fault that a login does not end.
    pub fn for_fault(
        observation: &'s Observation,
        fault: &Fault,
        needs: Needs,
        subject: &Subject,
    ) -> Self {
        let has_failed = matches!(fault, Fault::Fails | Fault::NoGpu);
        Self {
            observation,
            needs,
            effect: fault.effect(observation.settled(), subject),
            is_problem: needs != Needs::Setting && subject.is_in_use(observation),
            symptom: runtime_fails(observation.api).filter(|_| has_failed),
        }
    }

    /// For an API to which a login would give all that it should have.
    pub fn until_login(observation: &'s Observation, subject: &Subject) -> Option<Self> {
        let (now, later) = (&observation.now, observation.after_login.as_ref()?);
        let fault = Fault::find(now, observation, subject);
        let effect = match &fault {
            Some(fault) => fault.effect(now, subject),
            None if now.addresses() == later.addresses() => return None,
            None if Fault::find(later, observation, subject).is_some() => return None,
            None => difference(&now.addresses(), &later.addresses(), subject),
        };
        let is_incompatible = matches!(fault, Some(Fault::Incompatible(_)));
        Some(Self {
            observation,
            needs: if subject.steers_logins() { Needs::Login } else { Needs::Installation },
            effect,
            is_problem: is_incompatible || (fault.is_some() && subject.is_in_use(observation)),
            symptom: None,
        })
    }

    /// For a HIP that has the right GPUs, in an order that a login does not change.
    pub fn for_order(hip: &'s Observation, subject: &Subject) -> Option<Self> {
        let seen = hip.now.addresses();
        if hip.api != Api::Hip || seen == hip.expected || seen.len() != hip.expected.len() {
            return None;
        }
        subject.no_hip_mask(&subject.rules)?;
        let effect = difference(&seen, &hip.expected, subject);
        Some(Self { observation: hip, needs: Needs::Run, effect, is_problem: false, symptom: None })
    }
}

impl Needs {
    /// What it takes to hide a GPU that this API still has after a login.
    pub fn to_hide_from(api: Api, subject: &Subject) -> Self {
        let lacks_layer = api == Api::Vulkan
            && !subject.has_vulkan_layer()
            && login::enables_vulkan_layer(&subject.rules, subject.env());
        match subject.rules.steers(api) {
            false => Self::Setting,
            true if lacks_layer => Self::Installation,
            true => Self::Run,
        }
    }
}

fn difference(seen: &[PciAddress], expected: &[PciAddress], subject: &Subject) -> String {
    let list = |gpus: &[PciAddress]| match gpus {
        [] => "no GPU".into(),
        _ => joined(&Vec::from_iter(subject.gpus_at(gpus).into_iter().map(describe))),
    };
    format!("gets {}, where the rules give {}", list(seen), list(expected))
}

fn merged(apis: &[&NotApplied]) -> Finding {
    let sentence = |alike: &[&NotApplied]| {
        let names: Vec<Api> = alike.iter().map(|api| api.observation.api).collect();
        format!("In {}, a program {}", joined(&names), alike[0].effect.trim_end_matches('.'))
    };
    let mut cause =
        Vec::from_iter(apis.chunk_by(|a, b| a.effect == b.effect).map(sentence)).join(". ");
    cause.extend(apis.iter().map(|api| api.observation.basis()));
    let severity = Severity::problem_if(apis.iter().any(|api| api.is_problem));
    Finding::new(Id::ApisDisagree, severity, cause)
        .symptoms([Symptom::UnexpectedResult])
        .symptoms((apis[0].needs == Needs::Installation).then_some(Symptom::NeedsInstall))
        // What explains one API's failure says nothing about the others.
        .symptoms(apis[0].symptom.clone().filter(|_| apis.len() == 1))
}

fn advise(finding: Finding, apis: &[&NotApplied], subject: &Subject) -> Finding {
    match (apis[0].needs, subject.service()) {
        (Needs::Setting, _) => finding
            .say("The setting `apis` asks for that. For one program:")
            .suggest("clsteer run --apis all -- PROGRAM"),
        (_, Some(service)) => {
            let can_steer = |NotApplied { observation, .. }: &&NotApplied| {
                let planned = observation.expected.clone();
                observation.api != Api::Hip
                    || subject.rules.is_pinned()
                    || launchers::hip_under_drop_in(service, planned, subject.machine()).is_some()
            };
            match apis.iter().any(can_steer) {
                true => launchers::advise_steering(finding, service),
                false => launchers::explain_missing_cgroup(finding),
            }
        }
        (Needs::Installation, _) => {
            let finding = finding
                .say("Logins are not set up to steer that. Set them up, and then log in again:");
            if subject.is_installed_only_in_prefix() {
                finding.suggest(format!("{} install", sudo_clsteer()))
            } else {
                finding.install(None, false)
            }
        }
        (Needs::Login, _) => Finding { awaits_login: true, ..finding }
            .say("Log in again. For this shell:")
            .suggest(command_for_this_shell(subject.shell_env())),
        (Needs::Run, _) => {
            let has_hip = apis.iter().any(|api| api.observation.api == Api::Hip);
            let rules = &subject.rules;
            let reason = subject.no_hip_mask(rules).filter(|_| has_hip && !rules.has_own_block);
            let why = reason.map_or("A new login would not change that", explain);
            let finding = finding
                .say(format!("{why}. Start such programs with:"))
                .suggest("clsteer run -- PROGRAM");
            if reason.is_some() { advise_all_apis(finding, rules) } else { finding }
        }
    }
}

/// Adds the command that saves a rule again with `--apis all`, under which a login exports full masks.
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
        .suggest(format!("{command} {verb} --apis all {}", quote(selectors.join(","))))
}
