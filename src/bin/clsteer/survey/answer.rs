//! What a probing child tells its parent about a library.

use clsteer::host::text::shortened;
use clsteer::inventory::{Isa, PciAddress};
use clsteer::opencl::loader::Loader;
use clsteer::opencl::model::PlatformClaims;
use clsteer::plan::AmdStart;
use clsteer::plan::cuda::CudaGpu;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    #[default]
    Works,
    NoPlatform,
    Clsteer,
    Skipped,
    /// The `.icd` file itself.
    Unreadable,
    DoesNotLoad,
    /// For 32-bit programs, or the reverse.
    OtherClass,
    NotADriver,
    Crashes,
    Hangs,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Answer {
    pub state: State,
    pub detail: String,
    /// The last that the library printed, if it went on to answer.
    pub message: String,
    /// The same for every name of one library, if it loads.
    pub resolved: Option<String>,
    pub platforms: Vec<PlatformClaims>,
    /// If it has AMD's runtime, and we could steer that.
    pub amd_runtime: Option<AmdStart>,
    /// If the library is a loader.
    pub loader: Option<Loader>,
    /// If it is CUDA's driver.
    pub cuda: Option<Vec<CudaGpu>>,
    /// If it is or has AMD's ROCR: whether that has per-node overrides.
    pub has_node_overrides: Option<bool>,
    /// If it is ROCR, and was to be started.
    pub agents: Option<Vec<PciAddress>>,
    /// If it was to be started as an API.
    pub seen: Vec<SeenDevice>,
}

/// A device as a program gets it. It is part of a machine file, so a field may be added but never
/// renamed.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SeenDevice {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    pub is_gpu: bool,
    pub address: Option<PciAddress>,
    /// What AMD's runtime wants code for.
    pub isa: Option<Isa>,
    /// Why a small kernel did not build for it.
    pub build_failure: Option<String>,
}

impl SeenDevice {
    pub fn gpu(address: Option<PciAddress>) -> Self {
        Self { is_gpu: true, address, ..Self::default() }
    }
}

impl State {
    pub fn has_failed(self) -> bool {
        matches!(self, Self::Crashes | Self::Hangs | Self::DoesNotLoad)
    }
}

impl Answer {
    pub fn failed(state: State, detail: &str) -> Self {
        Self { state, detail: shortened(detail, 400), ..Self::default() }
    }

    pub fn device_count(&self) -> usize {
        let of_platforms: usize =
            self.platforms.iter().map(|platform| platform.devices.len()).sum();
        of_platforms + self.seen.iter().filter(|device| device.is_gpu).count()
    }
}
