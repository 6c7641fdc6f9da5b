//! Intel's runtime, under Level Zero and OpenCL alike. We read its visibility mask, and never set it.

use crate::gpu::{Gpu, PciAddress, Vendor};
use crate::sys::Env;
use crate::sys::text::decimal;

pub const ZE_AFFINITY_MASK: &str = "ZE_AFFINITY_MASK";
const ADDRESS_ORDER: &str = "ZE_ENABLE_PCI_ID_DEVICE_ORDER";

/// The value of `ZE_AFFINITY_MASK`, unless it is empty and so hides nothing.
pub fn mask(env: &Env) -> Option<&str> {
    env.get(ZE_AFFINITY_MASK).filter(|mask| !mask.is_empty())
}

/// The GPUs that the mask names, if each is one device. `gpus` are in the default order, which puts
/// cards first, as the runtime does.
pub fn visible(gpus: &[Gpu], env: &Env) -> Vec<PciAddress> {
    let intel_gpus =
        gpus.iter().filter(|gpu| gpu.vendor() == Some(Vendor::Intel) && gpu.is_available());
    let mut numbered: Vec<PciAddress> = intel_gpus.map(|gpu| gpu.address).collect();
    if env.get(ADDRESS_ORDER) == Some("1") {
        numbered.sort();
    }
    let Some(mask) = mask(env) else { return numbered };
    // An entry is a device, or `device.tile`. The mask does not reorder.
    let named: Vec<usize> =
        mask.split(',').filter_map(|entry| decimal(entry.split('.').next()?.trim())).collect();
    let indexes = (0..numbered.len()).filter(|index| named.contains(index));
    indexes.map(|index| numbered[index]).collect()
}
