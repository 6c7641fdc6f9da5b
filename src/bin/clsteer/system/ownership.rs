//! Who besides root can change what a path leads to.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// The user `nobody`, who here stands for a group or for everyone.
pub const NOBODY: u32 = 65534;
/// The kernel's limit on the symbolic links in one path.
const MAX_LINKS: usize = 40;

/// The users other than root who can change this file, or a directory or a link on the way to it.
/// For a missing file, those who can create it.
pub fn writers(path: &Path) -> BTreeSet<u32> {
    let mut users = BTreeSet::new();
    add_writers(&std::path::absolute(path).unwrap_or(path.into()), MAX_LINKS, &mut users);
    users
}

fn add_writers(path: &Path, links_left: usize, users: &mut BTreeSet<u32>) {
    let mut walked = PathBuf::new();
    let mut components = path.components();
    while let Some(component) = components.next() {
        walked.push(component);
        let Ok(found) = walked.symlink_metadata() else { return };
        if !is_roots(found.uid()) {
            users.insert(found.uid());
        }
        if let Ok(target) = walked.read_link() {
            walked.pop();
            let resolved = walked.join(target).join(components.as_path());
            return links_left
                .checked_sub(1)
                .map_or((), |left| add_writers(&resolved, left, users));
        }
        // In a sticky directory such as /tmp, only its owner can replace an entry that exists.
        let next = components.clone().next().map(|name| walked.join(name));
        let is_protected = found.mode() & 0o1000 != 0
            && next.is_some_and(|entry| entry.symlink_metadata().is_ok());
        let is_shared = found.mode() & 0o002 != 0
            || (found.mode() & 0o020 != 0 && is_roots(found.uid()) && !is_roots(found.gid()));
        if is_shared && !is_protected && (found.is_dir() || found.is_file()) {
            users.insert(NOBODY);
        }
    }
}

/// In a user namespace, such as a rootless container's, the host's root appears as `nobody`.
fn is_roots(id: u32) -> bool {
    static IS_IN_NAMESPACE: LazyLock<bool> = LazyLock::new(|| {
        fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| !map.contains("4294967295"))
    });
    id == 0 || (id == NOBODY && *IS_IN_NAMESPACE)
}
