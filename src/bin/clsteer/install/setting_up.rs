//! The steps that an installation still lacks.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::record::Record;
use super::{Layout, Step, vendors};
use crate::failure::Result;
use crate::{LIBRARY, atomic};

pub fn plan(layout: &Layout, exclusive: bool) -> Result<Vec<Step>> {
    let library = layout.packaged_library.as_ref().unwrap_or(&layout.library);
    let registration = [layout.as_programs_see(library).as_os_str().as_bytes(), b"\n"].concat();
    let mut record = Record::read(layout)?.unwrap_or_else(|| Record::new(layout, &registration));
    record.exclusive |= exclusive;

    let own_library = layout.packaged_library.is_none().then_some((library, LIBRARY));
    let mut files: Vec<_> =
        own_library.into_iter().chain([(&layout.registration, &registration[..])]).collect();
    files.retain(|(path, bytes)| !atomic::holds(path, bytes));
    let for_record = missing_directories(layout.record.parent());
    let parents = files.iter().filter_map(|(path, _)| path.parent());
    let for_files =
        &missing_directories(parents.chain(record.exclusive.then_some(&*layout.exclusive)))
            - &for_record;
    record.note_directories(layout, for_record.iter().chain(&for_files));

    // The record comes first, so that `uninstall` knows of everything that follows it.
    let mut steps: Vec<Step> = for_record.into_iter().map(Step::MakeDirectory).collect();
    let text = record.to_text()?;
    if !atomic::holds(&layout.record, text.as_bytes()) {
        steps.push(Step::Write(layout.record.clone(), text.into()));
    }
    steps.extend(for_files.into_iter().map(Step::MakeDirectory));
    steps.extend(files.into_iter().map(|(path, bytes)| Step::Write(path.clone(), bytes.to_vec())));

    // A plain `install` is an upgrade, which leaves the vendors' files as they are.
    let take_over = if exclusive { vendors::take_over(layout) } else { Vec::new() };
    if !take_over.is_empty() && layout.root.is_none() {
        steps.push(Step::CheckLibrary(library.clone()));
    }
    steps.extend(take_over);
    Ok(steps)
}

/// Those of these directories and their parents that do not exist, each before its children.
fn missing_directories<'a>(needed: impl IntoIterator<Item = &'a Path>) -> BTreeSet<PathBuf> {
    let missing = needed
        .into_iter()
        .flat_map(|directory| directory.ancestors().take_while(|path| !path.exists()));
    missing.map(Path::to_owned).collect()
}
