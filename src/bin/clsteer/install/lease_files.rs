//! Makes the directory for leases and its FIFO root's, whatever is in their place.

use std::fs::{self, DirBuilder, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt, chown};
use std::path::Path;

use crate::job::lease::{self, FILE_NAME};
use crate::system::{files, users};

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
