//! What a system gets beside the library: the command, the stub for services, and the lock directory.

use std::os::unix::fs::MetadataExt;

use super::layout::Layout;
use super::record::Record;
use super::step::Step;
use crate::failure::{Failure, Result};
use crate::system::embedded::{STUB, STUB_NAME, TMPFILES_ENTRY};
use crate::system::{files, users};

pub fn set_up(layout: &Layout, record: &mut Record) -> Result<Vec<Step>> {
    let Some(system) = &layout.system else { return Ok(Vec::new()) };
    let (mut steps, stub) = (Vec::new(), layout.library.with_file_name(STUB_NAME));
    if layout.packaged_library.is_some() {
        // The package has these, and an older command of ours would come before its own on the PATH.
        steps.extend(record.files.remove(layout, &system.tmpfiles_entry));
        steps.extend(record.files.remove(layout, &system.command));
        steps.extend(record.files.remove(layout, &stub));
    } else {
        let own = std::env::current_exe().and_then(std::fs::read);
        let own =
            own.map_err(|error| Failure::new(format!("cannot read this command: {error}")))?;
        steps.extend(record.files.write(layout, &system.command, &own, 0o755));
        steps.extend(record.files.write(layout, &stub, STUB, 0o644));
        steps.extend(record.files.write(layout, &system.tmpfiles_entry, TMPFILES_ENTRY, 0o644));
    }
    // An image that is being staged has no /run/lock yet.
    if system.locks.with_file_name("").is_dir() && !files::is_there(&system.locks) {
        steps.push(Step::MakeSharedDirectory(system.locks.clone()));
    }
    // A user's first lease may have made it, and its owner can delete locks that others hold.
    let is_a_users =
        system.locks.symlink_metadata().is_ok_and(|found| found.is_dir() && found.uid() != 0);
    if is_a_users && users::own_id() == 0 {
        steps.push(Step::GiveToRoot(system.locks.clone()));
    }
    Ok(steps)
}

/// Jobs may still hold leases in the lock directory. The next boot then clears it.
pub fn remove_locks(layout: &Layout, record: &Record) -> Option<Step> {
    let locks = &layout.system.as_ref()?.locks;
    (record.is_stored && locks.is_dir() && !locks.is_symlink())
        .then(|| Step::RemoveIfEmpty(locks.clone()))
}
