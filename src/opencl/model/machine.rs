//! Plain facts about one machine: what its drivers claim and what its kernel knows.
//!
//! This is also the machine file (`docs/machine-files.md`). Stored files must keep opening, so a
//! field may be added but never renamed.

use serde::{Deserialize, Serialize};

use super::claims::{DeviceClaims, PlatformClaims};
use crate::apis::cuda::CudaGpu;
use crate::apis::{DriverEnvironment, hip, rocr};
use crate::host::Variables;
use crate::inventory::{Detail, Gpu, Hardware, PciAddress, addresses, id_files};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Machine {
    pub environment: DriverEnvironment,
    #[serde(rename = "platform", skip_serializing_if = "Vec::is_empty")]
    pub platforms: Vec<PlatformClaims>,
    /// What clsteer had changed inside AMD's runtime when that made its claims.
    #[serde(skip_serializing_if = "rocr::Changes::is_empty")]
    pub amd_runtime: rocr::Changes,
    /// What CUDA's driver lists, if it had to be asked.
    pub cuda: Option<Vec<CudaGpu>>,
    /// Whether AMD's runtime reads `HSA_OVERRIDE_GFX_VERSION_<n>`, if we have looked.
    pub has_node_overrides: Option<bool>,
    /// Its tables stand at the top level of a file, beside these.
    #[serde(skip)]
    pub hardware: Hardware,
}

impl Machine {
    /// Adds what the kernel knows to these claims, unless that is `known` already in this detail.
    /// With [`Detail::Quick`] it reads no more than the devices need.
    pub fn with_platforms(
        platforms: Vec<PlatformClaims>,
        variables: &Variables,
        detail: Detail,
        known: Option<&Hardware>,
    ) -> Self {
        let environment = DriverEnvironment::of(variables);
        let mut machine = Self { environment, platforms, ..Self::default() };
        if let Some(hardware) = known {
            machine.hardware = hardware.clone();
        } else if detail != Detail::Quick || machine.devices().any(DeviceClaims::is_card) {
            machine.hardware = Hardware::read(variables.sysfs(), detail);
        }
        let has_no_sysfs = machine.hardware.models.is_empty() && detail == Detail::WithNames;
        if has_no_sysfs || machine.devices().any(DeviceClaims::has_blank_board) {
            machine.read_model_names();
        }
        machine
    }

    /// From this computer's id files, for the ids that the kernel or a driver gives.
    pub fn read_model_names(&mut self) {
        let mut ids = self.hardware.ids();
        ids.extend(self.devices().filter_map(DeviceClaims::pci_id));
        self.hardware.models = id_files::names_for(&ids);
    }

    /// AMD's runtime as it would start on this machine. Unless we know better, it is a current one.
    pub fn amd_runtime_with<'a>(&'a self, gpus: &'a [Gpu]) -> rocr::Runtime<'a> {
        let Self { hardware, environment, .. } = self;
        let has_node_overrides = self.has_node_overrides != Some(false);
        rocr::Runtime { hardware, gpus, environment, has_node_overrides }
    }

    /// The GPUs that AMD's OpenCL lists, in its order, if it supports them all.
    pub fn expected_of_rocm<'g>(&self, gpus: &'g [Gpu]) -> Vec<&'g Gpu> {
        let mut from_rocr = rocr::visible(gpus, &self.environment);
        from_rocr.retain(|gpu| !self.amd_runtime.skips(gpu.address));
        rocr::filter(&from_rocr, self.environment.get(rocr::OPENCL_VISIBLE_DEVICES))
    }

    /// The GPUs that HIP lists without us, in its order, if it supports them all.
    pub fn unsteered_hip(&self, gpus: &[Gpu]) -> Vec<PciAddress> {
        addresses(&hip::visible(&rocr::visible(gpus, &self.environment), &self.environment))
    }

    /// Whether a name from AMD's runtime may be false.
    pub(super) fn has_override(&self) -> bool {
        rocr::overrides(&self.environment).next().is_some() || !self.amd_runtime.isas.is_empty()
    }

    fn devices(&self) -> impl Iterator<Item = &DeviceClaims> {
        self.platforms.iter().flat_map(|platform| &platform.devices)
    }
}
