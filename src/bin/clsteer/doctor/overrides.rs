//! Checks of the overrides, whose mistakes AMD's runtime never reports.

use clsteer::config::{Api, Driver, Key, Overrides, cite};
use clsteer::host::text::quoted;
use clsteer::inventory::{Fit, Gpu, Isa, Lack, Vendor};
use clsteer::opencl::model::Device;
use clsteer::plan::Verdict;
use clsteer::plan::{AmdLists, rocr};

use super::finding::{Finding, Remedy};
use super::id::Id;
use super::subject::{Subject, describe_all};
use crate::system::shell::{quote, sudo_clsteer};

pub fn check(subject: &Subject) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (name, value) in rocr::overrides(&subject.machine.environment) {
        findings.extend(idle(name, value, subject).or_else(|| malformed(name, value, subject)));
    }
    // Such a GPU is hidden from OpenCL alone, and only for want of a cure.
    let is_unfit = |device: &&Device| matches!(subject.view.verdict(device), Verdict::Unfit);
    let devices = subject.view.visible().chain(subject.view.devices.iter().filter(is_unfit));
    findings.extend(devices.filter_map(|device| about_isa(device, subject)));
    if !findings.iter().any(|finding| finding.blamed.iter().any(|name| name == rocr::OVERRIDE)) {
        findings.extend(needless(subject));
    }
    findings
}

/// The GPU that a node's own variable is for.
fn gpu_of<'s>(name: &str, subject: &'s Subject) -> Option<&'s Gpu> {
    let variable = |gpu: &Gpu| {
        rocr::node_number(&subject.machine.hardware, gpu.address).map(rocr::node_override)
    };
    subject.view.gpus.iter().find(|gpu| variable(gpu).as_deref() == Some(name))
}

