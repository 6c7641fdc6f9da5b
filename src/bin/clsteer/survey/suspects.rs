//! The variables that can spoil a driver's start.

use clsteer::config::{Driver, Family};
use clsteer::host::Variables;
use clsteer::plan::{cuda, level_zero, rocr};

/// These can bring a wrong library into any driver.
pub const OF_LINKER: [&str; 2] = ["LD_LIBRARY_PATH", "LD_PRELOAD"];
/// Each chooses among a vendor's GPUs.
pub const LISTS: [&str; 4] = [
    rocr::VISIBLE_DEVICES,
    rocr::OPENCL_VISIBLE_DEVICES,
    cuda::VISIBLE_DEVICES,
    level_zero::AFFINITY_MASK,
];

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

fn is_of(family: Family, name: &str) -> bool {
    starts(family).iter().any(|start| name.starts_with(start))
}

/// The names of those that are set.
pub fn of_driver<'v>(driver: &Driver, variables: &'v Variables) -> Vec<&'v str> {
    let names = variables.untrusted().map(|(name, _)| name);
    names.filter(|name| driver.family.is_some_and(|family| is_of(family, name))).collect()
}

/// Whether a driver, a loader or clsteer reads it.
pub fn concerns_opencl(name: &str) -> bool {
    Family::ALL.into_iter().any(|family| is_of(family, name))
        || ["OCL_ICD_", "OPENCL_", "CLSTEER_"].iter().any(|start| name.starts_with(start))
}
