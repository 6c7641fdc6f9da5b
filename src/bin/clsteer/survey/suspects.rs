//! The variables that can spoil a driver's start.

use clsteer::config::{Api, Driver, Family};
use clsteer::host::Variables;
use clsteer::plan::{cuda, hip, level_zero, rocr};

/// These can bring a wrong library into any driver.
pub const OF_LINKER: [&str; 2] = ["LD_LIBRARY_PATH", "LD_PRELOAD"];
/// Each chooses among a vendor's GPUs.
pub const LISTS: [&str; 5] = [
    rocr::VISIBLE_DEVICES,
    hip::VISIBLE_DEVICES,
    rocr::OPENCL_VISIBLE_DEVICES,
    cuda::VISIBLE_DEVICES,
    level_zero::AFFINITY_MASK,
];

/// How the names start that Vulkan's loader and drivers read.
const OF_VULKAN: [&str; 6] = ["VK_", "__VK_", "MESA_", "RADV_", "AMD_VULKAN", "DISABLE_LAYER_"];

/// How the names of a driver's own variables start.
fn starts(family: Family) -> &'static [&'static str] {
    match family {
        Family::Amd | Family::Rocm | Family::AmdgpuPro => &["HSA", "ROC", "GPU_", "AMD_", "HIP_"],
        Family::Nvidia => &["CUDA_"],
        Family::Intel => &["ZE_", "NEO", "IGC_"],
        Family::Rusticl | Family::Clover => &["RUSTICL_", "MESA_", "CLOVER_", "AMD_DEBUG"],
        Family::Pocl => &["POCL_"],
        Family::Arm | Family::Oclgrind => &[],
    }
}

fn has_start(name: &str, starts: &[&str]) -> bool {
    starts.iter().any(|start| name.starts_with(start))
}

/// The names of those that are set.
pub fn of_library<'v>(api: Option<Api>, library: &str, variables: &'v Variables) -> Vec<&'v str> {
    let starts = match api {
        Some(Api::Hip) => starts(Family::Rocm),
        Some(Api::Cuda) => starts(Family::Nvidia),
        Some(_) => &OF_VULKAN,
        None => Driver::of_library(library).family.map_or(&[][..], starts),
    };
    variables.untrusted().map(|(name, _)| name).filter(|name| has_start(name, starts)).collect()
}

/// Whether a driver, a loader or clsteer reads it.
pub fn concerns_gpus(name: &str) -> bool {
    Family::ALL.into_iter().any(|family| has_start(name, starts(family)))
        || has_start(name, &OF_VULKAN)
        || has_start(name, &["OCL_ICD_", "OPENCL_", "CLSTEER_"])
}
