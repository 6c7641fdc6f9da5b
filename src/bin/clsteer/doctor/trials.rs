//! Findings from the trials that brought the devices of a driver or an API back.

use clsteer::config::{Key, Selector, cite};
use clsteer::inventory::{Gpu, Kind, PciAddress};

use super::finding::{Finding, Remedy};
use super::id::Id;
use super::subject::{Subject, describe};
use crate::survey::{Entry, State, Trial, Tweak};
use crate::system::shell::sudo_clsteer;

pub fn cure_for<'a>(entry: &Entry, subject: &Subject<'a>) -> Option<&'a Trial> {
    Trial::best(&subject.setup?.trials, &entry.library, entry.devices)
}

/// Whether the cure of some driver skips this GPU, or gives it another ISA.
pub fn has_remedy_for(address: PciAddress, subject: &Subject) -> bool {
    let cures = subject.entries().iter().filter_map(|entry| cure_for(entry, subject));
    let is_for_it = |tweak: &Tweak| matches!(tweak, Tweak::Skip(gpu) | Tweak::Override { gpu, .. } if *gpu == address);
    cures.flat_map(|cure| &cure.tweaks).any(is_for_it)
}

/// `None` if earlier findings have said it all.
pub fn finding(
    entry: &Entry,
    cure: &Trial,
    subject: &Subject,
    earlier: &[Finding],
) -> Option<Finding> {
    let (mut unset, mut skipped, mut isas) = (Vec::new(), Vec::new(), Vec::new());
    for tweak in &cure.tweaks {
        match tweak {
            Tweak::Unset(name) => unset.push(name),
            Tweak::Skip(gpu) => skipped.push(subject.gpu_at(*gpu)?),
            Tweak::Override { gpu, isa } => isas.push((subject.gpu_at(*gpu)?, isa)),
        }
    }
    unset.retain(|name| earlier.iter().all(|finding| !finding.blamed.contains(name)));
    let own_rule =
        isas.iter().find_map(|(gpu, _)| subject.rules.isa_rule_for(&subject.facts_of(gpu)));
    if let Some(rule) = own_rule {
        let cause =
            format!("{}. So {} is wrong", cause(entry, cure, subject), cite("override", rule));
        let finding = Finding::problem(Id::RuleHidesGpus, cause).explaining_driver(&entry.library);
        return Some(subject.advise_going_to(finding, &rule.origin));
    }
    let id = match entry.state {
        _ if unset.is_empty() && skipped.is_empty() && isas.is_empty() => return None,
        State::Crashes => Id::DriverCrashes,
        State::Hangs => Id::DriverHangs,
        State::DoesNotLoad => Id::DriverDoesNotLoad,
        _ if !skipped.is_empty() => Id::GpuBreaksDriver,
        _ if !unset.is_empty() => Id::VariableHidesGpus,
        _ => Id::GpuWithoutDriver,
    };
    let mut finding = Finding::problem(id, cause(entry, cure, subject));
    for name in &unset {
        finding = if *name == "LD_LIBRARY_PATH" {
            let finding =
                finding.say("One of its directories has a wrong library; take out that one.");
            subject.advise_changing(finding, name, "env -u LD_LIBRARY_PATH PROGRAM")
        } else {
            subject.advise_unsetting(finding, name)
        };
    }
    if !skipped.is_empty() {
        finding = advise_skipping(finding, &skipped, subject);
    }
    if !isas.is_empty() {
        // The first match wins, and a file's list replaces those of lower sources.
        let new = isas.iter().map(|(gpu, isa)| format!("{} as {isa}", selector(gpu)));
        let old = subject.rules.isa_rules().iter().map(|rule| rule.value.to_string());
        let items: Vec<String> = new.chain(old).collect();
        finding = finding
            .say(format!("Upgrade ROCm, or put override = {items:?} into the config file."))
            .remedy(Remedy::Replace(Key::Override, items, None));
    }
    // An iGPU that no one uses is no problem beside a card that works.
    let is_idle_igpu = |gpu: &Gpu| gpu.kind == Kind::Integrated && entry.devices > 0;
    let is_harmless = id == Id::GpuWithoutDriver && isas.iter().all(|(gpu, _)| is_idle_igpu(gpu));
    finding = finding.only_a_note_if(is_harmless);
    if !finding.remedies.is_empty() {
        if subject.setup.is_some_and(|setup| setup.too_late) {
            finding = finding.remedy(Remedy::INSTALL);
        }
        finding = finding.run(format!("{} doctor --fix", sudo_clsteer()));
    }
    Some(finding.explaining_driver(&entry.library))
}

fn cause(entry: &Entry, cure: &Trial, subject: &Subject) -> String {
    let name = match entry.api {
        Some(_) if entry.library.contains('/') => entry.title(),
        Some(_) => entry.name(),
        None => format!("The driver {}", entry.name()),
    };
    let mut before = format!("{name} shows {}", count(entry.devices));
    if !entry.message.is_empty() {
        before += &format!(", and says: {}", entry.message.trim_end_matches('.'));
    }
    let name_of = |gpu: &PciAddress| subject.gpu_at(*gpu).map(describe).unwrap_or_default();
    let tweak = |tweak: &Tweak| match tweak {
        Tweak::Unset(_) => tweak.to_string(),
        Tweak::Skip(gpu) => format!("with {} skipped", name_of(gpu)),
        Tweak::Override { gpu, isa } => format!("with {} taken for a {isa}", name_of(gpu)),
    };
    let tweaks: Vec<String> = cure.tweaks.iter().map(tweak).collect();
    let has_failed = !matches!(entry.state, State::Works | State::NoPlatform);
    let is_spared = |tweak: &Tweak| matches!(tweak, Tweak::Override { gpu, .. } if subject.machine.amd_runtime.spares(*gpu));
    let start = if cure.tweaks.iter().any(is_spared) {
        "An override does not fit a GPU, so clsteer gives that its own ISA. "
    } else {
        ""
    };
    format!(
        "{start}{}. Tried again {}, it shows {}",
        entry.trouble().filter(|_| has_failed).unwrap_or(before),
        tweaks.join(" and "),
        count(cure.devices)
    )
}

fn count(devices: usize) -> String {
    match devices {
        0 => "no device".into(),
        1 => "1 device".into(),
        _ => format!("{devices} devices"),
    }
}

/// With its PCI id, so that another card in that slot is left alone.
fn selector(gpu: &Gpu) -> Selector {
    Selector::of_slot(gpu.address, gpu.pci_id)
}

fn advise_skipping(finding: Finding, gpus: &[&Gpu], subject: &Subject) -> Finding {
    let items: Vec<String> = gpus.iter().map(|gpu| selector(gpu).to_string()).collect();
    let finding = finding.say(format!("Put skip-gpus = {items:?} into the config file."));
    let working = subject.gpus_of(|_| true);
    if gpus.iter().any(|gpu| working.contains(&gpu.address)) {
        finding.say(
            "That takes it from another driver too, under which it works, so the choice is yours.",
        )
    } else {
        finding.remedy(Remedy::Add(Key::SkipGpus, items))
    }
}
