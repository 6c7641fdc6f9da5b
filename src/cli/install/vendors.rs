//! The `.icd` files: registers our library with the ICD loader, and diverts and restores the
//! vendors' files.
//!
//! A diverted file is renamed where it is, so its bytes, mode and relative links stay right. Our own
//! vendor directory first gets a link to the new name. That link dangles until the rename, which
//! thus moves the driver from the loader to us atomically.

use std::path::{Path, PathBuf};

use crate::opencl::vendors::{self, Registration, icd_file_text};
use crate::sys::fs::{read, sorted_entries};

use super::layout::{Layout, REGISTRATION};
use super::record::{FileState, Record, read_regular_file};
use super::step::Step;
use crate::cli::error::{Failure, Result};
use crate::cli::probe::sources::{self, with_suffix};
use crate::cli::sys::embedded::LIBRARY;
use crate::cli::sys::fs::{holds, is_there};
use crate::cli::sys::libraries::Libraries;

/// Writes our library, and the `.icd` file that names it.
pub fn register(layout: &Layout, record: &mut Record) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    if layout.packaged_library.is_none() {
        steps.extend(write_or_repair(layout, record, &layout.library, LIBRARY)?);
    }
    let file = &layout.registration;
    let text = icd_file_text(&layout.without_root(layout.registered_library()));
    // A file that was written by hand is replaced until `uninstall`.
    if let Some(Ok(before)) = read_regular_file(file).map(String::from_utf8) {
        let is_by_hand = record.files.state(layout, file) == FileState::Foreign
            || record.replaced_registration.as_ref() == Some(&before);
        if is_by_hand && before.as_bytes() != text {
            record.replaced_registration = Some(before);
            steps.push(record.files.overwrite(layout, file, &text, 0o644));
            return Ok(steps);
        }
    }
    steps.extend(write_or_repair(layout, record, file, &text)?);
    Ok(steps)
}

/// Removes our `.icd` file, or puts back the one that it replaced.
pub fn unregister(layout: &Layout, record: &Record) -> Option<Step> {
    let path = layout.registration.clone();
    if record.files.state(layout, &path) != FileState::Ours {
        return None;
    }
    Some(match &record.replaced_registration {
        Some(before) => Step::Write { path, bytes: before.clone().into(), mode: 0o644 },
        None => Step::Remove(path),
    })
}

/// Writes the `.icd` file that AMD's package left out. `uninstall` removes it again.
pub fn register_amd_driver(layout: &Layout, record: &mut Record, library: &Path) -> Option<Step> {
    let file = layout.vendors.join("amdocl64-by-clsteer.icd");
    record.files.write(layout, &file, &icd_file_text(library), 0o644)
}

/// Diverts the vendors' files that `is_wanted`, so that the loader no longer reads them and we do.
pub fn divert(
    layout: &Layout,
    record: &mut Record,
    is_wanted: impl Fn(&PathBuf) -> bool,
) -> Vec<Step> {
    let libraries = Libraries::new(layout.root.as_deref(), &layout.base);
    let mut steps = Vec::new();
    for found in vendors::in_sources(std::slice::from_ref(&layout.vendors)) {
        let (Some(file), Some(library)) = (&found.file, found.library()) else { continue };
        if found.names_clsteer() || is_our_registration(file, layout) || !is_wanted(file) {
            continue;
        }
        if libraries.has_32_bit_build(library) {
            let file = file.display();
            steps.push(Step::Tell(format!(
                "{file} is not diverted, because 32-bit programs use it"
            )));
            continue;
        }
        if libraries.has(library) {
            record.seen_libraries.insert(library.to_owned());
        }
        let diverted = sources::diverted_name(file);
        steps.extend(link_to(&diverted, layout));
        if is_there(&diverted) {
            steps.push(discard_outdated(diverted.clone(), file));
        }
        steps.push(Step::Rename { from: file.clone(), to: diverted });
    }
    if layout.root.is_none() && steps.iter().any(Step::changes_something) {
        steps.insert(0, Step::CheckLibrary(layout.registered_library().to_owned()));
    }
    steps
}

