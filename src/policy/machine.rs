//! Plain facts about one machine: its GPUs, and the variables that their drivers read.
//!
//! This is part of the machine file (`docs/machine-files.md`). Stored files must keep opening, so a
//! field may be added but never renamed.

use serde::{Deserialize, Serialize};

use super::amd::{self, AmdStart};
use super::env::driver_env;
use super::env_journal;
use super::nvidia::{self, CudaGpu};
use crate::config::{Order, Properties, Rules};
use crate::gpu::{Access, Gpu, Hardware, Isa, PciAddress};
use crate::sys::Env;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Machine {
    /// Only what [`drivers_variables`] picks.
    pub environment: Env,
    /// What clsteer had changed inside AMD's runtime when OpenCL's devices were listed.
    #[serde(skip_serializing_if = "AmdStart::is_empty")]
    pub amd_runtime: AmdStart,
    /// Whether AMD's runtime reads `HSA_OVERRIDE_GFX_VERSION_<n>`, if we have looked.
    pub has_node_overrides: Option<bool>,
    /// The GPUs that AMD's runtime passes over as unsupported, if we have looked.
    #[serde(skip)]
    pub dropped_by_amd: Vec<PciAddress>,
    /// What NVIDIA's driver lists, if it was asked.
    pub cuda: Option<Vec<CudaGpu>>,
    /// What Intel's driver lists, if it was asked.
    #[serde(skip)]
    pub intel: Option<Vec<PciAddress>>,
    /// Its tables stand at the top level of a file, beside these.
    #[serde(skip)]
    pub hardware: Hardware,
    /// Those of `hardware`, in the default order.
    #[serde(skip)]
    pub gpus: Vec<Gpu>,
}

impl Machine {
    pub fn new(hardware: Hardware, env: &Env) -> Self {
        Self { environment: driver_env(env), ..Self::default() }.on(hardware)
    }

    pub fn on(self, hardware: Hardware) -> Self {
        Self { gpus: Gpu::all(&hardware), hardware, ..self }
    }

    pub fn gpu_at(&self, address: PciAddress) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.address == address)
    }

    pub fn has_nvidias(&self) -> bool {
        self.gpus.iter().any(Gpu::is_nvidias_own)
    }

    /// The kernel's facts, and the ISA that the variables ask for.
    pub fn properties_of(&self, gpu: &Gpu) -> Properties {
        Properties { asked_isa: self.asked_isa(gpu), ..Properties::of_gpu(gpu) }
    }

    /// The same, completed by NVIDIA's driver and by the first of the GPU's OpenCL devices.
    pub fn properties_with_devices(&self, gpu: &Gpu, devices: &[&Properties]) -> Properties {
        let mut properties = self.properties_of(gpu);
        let by_cuda = self.cuda.iter().flatten().find(|other| other.address == gpu.address);
        properties.uuid = properties.uuid.or(by_cuda.map(|found| found.uuid));
        if let Some(claimed) = devices.iter().find(|device| device.address == Some(gpu.address)) {
            properties.index = claimed.index;
            properties.model = claimed.model.clone().or(properties.model);
            properties.vendor = properties.vendor.or(claimed.vendor.clone());
            properties.isa = properties.isa.or(claimed.isa);
            properties.uuid = properties.uuid.or(claimed.uuid);
            properties.compute_units = properties.compute_units.or(claimed.compute_units);
            properties.memory = claimed.memory.or(properties.memory);
            if claimed.kind.is_integrated().is_some() {
                properties.kind = claimed.kind;
            }
        }
        properties
    }

    /// The ISA that the variables make AMD's runtime compile for, if they name one.
    pub fn asked_isa(&self, gpu: &Gpu) -> Option<Isa> {
        gpu.kfd_node?;
        Isa::from_override(self.node_override_for(gpu).or(self.environment.get(amd::OVERRIDE))?)
    }

    pub fn node_override_for(&self, gpu: &Gpu) -> Option<&str> {
        let number = amd::node_number(&self.hardware, gpu.address)?;
        self.environment.get(&amd::node_override(number)).filter(|_| self.reads_node_overrides())
    }

    /// Assume ROCm 6.3 or later, unless we have seen an older one.
    pub fn reads_node_overrides(&self) -> bool {
        self.has_node_overrides != Some(false)
    }

    /// The GPUs that AMD's OpenCL lists, in its order, if it supports them all.
    pub fn expected_of_rocm(&self) -> Vec<&Gpu> {
        let mask = self.environment.get(amd::GPU_DEVICE_ORDINAL);
        let mut gpus = amd::apply_mask(&self.gpus_of_rocr(), mask);
        gpus.retain(|gpu| !self.amd_runtime.skips(gpu.address));
        gpus
    }

    /// Whether AMD's OpenCL has no GPU only because we skipped or masked them all.
    pub fn is_rocm_emptied_by_rules(&self) -> bool {
        let has_intervened = !self.amd_runtime.skipped.is_empty()
            || env_journal::is_ours(amd::ROCR_VISIBLE_DEVICES, &self.environment);
        has_intervened
            && !amd::numbered(&self.gpus).is_empty()
            && self.expected_of_rocm().is_empty()
    }

    /// The GPUs that ROCR hands to OpenCL and HIP without us, in its order.
    pub fn gpus_of_rocr(&self) -> Vec<&Gpu> {
        let mut gpus = amd::visible_to_rocr(&self.gpus, &self.environment);
        gpus.retain(|gpu| !self.dropped_by_amd.contains(&gpu.address));
        gpus
    }

    /// What CUDA lists without us: by the kernel, or else by its driver. `None` if neither tells.
    pub fn gpus_of_cuda(&self, rules: &Rules) -> Option<Vec<CudaGpu>> {
        self.cuda_by_kernel(rules).or_else(|| self.cuda.clone())
    }

    /// Those that we may open, in the order of their addresses.
    pub fn nvidias(&self) -> impl Iterator<Item = &Gpu> {
        let may_be_opened = |gpu: &&Gpu| gpu.access.is_none_or(|access| access == Access::Allowed);
        self.gpus.iter().filter(|gpu| gpu.is_nvidias_own()).filter(may_be_opened)
    }

    fn cuda_by_kernel(&self, rules: &Rules) -> Option<Vec<CudaGpu>> {
        let environment = &self.environment;
        let all: Vec<CudaGpu> = self
            .nvidias()
            .map(|gpu| Some(CudaGpu { address: gpu.address, uuid: gpu.uuid?, instance: None }))
            .collect::<Option<_>>()?;
        let needs_drivers_order = matches!(rules.order, Some(Order::Keep))
            && !environment.has(nvidia::CUDA_VISIBLE_DEVICES)
            && !nvidia::is_in_address_order(all.len(), environment);
        if needs_drivers_order { None } else { nvidia::visible(&all, environment) }
    }
}
