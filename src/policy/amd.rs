//! AMD's runtime: how it numbers GPUs, reads its visibility masks and ISA overrides, and what the
//! rules change in it.
//!
//! ROCr, its lower half, applies the overrides and `ROCR_VISIBLE_DEVICES`. OpenCL and HIP each
//! apply a mask of their own to the GPUs that ROCr leaves.

use serde::{Deserialize, Serialize};

use super::machine::Machine;
use super::nvidia;
use super::plan::{Chooser, ChosenGpus, Purpose};
use crate::config::{IsaTarget, Properties, Rules};
use crate::gpu::{Access, Compat, Gpu, Hardware, Isa, KfdNode, Kind, PciAddress, addresses};
use crate::sys::Env;
use crate::sys::text::decimal;

pub const ROCR_VISIBLE_DEVICES: &str = "ROCR_VISIBLE_DEVICES";
pub const GPU_DEVICE_ORDINAL: &str = "GPU_DEVICE_ORDINAL";
/// The masks that apply to OpenCL's devices, in the order that they apply.
pub const OPENCL_MASKS: [&str; 2] = [ROCR_VISIBLE_DEVICES, GPU_DEVICE_ORDINAL];

pub const HIP_VISIBLE_DEVICES: &str = "HIP_VISIBLE_DEVICES";

/// The masks of OpenCL and HIP, whose indexes count within what `ROCR_VISIBLE_DEVICES` leaves.
pub const API_MASKS: [&str; 3] =
    [GPU_DEVICE_ORDINAL, HIP_VISIBLE_DEVICES, nvidia::CUDA_VISIBLE_DEVICES];

pub const OVERRIDE: &str = "HSA_OVERRIDE_GFX_VERSION";
/// As the value of a per-node override, this keeps the GPU's native ISA.
pub const NO_OVERRIDE: &str = "0.0.0";
/// The mask that names no GPU. PyTorch counts any value as a GPU, unless HIP's mask is empty.
const NO_GPU: &str = "-1";

/// The GPUs of AMD's OpenCL and HIP, which share ROCr.
#[derive(Debug, Default, PartialEq)]
pub struct AmdLists {
    /// What either API gets, in OpenCL's order.
    pub rocr: Vec<PciAddress>,
    pub opencl: Vec<PciAddress>,
    pub hip: Vec<PciAddress>,
}

impl AmdLists {
    /// What the visibility masks give without clsteer.
    pub fn unsteered(machine: &Machine) -> Self {
        let (from_rocr, env) = (machine.rocr_gpus(), &machine.environment);
        let opencl = apply_mask(&from_rocr, env.get(GPU_DEVICE_ORDINAL));
        let hip = visible_to_hip(&from_rocr, env);
        Self { rocr: addresses(&from_rocr), opencl: addresses(&opencl), hip: addresses(&hip) }
    }

    pub(super) fn new(machine: &Machine, changes: &RocrChanges, chooser: &Chooser) -> Self {
        let (unsteered, env) = (Self::unsteered(machine), &machine.environment);
        let is_users_order = OPENCL_MASKS.iter().any(|name| env.has(name));
        let started = |mut gpus: Vec<PciAddress>| {
            gpus.retain(|&gpu| !changes.skips(gpu));
            gpus
        };
        let (opencl_gpus, hip_gpus) = (started(unsteered.opencl), started(unsteered.hip));

        let mut offered = opencl_gpus.clone();
        offered.extend(hip_gpus.iter().filter(|gpu| !opencl_gpus.contains(gpu)));
        let mut rocr = chooser.among(&offered, is_users_order, Purpose::Rocr).gpus;
        let ChosenGpus { gpus: chosen, is_ranked, .. } =
            chooser.among(&hip_gpus, true, Purpose::VendorsApi);
        rocr.retain(|gpu| opencl_gpus.contains(gpu) || chosen.contains(gpu));

        let within = |gpus: &[PciAddress], others: &[PciAddress]| -> Vec<PciAddress> {
            gpus.iter().copied().filter(|gpu| others.contains(gpu)).collect()
        };
        // Unless HIP has a mask of its own it follows OpenCL, so that an index means one GPU in both.
        let hip = match hip_mask_name(env) {
            Some(_) => within(&chosen, &rocr),
            None => within(&rocr, &chosen),
        };
        Self {
            opencl: within(&rocr, &opencl_gpus),
            hip: without_mixed_isas(hip, is_ranked, machine, changes),
            rocr,
        }
    }
}

