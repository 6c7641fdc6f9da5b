//! The advice to hide the iGPU. No other rule keeps it from HIP wherever the override is set.

use clsteer::config::{Api, Key, Origin, Rule, Source};
use clsteer::inventory::{Kind, PciAddress};
use clsteer::plan::{hip, rocr};

use super::fault::unfit_gpus;
use super::finding::{Finding, Remedy};
use super::id::Id;
use super::launchers::services;
use super::subject::{Subject, describe};
use crate::survey::{Observation, logins};
use crate::system::shell::sudo_clsteer;

/// Above this, people buy a machine for its iGPU. A Radeon 890M has 16, and a Strix Halo 32 or 40.
const MOST_COMPUTE_UNITS: u32 = 16;

pub fn comes_first(igpu: PciAddress, hip: &Observation, subject: &Subject) -> Option<Finding> {
    let (igpu, card) = (subject.gpu_at(igpu)?, subject.gpu_at(*hip.planned.first()?)?);
    let cause = format!(
        "HIP takes the iGPU first, so most of its programs run on {} and not on {}{}",
        describe(igpu),
        describe(card),
        subject.basis_of(hip)
    );
    if !can_be_hidden(subject) {
        let command = format!("clsteer run --only {} -- PROGRAM", card.address);
        return Some(Finding::note(Id::IgpuFirst, cause).say("To use the card:").run(command));
    }
    let is_strong = igpu.compute_units.is_some_and(|units| units > MOST_COMPUTE_UNITS);
    let finding = advise_hiding(Finding::problem(Id::IgpuFirst, cause), subject);
    Some(finding.only_a_note_if(is_strong || !subject.is_in_use(hip)))
}

/// Whether the rule would apply to HIP, and leave a GPU that works to each API that has one.
pub fn can_be_hidden(subject: &Subject) -> bool {
    let keeps_a_gpu = |observation: &Observation| {
        let unfit = unfit_gpus(observation.api, observation.settled(), subject);
        let mut working = subject.gpus_at(&observation.settled().addresses());
        working.retain(|gpu| unfit.iter().all(|(other, _)| other.address != gpu.address));
        let has_card = working.iter().any(|gpu| gpu.kind != Kind::Integrated);
        has_card || (working.is_empty() && observation.api != Api::Hip)
    };
    // The user has chosen GPUs by a mask, whose indexes the rule could change.
    let environment = &subject.machine.environment;
    let has_own_mask =
        environment.has(rocr::VISIBLE_DEVICES) || hip::list_variable(environment).is_some();
    subject.rules.steers(Api::Hip)
        && subject.unsteered.grant.is_none()
        && subject.observations().iter().all(keeps_a_gpu)
        && (subject.service.is_some() || !has_own_mask)
}

pub fn advise_hiding(finding: Finding, subject: &Subject) -> Finding {
    if let Some(service) = subject.service {
        return services::advise_hiding_from(finding, service, "integrated", true);
    }
    let mut rules = subject.rules.clone();
    let hide = "integrated".parse().map(|value| Rule { value, origin: Origin::Named("doctor") });
    rules.add_lower(Source { hide: hide.into_iter().collect(), ..Source::default() });
    if let Some(reason) = subject.no_hip_mask(&rules) {
        // Only the user can tell whether a script relies on the present indexes.
        let finding = finding
            .say(format!("{}. For one program:", logins::explain(reason)))
            .run("clsteer run --hide integrated -- PROGRAM")
            .say("Or accept that for all programs, from the next login:")
            .run("clsteer hide --apis all integrated");
        return if subject.is_installed() { finding } else { finding.install(None, false) };
    }
    let finding = finding.remedy(Remedy::Add(Key::Hide, vec!["integrated".into()]));
    if subject.is_installed_only_elsewhere()
        || (subject.is_installed() && subject.has_logins() == Some(true))
    {
        return finding.say("Hide the iGPU, and then log in again:").run("clsteer hide integrated");
    }
    finding
        .say("This does `clsteer hide integrated` and `clsteer install`. Then log in again.")
        .run(format!("{} doctor --fix", sudo_clsteer()))
        .remedy(Remedy::INSTALL)
}
