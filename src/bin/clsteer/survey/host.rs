//! The system around the drivers. This is the `[setup.host]` of a machine file, so a field may be
//! added but never renamed.

use std::collections::BTreeSet;
use std::path::Path;

use clsteer::host::text::decode;
use clsteer::host::{Variables, file};
use clsteer::plan::exported;
use serde::{Deserialize, Serialize};

use super::assignments::{self, Assignment};
use super::{libraries, suspects};
use crate::system::{processes, users};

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
            let of_sudo = processes::variables_of_sudo().map(users_own);
            lost_variables.extend(of_sudo.unwrap_or_else(in_files));
            lost_variables
                .retain(|name| suspects::concerns_gpus(name) && variables.raw(name).is_none());
        }
        let ids: Vec<String> = ["ID", "ID_LIKE"].into_iter().filter_map(os_release).collect();
        Self {
            distribution: (!ids.is_empty()).then(|| ids.join(" ")),
            distribution_version: os_release("VERSION_ID"),
            is_container: is_container(variables),
            rocm_version: libraries::rocm_version(variables),
            lost_variables,
            assignments,
        }
    }
}

/// The names of those that we did not export.
fn users_own(variables: Variables) -> Vec<String> {
    let is_ours = |name| name == exported::RECORD || exported::route_of(name, &variables).is_some();
    variables.untrusted().filter(|(name, _)| !is_ours(name)).map(|(name, _)| name.into()).collect()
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