/// What the rules make ROCr do differently when it initialises: the GPUs that it skips, and the
/// ISAs of the others.
///
/// This is the `[amd_runtime]` of a machine file, so a stored field may be added but never renamed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RocrChanges {
    /// The GPUs that the runtime is made to skip.
    pub skipped: Vec<PciAddress>,
    #[serde(rename = "isa")]
    pub isas: Vec<IsaChange>,
}

/// A GPU that gets another ISA than the environment asks for. `None` is its native ISA.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct IsaChange {
    pub address: PciAddress,
    /// What the environment asks for.
    pub asked: Option<Isa>,
    /// What it gets instead.
    pub given: Option<Isa>,
}

impl RocrChanges {
    pub fn new(machine: &Machine, rules: &Rules) -> Self {
        let mut changes = Self::default();
        for gpu in numbered(&machine.gpus) {
            let properties = machine.properties_of(gpu);
            if rules.skips_gpu(&properties).is_some() {
                changes.skipped.push(gpu.address);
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
            changes.isas.push(IsaChange {
                address: gpu.address,
                asked: properties.asked_isa,
                given,
            });
        }
        changes
    }

    pub fn is_empty(&self) -> bool {
        self.skipped.is_empty() && self.isas.is_empty()
    }

    pub fn skips(&self, address: PciAddress) -> bool {
        self.skipped.contains(&address)
    }

    pub fn isa_at(&self, address: PciAddress) -> Option<&IsaChange> {
        self.isas.iter().find(|change| change.address == address)
    }

    /// Whether the GPU keeps its native ISA, exempt from the override.
    pub fn keeps_native_isa(&self, address: PciAddress) -> bool {
        self.isa_at(address).is_some_and(|change| change.given.is_none())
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

/// The ISA that the rules give a GPU: that of the first `override` rule, or else its native one if
/// the environment's is incompatible. `None` leaves it to the runtime and the environment.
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

/// Like [`choose_isa`], but with a fallback ISA where the runtime would crash on the GPU's, unless
/// a rule has chosen that ISA. Exempting a GPU from an override must not crash a program that ran
/// with it.
fn safe_target(gpu: &Properties, rules: &Rules, machine: &Machine) -> Option<IsaTarget> {
    let target = choose_isa(gpu, rules);
    let crashes = |isa: Option<Isa>| isa.is_some_and(|isa| aborts_on(isa, machine));
    let would_crash = if target.is_some() { crashes(gpu.isa) } else { crashes(gpu.asked_isa) };
    if would_crash && rules.isa_rule_for(gpu).is_none() && !rules.leaves_overrides_alone() {
        return gpu.isa?.fallback().map(IsaTarget::Isa);
    }
    target
}

/// Whether the runtime accepts this ISA and then crashes. ROCm 6.4 fixed the second group.
fn aborts_on(isa: Isa, machine: &Machine) -> bool {
    match isa.to_string().as_str() {
        "gfx801" | "gfx810" => true,
        "gfx909" | "gfx1150" | "gfx1151" => !machine.reads_node_overrides(),
        _ => false,
    }
}

/// Leaves either the GPUs that keep the override, or those whose ISA is changed. HIP fails a launch
/// on any GPU, or crashes, if the program lacks code for another that it sees.
///
/// The first GPU decides if a rule has ranked it, or if it is a card before iGPUs. Between equals,
/// the override shows which GPU the user's programs have run on.
fn without_mixed_isas(
    mut gpus: Vec<PciAddress>,
    is_ranked: bool,
    machine: &Machine,
    changes: &RocrChanges,
) -> Vec<PciAddress> {
    let keeps_override = |&address: &PciAddress| {
        let asked = machine.gpu_at(address).and_then(|gpu| machine.asked_isa(gpu));
        asked.is_some() && changes.isa_at(address).is_none()
    };
    let overridden: Vec<PciAddress> = gpus.iter().copied().filter(keeps_override).collect();
    if overridden.is_empty() {
        return gpus;
    }
    let is_igpu =
        |&gpu: &PciAddress| machine.gpu_at(gpu).is_some_and(|it| it.kind == Kind::Integrated);
    let first_decides = is_ranked || (!is_igpu(&gpus[0]) && overridden.iter().all(is_igpu));
    if first_decides && changes.isa_at(gpus[0]).is_some() {
        gpus.retain(|gpu| !overridden.contains(gpu));
    } else {
        gpus.retain(|&gpu| changes.isa_at(gpu).is_none());
    }
    gpus
}

/// The name of the per-node override, which ROCr reads from 6.3 on.
pub fn node_override(number: usize) -> String {
    format!("{OVERRIDE}_{number}")
}

/// The value of a per-node override. `None` is the native ISA.
pub fn node_override_value(isa: Option<Isa>) -> String {
    isa.map_or(NO_OVERRIDE.into(), Isa::as_override)
}

/// The global override and those for single nodes, by name and value.
pub fn overrides(env: &Env) -> impl Iterator<Item = (&str, &str)> {
    let all = env.untrusted().filter_map(|(name, value)| Some((name, value.to_str()?)));
    all.filter(|(name, _)| name.starts_with(OVERRIDE))
}

/// Whether the runtime counts two compute units as one, from gfx10 on.
pub fn pairs_compute_units(env: &Env) -> bool {
    match env.get("GPU_ENABLE_WGP_MODE") {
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

/// Whether the runtime counts a node. It skips a GPU whose render node is missing, or withheld by a
/// cgroup.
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

/// The GPUs that `ROCR_VISIBLE_DEVICES` leaves, in its order.
pub fn visible_to_rocr<'g>(gpus: &'g [Gpu], env: &Env) -> Vec<&'g Gpu> {
    let numbered = numbered(gpus);
    let Some(mask) = env.get(ROCR_VISIBLE_DEVICES) else { return numbered };
    let mut indexes = Vec::new();
    for entry in mask.split(',') {
        match rocr_index(entry, &numbered) {
            Some(index) if !indexes.contains(&index) => indexes.push(index),
            // A bad or repeated entry ends the mask.
            _ => break,
        }
    }
    indexes.into_iter().map(|index| numbered[index]).collect()
}

/// The mask of indexes that picks the `wanted` GPUs from `all`.
pub fn indexes_of(wanted: &[PciAddress], all: &[PciAddress]) -> String {
    let indexes = wanted.iter().filter_map(|gpu| all.iter().position(|other| other == gpu));
    indexes.map(|index| index.to_string()).collect::<Vec<_>>().join(",")
}

/// The `ROCR_VISIBLE_DEVICES` for these GPUs. It prefers unique ids, which hold in a container too.
/// But APUs have none, and a card's partitions can share one.
pub fn rocr_mask_for(wanted: &[PciAddress], gpus: &[Gpu]) -> String {
    if wanted.is_empty() {
        return NO_GPU.into();
    }
    let numbered = numbered(gpus);
    let entry = |address: &PciAddress| {
        let index = numbered.iter().position(|gpu| gpu.address == *address)?;
        match numbered[index].printed_id() {
            Some(id)
                if rocr_index(&id, &numbered).is_some() && !numbered[index].is_partition(gpus) =>
            {
                Some(id)
            }
            _ => Some(index.to_string()),
        }
    };
    wanted.iter().filter_map(entry).collect::<Vec<_>>().join(",")
}

/// The indexes into ROCr's GPUs that OpenCL's or HIP's own mask picks.
pub fn indexes_in_mask(from_rocr: &[&Gpu], mask: &str) -> Vec<usize> {
    // These two strip double quotes from around the value. ROCr does not.
    let quoted = mask.trim_matches(' ').strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    let mut indexes = Vec::new();
    for entry in quoted.unwrap_or(mask).split(',') {
        // Here only a bad entry ends the mask, and a repeated one is passed over.
        let Some(index) = api_index(entry, from_rocr) else { break };
        if !indexes.contains(&index) {
            indexes.push(index);
        }
    }
    indexes
}

/// The GPUs that OpenCL's or HIP's own mask picks; all, if it is unset.
pub fn apply_mask<'g>(from_rocr: &[&'g Gpu], mask: Option<&str>) -> Vec<&'g Gpu> {
    let Some(mask) = mask else { return from_rocr.to_vec() };
    indexes_in_mask(from_rocr, mask).into_iter().map(|index| from_rocr[index]).collect()
}

