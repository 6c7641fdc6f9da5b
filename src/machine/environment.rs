//! The variables that change what drivers claim.

use std::collections::BTreeMap;

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "cli", derive(serde::Serialize, serde::Deserialize), serde(transparent))]
pub struct DriverEnvironment(pub BTreeMap<String, String>);

impl DriverEnvironment {
    pub const OVERRIDE: &str = "HSA_OVERRIDE_GFX_VERSION";
    /// AMD's runtime applies these in this order.
    pub const AMD_FILTERS: [&str; 2] = ["ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"];
    pub const NVIDIA_FILTERS: [&str; 1] = ["CUDA_VISIBLE_DEVICES"];
    const WGP_MODE: &str = "GPU_ENABLE_WGP_MODE";

    pub fn includes(name: &str) -> bool {
        name.starts_with(Self::OVERRIDE)
            || Self::AMD_FILTERS.contains(&name)
            || Self::NVIDIA_FILTERS.contains(&name)
            || name == Self::WGP_MODE
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// The global override and those for single nodes, by name and value.
    pub fn overrides(&self) -> impl Iterator<Item = (&str, &str)> {
        let all = self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        all.filter(|(name, _)| name.starts_with(Self::OVERRIDE))
    }

    /// Whether AMD's runtime counts two compute units as one, from gfx10 on.
    pub fn pairs_compute_units(&self) -> bool {
        !matches!(self.get(Self::WGP_MODE), Some("0" | "false"))
    }

    /// Whether AMD's runtime still lists its devices in the order of their KFD nodes.
    pub fn keeps_node_order(&self) -> bool {
        Self::AMD_FILTERS.iter().filter_map(|name| self.get(name)).all(|list| {
            let indices: Option<Vec<u32>> =
                list.split(',').map(|n| n.trim().parse().ok()).collect();
            indices.is_some_and(|indices| indices.is_sorted())
        })
    }
}
