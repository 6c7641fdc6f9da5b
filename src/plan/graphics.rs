//! The variables that put one GPU first in OpenGL, and in Vulkan where our layer does not reach.

use super::exported;
use crate::config::{Api, Apis};
use crate::host::{Changes, Variables};
use crate::inventory::{Gpu, PciAddress};

pub const MESA_GPU: &str = "DRI_PRIME";
const MESA_VULKAN_GPU: &str = "MESA_VK_DEVICE_SELECT";
const NVIDIA_OFFLOAD: &str = "__NV_PRIME_RENDER_OFFLOAD";
const GLX_VENDOR: &str = "__GLX_VENDOR_LIBRARY_NAME";
const NVIDIA_LAYER: &str = "__VK_LAYER_NV_optimus";

/// With any of these, the user has chosen a GPU already.
const CHOICES: [&str; 6] = [
    MESA_GPU,
    NVIDIA_OFFLOAD,
    GLX_VENDOR,
    NVIDIA_LAYER,
    MESA_VULKAN_GPU,
    "VK_LOADER_DEVICE_SELECT",
];

/// AMD's Instinct chips from the MI100 on have no graphics engine.
const COMPUTE_ONLY: [&str; 4] = ["gfx908", "gfx90a", "gfx94", "gfx95"];

pub fn users_choice(environment: &Variables) -> Option<&'static str> {
    let is_set = |name: &str| environment.text(name).is_some();
    CHOICES.into_iter().find(|name| is_set(name) && !exported::is_ours(name, environment))
}

pub fn can_render(gpu: &Gpu) -> bool {
    let isa = gpu.isa.map(|isa| isa.to_string()).unwrap_or_default();
    !COMPUTE_ONLY.iter().any(|start| isa.starts_with(start))
}

/// We presume a driver for each GPU that can draw.
pub(super) fn has_vulkan(gpu: &Gpu) -> bool {
    gpu.is_ours() && can_render(gpu)
}

/// udev's name for the card. A final `!` would hide the others from Vulkan, but spoil it for OpenGL.
pub fn mesa_name(address: PciAddress) -> String {
    format!("pci-{address}").replace([':', '.'], "_")
}

pub(super) fn prefer(gpu: &Gpu, all: &[Gpu], apis: &Apis, changes: &mut Changes) {
    if gpu.is_nvidias_own() {
        changes.set(NVIDIA_OFFLOAD, "1");
        if apis.contains(&Api::OpenGl) {
            changes.set(GLX_VENDOR, "nvidia");
        }
        return;
    }
    changes.set(MESA_GPU, mesa_name(gpu.address));
    // Vulkan 1.0 programs get nothing of the address, and Mesa 22.3 takes any GPU but that one. The
    // PCI id beats it and works for both, but cannot tell twins apart.
    let has_twin = all.iter().filter(|other| other.pci_id == gpu.pci_id).count() > 1;
    if let (Some(id), false) = (gpu.pci_id, has_twin) {
        changes.set(MESA_VULKAN_GPU, id.to_string());
    }
}
