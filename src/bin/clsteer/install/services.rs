//! The steps that give a service its drop-in and the helper unit, and that take them back.

use std::path::{Path, PathBuf};

use clsteer::host::{Variables, file};

use super::layout::{COMMAND, Layout, PACKAGED_COMMAND};
use super::own_files::Found;
use super::record::Record;
use super::step::Step;
use crate::arguments::Target;
use crate::failure::{Failure, Result};
use crate::service::{Manager, UnitName, Units, devices, drop_in, is_systemd_running};
use crate::system::shell::sudo_clsteer;
use crate::system::{atomic, files, key_file};

/// For a unit of the system, these steps follow those of `setting_up::plan`.
pub fn set_up(layout: &Layout, units: &Units, name: &UnitName) -> Result<Vec<Step>> {
    let is_users = units.manager == Manager::User;
    if is_users && ![COMMAND, PACKAGED_COMMAND].iter().any(|command| Path::new(command).exists()) {
        return Err(Failure::new(format!(
            "systemd would not find clsteer; run `{} install` first",
            sudo_clsteer()
        )));
    }
    let mut record = if is_users { Record::default() } else { Record::read(layout)? };
    let path = drop_in::path(units, name);
    let directories = record.note_missing(layout, path.parent());
    if is_users {
        // A user has no record, so these files are ours by their names.
        drop_in::helper_files(units).iter().for_each(|own| record.files.adopt(layout, &own.0));
    }
    let mut writes = write_helper(layout, units, &mut record);
    match write_drop_in(layout, &path, &mut record) {
        steps if matches!(steps[..], [Step::Leave(_)]) => {
            let path = path.display();
            return Err(Failure::new(format!(
                "{path} is not as `install` wrote it; delete it first"
            )));
        }
        steps => writes.extend(steps),
    }
    let mut steps = if is_users { Vec::new() } else { Vec::from_iter(record.store(layout)?) };
    steps.extend(directories.into_iter().map(Step::MakeDirectory).chain(writes));
    Ok(steps)
}

/// Brings the system's drop-ins and the helper unit up to date.
pub(super) fn upgrade(layout: &Layout, record: &mut Record) -> Vec<Step> {
    let units = &Units::of_system(&layout.base);
    let mut drop_ins = drop_ins_in(&units.own_directory, drop_in::NAME);
    if layout.system.is_none() || drop_ins.is_empty() {
        return Vec::new();
    }
    let mut steps = write_helper(layout, units, record);
    drop_ins.retain(|path| is_old(path) || record.files.look_at(layout, path) == Found::Ours);
    steps.extend(drop_ins.iter().flat_map(|path| write_drop_in(layout, path, record)));
    // Until it is reloaded, systemd goes on running an old drop-in's commands as root.
    steps.extend(reload_after(layout, &steps));
    steps
}

/// Replaces the old drop-in of a user's unit, which root's `install` does not reach.
pub fn upgrade_users(units: &Units, name: &UnitName, variables: &Variables) -> Result {
    let layout = &Layout::new(&Target { prefix: None, root: None, dry_run: false })?;
    let names = [Some(name.clone()), name.template()].into_iter().flatten();
    for name in names.filter(|name| is_old(&drop_in::path(units, name))) {
        set_up(layout, units, &name)?.iter().try_for_each(|step| step.take(variables))?;
    }
    Ok(())
}

fn write_helper(layout: &Layout, units: &Units, record: &mut Record) -> Vec<Step> {
    let files = drop_in::helper_files(units).into_iter();
    files
        .flat_map(|(path, text)| record.files.write(layout, &path, text.as_bytes(), 0o644))
        .collect()
}

/// An old drop-in is replaced even if it has been edited. It is then kept under another name.
fn write_drop_in(layout: &Layout, path: &Path, record: &mut Record) -> Vec<Step> {
    let text = drop_in::text();
    if !is_old(path) {
        return Vec::from_iter(record.files.write(layout, path, text.as_bytes(), 0o644));
    }
    let backup = path.with_extension("conf.old");
    let is_kept = record.files.look_at(layout, path) != Found::Ours && !files::is_there(&backup);
    let keep = is_kept.then(|| Step::Keep { path: path.into(), backup });
    keep.into_iter().chain([record.files.overwrite(layout, path, text.as_bytes(), 0o644)]).collect()
}

/// Whether this is a drop-in of 0.3.0, which ran clsteer with the unit's environment.
fn is_old(path: &Path) -> bool {
    key_file::read(path).contains("clsteer __service")
}

fn drop_ins_in(directory: &Path, name: &str) -> Vec<PathBuf> {
    let paths = file::sorted_entries(directory).into_iter().map(|unit| unit.join(name));
    paths.filter(|path| path.is_file()).collect()
}

fn reload_after(layout: &Layout, steps: &[Step]) -> Option<Step> {
    let is_live = layout.root.is_none() && is_systemd_running();
    (is_live && steps.iter().any(Step::changes_something)).then_some(Step::ReloadSystemd)
}

/// Removes a unit's drop-in, and with the last one the helper unit. The unit may be gone by now.
pub fn take_down(layout: &Layout, units: &Units, name: &UnitName) -> Result<Vec<Step>> {
    let path = drop_in::path(units, name);
    if !files::is_there(&path) {
        return Ok(Vec::new());
    }
    if !is_old(&path) && !atomic::holds(&path, drop_in::text().as_bytes()) {
        return Ok(vec![Step::Leave(path)]);
    }
    let mut steps = vec![Step::Remove(path.clone())];
    let directory = path.parent().filter(|directory| !directory.is_symlink());
    steps.extend(directory.map(|directory| Step::RemoveIfEmpty(directory.into())));
    if drop_ins_in(&units.own_directory, drop_in::NAME) == [path] {
        let helper = drop_in::helper_files(units).into_iter();
        let ours = helper.filter(|(path, text)| atomic::holds(path, text.as_bytes()));
        steps.extend(ours.map(|(path, _)| Step::Remove(path)));
    }
    if units.manager == Manager::System {
        let is_its = |own: &UnitName| own == name || own.template().as_ref() == Some(name);
        steps.extend(remove_device_lists(layout, is_its));
    }
    Ok(steps)
}

/// Removes what the helper unit has written for the system's units.
pub(super) fn remove_runtime_files(layout: &Layout) -> Vec<Step> {
    let directory = layout.base.join("run").join(drop_in::DIRECTORY);
    let mut steps = remove_device_lists(layout, |_| true);
    steps.extend(directory.is_dir().then_some(Step::RemoveLeftover(directory)));
    steps.extend(reload_after(layout, &steps));
    steps
}

fn remove_device_lists(layout: &Layout, is_meant: impl Fn(&UnitName) -> bool) -> Vec<Step> {
    let unit_of = |path: &Path| UnitName::of_file(path.parent()?.file_stem()?.to_str()?);
    let lists = drop_ins_in(&file::below(&layout.base, devices::RUNTIME_UNITS), devices::DROP_IN);
    let lists = lists.into_iter().filter(|path| unit_of(path).is_some_and(|name| is_meant(&name)));
    lists.map(Step::Remove).collect()
}
