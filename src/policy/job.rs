//! The GPUs that a job was given, by a scheduler's allocation or by a lease. The rules choose
//! within them, and none can widen them.
//!
//! It also repairs the visibility masks that Slurm's defaults set in a job.

use std::fmt;

use super::env::{JOB_WITHOUT_GPU, job_id};
use super::machine::Machine;
use super::{amd, env_journal, intel, nvidia};
use crate::config::{AssumeTrue, Properties, Rule, Rules};
use crate::gpu::{Gpu, PciAddress, Vendor, addresses};
use crate::sys::{Env, EnvDiff};

/// The limits of the job that this process is in. Both are `None` outside one.
#[derive(Clone, Debug, Default)]
pub struct JobLimits {
    pub lease: Option<Vec<Rule>>,
    pub allocation: Option<Allocation>,
}

/// The GPUs that a scheduler gave to a job.
#[derive(Clone, Debug, Default)]
pub struct Allocation {
    /// Each vendor's are in the order of its mask.
    pub gpus: Vec<PciAddress>,
    /// The visibility masks that name them.
    pub env: Vec<&'static str>,
}

/// Whether a GPU or a device is within the job's limits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JobStatus {
    Within,
    /// At this position in the allocation.
    AllocatedAt(usize),
    NotAllocated,
    NotLeased,
}

impl JobLimits {
    pub fn new(machine: &Machine, rules: &Rules) -> Self {
        let allocation = if rules.is_disabled { None } else { Allocation::for_job(machine, rules) };
        Self { lease: rules.lease.clone(), allocation }
    }

    pub fn status_of(&self, properties: &Properties) -> JobStatus {
        let Some(allocation) = &self.allocation else { return self.status_in_lease(properties) };
        let position = allocation.gpus.iter().position(|&gpu| Some(gpu) == properties.address);
        match (position, self.status_in_lease(properties)) {
            (Some(position), JobStatus::Within) => JobStatus::AllocatedAt(position),
            // An allocation says nothing about a CPU.
            (None, _) if properties.kind.is_gpu() => JobStatus::NotAllocated,
            (_, status) => status,
        }
    }

    /// The status of a device that is known to be allocated.
    pub fn status_in_lease(&self, properties: &Properties) -> JobStatus {
        match &self.lease {
            Some(lease)
                if !lease
                    .iter()
                    .any(|rule| rule.value.may_match(properties, AssumeTrue::WHOLE_GPU)) =>
            {
                JobStatus::NotLeased
            }
            _ => JobStatus::Within,
        }
    }
}

impl Allocation {
    /// Reads the allocation from the scheduler's masks. `None` outside a job, and in one that has
    /// no mask for any GPU of this machine.
    fn for_job(machine: &Machine, rules: &Rules) -> Option<Self> {
        let Machine { gpus, environment: env, .. } = machine;
        if env.get(JOB_WITHOUT_GPU) == Some(job_id(env)?) {
            return Some(Self { gpus: Vec::new(), env: vec![JOB_WITHOUT_GPU] });
        }
        let is_schedulers = |name: &&str| env_journal::was_set_before_us(name, env);
        let mut allocation = Self::default();

        // The outermost mask is the scheduler's. With the others a program chooses within that.
        let mut masks = [amd::ROCR_VISIBLE_DEVICES].into_iter().chain(amd::api_masks(gpus));
        if let Some(name) = masks.find(is_schedulers).filter(|_| !amd::numbered(gpus).is_empty()) {
            let api_mask = env.get(name).filter(|_| name != amd::ROCR_VISIBLE_DEVICES);
            allocation.add(name, addresses(&amd::apply_mask(&machine.rocr_gpus(), api_mask)));
        }
        if machine.has_nvidia_gpus() && is_schedulers(&nvidia::CUDA_VISIBLE_DEVICES) {
            let cuda_gpus = machine.cuda_gpus(rules).unwrap_or_default();
            allocation.add(
                nvidia::CUDA_VISIBLE_DEVICES,
                cuda_gpus.iter().map(|gpu| gpu.address).collect(),
            );
        }
        let has_intel_gpus = gpus.iter().any(|gpu| gpu.vendor() == Some(Vendor::Intel));
        if has_intel_gpus && intel::mask(env).is_some() {
            let by_kernel = || intel::visible(gpus, env);
            allocation
                .add(intel::ZE_AFFINITY_MASK, machine.intel.clone().unwrap_or_else(by_kernel));
        }
        (!allocation.env.is_empty()).then_some(allocation)
    }

    fn add(&mut self, variable: &'static str, gpus: Vec<PciAddress>) {
        self.env.push(variable);
        self.gpus.extend(gpus);
    }
}

impl fmt::Display for Allocation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const MAX_SHOWN: usize = 8;
        let addresses: Vec<String> = self.gpus.iter().map(PciAddress::to_string).collect();
        match addresses.len() {
            0 => f.write_str("no GPU")?,
            1..=MAX_SHOWN => f.write_str(&addresses.join(", "))?,
            count => write!(f, "{count} GPUs from {} on", addresses[0])?,
        }
        write!(f, ", by {}", self.env.join(" and "))
    }
}

/// Slurm sets one of these where it has allocated GPUs or shares of one, whatever `gres.conf` says.
const ALLOCATION_VARIABLES: [&str; 4] = [
    "SLURM_GPUS_ON_NODE",
    "SLURM_STEP_GPUS",
    "SLURM_SHARDS_ON_NODE",
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
];

