//! The process or the service that `doctor` is to judge in place of the caller's shell.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use clsteer::host::{Program, Variables};
use nix::unistd::User;

use crate::failure::{Failure, Result};
use crate::render::output;
use crate::service::{Account, Manager, UnitName, Units, devices, drop_in};
use crate::survey::concerns_gpus;
use crate::survey::launchers::{self, Launcher};
use crate::system::shell::sudo_clsteer;
use crate::system::{processes, users};

const SYSTEMDS_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct OtherProgram {
    pub name: String,
    pub variables: Variables,
    pub program: Program,
    /// Its unit.
    pub launcher: Option<Launcher>,
    /// A process has what its drop-in gave it among its variables.
    pub has_started: bool,
    /// `None` is root.
    account: Option<Account>,
}

impl OtherProgram {
    pub fn of_process(pid: u32, callers: &Variables) -> Result<Self> {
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
        let mut variables = processes::variables_in(&read("environ")?);
        let account = Account::of_process(&text("status")?)
            .ok_or_else(|| Failure::new(format!("cannot tell the user of process {pid}")))?;
        let mounts = |process: &Path| process.join("ns/mnt").read_link().ok();
        if account.user.is_root() && mounts(&directory) != mounts(Path::new("/proc/self")) {
            variables = with_gpu_settings(callers, &variables);
        }
        let (arguments, executable) = (text("cmdline")?, directory.join("exe").read_link());
        let arguments: Vec<&str> = arguments.split_terminator('\0').collect();
        let unit = launchers::unit_in(&text("cgroup").unwrap_or_default());
        let mut services = launchers::services(callers).into_iter();
        Ok(Self {
            name: format!("process {pid} ({})", text("comm")?.trim_end()),
            variables,
            program: Program::new(&executable.unwrap_or_default(), &arguments),
            launcher: services.find(|service| service.unit() == unit),
            has_started: true,
            account: Some(account),
        })
    }

    pub fn of_service(name: &UnitName, callers: &Variables) -> Result<Self> {
        let unit = Units::meant_by(name, None, callers).get(name)?;
        // A service that is stopped has the process id 0.
        let pid = unit.value("MainPID").parse().ok();
        if let Some(Ok(process)) = pid.map(|pid| Self::of_process(pid, callers)) {
            let (name, launcher) = (unit.name.to_string(), Some(Launcher::of_unit(&unit)));
            return Ok(Self { name, launcher, ..process });
        }
        let (mut variables, mut account) = (Variables::default(), Account::of_unit(&unit));
        if unit.manager == Manager::User {
            variables = users::only_home(callers);
            account =
                Account::of_process(&fs::read_to_string("/proc/self/status").unwrap_or_default());
        } else {
            let id = account.as_ref().map_or(0.into(), |account| account.user);
            variables
                .set("HOME", User::from_uid(id).ok().flatten().map_or("/".into(), |user| user.dir));
        }
        variables.set("PATH", SYSTEMDS_PATH);
        variables = unit.variables_over(variables, |_| true);
        if unit.is_steered {
            let choice = drop_in::choice_of_rules(&unit.name, unit.manager, &variables);
            variables = variables.with(&choice);
        }
        let command = unit.command();
        Ok(Self {
            name: unit.name.to_string(),
            variables,
            program: Program::new(Path::new(command.first().unwrap_or(&"")), &command),
            launcher: Some(Launcher::of_unit(&unit)),
            has_started: false,
            account,
        })
    }

    /// Has root share the device cgroup of a running service.
    pub fn enter_its_cgroup(&self) {
        let Some((name, Manager::System)) = self.launcher.as_ref().and_then(Launcher::unit) else {
            return;
        };
        if self.has_started && users::own_id() == 0 {
            let unit = Units::of_system(Path::new("/")).find(&name);
            if let Some(Err(error)) = unit.as_ref().map(devices::enter_cgroup) {
                output::tell(format!("cannot enter the device cgroup of {name}: {error}"));
            }
        }
    }

    /// Its variables choose the libraries that we load, so root must not stay root. Gives whether we
    /// now have its user.
    pub fn take_on_its_user(&self) -> Result<bool> {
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
fn with_gpu_settings(own: &Variables, process: &Variables) -> Variables {
    let mut variables = Variables::default();
    let others = own.untrusted().filter(|(name, _)| !concerns_gpus(name));
    let settings = process
        .untrusted()
        .filter(|(name, value)| concerns_gpus(name) && !value.as_encoded_bytes().contains(&b'/'));
    others.chain(settings).for_each(|(name, value)| variables.set(name, value));
    variables
}
