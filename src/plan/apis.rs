//! What each API other than OpenCL gets under some rules.

use super::amd_lists::AmdLists;
use super::amd_start::AmdStart;
use super::cuda::{self, CudaGpu};
use super::gpus::{Chooser, Purpose};
use super::machine::Machine;
use super::{graphics, vulkan};
use crate::config::{Api, Facts, Rules};
use crate::inventory::{Access, Gpu, PciAddress, addresses};

/// It covers every API, steered or not.
#[derive(Debug, Default)]
pub struct Plan {
    pub amd: AmdLists,
    pub amd_start: AmdStart,
    /// `None` if we do not know which GPUs CUDA has.
    pub cuda: Option<Vec<CudaGpu>>,
    /// Whether CUDA is to get anything else than it would without us.
    pub changes_cuda: bool,
    /// The visible GPUs that are ours to use and that no vendor's variable hides, in order.
    pub usable: Vec<PciAddress>,
    /// A rule chose, ordered or hid a GPU.
    pub has_effect: bool,
    /// What Vulkan lists, if each GPU that can draw has a driver for it.
    pub vulkan: Vec<PciAddress>,
    pub needs_vulkan_layer: bool,
    /// The GPU that OpenGL is to prefer.
    pub graphics: Option<PciAddress>,
    /// A rule asks for a fact that only OpenCL's drivers know, and they were not asked. The GPUs
    /// that it may match are visible.
    pub needs_drivers: bool,
}

impl Plan {
    /// `devices` are OpenCL's, if its drivers were asked.
    pub fn new(machine: &Machine, rules: &Rules, devices: Option<&[&Facts]>) -> Self {
        let amd_start = AmdStart::new(machine, rules);
        let chooser = Chooser::new(machine, rules, devices, &amd_start);
        let mut plan = Self {
            amd: AmdLists::new(machine, &amd_start, &chooser),
            amd_start,
            needs_drivers: chooser.needs_drivers(),
            ..Self::default()
        };
        plan.choose_for_cuda(machine, rules, &chooser);

        let choice = chooser.among_all(Purpose::AnyVendor);
        plan.usable = plan.usable_among(&choice.gpus, machine);
        plan.has_effect = choice.has_effect;
        plan.choose_for_graphics(machine, rules, &chooser);
        plan
    }

    fn choose_for_graphics(&mut self, machine: &Machine, rules: &Rules, chooser: &Chooser) {
        let choice = chooser.among_all(Purpose::Graphics);
        let chosen = choice.gpus.iter().filter_map(|&address| machine.gpu_at(address));
        let chosen: Vec<&Gpu> = chosen.filter(|gpu| graphics::has_vulkan(gpu)).collect();
        self.vulkan = addresses(&chosen);
        self.needs_vulkan_layer = choice.has_effect || vulkan::needs_layer(rules);
        if choice.has_effect && graphics::users_choice(&machine.environment).is_none() {
            let is_skipped = |gpu: &&Gpu| rules.skips_gpu(&machine.facts_of(gpu)).is_some();
            let usable = self.usable.iter().filter_map(|&address| machine.gpu_at(address));
            let mut gpus = chosen.into_iter().take(1).filter(is_skipped).chain(usable);
            self.graphics = gpus.find(|gpu| graphics::can_render(gpu)).map(|gpu| gpu.address);
        }
    }

    fn choose_for_cuda(&mut self, machine: &Machine, rules: &Rules, chooser: &Chooser) {
        let unsteered = machine.gpus_of_cuda(rules);
        let mut offered: Vec<PciAddress> = match &unsteered {
            Some(gpus) => gpus.iter().map(|gpu| gpu.address).collect(),
            None => machine.nvidias().map(|gpu| gpu.address).collect(),
        };
        offered.dedup();
        let has_list = machine.environment.has(cuda::VISIBLE_DEVICES);
        let choice = chooser.among(&offered, has_list, Purpose::VendorsApi);

        // CUDA's own order has the fastest GPU first, which we do not undo unless we are asked to.
        let is_order_known =
            has_list || cuda::is_in_address_order(offered.len(), &machine.environment);
        let reorders = match is_order_known {
            true => choice.gpus != offered,
            false => choice.is_ranked || rules.apis.is_some(),
        };
        // CUDA may have GPUs where the kernel shows none, as under WSL, and a pin fails closed.
        let is_blind = !machine.gpus.iter().any(Gpu::is_of_compute_vendor)
            && rules.is_pinned()
            && !chooser.spares_other_vendors;
        self.changes_cuda = reorders || choice.gpus.len() < offered.len() || is_blind;
        self.cuda = match unsteered {
            _ if choice.gpus.is_empty() => Some(Vec::new()),
            unsteered if !self.changes_cuda => machine.cuda.clone().or(unsteered),
            None => None,
            Some(gpus) => {
                let at = |&address| gpus.iter().filter(move |gpu| gpu.address == address).cloned();
                Some(choice.gpus.iter().flat_map(at).collect())
            }
        };
    }

    /// A vendor's GPUs swap places among themselves, to be in the order of its runtime.
    fn usable_among(&self, chosen: &[PciAddress], machine: &Machine) -> Vec<PciAddress> {
        let is_chosen = |gpu: &PciAddress| chosen.contains(gpu);
        let mut of_amd = self.amd.rocr.iter().copied().filter(is_chosen);
        let mut of_cuda = self.cuda.iter().flatten().map(|gpu| gpu.address).filter(is_chosen);
        let mut usable = Vec::new();
        for gpu in chosen.iter().filter_map(|&address| machine.gpu_at(address)) {
            if self.amd.rocr.contains(&gpu.address) {
                usable.extend(of_amd.next());
            } else if self.position(Api::Cuda, gpu.address).is_some() {
                usable.extend(of_cuda.next());
            } else if gpu.kfd_node.is_some() || (gpu.is_nvidias_own() && self.cuda.is_some()) {
                continue;
            } else if gpu.access.is_none_or(|access| access == Access::Allowed) {
                usable.push(gpu.address);
            }
        }
        usable
    }

    /// The index that a program sees, if the API is steered. OpenCL's is in its own view.
    pub fn position(&self, api: Api, gpu: PciAddress) -> Option<usize> {
        match api {
            Api::OpenCl => None,
            Api::Hip => self.amd.hip.iter().position(|&other| other == gpu),
            Api::Cuda => self.cuda.as_ref()?.iter().position(|other| other.address == gpu),
            Api::Vulkan => self.vulkan.iter().position(|&other| other == gpu),
            Api::OpenGl => (self.graphics == Some(gpu)).then_some(0),
        }
    }
}
