//! `clsteer install --flatpak` and `clsteer uninstall --flatpak`, and the steps that keep the
//! extension up to date.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::config::load::SYSTEM_FILE;
use crate::sys::Env;

use super::apps::{FlatpakApp, Installations};
use super::extension::{self, ExtensionFile};
use super::overrides::{self, ENTRY};
use crate::cli::args::Target;
use crate::cli::context::Context;
use crate::cli::error::{Failure, Result};
use crate::cli::install::layout::Layout;
use crate::cli::install::record::{FileState, Record};
use crate::cli::install::step::Step;
use crate::cli::install::{Feature, InstallRequest, Installer, print_outcome, run_steps};
use crate::cli::sys::fs::unfinished_in;

pub const FEATURE: Feature = Feature { plan_install, plan_uninstall };

/// `clsteer install --flatpak`
pub fn install(installer: Installer, target: &Target) -> Result {
    let steps =
        installer.run(&InstallRequest { flatpak: true, ..InstallRequest::new(target) }, target)?;
    print_outcome(&steps, target, "Flatpaks are steered from their next start.")
}

/// `clsteer uninstall --flatpak`, which leaves the rest of the installation.
pub fn uninstall(context: &Context, target: &Target) -> Result {
    let layout = &InstallRequest::new(target).layout()?;
    let _lock = layout.lock();
    let (flatpak, mut record) = (system_only(layout), Record::read(layout)?);
    let mut steps = plan_uninstall(layout, &record);
    let paths = recorded_files(layout, &record);
    steps.extend(paths.iter().filter_map(|path| record.files.remove(layout, path)));
    let is_flatpaks = |path: &Path| layout.base.join(path).starts_with(&flatpak.system);
    let created = record.directories.iter().rev().filter(|path| is_flatpaks(path));
    let created = created.map(|path| layout.base.join(path)).filter(|path| path.is_dir());
    steps.extend(created.map(Step::RemoveIfEmpty));

    record.files.retain(|path| !is_flatpaks(path));
    record.directories.retain(|path| !is_flatpaks(path));
    record.flatpak_overrides.clear();
    if record.is_stored {
        steps.extend(record.store(layout)?);
    }
    run_steps(&steps, target, &context.env)?;
    print_outcome(&steps, target, "Flatpaks are not steered.")
}

/// Updates the extension's copy of the system's rules, if the edited config file is one of those.
pub fn update_rules(edited: &Path) -> Result {
    let layout = &Layout::current()?;
    let flatpak = system_only(layout);
    let is_systems = edited.starts_with(Path::new(SYSTEM_FILE).with_file_name(""));
    if !is_systems || !extension::is_installed(&flatpak) {
        return Ok(());
    }
    let _lock = layout.lock();
    let mut record = Record::read(layout)?;
    let steps = copy_rules(layout, &mut record, &flatpak)?;
    for step in record.store_before(layout, steps)? {
        if !step.changes_something() {
            return Err(Failure::new(format!("the edit does not reach Flatpaks: {step}")));
        }
        step.apply(&Env::default())?;
    }
    Ok(())
}

/// Installs the extension if the request asks for it, and otherwise updates one that is there.
fn plan_install(
    context: &Context,
    request: &InstallRequest,
    layout: &Layout,
    record: &mut Record,
) -> Result<Vec<Step>> {
    if request.flatpak {
        let flatpak = Installations::new(layout.root.as_deref(), Some(&context.invoker));
        return add_extension(layout, record, &flatpak);
    }
    if recorded_files(layout, record).is_empty() {
        return Ok(Vec::new());
    }
    let flatpak = system_only(layout);
    let mut steps = copy_rules(layout, record, &flatpak).unwrap_or_else(|failure| {
        vec![Step::Tell(format!("Flatpaks keep the old rules: {}", failure.lines.join("; ")))]
    });
    steps.extend(write_files(layout, record, extension::library_files(&flatpak)));
    Ok(steps)
}

