//! `clsteer install --service` and `clsteer uninstall --service`, and the services' part of every
//! installation.

use std::path::{Path, PathBuf};

use crate::sys::fs::{below, sorted_entries};

use super::unit::{Manager, Units, is_systemd_running};
use super::{devices, drop_in};
use crate::cli::args::Target;
use crate::cli::context::Context;
use crate::cli::error::{Failure, Result};
use crate::cli::install::layout::{COMMAND, Layout, PACKAGED_COMMAND};
use crate::cli::install::migrate::{is_old_drop_in, replace_old_drop_in};
use crate::cli::install::record::{FileState, Record, missing_directories};
use crate::cli::install::step::Step;
use crate::cli::install::{Feature, InstallRequest, Installer, print_outcome, run_steps};
use crate::cli::sys::fs;
use crate::cli::sys::output::{self, sudo_clsteer};
use crate::cli::sys::unit_name::UnitName;

pub const FEATURE: Feature = Feature { plan_install, plan_uninstall };

/// `clsteer install --service`
pub fn install(installer: Installer, target: &Target, name: &UnitName) -> Result {
    let (request, context) = (InstallRequest::new(target), installer.context);
    let units = Units::for_unit(name, request.layout()?.root.as_deref(), &context.invoker);
    let name = &units.resolve(name)?;
    let steps = match units.manager {
        Manager::System => {
            installer.run(&InstallRequest { services: vec![name.clone()], ..request }, target)?
        }
        Manager::User => {
            let steps = plan_user_service(&units, name)?;
            run_steps(&steps, target, &context.env)?;
            steps
        }
    };
    print_outcome(&steps, target, &format!("{name} is steered from its next start."))?;
    if target.dry_run { Ok(()) } else { print_restart_command(&units, name) }
}

/// `clsteer uninstall --service`
pub fn uninstall(context: &Context, target: &Target, name: &UnitName) -> Result {
    let layout = InstallRequest::new(target).layout()?;
    let units = Units::for_unit(name, layout.root.as_deref(), &context.invoker);
    let name = &match units.resolve(name) {
        Ok(name) => name,
        // The drop-in can outlast its unit.
        Err(_) if fs::is_there(&drop_in::path(&units, name)) => name.clone(),
        Err(failure) => return Err(failure),
    };
    let _lock = layout.lock();
    let steps = remove_drop_in(&layout, &units, name);
    run_steps(&steps, target, &context.env)?;
    if target.dry_run {
        return Ok(());
    }
    if let Some(path) = units.find_drop_in(name) {
        return Err(Failure::new(format!("{name} is still steered, by {}", path.display())));
    }
    print_outcome(&steps, target, &format!("{name} has no clsteer drop-in."))?;
    if steps.is_empty() { Ok(()) } else { print_restart_command(&units, name) }
}

/// Plans steering a unit of the user's own manager. That is no part of the system's installation,
/// and has no record.
pub fn plan_user_service(units: &Units, name: &UnitName) -> Result<Vec<Step>> {
    if ![COMMAND, PACKAGED_COMMAND].iter().any(|command| Path::new(command).exists()) {
        return Err(Failure::new(format!(
            "systemd would not find clsteer; run `{} install` first",
            sudo_clsteer()
        )));
    }
    let (layout, record) = (&Layout::current()?, &mut Record::default());
    // With no record to go by, these files are ours by their names.
    for (path, _) in drop_in::helper_files(units) {
        record.files.claim(layout, &path);
    }
    let path = drop_in::path(units, name);
    let directories = missing_directories(path.parent());
    let mut steps: Vec<Step> = directories.into_iter().map(Step::MakeDirectory).collect();
    steps.extend(write_helper(layout, record, units));
    steps.extend(write_drop_in(layout, record, &path)?);
    Ok(steps)
}

/// Writes the drop-ins of the requested services, and updates the other drop-ins and the helper unit.
fn plan_install(
    _: &Context,
    request: &InstallRequest,
    layout: &Layout,
    record: &mut Record,
) -> Result<Vec<Step>> {
    let units = &Units::for_system(&layout.base);
    let existing = drop_ins_in(&units.own_directory, drop_in::NAME);
    if layout.system.is_none() || (existing.is_empty() && request.services.is_empty()) {
        return Ok(Vec::new());
    }
    let is_ours = |path: &&PathBuf| {
        is_old_drop_in(path) || record.files.state(layout, path) == FileState::Ours
    };
    let mut paths: Vec<PathBuf> = existing.iter().filter(is_ours).cloned().collect();
    let mut steps = write_helper(layout, record, units);
    for path in &paths {
        steps.extend(write_drop_in(layout, record, path)?);
    }
    // Until it is reloaded, systemd goes on running an old drop-in's commands as root.
    if !existing.is_empty() {
        steps.extend(reload_after(layout, &steps));
    }
    for path in request.services.iter().map(|name| drop_in::path(units, name)) {
        if !paths.contains(&path) {
            steps.extend(write_drop_in(layout, record, &path)?);
            paths.push(path);
        }
    }
    Ok(steps)
}

