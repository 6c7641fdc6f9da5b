//! Which environment variables the drivers and loaders read, judging by their names.

use crate::config::{Api, Driver, Family};
use crate::policy::{amd, intel, nvidia};
use crate::sys::Env;

/// The dynamic linker's, which can bring a wrong library into any driver.
pub const LINKER: [&str; 2] = ["LD_LIBRARY_PATH", "LD_PRELOAD"];
/// The vendors' visibility masks.
pub const MASKS: [&str; 5] = [
    amd::ROCR_VISIBLE_DEVICES,
    amd::HIP_VISIBLE_DEVICES,
    amd::GPU_DEVICE_ORDINAL,
    nvidia::CUDA_VISIBLE_DEVICES,
    intel::ZE_AFFINITY_MASK,
];
const VULKAN_PREFIXES: [&str; 6] =
    ["VK_", "__VK_", "MESA_", "RADV_", "AMD_VULKAN", "DISABLE_LAYER_"];

/// The names in `env` that belong to an API's runtime, or else to an OpenCL driver's library.
pub fn read_by<'e>(api: Option<Api>, library: &str, env: &'e Env) -> Vec<&'e str> {
    let prefixes = match api {
        Some(Api::Hip) => prefixes(Family::Rocm),
        Some(Api::Cuda) => prefixes(Family::Nvidia),
        Some(_) => &VULKAN_PREFIXES,
        None => Driver::for_library(library).family.map_or(&[][..], prefixes),
    };
    env.untrusted().map(|(name, _)| name).filter(|name| has_prefix(name, prefixes)).collect()
}

/// Whether any driver, a loader or clsteer reads this environment variable.
pub fn concerns_gpus(name: &str) -> bool {
    Family::ALL.into_iter().any(|family| has_prefix(name, prefixes(family)))
        || has_prefix(name, &VULKAN_PREFIXES)
        || has_prefix(name, &["OCL_ICD_", "OPENCL_", "CLSTEER_"])
}

fn prefixes(family: Family) -> &'static [&'static str] {
    match family {
        Family::Amd | Family::Rocm | Family::AmdgpuPro => &["HSA", "ROC", "GPU_", "AMD_", "HIP_"],
        Family::Nvidia => &["CUDA_"],
        Family::Intel => &["ZE_", "NEO", "IGC_"],
        Family::Rusticl | Family::Clover => &["RUSTICL_", "MESA_", "CLOVER_", "AMD_DEBUG"],
        Family::Pocl => &["POCL_"],
        Family::Arm | Family::Oclgrind => &[],
    }
}

fn has_prefix(name: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}
