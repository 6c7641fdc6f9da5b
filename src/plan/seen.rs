//! The GPUs that a program of HIP, CUDA or Vulkan has, by a plan or by its variables alone.

use super::amd_lists::AmdLists;
use super::apis::Plan;
use super::environment::drivers_variables;
use super::machine::Machine;
use super::{cuda, graphics, rocr};
use crate::config::{Api, Rules};
use crate::host::Variables;
use crate::inventory::{Gpu, Isa, PciAddress};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Seen {
    pub address: PciAddress,
    /// What its kernels are built for, if that is not the chip's own ISA.
    pub foreign_isa: Option<Isa>,
}

impl Seen {
    fn at(address: PciAddress) -> Self {
        Self { address, foreign_isa: None }
    }

    fn with_isa(gpu: &Gpu, isa: Option<Isa>) -> Self {
        Self { address: gpu.address, foreign_isa: isa.filter(|&isa| Some(isa) != gpu.isa) }
    }

    /// What a program with these variables has, if nothing of ours is loaded into it. `None` if
    /// only a driver can tell. Vulkan's come in no particular order.
    pub fn by_variables(
        api: Api,
        variables: &Variables,
        machine: &Machine,
        rules: &Rules,
    ) -> Option<Vec<Self>> {
        match api {
            Api::Hip => Some(of_amd(variables, machine, |lists| lists.hip)),
            Api::Cuda => {
                let mut gpus = machine.cuda.clone().or_else(|| machine.gpus_of_cuda(rules))?;
                // The machine's own list has been applied, and one of ours lies within that.
                let name = cuda::VISIBLE_DEVICES;
                if variables.get(name) != machine.environment.get(name) {
                    gpus = cuda::visible(&gpus, variables)?;
                }
                Some(gpus.iter().map(|gpu| Self::at(gpu.address)).collect())
            }
            Api::Vulkan => {
                let gpus = machine.gpus.iter().filter(|gpu| graphics::has_vulkan(gpu));
                let gpus = gpus.filter(|gpu| gpu.is_of_compute_vendor());
                Some(gpus.map(|gpu| Self::at(gpu.address)).collect())
            }
            Api::OpenCl | Api::OpenGl => None,
        }
    }

    /// Likewise for AMD's OpenCL, if that supports every GPU.
    pub fn in_amds_opencl(variables: &Variables, machine: &Machine) -> Vec<Self> {
        of_amd(variables, machine, |lists| lists.opencl)
    }

    /// What the rules give this API. One that they do not steer keeps what it has.
    pub fn by_plan(api: Api, plan: &Plan, machine: &Machine, rules: &Rules) -> Option<Vec<Self>> {
        match api {
            _ if !rules.steers(api) => {
                Self::by_variables(api, &machine.environment, machine, rules)
            }
            Api::Hip => {
                let gpus = plan.amd.hip.iter().filter_map(|&address| machine.gpu_at(address));
                let seen = |gpu| Self::with_isa(gpu, plan.amd_start.isa_of(gpu, machine));
                Some(gpus.map(seen).collect())
            }
            Api::Cuda => {
                Some(plan.cuda.as_ref()?.iter().map(|gpu| Self::at(gpu.address)).collect())
            }
            Api::Vulkan => Some(plan.vulkan.iter().copied().map(Self::at).collect()),
            Api::OpenCl | Api::OpenGl => None,
        }
    }
}

fn of_amd(
    variables: &Variables,
    machine: &Machine,
    list: fn(AmdLists) -> Vec<PciAddress>,
) -> Vec<Seen> {
    if machine.gpus.iter().any(rocr::stops_runtime) {
        return Vec::new();
    }
    let machine = Machine { environment: drivers_variables(variables), ..machine.clone() };
    let gpus = list(AmdLists::unsteered(&machine));
    let gpus = gpus.into_iter().filter_map(|address| machine.gpu_at(address));
    gpus.map(|gpu| Seen::with_isa(gpu, machine.asked_isa(gpu))).collect()
}
