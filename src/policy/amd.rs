//! The variables of AMD's runtime, and how it numbers GPUs. ROCR, its lower half, applies the
//! overrides and `ROCR_VISIBLE_DEVICES`. OpenCL and HIP each apply a list of their own to the rest.

use serde::{Deserialize, Serialize};

use super::machine::Machine;
use super::nvidia;
use super::plan::{Chooser, Purpose};
use crate::config::{IsaTarget, Properties, Rules};
use crate::gpu::{Access, Compat, Gpu, Hardware, Isa, KfdNode, PciAddress, addresses};
use crate::sys::Env;
use crate::sys::text::decimal;

pub const ROCR_VISIBLE_DEVICES: &str = "ROCR_VISIBLE_DEVICES";
pub const GPU_DEVICE_ORDINAL: &str = "GPU_DEVICE_ORDINAL";
/// OpenCL's devices pass these in this order.
pub const OPENCL_MASKS: [&str; 2] = [ROCR_VISIBLE_DEVICES, GPU_DEVICE_ORDINAL];
pub const OVERRIDE: &str = "HSA_OVERRIDE_GFX_VERSION";
/// As the value of a node's own override, this gives the GPU its own ISA.
pub const NO_OVERRIDE: &str = "0.0.0";
/// The list that names no GPU. PyTorch counts any value as a GPU, unless HIP's list is empty.
const NO_GPU: &str = "-1";

/// The override for one node, which ROCR has from 6.3 on.
pub fn node_override(number: usize) -> String {
    format!("{OVERRIDE}_{number}")
}

/// `None` is the chip's own ISA.
pub fn node_override_value(isa: Option<Isa>) -> String {
    isa.map_or(NO_OVERRIDE.into(), Isa::as_override)
}

/// The global override and those for single nodes, by name and value.
pub fn overrides(environment: &Env) -> impl Iterator<Item = (&str, &str)> {
    let all = environment.untrusted().filter_map(|(name, value)| Some((name, value.to_str()?)));
    all.filter(|(name, _)| name.starts_with(OVERRIDE))
}

/// Whether the runtime counts two compute units as one, from gfx10 on.
pub fn pairs_compute_units(environment: &Env) -> bool {
    match environment.get("GPU_ENABLE_WGP_MODE") {
        None | Some("true") => true,
        // The runtime reads the number with `atoi`.
        Some(value) => {
            let digits = value.trim_start().trim_start_matches(['+', '-']).bytes();
            digits.take_while(u8::is_ascii_digit).any(|digit| digit != b'0')
        }
    }
}

/// Whether this GPU's render node leaves the runtime no GPU at all.
///
/// The runtime needs the node of every GPU that the kernel gives the process. Only a device cgroup
/// takes a GPU away in the kernel too.
pub fn stops_runtime(gpu: &Gpu) -> bool {
    gpu.kfd_node.is_some() && matches!(gpu.access, Some(Access::Denied | Access::Missing))
}

/// The runtime passes over a GPU whose render node is missing, or withheld by a cgroup.
fn is_counted(access: Option<Access>) -> bool {
    !matches!(access, Some(Access::Missing | Access::Withheld))
}

/// The nodes as `HSA_OVERRIDE_GFX_VERSION_<n>` numbers them, which counts CPU nodes too.
pub fn counted_nodes(hardware: &Hardware) -> impl Iterator<Item = &KfdNode> {
    hardware.kfd.iter().filter(|node| is_counted(node.access))
}

pub fn node_number(hardware: &Hardware, address: PciAddress) -> Option<usize> {
    counted_nodes(hardware).position(|node| node.address == Some(address))
}

/// The GPUs as `ROCR_VISIBLE_DEVICES` numbers them.
pub fn numbered(gpus: &[Gpu]) -> Vec<&Gpu> {
    let mut numbered: Vec<&Gpu> =
        gpus.iter().filter(|gpu| gpu.kfd_node.is_some() && gpu.is_available()).collect();
    numbered.sort_by_key(|gpu| gpu.kfd_node);
    numbered
}

