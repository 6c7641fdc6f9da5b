//! The process or the service whose environment `doctor --pid` and `--service` check.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::sys::{Env, Program};
use nix::unistd::User;

use super::env_vars::concerns_gpus;
use super::inspection::Inspection;
use crate::cli::context::Context;
use crate::cli::error::{Failure, Result};
use crate::cli::sys::output::{self, sudo_clsteer};
use crate::cli::sys::process;
use crate::cli::sys::unit_name::UnitName;
use crate::cli::sys::users::{self, Account};
use crate::cli::systemd::launcher::Launcher;
use crate::cli::systemd::unit::{Manager, Unit, Units};
use crate::cli::systemd::{devices, drop_in, services};

/// The `PATH` that systemd gives a service.
const SERVICE_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A running process, or a service as its unit describes it.
pub struct OtherProgram {
    pub name: String,
    pub env: Env,
    pub program: Program,
    /// Its unit, if it is a service.
    pub launcher: Option<Launcher>,
    /// `env` was read from a process, so it has the exports of our drop-in already.
    pub is_running: bool,
    pub inspection: Inspection,
    /// `None` is root.
    account: Option<Account>,
}

impl OtherProgram {
    pub fn from_pid(pid: u32, own: &Context) -> Result<Self> {
        let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
        let unit = services::unit_in(&cgroups).and_then(|(name, manager)| match manager {
            Manager::System => Units::for_system(Path::new("/")).find(&name),
            Manager::User => Units::for_user(&own.invoker)?.find(&name),
        });
        let mut process = Self::from_process(pid, unit.as_ref(), own)?;
        let unit = unit.map(|unit| (unit.name, unit.manager));
        let mut services = services::with_gpus(&own.invoker).into_iter();
        process.launcher = services.find(|service| service.unit() == unit);
        Ok(process)
    }

    /// The caller adds the launcher.
    fn from_process(pid: u32, unit: Option<&Unit>, own: &Context) -> Result<Self> {
        let directory = PathBuf::from(format!("/proc/{pid}"));
        let read = |name| {
            fs::read(directory.join(name)).map_err(|error| match error.kind() {
                ErrorKind::NotFound => Failure::usage(format!("there is no process {pid}")),
                ErrorKind::PermissionDenied => Failure::new(format!(
                    "process {pid} is another user's; run `{} doctor --pid {pid}`",
                    sudo_clsteer()
                )),
                _ => Failure::new(format!("cannot read the variables of process {pid}: {error}")),
            })
        };
        let text = |name| read(name).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let mut env = process::parse_environ(&read("environ")?);
        let account = Account::from_proc_status(&text("status")?)
            .ok_or_else(|| Failure::new(format!("cannot tell the user of process {pid}")))?;
        let inspection = Inspection::new(Some(&directory), unit, &env, own.env.sysfs());
        let mounts = |process: &Path| process.join("ns/mnt").read_link().ok();
        if account.user.is_root() && mounts(&directory) != mounts(Path::new("/proc/self")) {
            env = with_gpu_settings(&own.env, &env);
        }
        let (arguments, executable) = (text("cmdline")?, directory.join("exe").read_link());
        let arguments: Vec<&str> = arguments.split_terminator('\0').collect();
        Ok(Self {
            name: format!("process {pid} ({})", text("comm")?.trim_end()),
            env,
            program: Program::new(&executable.unwrap_or_default(), &arguments),
            launcher: None,
            inspection,
            is_running: true,
            account: Some(account),
        })
    }

    /// Takes the service's main process if we can read that, and else goes by its unit.
    pub fn from_service(name: &UnitName, own: &Context) -> Result<Self> {
        let unit = Units::for_unit(name, None, &own.invoker).get(name)?;
        // A service that is stopped has the process id 0.
        let pid = unit.value("MainPID").parse().ok();
        if let Some(Ok(process)) = pid.map(|pid| Self::from_process(pid, Some(&unit), own)) {
            let (name, launcher) = (unit.name.to_string(), Some(Launcher::from_unit(&unit)));
            return Ok(Self { name, launcher, ..process });
        }
        let (mut env, mut account) = (Env::default(), unit.account());
        if unit.manager == Manager::User {
            env = users::only_home(&own.env);
            account = Account::from_proc_status(
                &fs::read_to_string("/proc/self/status").unwrap_or_default(),
            );
        } else {
            let id = account.as_ref().map_or(0.into(), |account| account.user);
            env.set("HOME", User::from_uid(id).ok().flatten().map_or("/".into(), |user| user.dir));
        }
        env.set("PATH", SERVICE_PATH);
        env = unit.add_to_env(env, |_| true);
        if unit.is_steered {
            let choice = drop_in::rules_env(&unit.name, unit.manager, &env);
            env = env.with(&choice);
        }
        let command = unit.command();
        Ok(Self {
            name: unit.name.to_string(),
            inspection: Inspection::new(None, Some(&unit), &env, own.env.sysfs()),
            env,
            program: Program::new(Path::new(command.first().unwrap_or(&"")), &command),
            launcher: Some(Launcher::from_unit(&unit)),
            is_running: false,
            account,
        })
    }

    /// Moves us into the device cgroup of a running service, if we are root.
    pub fn enter_cgroup(&self) {
        let Some((name, Manager::System)) = self.launcher.as_ref().and_then(Launcher::unit) else {
            return;
        };
        if self.is_running && users::own_id() == 0 {
            let unit = Units::for_system(Path::new("/")).find(&name);
            if let Some(Err(error)) = unit.as_ref().map(devices::enter_cgroup) {
                output::tell(format!("cannot enter the device cgroup of {name}: {error}"));
            }
        }
    }

    /// Becomes its user if we are root, as its environment chooses the libraries that we load.
    /// Returns whether we now have its user.
    pub fn switch_user(&self) -> Result<bool> {
        let user = self.account.as_ref().map_or(0, |account| account.user.as_raw());
        if let (Some(account), 0, 1..) = (&self.account, users::own_id(), user) {
            account.take_on().map_err(|error| {
                Failure::new(format!("cannot become the user of {}: {error}", self.name))
            })?;
        }
        Ok(users::own_id() == user)
    }
}

/// Our environment, with only the GPU settings of a root process in another mount namespace. Its
/// paths name other files here, and whoever started its container chose them.
fn with_gpu_settings(own: &Env, process: &Env) -> Env {
    let mut env = Env::default();
    let others = own.untrusted().filter(|(name, _)| !concerns_gpus(name));
    let settings = process
        .untrusted()
        .filter(|(name, value)| concerns_gpus(name) && !value.as_encoded_bytes().contains(&b'/'));
    others.chain(settings).for_each(|(name, value)| env.set(name, value));
    env
}
