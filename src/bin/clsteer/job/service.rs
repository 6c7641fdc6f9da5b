//! The environment variables, and for ollama the device cgroup, that a service gets at its start.

use std::path::{Path, PathBuf};

use clsteer::config::Api;
use clsteer::host::text::file_name;
use clsteer::host::{Changes, Variables};
use clsteer::inventory::{Access, RenderNode, addresses};
use clsteer::plan::exported::Route;
use clsteer::plan::{AmdLists, Machine, cuda, hip, rocr};

use super::delivery::Delivery;
use super::outlook::Outlook;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::install::installed_stub;
use crate::render::{output, warnings};
use crate::service::{Manager, Unit, devices};
use crate::survey::{Listing, Survey};

pub struct Steering {
    /// The vendors' environment variables. The installed library steers OpenCL.
    pub variables: Changes,
    /// The render nodes that a device cgroup must keep from the unit. The masks do not count them.
    pub withheld: Vec<RenderNode>,
    /// An error if the unit gets less than the rules ask for.
    pub outcome: Result,
}

/// `for_drivers` is the environment in which a driver is started, if the rules need one. Without
/// `for_cgroup` the masks count as they do outside the unit's device cgroup.
pub fn steering(
    context: &Context,
    for_drivers: &Variables,
    unit: &Unit,
    for_cgroup: bool,
) -> Result<Steering> {
    let mut outlook = Outlook::new("".as_ref(), false, context.rules.clone(), for_drivers)?;
    let own_list = devices::own_list(unit);
    if let (Some(list), true) = (&own_list, for_cgroup) {
        let allows = |file: &Path, groups: &[&str]| devices::allows(list, file, groups);
        outlook.survey.machine = in_cgroup(&outlook.survey.machine, allows);
    }
    let mut listing = outlook.listing();
    let mut delivery = Delivery::to_installed(context, &listing, None)?;
    let pin_outcome = match listing.pin_fails() {
        true => Err(warnings::before_failing(&listing, Failure::reported())),
        false => Ok(()),
    };
    let mut withheld = Vec::new();
    if is_ollama(unit) && listing.rules.steers(Api::Hip) {
        let may_withhold = unit.manager == Manager::System && own_list.is_none();
        withheld = avoid_renumbering(&mut listing, may_withhold);
    }
    let survey;
    if for_cgroup && !withheld.is_empty() {
        let allows = |file: &Path, _: &[&str]| !withheld.iter().any(|node| file == path_of(*node));
        let mut machine = in_cgroup(&outlook.survey.machine, allows);
        // This has the plan write a mask, in case the kernel does not enforce the cgroup.
        machine.environment.set(rocr::VISIBLE_DEVICES, "");
        survey = Survey { machine, has_asked_drivers: false, platforms: Vec::new(), setup: None };
        listing.survey = &survey;
    }
    let outcome = pin_outcome.and(delivery.add_plan(&listing));
    let mut keeps_override = false;
    let wanted = delivery.outcome();
    for name in delivery.to_be_unset() {
        match value_like_unset(&name, &wanted, &listing) {
            Some(value) => delivery.set(&name, value),
            None => keeps_override |= name == rocr::OVERRIDE,
        }
    }
    let needs_hooks = keeps_override || listing.plan.needs_hooks(&listing.survey.machine);
    if listing.rules.steers(Api::Hip) && needs_hooks {
        delivery.preload(&installed_stub());
    }
    // In the cgroup the unit's own masks would name other GPUs, so ours must not be taken back.
    let route = if withheld.is_empty() { Route::Shell } else { Route::Job };
    Ok(Steering { variables: delivery.changes(route), withheld, outcome })
}

fn is_ollama(unit: &Unit) -> bool {
    let serves = |words: &[&str]| file_name(words[0]) == "ollama" && words[1] == "serve";
    unit.name.prefix() == "ollama" || unit.command().windows(2).any(serves)
}

