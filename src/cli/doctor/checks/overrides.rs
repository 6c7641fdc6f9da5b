//! Checks of ISA overrides, whose mistakes ROCr never reports, and the advice to hide an iGPU.

use std::collections::{BTreeMap, BTreeSet};

use crate::config::error::cite;
use crate::config::{
    Api, ConfigLayer, Driver, IsaTarget, Key, Origin, Overrides, Properties, Rule,
};
use crate::gpu::{Compat, Gpu, Isa, Kind, Needs, PciAddress, Vendor};
use crate::opencl::Device;
use crate::policy::{Plan, Verdict, amd};
use crate::sys::text::quoted;

use super::apis::incompatible_gpus;
use super::{launchers, retries};
use crate::cli::doctor::finding::{Finding, Id, Severity, Symptom};
use crate::cli::doctor::fix::ConfigEdit;
use crate::cli::doctor::observe::Observation;
use crate::cli::doctor::subject::{LauncherRules, Subject, describe, describe_all, joined};
use crate::cli::install::InstallRequest;
use crate::cli::launch::login;
use crate::cli::sys::output::quote;

/// Above this, people buy a machine for its iGPU. A Radeon 890M has 16, and a Strix Halo 32 or 40.
const MAX_WEAK_IGPU_UNITS: u32 = 16;

/// A GPU that gets code which it cannot run.
struct IncompatibleGpu {
    name: String,
    properties: Properties,
    apis: BTreeSet<Api>,
}

/// Finds the `HSA_OVERRIDE_GFX_VERSION` variables that ROCr does not read, or cannot parse.
pub fn bad_values(subject: &Subject) -> Vec<Finding> {
    let check =
        |(name, value)| idle(name, value, subject).or_else(|| malformed(name, value, subject));
    amd::overrides(subject.env()).filter_map(check).collect()
}

/// Finds the devices that get code of which most runs, but not all.
pub fn partly_compatible_code(subject: &Subject) -> Vec<Finding> {
    let check = |device: &Device| {
        let Compat::Partial(needs) = device.compat()? else { return None };
        let (name, isa, target) =
            (subject.view.describe(device), device.properties.isa?, device.compiles_for?);
        let (exception, better) = match needs {
            Needs::Instructions => ("each has instructions that the other lacks", "native"),
            // A runtime may lack the chip's own ISA, or abort on it. All of these run gfx1102's code.
            Needs::Registers => {
                ("it has fewer registers, so a large kernel may be refused", "gfx1102")
            }
        };
        let cause = format!(
            "{name} is a {isa}, compiled as {target}. Most of that code runs, but {exception}"
        );
        let finding =
            Finding::note(Id::PartlyCompatibleIsa, cause).say("If a program fails on it, try:");
        Some(finding.suggest(format!("clsteer run --override '{isa} as {better}' -- PROGRAM")))
    };
    subject.view.visible().filter_map(check).collect()
}

/// Finds the GPUs that get code which they cannot run, in any API. Each wrong ISA is one finding.
pub fn incompatible_code(subject: &Subject) -> Vec<Finding> {
    let mut by_target: BTreeMap<Isa, Vec<IncompatibleGpu>> = BTreeMap::new();
    let mut add = |target, name, properties: Properties, api| {
        let gpus = by_target.entry(target).or_default();
        let is_it = |known: &&mut IncompatibleGpu| {
            properties.address.is_some() && known.properties.address == properties.address
        };
        match gpus.iter_mut().find(is_it) {
            Some(known) => known.apis.extend([api]),
            None => gpus.push(IncompatibleGpu { name, properties, apis: [api].into() }),
        }
    };
    for observation @ &Observation { api, .. } in subject.observations() {
        // By leaving HIP out of `apis`, the user has said that no program brings one that matters.
        let counts = !observation.is_predicted() || subject.rules.steers(api);
        if !counts || incompatible_gpus(api, &observation.now, subject).is_empty() {
            continue;
        }
        for (gpu, target) in incompatible_gpus(api, observation.settled(), subject) {
            // Once clsteer is installed, the rule that hides it will hold.
            let awaits_rule = api == Api::OpenCl && observation.hidden.contains(&gpu.address);
            if !awaits_rule && !retries::has_workaround(gpu.address, subject) {
                add(target, describe(gpu), subject.properties(gpu), api);
            }
        }
    }
    for device in &subject.view.devices {
        if let Some(target) = wrong_target(device, subject) {
            add(target, subject.view.describe(device), device.properties.clone(), Api::OpenCl);
        }
    }
    by_target.iter().filter_map(|(&target, gpus)| incompatible(target, gpus, subject)).collect()
}

