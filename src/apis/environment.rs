//! The variables that change what drivers show: those that we find, and those that we export.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::host::Variables;

/// Lists, as `NAME=VALUE`, what an outer `run` has set that we would not replace if the user had.
const REPLACEABLE: &str = "CLSTEER_EXPORTED";

/// A scheduler sets one of these in each of its jobs.
pub(super) const JOB_IDS: [&str; 3] = ["SLURM_JOB_ID", "FLUX_JOB_ID", "PBS_JOBID"];
/// The id of a job in which the vendors' variables come from `run`, and not from the scheduler.
pub(super) const UNGRANTED_JOB: &str = "CLSTEER_UNGRANTED_JOB";

/// How their names start.
const NAMES: [&str; 18] = [
    "HSA_OVERRIDE_GFX_VERSION",
    "ROCR_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "GPU_ENABLE_WGP_MODE",
    "HIP_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "ZE_AFFINITY_MASK",
    "ZE_ENABLE_PCI_ID_DEVICE_ORDER",
    "RUSTICL_ENABLE",
    "DRI_PRIME",
    "MESA_VK_DEVICE_SELECT",
    "VK_LOADER_DEVICE_SELECT",
    "__NV_PRIME_RENDER_OFFLOAD",
    "__GLX_VENDOR_LIBRARY_NAME",
    "__VK_LAYER_NV_optimus",
    REPLACEABLE,
    UNGRANTED_JOB,
];

/// This is the `[environment]` of a machine file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct DriverEnvironment(pub BTreeMap<String, String>);

impl DriverEnvironment {
    pub fn of(variables: &Variables) -> Self {
        let mut environment = Self::default();
        for (name, value) in variables.untrusted() {
            if NAMES.iter().any(|start| name.starts_with(start)) || JOB_IDS.contains(&name) {
                environment.0.insert(name.to_owned(), value.to_string_lossy().into_owned());
            }
        }
        environment
    }

    /// The value, even an empty one.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// The value, unless it is an outer `run`'s.
    pub fn users(&self, name: &str) -> Option<&str> {
        if self.replaceable().any(|ours| ours == name) { None } else { self.get(name) }
    }

    /// One that has another value by now is the user's.
    fn replaceable(&self) -> impl Iterator<Item = &str> {
        let listed = self.get(REPLACEABLE).unwrap_or_default().split(',');
        let assignments = listed.filter_map(|assignment| assignment.split_once('='));
        assignments.filter(|&(name, value)| self.get(name) == Some(value)).map(|(name, _)| name)
    }
}

/// Changes to a program's variables; `None` unsets one.
#[derive(Debug, Default)]
pub struct Exports(pub BTreeMap<String, Option<String>>);

impl Exports {
    /// It starts by undoing what an outer `run` has marked as its own.
    pub fn over(inherited: &DriverEnvironment) -> Self {
        let mut exports = Self::default();
        inherited.replaceable().for_each(|name| exports.unset(name));
        if inherited.has(REPLACEABLE) {
            exports.unset(REPLACEABLE);
        }
        exports
    }

    pub fn set(&mut self, name: &str, value: impl Into<String>) {
        self.0.insert(name.to_owned(), Some(value.into()));
    }

    pub fn set_replaceable(&mut self, name: &str, value: impl Into<String>) {
        let value = value.into();
        let mut listed = Vec::from_iter(self.0.remove(REPLACEABLE).flatten());
        listed.push(format!("{name}={value}"));
        self.set(REPLACEABLE, listed.join(","));
        self.set(name, value);
    }

    pub fn unset(&mut self, name: &str) {
        self.0.insert(name.to_owned(), None);
    }

    pub fn sets(&self, name: &str) -> bool {
        matches!(self.0.get(name), Some(Some(_)))
    }
}
