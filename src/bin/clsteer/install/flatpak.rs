//! The steps of `install --flatpak`, those that keep it current, and those that undo it.

use std::path::{Path, PathBuf};

use clsteer::config::SYSTEM_FILE;
use clsteer::host::Variables;

use super::layout::Layout;
use super::own_files::Found;
use super::record::Record;
use super::step::Step;
use crate::arguments::Target;
use crate::failure::{Failure, Result};
use crate::flatpak::extension::{self, File};
use crate::flatpak::{App, Installations, overrides};
use crate::system::atomic;

fn installations(layout: &Layout, variables: &Variables) -> Installations {
    Installations::new(layout.root.as_deref(), variables)
}

/// They follow those of a plain installation.
pub fn set_up(layout: &Layout, variables: &Variables) -> Result<Vec<Step>> {
    let (flatpak, mut record) = (installations(layout, variables), Record::read(layout)?);
    if let Some(rival) = extension::rival(&flatpak) {
        return Err(Failure::new(format!(
            "Flatpak mounts only one extension GL.host, so ours could hide {}, which may be the \
             graphics driver; nothing was changed",
            rival.display()
        )));
    }
    let mut steps = copy_rules(layout, &mut record, &flatpak)?;
    steps.extend(write(layout, &mut record, extension::code(&flatpak)));
    // The system's override does not hold for the apps that a user has installed.
    for installation in [&flatpak.system].into_iter().chain(&flatpak.user) {
        let path = overrides::global_file(installation);
        if overrides::shares_rules(&path).is_none() {
            record.flatpak_overrides.insert(layout.as_programs_see(&path));
            steps.push(Step::ShareRules(path));
        }
    }
    let system_overrides = overrides::global_file(&flatpak.system).with_file_name("");
    for app in App::all(&flatpak) {
        let trouble = app.trouble_with_runtime(&flatpak);
        steps.extend(trouble.map(|why| Step::Tell(format!("{} is not steered: {why}", app.id))));
    }
    after_the_record(layout, record, steps, Some(&system_overrides))
}

/// What a plain `install` does for an extension that is there, as after an upgrade.
pub(super) fn keep_current(layout: &Layout, record: &mut Record) -> Vec<Step> {
    let flatpak = installations(layout, &Variables::default());
    if own_paths(layout, record, &flatpak).is_empty() {
        return Vec::new();
    }
    let mut steps = copy_rules(layout, record, &flatpak).unwrap_or_else(|failure| {
        vec![Step::Tell(format!("Flatpaks keep the old rules: {}", failure.lines.join("; ")))]
    });
    steps.extend(write(layout, record, extension::code(&flatpak)));
    steps
}

/// Follows an edit of a config file. If that is the system's, it renews the Flatpaks' copy.
pub(super) fn pass_on_rules(edited: &Path) -> Result {
    let variables = &Variables::default();
    let flatpak = Installations::new(None, variables);
    if !edited.starts_with(Path::new(SYSTEM_FILE).with_file_name(""))
        || !extension::is_there(&flatpak)
    {
        return Ok(());
    }
    let layout = Layout::new(&Target { prefix: None, root: None, dry_run: false })?;
    let _lock = layout.lock();
    let mut record = Record::read(&layout)?;
    let steps = copy_rules(&layout, &mut record, &flatpak)?;
    for step in after_the_record(&layout, record, steps, None)? {
        if !step.changes_something() {
            return Err(Failure::new(format!("the edit does not reach Flatpaks: {step}")));
        }
        step.take(variables)?;
    }
    Ok(())
}

/// For `uninstall --flatpak`, which leaves the rest of the installation.
pub fn take_down(layout: &Layout) -> Result<Vec<Step>> {
    let (flatpak, mut record) =
        (installations(layout, &Variables::default()), Record::read(layout)?);
    let paths = own_paths(layout, &record, &flatpak);
    let mut steps = leftovers_beside(&paths);
    steps.extend(paths.iter().filter_map(|path| record.files.remove(layout, path)));
    steps.extend(unshare_rules(layout, &record));
    let is_flatpaks = |path: &Path| layout.base.join(path).starts_with(&flatpak.system);
    let made = record.directories.iter().rev().filter(|path| is_flatpaks(path));
    let made = made.map(|path| layout.base.join(path)).filter(|path| path.is_dir());
    steps.extend(made.map(Step::RemoveIfEmpty));

    record.files.retain(|path| !is_flatpaks(path));
    record.directories.retain(|path| !is_flatpaks(path));
    record.flatpak_overrides.clear();
    if record.is_stored {
        steps.extend(record.store(layout)?);
    }
    Ok(steps)
}

/// What a whole `uninstall` does before it removes the files that the record lists.
pub(super) fn let_go(layout: &Layout, record: &Record) -> Vec<Step> {
    let paths = own_paths(layout, record, &installations(layout, &Variables::default()));
    leftovers_beside(&paths).into_iter().chain(unshare_rules(layout, record)).collect()
}

fn unshare_rules(layout: &Layout, record: &Record) -> Vec<Step> {
    let paths = record.flatpak_overrides.iter().map(|path| layout.as_we_see(path));
    paths.filter(|path| overrides::has_entry(path)).map(Step::UnshareRules).collect()
}

fn own_paths(layout: &Layout, record: &Record, flatpak: &Installations) -> Vec<PathBuf> {
    let directory = extension::directory(flatpak);
    record.files.paths(layout).into_iter().filter(|path| path.starts_with(&directory)).collect()
}

fn leftovers_beside(paths: &[PathBuf]) -> Vec<Step> {
    let mut directories: Vec<&Path> = paths.iter().filter_map(|path| path.parent()).collect();
    directories.sort();
    directories.dedup();
    directories.into_iter().flat_map(atomic::unfinished_in).map(Step::RemoveLeftover).collect()
}

fn copy_rules(layout: &Layout, record: &mut Record, flatpak: &Installations) -> Result<Vec<Step>> {
    let rules = extension::rules(flatpak)?;
    let surplus = extension::surplus_rules(flatpak, &rules);
    let mut steps = write(layout, record, rules);
    steps.extend(surplus.iter().filter_map(|path| record.files.remove(layout, path)));
    Ok(steps)
}

fn write(layout: &Layout, record: &mut Record, files: Vec<File>) -> Vec<Step> {
    let mut steps = Vec::new();
    for file in files.into_iter().filter(|file| !file.is_in_place()) {
        let File { path, bytes, mode } = &file;
        match record.files.look_at(layout, path) {
            Found::Changed | Found::Foreign => steps.push(Step::Leave(file.path)),
            found => {
                // A file that is replaced would keep its mode.
                let has_other_mode = found == Found::Ours && !file.has_its_mode();
                steps.extend(has_other_mode.then(|| Step::Remove(path.clone())));
                steps.push(record.files.overwrite(layout, path, bytes, *mode));
            }
        }
    }
    steps
}

/// The record comes first, so that `uninstall` knows of everything that follows it.
fn after_the_record(
    layout: &Layout,
    mut record: Record,
    steps: Vec<Step>,
    directory: Option<&Path>,
) -> Result<Vec<Step>> {
    let needed = steps.iter().filter_map(Step::needed_directory).chain(directory);
    let missing = record.note_missing(layout, needed).into_iter().map(Step::MakeDirectory);
    Ok(record.store(layout)?.into_iter().chain(missing).chain(steps).collect())
}
