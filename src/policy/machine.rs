//! One machine: its GPUs, the environment variables that their drivers read, and what each driver
//! would list without clsteer.

use serde::{Deserialize, Serialize};

use super::amd::{self, RocrChanges};
use super::env::driver_env;
use super::nvidia::{self, CudaGpu};
use super::{env_journal, graphics};
use crate::config::{Api, Order, Properties, Rules};
use crate::gpu::{Access, Gpu, Hardware, Isa, PciAddress};
use crate::sys::Env;

/// The input of every decision, beside the rules.
///
/// This is part of the machine file (`docs/machine-files.md`). Stored files must keep opening, so a
/// stored field may be added but never renamed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Machine {
    /// The environment variables that [`driver_env`] keeps.
    pub environment: Env,
    /// What clsteer had changed inside AMD's runtime when OpenCL's devices were listed.
    #[serde(skip_serializing_if = "RocrChanges::is_empty")]
    pub amd_runtime: RocrChanges,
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
    /// What the kernel reports. A machine file has its tables at the top level.
    #[serde(skip)]
    pub hardware: Hardware,
    /// The GPUs of `hardware`, in the default order.
    #[serde(skip)]
    pub gpus: Vec<Gpu>,
}

impl Machine {
    pub fn new(hardware: Hardware, env: &Env) -> Self {
        Self { environment: driver_env(env), ..Self::default() }.with_hardware(hardware)
    }

    pub fn with_hardware(self, hardware: Hardware) -> Self {
        Self { gpus: Gpu::all(&hardware), hardware, ..self }
    }

    /// A copy for planning a program that starts in another environment. To ask only what such a
    /// program sees, use [`Self::visible_in`] or [`Self::rocr_gpus_in`].
    pub fn with_env(&self, env: &Env) -> Self {
        Self { environment: driver_env(env), ..self.clone() }
    }

    /// The GPUs that a program gets in `env` if nothing of clsteer is loaded into it. `None` if only
    /// a driver can tell, as for OpenCL and OpenGL. Vulkan's come in no particular order.
    pub fn visible_in(&self, api: Api, env: &Env, rules: &Rules) -> Option<Vec<VisibleGpu>> {
        match api {
            Api::Hip => Some(self.visible_through_rocr(env, amd::hip_mask(env))),
            Api::Cuda => {
                let mut gpus = self.cuda.clone().or_else(|| self.cuda_gpus(rules))?;
                // The machine's own mask is applied already, and any of ours lies within that.
                let name = nvidia::CUDA_VISIBLE_DEVICES;
                if env.get(name) != self.environment.get(name) {
                    gpus = nvidia::visible(&gpus, env)?;
                }
                Some(gpus.iter().map(|gpu| VisibleGpu::native(gpu.address)).collect())
            }
            Api::Vulkan => {
                let gpus = self.gpus.iter().filter(|gpu| graphics::has_vulkan(gpu));
                let gpus = gpus.filter(|gpu| gpu.has_compute_vendor());
                Some(gpus.map(|gpu| VisibleGpu::native(gpu.address)).collect())
            }
            Api::OpenCl | Api::OpenGl => None,
        }
    }

    /// The same for AMD's OpenCL, if that supports every GPU.
    pub fn visible_to_rocm_opencl_in(&self, env: &Env) -> Vec<VisibleGpu> {
        self.visible_through_rocr(env, env.get(amd::GPU_DEVICE_ORDINAL))
    }

    fn visible_through_rocr(&self, env: &Env, api_mask: Option<&str>) -> Vec<VisibleGpu> {
        if self.gpus.iter().any(amd::stops_runtime) {
            return Vec::new();
        }
        let gpus = amd::apply_mask(&self.rocr_gpus_in(env), api_mask);
        gpus.into_iter().map(|gpu| VisibleGpu::new(gpu, self.asked_isa_in(gpu, env))).collect()
    }

