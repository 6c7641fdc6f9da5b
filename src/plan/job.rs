//! A scheduler's job, and the lists that Slurm's defaults set in it.

use super::environment::JOB_WITHOUT_GPU;
pub use super::environment::job_id as id;
use super::{cuda, exported, hip, rocr};
use crate::host::{Changes, Variables};
use crate::inventory::{Gpu, addresses};

/// Slurm sets one of these where it has granted GPUs or shares of one, whatever `gres.conf` says.
const SIGNS_OF_A_GRANT: [&str; 4] = [
    "SLURM_GPUS_ON_NODE",
    "SLURM_STEP_GPUS",
    "SLURM_SHARDS_ON_NODE",
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
];

/// For a task prolog: the changes that leave a task no GPU if Slurm has granted it none.
pub fn close_if_ungranted(environment: &Variables) -> Changes {
    let mut changes = Changes::default();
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
pub fn repeated_lists(environment: &Variables) -> Vec<&'static str> {
    let (Some(_), Some(list)) = (id(environment), environment.get(rocr::VISIBLE_DEVICES)) else {
        return Vec::new();
    };
    let repeats =
        |name: &&str| environment.get(name) == Some(list) && !exported::is_ours(name, environment);
    hip::INNER_LISTS.into_iter().filter(repeats).collect()
}

/// Whether OpenCL or HIP gets fewer GPUs than the repeated list names.
pub fn repetition_loses_gpus(gpus: &[Gpu], environment: &Variables) -> bool {
    let from_rocr = rocr::visible(gpus, environment);
    let is_read =
        |name: &&str| *name != cuda::VISIBLE_DEVICES || !environment.has(hip::VISIBLE_DEVICES);
    let loses = |name| rocr::filter(&from_rocr, environment.get(name)).len() < from_rocr.len();
    repeated_lists(environment).into_iter().filter(is_read).any(loses)
}

/// The changes after which a repeated list is applied once.
pub fn deliver_once(gpus: &[Gpu], environment: &Variables) -> Changes {
    let (mut changes, repeated) = (Changes::default(), repeated_lists(environment));
    if rocr::numbered(gpus).is_empty() {
        return changes;
    }
    for name in hip::inner_lists(gpus).filter(|name| repeated.contains(name)) {
        changes.unset(name);
    }
    // Ray refuses ROCR's variable without HIP's, and without its own HIP would read NVIDIA's.
    let cudas_stays =
        environment.has(cuda::VISIBLE_DEVICES) && !changes.touches(cuda::VISIBLE_DEVICES);
    let hip_repeats_it =
        hip::list_variable(environment).is_some_and(|name| repeated.contains(&name));
    if hip_repeats_it && (cudas_stays || environment.has(hip::VISIBLE_DEVICES)) {
        let granted = addresses(&rocr::visible(gpus, environment));
        changes.set(hip::VISIBLE_DEVICES, rocr::indexes_of(&granted, &granted));
    }
    changes
}
