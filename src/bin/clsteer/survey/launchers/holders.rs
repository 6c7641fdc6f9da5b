//! Finds the services whose processes compute on a GPU.

use std::fs;
use std::path::{Path, PathBuf};

use clsteer::host::file;

use crate::service::{Manager, UnitName};

/// A render node would not do, as every desktop holds one.
const COMPUTE_FILES: [&str; 2] = ["/dev/kfd", "/dev/nvidia-uvm"];

/// Only root sees other users' processes.
pub fn units() -> Vec<(UnitName, Manager)> {
    let is_for_computing = |descriptor: PathBuf| {
        descriptor
            .read_link()
            .is_ok_and(|path| COMPUTE_FILES.iter().any(|file| path == Path::new(file)))
    };
    let holds_a_gpu = |process: &Path| file::entries(&process.join("fd")).any(is_for_computing);
    let processes = file::entries(Path::new("/proc")).filter(|process| holds_a_gpu(process));
    processes
        .filter_map(|process| unit_in(&fs::read_to_string(process.join("cgroup")).ok()?))
        .collect()
}

/// From lines such as `0::/system.slice/ollama.service`.
pub fn unit_in(cgroups: &str) -> Option<(UnitName, Manager)> {
    let mut lines = cgroups.lines();
    let path = lines.find(|line| line.starts_with("0::") || line.contains(":name=systemd:"))?;
    let unit =
        path.rsplit('/').find(|part| part.ends_with(".service") || part.ends_with(".scope"))?;
    let manager = if path.contains("/user@") { Manager::User } else { Manager::System };
    Some((UnitName::of_file(unit)?, manager))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_belongs_to_the_innermost_unit_of_its_cgroup() {
        let user = "0::/user.slice/user-1000.slice/user@1000.service/app.slice";
        for (cgroups, expected) in [
            ("0::/system.slice/a.service/worker".into(), Some(("a.service", false))),
            (
                "3:cpu:/\n1:name=systemd:/system.slice/a@1.service".into(),
                Some(("a@1.service", false)),
            ),
            (format!("{user}/a.service"), Some(("a.service", true))),
            (format!("{user}/terminal.scope"), None),
        ] {
            let found = unit_in(&cgroups);
            let found = found.map(|(name, manager)| (name.to_string(), manager == Manager::User));
            assert_eq!(found, expected.map(|(name, is_users)| (name.to_owned(), is_users)));
        }
    }
}
