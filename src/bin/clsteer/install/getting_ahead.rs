//! The ways to have loaders meet clsteer before AMD's driver. [`crate::survey::vendor_order`] says why.
//!
//! No call tells how a file system orders a directory, so each way is tried and then checked.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use clsteer::host::file;

use super::layout::{Layout, REGISTRATION};
use super::record::Record;
use super::step::Step;
use super::vendors;
use crate::failure::{Failure, Result};
use crate::survey::set_aside::{self, with_suffix};
use crate::survey::vendor_order;
use crate::system::{atomic, files};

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
    if set_aside::all_in(&layout.vendors).is_empty() {
        [link_under_an_early_name, requeue, set_aside]
    } else {
        [set_aside, link_under_an_early_name, requeue]
    }
}

/// What is left to do once the `earlier` steps are taken.
pub fn plan(layout: &Layout, earlier: &[Step]) -> Vec<Step> {
    let mut files = vendor_order::ahead_of_us(&layout.vendors);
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
    let scratch = atomic::scratch_directory(vendors)?;
    let is_free = |name: &String| {
        let path = vendors.join(name);
        !files::is_there(&path) || is_our_link(&path)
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
    file::entries(&layout.vendors).filter(|path| is_our_link(path)).map(Step::Remove).collect()
}

/// ocl-icd 2.2 would list the platforms that we load once for each of our names.
fn remove_needless_links(layout: &Layout, earlier: &[Step]) -> Vec<Step> {
    let amds = vendor_order::amds_files(&layout.vendors);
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
        (with_suffix(&to, REQUEUED) == from).then(|| vendors::put_back(from, to))
    };
    file::sorted_entries(&layout.vendors).into_iter().filter_map(back).collect()
}

/// overlayfs lists the names of its lowest layer first, whatever we do. So we load AMD's driver
/// ourselves, as an exclusive installation does all.
fn set_aside(layout: &Layout, files: &[PathBuf]) -> Result<Vec<Step>> {
    let mut record = Record::read(layout)?;
    let take_over = vendors::take_over(layout, &mut record, |file| files.contains(file));
    record.exclusive = true;
    let missing = record.note_missing(layout, [layout.exclusive.as_path()]);
    let mut steps = Vec::from_iter(record.store(layout)?);
    steps.extend(missing.into_iter().map(Step::MakeDirectory));
    steps.extend(take_over);
    steps.extend(remove_needless_links(layout, &steps));
    Ok(steps)
}
