//! The files that steer a unit: its drop-in, and the helper unit that the drop-in pulls in.

use std::path::{Path, PathBuf};

use clsteer::config::load::{SYSTEM_FILE, SYSTEM_RULES_VARIABLE};
use clsteer::config::parse::app_matches;
use clsteer::sys::fs::{below, sorted_entries};
use clsteer::sys::{Env, EnvDiff};

use super::devices;
use super::unit::{Manager, UnitName, Units, is_systemd_running};
use crate::args::Target;
use crate::context::Context;
use crate::doctor::settings::{self, Launcher};
use crate::edit::apps::AppBlock;
use crate::error::{Failure, Result};
use crate::install::layout::{COMMAND, Layout, PACKAGED_COMMAND};
use crate::install::record::{Found, Record};
use crate::install::step::Step;
use crate::sys::output::{self, quote, sudo_clsteer};
use crate::sys::{fs, key_file};

/// The drop-in's name. It sorts after `override.conf`, so that our environment file is read last.
pub const NAME: &str = "zz-clsteer.conf";
/// The directory of the environment files, in the manager's runtime directory.
pub const DIRECTORY: &str = "clsteer-services";
/// The helper unit's template, without `@.service`.
pub const HELPER: &str = "clsteer-env";
/// The environment file that leaves a unit no GPU. It lies beside the helper unit.
pub const NO_GPU: &str = "clsteer-no-gpu.env";

pub fn path(units: &Units, name: &UnitName) -> PathBuf {
    units.own_directory.join(format!("{name}.d")).join(NAME)
}

/// The drop-in adds no command to the unit. With `Wants=` and `-`, the unit starts without clsteer.
pub fn text() -> String {
    format!(
        "# Written by `clsteer install --service`. `clsteer uninstall --service` removes it.\n\
         [Unit]\n\
         Wants={HELPER}@%N.service\n\
         After={HELPER}@%N.service\n\
         [Service]\n\
         EnvironmentFile=-%t/{DIRECTORY}/%n.env\n"
    )
}

/// The paths and texts of the files that a manager's steered units share.
///
/// The helper unit does not stay active, so systemd runs it again for every start or restart. It
/// removes the last start's files without clsteer's help, as clsteer may be gone.
pub fn helper_files(units: &Units) -> [(PathBuf, String); 2] {
    let file = format!("%t/{DIRECTORY}/%i.service.env");
    let start = match units.manager {
        Manager::User => format!("ExecStart=-clsteer __service --user %i.service {file}"),
        Manager::System => format!(
            "ExecStart=-/bin/sh -c 'command -v clsteer >/dev/null || \
             {{ rm \"$$0\" 2>/dev/null && systemctl daemon-reload; }}' {}/%i.service.d/{}\n\
             ExecStart=-clsteer __service %i.service {file}",
            devices::RUNTIME_UNITS,
            devices::DROP_IN
        ),
    };
    let helper = format!(
        "# Written by `clsteer install --service`.\n\
         [Unit]\n\
         Description=Choose the GPUs of %i.service\n\
         After=nss-user-lookup.target\n\
         StartLimitIntervalSec=0\n\
         [Service]\n\
         Type=oneshot\n\
         TimeoutStartSec=180\n\
         ExecStart=-/bin/rm -f {file}\n\
         {start}\n"
    );
    let no_gpu = "# What a pinned unit gets if clsteer fails to choose its GPUs.\n\
                  ROCR_VISIBLE_DEVICES=-1\nHIP_VISIBLE_DEVICES=\nCUDA_VISIBLE_DEVICES=\n\
                  VK_DRIVER_FILES=/dev/null\nVK_ICD_FILENAMES=/dev/null\n\
                  OCL_ICD_VENDORS=/dev/null/\nOCL_ICD_FILENAMES=\n";
    [(NO_GPU.into(), no_gpu.into()), (format!("{HELPER}@.service"), helper)]
        .map(|(name, text)| (units.own_directory.join(name), text))
}

