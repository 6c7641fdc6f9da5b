//! The GPUs that a job was given. The rules choose within them, and none can widen them.

use std::fmt;

use super::env::{self, JOB_WITHOUT_GPU, job_id as id};
use super::machine::Machine;
use super::{amd, env_journal, intel, nvidia};
use crate::config::{AssumeTrue, Properties, Rule, Rules};
use crate::gpu::{Gpu, PciAddress, Vendor, addresses};
use crate::sys::{Env, EnvDiff};

#[derive(Clone, Debug, Default)]
pub struct JobLimits {
    pub lease: Option<Vec<Rule>>,
    pub allocation: Option<Allocation>,
}

/// The GPUs that a scheduler gave to a job.
#[derive(Clone, Debug, Default)]
pub struct Allocation {
    /// Each vendor's are in the order of its variable.
    pub gpus: Vec<PciAddress>,
    /// The vendors' variables that name them.
    pub env: Vec<&'static str>,
}

/// Where a GPU or a device stands to the bound.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JobStatus {
    Within,
    /// At this position in the grant.
    AllocatedAt(usize),
    NotAllocated,
    NotLeased,
}

impl JobLimits {
    pub fn new(machine: &Machine, rules: &Rules) -> Self {
        let allocation = if rules.is_disabled { None } else { Allocation::of_job(machine, rules) };
        Self { lease: rules.lease.clone(), allocation }
    }

    pub fn status_of(&self, properties: &Properties) -> JobStatus {
        let Some(allocation) = &self.allocation else { return self.status_in_lease(properties) };
        let position = allocation.gpus.iter().position(|&gpu| Some(gpu) == properties.address);
        match (position, self.status_in_lease(properties)) {
            (Some(position), JobStatus::Within) => JobStatus::AllocatedAt(position),
            // A grant says nothing about a CPU.
            (None, _) if properties.kind.is_gpu() => JobStatus::NotAllocated,
            (_, place) => place,
        }
    }

    /// For a device that is known to be granted.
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
    /// `None` outside a job, and in one that has no variable for any GPU of this machine.
    fn of_job(machine: &Machine, rules: &Rules) -> Option<Self> {
        let Machine { gpus, environment, .. } = machine;
        if environment.get(JOB_WITHOUT_GPU) == Some(env::job_id(environment)?) {
            return Some(Self { gpus: Vec::new(), env: vec![JOB_WITHOUT_GPU] });
        }
        let is_schedulers = |name: &&str| env_journal::was_set_before_us(name, environment);
        let mut allocation = Self::default();

        // The outermost list is the scheduler's. With the others a program chooses within that.
        let mut lists = [amd::ROCR_VISIBLE_DEVICES].into_iter().chain(amd::api_masks(gpus));
        if let Some(name) = lists.find(is_schedulers).filter(|_| !amd::numbered(gpus).is_empty()) {
            let inner_list = environment.get(name).filter(|_| name != amd::ROCR_VISIBLE_DEVICES);
            allocation.add(name, addresses(&amd::apply_mask(&machine.rocr_gpus(), inner_list)));
        }
        if machine.has_nvidia_gpus() && is_schedulers(&nvidia::CUDA_VISIBLE_DEVICES) {
            let of_cuda = machine.cuda_gpus(rules).unwrap_or_default();
            allocation
                .add(nvidia::CUDA_VISIBLE_DEVICES, of_cuda.iter().map(|gpu| gpu.address).collect());
        }
        let has_intels = gpus.iter().any(|gpu| gpu.vendor() == Some(Vendor::Intel));
        if has_intels && intel::mask(environment).is_some() {
            let by_kernel = || intel::visible(gpus, environment);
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

// A scheduler's job, and the lists that Slurm's defaults set in it.

/// Slurm sets one of these where it has granted GPUs or shares of one, whatever `gres.conf` says.
const SIGNS_OF_A_GRANT: [&str; 4] = [
    "SLURM_GPUS_ON_NODE",
    "SLURM_STEP_GPUS",
    "SLURM_SHARDS_ON_NODE",
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
];

/// For a task prolog: the changes that leave a task no GPU if Slurm has granted it none.
pub fn deny_all_if_unallocated(environment: &Env) -> EnvDiff {
    let mut changes = EnvDiff::default();
    let is_batch_with_gpus = environment.has("SLURM_JOB_GPUS") && !environment.has("SLURM_STEP_ID");
    let is_granted =
        is_batch_with_gpus || SIGNS_OF_A_GRANT.iter().any(|name| environment.has(name));
    match environment.get("SLURM_JOB_ID") {
        Some(id) if !is_granted => changes.set(JOB_WITHOUT_GPU, id),
        _ if environment.has(JOB_WITHOUT_GPU) => changes.unset(JOB_WITHOUT_GPU),
        _ => {}
    }
    changes
}

/// The variables that repeat ROCR's list, as Slurm's defaults make them do. The runtime then applies
/// the list twice: `1,2` leaves one GPU, and `2` leaves none.
pub fn repeated_masks(environment: &Env) -> Vec<&'static str> {
    let (Some(_), Some(list)) = (id(environment), environment.get(amd::ROCR_VISIBLE_DEVICES))
    else {
        return Vec::new();
    };
    let repeats = |name: &&str| {
        environment.get(name) == Some(list) && !env_journal::is_ours(name, environment)
    };
    amd::API_MASKS.into_iter().filter(repeats).collect()
}

/// Whether OpenCL or HIP gets fewer GPUs than the repeated list names.
pub fn repetition_loses_gpus(gpus: &[Gpu], environment: &Env) -> bool {
    let from_rocr = amd::visible_to_rocr(gpus, environment);
    let is_read = |name: &&str| {
        *name != nvidia::CUDA_VISIBLE_DEVICES || !environment.has(amd::HIP_VISIBLE_DEVICES)
    };
    let loses = |name| amd::apply_mask(&from_rocr, environment.get(name)).len() < from_rocr.len();
    repeated_masks(environment).into_iter().filter(is_read).any(loses)
}

/// The changes after which a repeated list is applied once.
pub fn apply_masks_once(gpus: &[Gpu], environment: &Env) -> EnvDiff {
    let (mut changes, repeated) = (EnvDiff::default(), repeated_masks(environment));
    if amd::numbered(gpus).is_empty() {
        return changes;
    }
    for name in amd::api_masks(gpus).filter(|name| repeated.contains(name)) {
        changes.unset(name);
    }
    // Ray refuses ROCR's variable without HIP's, and without its own HIP would read NVIDIA's.
    let cudas_stays = environment.has(nvidia::CUDA_VISIBLE_DEVICES)
        && !changes.touches(nvidia::CUDA_VISIBLE_DEVICES);
    let hip_repeats_it =
        amd::hip_mask_name(environment).is_some_and(|name| repeated.contains(&name));
    if hip_repeats_it && (cudas_stays || environment.has(amd::HIP_VISIBLE_DEVICES)) {
        let granted = addresses(&amd::visible_to_rocr(gpus, environment));
        changes.set(amd::HIP_VISIBLE_DEVICES, amd::indexes_of(&granted, &granted));
    }
    changes
}
