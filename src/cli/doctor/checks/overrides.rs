//! Checks of the overrides, whose mistakes AMD's runtime never reports.

use std::collections::{BTreeMap, BTreeSet};

use clsteer::config::error::cite;
use clsteer::config::{
    Api, ConfigLayer, Driver, IsaTarget, Key, Origin, Overrides, Properties, Rule,
};
use clsteer::gpu::{Compat, Gpu, Isa, Kind, Needs, PciAddress, Vendor};
use clsteer::opencl::Device;
use clsteer::policy::{Verdict, amd};
use clsteer::sys::text::quoted;

use super::launchers;
use super::programs::{self, incompatible_gpus};
use crate::doctor::finding::{Finding, Id, Remedy};
use crate::doctor::scan::Observation;
use crate::doctor::subject::{Subject, describe, describe_all, joined};
use crate::launch::login;
use crate::sys::output::{quote, sudo_clsteer};

pub fn check_overrides(subject: &Subject) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (name, value) in amd::overrides(&subject.machine.environment) {
        findings.extend(idle(name, value, subject).or_else(|| malformed(name, value, subject)));
    }
    findings.extend(subject.view.visible().filter_map(|device| borrowed(device, subject)));
    findings
}

/// The GPU that a node's own variable is for.
fn gpu_of<'s>(name: &str, subject: &'s Subject) -> Option<&'s Gpu> {
    let variable = |gpu: &Gpu| {
        amd::node_number(&subject.machine.hardware, gpu.address).map(amd::node_override)
    };
    subject.view.gpus.iter().find(|gpu| variable(gpu).as_deref() == Some(name))
}

/// A node's own variable that the runtime never reads.
fn idle(name: &str, value: &str, subject: &Subject) -> Option<Finding> {
    let numbered = amd::numbered(&subject.view.gpus);
    if name == amd::OVERRIDE || numbered.is_empty() {
        return None;
    }
    let gpu = gpu_of(name, subject);
    let why = if subject.lacks_node_overrides() {
        "this runtime is older than ROCm 6.3, and has no override for single GPUs".to_owned()
    } else if gpu.is_none() {
        let first = amd::node_number(&subject.machine.hardware, numbered[0].address)?;
        format!("its number is no GPU's. The CPU's nodes count too, so the first GPU has {first}")
    } else {
        return None;
    };
    let finding = Finding::note(Id::IdleOverride, format!("{name} does nothing: {why}"));
    let isa = Isa::from_override(value).map_or("native".into(), |isa| isa.to_string());
    let gpu = gpu.map_or("ADDRESS".into(), |gpu| gpu.address.to_string());
    let rule = format!("override = [\"{gpu} as {isa}\"] in the config file does that on any ROCm.");
    Some(subject.advise_unsetting(finding.say(rule), name))
}

fn malformed(name: &str, value: &str, subject: &Subject) -> Option<Finding> {
    let spares_a_node = name != amd::OVERRIDE && value == amd::NO_OVERRIDE;
    if spares_a_node || Isa::from_override(value).is_some() {
        return None;
    }
    let shown = if value.is_empty() { "set but empty".into() } else { quoted(value) };
    let cause = format!(
        "{name} is {shown}. AMD's runtime takes three decimal numbers such as 11.0.0, and otherwise \
         silently shows no device"
    );
    let finding = Finding::problem(Id::MalformedOverride, cause).explaining(Some(Vendor::Amd));
    let gpus = amd::numbered(&subject.view.gpus);
    let fits_a_gpu = |isa: &Isa| {
        gpus.iter().any(|gpu| gpu.isa.is_none_or(|own| isa.compat_with(own) != Compat::None))
    };
    let finding =
        finding.only_a_note_if(gpus.is_empty() && !subject.has_driver(Driver::may_be_rocm));
    Some(match Isa::probably_meant_by(&value.trim().to_lowercase()).filter(fits_a_gpu) {
        Some(isa) => {
            let command = format!("export {}={}", quote(name), isa.as_override());
            subject.advise_changing(finding, name, &command)
        }
        None => subject.advise_unsetting(finding, name),
    })
}

