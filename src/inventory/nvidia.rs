//! What NVIDIA's kernel driver says in `/proc/driver/nvidia`.

use super::hardware::{Access, NvidiaGpu};
use super::ids::PciAddress;
use super::sysfs::{SystemRoot, attribute, entries_named};
use crate::host::text::decimal;

pub(super) fn read(root: &SystemRoot) -> Vec<NvidiaGpu> {
    let mut gpus = Vec::new();
    for (address, directory) in entries_named(&root.locate("/proc/driver/nvidia/gpus")) {
        let mut gpu =
            parse(address, &attribute(&directory.join("information")).unwrap_or_default());
        gpu.access = gpu.minor.and_then(|minor| root.access(&format!("/dev/nvidia{minor}")));
        // The first CUDA program creates the file, unless this is a container's or a sandbox's
        // `/dev`, which lacks `kmsg` too.
        gpu.access
            .take_if(|access| *access == Access::Missing && root.locate("/dev/kmsg").exists());
        gpus.push(gpu);
    }
    gpus
}

/// Takes lines such as `Model: <tab> NVIDIA H200`. Until the GPU has first been started, its model
/// is `Unknown` and its UUID is all question marks.
pub fn parse(address: PciAddress, information: &str) -> NvidiaGpu {
    let value = |key: &str| {
        information.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim()))
    };
    NvidiaGpu {
        address,
        model: value("Model").filter(|model| !matches!(*model, "" | "Unknown")).map(str::to_owned),
        uuid: value("GPU UUID").and_then(|uuid| uuid.strip_prefix("GPU-")?.parse().ok()),
        minor: value("Device Minor").and_then(decimal),
        access: None,
    }
}
