//! The variables that put one GPU first in OpenGL, and in Vulkan where our layer does not reach.

use super::job::JobLimits;
use super::machine::Machine;
use super::select::{Candidate, RuntimeIndex, Selection, decide};
use super::{env, env_journal};
use crate::config::{Api, Apis, Properties, Rules};
use crate::gpu::{Detail, Gpu, Kind, PciAddress, PciId, Uuid, Vendor};
use crate::sys::{Env, EnvDiff};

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

pub fn users_choice(environment: &Env) -> Option<&'static str> {
    let is_set = |name: &str| environment.text(name).is_some();
    CHOICES.into_iter().find(|name| is_set(name) && !env_journal::is_ours(name, environment))
}

pub fn can_render(gpu: &Gpu) -> bool {
    let isa = gpu.isa.map(|isa| isa.to_string()).unwrap_or_default();
    !COMPUTE_ONLY.iter().any(|start| isa.starts_with(start))
}

/// We presume a driver for each GPU that can draw.
pub fn has_vulkan(gpu: &Gpu) -> bool {
    gpu.is_available() && can_render(gpu)
}

/// udev's name for the card. A final `!` would hide the others from Vulkan, but spoil it for OpenGL.
pub fn mesa_name(address: PciAddress) -> String {
    format!("pci-{address}").replace([':', '.'], "_")
}

pub fn prefer(gpu: &Gpu, all: &[Gpu], apis: &Apis, changes: &mut EnvDiff) {
    if gpu.has_nvidia_driver() {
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

// Which of Vulkan's physical devices a program sees. No variable of the vendors' can hide any
// subset of them, so our layer does, and the one variable here has the loader load that.

/// The layer's manifest names it, with this one value.
pub const ENABLE_LAYER: &str = "CLSTEER_VULKAN";
pub const LAYER_ENABLED: &str = "1";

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

/// A device tells its own UUID. Those in the kernel are needed only to follow a job's allocation.
pub fn needed_detail(rules: &Rules, environment: &Env) -> Detail {
    match rules.needed_detail() {
        Detail::Quick if env::job_id(environment).is_some() => Detail::WithUuids,
        detail => detail,
    }
}

/// `devices` are in the loader's order, and the result counts in that.
pub fn select_vulkan_devices(
    devices: &[VulkanDevice],
    machine: &Machine,
    rules: &Rules,
) -> Selection {
    let properties: Vec<Properties> =
        devices.iter().map(|device| properties_of(device, machine)).collect();
    let mut by_default: Vec<usize> = (0..devices.len()).collect();
    by_default.sort_by_key(|&number| {
        (properties[number].kind, properties[number].address.is_none(), properties[number].address)
    });

    let bound = JobLimits::new(machine, rules);
    let is_users_order = users_choice(&machine.environment).is_some();
    let candidate = |&position: &usize| {
        let slot = RuntimeIndex { list: 0, position, is_users_order };
        let place = bound.status_of(&properties[position]);
        Candidate { is_for_graphics: true, ..Candidate::new(&properties[position], slot, place) }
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

fn properties_of(device: &VulkanDevice, machine: &Machine) -> Properties {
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

/// A device with no address is known by its PCI id, unless it has a twin.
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
