//! The environment variables that a login exports.
//!
//! They reach programs, users and hosts that clsteer never sees, and last for days. So unless
//! `apis` is set, a login exports only what cannot change the meaning of anyone's own settings.
//! Where it lacks a property, it leaves the GPU visible.

use super::amd::{self, AmdLists};
use super::machine::Machine;
use super::plan::Plan;
use super::{env, graphics, nvidia};
use crate::config::{Api, Apis, Key, Rule, Rules};
use crate::gpu::{Compat, Gpu, Isa, Kind, Vendor};
use crate::sys::{Env, EnvDiff};

/// What a login exports.
#[derive(Default)]
pub struct Login {
    pub changes: EnvDiff,
    /// Why HIP does not get the GPUs that the rules give it.
    pub no_hip_mask: Option<NoMask>,
}

/// Why a login exports no visibility mask.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NoMask {
    /// Indexes in scripts, and those that ollama tests, would name other GPUs.
    WouldRenumber,
    /// A card that is plugged in later would not work.
    NoGpuLeft,
    /// `sbatch` would carry the mask to other machines.
    SubmitHost,
    /// The environment has a mask already.
    UsersOwnMask,
}

impl Login {
    /// Plans a login. `is_submit_host` says that this host can submit jobs to a scheduler.
    pub fn new(machine: &Machine, rules: &Rules, is_submit_host: bool) -> Self {
        let mut login = Self::default();
        if may_steer_hip_or_cuda(rules, &machine.environment) {
            login.steer_hip_and_cuda(machine, rules.clone(), is_submit_host);
        }
        if enables_vulkan_layer(rules, &machine.environment) {
            login.changes.set(graphics::ENABLE_LAYER, graphics::LAYER_ENABLED);
        }
        login
    }

    fn steer_hip_and_cuda(&mut self, machine: &Machine, mut rules: Rules, is_submit_host: bool) {
        let mut plan = Plan::new(machine, &rules, None);
        // An error in a pin must not leave the whole desktop without a GPU.
        if !rules.problems.is_empty() && plan.usable.is_empty() {
            (rules.merged.only, rules.lost_pin) = (None, None);
            plan = Plan::new(machine, &rules, None);
        }
        // The default order alone is no reason to change a whole desktop's environment.
        let has_rule = |gpu| {
            let properties = machine.properties_of(gpu);
            rules.isa_rule_for(&properties).is_some() || rules.skips_gpu(&properties).is_some()
        };
        if !(plan.has_effect || rules.is_pinned() || machine.gpus.iter().any(has_rule)) {
            return;
        }

        let is_ready = |vendor| {
            !machine.gpus.iter().any(|gpu| is_awaited(gpu, vendor, &plan, machine, &rules))
        };
        let mut apis = Apis::new();
        apis.extend(is_ready(Vendor::Amd).then_some(Api::Hip));
        apis.extend((is_ready(Vendor::Nvidia) && plan.cuda.is_some()).then_some(Api::Cuda));
        apis.retain(|&api| rules.steers(api));
        if rules.apis.is_some() {
            self.changes = plan.env(machine, &apis);
        } else if is_submit_host {
            let is_changed = plan.amd.hip != AmdLists::unsteered(machine).hip
                || !ruled_isas(&plan, machine, &rules).is_empty();
            self.no_hip_mask = is_changed.then_some(NoMask::SubmitHost);
        } else {
            if apis.contains(&Api::Hip) {
                self.mask_amd(&plan, machine, &rules);
                self.set_overrides(&plan, machine, &rules);
            }
            if apis.contains(&Api::Cuda) {
                self.mask_nvidia(&plan, machine);
            }
        }
    }

