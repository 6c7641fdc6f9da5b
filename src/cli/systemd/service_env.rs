//! Chooses the environment variables, and for ollama the device cgroup, that a service starts with.

use std::path::{Path, PathBuf};

use crate::config::Api;
use crate::gpu::{Access, PciAddress, RenderNode, addresses};
use crate::policy::env_journal::SetBy;
use crate::policy::{AmdLists, Machine, amd, graphics, nvidia};
use crate::sys::text::file_name;
use crate::sys::{Env, EnvDiff};

use super::devices;
use super::unit::{Manager, Unit};
use crate::cli::context::Context;
use crate::cli::error::{Failure, Result};
use crate::cli::install::layout::installed_stub;
use crate::cli::launch::launch_env::LaunchEnv;
use crate::cli::list;
use crate::cli::probe::resolved::Resolved;
use crate::cli::sys::output;

pub struct ServiceEnv {
    /// The vendors' environment variables. The installed library steers OpenCL.
    pub env: EnvDiff,
    /// The render nodes that a device cgroup must keep from the unit. The masks do not count them.
    pub withheld: Vec<RenderNode>,
    /// An error if the unit gets less than the rules ask for.
    pub outcome: Result,
}

impl ServiceEnv {
    /// `probe_env` is the environment in which a driver is probed, if the rules need one. The masks
    /// count the GPUs inside the unit's device cgroup if `in_cgroup`, and otherwise all of them.
    pub fn new(context: &Context, probe_env: &Env, unit: &Unit, in_cgroup: bool) -> Result<Self> {
        let mut resolved = Resolved::for_program("".as_ref(), &context.rules, probe_env)?;
        let own_list = devices::own_list(unit);
        if let (Some(list), true) = (&own_list, in_cgroup) {
            let allows = |file: &Path, groups: &[&str]| devices::allows(list, file, groups);
            resolved = resolved.with_machine(seen_in_cgroup(&resolved.scan.machine, allows));
        }
        let mut launch_env = LaunchEnv::for_installed_library(context, &resolved, None)?;
        let pin_outcome = match resolved.pin_fails() {
            true => Err(list::before_failing(&resolved, Failure::reported())),
            false => Ok(()),
        };
        let masked = graphics::masked_gpus(&resolved.scan.machine, &resolved.rules);
        let mut withheld = Vec::new();
        if is_ollama(unit) && resolved.rules.steers(Api::Hip) {
            let may_withhold = unit.manager == Manager::System && own_list.is_none();
            withheld = avoid_renumbering(&mut resolved, may_withhold);
        }
        if in_cgroup && !withheld.is_empty() {
            let allows =
                |file: &Path, _: &[&str]| !withheld.iter().any(|node| file == device_file(*node));
            let mut machine = seen_in_cgroup(&resolved.scan.machine, allows);
            // This makes the plan write a mask, in case the kernel does not enforce the cgroup.
            machine.environment.set(amd::ROCR_VISIBLE_DEVICES, "");
            resolved.scan.machine = machine;
        }
        let outcome = pin_outcome.and(launch_env.add_plan(&resolved));
        launch_env.add_masked_gpus(&masked);

        let mut keeps_override = false;
        let wanted = launch_env.planned_env();
        for name in launch_env.names_to_unset() {
            match value_like_unset(&name, &wanted, &resolved) {
                Some(value) => launch_env.set(&name, value),
                None => keeps_override |= name == amd::OVERRIDE,
            }
        }
        let needs_hooks = keeps_override || resolved.plan.needs_hooks(&resolved.scan.machine);
        if resolved.rules.steers(Api::Hip) && needs_hooks {
            launch_env.preload(&installed_stub());
        }
        // In our cgroup the unit's own masks would name other GPUs, so they must never be restored.
        let set_by = if withheld.is_empty() { SetBy::Shell } else { SetBy::Job };
        Ok(Self { env: launch_env.into_diff(set_by), withheld, outcome })
    }
}

pub fn is_ollama(unit: &Unit) -> bool {
    let serves = |words: &[&str]| file_name(words[0]) == "ollama" && words[1] == "serve";
    unit.name.prefix() == "ollama" || unit.command().windows(2).any(serves)
}

