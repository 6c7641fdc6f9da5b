//! The files that lead a loader to a library: to ours, or to a driver that its package left unnamed.

use std::path::Path;

use clsteer::opencl::registration::text_naming;

use super::layout::Layout;
use super::own_files::{Found, content_of};
use super::record::Record;
use super::step::Step;
use crate::failure::{Failure, Result};
use crate::survey::set_aside;
use crate::system::atomic;
use crate::system::embedded::LIBRARY;

pub fn set_up(layout: &Layout, record: &mut Record) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    if layout.packaged_library.is_none() {
        steps.extend(put(layout, record, &layout.library, LIBRARY)?);
    }
    let file = &layout.registration;
    let text = text_naming(&layout.as_programs_see(layout.registered_library()));
    // An installation by hand gives way to this one until `uninstall`.
    if let Some(Ok(before)) = content_of(file).map(String::from_utf8) {
        let is_by_hand = record.files.look_at(layout, file) == Found::Foreign
            || record.replaced_registration.as_ref() == Some(&before);
        if is_by_hand && before.as_bytes() != text {
            record.replaced_registration = Some(before);
            steps.push(record.files.overwrite(layout, file, &text, 0o644));
            return Ok(steps);
        }
    }
    steps.extend(put(layout, record, file, &text)?);
    Ok(steps)
}

/// A changed file may be a damaged one, which must not stay. So it is replaced, and kept as a backup.
fn put(layout: &Layout, record: &mut Record, path: &Path, bytes: &[u8]) -> Result<Vec<Step>> {
    if atomic::holds(path, bytes) {
        return Ok(Vec::new());
    }
    let mut steps = Vec::new();
    match record.files.look_at(layout, path) {
        Found::Nothing | Found::Ours => {}
        Found::Changed => {
            steps.push(Step::Keep { path: path.to_owned(), backup: set_aside::backup_for(path) })
        }
        Found::Foreign => {
            return Err(Failure::new(format!(
                "{} is in the way, and `install` did not write it; move it away, and run this again",
                path.display()
            )));
        }
    }
    steps.push(record.files.overwrite(layout, path, bytes, 0o644));
    Ok(steps)
}

/// The file is on our record, so `uninstall` removes it.
pub fn register_driver(layout: &Layout, library: &Path) -> Result<Vec<Step>> {
    let mut record = Record::read(layout)?;
    let file = layout.vendors.join("amdocl64-by-clsteer.icd");
    let Some(write) = record.files.write(layout, &file, &text_naming(library), 0o644) else {
        return Ok(Vec::new());
    };
    Ok(record.store(layout)?.into_iter().chain([write]).collect())
}

pub fn unregister(layout: &Layout, record: &Record) -> Option<Step> {
    let path = layout.registration.clone();
    if record.files.look_at(layout, &path) != Found::Ours {
        return None;
    }
    Some(match &record.replaced_registration {
        Some(before) => Step::Write { path, bytes: before.clone().into(), mode: 0o644 },
        None => Step::Remove(path),
    })
}