    /// Hides the last of AMD's GPUs from HIP, which leaves every other its index.
    fn mask_amd(&mut self, plan: &Plan, machine: &Machine, rules: &Rules) {
        let (unsteered, mut wanted) = (AmdLists::unsteered(machine).hip, plan.amd.hip.clone());
        // A login exempts no GPU from an override, so it must not hide another to make way for one.
        let exempt = wanted.iter().filter(|&&gpu| plan.rocr_changes.isa_at(gpu).is_some());
        if exempt.count() > ruled_isas(plan, machine, rules).len() {
            wanted = plan.amd.rocr.iter().copied().filter(|gpu| unsteered.contains(gpu)).collect();
        }
        let wanted = &wanted;
        if *wanted == unsteered {
            return;
        }
        let env = &machine.environment;
        let kept = &unsteered[..wanted.len()];
        let has_own_mask = env.has(amd::ROCR_VISIBLE_DEVICES) || amd::hip_mask_name(env).is_some();
        self.no_hip_mask = if has_own_mask {
            Some(NoMask::UsersOwnMask)
        } else if wanted.is_empty() {
            Some(NoMask::NoGpuLeft)
        } else if kept == unsteered || !kept.iter().all(|gpu| wanted.contains(gpu)) {
            Some(NoMask::WouldRenumber)
        } else {
            // HIP reads CUDA's variable too, and a program that sets either replaces ours.
            let has_nvidia = machine.gpus.iter().any(may_run_cuda);
            let name =
                if has_nvidia { amd::HIP_VISIBLE_DEVICES } else { nvidia::CUDA_VISIBLE_DEVICES };
            self.changes.set(name, amd::indexes_of(kept, &unsteered));
            let has_own_order = !rules.put_first().is_empty() || rules.pinned().len() > 1;
            (has_own_order && kept != wanted).then_some(NoMask::WouldRenumber)
        };
    }

    fn mask_nvidia(&mut self, plan: &Plan, machine: &Machine) {
        let gpus = plan.cuda.as_deref().unwrap_or_default();
        if !plan.changes_cuda || gpus.is_empty() {
            return;
        }
        self.changes.set(nvidia::CUDA_VISIBLE_DEVICES, nvidia::mask_for(gpus));
        // HIP would read that mask, and find none of its own GPUs in it.
        let has_hip_mask = self.changes.touches(amd::HIP_VISIBLE_DEVICES)
            || machine.environment.has(amd::HIP_VISIBLE_DEVICES);
        if !has_hip_mask && !plan.amd.hip.is_empty() {
            let unsteered = AmdLists::unsteered(machine);
            self.changes
                .set(amd::HIP_VISIBLE_DEVICES, amd::indexes_of(&unsteered.hip, &unsteered.rocr));
        }
    }

    /// Exports the ISAs that `override` rules choose.
    fn set_overrides(&mut self, plan: &Plan, machine: &Machine, rules: &Rules) {
        let ruled = ruled_isas(plan, machine, rules);
        let wanted = |gpu: &Gpu| match ruled.iter().find(|(other, _)| other.address == gpu.address)
        {
            Some(&(_, isa)) => isa,
            None => machine.asked_isa(gpu),
        };
        let is_old_runtime = !machine.reads_node_overrides();
        // ollama and ROCm before 6.3 read only the global override, and a wheel may bring such a
        // ROCm. So that must be safe for every card, and on an old system for every GPU.
        let needs_global = |gpu: &Gpu| is_old_runtime || gpu.kind != Kind::Integrated;
        let is_safe = |value: &Option<Isa>| {
            let allowed = plan.amd.hip.iter().filter_map(|&address| machine.gpu_at(address));
            allowed.filter(|gpu| needs_global(gpu)).all(|gpu| match (*value, gpu.isa) {
                _ if value.or(gpu.isa) == wanted(gpu).or(gpu.isa) => true,
                (Some(isa), Some(own)) => !is_old_runtime && isa.compat_with(own) != Compat::None,
                _ => false,
            })
        };
        let candidates = ruled.iter().filter(|(gpu, _)| needs_global(gpu));
        let global = candidates.map(|&(_, isa)| isa).find(is_safe);
        if let Some(value) = global {
            self.changes.set_or_unset(amd::OVERRIDE, value.map(Isa::as_override));
        }
        for gpu in amd::numbered(&machine.gpus) {
            let is_ruled = ruled.iter().any(|(other, _)| other.address == gpu.address);
            let must_resist_global = machine.node_override_for(gpu).is_none()
                && global.is_some_and(|value| value.or(gpu.isa) != wanted(gpu).or(gpu.isa));
            let number = amd::node_number(&machine.hardware, gpu.address);
            if let (Some(number), true) = (number, is_ruled || must_resist_global) {
                let value = amd::node_override_value(wanted(gpu));
                self.changes.set(&amd::node_override(number), value);
            }
        }
    }
}

