//! `clsteer install` and `clsteer uninstall`

pub mod layout;
pub mod migrate;
pub mod record;
pub mod step;
pub mod system;
pub mod vendors;

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use clsteer::sys::Env;
use clsteer::sys::fs::entries;

use crate::args::{Target, parse_apis};
use crate::context::Context;
use crate::error::{Failure, Result};
use crate::flatpak::extension;
use crate::probe::sources;
use crate::sys::{fs, output};
use crate::systemd::unit::{Manager, UnitName, Units};
use crate::systemd::{drop_in, user_managers};
use layout::Layout;
use record::Record;
use step::{Installer, Step};
use system::Reach;

// `clsteer install` and `clsteer uninstall`

pub fn install(
    context: &Context,
    target: &Target,
    exclusive: bool,
    apis: &[String],
    unattended: bool,
) -> Result {
    let apis = parse_apis(apis)?;
    let reach = match &apis {
        Some(apis) => Reach::Only(apis),
        None if unattended => Reach::AsChosenBefore,
        None => Reach::Usual,
    };
    let layout = Layout::new(target)?;
    let _lock = layout.lock();
    let steps = set_up(context, target, &layout, exclusive, reach)?;
    conclude(&steps, target, "clsteer is installed.")
}

pub fn uninstall(context: &Context, target: &Target) -> Result {
    let layout = Layout::new(target)?;
    let _lock = layout.lock();
    let steps = take(context, target, &layout, plan_uninstall(&layout)?)?;
    if !fs::is_there(&layout.registration) {
        return conclude(&steps, target, "clsteer is not installed.");
    }
    let file = layout.registration.display();
    conclude(
        &steps,
        target,
        &format!("{file} is from an installation by hand; delete it to stop steering."),
    )
}

pub fn install_flatpak(context: &Context, target: &Target) -> Result {
    let layout = Layout::new(target)?;
    let _lock = layout.lock();
    let for_flatpak = || extension::set_up(&layout, &context.env);
    let steps = set_up_and(context, target, &layout, for_flatpak)?;
    conclude(&steps, target, "Flatpaks get clsteer from their next start.")
}

pub fn uninstall_flatpak(context: &Context, target: &Target) -> Result {
    let layout = Layout::new(target)?;
    let _lock = layout.lock();
    let steps = take(context, target, &layout, extension::take_down(&layout)?)?;
    conclude(&steps, target, "Flatpaks do not get clsteer.")
}

pub fn install_service(context: &Context, target: &Target, name: &UnitName) -> Result {
    let layout = Layout::new(target)?;
    let units = Units::meant_by(name, layout.root.as_deref(), &context.env);
    let name = &units.resolve(name)?;
    let _lock = layout.lock();
    let for_unit = || drop_in::set_up(&layout, &units, name);
    let steps = match units.manager {
        Manager::System => set_up_and(context, target, &layout, for_unit)?,
        Manager::User => take(context, target, &layout, for_unit()?)?,
    };
    let restart = drop_in::restart_command(name, units.manager);
    conclude(&steps, target, &format!("{name} is steered from its next start."))?;
    if target.dry_run { Ok(()) } else { output::print_line(format!("To restart it: {restart}")) }
}

pub fn uninstall_service(context: &Context, target: &Target, name: &UnitName) -> Result {
    let layout = Layout::new(target)?;
    let units = Units::meant_by(name, layout.root.as_deref(), &context.env);
    let name = &match units.resolve(name) {
        Ok(name) => name,
        // The drop-in can outlast its unit.
        Err(_) if fs::is_there(&drop_in::path(&units, name)) => name.clone(),
        Err(failure) => return Err(failure),
    };
    let _lock = layout.lock();
    let steps = take(context, target, &layout, drop_in::take_down(&layout, &units, name)?)?;
    if target.dry_run {
        return Ok(());
    }
    if let Some(path) = units.drop_in_of(name) {
        return Err(Failure::new(format!("{name} is still steered, by {}", path.display())));
    }
    conclude(&steps, target, &format!("{name} has no drop-in of clsteer's."))?;
    if steps.is_empty() {
        return Ok(());
    }
    output::print_line(format!("To restart it: {}", drop_in::restart_command(name, units.manager)))
}

/// The plain installation.
fn set_up(
    context: &Context,
    target: &Target,
    layout: &Layout,
    exclusive: bool,
    reach: Reach,
) -> Result<Vec<Step>> {
    let steps = plan_install(layout, exclusive, reach)?;
    if target.dry_run {
        return take(context, target, layout, steps);
    }
    installer(context, layout).install(&steps, exclusive)?;
    Ok(steps)
}

/// The plain installation, and then the steps of `more`.
fn set_up_and(
    context: &Context,
    target: &Target,
    layout: &Layout,
    more: impl Fn() -> Result<Vec<Step>>,
) -> Result<Vec<Step>> {
    // A refusal must come before any change. The steps depend on the record, so they are planned anew.
    more()?;
    let mut steps = set_up(context, target, layout, false, Reach::AsChosenBefore)?;
    steps.extend(take(context, target, layout, more()?)?);
    Ok(steps)
}

/// A dry run only prints them.
fn take(
    context: &Context,
    target: &Target,
    layout: &Layout,
    steps: Vec<Step>,
) -> Result<Vec<Step>> {
    for step in &steps {
        if target.dry_run { print(step, "would ") } else { installer(context, layout).take(step) }?;
    }
    Ok(steps)
}

fn installer<'a>(context: &'a Context, layout: &'a Layout) -> Installer<'a> {
    Installer { layout, env: &context.env, report: &|step| print(step, "") }
}

fn print(step: &Step, lead: &str) -> Result {
    if step.changes_something() {
        return output::print_line(format!("{lead}{step}"));
    }
    output::tell(step.to_string());
    Ok(())
}