/// The variables by which we, and the library inside the service, find its rules. `own` are the
/// unit's. An instance with no block of its own takes its template's.
pub fn choice_of_rules(name: &UnitName, manager: Manager, own: &Env) -> EnvDiff {
    let mut changes = EnvDiff::default();
    if manager == Manager::System {
        changes.set(SYSTEM_RULES_VARIABLE, "1");
    }
    if !own.has("CLSTEER_APP") {
        let blocks = AppBlock::all(&own.with(&changes));
        let has_block = |name: &&String| {
            blocks.iter().any(|block| block.app.matches(std::slice::from_ref(name)))
        };
        let prefix = name.prefix();
        let names = [name.stem().into(), name.to_string(), format!("{prefix}@"), prefix.into()];
        changes.set("CLSTEER_APP", names.iter().find(has_block).unwrap_or(&names[0]));
    }
    changes
}

pub fn install_command(name: &UnitName, manager: Manager) -> String {
    let clsteer = if manager == Manager::User { "clsteer".into() } else { sudo_clsteer() };
    // The stem of `a.service.service` would name another unit.
    let is_unclear = name.stem().ends_with(".service");
    let shown = if is_unclear { name.to_string() } else { name.stem().into() };
    format!("{clsteer} install --service {}", quote(shown))
}

pub fn restart_command(name: &UnitName, manager: Manager) -> String {
    let systemctl = if manager == Manager::User { "systemctl --user" } else { "sudo systemctl" };
    let every_instance = if name.is_template() { "*" } else { "" };
    let units = quote(format!("{}{every_instance}.service", name.stem()));
    format!("{systemctl} daemon-reload && {systemctl} restart {units}")
}

