//! The environment variables that a plan depends on, and those that tell the vendors' runtimes a
//! plan. `run`, `env` and logins only deliver them.

use std::collections::BTreeMap;

use super::amd::{self, AmdLists};
use super::machine::Machine;
use super::plan::Plan;
use super::{graphics, nvidia};
use crate::config::{Api, Apis};
use crate::gpu::{Gpu, Isa, Kind, PciAddress};
use crate::sys::{Env, EnvDiff};

/// The environment variable that holds the [journal](super::env_journal) of what we have exported.
pub const RECORD: &str = "CLSTEER_EXPORTED";

/// Holds the id of a job that is known to have been allocated no GPU. Slurm sets no mask in such a
/// job.
pub const JOB_WITHOUT_GPU: &str = "CLSTEER_JOB_WITHOUT_GPU";

/// The prefixes of the environment variables that change what drivers show.
const DRIVER_VARIABLE_PREFIXES: [&str; 17] = [
    "HSA_OVERRIDE_GFX_VERSION",
    "ROCR_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "GPU_ENABLE_WGP_MODE",
    "HIP_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "ZE_AFFINITY_MASK",
    "ZE_ENABLE_PCI_ID_DEVICE_ORDER",
    "RUSTICL_ENABLE",
    "CLSTEER_VULKAN",
    "DRI_PRIME",
    "MESA_VK_DEVICE_SELECT",
    "VK_LOADER_DEVICE_SELECT",
    "__NV_PRIME_RENDER_OFFLOAD",
    "__GLX_VENDOR_LIBRARY_NAME",
    "__VK_LAYER_NV_optimus",
];

/// A scheduler sets one of these in each of its jobs.
const JOB_IDS: [&str; 3] = ["SLURM_JOB_ID", "FLUX_JOB_ID", "PBS_JOBID"];

impl Plan {
    /// The environment variables that give `apis` this plan. An API that would get its plan anyway
    /// gets no variable. Where CUDA's GPUs are to be chosen but are not known, it gets no GPU.
    pub fn env(&self, machine: &Machine, apis: &Apis) -> EnvDiff {
        let mut changes = EnvDiff::default();
        if apis.contains(&Api::Cuda) && self.changes_cuda {
            let gpus = self.cuda.as_deref().unwrap_or_default();
            changes.set(nvidia::CUDA_VISIBLE_DEVICES, nvidia::mask_for(gpus));
        }
        let unsteered = AmdLists::unsteered(machine);
        let changes_amd = self.amd.hip != unsteered.hip || self.hides_from_rocr(&unsteered);
        if apis.contains(&Api::Hip) && changes_amd {
            self.set_amd_masks(machine, &mut changes);
        } else if changes.touches(nvidia::CUDA_VISIBLE_DEVICES) && !unsteered.rocr.is_empty() {
            // HIP would read CUDA's variable, and find no GPU of its own in it. An inherited one is
            // not copied, as Ray and PyTorch would count NVIDIA's entries as AMD's GPUs.
            let indexes = amd::indexes_of(&unsteered.hip, &unsteered.rocr);
            let own = machine.environment.get(amd::HIP_VISIBLE_DEVICES);
            changes.set(amd::HIP_VISIBLE_DEVICES, own.unwrap_or(&indexes));
        }
        if apis.contains(&Api::Hip) {
            self.set_overrides(machine, &mut changes);
        }
        if apis.contains(&Api::Vulkan) && self.needs_vulkan_layer {
            changes.set(graphics::ENABLE_LAYER, graphics::LAYER_ENABLED);
        }
        let preferred = self.graphics.and_then(|address| machine.gpu_at(address));
        if let (Some(gpu), true) = (preferred, apis.iter().any(|api| api.is_graphics())) {
            graphics::prefer(gpu, &machine.gpus, apis, &mut changes);
        }
        changes
    }

    /// Whether HIP gets this plan only with our hooks inside AMD's runtime. No variable keeps that
    /// off a GPU, or gives two GPUs different ISAs before ROCm 6.3.
    pub fn needs_hooks(&self, machine: &Machine) -> bool {
        let skips = !self.rocr_changes.skipped.is_empty() && !self.amd.hip.is_empty();
        skips || (self.needs_node_overrides(machine) && !machine.reads_node_overrides())
    }

    /// Whether no value of the global override serves all of HIP's GPUs.
    pub fn needs_node_overrides(&self, machine: &Machine) -> bool {
        self.changes_hip_isas() && self.global_override(machine).is_none()
    }

    fn hides_from_rocr(&self, unsteered: &AmdLists) -> bool {
        unsteered.opencl.iter().any(|gpu| !self.amd.opencl.contains(gpu))
    }

    fn set_amd_masks(&self, machine: &Machine, changes: &mut EnvDiff) {
        let (AmdLists { rocr: all, opencl, hip }, env) = (&self.amd, &machine.environment);
        changes.set(amd::ROCR_VISIBLE_DEVICES, amd::rocr_mask_for(all, &machine.gpus));
        if env.has(amd::GPU_DEVICE_ORDINAL) {
            changes.set(amd::GPU_DEVICE_ORDINAL, amd::indexes_of(opencl, all));
        }
        // Ray and PyTorch need HIP's variable. But it beats CUDA's, with which many scripts hand
        // one of several GPUs to each worker, so there it stays unset if it can.
        let needs_hip_mask = hip != all
            || all.len() <= 1
            || amd::hip_mask_name(env).is_some()
            || changes.touches(nvidia::CUDA_VISIBLE_DEVICES);
        if !needs_hip_mask {
            return;
        }
        let indexes = amd::indexes_of(hip, all);
        // vLLM refuses to start if the two differ.
        if env.has(nvidia::CUDA_VISIBLE_DEVICES) && !machine.has_nvidia_gpus() {
            changes.set(nvidia::CUDA_VISIBLE_DEVICES, &indexes);
        }
        changes.set(amd::HIP_VISIBLE_DEVICES, indexes);
    }