/// Removes what the helper unit has written for the system's units.
fn plan_uninstall(layout: &Layout, _: &Record) -> Vec<Step> {
    let directory = layout.base.join("run").join(drop_in::DIRECTORY);
    let mut steps = remove_device_lists(layout, |_| true);
    steps.extend(directory.is_dir().then_some(Step::RemoveLeftover(directory)));
    steps.extend(reload_after(layout, &steps));
    steps
}

fn write_helper(layout: &Layout, record: &mut Record, units: &Units) -> Vec<Step> {
    let write =
        |(path, text): (PathBuf, String)| record.files.write(layout, &path, text.as_bytes(), 0o644);
    drop_in::helper_files(units).into_iter().filter_map(write).collect()
}

/// Fails if the file exists and is not ours.
fn write_drop_in(layout: &Layout, record: &mut Record, path: &Path) -> Result<Vec<Step>> {
    let text = drop_in::text();
    if is_old_drop_in(path) {
        return Ok(replace_old_drop_in(layout, record, path, &text));
    }
    match record.files.write(layout, path, text.as_bytes(), 0o644) {
        Some(Step::Leave(_)) => Err(Failure::new(format!(
            "{} has been edited, or `install` did not write it; delete it first",
            path.display()
        ))),
        step => Ok(Vec::from_iter(step)),
    }
}

/// Removes a unit's drop-in, and with the last one the helper unit. The unit may be gone by now.
fn remove_drop_in(layout: &Layout, units: &Units, name: &UnitName) -> Vec<Step> {
    let path = drop_in::path(units, name);
    if !fs::is_there(&path) {
        return Vec::new();
    }
    if !is_old_drop_in(&path) && !fs::holds(&path, drop_in::text().as_bytes()) {
        return vec![Step::Leave(path)];
    }
    let mut steps = vec![Step::Remove(path.clone())];
    let directory = path.parent().filter(|directory| !directory.is_symlink());
    steps.extend(directory.map(|directory| Step::RemoveIfEmpty(directory.into())));
    if drop_ins_in(&units.own_directory, drop_in::NAME) == [path] {
        let helper = drop_in::helper_files(units).into_iter();
        let ours = helper.filter(|(path, text)| fs::holds(path, text.as_bytes()));
        steps.extend(ours.map(|(path, _)| Step::Remove(path)));
    }
    if units.manager == Manager::System {
        let is_meant = |unit: &UnitName| unit == name || unit.template().as_ref() == Some(name);
        steps.extend(remove_device_lists(layout, is_meant));
    }
    steps
}

/// Removes the `DeviceAllow=` drop-ins that the helper unit has written for these units.
fn remove_device_lists(layout: &Layout, is_meant: impl Fn(&UnitName) -> bool) -> Vec<Step> {
    let unit_of = |path: &Path| UnitName::from_file_name(path.parent()?.file_stem()?.to_str()?);
    let lists = drop_ins_in(&below(&layout.base, devices::RUNTIME_UNITS), devices::DROP_IN);
    let lists = lists.into_iter().filter(|path| unit_of(path).is_some_and(|name| is_meant(&name)));
    lists.map(Step::Remove).collect()
}

/// The drop-ins of this file name, of all units in a directory.
fn drop_ins_in(directory: &Path, name: &str) -> Vec<PathBuf> {
    let paths = sorted_entries(directory).into_iter().map(|unit| unit.join(name));
    paths.filter(|path| path.is_file()).collect()
}

/// Reloads the running systemd if these steps change its files.
fn reload_after(layout: &Layout, steps: &[Step]) -> Option<Step> {
    let is_live = layout.root.is_none() && is_systemd_running();
    let reload = || Units::for_system(Path::new("/")).systemctl(&["daemon-reload"]).map(drop);
    (is_live && steps.iter().any(Step::changes_something))
        .then(|| Step::custom("reload systemd", reload))
}

fn print_restart_command(units: &Units, name: &UnitName) -> Result {
    output::print_line(format!(
        "Next, restart it: {}",
        drop_in::restart_command(name, units.manager)
    ))
}
