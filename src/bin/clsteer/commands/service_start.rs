//! `clsteer __service`, which the helper unit runs before each start of a steered unit.
//!
//! For a unit of the system it runs as root. Root takes the unit's settings only as data. A child
//! that has become the unit's user opens the files that they name, and starts the drivers.

use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use clsteer::config::{FORCE_HIDE_VARIABLE, Key, Rules, Source};
use clsteer::host::{Program, Variables};
use clsteer::inventory::{Detail, Gpu, Hardware, RenderNode};
use clsteer::plan::exported::{PRELOAD, RECORD, Route};
use clsteer::plan::is_drivers_variable;
use serde::{Deserialize, Serialize};

use crate::arguments::Format;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::install::services;
use crate::job;
use crate::render::{output, variables};
use crate::service::{Account, Manager, Unit, UnitName, Units, devices, drop_in};
use crate::system::{atomic, files};

const DRIVER_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// What the child tells its parent.
#[derive(Serialize, Deserialize)]
struct Answer {
    environment_file: Vec<u8>,
    withheld: Vec<RenderNode>,
}

/// The allow-list of a unit's environment variables. None of them leads to code.
fn is_allowed(name: &str) -> bool {
    is_drivers_variable(name)
        || Key::ALL.iter().any(|key| key.variable() == Some(name))
        || ["CLSTEER_APP", "CLSTEER_CONFIG", "CLSTEER_DISABLE", FORCE_HIDE_VARIABLE].contains(&name)
}

fn units(manager: Manager, variables: &Variables) -> Result<Units> {
    match manager {
        Manager::System => Ok(Units::of_system(Path::new("/"))),
        Manager::User => Units::of_user(variables).ok_or(Failure::new("HOME is not set")),
    }
}

/// Writes the unit's environment file at `path`. The unit starts whatever our exit status is.
pub fn prepare(own: &Context, name: &UnitName, manager: Manager, path: &Path) -> Result {
    let units = units(manager, &own.inherited)?;
    let unit = units.get(name);
    // Under a pin the unit has no GPU until we succeed. A link needs no free block in `/run`.
    let mut ready = make_directory(path);
    if may_be_pinned(name, manager, unit.as_ref().ok(), &own.inherited) {
        ready = ready.and_then(|()| symlink(units.own_directory.join(drop_in::NO_GPU), path));
        if ready.is_err() {
            output::tell(format!("{name} is pinned and cannot be steered, so it does not start"));
            units.systemctl(&["stop", "--no-block", "--", &name.to_string()])?;
        }
    }
    ready.map_err(Failure::io("write", path))?;
    wait_for_drivers(&own.inherited, &path.with_file_name("waited"));

    let answer = ask_child();
    // `systemctl start` runs us for a running unit too, whose masks count in its present cgroup.
    if manager == Manager::System && unit?.value("ActiveState") != "active" {
        devices::withhold(&units, name, answer.as_ref().map_or(&[], |answer| &answer.withheld))?;
    }
    atomic::write(path, &answer?.environment_file, 0o600).map_err(Failure::io("write", path))?;
    match manager {
        Manager::User => services::upgrade_users(&units, name, &own.inherited),
        Manager::System => Ok(()),
    }
}

/// Makes the directory of the environment file.
///
/// systemd takes the file's name for a pattern, in which the backslash of `a\x2db` escapes, so the
/// name without backslashes becomes a link to it.
fn make_directory(path: &Path) -> io::Result<()> {
    files::with_umask(0o022, || fs::create_dir_all(path.with_file_name("")))?;
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let link = path.with_file_name(name.replace('\\', ""));
    if link == path || files::is_there(&link) { Ok(()) } else { symlink(&*name, link) }
}