/// The GPUs that the global override does not fit, if no other GPU needs it.
fn harmed_for_nothing<'s>(subject: &'s Subject) -> Option<Vec<&'s Gpu>> {
    let asked = Isa::from_override(subject.machine.environment.get(amd::OVERRIDE)?)?;
    let (mut harmed, shown) = (Vec::new(), subject.gpus_of(Driver::may_be_rocm));
    for gpu in amd::numbered(&subject.view.gpus) {
        let own = gpu.isa?;
        match asked.compat_with(own) {
            // One that the runtime does not take with its own ISA needs an override, if another one.
            Compat::None if shown.contains(&gpu.address) => harmed.push(gpu),
            Compat::None if subject.machine.amd_runtime.skips(gpu.address) => {}
            _ if asked == own => {}
            _ => return None,
        }
    }
    (!harmed.is_empty()).then_some(harmed)
}

/// HIP fails on the good card if the program lacks code for another GPU that it sees.
pub fn advise_removing_override(finding: Finding, subject: &Subject) -> Finding {
    let finding = subject.advise_unsetting(finding, amd::OVERRIDE);
    let hip = subject.observation_of(Api::Hip).filter(|hip| !hip.is_reasoned());
    if hip.is_none_or(|hip| hip.settled().devices.len() < 2) {
        return finding;
    }
    finding.say(
        "A HIP program then needs code for every GPU that it sees. If one fails, start it with \
         `clsteer run --only 0`.",
    )
}

pub fn needless(subject: &Subject, earlier: &[Finding]) -> Option<Finding> {
    let is_about_it = |finding: &Finding| {
        finding.id == Id::IncompatibleOverride
            || finding.awaits_login
            || finding.blamed.iter().any(|name| name == amd::OVERRIDE)
    };
    if earlier.iter().any(is_about_it) {
        return None;
    }
    let cause = format!(
        "No GPU here needs {}, and it does not fit {}",
        amd::OVERRIDE,
        describe_all(&harmed_for_nothing(subject)?)
    );
    Some(advise_removing_override(Finding::note(Id::NeedlessOverride, cause), subject))
}

fn borrowed(device: &Device, subject: &Subject) -> Option<Finding> {
    let Compat::Partial(lack) = device.compat()? else { return None };
    let (name, isa, target) =
        (subject.view.describe(device), device.properties.isa?, device.compiles_for?);
    let (exception, better) = match lack {
        Needs::Instructions => ("each has instructions that the other lacks", "native"),
        // A runtime may lack the chip's own ISA, or abort on it. gfx1102's code fits all of these.
        Needs::Registers => ("it has fewer registers, so a large kernel may be refused", "gfx1102"),
    };
    let cause = format!(
        "{name} is a {isa}, and gets code for {target}. Most of that runs, but {exception}"
    );
    let finding = Finding::note(Id::BorrowedIsa, cause).say("If a program fails on it, try:");
    Some(finding.run(format!("clsteer run --override '{isa} as {better}' -- PROGRAM")))
}

// The finding for GPUs that an override gives code which they cannot run, in whichever API.

struct Misfit {
    name: String,
    properties: Properties,
    apis: BTreeSet<Api>,
}

