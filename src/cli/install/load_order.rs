//! Makes ICD loaders load clsteer before AMD's driver.
//!
//! Khronos' loader starts each driver as it reads its `.icd` file, in the directory's own order,
//! and ROCr can be steered only before it initialises. No system call tells how a file system
//! orders a directory, so we try each strategy and check the result.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::sys::fs::{entries, sorted_entries};

use super::layout::{Layout, REGISTRATION};
use super::record::Record;
use super::step::Step;
use super::vendors;
use crate::cli::error::{Failure, Result};
use crate::cli::probe::sources::{self, with_suffix};
use crate::cli::sys::fs::{is_there, scratch_directory};

/// The start of the name of our early link, which leads to `clsteer.icd`.
const EARLY_PREFIX: &str = "clsteer-early-";
/// How many names we try for that link. Where names are hashed, a file that AMD adds later has one
/// chance in this many to come first.
const CANDIDATES: usize = 1000;
/// The suffix of a file while it is requeued. It ends in `.icd`, so the driver is still loaded.
const REQUEUED: &str = "clsteer-requeued.icd";

/// Plans steps that may put clsteer before these files of AMD's.
type Strategy = fn(&Layout, &[PathBuf]) -> Result<Vec<Step>>;

/// Plans what the load order still needs once the `earlier` steps are applied.
pub fn plan(layout: &Layout, earlier: &[Step]) -> Vec<Step> {
    let mut files = sources::amd_files_before_clsteer(&layout.vendors);
    files.retain(|file| !is_renamed(file, earlier));
    if files.is_empty() {
        remove_needless_links(layout, earlier)
    } else {
        vec![Step::FixLoadOrder(files)]
    }
}

/// Tries the strategies until the order is right. The least invasive comes first, unless we divert
/// other drivers already.
pub fn fix(layout: &Layout, apply: impl Fn(&Step) -> Result) -> Result {
    let strategies: [Strategy; 3] = if sources::diverted_in(&layout.vendors).is_empty() {
        [add_early_link, requeue, divert]
    } else {
        [divert, add_early_link, requeue]
    };
    let before_us = || sources::amd_files_before_clsteer(&layout.vendors);
    for strategy in strategies {
        let files = before_us();
        if files.is_empty() {
            break;
        }
        let applied = strategy(layout, &files).and_then(|steps| steps.iter().try_for_each(&apply));
        // The installation works as it is, and the next strategy may succeed.
        if let Err(failure) = applied {
            apply(&Step::Tell(failure.lines.join("; ")))?;
        }
    }
    before_us().iter().try_for_each(|file| {
        apply(&Step::Tell(format!(
            "Khronos' and NVIDIA's loaders still load {} before clsteer, so `override` and \
             `skip-gpus` have no effect there; use `clsteer run` for their programs",
            file.display()
        )))
    })
}

pub fn remove_early_links(layout: &Layout) -> Vec<Step> {
    entries(&layout.vendors).filter(|path| is_early_link(path)).map(Step::Remove).collect()
}

/// Renames back the files that a killed run left between the two renames of [`requeue`].
pub fn finish_requeueing(layout: &Layout) -> Vec<Step> {
    let rename_back = |from: PathBuf| {
        let to = from.with_extension("").with_extension("");
        (with_suffix(&to, REQUEUED) == from).then(|| vendors::rename_back(from, to))
    };
    sorted_entries(&layout.vendors).into_iter().filter_map(rename_back).collect()
}

/// Links to our `.icd` file under a name that is listed first. This works on ext4, which hashes
/// names, and on tmpfs, which lists the newest file first. `clsteer.icd` itself stays, as containers
/// mount it by that name.
fn add_early_link(layout: &Layout, _: &[PathBuf]) -> Result<Vec<Step>> {
    let path = earliest_name(&layout.vendors).map_err(Failure::io("write in", &layout.vendors))?;
    let mut steps = remove_early_links(layout);
    steps.push(Step::Link { path, target: REGISTRATION.into() });
    Ok(steps)
}

/// Renames AMD's files and renames them back, which gives each a new directory entry. This works on
/// btrfs, which lists the oldest entry first.
fn requeue(_: &Layout, files: &[PathBuf]) -> Result<Vec<Step>> {
    let there_and_back = |file: &PathBuf| {
        let temporary = with_suffix(file, REQUEUED);
        [
            Step::Rename { from: file.clone(), to: temporary.clone() },
            Step::Rename { from: temporary, to: file.clone() },
        ]
    };
    Ok(files.iter().flat_map(there_and_back).collect())
}

/// Diverts AMD's files, so that we load that driver ourselves. This works on overlayfs, which lists
/// the names of its lowest layer first whatever we do.
fn divert(layout: &Layout, files: &[PathBuf]) -> Result<Vec<Step>> {
    let mut record = Record::read(layout)?;
    record.exclusive = true;
    let mut steps = vec![Step::MakeDirectory(layout.exclusive.clone())];
    steps.extend(vendors::divert(layout, &mut record, |file| files.contains(file)));
    steps.extend(remove_needless_links(layout, &steps));
    record.store_before(layout, steps)
}

/// Finds the candidate name that the file system lists first. A name has the same hash throughout
/// a file system, so we try them in a scratch directory, where no program is disturbed.
fn earliest_name(vendors: &Path) -> io::Result<PathBuf> {
    let scratch = scratch_directory(vendors)?;
    let is_free = |name: &String| {
        let path = vendors.join(name);
        !is_there(&path) || is_early_link(&path)
    };
    let candidates = (0..CANDIDATES).map(|number| format!("{EARLY_PREFIX}{number}.icd"));
    for name in candidates.filter(is_free) {
        File::create(scratch.path().join(name))?;
    }
    let first = fs::read_dir(scratch.path())?.next().ok_or(io::ErrorKind::AlreadyExists)??;
    Ok(vendors.join(first.file_name()))
}

/// Removes the early link once the loader has no file of AMD's left. ocl-icd 2.2 would list the
/// platforms that we load once for each of our names.
fn remove_needless_links(layout: &Layout, earlier: &[Step]) -> Vec<Step> {
    let amd_files = sources::amd_icd_files(&layout.vendors);
    let is_needless = amd_files.iter().all(|file| is_renamed(file, earlier));
    if is_needless { remove_early_links(layout) } else { Vec::new() }
}

fn is_early_link(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(EARLY_PREFIX.as_bytes()))
        && path.read_link().is_ok_and(|target| target == Path::new(REGISTRATION))
}

fn is_renamed(file: &Path, steps: &[Step]) -> bool {
    steps.iter().any(|step| matches!(step, Step::Rename { from, .. } if from == file))
}
