//! `clsteer install` and `clsteer uninstall`
//!
//! Each looks at what is there and plans the steps that are still missing, so a second run
//! completes one that was killed. After every step, each driver is loaded by the loader or by us.

mod layout;
mod record;
mod step;
mod vendors;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use vendors::set_aside_name;

use crate::arguments::Target;
use crate::failure::Result;
use crate::{LIBRARY, atomic, output, system};
use layout::Layout;
use record::Record;
use step::Step;

pub fn install(target: &Target, exclusive: bool) -> Result {
    carry_out(target, "clsteer is installed.", |layout| plan_install(layout, exclusive))
}

pub fn uninstall(target: &Target) -> Result {
    carry_out(target, "clsteer is not installed.", plan_uninstall)
}

fn carry_out(
    target: &Target,
    outcome: &str,
    plan: impl FnOnce(&Layout) -> Result<Vec<Step>>,
) -> Result {
    let layout = Layout::new(target)?;
    let _turn = atomic::take_turn(&layout.base, Duration::from_secs(10));
    let mut steps = leftovers(&layout);
    steps.extend(plan(&layout)?);
    for step in &steps {
        if !target.dry_run {
            system::with_umask(0o022, || step.take())?;
        }
        output::print_line(format!("{}{step}", if target.dry_run { "would " } else { "" }))?;
    }
    match (steps.is_empty(), target.dry_run) {
        (true, _) => output::print_line(format!("Nothing to do: {outcome}")),
        (false, false) => output::print_line(format!("Done: {outcome}")),
        (false, true) => Ok(()),
    }
}

fn entries(directory: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> =
        directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// The unfinished files of a run that was killed.
fn leftovers(layout: &Layout) -> Vec<Step> {
    let directories =
        [&layout.record, &layout.library, &layout.registration].map(|file| file.with_file_name(""));
    let is_unfinished = |path: &PathBuf| {
        path.file_name()
            .is_some_and(|name| name.as_bytes().starts_with(atomic::TEMPORARY.as_bytes()))
    };
    directories
        .iter()
        .flat_map(|directory| entries(directory))
        .filter(is_unfinished)
        .map(Step::Remove)
        .collect()
}

fn plan_install(layout: &Layout, exclusive: bool) -> Result<Vec<Step>> {
    let library = layout.packaged_library.as_ref().unwrap_or(&layout.library);
    let registration = [layout.as_programs_see(library).as_os_str().as_bytes(), b"\n"].concat();
    let mut record = match Record::read(layout)? {
        Some(record) => record,
        None => Record::new(layout, &registration),
    };
    record.exclusive |= exclusive;

    let mut files = vec![(library, LIBRARY), (&layout.registration, &registration[..])];
    files.retain(|(path, bytes)| {
        Some(*path) != layout.packaged_library.as_ref() && !atomic::holds(path, bytes)
    });
    let missing = |directories: Vec<&Path>| -> Vec<PathBuf> {
        let mut all: Vec<PathBuf> = directories
            .iter()
            .flat_map(|directory| directory.ancestors().take_while(|path| !path.exists()))
            .map(Path::to_owned)
            .collect();
        all.sort();
        all.dedup();
        all
    };
    let for_record = missing(layout.record.parent().into_iter().collect());
    let mut others = missing(
        files
            .iter()
            .filter_map(|(path, _)| path.parent())
            .chain(record.exclusive.then_some(&*layout.exclusive))
            .collect(),
    );
    others.retain(|directory| !for_record.contains(directory));
    record.note_directories(layout, for_record.iter().chain(&others));

    // The record comes first, so that `uninstall` knows of everything that follows it.
    let mut steps: Vec<Step> = for_record.into_iter().map(Step::MakeDirectory).collect();
    let text = record.to_text()?;
    if !atomic::holds(&layout.record, text.as_bytes()) {
        steps.push(Step::Write(layout.record.clone(), text.into()));
    }
    steps.extend(others.into_iter().map(Step::MakeDirectory));
    steps.extend(files.into_iter().map(|(path, bytes)| Step::Write(path.clone(), bytes.to_vec())));
    // A plain `install` is an upgrade, which leaves the vendors' files as they are.
    let take_over = if exclusive { vendors::take_over(layout) } else { Vec::new() };
    if !take_over.is_empty() && layout.root.is_none() {
        steps.push(Step::CheckLibrary(library.clone()));
    }
    steps.extend(take_over);
    Ok(steps)
}

fn plan_uninstall(layout: &Layout) -> Result<Vec<Step>> {
    let record = Record::read(layout)?;
    let mut steps = vendors::give_back(layout);
    let is_there = |path: &Path| path.symlink_metadata().is_ok();
    let remove = |path: &PathBuf| is_there(path).then(|| Step::Remove(path.clone()));
    // With no record, a clsteer.icd is ours only if it names our library.
    let names_ours = || {
        clsteer::driver::Registration::read(&layout.registration).library()
            == Some(&layout.as_programs_see(&layout.library))
    };
    match record.as_ref().map(|record| &record.replaced_registration) {
        Some(Some(text)) => {
            steps.push(Step::Write(layout.registration.clone(), text.clone().into()))
        }
        Some(None) => steps.extend(remove(&layout.registration)),
        None if names_ours() => steps.extend(remove(&layout.registration)),
        None if is_there(&layout.registration) => {
            output::warn(format!(
                "`clsteer install` did not write {}, so it stays; delete it to stop steering",
                layout.registration.display()
            ));
        }
        None => {}
    }
    steps.extend(remove(&layout.library));

    let own = layout.record.with_file_name("");
    let made = record
        .iter()
        .flat_map(|record| &record.directories)
        .map(|directory| layout.base.join(directory));
    let mut directories: Vec<PathBuf> =
        made.chain([own.clone()]).filter(|directory| directory.is_dir()).collect();
    directories.sort_by(|a, b| b.cmp(a));
    directories.dedup();
    // The record goes as late as it can, as it is what a second run needs.
    let (around_record, others): (Vec<_>, Vec<_>) =
        directories.into_iter().partition(|directory| own.starts_with(directory));
    steps.extend(others.into_iter().map(Step::RemoveIfEmpty));
    steps.extend(remove(&layout.record));
    steps.extend(
        around_record
            .into_iter()
            .filter(|directory| {
                record.is_some()
                    || entries(directory).iter().all(|path| {
                        path.is_file() && path.to_string_lossy().contains(atomic::TEMPORARY)
                    })
            })
            .map(Step::RemoveIfEmpty),
    );
    Ok(steps)
}