/// The GPUs that ROCR hands on, in its order.
pub fn visible_to_rocr<'g>(gpus: &'g [Gpu], environment: &Env) -> Vec<&'g Gpu> {
    let numbered = numbered(gpus);
    let Some(list) = environment.get(ROCR_VISIBLE_DEVICES) else { return numbered };
    let mut places = Vec::new();
    for entry in list.split(',') {
        match rocr_index_of(entry, &numbered) {
            Some(place) if !places.contains(&place) => places.push(place),
            // A bad or repeated entry ends the list.
            _ => break,
        }
    }
    places.into_iter().map(|place| numbered[place]).collect()
}

/// The list of the places that the `wanted` GPUs have among `all`.
pub fn indexes_of(wanted: &[PciAddress], all: &[PciAddress]) -> String {
    let places = wanted.iter().filter_map(|gpu| all.iter().position(|other| other == gpu));
    places.map(|place| place.to_string()).collect::<Vec<_>>().join(",")
}

/// The `ROCR_VISIBLE_DEVICES` for these GPUs. An id holds in a container too, but APUs have none,
/// and a card's partitions can share one.
pub fn rocr_mask_for(wanted: &[PciAddress], gpus: &[Gpu]) -> String {
    if wanted.is_empty() {
        return NO_GPU.into();
    }
    let numbered = numbered(gpus);
    let entry = |address: &PciAddress| {
        let index = numbered.iter().position(|gpu| gpu.address == *address)?;
        match numbered[index].printed_id() {
            Some(id)
                if rocr_index_of(&id, &numbered).is_some()
                    && !numbered[index].is_partition(gpus) =>
            {
                Some(id)
            }
            _ => Some(index.to_string()),
        }
    };
    wanted.iter().filter_map(entry).collect::<Vec<_>>().join(",")
}

/// The places in ROCR's list that OpenCL or HIP takes, under the list in its own variable.
pub fn indexes_in_mask(from_rocr: &[&Gpu], list: &str) -> Vec<usize> {
    // These two strip double quotes from around the value. ROCR does not.
    let quoted = list.trim_matches(' ').strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    let mut places = Vec::new();
    for entry in quoted.unwrap_or(list).split(',') {
        // Here only a bad entry ends the list, and a repeated one is passed over.
        let Some(place) = exact_index_of(entry, from_rocr) else { break };
        if !places.contains(&place) {
            places.push(place);
        }
    }
    places
}

/// The GPUs at those places; all, if the variable is unset.
pub fn apply_mask<'g>(from_rocr: &[&'g Gpu], list: Option<&str>) -> Vec<&'g Gpu> {
    let Some(list) = list else { return from_rocr.to_vec() };
    indexes_in_mask(from_rocr, list).into_iter().map(|place| from_rocr[place]).collect()
}

/// OpenCL and HIP allow no space, leading zero or other case, and take the first GPU with an id.
fn exact_index_of(entry: &str, gpus: &[&Gpu]) -> Option<usize> {
    if entry.starts_with("GPU-") {
        return gpus
            .iter()
            .position(|gpu| gpu.printed_id().is_some_and(|id| id.starts_with(entry)));
    }
    (0..gpus.len()).find(|place| place.to_string() == entry)
}

/// For ROCR an entry is an index, or a start of `GPU-<unique id>` that only one GPU has.
fn rocr_index_of(entry: &str, gpus: &[&Gpu]) -> Option<usize> {
    let entry = entry.trim().to_lowercase();
    let Some(digits) = entry.strip_prefix("gpu-") else {
        return decimal(&entry).filter(|&index| index < gpus.len());
    };
    let has_id = |gpu: &Gpu| gpu.unique_id.is_some_and(|id| id.to_string().starts_with(digits));
    match (0..gpus.len()).filter(|&place| has_id(gpus[place])).collect::<Vec<_>>()[..] {
        [place] if !digits.is_empty() => Some(place),
        _ => None,
    }
}

// HIP, which picks among the GPUs that ROCR hands it.

pub const HIP_VISIBLE_DEVICES: &str = "HIP_VISIBLE_DEVICES";
/// These count within what ROCR's variable leaves.
pub const API_MASKS: [&str; 3] =
    [GPU_DEVICE_ORDINAL, HIP_VISIBLE_DEVICES, nvidia::CUDA_VISIBLE_DEVICES];

