//! Checks of the overrides, whose mistakes AMD's runtime never reports.

use clsteer::config::{Api, Driver};
use clsteer::host::text::quoted;
use clsteer::inventory::{Fit, Gpu, Isa, Lack, Vendor};
use clsteer::opencl::model::Device;
use clsteer::plan::rocr;

use super::finding::Finding;
use super::id::Id;
use super::subject::{Subject, describe_all};
use crate::system::shell::quote;

pub fn check(subject: &Subject) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (name, value) in rocr::overrides(&subject.machine.environment) {
        findings.extend(idle(name, value, subject).or_else(|| malformed(name, value, subject)));
    }
    findings.extend(subject.view.visible().filter_map(|device| borrowed(device, subject)));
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
pub fn advise_removing_override(finding: Finding, subject: &Subject) -> Finding {
    let finding = subject.advise_unsetting(finding, rocr::OVERRIDE);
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
            || finding.blamed.iter().any(|name| name == rocr::OVERRIDE)
    };
    if earlier.iter().any(is_about_it) {
        return None;
    }
    let cause = format!(
        "No GPU here needs {}, and it does not fit {}",
        rocr::OVERRIDE,
        describe_all(&harmed_for_nothing(subject)?)
    );
    Some(advise_removing_override(Finding::note(Id::NeedlessOverride, cause), subject))
}

fn borrowed(device: &Device, subject: &Subject) -> Option<Finding> {
    let Fit::Mostly(lack) = device.fit()? else { return None };
    let (name, isa, target) =
        (subject.view.describe(device), device.facts.isa?, device.compiles_for?);
    let (exception, better) = match lack {
        Lack::Instructions => ("each has instructions that the other lacks", "native"),
        // A runtime may lack the chip's own ISA, or abort on it. gfx1102's code fits all of these.
        Lack::Registers => ("it has fewer registers, so a large kernel may be refused", "gfx1102"),
    };
    let cause = format!(
        "{name} is a {isa}, and gets code for {target}. Most of that runs, but {exception}"
    );
    let finding = Finding::note(Id::BorrowedIsa, cause).say("If a program fails on it, try:");
    Some(finding.run(format!("clsteer run --override '{isa} as {better}' -- PROGRAM")))
}
