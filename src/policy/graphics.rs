//! Vulkan and OpenGL.
//!
//! The vendors' environment variables put one GPU first in OpenGL, and in Vulkan where our layer is
//! not loaded. None of them can hide an arbitrary subset of Vulkan's physical devices, so our layer
//! does that.

use super::job::JobLimits;
use super::machine::Machine;
use super::select::{Candidate, RuntimeIndex, Selection, Verdict, decide};
use super::{amd, env, env_journal, intel, nvidia};
use crate::config::{Api, Apis, Properties, Rules};
use crate::gpu::{Detail, Gpu, Kind, PciAddress, PciId, Uuid, Vendor, addresses};
use crate::sys::{Env, EnvDiff};

/// The environment variable that makes the loader load our layer. The manifest names it, with the
/// one value [`LAYER_ENABLED`].
pub const ENABLE_LAYER: &str = "CLSTEER_VULKAN";

pub const LAYER_ENABLED: &str = "1";

/// The PCI addresses that the layer hides because the user's own visibility masks exclude them. It
/// cannot work those out itself, as only NVIDIA's driver knows what an index means.
pub const MASKED_GPUS: &str = "CLSTEER_VULKAN_MASKED";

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
const COMPUTE_ONLY: [&str; 5] = ["gfx908", "gfx90a", "gfx94", "gfx95", "gfx125"];

/// The environment variable by which the user has chosen a GPU, if there is one.
pub fn users_choice(env: &Env) -> Option<&'static str> {
    let is_set = |name: &str| env.text(name).is_some();
    GPU_CHOICE_VARIABLES.into_iter().find(|name| is_set(name) && !env_journal::is_ours(name, env))
}

pub fn can_render(gpu: &Gpu) -> bool {
    let isa = gpu.isa.map(|isa| isa.to_string()).unwrap_or_default();
    // Nor have Intel's Max cards.
    let is_max = |id: PciId| id.is_by(Vendor::Intel) && matches!(id.device, 0x0bd0..=0x0bdf);
    !gpu.pci_id.is_some_and(is_max) && !COMPUTE_ONLY.iter().any(|start| isa.starts_with(start))
}

/// Whether Vulkan lists the GPU. We presume a driver for each GPU that can render.
pub fn has_vulkan(gpu: &Gpu) -> bool {
    gpu.is_available() && can_render(gpu)
}

/// The GPUs of Vulkan that a visibility mask in the machine's environment excludes.
pub fn masked_gpus(machine: &Machine, rules: &Rules) -> Vec<PciAddress> {
    let Machine { gpus, environment: env, .. } = machine;
    let hip_mask =
        amd::hip_mask_name(env).filter(|name| amd::api_masks(gpus).any(|it| it == *name));
    let picks = |name: Option<&str>| {
        let mask = env.get(name?)?;
        Some(addresses(&amd::apply_mask(&machine.rocr_gpus(), Some(mask))))
    };
    let by_rocr = addresses(&amd::visible_to_rocr(gpus, env));
    let by_amd = [Some(by_rocr), picks(hip_mask), picks(Some(amd::GPU_DEVICE_ORDINAL))];
    let by_cuda = env.has(nvidia::CUDA_VISIBLE_DEVICES).then(|| machine.cuda_gpus(rules)).flatten();
    let by_intel = intel::mask(env).map(|_| intel::visible(gpus, env));
    let is_masked = |gpu: &&Gpu| match gpu.vendor() {
        _ if gpu.kfd_node.is_some() => by_amd.iter().flatten().any(|it| !it.contains(&gpu.address)),
        Some(Vendor::Intel) => by_intel.as_ref().is_some_and(|it| !it.contains(&gpu.address)),
        _ if !gpu.has_nvidia_driver() => false,
        _ => by_cuda.as_ref().is_some_and(|it| it.iter().all(|it| it.address != gpu.address)),
    };
    gpus.iter().filter(is_masked).filter(|gpu| has_vulkan(gpu)).map(|gpu| gpu.address).collect()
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
    let Selection { mut decisions, mut visible, is_ranked } = decide(&candidates, rules);
    let masked = machine.environment.get(MASKED_GPUS).unwrap_or_default();
    let masked: Vec<PciAddress> = masked.split(',').flat_map(str::parse).collect();
    for (candidate, decision) in candidates.iter().zip(&mut decisions) {
        if candidate.properties.address.is_some_and(|address| masked.contains(&address)) {
            decision.verdict = Verdict::Masked;
        }
    }
    visible.retain(|&number| decisions[number].verdict.is_visible());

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
