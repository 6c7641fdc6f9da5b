//! Checks of the GPUs that the kernel has against those that the drivers show.

use std::collections::{BTreeMap, BTreeSet};

use clsteer::identity::Place;
use clsteer::machine::{AMD, DriverEnvironment, INTEL, NVIDIA, PciAddress, PciId};

use super::{Finding, Patient};
use crate::output::quote;
use crate::survey::DeviceNode;

/// `earlier` may already explain why AMD's GPUs are missing.
pub fn check(patient: &Patient, earlier: &[Finding]) -> Vec<Finding> {
    let nodes = patient.setup.map_or(&[][..], |setup| &setup.device_nodes);
    let mut findings: Vec<Finding> =
        denied(nodes).into_iter().chain(absent(nodes, patient)).collect();
    let explains = |finding: &Finding| {
        matches!(finding.id, "malformed-override" | "clashing-filters" | "variable-hides-gpus")
    };
    let amd_is_explained = !findings.is_empty() || earlier.iter().any(explains);
    let unseen =
        unseen(patient).into_iter().filter(|(_, id)| !(id.vendor == AMD && amd_is_explained));
    findings.extend(unseen.filter_map(|(address, id)| without_driver(address, id, patient)));
    findings.extend(unsettled(patient));
    findings
}

fn paths<'a>(nodes: impl Iterator<Item = &'a DeviceNode>) -> Vec<&'a str> {
    nodes.map(|node| node.path.as_str()).collect()
}

fn denied(nodes: &[DeviceNode]) -> Option<Finding> {
    let denied = || nodes.iter().filter(|node| node.denied);
    let groups: BTreeSet<&str> =
        denied().map(|node| node.group.as_deref().unwrap_or("render")).collect();
    let groups = groups.into_iter().collect::<Vec<_>>().join(",");
    denied().next()?;
    let cause = format!(
        "You may not open {}, so AMD's runtime shows no device at all. That takes the {groups} group",
        paths(denied()).join(", ")
    );
    Some(Finding::problem(
        "no-permission",
        cause,
        [
            format!("sudo usermod -aG {} \"$USER\"", quote(groups)),
            "# Then log out and in again.".into(),
        ],
    ))
}

fn absent(nodes: &[DeviceNode], patient: &Patient) -> Option<Finding> {
    let absent = paths(nodes.iter().filter(|node| !node.denied));
    absent.first()?;
    let cause = format!(
        "The kernel has an AMD GPU, but {} is missing here, as in a container that was not given it",
        absent.join(", ")
    );
    let flags: Vec<String> =
        absent.iter().map(|path| format!("--device {}", quote(path))).collect();
    let has_amd_gpu = patient
        .unsteered
        .devices
        .iter()
        .any(|device| device.claims.is_card() && device.claims.is_by(AMD));
    Some(
        Finding::problem(
            "missing-device-node",
            cause,
            [format!("# Start the container with: {}", flags.join(" "))],
        )
        .note_if(has_amd_gpu),
    )
}

/// The kernel's GPUs that no device can be.
fn unseen(patient: &Patient) -> BTreeMap<PciAddress, PciId> {
    let hardware = &patient.machine.hardware;
    let nodes = hardware.kfd.iter().filter_map(|node| node.address.zip(node.id));
    let mut cards: BTreeMap<_, _> =
        nodes.chain(hardware.pci.iter().map(|card| (card.address, card.id))).collect();
    for device in patient.unsteered.devices.iter().filter(|device| device.claims.is_card()) {
        cards.retain(|address, id| match &device.place {
            Place::OneOf(addresses) => !addresses.contains(address),
            Place::Unknown => !device.claims.is_by(id.vendor),
            known => known.address() != Some(*address),
        });
    }
    cards
}

fn without_driver(address: PciAddress, id: PciId, patient: &Patient) -> Option<Finding> {
    let (vendor, package, gallium, filters): (_, _, _, &[&str]) = match id.vendor {
        AMD => ("AMD", "rocm-opencl-icd", "radeonsi", &DriverEnvironment::AMD_FILTERS),
        NVIDIA => ("NVIDIA", "nvidia-opencl-icd", "nouveau", &DriverEnvironment::NVIDIA_FILTERS),
        INTEL => ("Intel", "intel-opencl-icd", "iris", &[]),
        // A server's management chip or a virtual machine's display has no OpenCL.
        _ => return None,
    };
    let cause = format!(
        "The kernel has an {vendor} GPU at {address} ({id}), and no OpenCL driver shows it"
    );
    if let Some(filter) =
        filters.iter().find(|name| patient.machine.environment.get(name).is_some())
    {
        let finding = Finding::problem(
            "gpu-filtered",
            format!("{cause}. {filter} is set, which may be why"),
            [format!("unset {filter}")],
        );
        return Some(finding.note_if(true));
    }
    let has_rocm = id.vendor == AMD
        && patient.unsteered.platforms.iter().any(|shown| shown.driver.may_be_rocm());
    let own = if has_rocm {
        vec!["# ROCm silently drops a GPU that it does not support. Upgrade ROCm, or use Mesa's driver:".into()]
    } else {
        vec![format!("sudo apt install {package}"), "# Or use Mesa's driver:".into()]
    };
    let mesa =
        ["sudo apt install mesa-opencl-icd".into(), format!("export RUSTICL_ENABLE={gallium}")];
    Some(Finding::problem("gpu-without-driver", cause, own.into_iter().chain(mesa)))
}

fn unsettled(patient: &Patient) -> Vec<Finding> {
    let mut twins: BTreeMap<&[PciAddress], Vec<String>> = BTreeMap::new();
    for device in &patient.view.devices {
        if let Place::OneOf(addresses) = &device.place {
            twins.entry(addresses).or_default().push(patient.view.describe(device));
        }
    }
    let finding = |(addresses, devices): (&[PciAddress], Vec<String>)| {
        let addresses: Vec<String> = addresses.iter().map(ToString::to_string).collect();
        let cause = format!(
            "The address of {} is {}; nothing tells which, so no rule or lease can go by it",
            devices.join(" and of "),
            addresses.join(" or ")
        );
        let fix = [
            "# Choose by the # column, which follows the driver's order:".into(),
            "clsteer run --only 0 -- clinfo".into(),
        ];
        Finding::problem("unknown-address", cause, fix).note_if(true)
    };
    twins.into_iter().map(finding).collect()
}