/// Those of [`API_MASKS`] that are meant for AMD's GPUs. Beside an NVIDIA GPU, CUDA's is meant for
/// that one.
pub fn api_masks(gpus: &[Gpu]) -> impl Iterator<Item = &'static str> {
    let has_nvidia_gpus = gpus.iter().any(Gpu::has_nvidia_driver);
    API_MASKS
        .into_iter()
        .filter(move |&name| name != nvidia::CUDA_VISIBLE_DEVICES || !has_nvidia_gpus)
}

/// The name of the mask that HIP obeys. Its own takes precedence over CUDA's, even if it is empty.
/// A value of just two quotes counts as unset.
pub fn hip_mask_name(env: &Env) -> Option<&'static str> {
    let is_set = |name: &&str| env.raw(name).is_some_and(|value| value != "\"\"");
    [HIP_VISIBLE_DEVICES, nvidia::CUDA_VISIBLE_DEVICES].into_iter().find(is_set)
}

pub fn hip_mask(env: &Env) -> Option<&str> {
    env.get(hip_mask_name(env)?)
}

/// The GPUs that HIP's mask picks, in its order.
pub fn visible_to_hip<'g>(from_rocr: &[&'g Gpu], env: &Env) -> Vec<&'g Gpu> {
    apply_mask(from_rocr, hip_mask(env))
}