    fn changes_hip_isas(&self) -> bool {
        self.amd.hip.iter().any(|&gpu| self.rocr_changes.isa_at(gpu).is_some())
    }

    /// The value that gives each of HIP's GPUs its ISA, where the inner `None` is no override.
    fn global_override(&self, machine: &Machine) -> Option<Option<Isa>> {
        let gpus = gpus_at(&self.amd.hip, machine);
        let wanted = |gpu: &Gpu| self.rocr_changes.isa_of(gpu, machine);
        let serves_all =
            |value: &Option<Isa>| gpus.iter().all(|gpu| value.or(gpu.isa) == wanted(gpu));
        [gpus.first().and_then(|gpu| wanted(gpu)), None].into_iter().find(serves_all)
    }

    /// The ISA that a rule gives HIP's cards, where per-node overrides can keep that from its iGPUs.
    fn override_for_cards(&self, machine: &Machine) -> Option<Isa> {
        let mut cards = gpus_at(&self.amd.hip, machine);
        cards.retain(|gpu| gpu.kind != Kind::Integrated);
        let isa = self.rocr_changes.isa_at(cards.first()?.address)?.given?;
        let serves_all =
            cards.iter().all(|gpu| self.rocr_changes.isa_of(gpu, machine) == Some(isa));
        (serves_all && machine.reads_node_overrides()).then_some(isa)
    }

    /// Sets the ISA overrides. It sets the global one too where one value serves, or serves every
    /// card, as older runtimes and ollama read only that.
    fn set_overrides(&self, machine: &Machine, changes: &mut EnvDiff) {
        let global = self.global_override(machine).filter(|_| self.changes_hip_isas());
        let global = global.or(self.override_for_cards(machine).map(Some));
        if let Some(value) = global {
            changes.set_or_unset(amd::OVERRIDE, value.map(Isa::as_override));
        }
        for gpu in gpus_at(&self.amd.rocr, machine) {
            let wanted = self.rocr_changes.isa_of(gpu, machine);
            let given = match self.rocr_changes.isa_at(gpu.address) {
                Some(change) => change.given,
                // The global override is not meant for it.
                None if global.is_some_and(|value| value.or(gpu.isa) != wanted) => {
                    machine.asked_isa(gpu)
                }
                None => continue,
            };
            if let Some(number) = amd::node_number(&machine.hardware, gpu.address) {
                changes.set(&amd::node_override(number), amd::node_override_value(given));
            }
        }
    }
}

/// The id of the scheduler's job; `None` outside one.
pub fn job_id(env: &Env) -> Option<&str> {
    JOB_IDS.iter().find_map(|name| env.get(name).filter(|id| !id.is_empty()))
}

pub fn is_driver_variable(name: &str) -> bool {
    DRIVER_VARIABLE_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// Keeps the environment variables that a plan depends on. Drivers obey them even in a privileged
/// process, so we need them there too.
pub fn driver_env(env: &Env) -> Env {
    let is_wanted = |name| {
        is_driver_variable(name)
            || JOB_IDS.contains(&name)
            || [RECORD, JOB_WITHOUT_GPU].contains(&name)
    };
    let wanted = env.untrusted().filter(|&(name, _)| is_wanted(name));
    let texts = wanted.map(|(name, value)| (name.to_owned(), value.to_string_lossy().into_owned()));
    texts.collect::<BTreeMap<_, _>>().into()
}

fn gpus_at<'m>(addresses: &[PciAddress], machine: &'m Machine) -> Vec<&'m Gpu> {
    addresses.iter().filter_map(|&address| machine.gpu_at(address)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::{CARD, IGPU, NVIDIA, machine, rules, words};

    fn exports(gpus: &[&str], config: &str) -> String {
        let machine = machine(gpus, "");
        let plan = Plan::new(&machine, &rules(&[config]), None);
        words(&plan.env(&machine, &[Api::Hip, Api::Cuda].into()))
    }

    #[test]
    fn an_api_that_gets_its_plan_anyway_gets_no_variable() {
        assert_eq!(exports(&[CARD, IGPU, NVIDIA], ""), "");
    }

    #[test]
    fn a_single_gpu_gets_hips_mask_too() {
        let expected = "HIP_VISIBLE_DEVICES=0 ROCR_VISIBLE_DEVICES=GPU-0000000000000abc";
        assert_eq!(exports(&[IGPU, CARD], "hide = 'igpu'"), expected);
    }

    #[test]
    fn a_cards_isa_is_the_global_override_beside_an_igpu_too() {
        let expected = "HSA_OVERRIDE_GFX_VERSION=11.0.2 HSA_OVERRIDE_GFX_VERSION_1=11.0.2 \
                        HSA_OVERRIDE_GFX_VERSION_2=0.0.0";
        assert_eq!(exports(&[CARD, IGPU], "override = 'discrete as gfx1102'"), expected);
    }

    #[test]
    fn a_mask_for_cuda_does_not_take_hips_gpus() {
        let expected = "CUDA_VISIBLE_DEVICES= HIP_VISIBLE_DEVICES=0";
        assert_eq!(exports(&[CARD, NVIDIA], "hide = 'vendor=nvidia'"), expected);
    }
}
