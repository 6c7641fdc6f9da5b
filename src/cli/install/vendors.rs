//! The files that lead a loader to a library: to ours, or to a driver that its package left unnamed.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use clsteer::opencl::vendors::{self, Registration, icd_file_text};
use clsteer::sys::fs::{entries, read, sorted_entries};

use super::layout::{Layout, REGISTRATION};
use super::record::{Found, Record, content_of};
use super::step::Step;
use crate::error::{Failure, Result};
use crate::probe::sources::{self, with_suffix};
use crate::sys::embedded::LIBRARY;
use crate::sys::fs::{holds, is_there, scratch_directory};
use crate::sys::libraries::Libraries;

pub fn set_up(layout: &Layout, record: &mut Record) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    if layout.packaged_library.is_none() {
        steps.extend(put(layout, record, &layout.library, LIBRARY)?);
    }
    let file = &layout.registration;
    let text = icd_file_text(&layout.as_programs_see(layout.registered_library()));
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
    if holds(path, bytes) {
        return Ok(Vec::new());
    }
    let mut steps = Vec::new();
    match record.files.look_at(layout, path) {
        Found::Nothing | Found::Ours => {}
        Found::Changed => {
            steps.push(Step::Keep { path: path.to_owned(), backup: sources::backup_for(path) })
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
    let Some(write) = record.files.write(layout, &file, &icd_file_text(library), 0o644) else {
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

// Takes the vendors' `.icd` files from the loader, and gives them back.
//
// A file is renamed where it is, so its bytes, mode and relative links stay right. Our directory
// gets a link to the new name first. That link dangles until the rename, which thus hands the
// driver from the loader to us in one step.

pub fn take_over(
    layout: &Layout,
    record: &mut Record,
    is_wanted: impl Fn(&PathBuf) -> bool,
) -> Vec<Step> {
    let libraries = Libraries::of(layout);
    let mut steps = Vec::new();
    for found in vendors::in_sources(std::slice::from_ref(&layout.vendors)) {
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
        let aside = sources::name_for(file);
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
    let files = sources::all_in(&layout.vendors);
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
    let mut files = sources::all_in(&layout.vendors);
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
    for aside in sources::all_in(&layout.vendors) {
        let file = aside.with_extension("");
        if !is_there(&file) && Registration::read(&aside).library().is_some_and(was_removed_since) {
            let message = format!("{} does not come back, as its driver is gone", file.display());
            steps.push(Step::Tell(message));
            steps.push(Step::Rename { from: aside, to: sources::backup_for(&file) });
        } else {
            steps.push(put_back(aside, file));
        }
    }
    let is_our_link =
        |path: &PathBuf| path.read_link().is_ok_and(|target| sources::is_set_aside(&target));
    steps.extend(
        sorted_entries(&layout.exclusive).into_iter().filter(is_our_link).map(Step::Remove),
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
    let bytes = |path: &Path| read(path, 64).ok();
    if bytes(&renamed) == bytes(file) {
        Step::Remove(renamed)
    } else {
        Step::Rename { from: renamed, to: sources::backup_for(file) }
    }
}

// The ways to have loaders meet clsteer before AMD's driver. [`crate::survey::vendor_order`] says why.
//
// No call tells how a file system orders a directory, so each way is tried and then checked.

/// How the link's name starts.
const EARLY: &str = "clsteer-early-";
/// Where names are hashed, a later file of AMD's has one chance in this many to come before ours.
const CANDIDATES: usize = 1000;
/// It ends in `.icd`, so that the driver is loaded under this name too.
const REQUEUED: &str = "clsteer-requeued.icd";

/// Gives the steps against these files of AMD's.
type Way = fn(&Layout, &[PathBuf]) -> Result<Vec<Step>>;

/// The gentlest comes first, unless we load the other drivers ourselves already.
pub fn ways(layout: &Layout) -> [Way; 3] {
    if sources::all_in(&layout.vendors).is_empty() {
        [link_under_an_early_name, requeue, set_aside]
    } else {
        [set_aside, link_under_an_early_name, requeue]
    }
}

/// What is left to do once the `earlier` steps are taken.
pub fn plan(layout: &Layout, earlier: &[Step]) -> Vec<Step> {
    let mut files = sources::ahead_of_us(&layout.vendors);
    files.retain(|file| !is_moved(file, earlier));
    if files.is_empty() {
        remove_needless_links(layout, earlier)
    } else {
        vec![Step::GetAheadOf(files)]
    }
}

fn is_moved(file: &Path, steps: &[Step]) -> bool {
    steps.iter().any(|step| matches!(step, Step::Rename { from, .. } if from == file))
}

/// This works on ext4, which hashes names, and on tmpfs, which lists the newest file first.
/// `clsteer.icd` itself stays, as containers mount it by that name.
fn link_under_an_early_name(layout: &Layout, _: &[PathBuf]) -> Result<Vec<Step>> {
    let path = earliest_name(&layout.vendors).map_err(Failure::io("write in", &layout.vendors))?;
    let mut steps = remove_links(layout);
    steps.push(Step::Link { path, target: REGISTRATION.into() });
    Ok(steps)
}

/// A name hashes alike throughout a file system, so we try them where no program is disturbed.
fn earliest_name(vendors: &Path) -> io::Result<PathBuf> {
    let scratch = scratch_directory(vendors)?;
    let is_free = |name: &String| {
        let path = vendors.join(name);
        !is_there(&path) || is_our_link(&path)
    };
    for name in (0..CANDIDATES).map(|number| format!("{EARLY}{number}.icd")).filter(is_free) {
        File::create(scratch.path().join(name))?;
    }
    let first = fs::read_dir(scratch.path())?.next().ok_or(io::ErrorKind::AlreadyExists)??;
    Ok(vendors.join(first.file_name()))
}

fn is_our_link(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(EARLY.as_bytes()))
        && path.read_link().is_ok_and(|target| target == Path::new(REGISTRATION))
}

pub fn remove_links(layout: &Layout) -> Vec<Step> {
    entries(&layout.vendors).filter(|path| is_our_link(path)).map(Step::Remove).collect()
}

/// ocl-icd 2.2 would list the platforms that we load once for each of our names.
fn remove_needless_links(layout: &Layout, earlier: &[Step]) -> Vec<Step> {
    let amds = sources::amds_files(&layout.vendors);
    if amds.iter().all(|file| is_moved(file, earlier)) { remove_links(layout) } else { Vec::new() }
}

/// btrfs lists the oldest entry first. A file that is renamed, and renamed back, is the same file
/// with a new entry.
fn requeue(_: &Layout, files: &[PathBuf]) -> Result<Vec<Step>> {
    let there_and_back = |file: &PathBuf| {
        let meanwhile = with_suffix(file, REQUEUED);
        [
            Step::Rename { from: file.clone(), to: meanwhile.clone() },
            Step::Rename { from: meanwhile, to: file.clone() },
        ]
    };
    Ok(files.iter().flat_map(there_and_back).collect())
}

/// After a run that was killed between the two renames.
pub fn finish_requeueing(layout: &Layout) -> Vec<Step> {
    let back = |from: PathBuf| {
        let to = from.with_extension("").with_extension("");
        (with_suffix(&to, REQUEUED) == from).then(|| put_back(from, to))
    };
    sorted_entries(&layout.vendors).into_iter().filter_map(back).collect()
}

/// overlayfs lists the names of its lowest layer first, whatever we do. So we load AMD's driver
/// ourselves, as an exclusive installation does all.
fn set_aside(layout: &Layout, files: &[PathBuf]) -> Result<Vec<Step>> {
    let mut record = Record::read(layout)?;
    let take_over = take_over(layout, &mut record, |file| files.contains(file));
    record.exclusive = true;
    let missing = record.note_missing(layout, [layout.exclusive.as_path()]);
    let mut steps = Vec::from_iter(record.store(layout)?);
    steps.extend(missing.into_iter().map(Step::MakeDirectory));
    steps.extend(take_over);
    steps.extend(remove_needless_links(layout, &steps));
    Ok(steps)
}
