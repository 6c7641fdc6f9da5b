//! `clsteer __service`, which the helper unit runs before each start of a steered unit.
//!
//! For a unit of the system it runs as root. Root takes the unit's settings only as data. A child
//! that has become the unit's user opens the files that they name, and starts the drivers.

use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use clsteer::config::load::FORCE_HIDE_VARIABLE;
use clsteer::config::{Api, ConfigLayer, Key, Rules};
use clsteer::gpu::{Access, Detail, Gpu, Hardware, RenderNode, addresses};
use clsteer::policy::env::{RECORD, is_driver_variable};
use clsteer::policy::env_journal::{PRELOAD, SetBy};
use clsteer::policy::{AmdLists, Machine, amd, nvidia};
use clsteer::sys::text::file_name;
use clsteer::sys::{Env, EnvDiff, Program};
use serde::{Deserialize, Serialize};

use super::unit::{Manager, Unit, UnitName, Units};
use super::{devices, drop_in};
use crate::args::Format;
use crate::context::Context;
use crate::error::{Failure, Result};
use crate::install::layout::installed_stub;
use crate::launch::env;
use crate::launch::launch_env::{self, LaunchEnv};
use crate::list;
use crate::probe::resolved::Resolved;
use crate::sys::fs::{is_there, with_umask, write_atomically};
use crate::sys::output;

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
    is_driver_variable(name)
        || Key::ALL.iter().any(|key| key.variable() == Some(name))
        || ["CLSTEER_APP", "CLSTEER_CONFIG", "CLSTEER_DISABLE", FORCE_HIDE_VARIABLE].contains(&name)
}

