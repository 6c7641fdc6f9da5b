//! Checks of the variables of AMD's runtime, whose mistakes it never reports.

use clsteer::identity::Device;
use clsteer::machine::{DriverEnvironment, Isa};
use clsteer::text::{is_decimal, quoted};

use super::{Finding, Patient};
use crate::output::quote;
use crate::survey::DeviceNode;

pub fn check(patient: &Patient) -> Vec<Finding> {
    let environment = &patient.machine.environment;
    let mut findings: Vec<Finding> =
        environment.overrides().filter_map(|(name, value)| malformed(name, value)).collect();
    findings.extend(clashing_filters(environment));
    let rocm = patient.unsteered.platforms.iter().filter(|shown| shown.driver.may_be_rocm());
    let has_gpu = patient.machine.hardware.kfd.iter().any(|node| node.address.is_some());
    if findings.is_empty()
        && has_gpu
        && rocm.clone().count() > 0
        && rocm.clone().all(|shown| shown.visible.is_empty())
    {
        findings.extend(suspects(environment));
    }
    findings.extend(patient.view.visible().filter_map(|device| incompatible(device, patient)));
    findings
}

fn malformed(name: &str, value: &str) -> Option<Finding> {
    if Isa::from_override(value).is_some() {
        return None;
    }
    let lower = value.trim().to_lowercase();
    let meant = Isa::parse(&lower)
        .or_else(|| Isa::parse(&format!("gfx{lower}")))
        .or_else(|| Isa::from_override(&format!("{lower}.0")));
    let shown = if value.is_empty() { "set but empty".into() } else { quoted(value) };
    let cause = format!(
        "{name} is {shown}. AMD's runtime takes three decimal numbers such as 11.0.0, and otherwise silently shows no device"
    );
    let fix = meant.map_or_else(
        || format!("unset {}", quote(name)),
        |isa| format!("export {}={}", quote(name), isa.as_override()),
    );
    Some(Finding::problem("malformed-override", cause, [fix]))
}

fn clashing_filters(environment: &DriverEnvironment) -> Option<Finding> {
    let [outer, inner] = DriverEnvironment::AMD_FILTERS;
    let (kept, chosen) = (environment.get(outer)?, environment.get(inner)?);
    let left = kept
        .split(',')
        .filter(|item| is_decimal(item.trim()) || item.trim().starts_with("GPU-"))
        .count();
    let first: usize = chosen.split(',').next()?.trim().parse().ok()?;
    let cause = format!(
        "{outer} is {} and {inner} is {}. The second counts within the {left} that the first leaves, so no device is left",
        quoted(kept),
        quoted(chosen)
    );
    (first >= left).then(|| Finding::problem("clashing-filters", cause, [format!("unset {inner}")]))
}

/// With a GPU in the kernel and none in ROCm, any of these variables may be why.
fn suspects(environment: &DriverEnvironment) -> Vec<Finding> {
    let filters = DriverEnvironment::AMD_FILTERS.into_iter().filter_map(|name| {
        Some((name, environment.get(name)?, "an empty or wrong list hides every GPU"))
    });
    let overrides = environment
        .overrides()
        .map(|(name, value)| (name, value, "it drops every GPU if it does not know that ISA"));
    let finding = |(name, value, how): (&str, &str, &str)| {
        Finding::problem(
            "variable-hides-gpus",
            format!("AMD's runtime shows no device, and {name} is {}; {how}", quoted(value)),
            [format!("unset {}", quote(name))],
        )
    };
    filters.chain(overrides).map(finding).collect()
}

fn incompatible(device: &Device, patient: &Patient) -> Option<Finding> {
    let (isa, claimed) =
        device.isa.zip(device.claimed_isa).filter(|_| device.incompatible() == Some(true))?;
    let cause = format!(
        "{} is a {isa}, but {} makes the driver compile for {claimed}. Its kernels will not run, and a program that picks it may crash",
        patient.view.describe(device),
        DriverEnvironment::OVERRIDE
    );
    let mut fix = vec!["# Hide it:".into(), "clsteer hide incompatible".into()];
    if let Some(node) = node_number(device, patient) {
        fix.push("# Or, with ROCm 6.3 or later, give it its own ISA back:".into());
        fix.push(format!("export {}_{node}={}", DriverEnvironment::OVERRIDE, isa.as_override()));
    }
    Some(Finding::problem("incompatible-override", cause, fix))
}

/// The runtime's own count, which includes CPU nodes and skips GPUs that it cannot open.
fn node_number(device: &Device, patient: &Patient) -> Option<usize> {
    let unusable = |minor| {
        patient
            .setup
            .iter()
            .flat_map(|setup| &setup.device_nodes)
            .any(|node| node.path == DeviceNode::render_path(minor))
    };
    let mut counted =
        patient.machine.hardware.kfd.iter().filter(|node| !node.render_minor.is_some_and(unusable));
    let address = device.place.address()?;
    counted.position(|node| node.address == Some(address))
}