/// For a task prolog: the changes that leave a task no GPU if Slurm has allocated it none.
pub fn deny_all_if_unallocated(env: &Env) -> EnvDiff {
    let mut changes = EnvDiff::default();
    let is_batch_with_gpus = env.has("SLURM_JOB_GPUS") && !env.has("SLURM_STEP_ID");
    let is_allocated = is_batch_with_gpus || ALLOCATION_VARIABLES.iter().any(|name| env.has(name));
    match env.get("SLURM_JOB_ID") {
        Some(id) if !is_allocated => changes.set(JOB_WITHOUT_GPU, id),
        _ if env.has(JOB_WITHOUT_GPU) => changes.unset(JOB_WITHOUT_GPU),
        _ => {}
    }
    changes
}

/// The masks that repeat `ROCR_VISIBLE_DEVICES`, as Slurm's defaults make them do. The runtime then
/// applies the mask twice: `1,2` leaves one GPU, and `2` leaves none.
pub fn repeated_masks(env: &Env) -> Vec<&'static str> {
    let (Some(_), Some(mask)) = (job_id(env), env.get(amd::ROCR_VISIBLE_DEVICES)) else {
        return Vec::new();
    };
    let repeats = |name: &&str| env.get(name) == Some(mask) && !env_journal::is_ours(name, env);
    amd::API_MASKS.into_iter().filter(repeats).collect()
}

/// Whether OpenCL or HIP gets fewer GPUs than the repeated mask names.
pub fn repetition_loses_gpus(gpus: &[Gpu], env: &Env) -> bool {
    let from_rocr = amd::visible_to_rocr(gpus, env);
    let is_read =
        |name: &&str| *name != nvidia::CUDA_VISIBLE_DEVICES || !env.has(amd::HIP_VISIBLE_DEVICES);
    let loses = |name| amd::apply_mask(&from_rocr, env.get(name)).len() < from_rocr.len();
    repeated_masks(env).into_iter().filter(is_read).any(loses)
}

/// The changes after which a repeated mask is applied once.
pub fn apply_masks_once(gpus: &[Gpu], env: &Env) -> EnvDiff {
    let (mut changes, repeated) = (EnvDiff::default(), repeated_masks(env));
    if amd::numbered(gpus).is_empty() {
        return changes;
    }
    for name in amd::api_masks(gpus).filter(|name| repeated.contains(name)) {
        changes.unset(name);
    }
    // Ray refuses ROCr's variable without HIP's, and without its own HIP would read NVIDIA's.
    let cuda_mask_stays =
        env.has(nvidia::CUDA_VISIBLE_DEVICES) && !changes.touches(nvidia::CUDA_VISIBLE_DEVICES);
    let hip_repeats_it = amd::hip_mask_name(env).is_some_and(|name| repeated.contains(&name));
    if hip_repeats_it && (cuda_mask_stays || env.has(amd::HIP_VISIBLE_DEVICES)) {
        let allocated = addresses(&amd::visible_to_rocr(gpus, env));
        changes.set(amd::HIP_VISIBLE_DEVICES, amd::indexes_of(&allocated, &allocated));
    }
    changes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::{CARD, IGPU, NVIDIA, at, env, machine, words};

    fn status(gpu: &str, variables: &str) -> JobStatus {
        let machine = machine(&[IGPU, CARD, NVIDIA], variables);
        let properties = machine.properties_of(machine.gpu_at(at(gpu)).unwrap());
        JobLimits::new(&machine, &Rules::default()).status_of(&properties)
    }

    #[test]
    fn a_mask_is_an_allocation_only_in_a_job_and_then_limits_every_vendor() {
        assert_eq!(status(IGPU, "ROCR_VISIBLE_DEVICES=1"), JobStatus::Within);
        let job = "SLURM_JOB_ID=7 ROCR_VISIBLE_DEVICES=1";
        assert_eq!(status(CARD, job), JobStatus::AllocatedAt(0));
        assert_eq!(status(IGPU, job), JobStatus::NotAllocated);
        assert_eq!(status(NVIDIA, job), JobStatus::NotAllocated);
    }

    #[test]
    fn a_job_with_no_mask_has_no_gpu_only_if_the_prolog_marked_that_very_job() {
        assert_eq!(
            words(&deny_all_if_unallocated(&env("SLURM_JOB_ID=7"))),
            "CLSTEER_JOB_WITHOUT_GPU=7"
        );
        assert!(deny_all_if_unallocated(&env("SLURM_JOB_ID=7 SLURM_GPUS_ON_NODE=1")).is_empty());
        assert_eq!(
            status(CARD, "SLURM_JOB_ID=7 CLSTEER_JOB_WITHOUT_GPU=7"),
            JobStatus::NotAllocated
        );
        assert_eq!(status(CARD, "SLURM_JOB_ID=8 CLSTEER_JOB_WITHOUT_GPU=7"), JobStatus::Within);
    }

    #[test]
    fn a_mask_that_slurm_repeats_is_applied_once() {
        let job =
            "SLURM_JOB_ID=7 ROCR_VISIBLE_DEVICES=1 GPU_DEVICE_ORDINAL=1 CUDA_VISIBLE_DEVICES=1";
        let (gpus, env) = (machine(&[IGPU, CARD], "").gpus, env(job));
        assert!(repetition_loses_gpus(&gpus, &env));
        let changes = apply_masks_once(&gpus, &env);
        assert_eq!(words(&changes), "-CUDA_VISIBLE_DEVICES -GPU_DEVICE_ORDINAL");
        assert!(!repetition_loses_gpus(&gpus, &env.with(&changes)));
    }
}
