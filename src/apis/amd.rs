//! One plan for AMD's OpenCL and HIP, which share ROCR, and the variables that express it.

use super::environment::{DriverEnvironment, Exports};
use super::rocr::{self, Changes, Runtime};
use super::{cuda, hip};
use crate::inventory::{Gpu, Isa, PciAddress, addresses};
use crate::policy::GpuPolicy;

/// The three lists are in one order.
#[derive(Debug, Default)]
pub struct AmdPlan {
    /// What either API gets.
    pub rocr: Vec<PciAddress>,
    pub opencl: Vec<PciAddress>,
    pub hip: Vec<PciAddress>,
}

impl AmdPlan {
    /// `from_rocr` are the GPUs that ROCR's variable names. `is_there` says which of them start.
    pub fn new(
        from_rocr: &[&Gpu],
        is_there: impl Fn(PciAddress) -> bool,
        environment: &DriverEnvironment,
        changes: &Changes,
        policy: &GpuPolicy,
    ) -> Self {
        let policy = &policy.clone().with_unfit(|gpu| changes.leaves_unfit(gpu));
        let mut started = from_rocr.to_vec();
        started.retain(|gpu| is_there(gpu.address));
        let of_opencl =
            addresses(&rocr::filter(&started, environment.get(rocr::OPENCL_VISIBLE_DEVICES)));
        let of_hip = policy.choose(&addresses(&hip::visible(from_rocr, environment)), false);

        // HIP's variable only bounds. The order is the one that OpenCL has, so that the two agree.
        let mut offered = of_opencl.clone();
        let is_hips_alone = |gpu: &PciAddress| of_hip.contains(gpu) && !of_opencl.contains(gpu);
        offered.extend(addresses(&started).into_iter().filter(is_hips_alone));
        let is_users_order = rocr::OPENCL_FILTERS.iter().any(|name| environment.has(name));
        let rocr = policy.for_opencl().choose(&offered, is_users_order);

        let within = |named: &[PciAddress]| -> Vec<PciAddress> {
            rocr.iter().copied().filter(|gpu| named.contains(gpu)).collect()
        };
        let hip = hip::without_spared(within(&of_hip), changes);
        Self { opencl: within(&of_opencl), hip, rocr }
    }

    pub fn export(&self, runtime: &Runtime, changes: &Changes, exports: &mut Exports) {
        let Runtime { gpus, hardware, environment, .. } = *runtime;
        if rocr::numbered(gpus).is_empty() {
            return;
        }
        exports.set(rocr::VISIBLE_DEVICES, rocr::list_naming(&self.rocr, gpus));
        if self.opencl != self.rocr || environment.has(rocr::OPENCL_VISIBLE_DEVICES) {
            exports.set(rocr::OPENCL_VISIBLE_DEVICES, self.indexes_of(&self.opencl));
        }
        // It is left unset where it can be, as it would beat a program's own CUDA_VISIBLE_DEVICES.
        let has_list =
            hip::visible_list(environment).is_some() || exports.sets(cuda::VISIBLE_DEVICES);
        if self.hip != self.rocr || has_list {
            exports.set(hip::VISIBLE_DEVICES, self.indexes_of(&self.hip));
        }
        for change in changes.isas.iter().filter(|change| self.rocr.contains(&change.address)) {
            if let Some(number) = rocr::node_number(hardware, change.address) {
                exports.set_replaceable(&rocr::node_override(number), change.as_node_override());
            }
        }
    }

    fn indexes_of(&self, gpus: &[PciAddress]) -> String {
        let index = |gpu| self.rocr.iter().position(|other| other == gpu);
        gpus.iter().filter_map(index).map(|index| index.to_string()).collect::<Vec<_>>().join(",")
    }

    /// Whether HIP gets a GPU that needs an override of its own.
    pub fn needs_node_overrides(&self, changes: &Changes) -> bool {
        self.hip.iter().any(|&gpu| changes.isa_at(gpu).is_some())
    }

    /// For a runtime without per-node overrides, which has only the global one to serve every GPU.
    /// False if no value of that does.
    pub fn export_one_override(
        &self,
        runtime: &Runtime,
        changes: &Changes,
        exports: &mut Exports,
    ) -> bool {
        let gpus: Vec<&Gpu> =
            runtime.gpus.iter().filter(|gpu| self.rocr.contains(&gpu.address)).collect();
        let wanted = |gpu: &Gpu| match changes.isa_at(gpu.address) {
            Some(change) => change.given.or(gpu.isa),
            None => runtime.facts_of(gpu).asked_isa.or(gpu.isa),
        };
        let serves_all =
            |value: &Option<Isa>| gpus.iter().all(|gpu| value.or(gpu.isa) == wanted(gpu));
        match [None, gpus.first().and_then(|gpu| wanted(gpu))].into_iter().find(serves_all) {
            Some(Some(isa)) => exports.set(rocr::OVERRIDE, isa.as_override()),
            Some(None) => exports.unset(rocr::OVERRIDE),
            None => return false,
        }
        true
    }
}
