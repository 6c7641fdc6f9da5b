//! The system around the drivers. This is the `[setup.host]` of a machine file, so a field may be
//! added but never renamed.

use std::collections::BTreeSet;
use std::path::Path;

use clsteer::host::text::decode;
use clsteer::host::{Variables, file};
use serde::{Deserialize, Serialize};

use super::assignments::{self, Assignment};
use super::libraries;
use crate::job::login;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Host {
    /// `ID` and then `ID_LIKE` of os-release, such as `linuxmint ubuntu debian`.
    pub distribution: Option<String>,
    pub distribution_version: Option<String>,
    pub is_container: bool,
    pub rocm_version: Option<String>,
    /// It can submit jobs to a scheduler, so its logins export no visibility mask.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_submit_host: bool,
    /// The environment variables that sudo dropped, in a report of version 0.3.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub lost_variables: BTreeSet<String>,
    #[serde(rename = "assignment", skip_serializing_if = "Vec::is_empty")]
    pub assignments: Vec<Assignment>,
}

impl Host {
    pub fn read(variables: &Variables) -> Self {
        let ids: Vec<String> = ["ID", "ID_LIKE"].into_iter().filter_map(os_release).collect();
        Self {
            distribution: (!ids.is_empty()).then(|| ids.join(" ")),
            distribution_version: os_release("VERSION_ID"),
            is_container: is_container(variables),
            rocm_version: libraries::rocm_version(variables),
            is_submit_host: login::is_submit_host(variables),
            lost_variables: BTreeSet::new(),
            assignments: assignments::find(variables),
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
