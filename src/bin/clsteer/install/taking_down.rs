//! The steps that undo whatever there is of an installation.

use std::collections::BTreeSet;
use std::path::PathBuf;

use clsteer::host::file;

use super::layout::Layout;
use super::record::Record;
use super::step::Step;
use super::{flatpak, getting_ahead, registering, services, system_files, vendors, zprofile};
use crate::failure::Result;
use crate::system::{atomic, files};

pub fn plan(layout: &Layout) -> Result<Vec<Step>> {
    let record = Record::read(layout)?;
    let mut steps: Vec<Step> = layout.leftovers().into_iter().map(Step::RemoveLeftover).collect();
    steps.extend(Step::remove(&layout.marker));
    steps.extend(getting_ahead::finish_requeueing(layout));
    steps.extend(flatpak::let_go(layout, &record));
    steps.extend(vendors::give_back(layout, &record));
    steps.extend(getting_ahead::remove_links(layout));
    steps.extend(registering::unregister(layout, &record));
    steps.extend(zprofile::take_back(layout));
    let others = record.files.paths(layout).into_iter().filter(|path| *path != layout.registration);
    steps.extend(others.filter_map(|path| record.files.remove(layout, &path)));
    steps.extend(services::remove_runtime_files(layout));
    steps.extend(system_files::remove_locks(layout, &record));

    // The record goes as late as it can, as it is what a second run needs.
    let records_directory = layout.record.with_file_name("");
    let children_first = made_directories(layout, &record).into_iter().rev();
    let (around_record, others): (Vec<_>, Vec<_>) =
        children_first.partition(|directory| records_directory.starts_with(directory));
    steps.extend(others.into_iter().map(Step::RemoveIfEmpty));
    steps.extend(Step::remove(&layout.record));
    steps.extend(around_record.into_iter().map(Step::RemoveIfEmpty));
    Ok(steps)
}

fn made_directories(layout: &Layout, record: &Record) -> BTreeSet<PathBuf> {
    let mut made: BTreeSet<PathBuf> =
        record.directories.iter().map(|directory| layout.base.join(directory)).collect();
    // A run that was killed may have made it and not yet the record, or removed only the record.
    let own = layout.record.with_file_name("");
    if files::is_there(&layout.record)
        || file::entries(&own).all(|path| atomic::is_unfinished(&path))
    {
        made.insert(own);
    }
    if !record.is_stored && files::is_there(&layout.record) {
        made.insert(layout.exclusive.clone());
    }
    made.retain(|directory| directory.is_dir() && !directory.is_symlink());
    made
}
