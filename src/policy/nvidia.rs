//! NVIDIA's runtime, under CUDA and OpenCL alike.
//!
//! It numbers GPUs fastest first, by a measure of its own. So we name them only by UUID, and leave
//! it to the driver to say what an inherited index means.

use serde::{Deserialize, Serialize};

use crate::gpu::{PciAddress, Uuid};
use crate::sys::Env;

pub const CUDA_VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
const CUDA_DEVICE_ORDER: &str = "CUDA_DEVICE_ORDER";

/// A GPU or a MIG instance as CUDA lists it. This is a `[[cuda]]` of a machine file, so a stored
/// field may be added but never renamed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CudaGpu {
    pub address: PciAddress,
    pub uuid: Uuid,
    /// The inherited mask entry that names one MIG instance of the GPU. Its own UUID would name
    /// more.
    pub instance: Option<String>,
}

/// Whether the runtime numbers this many GPUs by their addresses.
pub fn is_in_address_order(count: usize, env: &Env) -> bool {
    count <= 1 || env.get(CUDA_DEVICE_ORDER) == Some("PCI_BUS_ID")
}

/// The GPUs that `CUDA_VISIBLE_DEVICES` picks, in its order; `None` if only the driver can tell.
/// `all` are in the order of their addresses.
pub fn visible(all: &[CudaGpu], env: &Env) -> Option<Vec<CudaGpu>> {
    let Some(mask) = env.get(CUDA_VISIBLE_DEVICES) else { return Some(all.to_vec()) };
    let mut visible = Vec::new();
    for entry in mask.split(',') {
        let named = if let Some(prefix) = entry.strip_prefix("GPU-") {
            with_uuid(prefix, all)
        } else if entry.is_empty() || entry == "-1" {
            None
        } else if is_in_address_order(all.len(), env) {
            all.get(entry.parse::<usize>().ok()?)
        } else {
            return None;
        };
        match named {
            // The driver then fails to start.
            Some(gpu) if visible.contains(gpu) => return Some(Vec::new()),
            Some(gpu) => visible.push(gpu.clone()),
            None => break,
        }
    }
    Some(visible)
}

fn with_uuid<'g>(prefix: &str, all: &'g [CudaGpu]) -> Option<&'g CudaGpu> {
    let has_uuid = |gpu: &&CudaGpu| gpu.uuid.to_string().starts_with(&prefix.to_lowercase());
    match all.iter().filter(has_uuid).collect::<Vec<_>>()[..] {
        [gpu] if !prefix.is_empty() => Some(gpu),
        _ => None,
    }
}

/// The entry for the driver's device of this number, if it names a MIG instance.
pub fn instance_at(number: usize, env: &Env) -> Option<String> {
    let entry = env.get(CUDA_VISIBLE_DEVICES)?.split(',').nth(number)?;
    entry.starts_with("MIG-").then(|| entry.to_owned())
}

/// The `CUDA_VISIBLE_DEVICES` for these GPUs.
pub fn mask_for(gpus: &[CudaGpu]) -> String {
    let entry = |gpu: &CudaGpu| gpu.instance.clone().unwrap_or(format!("GPU-{}", gpu.uuid));
    gpus.iter().map(entry).collect::<Vec<_>>().join(",")
}
