//! The directory for leases and its FIFO, which are root's so that no user can undo another's lease.

use std::fs::{self, DirBuilder, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt, chown};
use std::path::Path;

use super::step::Step;
use crate::job::lease::{self, FILE_NAME, Space};
use crate::system::{files, users};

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

/// What a user's first lease has made is taken over, so its locks hold. Anything else is replaced.
pub fn make(directory: &Path) -> io::Result<()> {
    let take_over = |path: &Path, mode| {
        chown(path, Some(users::own_id()), None)?;
        fs::set_permissions(path, Permissions::from_mode(mode))
    };
    remove_unless(directory, Metadata::is_dir)?;
    DirBuilder::new().recursive(true).mode(0o755).create(directory)?;
    // Through the open directory, as its owner could still put a link in its place.
    let opened = files::open_directory(directory)?;
    let inside = files::path_of(&opened);
    take_over(&inside, 0o755)?;
    let fifo = inside.join(FILE_NAME);
    remove_unless(&fifo, |found| found.file_type().is_fifo())?;
    lease::make_file(&inside)?;
    take_over(&fifo, 0o666)
}

fn remove_unless(path: &Path, is_right: impl Fn(&Metadata) -> bool) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if is_right(&found) => Ok(()),
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}