/// Whether the unit has a pin. We do not open a file that the unit names, so that may hold one.
fn may_be_pinned(name: &UnitName, manager: Manager, unit: Option<&Unit>, own: &Variables) -> bool {
    let variables = &unit.map_or(own.clone(), |unit| unit.variables_over(own.clone(), is_allowed));
    variables.has("CLSTEER_CONFIG") || {
        let variables = variables.with(&drop_in::choice_of_rules(name, manager, variables));
        Rules::load(Source::default(), &variables, Program::default).is_pinned()
    }
}

/// Waits until each GPU has its kernel driver, and udev has set up the device files.
///
/// A GPU may never get a driver, so after one timeout `marker` ends the waiting until the next boot.
fn wait_for_drivers(variables: &Variables, marker: &Path) {
    let is_any_missing = || {
        let hardware = Hardware::read(variables.sysfs(), Detail::Quick);
        let is_missing = |gpu: &Gpu| match gpu.kernel_driver.as_deref() {
            // The kernel names the driver as soon as it starts to probe.
            Some("amdgpu") => gpu.render_node.is_none() || hardware.kfd.is_empty(),
            Some(_) => false,
            None => gpu.is_of_compute_vendor() && gpu.kfd_node.is_none(),
        };
        Gpu::all(&hardware).iter().any(is_missing)
    };
    let start = Instant::now();
    while !marker.exists() {
        if !is_any_missing() {
            // It fails where there is no udev, as in a container.
            let _ = Command::new("udevadm").args(["settle", "--timeout=30"]).output();
            return;
        }
        if start.elapsed() > DRIVER_TIMEOUT {
            output::tell(format!("a GPU still has no kernel driver after {DRIVER_TIMEOUT:?}"));
            let _ = fs::write(marker, "");
            return;
        }
        thread::sleep(POLL_INTERVAL);
    }
}

/// Runs this command again with `--child`.
fn ask_child() -> Result<Answer> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("clsteer").args(std::env::args_os().skip(1)).arg("--child");
    let output = command.stderr(Stdio::inherit()).output().map_err(Failure::new)?;
    serde_json::from_slice(&output.stdout)
        .map_err(|_| Failure::new(format!("cannot choose the unit's GPUs: {}", output.status)))
}

/// Becomes the unit's user, and prints the [`Answer`].
pub fn answer(own: &Context, name: &UnitName, manager: Manager) -> Result {
    let unit = units(manager, &own.inherited)?.get(name)?;
    let for_drivers = unit.variables_over(own.inherited.clone(), is_allowed);
    // The stub is appended to the unit's `LD_PRELOAD`, which we never load.
    let inherited = unit.variables_over(for_drivers, |name| name == PRELOAD);
    if let Some(account) = Account::of_unit(&unit) {
        account
            .take_on()
            .map_err(|error| Failure::new(format!("cannot become its user: {error}")))?;
    }

    let mut changes = drop_in::choice_of_rules(name, manager, &inherited);
    let context = &Context::of_program(inherited.with(&changes), Program::default());
    let mut for_drivers = context.variables.clone();
    match own.inherited.raw(PRELOAD) {
        Some(list) => for_drivers.set(PRELOAD, list),
        None => for_drivers.remove(PRELOAD),
    }
    let (mut withheld, mut outcome) = (Vec::new(), Ok(()));
    match job::service::steering(context, &for_drivers, &unit, true) {
        Ok(steering) => {
            changes.extend(steering.variables);
            (withheld, outcome) = (steering.withheld, steering.outcome);
        }
        Err(failure) => {
            if context.rules.is_pinned() {
                changes.extend(job::closed(context, Route::Shell));
            }
            outcome = outcome.and(Err(failure));
        }
    }
    if inherited.has(RECORD) && !inherited.with(&changes).has(RECORD) {
        changes.set(RECORD, "");
    }
    let lines = variables::lines(Format::Systemd, &changes).collect::<Result<Vec<_>>>()?;
    output::print_json(&serde_json::json!(Answer { environment_file: lines.concat(), withheld }))?;
    Failure::on_problems(&context.rules.problems).and(outcome)
}
