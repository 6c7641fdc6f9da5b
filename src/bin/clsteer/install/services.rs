//! The steps that give a service its drop-in, and take that back.

use std::path::Path;

use super::layout::{COMMAND, Layout, PACKAGED_COMMAND};
use super::own_files::Found;
use super::record::Record;
use super::step::Step;
use crate::failure::{Failure, Result};
use crate::service::{Manager, Unit, UnitName, Units, drop_in};
use crate::system::shell::sudo_clsteer;
use crate::system::{atomic, files};

/// For a unit of the system, they follow those of `setting_up::plan`.
pub fn set_up(layout: &Layout, units: &Units, unit: &Unit) -> Result<Vec<Step>> {
    let Unit { name, manager, .. } = unit;
    if let Some(obstacle) = unit.obstacle() {
        return Err(Failure::new(format!(
            "cannot steer {name}: {obstacle}. Put `clsteer run --` before its command instead"
        )));
    }
    let (path, text) = (drop_in::path(units, name), drop_in::text(*manager));
    let is_taken = || {
        Failure::new(format!("{} is not as `install` wrote it; delete it first", path.display()))
    };
    if *manager == Manager::User {
        return for_user(&path, text)?.ok_or_else(is_taken);
    }
    let mut record = Record::read(layout)?;
    let directories = record.note_missing(layout, path.parent());
    let write = record.files.write(layout, &path, text.as_bytes(), 0o644);
    if let Some(Step::Leave(_)) = write {
        return Err(is_taken());
    }
    let Some(write) = write else { return Ok(Vec::new()) };
    let mut steps = Vec::from_iter(record.store(layout)?);
    steps.extend(directories.into_iter().map(Step::MakeDirectory));
    steps.push(write);
    Ok(steps)
}

/// A user has no record, so a drop-in is ours if it has our text. `None` if another is there.
fn for_user(path: &Path, text: String) -> Result<Option<Vec<Step>>> {
    if ![COMMAND, PACKAGED_COMMAND].iter().any(|command| Path::new(command).exists()) {
        return Err(Failure::new(format!(
            "systemd would not find clsteer; run `{} install` first",
            sudo_clsteer()
        )));
    }
    if files::is_there(path) {
        return Ok(atomic::holds(path, text.as_bytes()).then(Vec::new));
    }
    let missing = path.ancestors().skip(1).take_while(|directory| !directory.exists());
    let mut steps = vec![Step::Write { path: path.into(), bytes: text.into(), mode: 0o644 }];
    steps.extend(missing.map(|directory| Step::MakeDirectory(directory.into())));
    steps.reverse();
    Ok(Some(steps))
}

/// The unit itself may be gone by now.
pub fn take_down(layout: &Layout, units: &Units, name: &UnitName) -> Result<Vec<Step>> {
    let path = drop_in::path(units, name);
    let is_ours = match units.manager {
        _ if !files::is_there(&path) => return Ok(Vec::new()),
        Manager::System => Record::read(layout)?.files.look_at(layout, &path) == Found::Ours,
        Manager::User => atomic::holds(&path, drop_in::text(Manager::User).as_bytes()),
    };
    if !is_ours {
        return Ok(vec![Step::Leave(path)]);
    }
    let directory = path.parent().filter(|directory| !directory.is_symlink());
    let directory = directory.map(|directory| Step::RemoveIfEmpty(directory.into()));
    Ok([Step::Remove(path)].into_iter().chain(directory).collect())
}
