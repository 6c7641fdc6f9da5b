//! Takes the vendors' `.icd` files from the loader, and gives them back.
//!
//! A file is renamed where it is, so its bytes, mode and relative links stay right. Our directory
//! gets a link to the new name first. That link dangles until the rename, which thus hands the
//! driver from the loader to us in one step.

use std::path::{Path, PathBuf};

use clsteer::host::file;
use clsteer::opencl::registration::{self, Registration};

use super::layout::{Layout, REGISTRATION};
use super::libraries::Libraries;
use super::record::Record;
use super::step::Step;
use crate::survey::set_aside::{self, with_suffix};
use crate::system::files::is_there;

pub fn take_over(
    layout: &Layout,
    record: &mut Record,
    is_wanted: impl Fn(&PathBuf) -> bool,
) -> Vec<Step> {
    let libraries = Libraries::of(layout);
    let mut steps = Vec::new();
    for found in registration::in_sources(std::slice::from_ref(&layout.vendors)) {
        let (Some(file), Some(library)) = (&found.file, found.library()) else { continue };
        if found.names_clsteer() || is_our_registration(file, layout) || !is_wanted(file) {
            continue;
        }
        if libraries.has_32_bit_build(library) {
            let file = file.display();
            steps.push(Step::Tell(format!(
                "{file} stays with the loader, as 32-bit programs use it"
            )));
            continue;
        }
        if libraries.has(library) {
            record.seen_libraries.insert(library.to_owned());
        }
        let aside = set_aside::name_for(file);
        steps.extend(link_to(&aside, layout));
        if is_there(&aside) {
            steps.push(retire_outdated(aside.clone(), file));
        }
        steps.push(Step::Rename { from: file.clone(), to: aside });
    }
    if layout.root.is_none() && steps.iter().any(Step::changes_something) {
        steps.insert(0, Step::CheckLibrary(layout.registered_library().to_owned()));
    }
    steps
}

/// Whatever it holds, and under any name.
fn is_our_registration(file: &Path, layout: &Layout) -> bool {
    *file == layout.registration || file.read_link().is_ok_and(|to| to == Path::new(REGISTRATION))
}

/// Notes the drivers of set-aside files that are there now, so that we can tell when one is gone.
pub fn note_libraries(layout: &Layout, record: &mut Record) {
    let files = set_aside::all_in(&layout.vendors);
    if files.is_empty() {
        return;
    }
    let libraries = Libraries::of(layout);
    let named =
        files.iter().filter_map(|file| Some(Registration::read(file).content.ok()?.library));
    record.seen_libraries.extend(named.filter(|library| libraries.has(library)));
}

/// For files that were set aside, and whose links have since been removed.
pub fn link_orphans(layout: &Layout) -> Vec<Step> {
    let mut files = set_aside::all_in(&layout.vendors);
    files.retain(|aside| !is_there(&aside.with_extension("")));
    files.iter().filter_map(|aside| link_to(aside, layout)).collect()
}

/// `None` if the link is there already.
fn link_to(aside: &Path, layout: &Layout) -> Option<Step> {
    // Under --root the link must work both now and once that directory is the root.
    let relative = Path::new("../../OpenCL/vendors").join(aside.file_name()?);
    let target = if layout.root.is_some() { &relative } else { aside };
    let mut path = layout.exclusive.join(aside.file_stem()?);
    // The user may have a file of that name in our directory.
    while is_there(&path) {
        if path.read_link().is_ok_and(|found| found == aside || found == relative) {
            return None;
        }
        path = with_suffix(&path, "icd");
    }
    Some(Step::Link { path, target: target.to_owned() })
}

pub fn give_back(layout: &Layout, record: &Record) -> Vec<Step> {
    let libraries = Libraries::of(layout);
    // A package that is purged cannot remove its file, which it does not know under our name.
    let was_removed_since =
        |library: &Path| record.seen_libraries.contains(library) && !libraries.has(library);
    let mut steps = Vec::new();
    for aside in set_aside::all_in(&layout.vendors) {
        let file = aside.with_extension("");
        if !is_there(&file) && Registration::read(&aside).library().is_some_and(was_removed_since) {
            let message = format!("{} does not come back, as its driver is gone", file.display());
            steps.push(Step::Tell(message));
            steps.push(Step::Rename { from: aside, to: set_aside::backup_for(&file) });
        } else {
            steps.push(put_back(aside, file));
        }
    }
    let is_our_link =
        |path: &PathBuf| path.read_link().is_ok_and(|target| set_aside::is_set_aside(&target));
    steps.extend(
        file::sorted_entries(&layout.exclusive).into_iter().filter(is_our_link).map(Step::Remove),
    );
    steps
}

/// Gives a file that we have renamed its name back, unless an upgrade has put a newer one there.
pub fn put_back(renamed: PathBuf, file: PathBuf) -> Step {
    if is_there(&file) {
        retire_outdated(renamed, &file)
    } else {
        Step::Rename { from: renamed, to: file }
    }
}

/// An upgrade has put the vendor's file back. The one that we renamed is kept only if it differs.
fn retire_outdated(renamed: PathBuf, file: &Path) -> Step {
    let bytes = |path: &Path| file::read(path, 64).ok();
    if bytes(&renamed) == bytes(file) {
        Step::Remove(renamed)
    } else {
        Step::Rename { from: renamed, to: set_aside::backup_for(file) }
    }
}