/// A node's own variable that the runtime never reads.
fn idle(name: &str, value: &str, subject: &Subject) -> Option<Finding> {
    let numbered = rocr::numbered(&subject.view.gpus);
    if name == rocr::OVERRIDE || numbered.is_empty() {
        return None;
    }
    let gpu = gpu_of(name, subject);
    let why = if subject.lacks_node_overrides() {
        "this runtime is older than ROCm 6.3, and has no override for single GPUs".to_owned()
    } else if gpu.is_none() {
        let first = rocr::node_number(&subject.machine.hardware, numbered[0].address)?;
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
    let spares_a_node = name != rocr::OVERRIDE && value == rocr::NO_OVERRIDE;
    if spares_a_node || Isa::from_override(value).is_some() {
        return None;
    }
    let shown = if value.is_empty() { "set but empty".into() } else { quoted(value) };
    let cause = format!(
        "{name} is {shown}. AMD's runtime takes three decimal numbers such as 11.0.0, and otherwise \
         silently shows no device"
    );
    let finding = Finding::problem(Id::MalformedOverride, cause).explaining(Some(Vendor::Amd));
    let gpus = rocr::numbered(&subject.view.gpus);
    let fits_a_gpu =
        |isa: &Isa| gpus.iter().any(|gpu| gpu.isa.is_none_or(|own| isa.fit_on(own) != Fit::No));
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
    let asked = Isa::from_override(subject.machine.environment.get(rocr::OVERRIDE)?)?;
    let (mut harmed, shown) = (Vec::new(), subject.gpus_of(Driver::may_be_rocm));
    for gpu in rocr::numbered(&subject.view.gpus) {
        let own = gpu.isa?;
        match asked.fit_on(own) {
            // One that the runtime does not take with its own ISA needs an override, if another one.
            Fit::No if shown.contains(&gpu.address) => harmed.push(gpu),
            Fit::No if subject.machine.amd_runtime.skips(gpu.address) => {}
            _ if asked == own => {}
            _ => return None,
        }
    }
    (!harmed.is_empty()).then_some(harmed)
}

/// HIP fails on the good card if the program lacks code for another GPU that it sees.
fn advise_removing_override(finding: Finding, subject: &Subject) -> Finding {
    let finding = subject.advise_unsetting(finding, rocr::OVERRIDE);
    let has_hip = subject.has_api(Api::Hip);
    let hip_sees_several = AmdLists::unsteered(subject.machine).hip.len() > 1;
    if !has_hip || !hip_sees_several {
        return finding;
    }
    finding.say(
        "A HIP program then needs code for every GPU that it sees. If one fails, start it with \
         `clsteer run --only 0`.",
    )
}

fn needless(subject: &Subject) -> Option<Finding> {
    let cause = format!(
        "No GPU here needs {}, and it does not fit {}",
        rocr::OVERRIDE,
        describe_all(&harmed_for_nothing(subject)?)
    );
    Some(advise_removing_override(Finding::note(Id::NeedlessOverride, cause), subject))
}

fn about_isa(device: &Device, subject: &Subject) -> Option<Finding> {
    let (isa, target) = (device.facts.isa?, device.compiles_for?);
    let name = subject.view.describe(device);
    match (device.fit()?, device.facts.asked_isa) {
        (Fit::No, _) => Some(incompatible(device, isa, target, subject)),
        // We surveyed what a steered program gets, which with no install is only one under `run`.
        (_, Some(asked)) if asked.fit_on(isa) == Fit::No && !subject.is_installed() => {
            let finding = will_not_run(&name, isa, asked, subject);
            let finding =
                finding.say("Once clsteer is installed, this GPU is spared the override:");
            Some(finding.install(None, false))
        }
        (Fit::Mostly(lack), _) => Some(borrowed(&name, isa, target, lack)),
        (Fit::Yes, _) => None,
    }
}

fn borrowed(name: &str, isa: Isa, target: Isa, lack: Lack) -> Finding {
    let (exception, better) = match lack {
        Lack::Instructions => ("each has instructions that the other lacks", "native"),
        // A runtime may lack the chip's own ISA, or abort on it. gfx1102's code fits all of these.
        Lack::Registers => ("it has fewer registers, so a large kernel may be refused", "gfx1102"),
    };
    let cause = format!(
        "{name} is a {isa}, and gets code for {target}. Most of that runs, but {exception}"
    );
    let finding = Finding::note(Id::BorrowedIsa, cause).say("If a program fails on it, try:");
    finding.run(format!("clsteer run --override '{isa} as {better}' -- PROGRAM"))
}

/// It starts with the simplest fix, if there is one: not to have the override.
fn will_not_run(name: &str, isa: Isa, target: Isa, subject: &Subject) -> Finding {
    let cause = format!(
        "{name} is a {isa}, but an override makes the driver compile for {target}. Its kernels will \
         not run, and a program that picks it may crash"
    );
    let finding = Finding::problem(Id::IncompatibleOverride, cause);
    let global = subject.machine.environment.get(rocr::OVERRIDE).and_then(Isa::from_override);
    if global == Some(target) && harmed_for_nothing(subject).is_some() {
        advise_removing_override(finding.say("No GPU here needs the override."), subject)
    } else {
        finding
    }
}

/// We never advise `HSA_OVERRIDE_GFX_VERSION_<n>`. HIP would see the GPU with its own ISA, and then
/// fail on the good card too.
fn incompatible(device: &Device, isa: Isa, target: Isa, subject: &Subject) -> Finding {
    let finding = will_not_run(&subject.view.describe(device), isa, target, subject);
    let Subject { machine, rules, .. } = subject;
    let node =
        device.facts.address.and_then(|address| rocr::node_number(&machine.hardware, address));
    let is_read = !subject.lacks_node_overrides();
    let own_variable = node.map(rocr::node_override).filter(|name| {
        is_read && machine.environment.get(name).and_then(Isa::from_override) == Some(target)
    });
    if let Some(name) = own_variable {
        return subject
            .advise_unsetting(finding.say(format!("{name} is for this very GPU.")), &name);
    }
    if let (Some(rule), true) =
        (rules.isa_rule_for(&device.facts), device.facts.asked_isa != Some(target))
    {
        return finding.say(format!("Change {}.", cite("override", rule)));
    }
    if rules.is_disabled {
        let finding = finding.say("Without CLSTEER_DISABLE, clsteer spares this GPU the override.");
        return subject.advise_unsetting(finding, "CLSTEER_DISABLE");
    }
    if let Some(Overrides::Keep) = rules.overrides {
        return finding.say("Without override = \"keep\", clsteer spares this GPU the override.");
    }
    if subject.setup.is_some_and(|setup| setup.too_late) {
        return finding
            .say("The loader starts AMD's runtime before clsteer, which is too late to spare this GPU. To be in time:")
            .install(None, false);
    }
    let is_usable = |other: &Device| other.facts.kind.is_gpu() && other.fit() != Some(Fit::No);
    if subject.view.visible().any(is_usable) {
        let command = if subject.is_installed() {
            "clsteer hide incompatible".to_owned()
        } else {
            format!("clsteer hide incompatible && {} install", sudo_clsteer())
        };
        finding
            .say("To keep the override, hide this GPU:")
            .run(command)
            .remedy(Remedy::Add(Key::Hide, vec!["incompatible".into()]))
    } else if finding.fix.is_empty() {
        subject.advise_unsetting(finding.say("It fits no GPU that is shown."), rocr::OVERRIDE)
    } else {
        finding
    }
}
