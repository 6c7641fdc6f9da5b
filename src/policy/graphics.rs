//! Vulkan and OpenGL.
//!
//! The vendors' environment variables put one GPU first in OpenGL, and in Vulkan where our layer is
//! not loaded. None of them can hide an arbitrary subset of Vulkan's physical devices, so our layer
//! does that.

use super::job::JobLimits;
use super::machine::Machine;
use super::select::{Candidate, RuntimeIndex, Selection, decide};
use super::{env, env_journal};
use crate::config::{Api, Apis, Properties, Rules};
use crate::gpu::{Detail, Gpu, Kind, PciAddress, PciId, Uuid, Vendor};
use crate::sys::{Env, EnvDiff};

/// The environment variable that makes the loader load our layer. The manifest names it, with the
/// one value [`LAYER_ENABLED`].
pub const ENABLE_LAYER: &str = "CLSTEER_VULKAN";

pub const LAYER_ENABLED: &str = "1";

pub const MESA_GPU: &str = "DRI_PRIME";
const MESA_VULKAN_GPU: &str = "MESA_VK_DEVICE_SELECT";
const NVIDIA_OFFLOAD: &str = "__NV_PRIME_RENDER_OFFLOAD";
const GLX_VENDOR: &str = "__GLX_VENDOR_LIBRARY_NAME";
const NVIDIA_LAYER: &str = "__VK_LAYER_NV_optimus";

/// With any of these, the user has chosen a GPU already.
const GPU_CHOICE_VARIABLES: [&str; 6] = [
    MESA_GPU,
    NVIDIA_OFFLOAD,
    GLX_VENDOR,
    NVIDIA_LAYER,
    MESA_VULKAN_GPU,
    "VK_LOADER_DEVICE_SELECT",
];

/// AMD's Instinct chips from the MI100 on have no graphics engine.
const COMPUTE_ONLY: [&str; 4] = ["gfx908", "gfx90a", "gfx94", "gfx95"];

/// The environment variable by which the user has chosen a GPU, if there is one.
pub fn users_choice(env: &Env) -> Option<&'static str> {
    let is_set = |name: &str| env.text(name).is_some();
    GPU_CHOICE_VARIABLES.into_iter().find(|name| is_set(name) && !env_journal::is_ours(name, env))
}

pub fn can_render(gpu: &Gpu) -> bool {
    let isa = gpu.isa.map(|isa| isa.to_string()).unwrap_or_default();
    !COMPUTE_ONLY.iter().any(|start| isa.starts_with(start))
}

/// Whether Vulkan lists the GPU. We presume a driver for each GPU that can render.
pub fn has_vulkan(gpu: &Gpu) -> bool {
    gpu.is_available() && can_render(gpu)
}

/// The value of `DRI_PRIME` for a GPU, which is udev's name for it. A final `!` would hide the
/// others from Vulkan, but break it for OpenGL.
pub fn mesa_name(address: PciAddress) -> String {
    format!("pci-{address}").replace([':', '.'], "_")
}

/// Sets the environment variables that make `gpu` the default one.
pub fn prefer(gpu: &Gpu, all: &[Gpu], apis: &Apis, changes: &mut EnvDiff) {
    if gpu.has_nvidia_driver() {
        changes.set(NVIDIA_OFFLOAD, "1");
        if apis.contains(&Api::OpenGl) {
            changes.set(GLX_VENDOR, "nvidia");
        }
        return;
    }
    changes.set(MESA_GPU, mesa_name(gpu.address));
    // `DRI_PRIME` has no effect on Vulkan 1.0 programs, and Mesa 22.3 takes any GPU but that one.
    // The PCI id takes precedence and works for both, but cannot tell identical cards apart.
    let has_same_id = all.iter().filter(|other| other.pci_id == gpu.pci_id).count() > 1;
    if let (Some(id), false) = (gpu.pci_id, has_same_id) {
        changes.set(MESA_VULKAN_GPU, id.to_string());
    }
}