    pub fn gpu_at(&self, address: PciAddress) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.address == address)
    }

    pub fn has_nvidia_gpus(&self) -> bool {
        self.gpus.iter().any(Gpu::has_nvidia_driver)
    }

    /// A GPU's properties from the kernel, and the ISA that the environment asks for.
    pub fn properties_of(&self, gpu: &Gpu) -> Properties {
        Properties { asked_isa: self.asked_isa(gpu), ..Properties::from_gpu(gpu) }
    }

    /// The same, completed by NVIDIA's driver and by the first of the GPU's OpenCL devices.
    pub fn properties_with_devices(&self, gpu: &Gpu, devices: &[&Properties]) -> Properties {
        let mut properties = self.properties_of(gpu);
        let by_cuda = self.cuda.iter().flatten().find(|other| other.address == gpu.address);
        properties.uuid = properties.uuid.or(by_cuda.map(|found| found.uuid));
        if let Some(device) = devices.iter().find(|device| device.address == Some(gpu.address)) {
            properties.index = device.index;
            properties.model = device.model.clone().or(properties.model);
            properties.vendor = properties.vendor.or(device.vendor.clone());
            properties.isa = properties.isa.or(device.isa);
            properties.uuid = properties.uuid.or(device.uuid);
            properties.compute_units = properties.compute_units.or(device.compute_units);
            properties.memory = device.memory.or(properties.memory);
            if device.kind.is_integrated().is_some() {
                properties.kind = device.kind;
            }
        }
        properties
    }

    /// The ISA that the environment makes AMD's runtime compile for, if it names one.
    pub fn asked_isa(&self, gpu: &Gpu) -> Option<Isa> {
        self.asked_isa_in(gpu, &self.environment)
    }

    /// The same in another environment.
    pub fn asked_isa_in(&self, gpu: &Gpu, env: &Env) -> Option<Isa> {
        gpu.kfd_node?;
        Isa::from_override(self.node_override_in(gpu, env).or(env.get(amd::OVERRIDE))?)
    }

    /// The value of the GPU's `HSA_OVERRIDE_GFX_VERSION_<n>`, if AMD's runtime reads that.
    pub fn node_override_for(&self, gpu: &Gpu) -> Option<&str> {
        self.node_override_in(gpu, &self.environment)
    }

    fn node_override_in<'e>(&self, gpu: &Gpu, env: &'e Env) -> Option<&'e str> {
        // Finding the number takes a pass over all nodes, and most environments have no such variable.
        amd::overrides(env).find(|(name, _)| *name != amd::OVERRIDE)?;
        let number = amd::node_number(&self.hardware, gpu.address)?;
        env.get(&amd::node_override(number)).filter(|_| self.reads_node_overrides())
    }

    /// Whether AMD's runtime reads per-node overrides. We assume ROCm 6.3 or later, which does,
    /// unless we have seen an older one.
    pub fn reads_node_overrides(&self) -> bool {
        self.has_node_overrides != Some(false)
    }

    /// The GPUs that AMD's OpenCL lists, in its order, if it supports them all.
    pub fn expected_rocm_gpus(&self) -> Vec<&Gpu> {
        let mask = self.environment.get(amd::GPU_DEVICE_ORDINAL);
        let mut gpus = amd::apply_mask(&self.rocr_gpus(), mask);
        gpus.retain(|gpu| !self.amd_runtime.skips(gpu.address));
        gpus
    }

    /// Whether AMD's OpenCL has no GPU only because we skipped or masked them all.
    pub fn is_rocm_emptied_by_rules(&self) -> bool {
        let has_intervened = !self.amd_runtime.skipped.is_empty()
            || env_journal::is_ours(amd::ROCR_VISIBLE_DEVICES, &self.environment);
        has_intervened
            && !amd::numbered(&self.gpus).is_empty()
            && self.expected_rocm_gpus().is_empty()
    }

    /// The GPUs that ROCr hands to OpenCL and HIP without us, in its order.
    pub fn rocr_gpus(&self) -> Vec<&Gpu> {
        self.rocr_gpus_in(&self.environment)
    }

    /// The same in another environment.
    pub fn rocr_gpus_in(&self, env: &Env) -> Vec<&Gpu> {
        let mut gpus = amd::visible_to_rocr(&self.gpus, env);
        gpus.retain(|gpu| !self.dropped_by_amd.contains(&gpu.address));
        gpus
    }

    /// What CUDA lists without us: by the kernel, or else by its driver. `None` if neither tells.
    pub fn cuda_gpus(&self, rules: &Rules) -> Option<Vec<CudaGpu>> {
        self.cuda_by_kernel(rules).or_else(|| self.cuda.clone())
    }

    /// The GPUs with NVIDIA's driver that we may open, in the order of their addresses.
    pub fn nvidia_gpus(&self) -> impl Iterator<Item = &Gpu> {
        let may_be_opened = |gpu: &&Gpu| gpu.access.is_none_or(|access| access == Access::Allowed);
        self.gpus.iter().filter(|gpu| gpu.has_nvidia_driver()).filter(may_be_opened)
    }

    fn cuda_by_kernel(&self, rules: &Rules) -> Option<Vec<CudaGpu>> {
        let env = &self.environment;
        let all: Vec<CudaGpu> = self
            .nvidia_gpus()
            .map(|gpu| Some(CudaGpu { address: gpu.address, uuid: gpu.uuid?, instance: None }))
            .collect::<Option<_>>()?;
        let needs_drivers_order = matches!(rules.order, Some(Order::Keep))
            && !env.has(nvidia::CUDA_VISIBLE_DEVICES)
            && !nvidia::is_in_address_order(all.len(), env);
        if needs_drivers_order { None } else { nvidia::visible(&all, env) }
    }
}

/// A GPU as a program gets it from an API.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VisibleGpu {
    pub address: PciAddress,
    /// The ISA that its kernels are compiled for, if that is not the chip's native one.
    pub foreign_isa: Option<Isa>,
}

impl VisibleGpu {
    pub(super) fn new(gpu: &Gpu, isa: Option<Isa>) -> Self {
        Self { address: gpu.address, foreign_isa: isa.filter(|&isa| Some(isa) != gpu.isa) }
    }

    pub(super) fn native(address: PciAddress) -> Self {
        Self { address, foreign_isa: None }
    }
}