/// Changes the plan so that each AMD GPU's place in the mask is its index without the mask, and
/// returns the render nodes that must be withheld for that.
///
/// ollama 0.30 validates each GPU with `ROCR_VISIBLE_DEVICES` set to its place in the masked list,
/// so under a mask that renumbers it tests another GPU, and drops this one.
fn avoid_renumbering(resolved: &mut Resolved, may_withhold: bool) -> Vec<RenderNode> {
    let (machine, masks) = (&resolved.scan.machine, &mut resolved.plan.amd);
    let (unsteered, all) = (AmdLists::unsteered(machine), amd::numbered(&machine.gpus));
    match ollamas_gpus(machine, &masks.hip, may_withhold) {
        Some(kept) if kept == unsteered.hip => *masks = unsteered,
        Some(kept) => {
            let renumbers = !addresses(&all).starts_with(&kept);
            let withheld = all.iter().filter(|gpu| renumbers && !kept.contains(&gpu.address));
            let withheld = withheld.filter_map(|gpu| gpu.render_node).collect();
            *masks = AmdLists { rocr: kept.clone(), opencl: kept.clone(), hip: kept };
            return withheld;
        }
        None if resolved.rules.is_pinned() => {
            output::tell("this unit cannot get a device cgroup, so ollama may drop the pinned GPU");
        }
        None => {
            output::tell(
                "this unit cannot get a device cgroup, so ollama's HIP keeps the hidden GPUs",
            );
            *masks = unsteered;
        }
    }
    Vec::new()
}

/// The AMD GPUs that ollama gets where the rules give HIP the `planned` ones. `None` if that would
/// take a device cgroup, and the unit cannot get one.
pub fn ollamas_gpus(
    machine: &Machine,
    planned: &[PciAddress],
    may_withhold: bool,
) -> Option<Vec<PciAddress>> {
    let (unsteered, all) =
        (AmdLists::unsteered(machine).hip, addresses(&amd::numbered(&machine.gpus)));
    let kept = Vec::from_iter(all.iter().copied().filter(|gpu| planned.contains(gpu)));
    if kept.len() == unsteered.len() {
        return Some(unsteered);
    }
    // A cgroup would also renumber the unit's own per-node overrides.
    let may_withhold =
        may_withhold && amd::overrides(&machine.environment).all(|own| own.0 == amd::OVERRIDE);
    (may_withhold || all.starts_with(&kept)).then_some(kept)
}

/// The machine as a process sees it in a device cgroup. `allows` takes a device file, and its
/// driver's names in `/proc/devices`.
fn seen_in_cgroup(machine: &Machine, allows: impl Fn(&Path, &[&str]) -> bool) -> Machine {
    let mut hardware = machine.hardware.clone();
    let is_withheld =
        |node: Option<RenderNode>| node.is_some_and(|node| !allows(&device_file(node), &["drm"]));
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
    machine.clone().with_hardware(hardware)
}

fn device_file(node: RenderNode) -> PathBuf {
    node.to_string().into()
}

/// Finds a value that has the effect of unsetting this variable in the `wanted` environment. An
/// environment file cannot unset one.
fn value_like_unset(name: &str, wanted: &Env, resolved: &Resolved) -> Option<String> {
    let machine = &resolved.scan.machine;
    let rocr_gpus = machine.rocr_gpus_in(wanted);
    let (all, hip_gpus) = (addresses(&rocr_gpus), amd::visible_to_hip(&rocr_gpus, wanted));
    match name {
        amd::ROCR_VISIBLE_DEVICES => Some(amd::rocr_mask_for(&all, &machine.gpus)),
        amd::GPU_DEVICE_ORDINAL => Some(amd::indexes_of(&all, &all)),
        nvidia::CUDA_VISIBLE_DEVICES if machine.has_nvidia_gpus() => {
            Some(nvidia::mask_for(&machine.with_env(wanted).cuda_gpus(&resolved.rules)?))
        }
        amd::HIP_VISIBLE_DEVICES | nvidia::CUDA_VISIBLE_DEVICES => {
            Some(amd::indexes_of(&addresses(&hip_gpus), &all))
        }
        amd::OVERRIDE => {
            let isa = hip_gpus.first()?.isa?;
            hip_gpus.iter().all(|gpu| gpu.isa == Some(isa)).then(|| isa.as_override())
        }
        _ if name.starts_with(amd::OVERRIDE) => {
            Some(wanted.get(amd::OVERRIDE).unwrap_or(amd::NO_OVERRIDE).into())
        }
        _ => None,
    }
}
