//! The finding for GPUs that an override gives code which they cannot run, in whichever API.

use std::collections::{BTreeMap, BTreeSet};

use clsteer::config::{Api, Facts, Key, Overrides, Target, cite};
use clsteer::inventory::{Fit, Isa, Kind};
use clsteer::opencl::model::Device;
use clsteer::plan::{Verdict, rocr};

use super::fault::unfit_gpus;
use super::finding::{Finding, Remedy};
use super::id::Id;
use super::overrides::advise_removing_override;
use super::subject::{Subject, describe, joined};
use super::{igpu, trials};
use crate::survey::Observation;
use crate::system::shell::sudo_clsteer;

struct Misfit {
    name: String,
    facts: Facts,
    apis: BTreeSet<Api>,
}

/// One finding for each ISA that is wrongly given.
pub fn check(subject: &Subject) -> Vec<Finding> {
    let mut by_target: BTreeMap<Isa, Vec<Misfit>> = BTreeMap::new();
    let mut add = |target, name, facts: Facts, api| {
        let misfits = by_target.entry(target).or_default();
        let is_it =
            |known: &&mut Misfit| facts.address.is_some() && known.facts.address == facts.address;
        match misfits.iter_mut().find(is_it) {
            Some(known) => known.apis.extend([api]),
            None => misfits.push(Misfit { name, facts, apis: [api].into() }),
        }
    };
    // With `apis`, the user has said that no program brings a HIP that matters.
    let counts = |found: &&Observation| !found.is_reasoned() || subject.rules.steers(found.api);
    let is_seen = |found: &&Observation| !unfit_gpus(found.api, &found.now, subject).is_empty();
    for observation in subject.observations().iter().filter(counts).filter(is_seen) {
        for (gpu, target) in unfit_gpus(observation.api, observation.settled(), subject) {
            // Once clsteer is installed, the rule that hides it will hold.
            let awaits_rule =
                observation.api == Api::OpenCl && observation.hidden.contains(&gpu.address);
            if !awaits_rule && !trials::has_remedy_for(gpu.address, subject) {
                add(target, describe(gpu), subject.facts_of(gpu), observation.api);
            }
        }
    }
    for device in &subject.view.devices {
        if let Some(target) = wrong_target(device, subject) {
            add(target, subject.view.describe(device), device.facts.clone(), Api::OpenCl);
        }
    }
    by_target.iter().filter_map(|(&target, misfits)| finding(target, misfits, subject)).collect()
}

/// By its driver's claims, which is all that a report may have.
fn wrong_target(device: &Device, subject: &Subject) -> Option<Isa> {
    let verdict = subject.view.verdict(device);
    // Such a GPU is hidden for want of a cure. That matters if there is one to be had, or if an old
    // report does not say what HIP got.
    let is_too_late = subject.setup.is_some_and(|setup| setup.too_late);
    let is_uncured =
        matches!(verdict, Verdict::Unfit) && (is_too_late || subject.observations().is_empty());
    // The drivers were started as in a steered program, which takes an installation.
    let without_us = device.facts.asked_isa.filter(|_| !subject.is_installed());
    let is_wrong = |target: &Isa| device.facts.isa.is_some_and(|own| target.fit_on(own) == Fit::No);
    let mut targets = device.compiles_for.into_iter().chain(without_us);
    targets.find(is_wrong).filter(|_| verdict.is_visible() || is_uncured)
}