/// Changes the plan so that each AMD GPU's place in the mask is its index without the mask, and
/// returns the render nodes that must be withheld for that.
///
/// ollama 0.30 validates each GPU with `ROCR_VISIBLE_DEVICES` set to its place in the masked list,
/// so under a mask that renumbers it tests another GPU, and drops this one.
fn avoid_renumbering(listing: &mut Listing, may_withhold: bool) -> Vec<RenderNode> {
    let (machine, lists) = (&listing.survey.machine, &mut listing.plan.amd);
    let (bare, all) = (AmdLists::unsteered(machine), rocr::numbered(&machine.gpus));
    let (kept, hidden): (Vec<_>, Vec<_>) =
        all.iter().copied().partition(|gpu| lists.hip.contains(&gpu.address));
    let kept = addresses(&kept);
    let renumbers = !addresses(&all).starts_with(&kept);
    // A cgroup would also renumber the unit's own per-node overrides.
    let may_withhold =
        may_withhold && rocr::overrides(&machine.environment).all(|own| own.0 == rocr::OVERRIDE);
    if kept.len() == bare.hip.len() {
        *lists = bare;
    } else if !renumbers || may_withhold {
        *lists = AmdLists { rocr: kept.clone(), opencl: kept.clone(), hip: kept };
        return hidden.iter().filter(|_| renumbers).filter_map(|gpu| gpu.render_node).collect();
    } else if listing.rules.is_pinned() {
        output::tell("this unit cannot get a device cgroup, so ollama may drop the pinned GPU");
    } else {
        output::tell("this unit cannot get a device cgroup, so ollama's HIP keeps the hidden GPUs");
        *lists = bare;
    }
    Vec::new()
}

fn path_of(node: RenderNode) -> PathBuf {
    node.to_string().into()
}

/// The machine as a process sees it in a device cgroup. `allows` takes a device file, and its
/// driver's names in `/proc/devices`.
fn in_cgroup(machine: &Machine, allows: impl Fn(&Path, &[&str]) -> bool) -> Machine {
    let mut hardware = machine.hardware.clone();
    let is_withheld =
        |node: Option<RenderNode>| node.is_some_and(|node| !allows(&path_of(node), &["drm"]));
    hardware.kfd.retain(|node| !is_withheld(node.render_node));
    for device in hardware.pci.iter_mut().filter(|device| is_withheld(device.render_node)) {
        device.access = Some(Access::Withheld);
    }
    for gpu in &mut hardware.nvidia {
        let file = gpu.minor.map(|minor| format!("/dev/nvidia{minor}"));
        if file.is_some_and(|file| !allows(file.as_ref(), &["nvidia", "nvidia-frontend"])) {
            gpu.access = Some(Access::Withheld);
        }
    }
    machine.clone().on(hardware)
}

/// An environment file cannot unset, so this is a value that has the same effect among `wanted`.
fn value_like_unset(name: &str, wanted: &Variables, listing: &Listing) -> Option<String> {
    let machine = Machine { environment: wanted.clone(), ..listing.survey.machine.clone() };
    let of_rocr = machine.gpus_of_rocr();
    let (all, of_hip) = (addresses(&of_rocr), hip::visible(&of_rocr, wanted));
    match name {
        rocr::VISIBLE_DEVICES => Some(rocr::list_naming(&all, &machine.gpus)),
        rocr::OPENCL_VISIBLE_DEVICES => Some(rocr::indexes_of(&all, &all)),
        cuda::VISIBLE_DEVICES if machine.has_nvidias() => {
            Some(cuda::list_naming(&machine.gpus_of_cuda(listing.rules)?))
        }
        hip::VISIBLE_DEVICES | cuda::VISIBLE_DEVICES => {
            Some(rocr::indexes_of(&addresses(&of_hip), &all))
        }
        rocr::OVERRIDE => {
            let isa = of_hip.first()?.isa?;
            of_hip.iter().all(|gpu| gpu.isa == Some(isa)).then(|| isa.as_override())
        }
        _ if name.starts_with(rocr::OVERRIDE) => {
            Some(wanted.get(rocr::OVERRIDE).unwrap_or(rocr::NO_OVERRIDE).into())
        }
        _ => None,
    }
}