fn conclude(steps: &[Step], target: &Target, outcome: &str) -> Result {
    if !steps.iter().any(Step::changes_something) {
        output::print_line(format!("Nothing to do: {outcome}"))
    } else if target.dry_run {
        Ok(())
    } else {
        output::print_line(format!("Done: {outcome}"))
    }
}

// Plans the steps of `install` and `uninstall`.
//
// Each looks at what is there and plans the steps that are still missing, so a second run
// completes one that was killed. After every step, each driver is loaded by the loader or by us.

/// Follows an edit of a config file, for all that keep a copy of the rules or of their result.
pub fn pass_on_edit(edited: &Path, env: &Env) -> Result {
    user_managers::renew(edited, env);
    extension::pass_on_rules(edited)
}

// The steps that an installation still lacks.

pub fn plan_install(layout: &Layout, exclusive: bool, reach: Reach) -> Result<Vec<Step>> {
    let mut record = Record::read(layout)?;
    // Set-aside files show an exclusive installation, even if its record is lost.
    record.exclusive |= exclusive || !sources::all_in(&layout.vendors).is_empty();
    vendors::note_libraries(layout, &mut record);

    let mut for_files = reopen(layout, &record);
    for_files.extend(vendors::set_up(layout, &mut record)?);
    for_files.extend(system::plan_system_files(layout, &mut record)?);
    for_files.extend(drop_in::upgrade(layout, &mut record));
    for_files.extend(system::plan_logins(layout, &mut record, reach));
    for_files.extend(extension::keep_current(layout, &mut record));
    let mut for_vendors = vendors::link_orphans(layout);
    if exclusive {
        for_vendors.extend(vendors::take_over(layout, &mut record, |_| true));
    }
    for_vendors.extend(vendors::plan(layout, &for_vendors));

    let mut needed: Vec<&Path> = for_files.iter().filter_map(Step::needed_directory).collect();
    if record.exclusive {
        needed.push(&layout.exclusive);
    }
    let around_record = record.note_missing(layout, layout.record.parent());
    let around_files = &record.note_missing(layout, needed) - &around_record;

    let mut steps: Vec<Step> = layout.leftovers().into_iter().map(Step::RemoveLeftover).collect();
    steps.extend(vendors::finish_requeueing(layout));
    // The record comes first, so that `uninstall` knows of everything that follows it.
    steps.extend(around_record.into_iter().map(Step::MakeDirectory));
    steps.extend(record.store(layout)?);
    steps.extend(around_files.into_iter().map(Step::MakeDirectory));
    steps.extend(for_files);
    steps.extend(for_vendors);
    steps.extend(Step::remove(&layout.marker));
    Ok(steps)
}

/// Every user's programs must be able to read what we made. A prefix may well be private.
fn reopen(layout: &Layout, record: &Record) -> Vec<Step> {
    if layout.system.is_none() {
        return Vec::new();
    }
    let opening = |path: PathBuf| {
        let found = path.symlink_metadata().ok()?;
        let (mode, wanted) =
            (found.permissions().mode(), if found.is_dir() { 0o055 } else { 0o044 });
        let is_closed = mode & wanted & 0o007 != wanted & 0o007;
        is_closed.then_some(Step::OpenToAll { path, mode: mode | wanted })
    };
    let loaded = [&layout.library, &layout.registration, &layout.exclusive];
    let directories = record.directories.iter().map(|directory| layout.base.join(directory));
    let ours = directories.chain(record.files.paths(layout));
    ours.filter(|path| loaded.iter().any(|file| file.starts_with(path)))
        .filter_map(opening)
        .collect()
}

// The steps that undo whatever there is of an installation.

pub fn plan_uninstall(layout: &Layout) -> Result<Vec<Step>> {
    let record = Record::read(layout)?;
    let mut steps: Vec<Step> = layout.leftovers().into_iter().map(Step::RemoveLeftover).collect();
    steps.extend(Step::remove(&layout.marker));
    steps.extend(vendors::finish_requeueing(layout));
    steps.extend(extension::let_go(layout, &record));
    steps.extend(vendors::give_back(layout, &record));
    steps.extend(vendors::remove_links(layout));
    steps.extend(vendors::unregister(layout, &record));
    steps.extend(system::take_back(layout));
    let others = record.files.paths(layout).into_iter().filter(|path| *path != layout.registration);
    steps.extend(others.filter_map(|path| record.files.remove(layout, &path)));
    steps.extend(drop_in::remove_runtime_files(layout));
    steps.extend(system::remove_locks(layout, &record));

    // The record goes as late as it can, as it is what a second run needs.
    let records_directory = layout.record.with_file_name("");
    let children_first = made_directories(layout, &record).into_iter().rev();
    let (around_record, others): (Vec<_>, Vec<_>) =
        children_first.partition(|directory| records_directory.starts_with(directory));
    steps.extend(others.into_iter().map(Step::RemoveIfEmpty));
    steps.extend(Step::remove(&layout.record));
    steps.extend(around_record.into_iter().map(Step::RemoveIfEmpty));
    Ok(steps)
}

fn made_directories(layout: &Layout, record: &Record) -> BTreeSet<PathBuf> {
    let mut made: BTreeSet<PathBuf> =
        record.directories.iter().map(|directory| layout.base.join(directory)).collect();
    // A run that was killed may have made it and not yet the record, or removed only the record.
    let own = layout.record.with_file_name("");
    if fs::is_there(&layout.record) || entries(&own).all(|path| fs::is_unfinished(&path)) {
        made.insert(own);
    }
    if !record.is_stored && fs::is_there(&layout.record) {
        made.insert(layout.exclusive.clone());
    }
    made.retain(|directory| directory.is_dir() && !directory.is_symlink());
    made
}
