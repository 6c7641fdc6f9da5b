//! Intel's runtime, under Level Zero and OpenCL alike. We read its variable, and never set it.

use crate::gpu::{Gpu, PciAddress, Vendor};
use crate::sys::Env;
use crate::sys::text::decimal;

pub const ZE_AFFINITY_MASK: &str = "ZE_AFFINITY_MASK";
const ADDRESS_ORDER: &str = "ZE_ENABLE_PCI_ID_DEVICE_ORDER";

/// An empty mask hides nothing.
pub fn mask(environment: &Env) -> Option<&str> {
    environment.get(ZE_AFFINITY_MASK).filter(|mask| !mask.is_empty())
}

/// The GPUs that the mask names, if each is one device. `gpus` are in the default order, which puts
/// cards first, as the runtime does.
pub fn visible(gpus: &[Gpu], environment: &Env) -> Vec<PciAddress> {
    let intels =
        gpus.iter().filter(|gpu| gpu.vendor() == Some(Vendor::Intel) && gpu.is_available());
    let mut numbered: Vec<PciAddress> = intels.map(|gpu| gpu.address).collect();
    if environment.get(ADDRESS_ORDER) == Some("1") {
        numbered.sort();
    }
    let Some(mask) = mask(environment) else { return numbered };
    // An entry is a device, or `device.tile`. The mask does not reorder.
    let named: Vec<usize> =
        mask.split(',').filter_map(|entry| decimal(entry.split('.').next()?.trim())).collect();
    let places = (0..numbered.len()).filter(|place| named.contains(place));
    places.map(|place| numbered[place]).collect()
}