fn finding(target: Isa, misfits: &[Misfit], subject: &Subject) -> Option<Finding> {
    let (first, others) = misfits.split_first()?;
    let apis = Vec::from_iter(
        misfits.iter().flat_map(|misfit| &misfit.apis).copied().collect::<BTreeSet<Api>>(),
    );
    let places = subject.places_of(rocr::OVERRIDE).map(|places| format!(" ({places})"));
    let source = match subject.machine.environment.get(rocr::OVERRIDE).and_then(Isa::from_override)
        == Some(target)
    {
        true => rocr::OVERRIDE.to_owned() + &places.unwrap_or_default(),
        false => "an override".into(),
    };
    let mut cause = format!(
        "{} is a {}, but {source} makes {} compile for {target}. Its kernels will not run, and a \
         program that picks it may crash",
        first.name,
        first.facts.isa?,
        joined(&apis)
    );
    match others {
        [] => {}
        [other] => cause += &format!(". The same goes for {}", other.name),
        _ => cause += &format!(". The same goes for {} more GPUs", others.len()),
    }
    let hip = subject.observation_of(Api::Hip).filter(|_| apis.contains(&Api::Hip));
    cause.extend(hip.map(|hip| subject.basis_of(hip)));
    let finding = Finding::problem(Id::IncompatibleOverride, cause);
    let Subject { machine, rules, .. } = subject;
    let node =
        first.facts.address.and_then(|address| rocr::node_number(&machine.hardware, address));
    let own_variable = node.map(rocr::node_override).filter(|name| {
        machine.reads_node_overrides()
            && machine.environment.get(name).and_then(Isa::from_override) == Some(target)
    });
    let own_rule =
        rules.isa_rule_for(&first.facts).filter(|rule| rule.value.target == Target::Isa(target));
    Some(if let Some(name) = own_variable {
        subject.advise_unsetting(finding.say(format!("{name} is for this very GPU.")), &name)
    } else if let Some(rule) = own_rule {
        subject.advise_going_to(
            finding.say(format!("Change {}.", cite("override", rule))),
            &rule.origin,
        )
    } else if rules.is_disabled {
        subject.advise_unsetting(
            finding.say("clsteer is turned off, so it cannot help."),
            "CLSTEER_DISABLE",
        )
    } else if let Some(Overrides::Keep) = rules.overrides {
        finding.say("Without override = \"keep\", clsteer spares this GPU the override.")
    } else if let Some(hip) = hip {
        advise_for_hip(finding, target, misfits, hip, subject)
    } else {
        advise_for_opencl(finding, subject)
    })
}

fn advise_for_hip(
    finding: Finding,
    target: Isa,
    misfits: &[Misfit],
    hip: &Observation,
    subject: &Subject,
) -> Finding {
    let is_igpu = |misfit: &Misfit| misfit.facts.kind == Kind::Integrated;
    if misfits.iter().all(is_igpu) && igpu::can_be_hidden(subject) {
        return igpu::advise_hiding(finding, subject);
    }
    // An installation spares them in OpenCL, whatever becomes of the rest.
    let lacks_cure = !subject.is_installed() && !subject.view.devices.is_empty();
    let finding = if lacks_cure { finding.remedy(Remedy::INSTALL) } else { finding };
    let gpus = rocr::numbered(&subject.view.gpus).into_iter();
    let isas = gpus.filter(|gpu| !hip.hidden.contains(&gpu.address)).filter_map(|gpu| gpu.isa);
    let in_need: BTreeSet<Isa> =
        isas.filter(|&own| own != target && target.fit_on(own) != Fit::No).collect();
    let new: Vec<String> = in_need.iter().map(|own| format!("{own} as {target}")).collect();
    let old: Vec<String> =
        subject.rules.isa_rules().iter().map(|rule| rule.value.to_string()).collect();
    if new.iter().all(|item| old.contains(item)) {
        let reason =
            if new.is_empty() { "No GPU here needs it." } else { "Your rule has taken its place." };
        return advise_removing_override(finding.say(reason), subject);
    }
    let items: Vec<String> =
        old.iter().chain(new.iter().filter(|item| !old.contains(item))).cloned().collect();
    let finding = finding
        .say(format!("A rule can stand in for the variable, and spares the other GPUs. This saves override = {items:?}:"))
        .run(format!("{} doctor --fix", sudo_clsteer()));
    subject.advise_unsetting(
        finding.remedy(Remedy::Replace(Key::Override, items, None)),
        rocr::OVERRIDE,
    )
}

fn advise_for_opencl(finding: Finding, subject: &Subject) -> Finding {
    if subject.setup.is_some_and(|setup| setup.too_late) {
        return finding
            .say("The loader starts AMD's runtime before clsteer, which is too late to spare this GPU. To be in time:")
            .install(None, false);
    }
    let is_unfit = |device: &&Device| device.fit() == Some(Fit::No);
    if !subject.is_installed() && !subject.view.visible().any(|device| is_unfit(&device)) {
        return finding
            .say("Once clsteer is installed, it keeps that code from this GPU:")
            .install(None, false);
    }
    if subject.view.visible().any(|device| device.facts.kind.is_gpu() && !is_unfit(&device)) {
        let remedy = Remedy::Add(Key::Hide, vec!["incompatible".into()]);
        return finding
            .say("To keep the override, hide this GPU:")
            .run("clsteer hide incompatible")
            .remedy(remedy);
    }
    subject.advise_unsetting(finding.say("It fits no GPU that is shown."), rocr::OVERRIDE)
}