/// Finds a global override that no GPU needs, and that is incompatible with some.
pub fn needless_override(subject: &Subject) -> Option<Finding> {
    let asked = Isa::from_override(subject.env().get(amd::OVERRIDE)?)?;
    let (mut harmed, shown) = (Vec::new(), subject.gpus_shown_by(Driver::may_be_rocm));
    for gpu in amd::numbered(&subject.view.gpus) {
        let own = gpu.isa?;
        match asked.compat_with(own) {
            Compat::None if shown.contains(&gpu.address) => harmed.push(gpu),
            Compat::None if subject.machine().amd_runtime.skips(gpu.address) => {}
            _ if asked == own => {}
            // This GPU needs the override, or another one if ROCr rejects its native ISA.
            _ => return None,
        }
    }
    if harmed.is_empty() {
        return None;
    }
    let cause = format!(
        "No GPU here needs {}, and it is incompatible with {}",
        amd::OVERRIDE,
        describe_all(&harmed)
    );
    let finding = Finding::note(Id::NeedlessOverride, cause).symptoms([Symptom::NeedlessOverride]);
    Some(advise_removing_override(finding, subject))
}

/// The finding for a HIP whose first device is this iGPU, where a card is expected.
pub fn igpu_first(igpu: PciAddress, hip: &Observation, subject: &Subject) -> Option<Finding> {
    let (igpu, card) = (subject.gpu_at(igpu)?, subject.gpu_at(*hip.expected.first()?)?);
    let cause = format!(
        "HIP takes the iGPU first, so most of its programs run on {} and not on {}{}",
        describe(igpu),
        describe(card),
        hip.basis()
    );
    Some(igpu_in_the_way(Finding::note(Id::IgpuFirst, cause), igpu, card, hip, subject))
}

/// Finds an iGPU beside a card in ROCm 5, whose HIP needs a program to have code for both.
pub fn mixed_isas(subject: &Subject) -> Vec<Finding> {
    let is_rocm_5 = subject
        .host()
        .and_then(|host| host.rocm_version.as_ref())
        .is_some_and(|it| it.starts_with("5."));
    let is_systems = |hip: &&Observation| {
        hip.library.as_ref().is_some_and(|path| !path.contains("site-packages"))
    };
    let Some(hip) = subject.observation(Api::Hip).filter(is_systems).filter(|_| is_rocm_5) else {
        return Vec::new();
    };
    let cause = |who: &str, card, igpu| {
        format!(
            "{who} gets {} beside {}. In ROCm 5, a launch on the card then fails with error 98, \
             invalid device function, unless the program has code for the iGPU too",
            describe(igpu),
            describe(card)
        )
    };
    let gpus = hip.settled().gpus().filter_map(|it| Some((subject.gpu_at(it.address?)?, it.isa?)));
    let gpus = Vec::from_iter(gpus.filter(|(gpu, _)| hip.expected.contains(&gpu.address)));
    let Some((card, igpu)) = card_and_igpu(&gpus) else { return Vec::new() };
    let mut findings = Vec::new();
    // `igpu_first` reports the other order.
    if gpus[0].0.kind != Kind::Integrated {
        let finding = Finding::note(Id::MixedIsas, cause("A HIP program", card, igpu));
        findings.push(igpu_in_the_way(finding, igpu, card, hip, subject));
    }
    // Where a login cannot hide the iGPU, a service's drop-in still can.
    let for_service = |LauncherRules { launcher, rules, .. }: &LauncherRules| {
        let plan = Plan::new(&launchers::machine_for(launcher, subject), rules, None);
        let has_both = [card, igpu].iter().all(|gpu| plan.amd.hip.contains(&gpu.address));
        let finding =
            Finding::problem(Id::MixedIsas, cause(&launchers::title(launcher), card, igpu));
        (has_both && !is_strong(igpu)).then(|| {
            launchers::advise_hiding_igpus(
                finding,
                launcher,
                &launchers::machine_for(launcher, subject),
            )
        })
    };
    if findings.iter().all(|finding| finding.fix.is_empty()) {
        findings.extend(launchers::llm_services(subject).filter_map(for_service));
    }
    findings
}

/// The first card, and an iGPU that has another ISA.
fn card_and_igpu<'s>(gpus: &[(&'s Gpu, Isa)]) -> Option<(&'s Gpu, &'s Gpu)> {
    let &(card, cards_isa) = gpus.iter().find(|(gpu, _)| gpu.kind != Kind::Integrated)?;
    let igpu = gpus.iter().find(|&&(gpu, isa)| gpu.kind == Kind::Integrated && isa != cards_isa)?;
    Some((card, igpu.0))
}