/// Parses a mask's entry as OpenCL and HIP do. They allow no space, leading zero or other case, and
/// take the first GPU with a matching id.
fn api_index(entry: &str, gpus: &[&Gpu]) -> Option<usize> {
    if entry.starts_with("GPU-") {
        return gpus
            .iter()
            .position(|gpu| gpu.printed_id().is_some_and(|id| id.starts_with(entry)));
    }
    (0..gpus.len()).find(|index| index.to_string() == entry)
}

/// Parses a mask's entry as ROCr does: an index, or a prefix of `GPU-<unique id>` that only one GPU
/// has.
fn rocr_index(entry: &str, gpus: &[&Gpu]) -> Option<usize> {
    let entry = entry.trim().to_lowercase();
    let Some(digits) = entry.strip_prefix("gpu-") else {
        return decimal(&entry).filter(|&index| index < gpus.len());
    };
    let has_id = |gpu: &Gpu| gpu.unique_id.is_some_and(|id| id.to_string().starts_with(digits));
    match (0..gpus.len()).filter(|&index| has_id(gpus[index])).collect::<Vec<_>>()[..] {
        [index] if !digits.is_empty() => Some(index),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::{CARD, IGPU, at, machine, rules};

    #[test]
    fn a_gpu_gets_the_first_rules_isa_or_else_is_exempt_from_an_incompatible_override() {
        for (chip, asked, text, chosen) in [
            ("gfx1036", "gfx1100", "", Some("native")),
            ("gfx1101", "gfx1100", "", None),
            ("gfx1010", "gfx1030", "", None),
            ("gfx1036", "gfx1100", "override = 'keep'", None),
            ("gfx1036", "gfx1100", "override = 'gfx1031 as gfx1030'", Some("native")),
            ("gfx1036", "gfx1100", "override = 'gpu as 11.0.0'", None),
            ("gfx1036", "", "override = 'gfx103* as 10.3.0, all as native'", Some("gfx1030")),
            ("gfx1101", "gfx1100", "override = 'all as native'", Some("native")),
            ("gfx1100", "gfx1100", "override = 'all as native'", None),
        ] {
            let gpu = Properties {
                isa: chip.parse().ok(),
                asked_isa: asked.parse().ok(),
                ..Properties::default()
            };
            let target = choose_isa(&gpu, &rules(&[text])).map(|target| target.to_string());
            assert_eq!(target.as_deref(), chosen, "{chip} {asked} {text}");
        }
    }

    #[test]
    fn rocr_stops_at_a_bad_or_repeated_entry() {
        for (mask, expected) in [
            ("1,0", &[CARD, IGPU][..]),
            ("GPU-0000000000000ABC", &[CARD]),
            ("1,1,0", &[CARD]),
            ("0,7,1", &[IGPU]),
            ("-1", &[]),
        ] {
            let machine = machine(&[IGPU, CARD], &format!("ROCR_VISIBLE_DEVICES={mask}"));
            let expected: Vec<_> = expected.iter().copied().map(at).collect();
            assert_eq!(addresses(&machine.rocr_gpus()), expected, "{mask}");
        }
    }

    #[test]
    fn hips_mask_counts_within_rocrs_and_takes_precedence_over_cudas() {
        let hip = |variables| AmdLists::unsteered(&machine(&[IGPU, CARD], variables)).hip;
        assert_eq!(hip("ROCR_VISIBLE_DEVICES=1,0 HIP_VISIBLE_DEVICES=1"), [at(IGPU)]);
        assert_eq!(hip("HIP_VISIBLE_DEVICES=1,1,0"), [at(CARD), at(IGPU)]);
        assert_eq!(hip("CUDA_VISIBLE_DEVICES=1"), [at(CARD)]);
        assert_eq!(hip("CUDA_VISIBLE_DEVICES=1 HIP_VISIBLE_DEVICES="), []);
    }

    #[test]
    fn a_mask_names_a_card_by_its_unique_id_and_an_apu_by_its_index() {
        let gpus = machine(&[IGPU, CARD], "").gpus;
        assert_eq!(rocr_mask_for(&[at(CARD), at(IGPU)], &gpus), "GPU-0000000000000abc,0");
        assert_eq!(rocr_mask_for(&[], &gpus), "-1");
    }
}