fn add_extension(
    layout: &Layout,
    record: &mut Record,
    flatpak: &Installations,
) -> Result<Vec<Step>> {
    if let Some(other) = extension::conflicting(flatpak) {
        return Err(Failure::new(format!(
            "Flatpak mounts only one GL.host extension, so ours could hide {}, which may be the \
             graphics driver; nothing was changed",
            other.display()
        )));
    }
    let mut steps = copy_rules(layout, record, flatpak)?;
    steps.extend(write_files(layout, record, extension::library_files(flatpak)));
    steps.push(Step::MakeDirectory(overrides::global_file(&flatpak.system).with_file_name("")));
    // The system's override does not hold for the apps that a user has installed.
    for installation in [&flatpak.system].into_iter().chain(&flatpak.user) {
        let path = overrides::global_file(installation);
        if overrides::shares_rules(&path).is_none() {
            record.flatpak_overrides.insert(layout.without_root(&path));
            let description = format!("add {ENTRY} to {}", path.display());
            steps.push(Step::custom(description, move || overrides::add_entry(&path)));
        }
    }
    for app in FlatpakApp::all(flatpak) {
        let problem = app.runtime_problem(flatpak);
        steps.extend(problem.map(|why| Step::Tell(format!("{} is not steered: {why}", app.id))));
        steps.extend(app.lacks_opencl_driver(flatpak).then(|| {
            Step::Tell(format!(
                "{} still has no OpenCL driver: its runtime brings none, and clsteer adds none",
                app.id
            ))
        }));
    }
    Ok(steps)
}

/// Removes the temporary files of a killed run, and our entry from Flatpak's overrides.
fn plan_uninstall(layout: &Layout, record: &Record) -> Vec<Step> {
    let files = recorded_files(layout, record);
    let directories: BTreeSet<&Path> = files.iter().filter_map(|path| path.parent()).collect();
    let leftovers = directories.into_iter().flat_map(unfinished_in);
    let mut steps: Vec<Step> = leftovers.map(Step::RemoveLeftover).collect();
    for path in record.flatpak_overrides.iter().map(|path| layout.with_root(path)) {
        if overrides::has_entry(&path) {
            let description = format!("take {ENTRY} out of {}", path.display());
            steps.push(Step::custom(description, move || overrides::remove_entry(&path)));
        }
    }
    steps
}

/// Flatpak's installations without any user's.
fn system_only(layout: &Layout) -> Installations {
    Installations::new(layout.root.as_deref(), None)
}

/// The files of the extension that the record lists.
fn recorded_files(layout: &Layout, record: &Record) -> Vec<PathBuf> {
    let directory = extension::directory(&system_only(layout));
    record.files.paths(layout).into_iter().filter(|path| path.starts_with(&directory)).collect()
}

fn copy_rules(layout: &Layout, record: &mut Record, flatpak: &Installations) -> Result<Vec<Step>> {
    let rules = extension::rules(flatpak)?;
    let surplus = extension::surplus_rules(flatpak, &rules);
    let mut steps = write_files(layout, record, rules);
    steps.extend(surplus.iter().filter_map(|path| record.files.remove(layout, path)));
    Ok(steps)
}

/// Like [`OwnFiles::write`](crate::cli::install::record::OwnFiles::write), but the mode must match too.
fn write_files(layout: &Layout, record: &mut Record, files: Vec<ExtensionFile>) -> Vec<Step> {
    let mut steps = Vec::new();
    for file in files.into_iter().filter(|file| !file.is_in_place()) {
        let ExtensionFile { path, bytes, mode } = &file;
        match record.files.state(layout, path) {
            FileState::Changed | FileState::Foreign => steps.push(Step::Leave(file.path)),
            state => {
                // A file that is replaced would keep its mode.
                let has_other_mode = state == FileState::Ours && !file.has_its_mode();
                steps.extend(has_other_mode.then(|| Step::Remove(path.clone())));
                steps.push(record.files.overwrite(layout, path, bytes, *mode));
            }
        }
    }
    steps
}