fn is_strong(igpu: &Gpu) -> bool {
    igpu.compute_units.is_some_and(|units| units > MAX_WEAK_IGPU_UNITS)
}

/// Completes a finding about an iGPU that keeps HIP programs from a card.
fn igpu_in_the_way(
    finding: Finding,
    igpu: &Gpu,
    card: &Gpu,
    hip: &Observation,
    subject: &Subject,
) -> Finding {
    let can_hide = can_hide_igpus(subject);
    let severity = Severity::problem_if(can_hide && !is_strong(igpu) && subject.is_in_use(hip));
    let finding = Finding { severity, ..finding }.symptoms([Symptom::IgpuFirst]);
    if can_hide {
        advise_hiding_igpus(finding, subject)
    } else {
        finding
            .say("To use the card:")
            .suggest(format!("clsteer run --only {} -- PROGRAM", card.address))
    }
}

/// The finding for a per-node override that ROCr never reads.
fn idle(name: &str, value: &str, subject: &Subject) -> Option<Finding> {
    let (hardware, gpus) = (&subject.machine().hardware, &subject.view.gpus);
    let first = *amd::numbered(gpus).first().filter(|_| name != amd::OVERRIDE)?;
    let variable = |gpu: &Gpu| amd::node_number(hardware, gpu.address).map(amd::node_override);
    let gpu = gpus.iter().find(|gpu| variable(gpu).as_deref() == Some(name));
    let why = if subject.setup().is_some_and(|setup| setup.has_node_overrides == Some(false)) {
        "this runtime is older than ROCm 6.3, and has no override for single GPUs".to_owned()
    } else if gpu.is_none() {
        let first = amd::node_number(hardware, first.address)?;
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
    let exempts_a_node = name != amd::OVERRIDE && value == amd::NO_OVERRIDE;
    if exempts_a_node || Isa::from_override(value).is_some() {
        return None;
    }
    let shown = if value.is_empty() { "set but empty".into() } else { quoted(value) };
    let cause = format!(
        "{name} is {shown}. AMD's runtime takes three decimal numbers such as 11.0.0, and otherwise \
         silently shows no device"
    );
    let gpus = amd::numbered(&subject.view.gpus);
    let severity =
        Severity::problem_if(!gpus.is_empty() || subject.has_driver(Driver::may_be_rocm));
    let finding = Finding::new(Id::MalformedOverride, severity, cause).affects([Vendor::Amd]);
    let suits_a_gpu = |isa: &Isa| {
        gpus.iter().any(|gpu| gpu.isa.is_none_or(|own| isa.compat_with(own) != Compat::None))
    };
    Some(match Isa::probably_meant_by(&value.trim().to_lowercase()).filter(suits_a_gpu) {
        Some(isa) => {
            let command = format!("export {}={}", quote(name), isa.as_override());
            subject.advise_changing(finding, name, &command)
        }
        None => subject.advise_unsetting(finding, name),
    })
}

/// The incompatible ISA that a device compiles for, by what its driver reports. An old report has
/// no more than that.
fn wrong_target(device: &Device, subject: &Subject) -> Option<Isa> {
    let verdict = subject.view.verdict(device);
    // clsteer hides a GPU whose ISA it could not restore. That is still a finding if another load
    // order would restore it, or if an old report does not say what HIP got.
    let is_hidden_needlessly = matches!(verdict, Verdict::Incompatible)
        && (subject.rocr_starts_first() || subject.observations().is_empty());
    // The drivers were started as in a steered program, which takes an installation.
    let without_us = device.properties.asked_isa.filter(|_| !subject.is_installed());
    let is_wrong = |target: &Isa| {
        device.properties.isa.is_some_and(|own| target.compat_with(own) == Compat::None)
    };
    let mut targets = device.compiles_for.into_iter().chain(without_us);
    targets.find(is_wrong).filter(|_| verdict.is_visible() || is_hidden_needlessly)
}

fn incompatible(target: Isa, gpus: &[IncompatibleGpu], subject: &Subject) -> Option<Finding> {
    let (machine, rules, (first, others)) =
        (subject.machine(), &subject.rules, gpus.split_first()?);
    let asks_for_target =
        |name: &str| subject.env().get(name).and_then(Isa::from_override) == Some(target);
    let apis: BTreeSet<Api> = gpus.iter().flat_map(|gpu| &gpu.apis).copied().collect();
    let source = match subject.where_set(amd::OVERRIDE) {
        _ if !asks_for_target(amd::OVERRIDE) => "an override".into(),
        Some(places) => format!("{} ({places})", amd::OVERRIDE),
        None => amd::OVERRIDE.to_owned(),
    };
    let mut cause = format!(
        "{} is a {}, but {source} makes {} compile for {target}. Its kernels will not run, and a \
         program that picks it may crash",
        first.name,
        first.properties.isa?,
        joined(&Vec::from_iter(&apis))
    );
    match others {
        [] => {}
        [other] => cause += &format!(". The same goes for {}", other.name),
        _ => cause += &format!(". The same goes for {} more GPUs", others.len()),
    }
    let hip = subject.observation(Api::Hip).filter(|_| apis.contains(&Api::Hip));
    cause.extend(hip.map(Observation::basis));

    let finding = Finding::problem(Id::IncompatibleOverride, cause);
    let node = first.properties.address.and_then(|gpu| amd::node_number(&machine.hardware, gpu));
    let own_variable = node
        .map(amd::node_override)
        .filter(|name| machine.reads_node_overrides() && asks_for_target(name));
    let own_rule = rules
        .isa_rule_for(&first.properties)
        .filter(|rule| rule.value.target == IsaTarget::Isa(target));
    Some(if let Some(name) = own_variable {
        subject.advise_unsetting(finding.say(format!("{name} is for this very GPU.")), &name)
    } else if let Some(rule) = own_rule {
        let finding = finding.say(format!("Change {}.", cite("override", rule)));
        subject.advise_editing_rule(finding, &rule.origin)
    } else if rules.is_disabled {
        let finding = finding.say("clsteer is turned off, so it cannot help.");
        subject.advise_unsetting(finding, "CLSTEER_DISABLE")
    } else if let Some(Overrides::Keep) = rules.overrides {
        finding.say("Without override = \"keep\", clsteer exempts this GPU from the override.")
    } else if let Some(hip) = hip {
        let are_igpus = gpus.iter().all(|gpu| gpu.properties.kind == Kind::Integrated);
        if are_igpus && can_hide_igpus(subject) {
            advise_if_idle_for_cards(advise_hiding_igpus(finding, subject), target, hip, subject)
        } else {
            advise_override_rule(finding, target, hip, subject)
        }
    } else {
        advise_for_opencl(finding, subject)
    })
}

/// Adds that the global override can go, if it only names the ISA that HIP's cards have anyway.
fn advise_if_idle_for_cards(
    finding: Finding,
    target: Isa,
    hip: &Observation,
    subject: &Subject,
) -> Finding {
    let mut cards = subject.gpus_at(&hip.settled().addresses());
    cards.retain(|gpu| gpu.kind != Kind::Integrated);
    let is_global = subject.env().get(amd::OVERRIDE).and_then(Isa::from_override) == Some(target);
    if !is_global || cards.iter().any(|gpu| gpu.isa != Some(target)) {
        return finding;
    }
    let names = describe_all(&cards);
    let reason = format!(
        "The override does nothing for {names}, whose own ISA is {target}, so it can go as well."
    );
    subject.advise_unsetting(finding.say(reason), amd::OVERRIDE)
}

/// Advises to replace the global override with a rule for the GPUs that need it.
fn advise_override_rule(
    mut finding: Finding,
    target: Isa,
    hip: &Observation,
    subject: &Subject,
) -> Finding {
    // An installation restores the native ISA in OpenCL, whatever becomes of HIP.
    if !subject.is_installed() && !subject.view.devices.is_empty() {
        finding = finding.fix_by_install(InstallRequest::default());
    }
    let gpus = amd::numbered(&subject.view.gpus).into_iter();
    let isas = gpus.filter(|gpu| !hip.hidden.contains(&gpu.address)).filter_map(|gpu| gpu.isa);
    let in_need: BTreeSet<Isa> =
        isas.filter(|&own| own != target && target.compat_with(own) != Compat::None).collect();
    let old: Vec<String> =
        subject.rules.isa_rules().iter().map(|rule| rule.value.to_string()).collect();
    let mut new: Vec<String> = in_need.iter().map(|own| format!("{own} as {target}")).collect();
    new.retain(|item| !old.contains(item));
    if new.is_empty() {
        let reason = if in_need.is_empty() {
            "No GPU here needs it."
        } else {
            "Your rule has taken its place."
        };
        return advise_removing_override(finding.say(reason), subject);
    }
    let items = [old, new].concat();
    let finding = finding
        .say(format!("A rule can replace the variable, and leaves the other GPUs alone. This saves override = {items:?}:"))
        .suggest_fix()
        .fix_by_edit(ConfigEdit::replace(Key::Override, items));
    subject.advise_unsetting(finding, amd::OVERRIDE)
}

fn advise_for_opencl(finding: Finding, subject: &Subject) -> Finding {
    if subject.rocr_starts_first() {
        return finding
            .say("The loader starts AMD's runtime before clsteer, so this GPU gets the override. To fix the load order:")
            .install(None, false);
    }
    let is_incompatible = |device: &Device| device.compat() == Some(Compat::None);
    if !subject.is_installed() && !subject.view.visible().any(is_incompatible) {
        return finding
            .say("Once clsteer is installed, it keeps that code from this GPU:")
            .install(None, false);
    }
    let is_good_gpu = |device: &Device| device.properties.kind.is_gpu() && !is_incompatible(device);
    if subject.view.visible().any(is_good_gpu) {
        return finding
            .say("To keep the override, hide this GPU:")
            .suggest("clsteer hide incompatible")
            .fix_by_edit(ConfigEdit::add(Key::Hide, ["incompatible"]));
    }
    subject.advise_unsetting(finding.say("It is compatible with no visible GPU."), amd::OVERRIDE)
}

/// Adds a warning too: HIP fails even on the good card if a program lacks code for another GPU.
fn advise_removing_override(finding: Finding, subject: &Subject) -> Finding {
    let finding = subject.advise_unsetting(finding, amd::OVERRIDE);
    let hip = subject.observation(Api::Hip).filter(|hip| !hip.is_predicted());
    if hip.is_none_or(|hip| hip.settled().seen.len() < 2) {
        return finding;
    }
    finding.say(
        "A HIP program then needs code for every GPU that it sees. If one fails, start it with \
         `clsteer run --only 0`.",
    )
}

/// Whether `hide integrated` would apply to HIP, and leave a working GPU to each API that has one.
fn can_hide_igpus(subject: &Subject) -> bool {
    let keeps_a_gpu = |observation: &Observation| {
        let incompatible = incompatible_gpus(observation.api, observation.settled(), subject);
        let mut working = subject.gpus_at(&observation.settled().addresses());
        working.retain(|gpu| incompatible.iter().all(|(other, _)| other.address != gpu.address));
        let has_card = working.iter().any(|gpu| gpu.kind != Kind::Integrated);
        has_card || (working.is_empty() && observation.api != Api::Hip)
    };
    // The user has chosen GPUs by a mask, whose indexes the rule could change.
    let env = subject.env();
    let has_own_mask = env.has(amd::ROCR_VISIBLE_DEVICES) || amd::hip_mask_name(env).is_some();
    subject.rules.steers(Api::Hip)
        && subject.unsteered.allocation.is_none()
        && subject.observations().iter().all(keeps_a_gpu)
        && (subject.is_service || !has_own_mask)
}

/// Advises `hide integrated`. No other rule keeps an iGPU from HIP wherever the override is set.
fn advise_hiding_igpus(finding: Finding, subject: &Subject) -> Finding {
    if let Some(service) = subject.service() {
        return launchers::advise_hiding_igpus(finding, service, subject.machine());
    }
    let mut rules = subject.rules.clone();
    let hide = "integrated".parse().map(|value| Rule { value, origin: Origin::Named("doctor") });
    rules.add_lower(ConfigLayer { hide: hide.into_iter().collect(), ..ConfigLayer::default() });
    if let Some(reason) = subject.no_hip_mask(&rules) {
        // Only the user can tell whether a script relies on the present indexes.
        let finding = finding
            .say(format!("{}. For one program:", login::explain(reason)))
            .suggest("clsteer run --hide integrated -- PROGRAM")
            .say("Or accept that for all programs, from the next login:")
            .suggest("clsteer hide --apis all integrated");
        return if subject.is_installed() { finding } else { finding.install(None, false) };
    }
    let finding = finding.fix_by_edit(ConfigEdit::add(Key::Hide, ["integrated"]));
    if subject.is_installed_only_in_prefix() || subject.steers_logins() {
        return finding
            .say("Hide the iGPU, and then log in again:")
            .suggest("clsteer hide integrated");
    }
    finding
        .say("This does `clsteer hide integrated` and `clsteer install`. Then log in again.")
        .suggest_fix()
        .fix_by_install(InstallRequest::default())
}