fn units(manager: Manager, env: &Env) -> Result<Units> {
    match manager {
        Manager::System => Ok(Units::of_system(Path::new("/"))),
        Manager::User => Units::of_user(env).ok_or(Failure::new("HOME is not set")),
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
    write_atomically(path, &answer?.environment_file, 0o600).map_err(Failure::io("write", path))
}

/// Makes the directory of the environment file.
///
/// systemd takes the file's name for a pattern, in which the backslash of `a\x2db` escapes, so the
/// name without backslashes becomes a link to it.
fn make_directory(path: &Path) -> io::Result<()> {
    with_umask(0o022, || fs::create_dir_all(path.with_file_name("")))?;
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let link = path.with_file_name(name.replace('\\', ""));
    if link == path || is_there(&link) { Ok(()) } else { symlink(&*name, link) }
}

/// Whether the unit has a pin. We do not open a file that the unit names, so that may hold one.
fn may_be_pinned(name: &UnitName, manager: Manager, unit: Option<&Unit>, own: &Env) -> bool {
    let env = &unit.map_or(own.clone(), |unit| unit.variables_over(own.clone(), is_allowed));
    env.has("CLSTEER_CONFIG") || {
        let env = env.with(&drop_in::choice_of_rules(name, manager, env));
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
    if let Some(account) = unit.account() {
        account
            .take_on()
            .map_err(|error| Failure::new(format!("cannot become its user: {error}")))?;
    }

    let mut changes = drop_in::choice_of_rules(name, manager, &inherited);
    let context = &Context::for_program(inherited.with(&changes), Program::default());
    let mut for_drivers = context.env.clone();
    match own.inherited.raw(PRELOAD) {
        Some(list) => for_drivers.set(PRELOAD, list),
        None => for_drivers.remove(PRELOAD),
    }
    let (mut withheld, mut outcome) = (Vec::new(), Ok(()));
    match steering(context, &for_drivers, &unit, true) {
        Ok(steering) => {
            changes.extend(steering.env);
            (withheld, outcome) = (steering.withheld, steering.outcome);
        }
        Err(failure) => {
            if context.rules.is_pinned() {
                changes.extend(launch_env::deny_all(context, SetBy::Shell));
            }
            outcome = outcome.and(Err(failure));
        }
    }
    if inherited.has(RECORD) && !inherited.with(&changes).has(RECORD) {
        changes.set(RECORD, "");
    }
    let lines = env::lines(Format::Systemd, &changes).collect::<Result<Vec<_>>>()?;
    output::print_json(&serde_json::json!(Answer { environment_file: lines.concat(), withheld }))?;
    Failure::on_problems(&context.rules.problems).and(outcome)
}

// The environment variables, and for ollama the device cgroup, that a service gets at its start.

pub struct Steering {
    /// The vendors' environment variables. The installed library steers OpenCL.
    pub env: EnvDiff,
    /// The render nodes that a device cgroup must keep from the unit. The masks do not count them.
    pub withheld: Vec<RenderNode>,
    /// An error if the unit gets less than the rules ask for.
    pub outcome: Result,
}

/// `for_drivers` is the environment in which a driver is started, if the rules need one. Without
/// `for_cgroup` the masks count as they do outside the unit's device cgroup.
pub fn steering(
    context: &Context,
    for_drivers: &Env,
    unit: &Unit,
    for_cgroup: bool,
) -> Result<Steering> {
    let mut resolved = Resolved::for_program("".as_ref(), &context.rules, for_drivers)?;
    let own_list = devices::own_list(unit);
    if let (Some(list), true) = (&own_list, for_cgroup) {
        let allows = |file: &Path, groups: &[&str]| devices::allows(list, file, groups);
        resolved = resolved.with_machine(in_cgroup(&resolved.scan.machine, allows));
    }
    let mut launch_env = LaunchEnv::for_installed_library(context, &resolved, None)?;
    let pin_outcome = match resolved.pin_fails() {
        true => Err(list::before_failing(&resolved, Failure::reported())),
        false => Ok(()),
    };
    let mut withheld = Vec::new();
    if is_ollama(unit) && resolved.rules.steers(Api::Hip) {
        let may_withhold = unit.manager == Manager::System && own_list.is_none();
        withheld = avoid_renumbering(&mut resolved, may_withhold);
    }
    if for_cgroup && !withheld.is_empty() {
        let allows = |file: &Path, _: &[&str]| !withheld.iter().any(|node| file == path_of(*node));
        let mut machine = in_cgroup(&resolved.scan.machine, allows);
        // This has the plan write a mask, in case the kernel does not enforce the cgroup.
        machine.environment.set(amd::ROCR_VISIBLE_DEVICES, "");
        resolved.scan.machine = machine;
    }
    let outcome = pin_outcome.and(launch_env.add_plan(&resolved));
    let mut keeps_override = false;
    let wanted = launch_env.planned_env();
    for name in launch_env.names_to_unset() {
        match value_like_unset(&name, &wanted, &resolved) {
            Some(value) => launch_env.set(&name, value),
            None => keeps_override |= name == amd::OVERRIDE,
        }
    }
    let needs_hooks = keeps_override || resolved.plan.needs_hooks(&resolved.scan.machine);
    if resolved.rules.steers(Api::Hip) && needs_hooks {
        launch_env.preload(&installed_stub());
    }
    // In the cgroup the unit's own masks would name other GPUs, so ours must not be taken back.
    let route = if withheld.is_empty() { SetBy::Shell } else { SetBy::Job };
    Ok(Steering { env: launch_env.into_diff(route), withheld, outcome })
}

fn is_ollama(unit: &Unit) -> bool {
    let serves = |words: &[&str]| file_name(words[0]) == "ollama" && words[1] == "serve";
    unit.name.prefix() == "ollama" || unit.command().windows(2).any(serves)
}

/// Changes the plan so that each AMD GPU's place in the mask is its index without the mask, and
/// returns the render nodes that must be withheld for that.
///
/// ollama 0.30 validates each GPU with `ROCR_VISIBLE_DEVICES` set to its place in the masked list,
/// so under a mask that renumbers it tests another GPU, and drops this one.
fn avoid_renumbering(resolved: &mut Resolved, may_withhold: bool) -> Vec<RenderNode> {
    let (machine, lists) = (&resolved.scan.machine, &mut resolved.plan.amd);
    let (bare, all) = (AmdLists::unsteered(machine), amd::numbered(&machine.gpus));
    let (kept, hidden): (Vec<_>, Vec<_>) =
        all.iter().copied().partition(|gpu| lists.hip.contains(&gpu.address));
    let kept = addresses(&kept);
    let renumbers = !addresses(&all).starts_with(&kept);
    // A cgroup would also renumber the unit's own per-node overrides.
    let may_withhold =
        may_withhold && amd::overrides(&machine.environment).all(|own| own.0 == amd::OVERRIDE);
    if kept.len() == bare.hip.len() {
        *lists = bare;
    } else if !renumbers || may_withhold {
        *lists = AmdLists { rocr: kept.clone(), opencl: kept.clone(), hip: kept };
        return hidden.iter().filter(|_| renumbers).filter_map(|gpu| gpu.render_node).collect();
    } else if resolved.rules.is_pinned() {
        output::tell("this unit cannot get a device cgroup, so ollama may drop the pinned GPU");
    } else {
        output::tell("this unit cannot get a device cgroup, so ollama's HIP keeps the hidden GPUs");
        *lists = bare;
    }
    Vec::new()
}

fn path_of(node: RenderNode) -> PathBuf {
    node.to_string().into()
}

/// The machine as a process sees it in a device cgroup. `allows` takes a device file, and its
/// driver's names in `/proc/devices`.
fn in_cgroup(machine: &Machine, allows: impl Fn(&Path, &[&str]) -> bool) -> Machine {
    let mut hardware = machine.hardware.clone();
    let is_withheld =
        |node: Option<RenderNode>| node.is_some_and(|node| !allows(&path_of(node), &["drm"]));
    hardware.kfd.retain(|node| !is_withheld(node.render_node));
    for device in hardware.pci.iter_mut().filter(|device| is_withheld(device.render_node)) {
        device.access = Some(Access::Withheld);
    }
    for gpu in &mut hardware.nvidia {
        let file = gpu.minor.map(|minor| format!("/dev/nvidia{minor}"));
        if file.is_some_and(|file| !allows(file.as_ref(), &["nvidia", "nvidia-frontend"])) {
            gpu.access = Some(Access::Withheld);
        }
    }
    machine.clone().with_hardware(hardware)
}

/// An environment file cannot unset, so this is a value that has the same effect among `wanted`.
fn value_like_unset(name: &str, wanted: &Env, resolved: &Resolved) -> Option<String> {
    let machine = Machine { environment: wanted.clone(), ..resolved.scan.machine.clone() };
    let of_rocr = machine.rocr_gpus();
    let (all, of_hip) = (addresses(&of_rocr), amd::visible_to_hip(&of_rocr, wanted));
    match name {
        amd::ROCR_VISIBLE_DEVICES => Some(amd::rocr_mask_for(&all, &machine.gpus)),
        amd::GPU_DEVICE_ORDINAL => Some(amd::indexes_of(&all, &all)),
        nvidia::CUDA_VISIBLE_DEVICES if machine.has_nvidia_gpus() => {
            Some(nvidia::mask_for(&machine.cuda_gpus(&resolved.rules)?))
        }
        amd::HIP_VISIBLE_DEVICES | nvidia::CUDA_VISIBLE_DEVICES => {
            Some(amd::indexes_of(&addresses(&of_hip), &all))
        }
        amd::OVERRIDE => {
            let isa = of_hip.first()?.isa?;
            of_hip.iter().all(|gpu| gpu.isa == Some(isa)).then(|| isa.as_override())
        }
        _ if name.starts_with(amd::OVERRIDE) => {
            Some(wanted.get(amd::OVERRIDE).unwrap_or(amd::NO_OVERRIDE).into())
        }
        _ => None,
    }
}