/// HIP's GPUs whose ISA an `override` rule changes, each with that ISA, or `None` for its own.
///
/// A GPU that merely has an incompatible override keeps it here. It may stay visible to HIP, and
/// with a second ISA in its list HIP fails a launch on any GPU.
pub fn ruled_isas<'m>(
    plan: &Plan,
    machine: &'m Machine,
    rules: &Rules,
) -> Vec<(&'m Gpu, Option<Isa>)> {
    let gpus = plan.amd.hip.iter().filter_map(|&address| machine.gpu_at(address));
    let ruled = gpus.filter(|gpu| rules.isa_rule_for(&machine.properties_of(gpu)).is_some());
    ruled.filter_map(|gpu| Some((gpu, plan.rocr_changes.isa_at(gpu.address)?.given))).collect()
}

/// Whether the machine matters to a login under these rules.
pub fn may_steer_hip_or_cuda(rules: &Rules, env: &Env) -> bool {
    // Only OpenCL's drivers can say what an index names, and a login starts none.
    rules.concerns_gpus() && !rules.uses_indexes() && env::job_id(env).is_none()
}

/// Whether a login turns our Vulkan layer on. The layer reads the rules in each program.
pub fn enables_vulkan_layer(rules: &Rules, env: &Env) -> bool {
    graphics::needs_vulkan_layer(rules) && !rules.uses_indexes() && env::job_id(env).is_none()
}

/// Whether a login may export a mask for NVIDIA's GPUs, and so must ask for their UUIDs. That wakes
/// a sleeping GPU, before driver 590. By default a single GPU never gets a mask.
pub fn needs_nvidia_uuids(machine: &Machine, rules: &Rules) -> bool {
    let count = machine.gpus.iter().filter(|gpu| gpu.has_nvidia_driver()).count();
    if count < if rules.apis.is_some() { 1 } else { 2 } || !rules.steers(Api::Cuda) {
        return false;
    }
    let plan = Plan::new(machine, rules, None);
    let may_name_one = |rule: &Rule| {
        let matches = |gpu| rule.value.matches(&machine.properties_of(gpu));
        rule.value.may_have_nvidia_uuid() && !machine.gpus.iter().any(matches)
    };
    plan.needs_drivers
        || rules.needs_models()
        || (plan.changes_cuda && plan.cuda.is_none())
        || rules.selectors().iter().any(|(key, rule)| *key != Key::Rename && may_name_one(rule))
}

/// Whether CUDA has this GPU, or will once its kernel driver has started.
fn may_run_cuda(gpu: &Gpu) -> bool {
    gpu.has_nvidia_driver() || (gpu.vendor() == Some(Vendor::Nvidia) && gpu.kernel_driver.is_none())
}

