//! The variables of AMD's runtime, and how it numbers GPUs. ROCR, its lower half, applies the
//! overrides and `ROCR_VISIBLE_DEVICES`. OpenCL and HIP each apply a list of their own to the rest.

use crate::host::Variables;
use crate::host::text::decimal;
use crate::inventory::{Access, Gpu, Hardware, Isa, KfdNode, PciAddress};

pub const VISIBLE_DEVICES: &str = "ROCR_VISIBLE_DEVICES";
pub const OPENCL_VISIBLE_DEVICES: &str = "GPU_DEVICE_ORDINAL";
/// OpenCL's devices pass these in this order.
pub const OPENCL_FILTERS: [&str; 2] = [VISIBLE_DEVICES, OPENCL_VISIBLE_DEVICES];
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
pub fn overrides(environment: &Variables) -> impl Iterator<Item = (&str, &str)> {
    let all = environment.untrusted().filter_map(|(name, value)| Some((name, value.to_str()?)));
    all.filter(|(name, _)| name.starts_with(OVERRIDE))
}

/// Whether the runtime counts two compute units as one, from gfx10 on.
pub fn pairs_compute_units(environment: &Variables) -> bool {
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
        gpus.iter().filter(|gpu| gpu.kfd_node.is_some() && gpu.is_ours()).collect();
    numbered.sort_by_key(|gpu| gpu.kfd_node);
    numbered
}

/// The GPUs that ROCR hands on, in its order.
pub fn visible<'g>(gpus: &'g [Gpu], environment: &Variables) -> Vec<&'g Gpu> {
    let numbered = numbered(gpus);
    let Some(list) = environment.get(VISIBLE_DEVICES) else { return numbered };
    let mut places = Vec::new();
    for entry in list.split(',') {
        match place_of(entry, &numbered) {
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
pub fn list_naming(wanted: &[PciAddress], gpus: &[Gpu]) -> String {
    if wanted.is_empty() {
        return NO_GPU.into();
    }
    let numbered = numbered(gpus);
    let entry = |address: &PciAddress| {
        let index = numbered.iter().position(|gpu| gpu.address == *address)?;
        match numbered[index].printed_id() {
            Some(id)
                if place_of(&id, &numbered).is_some() && !numbered[index].is_partition(gpus) =>
            {
                Some(id)
            }
            _ => Some(index.to_string()),
        }
    };
    wanted.iter().filter_map(entry).collect::<Vec<_>>().join(",")
}

/// The places in ROCR's list that OpenCL or HIP takes, under the list in its own variable.
pub fn places_named(from_rocr: &[&Gpu], list: &str) -> Vec<usize> {
    // These two strip double quotes from around the value. ROCR does not.
    let quoted = list.trim_matches(' ').strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    let mut places = Vec::new();
    for entry in quoted.unwrap_or(list).split(',') {
        // Here only a bad entry ends the list, and a repeated one is passed over.
        let Some(place) = exact_place_of(entry, from_rocr) else { break };
        if !places.contains(&place) {
            places.push(place);
        }
    }
    places
}

/// The GPUs at those places; all, if the variable is unset.
pub fn filter<'g>(from_rocr: &[&'g Gpu], list: Option<&str>) -> Vec<&'g Gpu> {
    let Some(list) = list else { return from_rocr.to_vec() };
    places_named(from_rocr, list).into_iter().map(|place| from_rocr[place]).collect()
}

/// OpenCL and HIP allow no space, leading zero or other case, and take the first GPU with an id.
fn exact_place_of(entry: &str, gpus: &[&Gpu]) -> Option<usize> {
    if entry.starts_with("GPU-") {
        return gpus
            .iter()
            .position(|gpu| gpu.printed_id().is_some_and(|id| id.starts_with(entry)));
    }
    (0..gpus.len()).find(|place| place.to_string() == entry)
}

/// For ROCR an entry is an index, or a start of `GPU-<unique id>` that only one GPU has.
fn place_of(entry: &str, gpus: &[&Gpu]) -> Option<usize> {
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
