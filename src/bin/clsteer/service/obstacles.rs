//! Why a unit must not get the drop-in.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::account::Account;
use super::unit::Manager;
use super::unit::{Setting, Unit};

/// With these, systemd would not find our command.
const OTHER_ROOTS: [&str; 3] = ["RootDirectory", "RootImage", "ExecSearchPath"];
/// The names of variables that lead the dynamic linker, a loader or a driver to code have these.
const LEADS_TO_CODE: [&str; 8] = [
    "LD_",
    "GCONV_",
    "OCL_ICD_",
    "OPENCL_",
    "CLSTEER_VENDORS",
    "_LIB",
    "INJECTION",
    "CONDA_PREFIX",
];

impl Unit {
    pub fn obstacle(&self) -> Option<String> {
        if let Some(setting) = OTHER_ROOTS.iter().find_map(|key| self.settings(key).next()) {
            let Setting { name, .. } = setting;
            return Some(format!("with {name} ({}), it would not find clsteer", setting.place()));
        }
        // A unit that runs as root has nothing more to lose.
        if self.manager == Manager::User || Account::of_unit(self).is_none() {
            return None;
        }
        let mut files = self.environment_files();
        let open_file = files.find(|(path, _)| is_open_to_users(path)).map(|(_, by)| by.clone());
        let setting =
            open_file.or_else(|| self.assignments().into_iter().find(leads_to_users_code))?;
        Some(format!(
            "the drop-in runs as root with the unit's variables, and {} ({}) names a place that \
             others than root can change",
            setting.name,
            setting.place()
        ))
    }
}

fn leads_to_users_code(Setting { name, value, .. }: &Setting) -> bool {
    let is_open = |item: &str| match Path::new(item) {
        path if path.is_absolute() => is_open_to_users(path),
        // It counts from the working directory.
        _ => item.contains('/') || name == "LD_LIBRARY_PATH",
    };
    let has_part = |part: &&str| name.starts_with(part) || (*part != "LD_" && name.contains(part));
    !value.is_empty() && LEADS_TO_CODE.iter().any(has_part) && value.split([':', ' ']).any(is_open)
}

/// Whether anyone but root could change or make it.
fn is_open_to_users(path: &Path) -> bool {
    let real = path.canonicalize().unwrap_or(path.to_owned());
    let mut parts =
        path.ancestors().chain(real.ancestors()).filter_map(|part| part.metadata().ok());
    !path.is_absolute()
        || parts.any(|part| {
            part.uid() != 0
                || part.mode() & 0o002 != 0
                || (part.gid() != 0 && part.mode() & 0o020 != 0)
        })
}