/// Whether this vendor's mask, if we made it now, might lack a GPU that the rules will choose once
/// its kernel driver has started.
fn is_awaited(gpu: &Gpu, vendor: Vendor, plan: &Plan, machine: &Machine, rules: &Rules) -> bool {
    let has_started = match gpu.kernel_driver.as_deref() {
        Some("amdgpu") => gpu.kfd_node.is_some() || gpu.render_node.is_some(),
        driver => driver.is_some() || gpu.kfd_node.is_some() || !gpu.has_compute_vendor(),
    };
    if has_started {
        return false;
    }
    // A pin that matches nothing yet may be for this GPU, and would then close no other vendor's.
    if rules.is_pinned() && plan.usable.is_empty() {
        return true;
    }
    let mut usable = plan.usable.iter().filter_map(|&address| machine.gpu_at(address));
    let pins_another = rules.is_pinned() && usable.any(|other| other.vendor() == Some(vendor));
    let is_hidden = rules.hide.iter().any(|hide| hide.value.matches(&machine.properties_of(gpu)));
    gpu.vendor() == Some(vendor)
        && (plan.usable.contains(&gpu.address) || !(pins_another || is_hidden))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::{CARD, IGPU, NVIDIA, at, machine, rules, words};

    /// The exports, but for the one that enables the Vulkan layer.
    fn login(machine: &Machine, config: &str, is_submit_host: bool) -> (String, Option<NoMask>) {
        let login = Login::new(machine, &rules(&[config]), is_submit_host);
        (words(&login.changes).replace("CLSTEER_VULKAN=1", "").trim().into(), login.no_hip_mask)
    }

    #[test]
    fn the_default_order_alone_exports_nothing() {
        assert_eq!(login(&machine(&[IGPU, CARD], ""), "", false), (String::new(), None));
    }

    #[test]
    fn the_last_gpu_is_hidden_by_a_mask_that_a_program_can_replace() {
        let exports = |gpus| login(&machine(gpus, ""), "hide = 'igpu'", false).0;
        assert_eq!(exports(&[CARD, IGPU]), "CUDA_VISIBLE_DEVICES=0");
        assert_eq!(exports(&[CARD, IGPU, NVIDIA]), "HIP_VISIBLE_DEVICES=0");
    }

    #[test]
    fn no_mask_is_exported_that_could_change_anothers_settings() {
        for (gpus, variables, is_submit_host, reason) in [
            (&[IGPU, CARD][..], "", false, NoMask::WouldRenumber),
            (&[IGPU], "", false, NoMask::NoGpuLeft),
            (&[CARD, IGPU], "", true, NoMask::SubmitHost),
            (&[CARD, IGPU], "HIP_VISIBLE_DEVICES=0,1", false, NoMask::UsersOwnMask),
        ] {
            let login = login(&machine(gpus, variables), "hide = 'igpu'", is_submit_host);
            assert_eq!(login, (String::new(), Some(reason)));
        }
    }

    #[test]
    fn nvidias_uuids_are_read_only_for_a_rule_that_may_name_one_of_several_cards() {
        let mut machine = machine(&[CARD, NVIDIA], "");
        let needs = |machine: &Machine, id: &str| {
            needs_nvidia_uuids(machine, &rules(&[&format!("hide = 'GPU-{id}'")]))
        };
        let uuid = "42424242-4242-4242-4242-424242424242";
        assert!(!needs(&machine, uuid));
        let first = machine.gpu_at(at(NVIDIA)).unwrap().clone();
        machine.gpus.push(Gpu { address: at("c1:00.0"), ..first });
        assert!(needs(&machine, uuid));
        assert!(!needs(&machine, "0000000000000abc") && !needs(&machine, "1111aaaa2222bbbb"));
    }

    #[test]
    fn the_only_gpu_that_runs_the_overrides_code_stays_visible() {
        let machine = machine(&[CARD, IGPU], "HSA_OVERRIDE_GFX_VERSION=10.3.0");
        assert_eq!(login(&machine, "order = 'discrete'", false), (String::new(), None));
    }

    #[test]
    fn a_login_inside_a_job_exports_nothing() {
        let machine = machine(&[CARD, IGPU], "SLURM_JOB_ID=1");
        assert!(Login::new(&machine, &rules(&["hide = 'igpu'"]), false).changes.is_empty());
    }
}
