//! The system around the drivers. This is the `[setup.host]` of a machine file, so a field may be
//! added but never renamed.

use std::collections::BTreeSet;
use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

use clsteer::config::{Api, Apis};
use clsteer::host::text::{decode, shortened};
use clsteer::host::{Variables, file};
use serde::{Deserialize, Serialize};

use super::assignments::{self, Assignment};
use super::suspects;
use crate::system::{linker_cache, processes, users};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Host {
    /// `ID` and then `ID_LIKE` of os-release, such as `linuxmint ubuntu debian`.
    pub distribution: Option<String>,
    pub distribution_version: Option<String>,
    pub is_container: bool,
    pub rocm_version: Option<String>,
    /// Under sudo, the variables that the user has and we lack.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub lost_variables: BTreeSet<String>,
    #[serde(rename = "assignment", skip_serializing_if = "Vec::is_empty")]
    pub assignments: Vec<Assignment>,
}

impl Host {
    pub fn read(variables: &Variables) -> Self {
        let assignments = assignments::of_user(variables);
        let mut lost_variables = BTreeSet::new();
        if users::sudoer(variables).is_some() {
            let in_files = || assignments.iter().map(|found| found.name.clone()).collect();
            lost_variables.extend(processes::variables_of_sudo().unwrap_or_else(in_files));
            lost_variables
                .retain(|name| suspects::concerns_opencl(name) && variables.raw(name).is_none());
        }
        let ids: Vec<String> = ["ID", "ID_LIKE"].into_iter().filter_map(os_release).collect();
        Self {
            distribution: (!ids.is_empty()).then(|| ids.join(" ")),
            distribution_version: os_release("VERSION_ID"),
            is_container: is_container(variables),
            rocm_version: rocm_version(variables),
            lost_variables,
            assignments,
        }
    }
}

fn os_release(key: &str) -> Option<String> {
    let text = decode(&file::read(Path::new("/etc/os-release"), 64).ok()?);
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='))?;
    Some(shlex::split(value)?.join(" "))
}

fn is_container(variables: &Variables) -> bool {
    let names = ["container", "APPTAINER_NAME", "SINGULARITY_NAME", "KUBERNETES_SERVICE_HOST"];
    names.iter().any(|name| variables.raw(name).is_some())
        || ["/.dockerenv", "/run/.containerenv"].iter().any(|mark| Path::new(mark).exists())
}

fn rocm_directory(variables: &Variables) -> &Path {
    variables.path("ROCM_PATH").unwrap_or(Path::new("/opt/rocm"))
}

/// AMD's own packages have a file for it. A distribution's have it in the name of HIP's library.
fn rocm_version(variables: &Variables) -> Option<String> {
    if let Ok(bytes) = file::read(&rocm_directory(variables).join(".info/version"), 1) {
        return Some(shortened(decode(&bytes).split('-').next()?.trim(), 20));
    }
    let library = linker_cache::find("libamdhip64.so")?.canonicalize().ok()?;
    let numbers = library.file_name()?.to_str()?.strip_prefix("libamdhip64.so.")?;
    Some(numbers.split('.').take(2).collect::<Vec<_>>().join("."))
}

/// The enforced APIs other than OpenCL whose libraries are installed.
pub fn installed_apis(variables: &Variables) -> Apis {
    let has_hip = linker_cache::find("libamdhip64.so").is_some()
        || rocm_directory(variables).join("lib/libamdhip64.so").exists();
    let has_cuda = linker_cache::find("libcuda.so.1").is_some();
    let has_vulkan = linker_cache::find("libvulkan.so.1").is_some();
    let apis = [(Api::Hip, has_hip), (Api::Cuda, has_cuda), (Api::Vulkan, has_vulkan)].into_iter();
    apis.filter(|&(_, is_there)| is_there).map(|(api, _)| api).collect()
}

/// Looks where the vendors install, for a library that the dynamic linker does not find.
pub fn directory_with(library: &str, variables: &Variables) -> Option<PathBuf> {
    let mut prefixes = vec![rocm_directory(variables).to_owned()];
    prefixes.extend(file::sorted_entries(Path::new("/opt")).into_iter().rev());
    prefixes.extend(
        ["/usr/local", "/usr/local/cuda", "/opt/intel/oneapi/compiler/latest"].map(Into::into),
    );
    let below = |prefix: &PathBuf| {
        ["lib", "lib64", "opencl/lib", &format!("lib/{ARCH}-linux-gnu")]
            .map(|name| prefix.join(name))
    };
    prefixes.iter().flat_map(below).find(|directory| directory.join(library).exists())
}