/// One finding for each ISA that is wrongly given.
pub fn check_incompatible_code(subject: &Subject) -> Vec<Finding> {
    let mut by_target: BTreeMap<Isa, Vec<Misfit>> = BTreeMap::new();
    let mut add = |target, name, properties: Properties, api| {
        let misfits = by_target.entry(target).or_default();
        let is_it = |known: &&mut Misfit| {
            properties.address.is_some() && known.properties.address == properties.address
        };
        match misfits.iter_mut().find(is_it) {
            Some(known) => known.apis.extend([api]),
            None => misfits.push(Misfit { name, properties, apis: [api].into() }),
        }
    };
    // With `apis`, the user has said that no program brings a HIP that matters.
    let counts = |found: &&Observation| !found.is_reasoned() || subject.rules.steers(found.api);
    let is_seen =
        |found: &&Observation| !incompatible_gpus(found.api, &found.now, subject).is_empty();
    for observation in subject.observations().iter().filter(counts).filter(is_seen) {
        for (gpu, target) in incompatible_gpus(observation.api, observation.settled(), subject) {
            // Once clsteer is installed, the rule that hides it will hold.
            let awaits_rule =
                observation.api == Api::OpenCl && observation.hidden.contains(&gpu.address);
            if !awaits_rule && !programs::has_remedy_for(gpu.address, subject) {
                add(target, describe(gpu), subject.properties_of(gpu), observation.api);
            }
        }
    }
    for device in &subject.view.devices {
        if let Some(target) = wrong_target(device, subject) {
            add(target, subject.view.describe(device), device.properties.clone(), Api::OpenCl);
        }
    }
    by_target.iter().filter_map(|(&target, misfits)| finding(target, misfits, subject)).collect()
}

/// By its driver's claims, which is all that a report may have.
fn wrong_target(device: &Device, subject: &Subject) -> Option<Isa> {
    let verdict = subject.view.verdict(device);
    // Such a GPU is hidden for want of a cure. That matters if there is one to be had, or if an old
    // report does not say what HIP got.
    let is_too_late = subject.setup.is_some_and(|setup| setup.rocr_starts_first);
    let is_uncured = matches!(verdict, Verdict::Incompatible)
        && (is_too_late || subject.observations().is_empty());
    // The drivers were started as in a steered program, which takes an installation.
    let without_us = device.properties.asked_isa.filter(|_| !subject.is_installed());
    let is_wrong = |target: &Isa| {
        device.properties.isa.is_some_and(|own| target.compat_with(own) == Compat::None)
    };
    let mut targets = device.compiles_for.into_iter().chain(without_us);
    targets.find(is_wrong).filter(|_| verdict.is_visible() || is_uncured)
}

fn finding(target: Isa, misfits: &[Misfit], subject: &Subject) -> Option<Finding> {
    let (first, others) = misfits.split_first()?;
    let apis = Vec::from_iter(
        misfits.iter().flat_map(|misfit| &misfit.apis).copied().collect::<BTreeSet<Api>>(),
    );
    let places = subject.places_of(amd::OVERRIDE).map(|places| format!(" ({places})"));
    let source = match subject.machine.environment.get(amd::OVERRIDE).and_then(Isa::from_override)
        == Some(target)
    {
        true => amd::OVERRIDE.to_owned() + &places.unwrap_or_default(),
        false => "an override".into(),
    };
    let mut cause = format!(
        "{} is a {}, but {source} makes {} compile for {target}. Its kernels will not run, and a \
         program that picks it may crash",
        first.name,
        first.properties.isa?,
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
        first.properties.address.and_then(|address| amd::node_number(&machine.hardware, address));
    let own_variable = node.map(amd::node_override).filter(|name| {
        machine.reads_node_overrides()
            && machine.environment.get(name).and_then(Isa::from_override) == Some(target)
    });
    let own_rule = rules
        .isa_rule_for(&first.properties)
        .filter(|rule| rule.value.target == IsaTarget::Isa(target));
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
    let is_igpu = |misfit: &Misfit| misfit.properties.kind == Kind::Integrated;
    if misfits.iter().all(is_igpu) && can_be_hidden(subject) {
        return advise_hiding(finding, subject);
    }
    // An installation spares them in OpenCL, whatever becomes of the rest.
    let lacks_cure = !subject.is_installed() && !subject.view.devices.is_empty();
    let finding = if lacks_cure { finding.remedy(Remedy::INSTALL) } else { finding };
    let gpus = amd::numbered(&subject.view.gpus).into_iter();
    let isas = gpus.filter(|gpu| !hip.hidden.contains(&gpu.address)).filter_map(|gpu| gpu.isa);
    let in_need: BTreeSet<Isa> =
        isas.filter(|&own| own != target && target.compat_with(own) != Compat::None).collect();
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
        amd::OVERRIDE,
    )
}