// The steps that give a service its drop-in and the helper unit, and that take them back.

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
    let path = path(units, name);
    let directories = record.note_missing(layout, path.parent());
    if is_users {
        // A user has no record, so these files are ours by their names.
        helper_files(units).iter().for_each(|own| record.files.adopt(layout, &own.0));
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
pub fn upgrade(layout: &Layout, record: &mut Record) -> Vec<Step> {
    let units = &Units::of_system(&layout.base);
    let mut drop_ins = drop_ins_in(&units.own_directory, NAME);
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
pub fn upgrade_users(units: &Units, name: &UnitName, env: &Env) -> Result {
    let layout = &Layout::new(&Target { prefix: None, root: None, dry_run: false })?;
    let names = [Some(name.clone()), name.template()].into_iter().flatten();
    for name in names.filter(|name| is_old(&path(units, name))) {
        set_up(layout, units, &name)?.iter().try_for_each(|step| step.take(env))?;
    }
    Ok(())
}

fn write_helper(layout: &Layout, units: &Units, record: &mut Record) -> Vec<Step> {
    let files = helper_files(units).into_iter();
    files
        .flat_map(|(path, text)| record.files.write(layout, &path, text.as_bytes(), 0o644))
        .collect()
}

/// An old drop-in is replaced even if it has been edited. It is then kept under another name.
fn write_drop_in(layout: &Layout, path: &Path, record: &mut Record) -> Vec<Step> {
    let text = text();
    if !is_old(path) {
        return Vec::from_iter(record.files.write(layout, path, text.as_bytes(), 0o644));
    }
    let backup = path.with_extension("conf.old");
    let is_kept = record.files.look_at(layout, path) != Found::Ours && !fs::is_there(&backup);
    let keep = is_kept.then(|| Step::Keep { path: path.into(), backup });
    keep.into_iter().chain([record.files.overwrite(layout, path, text.as_bytes(), 0o644)]).collect()
}

/// Whether this is a drop-in of 0.3.0, which ran clsteer with the unit's environment.
fn is_old(path: &Path) -> bool {
    key_file::read(path).contains("clsteer __service")
}

fn drop_ins_in(directory: &Path, name: &str) -> Vec<PathBuf> {
    let paths = sorted_entries(directory).into_iter().map(|unit| unit.join(name));
    paths.filter(|path| path.is_file()).collect()
}

fn reload_after(layout: &Layout, steps: &[Step]) -> Option<Step> {
    let is_live = layout.root.is_none() && is_systemd_running();
    (is_live && steps.iter().any(Step::changes_something)).then_some(Step::ReloadSystemd)
}

/// Removes a unit's drop-in, and with the last one the helper unit. The unit may be gone by now.
pub fn take_down(layout: &Layout, units: &Units, name: &UnitName) -> Result<Vec<Step>> {
    let path = path(units, name);
    if !fs::is_there(&path) {
        return Ok(Vec::new());
    }
    if !is_old(&path) && !fs::holds(&path, text().as_bytes()) {
        return Ok(vec![Step::Leave(path)]);
    }
    let mut steps = vec![Step::Remove(path.clone())];
    let directory = path.parent().filter(|directory| !directory.is_symlink());
    steps.extend(directory.map(|directory| Step::RemoveIfEmpty(directory.into())));
    if drop_ins_in(&units.own_directory, NAME) == [path] {
        let helper = helper_files(units).into_iter();
        let ours = helper.filter(|(path, text)| fs::holds(path, text.as_bytes()));
        steps.extend(ours.map(|(path, _)| Step::Remove(path)));
    }
    if units.manager == Manager::System {
        let is_its = |own: &UnitName| own == name || own.template().as_ref() == Some(name);
        steps.extend(remove_device_lists(layout, is_its));
    }
    Ok(steps)
}

/// Removes what the helper unit has written for the system's units.
pub fn remove_runtime_files(layout: &Layout) -> Vec<Step> {
    let directory = layout.base.join("run").join(DIRECTORY);
    let mut steps = remove_device_lists(layout, |_| true);
    steps.extend(directory.is_dir().then_some(Step::RemoveLeftover(directory)));
    steps.extend(reload_after(layout, &steps));
    steps
}

fn remove_device_lists(layout: &Layout, is_meant: impl Fn(&UnitName) -> bool) -> Vec<Step> {
    let unit_of = |path: &Path| UnitName::of_file(path.parent()?.file_stem()?.to_str()?);
    let lists = drop_ins_in(&below(&layout.base, devices::RUNTIME_UNITS), devices::DROP_IN);
    let lists = lists.into_iter().filter(|path| unit_of(path).is_some_and(|name| is_meant(&name)));
    lists.map(Step::Remove).collect()
}

// What an edit means for the services that use GPUs.

/// One line, about the first service that the edit of this file does not reach as it is.
pub fn say_how_to_reach(path: &Path, app: Option<&str>, context: &Context) -> Result {
    let mut services = settings::services(&context.env);
    if let Some(app) = app {
        let is_named = |service: &Launcher| {
            service.unit().is_some_and(|(name, _)| app_matches(app, name.stem()))
        };
        // A name that is no program of the user's may be that of a service's worker.
        if services.iter().any(is_named) || which::which(app).is_ok() {
            services.retain(is_named);
        }
    }
    let reads_it = |manager| manager == Manager::User || path == Path::new(SYSTEM_FILE);
    let is_steered = |service: &Launcher| service.is_steered || service.is_wrapped;
    let all = services.iter().filter_map(|service| Some((is_steered(service), service.unit()?)));
    let hardest = all.min_by_key(|&(is_steered, (_, manager))| (reads_it(manager), is_steered));
    let Some((is_steered, (name, manager))) = hardest else { return Ok(()) };
    let install = install_command(&name, manager);
    let mut line = match (reads_it(manager), is_steered) {
        (true, true) => format!("{name} obeys from its next start"),
        (true, false) => format!("For HIP and CUDA in {name}: {install}"),
        (false, true) => {
            format!("{name} does not read that file; repeat this with sudo and --system")
        }
        (false, false) => format!(
            "{name} does not read that file; repeat this with sudo and --system, and run: {install}"
        ),
    };
    if services.len() > 1 {
        line += "  # `clsteer doctor` names the other services";
    }
    output::print_line(line)
}