/// Gives the diverted files their names back, and removes our links to them.
pub fn restore(layout: &Layout, record: &Record) -> Vec<Step> {
    let libraries = Libraries::new(layout.root.as_deref(), &layout.base);
    // Purging a driver's package leaves its diverted file behind, as that has another name.
    let was_removed =
        |library: &Path| record.seen_libraries.contains(library) && !libraries.has(library);
    let mut steps = Vec::new();
    for diverted in sources::diverted_in(&layout.vendors) {
        let file = diverted.with_extension("");
        if !is_there(&file) && Registration::read(&diverted).library().is_some_and(was_removed) {
            let message =
                format!("{} is not restored, because its driver has been removed", file.display());
            steps.push(Step::Tell(message));
            steps.push(Step::Rename { from: diverted, to: sources::backup_name(&file) });
        } else {
            steps.push(rename_back(diverted, file));
        }
    }
    let is_our_link =
        |path: &PathBuf| path.read_link().is_ok_and(|target| sources::is_diverted(&target));
    let links = sorted_entries(&layout.exclusive).into_iter().filter(is_our_link);
    steps.extend(links.map(Step::Remove));
    steps
}

/// Records which of the diverted files' drivers exist now, so that [`restore`] can tell later that
/// one was removed.
pub fn record_diverted_libraries(layout: &Layout, record: &mut Record) {
    let files = sources::diverted_in(&layout.vendors);
    if files.is_empty() {
        return;
    }
    let libraries = Libraries::new(layout.root.as_deref(), &layout.base);
    let named =
        files.iter().filter_map(|file| Some(Registration::read(file).content.ok()?.library));
    record.seen_libraries.extend(named.filter(|library| libraries.has(library)));
}

/// Links again to the diverted files whose links have been removed.
pub fn link_orphans(layout: &Layout) -> Vec<Step> {
    let mut files = sources::diverted_in(&layout.vendors);
    files.retain(|diverted| !is_there(&diverted.with_extension("")));
    files.iter().filter_map(|diverted| link_to(diverted, layout)).collect()
}

/// Gives a file that we renamed its name back, unless an upgrade has put a newer one there.
pub fn rename_back(renamed: PathBuf, file: PathBuf) -> Step {
    if is_there(&file) {
        discard_outdated(renamed, &file)
    } else {
        Step::Rename { from: renamed, to: file }
    }
}

/// Removes a file that we renamed and that an upgrade has since written anew. It is kept as a
/// backup if the two differ.
fn discard_outdated(renamed: PathBuf, file: &Path) -> Step {
    let bytes = |path: &Path| read(path, 64).ok();
    if bytes(&renamed) == bytes(file) {
        Step::Remove(renamed)
    } else {
        Step::Rename { from: renamed, to: sources::backup_name(file) }
    }
}

/// Writes a file that programs load. One that has changed since we wrote it may be damaged, so it
/// is backed up and replaced.
fn write_or_repair(
    layout: &Layout,
    record: &mut Record,
    path: &Path,
    bytes: &[u8],
) -> Result<Vec<Step>> {
    if holds(path, bytes) {
        return Ok(Vec::new());
    }
    let mut steps = Vec::new();
    match record.files.state(layout, path) {
        FileState::Missing | FileState::Ours => {}
        FileState::Changed => {
            steps.push(Step::BackUp { path: path.to_owned(), backup: sources::backup_name(path) })
        }
        FileState::Foreign => {
            return Err(Failure::new(format!(
                "{} is in the way, and `install` did not write it; move it away, and run this again",
                path.display()
            )));
        }
    }
    steps.push(record.files.overwrite(layout, path, bytes, 0o644));
    Ok(steps)
}

/// Whether this is `clsteer.icd` or a link to it, whatever that holds.
fn is_our_registration(file: &Path, layout: &Layout) -> bool {
    *file == layout.registration || file.read_link().is_ok_and(|to| to == Path::new(REGISTRATION))
}

/// Links to a diverted file from our own vendor directory. `None` if the link exists.
fn link_to(diverted: &Path, layout: &Layout) -> Option<Step> {
    // Under --root the link must work both now and once that directory is the root.
    let relative = Path::new("../../OpenCL/vendors").join(diverted.file_name()?);
    let target = if layout.root.is_some() { &relative } else { diverted };
    let mut path = layout.exclusive.join(diverted.file_stem()?);
    // The user may have a file of that name in our directory.
    while is_there(&path) {
        if path.read_link().is_ok_and(|found| found == diverted || found == relative) {
            return None;
        }
        path = with_suffix(&path, "icd");
    }
    Some(Step::Link { path, target: target.to_owned() })
}