/// Those of them that are meant for AMD's GPUs. Beside an NVIDIA GPU, CUDA's is meant for that one.
pub fn api_masks(gpus: &[Gpu]) -> impl Iterator<Item = &'static str> {
    let has_nvidia_gpus = gpus.iter().any(Gpu::has_nvidia_driver);
    API_MASKS
        .into_iter()
        .filter(move |&name| name != nvidia::CUDA_VISIBLE_DEVICES || !has_nvidia_gpus)
}

/// The variable that HIP obeys. Its own beats CUDA's, even if it is empty. A value of just two
/// quotes counts as unset.
pub fn hip_mask_name(environment: &Env) -> Option<&'static str> {
    let is_set = |name: &&str| environment.raw(name).is_some_and(|value| value != "\"\"");
    [HIP_VISIBLE_DEVICES, nvidia::CUDA_VISIBLE_DEVICES].into_iter().find(is_set)
}

pub fn hip_mask(environment: &Env) -> Option<&str> {
    environment.get(hip_mask_name(environment)?)
}

/// The GPUs that HIP's variable names, in its order.
pub fn visible_to_hip<'g>(from_rocr: &[&'g Gpu], environment: &Env) -> Vec<&'g Gpu> {
    apply_mask(from_rocr, hip_mask(environment))
}

// What AMD's runtime is made to do differently when it starts.

/// This is the `[amd_runtime]` of a machine file, so a field may be added but never renamed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RocrChanges {
    /// The GPUs that the runtime takes for none.
    pub skipped: Vec<PciAddress>,
    #[serde(rename = "isa")]
    pub isas: Vec<IsaChange>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct IsaChange {
    pub address: PciAddress,
    /// By the variables. `None` stands for the chip's own ISA, here and below.
    pub asked: Option<Isa>,
    pub given: Option<Isa>,
}

impl RocrChanges {
    pub fn is_empty(&self) -> bool {
        self.skipped.is_empty() && self.isas.is_empty()
    }

    pub fn skips(&self, address: PciAddress) -> bool {
        self.skipped.contains(&address)
    }

    pub fn isa_at(&self, address: PciAddress) -> Option<&IsaChange> {
        self.isas.iter().find(|change| change.address == address)
    }

    /// Whether the GPU gets its own ISA in place of the one that the variables ask for.
    pub fn keeps_native_isa(&self, address: PciAddress) -> bool {
        self.isa_at(address).is_some_and(|change| change.given.is_none())
    }
}

// Which GPUs the rules make AMD's runtime skip, and which ISA they give each of the others.

impl RocrChanges {
    pub fn new(machine: &Machine, rules: &Rules) -> Self {
        let mut start = Self::default();
        for gpu in numbered(&machine.gpus) {
            let properties = machine.properties_of(gpu);
            if rules.skips_gpu(&properties).is_some() {
                start.skipped.push(gpu.address);
                continue;
            }
            // The user's own variable for this very GPU stands.
            if machine.node_override_for(gpu).is_some() {
                continue;
            }
            let given = match safe_target(&properties, rules, machine) {
                Some(IsaTarget::Isa(isa)) => Some(isa),
                Some(IsaTarget::Native) => None,
                None => continue,
            };
            start.isas.push(IsaChange { address: gpu.address, asked: properties.asked_isa, given });
        }
        start
    }

    /// The ISA that the runtime compiles for after these changes.
    pub fn isa_of(&self, gpu: &Gpu, machine: &Machine) -> Option<Isa> {
        self.isa_at(gpu.address).map_or(machine.asked_isa(gpu), |change| change.given).or(gpu.isa)
    }

    /// Whether the GPU is left with an ISA whose code it cannot run.
    pub fn leaves_incompatible(&self, gpu: &Gpu, machine: &Machine) -> bool {
        let isas = self.isa_of(gpu, machine).zip(gpu.isa);
        isas.is_some_and(|(given, own)| given != own && given.compat_with(own) == Compat::None)
    }
}

/// Where the runtime would crash on a GPU's ISA, a near one stands in for it, unless a rule has
/// chosen that ISA. Sparing a GPU must not crash a program that ran with the override.
fn safe_target(gpu: &Properties, rules: &Rules, machine: &Machine) -> Option<IsaTarget> {
    let target = choose_isa(gpu, rules);
    let crashes = |isa: Option<Isa>| isa.is_some_and(|isa| aborts_on(isa, machine));
    let would_crash = if target.is_some() { crashes(gpu.isa) } else { crashes(gpu.asked_isa) };
    if would_crash && rules.isa_rule_for(gpu).is_none() && !rules.leaves_overrides_alone() {
        return gpu.isa?.fallback().map(IsaTarget::Isa);
    }
    target
}