/// What a Vulkan driver says about one of its devices.
pub struct VulkanDevice {
    pub name: String,
    pub kind: Kind,
    pub pci_id: Option<PciId>,
    pub address: Option<PciAddress>,
    pub uuid: Option<Uuid>,
    pub memory: Option<u64>,
}

/// Whether the layer could have work in any program that reads these rules' files.
pub fn needs_vulkan_layer(rules: &Rules) -> bool {
    rules.steers(Api::Vulkan) && (is_concerned_by(rules) || rules.has_any_block)
}

/// Whether any rule may hide or move a device.
pub fn is_concerned_by(rules: &Rules) -> bool {
    let hides = rules.hide.iter().any(|hide| !hide.value.is_about_opencl());
    hides || rules.is_pinned() || !rules.put_first().is_empty()
}

/// How much the layer must read from the kernel. A device tells its own UUID, so the kernel's are
/// needed only to follow a job's allocation.
pub fn needed_detail(rules: &Rules, env: &Env) -> Detail {
    match rules.needed_detail() {
        Detail::Quick if env::job_id(env).is_some() => Detail::WithUuids,
        detail => detail,
    }
}

/// Applies the rules to Vulkan's physical devices. They are in the loader's order, which the
/// result's numbers refer to.
pub fn select_vulkan_devices(
    devices: &[VulkanDevice],
    machine: &Machine,
    rules: &Rules,
) -> Selection {
    let properties: Vec<Properties> =
        devices.iter().map(|device| device_properties(device, machine)).collect();
    let mut by_default: Vec<usize> = (0..devices.len()).collect();
    by_default.sort_by_key(|&number| {
        (properties[number].kind, properties[number].address.is_none(), properties[number].address)
    });

    let limits = JobLimits::new(machine, rules);
    let is_users_order = users_choice(&machine.environment).is_some();
    let candidate = |&position: &usize| {
        let index = RuntimeIndex { list: 0, position, is_users_order };
        let status = limits.status_of(&properties[position]);
        Candidate { is_for_graphics: true, ..Candidate::new(&properties[position], index, status) }
    };
    let candidates: Vec<Candidate> = by_default.iter().map(candidate).collect();
    let Selection { decisions, visible, is_ranked } = decide(&candidates, rules);

    let mut decisions: Vec<_> = by_default.iter().zip(decisions).collect();
    decisions.sort_by_key(|&(&number, _)| number);
    Selection {
        decisions: decisions.into_iter().map(|(_, decision)| decision).collect(),
        visible: visible.into_iter().map(|number| by_default[number]).collect(),
        is_ranked,
    }
}

fn device_properties(device: &VulkanDevice, machine: &Machine) -> Properties {
    let gpu = gpu_of(device, machine);
    let mut properties = gpu.map_or_else(Properties::default, |gpu| machine.properties_of(gpu));
    if gpu.is_none() || properties.kind == Kind::Gpu {
        properties.kind = device.kind;
    }
    // Of an APU's memory the kernel tells just a small part.
    if properties.kind != Kind::Discrete || properties.memory.is_none() {
        properties.memory = device.memory;
    }
    let vendor = device.pci_id.and_then(|id| Vendor::with_id(id.vendor));
    properties.vendor = properties.vendor.or(vendor.map(|vendor| vendor.name().to_owned()));
    properties.model = properties.model.or(Some(device.name.clone()));
    properties.address = properties.address.or(device.address);
    properties.pci_id = properties.pci_id.or(device.pci_id);
    properties.uuid = properties.uuid.or(device.uuid);
    properties
}

/// The GPU behind a device. One with no address is found by its PCI id, if just one GPU has that.
pub fn gpu_of<'m>(device: &VulkanDevice, machine: &'m Machine) -> Option<&'m Gpu> {
    if let Some(address) = device.address {
        return machine.gpu_at(address);
    }
    let has_its_id = |gpu: &&Gpu| gpu.pci_id.is_some() && gpu.pci_id == device.pci_id;
    match machine.gpus.iter().filter(has_its_id).collect::<Vec<_>>()[..] {
        [gpu] if device.kind != Kind::Cpu => Some(gpu),
        _ => None,
    }
}
