//! What `install` and `uninstall` do to the directory of the lock file.
//!
//! Once installed, the directory and its FIFO belong to root, so that no user can replace the FIFO
//! and so undo another's lease.

use std::fs::{self, DirBuilder, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt, chown};
use std::path::Path;

use super::lock_file::{self, FILE_NAME, LockFile};
use crate::cli::sys::fs::{fd_path, open_directory};
use crate::cli::sys::users;

/// Whether `install` must call [`set_up`].
pub fn needs_setup(directory: &Path) -> bool {
    let is_ours = |path: &Path, mode| {
        path.symlink_metadata()
            .is_ok_and(|found| found.uid() == users::own_id() && found.mode() == mode)
    };
    let is_done = is_ours(directory, libc::S_IFDIR | 0o755)
        && is_ours(&directory.join(FILE_NAME), libc::S_IFIFO | 0o666);
    // An image that is being staged has no /run/lock yet.
    directory.with_file_name("").is_dir() && !is_done
}

/// Creates the directory and its FIFO. If a user's first lease has created them, they only change
/// their owner, so that its locks hold. Anything else in their place is replaced.
pub fn set_up(directory: &Path) -> io::Result<()> {
    let claim = |path: &Path, mode| {
        chown(path, Some(users::own_id()), None)?;
        fs::set_permissions(path, Permissions::from_mode(mode))
    };
    remove_unless(directory, Metadata::is_dir)?;
    DirBuilder::new().recursive(true).mode(0o755).create(directory)?;
    // Work through a descriptor, as the old owner could still put a link in the directory's place.
    let opened = open_directory(directory)?;
    let inside = fd_path(&opened);
    claim(&inside, 0o755)?;
    let fifo = inside.join(FILE_NAME);
    remove_unless(&fifo, |found| found.file_type().is_fifo())?;
    lock_file::make_file(&inside)?;
    claim(&fifo, 0o666)
}

/// Whether `uninstall` may remove the FIFO and the directory. If jobs use them, they stay until the
/// next boot.
pub fn is_removable(directory: &Path) -> bool {
    let is_in_use = LockFile::open(directory).is_ok_and(|file| file.is_in_use());
    !is_in_use && directory.is_dir() && !directory.is_symlink()
}

fn remove_unless(path: &Path, is_right: impl Fn(&Metadata) -> bool) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if is_right(&found) => Ok(()),
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}