/// The runtime takes these ISAs, and then crashes. The second group was mended by ROCm 6.4.
fn aborts_on(isa: Isa, machine: &Machine) -> bool {
    match isa.to_string().as_str() {
        "gfx801" | "gfx810" => true,
        "gfx909" | "gfx1150" | "gfx1151" => !machine.reads_node_overrides(),
        _ => false,
    }
}

/// `None` leaves the GPU to the runtime and its variables.
pub fn choose_isa(gpu: &Properties, rules: &Rules) -> Option<IsaTarget> {
    if rules.leaves_overrides_alone() {
        return None;
    }
    let chosen = match rules.isa_rule_for(gpu) {
        Some(rule) => rule.value.target,
        None if gpu.is_incompatible() == Some(true) => IsaTarget::Native,
        None => return None,
    };
    let asked = gpu.asked_isa.map_or(IsaTarget::Native, IsaTarget::Isa);
    let isa_of = |target| match target {
        IsaTarget::Native => gpu.isa,
        IsaTarget::Isa(isa) => Some(isa),
    };
    (isa_of(chosen) != isa_of(asked)).then_some(chosen)
}

// The GPUs of AMD's OpenCL and HIP, which share ROCR.

#[derive(Debug, Default, PartialEq)]
pub struct AmdLists {
    /// What either API gets, in OpenCL's order.
    pub rocr: Vec<PciAddress>,
    pub opencl: Vec<PciAddress>,
    pub hip: Vec<PciAddress>,
}

impl AmdLists {
    /// What the variables give without us.
    pub fn unsteered(machine: &Machine) -> Self {
        let (from_rocr, environment) = (machine.rocr_gpus(), &machine.environment);
        let opencl = apply_mask(&from_rocr, environment.get(GPU_DEVICE_ORDINAL));
        let hip = visible_to_hip(&from_rocr, environment);
        Self { rocr: addresses(&from_rocr), opencl: addresses(&opencl), hip: addresses(&hip) }
    }

    pub fn new(machine: &Machine, start: &RocrChanges, chooser: &Chooser) -> Self {
        let (bare, environment) = (Self::unsteered(machine), &machine.environment);
        let is_users_order = OPENCL_MASKS.iter().any(|name| environment.has(name));
        let started = |mut gpus: Vec<PciAddress>| {
            gpus.retain(|&gpu| !start.skips(gpu));
            gpus
        };
        let (of_opencl, of_hip) = (started(bare.opencl), started(bare.hip));

        let mut offered = of_opencl.clone();
        offered.extend(of_hip.iter().filter(|gpu| !of_opencl.contains(gpu)));
        let mut rocr = chooser.among(&offered, is_users_order, Purpose::Rocr).gpus;
        let chosen = chooser.among(&of_hip, true, Purpose::VendorsApi).gpus;
        rocr.retain(|gpu| of_opencl.contains(gpu) || chosen.contains(gpu));

        let within = |list: &[PciAddress], others: &[PciAddress]| -> Vec<PciAddress> {
            list.iter().copied().filter(|gpu| others.contains(gpu)).collect()
        };
        // Unless HIP has a list of its own it follows OpenCL, so that an index means one GPU in both.
        let hip = match hip_mask_name(environment) {
            Some(_) => within(&chosen, &rocr),
            None => within(&rocr, &chosen),
        };
        Self { opencl: within(&rocr, &of_opencl), hip: without_changed(hip, machine, start), rocr }
    }
}

/// HIP fails a launch on any GPU, or crashes, if the program lacks code for another that it sees.
/// So a GPU that loses the override is not shown beside one that keeps it.
fn without_changed(
    mut gpus: Vec<PciAddress>,
    machine: &Machine,
    start: &RocrChanges,
) -> Vec<PciAddress> {
    let keeps_override = |&address: &PciAddress| {
        let asked = machine.gpu_at(address).and_then(|gpu| machine.asked_isa(gpu));
        asked.is_some() && start.isa_at(address).is_none()
    };
    if gpus.iter().any(keeps_override) {
        gpus.retain(|&gpu| start.isa_at(gpu).is_none());
    }
    gpus
}