fn advise_for_opencl(finding: Finding, subject: &Subject) -> Finding {
    if subject.setup.is_some_and(|setup| setup.rocr_starts_first) {
        return finding
            .say("The loader starts AMD's runtime before clsteer, which is too late to spare this GPU. To be in time:")
            .install(None, false);
    }
    let is_incompatible = |device: &&Device| device.compat() == Some(Compat::None);
    if !subject.is_installed() && !subject.view.visible().any(|device| is_incompatible(&device)) {
        return finding
            .say("Once clsteer is installed, it keeps that code from this GPU:")
            .install(None, false);
    }
    if subject
        .view
        .visible()
        .any(|device| device.properties.kind.is_gpu() && !is_incompatible(&device))
    {
        let remedy = Remedy::Add(Key::Hide, vec!["incompatible".into()]);
        return finding
            .say("To keep the override, hide this GPU:")
            .run("clsteer hide incompatible")
            .remedy(remedy);
    }
    subject.advise_unsetting(finding.say("It fits no GPU that is shown."), amd::OVERRIDE)
}

// The advice to hide the iGPU. No other rule keeps it from HIP wherever the override is set.

/// Above this, people buy a machine for its iGPU. A Radeon 890M has 16, and a Strix Halo 32 or 40.
const MAX_COMPUTE_UNITS: u32 = 16;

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
    let is_strong = igpu.compute_units.is_some_and(|units| units > MAX_COMPUTE_UNITS);
    let finding = advise_hiding(Finding::problem(Id::IgpuFirst, cause), subject);
    Some(finding.only_a_note_if(is_strong || !subject.is_in_use(hip)))
}

/// Whether the rule would apply to HIP, and leave a GPU that works to each API that has one.
pub fn can_be_hidden(subject: &Subject) -> bool {
    let keeps_a_gpu = |observation: &Observation| {
        let unfit = incompatible_gpus(observation.api, observation.settled(), subject);
        let mut working = subject.gpus_at(&observation.settled().addresses());
        working.retain(|gpu| unfit.iter().all(|(other, _)| other.address != gpu.address));
        let has_card = working.iter().any(|gpu| gpu.kind != Kind::Integrated);
        has_card || (working.is_empty() && observation.api != Api::Hip)
    };
    // The user has chosen GPUs by a mask, whose indexes the rule could change.
    let environment = &subject.machine.environment;
    let has_own_mask =
        environment.has(amd::ROCR_VISIBLE_DEVICES) || amd::hip_mask_name(environment).is_some();
    subject.rules.steers(Api::Hip)
        && subject.unsteered.allocation.is_none()
        && subject.observations().iter().all(keeps_a_gpu)
        && (subject.service.is_some() || !has_own_mask)
}

pub fn advise_hiding(finding: Finding, subject: &Subject) -> Finding {
    if let Some(service) = subject.service {
        return launchers::advise_hiding_from(finding, service, "integrated", true);
    }
    let mut rules = subject.rules.clone();
    let hide = "integrated".parse().map(|value| Rule { value, origin: Origin::Named("doctor") });
    rules.add_lower(ConfigLayer { hide: hide.into_iter().collect(), ..ConfigLayer::default() });
    if let Some(reason) = subject.no_hip_mask(&rules) {
        // Only the user can tell whether a script relies on the present indexes.
        let finding = finding
            .say(format!("{}. For one program:", login::explain(reason)))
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
