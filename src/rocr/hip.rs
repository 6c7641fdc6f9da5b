//! Keeps what we do for OpenCL from harming HIP in the same process, as the two share one ROCR.
//!
//! HIP is steered by its variables alone, and its programs hold code only for the ISAs that those
//! lead them to expect. One GPU of another ISA in its list fails a launch on any GPU.

#![forbid(unsafe_code)]

use log::info;

use crate::host::image::Image;
use crate::inventory::{Gpu, PciAddress, addresses};
use crate::plan::{AmdLists, AmdStart, IsaChange, Machine, hip};

const IN_HIPS_NAME: &str = "amdhip";

fn is_hip(image: &Image) -> bool {
    image.own_symbol(c"hipGetDeviceCount").is_some()
}

pub fn is_hips_code(address: usize) -> bool {
    Image::named_and_containing(IN_HIPS_NAME, address).as_ref().is_some_and(is_hip)
}

/// Takes back each change of an ISA that HIP would meet, where the `real` variables do not announce
/// it. The result is the unannounced changes that stay, which the tool must keep from HIP.
pub fn withhold_surprises(
    changes: &mut AmdStart,
    offered: &[PciAddress],
    machine: &Machine,
    real: &Machine,
) -> Vec<PciAddress> {
    let mut surprising: Vec<&Gpu> = offered.iter().filter_map(|&gpu| machine.gpu_at(gpu)).collect();
    surprising.retain(|gpu| {
        !changes.skips(gpu.address)
            && changes.isa_of(gpu, machine) != real.asked_isa(gpu).or(gpu.isa)
    });
    if surprising.is_empty() {
        return Vec::new();
    }
    // A program that has loaded HIP may count its GPUs by the variables, as PyTorch does.
    let is_loaded = Image::all_named(IN_HIPS_NAME).iter().any(is_hip);
    let (has_list, of_hip) =
        (hip::list_variable(&real.environment).is_some(), AmdLists::unsteered(real).hip);
    let would_meet = |gpu: &&Gpu| match has_list {
        true => of_hip.contains(&gpu.address) && (is_loaded || of_hip.len() > 1),
        false => is_loaded,
    };
    let (met, kept): (Vec<&Gpu>, Vec<&Gpu>) = surprising.into_iter().partition(would_meet);
    for gpu in met {
        info!("{}: keeps the ISA that the variables ask for, as HIP would see it", gpu.address);
        let (address, asked, given) = (gpu.address, machine.asked_isa(gpu), real.asked_isa(gpu));
        changes.isas.retain(|change| change.address != address);
        changes.isas.extend((asked != given).then_some(IsaChange { address, asked, given }));
    }
    addresses(&kept)
}
