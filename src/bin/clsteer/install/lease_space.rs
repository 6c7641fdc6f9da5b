//! The directory for leases and its FIFO, which are root's so that no user can undo another's lease.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::step::Step;
use crate::job::lease::{FILE_NAME, Space};
use crate::system::users;

pub fn set_up(directory: &Path) -> Vec<Step> {
    let is_ours = |path: &Path, mode| {
        path.symlink_metadata()
            .is_ok_and(|found| found.uid() == users::own_id() && found.mode() == mode)
    };
    let is_done = is_ours(directory, libc::S_IFDIR | 0o755)
        && is_ours(&directory.join(FILE_NAME), libc::S_IFIFO | 0o666);
    // An image that is being staged has no /run/lock yet.
    let is_needed = directory.with_file_name("").is_dir() && !is_done;
    Vec::from_iter(is_needed.then(|| Step::MakeLeaseSpace(directory.to_owned())))
}

/// While jobs use it, it stays until the next boot.
pub fn take_down(directory: &Path) -> Vec<Step> {
    let is_in_use = Space::open(directory).is_ok_and(|space| space.is_in_use());
    if is_in_use || !directory.is_dir() || directory.is_symlink() {
        return Vec::new();
    }
    let file = Step::remove(&directory.join(FILE_NAME));
    file.into_iter().chain([Step::RemoveIfEmpty(directory.to_owned())]).collect()
}
