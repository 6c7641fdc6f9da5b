//! A unit's device cgroup: what its own `DeviceAllow=` list permits, and the list with which we
//! keep GPUs from it.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::gpu::RenderNode;
use wildmatch::WildMatch;

use super::unit::{Manager, Unit, Units};
use crate::cli::error::{Failure, Result};
use crate::cli::sys::fs::{holds, with_umask, write_atomically};
use crate::cli::sys::key_file;
use crate::cli::sys::unit_name::UnitName;

pub const RUNTIME_UNITS: &str = "/run/systemd/system";
/// The name of the drop-in with our `DeviceAllow=` list, which lies below [`RUNTIME_UNITS`].
pub const DROP_IN: &str = "zz-clsteer-devices.conf";
const DRM_MAJOR: u32 = 226;

/// The devices that the unit's own settings allow. `None` if they allow all.
pub fn own_list(unit: &Unit) -> Option<Vec<&str>> {
    let ours = key_file::read(&path(&unit.name));
    let entries = unit.values("DeviceAllow").filter(|entry| !ours.contains(&format!("={entry}\n")));
    let list: Vec<&str> = entries.filter_map(|entry| entry.split(' ').next()).collect();
    let is_limited = !list.is_empty() || unit.value("DevicePolicy") != "auto";
    // A user's systemd ignores these settings.
    (is_limited && unit.manager == Manager::System).then_some(list)
}

/// Whether a list allows a device file. `groups` are its driver's names in `/proc/devices`.
pub fn allows(list: &[&str], file: &Path, groups: &[&str]) -> bool {
    list.iter().any(|entry| match entry.strip_prefix("char-") {
        Some(pattern) => groups.iter().any(|group| WildMatch::new(pattern).matches(group)),
        None => Path::new(entry).canonicalize().unwrap_or(entry.into()) == file,
    })
}

/// Moves this process into a running unit's cgroup if that has a device list, as the unit's masks
/// count within it. Only root can.
pub fn enter_cgroup(unit: &Unit) -> io::Result<()> {
    if unit.value("DeviceAllow").is_empty() {
        return Ok(());
    }
    let members = format!("/sys/fs/cgroup{}/cgroup.procs", unit.value("ControlGroup"));
    fs::OpenOptions::new().write(true).open(members)?.write_all(b"0")
}

/// Keeps exactly these render nodes from a unit of the system, from its next start.
///
/// The unit must have no list of its own, which ours would widen. systemd has no deny list, so ours
/// names every other device by number, also those whose driver is loaded later.
pub fn withhold(units: &Units, name: &UnitName, nodes: &[RenderNode]) -> Result {
    let path = &path(name);
    let majors = (1..512).filter(|&major| major != DRM_MAJOR).map(|major| format!("char-{major}"));
    let minors = (0..256).filter(|&minor| !nodes.contains(&RenderNode(minor)));
    let devices = majors.chain(minors.map(|minor| format!("/dev/char/{DRM_MAJOR}:{minor}")));
    let lines = devices.map(|device| format!("DeviceAllow={device} rwm\n"));
    let text = format!("[Service]\nDeviceAllow=block-* rwm\n{}", String::from_iter(lines));
    let written = match nodes {
        [] if !path.exists() => return Ok(()),
        [] => fs::remove_file(path),
        _ if holds(path, text.as_bytes()) => return Ok(()),
        _ => with_umask(0o022, || fs::create_dir_all(path.with_file_name("")))
            .and_then(|()| write_atomically(path, text.as_bytes(), 0o644)),
    };
    written.map_err(Failure::io("write", path))?;
    // If the reload fails, the file goes, so that the next start tries again.
    units.systemctl(&["daemon-reload"]).map(drop).inspect_err(|_| drop(fs::remove_file(path)))
}

fn path(name: &UnitName) -> PathBuf {
    Path::new(RUNTIME_UNITS).join(format!("{name}.d")).join(DROP_IN)
}
