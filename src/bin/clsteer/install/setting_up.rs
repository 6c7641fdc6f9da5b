//! The steps that an installation still lacks.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::layout::Layout;
use super::logins::{self, Reach};
use super::record::Record;
use super::step::Step;
use super::{flatpak, getting_ahead, registering, services, system_files, vendors};
use crate::failure::Result;
use crate::survey::set_aside;

pub fn plan(layout: &Layout, exclusive: bool, reach: Reach) -> Result<Vec<Step>> {
    let mut record = Record::read(layout)?;
    // Set-aside files show an exclusive installation, even if its record is lost.
    record.exclusive |= exclusive || !set_aside::all_in(&layout.vendors).is_empty();
    vendors::note_libraries(layout, &mut record);

    let mut for_files = reopen(layout, &record);
    for_files.extend(registering::set_up(layout, &mut record)?);
    for_files.extend(system_files::set_up(layout, &mut record)?);
    for_files.extend(services::upgrade(layout, &mut record));
    for_files.extend(logins::set_up(layout, &mut record, reach));
    for_files.extend(flatpak::keep_current(layout, &mut record));
    let mut for_vendors = vendors::link_orphans(layout);
    if exclusive {
        for_vendors.extend(vendors::take_over(layout, &mut record, |_| true));
    }
    for_vendors.extend(getting_ahead::plan(layout, &for_vendors));

    let mut needed: Vec<&Path> = for_files.iter().filter_map(Step::needed_directory).collect();
    if record.exclusive {
        needed.push(&layout.exclusive);
    }
    let around_record = record.note_missing(layout, layout.record.parent());
    let around_files = &record.note_missing(layout, needed) - &around_record;

    let mut steps: Vec<Step> = layout.leftovers().into_iter().map(Step::RemoveLeftover).collect();
    steps.extend(getting_ahead::finish_requeueing(layout));
    // The record comes first, so that `uninstall` knows of everything that follows it.
    steps.extend(around_record.into_iter().map(Step::MakeDirectory));
    steps.extend(record.store(layout)?);
    steps.extend(around_files.into_iter().map(Step::MakeDirectory));
    steps.extend(for_files);
    steps.extend(for_vendors);
    steps.extend(Step::remove(&layout.marker));
    Ok(steps)
}

/// Every user's programs must be able to read what we made. A prefix may well be private.
fn reopen(layout: &Layout, record: &Record) -> Vec<Step> {
    if layout.system.is_none() {
        return Vec::new();
    }
    let opening = |path: PathBuf| {
        let found = path.symlink_metadata().ok()?;
        let (mode, wanted) =
            (found.permissions().mode(), if found.is_dir() { 0o055 } else { 0o044 });
        let is_closed = mode & wanted & 0o007 != wanted & 0o007;
        is_closed.then_some(Step::OpenToAll { path, mode: mode | wanted })
    };
    let loaded = [&layout.library, &layout.registration, &layout.exclusive];
    let directories = record.directories.iter().map(|directory| layout.base.join(directory));
    let ours = directories.chain(record.files.paths(layout));
    ours.filter(|path| loaded.iter().any(|file| file.starts_with(path)))
        .filter_map(opening)
        .collect()
}
