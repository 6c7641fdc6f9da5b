//! A plan, for a container that has no clsteer: device files and environment variables.

use super::amd_lists::AmdLists;
use super::amd_start::{AmdStart, IsaChange};
use super::apis::Plan;
use super::cuda::{self, CudaGpu};
use super::machine::Machine;
use super::rocr;
use crate::config::Api;
use crate::host::{Changes, Variables};
use crate::inventory::{Access, Gpu, PciAddress, RenderNode, addresses};

pub struct Container {
    /// Whether it needs `/dev/kfd`.
    pub has_amds: bool,
    /// Of every GPU that NVIDIA's driver does not run.
    pub render_nodes: Vec<RenderNode>,
    pub cuda: Vec<CudaGpu>,
    /// They count within the container's own GPUs.
    pub variables: Changes,
    /// GPUs beside which ROCm 7 shows no other. Under a device cgroup, these are visible ones that
    /// the container does not get. Without one, it has their render nodes.
    pub too_old: Vec<PciAddress>,
    /// Its GPUs get their ISAs only if the image has ROCm 6.3 or later.
    pub needs_node_overrides: bool,
}

impl Container {
    /// Without a device cgroup, AMD's runtime needs the render node of every AMD GPU, so the
    /// container gets them all, and a visibility mask.
    pub fn new(plan: &Plan, host: &Machine, has_device_cgroup: bool) -> Self {
        // Nothing in there could keep a GPU from HIP alone, so OpenCL gets HIP's.
        let visible = plan.amd.hip.iter().filter_map(|&address| host.gpu_at(address));
        let (mut too_old, mut of_amd): (Vec<_>, Vec<_>) = visible.partition(|gpu| is_too_old(gpu));
        if of_amd.is_empty() {
            of_amd = std::mem::take(&mut too_old);
        }
        let usable = plan.usable.iter().filter_map(|&address| host.gpu_at(address));
        let others = usable.filter(|gpu| gpu.kfd_node.is_none() && !gpu.is_nvidias_own());
        let mut opened = of_amd.clone();
        if !has_device_cgroup && !of_amd.is_empty() {
            opened = rocr::numbered(&host.gpus);
            too_old = opened.clone();
            too_old.retain(|gpu| is_too_old(gpu) && !of_amd.iter().any(|gpu| is_too_old(gpu)));
        }
        let given = opened.iter().copied().chain(others);
        let cuda = plan.cuda.clone().unwrap_or_default();

        let listed = addresses(&of_amd);
        let inside = seen_from_inside(host, &addresses(&opened));
        let isa_change = |gpu: &&Gpu| {
            let given = plan.amd_start.isa_of(gpu, host);
            (given != gpu.isa).then_some(IsaChange { address: gpu.address, asked: None, given })
        };
        let inner_plan = Plan {
            amd: AmdLists { rocr: listed.clone(), opencl: listed.clone(), hip: listed },
            amd_start: AmdStart {
                isas: of_amd.iter().filter_map(isa_change).collect(),
                ..AmdStart::default()
            },
            // An engine keeps no order, so one that was chosen needs CUDA's variable.
            changes_cuda: cuda.len() > 1
                && (plan.changes_cuda || host.environment.has(cuda::VISIBLE_DEVICES)),
            cuda: Some(cuda.clone()),
            ..Plan::default()
        };
        Self {
            has_amds: !of_amd.is_empty(),
            render_nodes: given.filter_map(|gpu| gpu.render_node).collect(),
            cuda,
            variables: inner_plan.variables(&inside, &[Api::Hip, Api::Cuda].into()),
            too_old: addresses(&too_old),
            needs_node_overrides: inner_plan.needs_node_overrides(&inside),
        }
    }

    pub fn has_gpus(&self) -> bool {
        !self.render_nodes.is_empty() || !self.cuda.is_empty()
    }
}

/// ROCm 7.2 shows no GPU at all beside such a chip, and we cannot know the image's version.
fn is_too_old(gpu: &Gpu) -> bool {
    gpu.isa.is_some_and(|isa| isa.major < 9)
}

/// A container inherits no variable, and AMD's runtime counts only the nodes that it can open.
fn seen_from_inside(host: &Machine, given: &[PciAddress]) -> Machine {
    let mut hardware = host.hardware.clone();
    for node in &mut hardware.kfd {
        if node.address.is_some_and(|address| !given.contains(&address)) {
            node.access = Some(Access::Withheld);
        }
    }
    Machine::new(hardware, &Variables::default())
}
