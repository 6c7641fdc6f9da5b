//! Findings from the retries that brought the devices of a driver or an API back.

use crate::config::error::cite;
use crate::config::{Key, Selector};
use crate::gpu::{Gpu, Kind, PciAddress};

use super::drivers::icds_by_library;
use crate::cli::doctor::finding::{Finding, Id, Severity, Symptom};
use crate::cli::doctor::fix::ConfigEdit;
use crate::cli::doctor::retries::{Retry, Workaround};
use crate::cli::doctor::subject::{Subject, describe};
use crate::cli::install::InstallRequest;
use crate::cli::probe::prober::{ProbeResult, State};
use crate::cli::probe::stable_selector;

pub fn recovered_drivers(subject: &Subject) -> Vec<Finding> {
    let check =
        |icds: &Vec<&ProbeResult>| recovered(icds[0], subject.best_retry(icds[0])?, subject);
    icds_by_library(subject).iter().filter_map(check).collect()
}

/// Whether the retry that helped some driver skips this GPU, or gives it another ISA.
pub fn has_workaround(address: PciAddress, subject: &Subject) -> bool {
    let retries = subject.icds().iter().filter_map(|icd| subject.best_retry(icd));
    retries.flat_map(|retry| &retry.workarounds).any(|workaround| match *workaround {
        Workaround::Skip(gpu) | Workaround::Override { gpu, .. } => gpu == address,
        Workaround::Unset(_) => false,
    })
}

/// The finding for a library whose `first` start gave fewer devices than `retry`.
pub fn recovered(first: &ProbeResult, retry: &Retry, subject: &Subject) -> Option<Finding> {
    let (mut unset, mut skipped, mut isas) = (Vec::new(), Vec::new(), Vec::new());
    for workaround in &retry.workarounds {
        match workaround {
            Workaround::Unset(name) => unset.push(name),
            Workaround::Skip(gpu) => skipped.push(subject.gpu_at(*gpu)?),
            Workaround::Override { gpu, isa } => isas.push((subject.gpu_at(*gpu)?, isa)),
        }
    }
    let cause = cause(first, retry, subject);
    let isa_rule = |gpu| subject.rules.isa_rule_for(&subject.properties(gpu));
    if let Some(rule) = isas.iter().find_map(|(gpu, _)| isa_rule(gpu)) {
        let cause = format!("{cause}. So {} is wrong", cite("override", rule));
        let finding = Finding::problem(Id::RuleHidesGpus, cause).affects_driver(&first.library);
        return Some(subject.advise_editing_rule(finding, &rule.origin));
    }
    let id = match first.state {
        State::Crashes => Id::DriverCrashes,
        State::Hangs => Id::DriverHangs,
        State::DoesNotLoad => Id::DriverDoesNotLoad,
        _ if !skipped.is_empty() => Id::GpuBreaksDriver,
        _ if !unset.is_empty() => Id::VariableHidesGpus,
        _ => Id::GpuWithoutDriver,
    };
    // An iGPU that no one uses is no problem beside a card that works.
    let is_harmless = id == Id::GpuWithoutDriver
        && first.device_count() > 0
        && isas.iter().all(|(gpu, _)| gpu.kind == Kind::Integrated);
    let mut finding =
        Finding::new(id, Severity::problem_if(!is_harmless), cause).affects_driver(&first.library);

    for &name in &unset {
        finding = advise_dropping(finding, name, subject);
    }
    if unset.len() == retry.workarounds.len() {
        finding = finding.symptoms(unset.into_iter().cloned().map(Symptom::HarmfulVariable));
    }
    if !skipped.is_empty() {
        finding = advise_skipping(finding, &skipped, subject);
    }
    if !isas.is_empty() {
        // The first match wins, and a file's list replaces those of lower config layers.
        let new = isas.iter().map(|(gpu, isa)| format!("{} as {isa}", selector(gpu)));
        let old = subject.rules.isa_rules().iter().map(|rule| rule.value.to_string());
        let items: Vec<String> = new.chain(old).collect();
        finding = finding
            .say(format!("Upgrade ROCm, or put override = {items:?} into the config file."))
            .fix_by_edit(ConfigEdit::replace(Key::Override, items));
    }
    if is_harmless || finding.fix.is_empty() {
        return Some(finding);
    }
    if subject.rocr_starts_first() {
        finding = finding.fix_by_install(InstallRequest::default());
    }
    Some(finding.suggest_fix())
}

fn cause(first: &ProbeResult, retry: &Retry, subject: &Subject) -> String {
    let has_failed = !matches!(first.state, State::Works | State::NoPlatform);
    let before = first.trouble().filter(|_| has_failed).unwrap_or_else(|| {
        let name = match first.api {
            Some(_) if first.library.contains('/') => first.title(),
            Some(_) => first.name(),
            None => format!("The driver {}", first.name()),
        };
        let shows = format!("{name} shows {}", count(first.device_count()));
        match first.message.as_str() {
            "" => shows,
            message => format!("{shows}, and says: {}", message.trim_end_matches('.')),
        }
    });
    let name = |gpu: &PciAddress| subject.gpu_at(*gpu).map(describe).unwrap_or_default();
    let phrase = |workaround: &Workaround| match workaround {
        Workaround::Unset(_) => workaround.to_string(),
        Workaround::Skip(gpu) => format!("with {} skipped", name(gpu)),
        Workaround::Override { gpu, isa } => format!("with {} compiled as {isa}", name(gpu)),
    };
    let had_native_isa = |workaround: &Workaround| match workaround {
        Workaround::Override { gpu, .. } => subject.machine().amd_runtime.keeps_native_isa(*gpu),
        _ => false,
    };
    let opening = if retry.workarounds.iter().any(had_native_isa) {
        "An override is incompatible with a GPU, so clsteer keeps its native ISA. "
    } else {
        ""
    };
    format!(
        "{opening}{before}. Tried again {}, it shows {}",
        Vec::from_iter(retry.workarounds.iter().map(phrase)).join(" and "),
        count(retry.result.device_count())
    )
}

fn count(devices: usize) -> String {
    match devices {
        0 => "no device".into(),
        1 => "1 device".into(),
        _ => format!("{devices} devices"),
    }
}

/// Selects a GPU by its address and its PCI id, so that another card in that slot is left alone.
fn selector(gpu: &Gpu) -> Selector {
    stable_selector::for_slot(gpu.address, gpu.pci_id)
}

fn advise_dropping(finding: Finding, name: &str, subject: &Subject) -> Finding {
    if name != "LD_LIBRARY_PATH" {
        return subject.advise_unsetting(finding, name);
    }
    let finding = finding.say("One of its directories has a wrong library; take out that one.");
    subject.advise_changing(finding, name, "env -u LD_LIBRARY_PATH PROGRAM")
}

fn advise_skipping(finding: Finding, gpus: &[&Gpu], subject: &Subject) -> Finding {
    let items: Vec<String> = gpus.iter().map(|gpu| selector(gpu).to_string()).collect();
    let finding = finding.say(format!("Put skip-gpus = {items:?} into the config file."));
    let working = subject.gpus_shown_by(|_| true);
    if gpus.iter().any(|gpu| working.contains(&gpu.address)) {
        finding.say(
            "That takes it from another driver too, under which it works, so the choice is yours.",
        )
    } else {
        finding.fix_by_edit(ConfigEdit::add(Key::SkipGpus, items))
    }
}
