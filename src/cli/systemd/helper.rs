//! `clsteer __service`, which the helper unit runs before each start of a steered unit.
//!
//! For a unit of the system it runs as root. Root reads the unit's settings and environment files,
//! as systemd does, and takes from them only the variables that [`is_allowed`], as data. A child
//! that has become the unit's user opens the files that those name, and probes the drivers.

use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use crate::config::load::FORCE_HIDE_VARIABLE;
use crate::config::{ConfigLayer, Key, Rules};
use crate::gpu::{Detail, Gpu, Hardware, RenderNode};
use crate::policy::env::{RECORD, is_driver_variable};
use crate::policy::env_journal::{PRELOAD, SetBy};
use crate::sys::{Env, Program};
use serde::{Deserialize, Serialize};

use super::service_env::ServiceEnv;
use super::unit::{Manager, Unit, Units};
use super::{devices, drop_in};
use crate::cli::args::Format;
use crate::cli::context::Context;
use crate::cli::error::{Failure, Result};
use crate::cli::launch::{env, launch_env};
use crate::cli::sys::fs::{name_of, with_umask, write_atomically};
use crate::cli::sys::output;
use crate::cli::sys::unit_name::UnitName;

const DRIVER_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// What the child prints for its parent.
#[derive(Serialize, Deserialize)]
struct ChildResult {
    env_file: Vec<u8>,
    withheld: Vec<RenderNode>,
}

/// Writes the unit's environment file at `path`. The unit starts whatever our exit status is.
pub fn prepare(own: &Context, name: &UnitName, manager: Manager, path: &Path) -> Result {
    let units = units(manager, own)?;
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
    let unit = unit?;
    // `systemctl start` runs us for a running unit too, whose masks count in its present cgroup.
    let may_change_cgroup = manager == Manager::System && unit.value("ActiveState") != "active";
    let has_own_list = devices::own_list(&unit).is_some();
    // Our list from an earlier start would widen the unit's own. It must go before the child runs,
    // which the unit's user can stall until the helper unit times out.
    if may_change_cgroup && has_own_list {
        devices::withhold(&units, name, &[])?;
    }
    ready.map_err(Failure::io("write", path))?;
    wait_for_drivers(&own.inherited, &path.with_file_name("waited"));

    let result = run_child();
    if may_change_cgroup && !has_own_list {
        devices::withhold(&units, name, result.as_ref().map_or(&[], |result| &result.withheld))?;
    }
    write_atomically(path, &result?.env_file, 0o600).map_err(Failure::io("write", path))
}

/// The child's part: becomes the unit's user, and prints the [`ChildResult`].
pub fn answer(own: &Context, name: &UnitName, manager: Manager) -> Result {
    let unit = units(manager, own)?.get(name)?;
    // We need the unit's `LD_PRELOAD` to append the stub to it, but never load it.
    let inherited =
        unit.add_to_env(own.inherited.clone(), |name| is_allowed(name) || name == PRELOAD);
    if let Some(account) = unit.account() {
        account
            .take_on()
            .map_err(|error| Failure::new(format!("cannot become its user: {error}")))?;
    }

    let mut changes = drop_in::rules_env(name, manager, &inherited);
    let context = &Context::for_program(inherited.with(&changes), Program::default());
    let mut probe_env = context.env.clone();
    match own.inherited.raw(PRELOAD) {
        Some(list) => probe_env.set(PRELOAD, list),
        None => probe_env.remove(PRELOAD),
    }
    let ServiceEnv { env, withheld, outcome } = ServiceEnv::new(context, &probe_env, &unit, true)
        .unwrap_or_else(|failure| {
            let is_pinned = context.rules.is_pinned();
            let env = is_pinned.then(|| launch_env::deny_all(context, SetBy::Shell));
            ServiceEnv { env: env.unwrap_or_default(), withheld: Vec::new(), outcome: Err(failure) }
        });
    changes.extend(env);
    // An environment file cannot unset a variable.
    if inherited.has(RECORD) && !inherited.with(&changes).has(RECORD) {
        changes.set(RECORD, "");
    }
    let lines = env::lines(Format::Systemd, &changes).collect::<Result<Vec<_>>>()?;
    output::print_json(&ChildResult { env_file: lines.concat(), withheld })?;
    Failure::on_problems(&context.rules.problems).and(outcome)
}

/// The allow-list of a unit's environment variables. None of them makes a probe load other code.
fn is_allowed(name: &str) -> bool {
    is_driver_variable(name)
        || Key::ALL.iter().any(|key| key.variable() == Some(name))
        || ["CLSTEER_APP", "CLSTEER_CONFIG", "CLSTEER_DISABLE", FORCE_HIDE_VARIABLE].contains(&name)
}

fn units(manager: Manager, context: &Context) -> Result<Units> {
    match manager {
        Manager::System => Ok(Units::for_system(Path::new("/"))),
        Manager::User => Units::for_user(&context.invoker).ok_or(Failure::new("HOME is not set")),
    }
}

/// Creates the directory of the environment file.
///
/// systemd takes the file's name for a pattern, in which the backslash of `a\x2db` escapes, so the
/// name without backslashes becomes a link to it. What has that name already is replaced, as it may
/// be the file of another unit, with another user's `LD_PRELOAD`.
fn make_directory(path: &Path) -> io::Result<()> {
    with_umask(0o022, || fs::create_dir_all(path.with_file_name("")))?;
    let name = name_of(path);
    let link = path.with_file_name(name.replace('\\', ""));
    if link == path {
        return Ok(());
    }
    // If this fails for a file that exists, so does the next call.
    let _ = fs::remove_file(&link);
    symlink(&*name, link)
}

/// Whether the unit has a pin. Root does not open a `CLSTEER_CONFIG`, so that may hold one.
fn may_be_pinned(name: &UnitName, manager: Manager, unit: Option<&Unit>, own: &Env) -> bool {
    let env = &unit.map_or(own.clone(), |unit| unit.add_to_env(own.clone(), is_allowed));
    env.has("CLSTEER_CONFIG") || {
        let env = env.with(&drop_in::rules_env(name, manager, env));
        Rules::load(ConfigLayer::default(), &env, Program::default).is_pinned()
    }
}

/// Waits until each GPU has its kernel driver, and udev has set up the device files.
///
/// A GPU may never get a driver, so after one timeout `marker` ends the waiting until the next boot.
fn wait_for_drivers(env: &Env, marker: &Path) {
    let is_any_missing = || {
        let hardware = Hardware::read(env.sysfs(), Detail::Quick);
        let is_missing = |gpu: &Gpu| match gpu.kernel_driver.as_deref() {
            // The kernel names the driver as soon as it starts to probe.
            Some("amdgpu") => gpu.render_node.is_none() || hardware.kfd.is_empty(),
            Some(_) => false,
            None => gpu.has_compute_vendor() && gpu.kfd_node.is_none(),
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
///
/// We can trust its output: a process that has changed its user cannot be traced by that user, and
/// its probes do not inherit the pipe.
fn run_child() -> Result<ChildResult> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("clsteer").args(std::env::args_os().skip(1)).arg("--child");
    let output = command.stderr(Stdio::inherit()).output().map_err(Failure::new)?;
    serde_json::from_slice(&output.stdout)
        .map_err(|_| Failure::new(format!("cannot choose the unit's GPUs: {}", output.status)))
}
