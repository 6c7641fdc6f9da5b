//! The variables that a plan depends on.

use std::collections::BTreeMap;

use crate::host::Variables;

/// What we have exported, as `exported.rs` records it.
pub const RECORD: &str = "CLSTEER_EXPORTED";

/// The id of a job that is known to have been granted no GPU. Slurm sets no list in such a job.
pub const JOB_WITHOUT_GPU: &str = "CLSTEER_JOB_WITHOUT_GPU";

/// How the names of the variables that change what drivers show start.
const DRIVERS_VARIABLES: [&str; 17] = [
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

/// `None` outside a job.
pub fn job_id(environment: &Variables) -> Option<&str> {
    JOB_IDS.iter().find_map(|name| environment.get(name).filter(|id| !id.is_empty()))
}

pub fn is_drivers_variable(name: &str) -> bool {
    DRIVERS_VARIABLES.iter().any(|start| name.starts_with(start))
}

/// Drivers obey these even in a privileged process, so we need them there too.
pub fn drivers_variables(variables: &Variables) -> Variables {
    let is_wanted = |name| {
        is_drivers_variable(name)
            || JOB_IDS.contains(&name)
            || [RECORD, JOB_WITHOUT_GPU].contains(&name)
    };
    let wanted = variables.untrusted().filter(|&(name, _)| is_wanted(name));
    let texts = wanted.map(|(name, value)| (name.to_owned(), value.to_string_lossy().into_owned()));
    texts.collect::<BTreeMap<_, _>>().into()
}
