//! How OpenCL is set up on a machine. This is the `[setup]` part of a machine file, so a field
//! may be added but never renamed.

use clsteer::config::{Apis, Driver};
use clsteer::opencl::loader::Loader;
use serde::{Deserialize, Serialize};

use super::entry::Entry;
use super::flatpaks::Flatpaks;
use super::host::Host;
use super::installed::Installed;
use super::launchers::Launcher;
use super::observation::Observation;
use super::trial::Trial;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    /// The loader will start clsteer.
    pub installed: bool,
    /// But only after it has started AMD's runtime, which we then cannot steer.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub too_late: bool,
    /// Those that are installed, of HIP, CUDA and Vulkan.
    #[serde(skip_serializing_if = "Apis::is_empty")]
    pub other_apis: Apis,
    /// Set-aside `.icd` files that nothing reads any more.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub orphans: Vec<String>,
    /// Whether AMD's runtime reads `HSA_OVERRIDE_GFX_VERSION_<n>`, if we could tell.
    pub has_node_overrides: Option<bool>,
    /// An installed program that opens `libOpenCL.so`, where only `libOpenCL.so.1` exists.
    pub misses_unversioned_loader: Option<String>,
    pub host: Host,
    pub installation: Installed,
    pub dead_path: Option<DeadPath>,
    /// `None` if there is no `libOpenCL.so.1`.
    pub loader: Option<Loader>,
    pub conda: Option<Conda>,
    pub flatpak: Option<Flatpaks>,
    pub conflict: Option<Conflict>,
    /// AMD's driver, if it is installed and no file leads to it.
    pub unregistered: Option<Entry>,
    #[serde(rename = "icd", skip_serializing_if = "Vec::is_empty")]
    pub entries: Vec<Entry>,
    #[serde(rename = "unusable_node", skip_serializing_if = "Vec::is_empty")]
    pub device_nodes: Vec<DeviceNode>,
    #[serde(rename = "api", skip_serializing_if = "Vec::is_empty")]
    pub observations: Vec<Observation>,
    #[serde(rename = "trial", skip_serializing_if = "Vec::is_empty")]
    pub trials: Vec<Trial>,
    #[serde(rename = "launcher", skip_serializing_if = "Vec::is_empty")]
    pub launchers: Vec<Launcher>,
}

/// A variable sends the loader to a place that does not exist.
#[derive(Serialize, Deserialize)]
pub struct DeadPath {
    pub variable: String,
    pub path: String,
    /// It came from `clsteer env`.
    pub is_ours: bool,
}

/// An active conda environment that has a loader of its own.
#[derive(Serialize, Deserialize)]
pub struct Conda {
    pub prefix: String,
    pub installed: bool,
}

/// Drivers that work alone and fail in one process.
#[derive(Serialize, Deserialize)]
pub struct Conflict {
    pub libraries: Vec<String>,
    pub detail: String,
}

/// A device file of a GPU that this user cannot open.
#[derive(Serialize, Deserialize)]
pub struct DeviceNode {
    pub path: String,
    /// By its permissions. Otherwise a container or a cgroup withholds it.
    pub denied: bool,
    pub group: Option<String>,
}

impl Setup {
    /// Whether this names a build of AMD's driver that is gone, while another awaits its registration.
    pub fn is_superseded(&self, entry: &Entry) -> bool {
        self.unregistered.is_some() && Driver::of_library(&entry.library).may_be_rocm()
    }

    /// Changes every text that can hold a path or a driver's message.
    pub fn map_free_texts(&mut self, change: impl Fn(&str) -> String) {
        if let Some(loader) = &mut self.loader {
            for path in [&mut loader.path, &mut loader.built_in_vendors] {
                *path = change(&path.to_string_lossy()).into();
            }
        }
        let mut texts: Vec<&mut String> = self.orphans.iter_mut().collect();
        texts.extend(self.installation.paths_mut());
        texts.extend(self.conda.as_mut().map(|conda| &mut conda.prefix));
        if let Some(Conflict { libraries, detail }) = &mut self.conflict {
            texts.extend(libraries.iter_mut().chain([detail]));
        }
        texts.extend(self.device_nodes.iter_mut().flat_map(|node| &mut node.group));
        texts.extend(self.flatpak.iter_mut().flat_map(|flatpak| &mut flatpak.rival));
        texts.extend(self.dead_path.as_mut().map(|dead| &mut dead.path));
        texts.extend(self.host.assignments.iter_mut().map(|found| &mut found.file));
        texts.extend(self.trials.iter_mut().map(|trial| &mut trial.library));
        texts.extend(self.launchers.iter_mut().flat_map(Launcher::texts_mut));
        texts.extend(self.observations.iter_mut().flat_map(Observation::texts_mut));
        let entries = self.entries.iter_mut().chain(&mut self.unregistered);
        for Entry { file, library, resolved, detail, message, found_in, .. } in entries {
            texts.extend(file.iter_mut().chain(resolved).chain(found_in));
            texts.extend([library, detail, message]);
        }
        for text in texts {
            *text = change(text);
        }
    }
}

impl Conflict {
    pub fn trouble(&self) -> String {
        let Self { libraries, detail } = self;
        format!("{} each work alone, but fail in one process: {detail}", libraries.join(" and "))
    }
}
