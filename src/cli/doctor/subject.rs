//! What the checks look at.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use clsteer::config::{Api, ConfigLayer, Driver, Origin, Properties, Rules};
use clsteer::gpu::{Gpu, Kind, PciAddress};
use clsteer::opencl::vendors::SYSTEM_VENDORS;
use clsteer::opencl::{ReportedPlatform, View};
use clsteer::policy::env_journal::{self, SetBy};
use clsteer::policy::login::{Login, NoMask};
use clsteer::policy::{Machine, Plan, amd};
use clsteer::sys::{Env, Program};
use nix::unistd::User;

use super::finding::Finding;
use super::retries::concerns_gpus;
use super::scan::{FullScan, Host, Observation, Setup};
use crate::edit::apps::AppBlock;
use crate::error::{Failure, Result};
use crate::probe::prober::{ProbeResult, State};
use crate::probe::resolved::Resolved;
use crate::sys::output::{self, quote, sudo_clsteer};
use crate::sys::process;
use crate::sys::unit_name::UnitName;
use crate::sys::users::{self, Account};
use crate::systemd::launcher::Launcher;
use crate::systemd::unit::{Manager, Units};
use crate::systemd::{devices, drop_in, services};

pub struct Subject<'a> {
    pub machine: &'a Machine,
    pub platforms: &'a [ReportedPlatform],
    pub setup: Option<&'a Setup>,
    pub rules: &'a Rules,
    pub apps: Vec<AppRules>,
    /// The user's variables with our exports still in them. A report has none.
    pub shell: Option<&'a Env>,
    pub launchers: Launchers<'a>,
    /// The variables are this service's, and not a shell's.
    pub service: Option<&'a Launcher>,
    /// The APIs that a report saw under other rules than these.
    pub left_out: Vec<Api>,
    pub view: View,
    /// The same machine with no rule, so with its skipped drivers' devices too.
    pub unsteered: View,
}

/// One `[[app]]` block.
pub struct AppRules {
    pub name: String,
    /// What the block alone says.
    pub own: Rules,
    /// They lead to the rest of what its program gets.
    pub env: Rc<Env>,
    /// No program has its name, but one has this.
    pub similar_program: Option<String>,
}

impl<'a> Subject<'a> {
    pub fn new(
        scan: &'a FullScan,
        rules: &'a Rules,
        apps: Vec<AppRules>,
        shell: Option<&'a Env>,
        callers: &Env,
    ) -> Self {
        let FullScan { machine, platforms, setup, .. } = scan;
        let view = View::new(machine, platforms, rules);
        let unsteered = View::new(machine, platforms, &Rules::default());
        let setup = setup.as_ref();
        let launchers = Launchers::new(setup.map_or(&[], |setup| &setup.launchers), callers);
        Self {
            machine,
            platforms,
            setup,
            rules,
            apps,
            shell,
            launchers,
            service: None,
            left_out: Vec::new(),
            view,
            unsteered,
        }
    }

    pub fn properties_of(&self, gpu: &Gpu) -> Properties {
        self.machine.properties_of(gpu)
    }

    pub fn entries(&self) -> &'a [ProbeResult] {
        self.setup.map_or(&[], |setup| &setup.entries)
    }

    pub fn host(&self) -> Option<&'a Host> {
        self.setup.map(|setup| &setup.host)
    }

    /// A machine file that does not say counts as installed.
    pub fn is_installed(&self) -> bool {
        self.setup.is_none_or(|setup| setup.installed)
    }

    /// `None` for a machine file that does not say.
    pub fn has_logins(&self) -> Option<bool> {
        self.setup?.installation.logins
    }

    /// Why a login does not give HIP what these rules say. A service has no login.
    pub fn no_hip_mask(&self, rules: &Rules) -> Option<NoMask> {
        let is_submit_host = self.host().is_some_and(|host| host.is_submit_host);
        let reason = Login::new(self.machine, rules, is_submit_host).no_hip_mask;
        reason.filter(|_| self.service.is_none())
    }

    /// As in a prefix, from which `--fix` is not to spread to the whole system.
    pub fn is_installed_only_elsewhere(&self) -> bool {
        let ours = self.entries().iter().filter(|entry| entry.state == State::Clsteer);
        let mut files = ours.filter_map(|entry| entry.file.as_ref());
        self.is_installed() && !files.any(|file| file.starts_with(SYSTEM_VENDORS))
    }

    pub fn observations(&self) -> &'a [Observation] {
        self.setup.map_or(&[], |setup| &setup.observations)
    }

    pub fn observation_of(&self, api: Api) -> Option<&'a Observation> {
        self.observations().iter().find(|observation| observation.api == api)
    }

    /// A HIP that is not installed counts only where a program's own copy is all that can have a GPU
    /// of AMD's, and that GPU is not just the processor's own beside a card for CUDA.
    pub fn is_in_use(&self, observation: &Observation) -> bool {
        let has_opencl_gpu =
            self.unsteered.devices.iter().any(|device| device.properties.kind.is_gpu());
        let mut of_amd = self.view.gpus.iter().filter(|gpu| gpu.kfd_node.is_some());
        let is_for_cuda = self.observation_of(Api::Cuda).is_some()
            && of_amd.all(|gpu| gpu.kind == Kind::Integrated);
        !observation.is_reasoned()
            || !(has_opencl_gpu || is_for_cuda || self.has_driver(Driver::is_amd))
    }

    /// A sentence to append to a cause, unless that was seen with the system's own library.
    pub fn basis_of(&self, Observation { api, library, .. }: &Observation) -> String {
        match library {
            None => ". No HIP is installed, so this is reasoned from the kernel's GPUs, for a \
                     program that brings its own, as PyTorch does"
                .into(),
            Some(path) if path.contains('/') => format!(". That is with the {api} in {path}"),
            Some(_) => String::new(),
        }
    }

    /// Whether `run` has set this variable, to keep a job to its GPUs.
    pub fn is_set_by_run(&self, name: &str) -> bool {
        env_journal::set_by(name, &self.machine.environment) == Some(SetBy::Job)
    }

    /// Whether OpenCL has no device at all, while the rules leave HIP or CUDA a GPU.
    pub fn computes_without_opencl(&self) -> bool {
        let has_gpu = |api| self.observation_of(api).is_some_and(|found| !found.planned.is_empty());
        self.unsteered.devices.is_empty() && (has_gpu(Api::Hip) || has_gpu(Api::Cuda))
    }

    /// Whether the library of this other API is installed.
    pub fn has_api(&self, api: Api) -> bool {
        self.setup.is_some_and(|setup| setup.other_apis.contains(&api))
    }

    /// True only if we know that AMD's runtime does not read `HSA_OVERRIDE_GFX_VERSION_<n>`.
    pub fn lacks_node_overrides(&self) -> bool {
        self.setup.is_some_and(|setup| setup.has_node_overrides == Some(false))
    }

    /// Whether such a driver is registered, be it working or not.
    pub fn has_driver(&self, is_wanted: impl Fn(&Driver) -> bool) -> bool {
        let registered = self.entries().iter().map(|entry| Driver::for_library(&entry.library));
        let working = self.platforms.iter().map(|platform| platform.driver());
        registered.chain(working).any(|driver| is_wanted(&driver))
    }

    /// The GPUs that these drivers show.
    pub fn gpus_of(&self, is_wanted: impl Fn(&Driver) -> bool) -> BTreeSet<PciAddress> {
        let devices = self.unsteered.devices.iter().filter(|device| is_wanted(&device.driver));
        devices.filter_map(|device| device.properties.address).collect()
    }

    pub fn gpu_at(&self, address: PciAddress) -> Option<&Gpu> {
        self.view.gpus.iter().find(|gpu| gpu.address == address)
    }

    pub fn gpus_at(&self, addresses: &[PciAddress]) -> Vec<&Gpu> {
        addresses.iter().filter_map(|&address| self.gpu_at(address)).collect()
    }

    /// Adds the command that leads to where a rule was written.
    pub fn advise_going_to(&self, finding: Finding, origin: &Origin) -> Finding {
        match origin {
            Origin::Named(variable) => self.advise_unsetting(finding, variable),
            Origin::File(path) => finding.run(format!("ls -l {}", quote(&**path))),
            Origin::Line(path, line) => {
                finding.run(format!("\"${{EDITOR:-nano}}\" +{line} {}", quote(&**path)))
            }
        }
    }

    /// Adds how to be rid of a variable. No fix may lead a job out of its grant.
    pub fn advise_unsetting(&self, finding: Finding, name: &str) -> Finding {
        if self.unsteered.allocation.as_ref().is_some_and(|grant| grant.env.contains(&name)) {
            return finding.say(format!(
                "{name} is this job's grant, so leave it. Ask the scheduler for a GPU, as with \
                 --gres=gpu:1."
            ));
        }
        self.advise_changing(finding, name, &format!("unset {}", quote(name)))
    }

    /// The files and lines that set a variable.
    pub fn places_of(&self, name: &str) -> Option<String> {
        crate::probe::shell_files::places(&self.host()?.assignments, name)
    }

    /// Adds the files that set a variable, and the command that changes it in this shell. No shell
    /// reaches a service, so that gets its restart.
    pub fn advise_changing(&self, mut finding: Finding, name: &str, command: &str) -> Finding {
        finding.blamed.push(name.to_owned());
        let is_removal = command.starts_with("unset");
        let verb = if is_removal { "Remove" } else { "Change" };
        if let Some((service, (unit, manager))) = self.service.and_then(|it| Some((it, it.unit()?)))
        {
            let setting = service.env.iter().find(|setting| setting.name == name);
            let place = setting.map_or(unit.to_string(), |setting| setting.place());
            let how = if is_removal { String::new() } else { format!(", as `{command}` would") };
            return finding
                .say(format!("{verb} {name} in {place}{how}. Then:"))
                .run(drop_in::restart_command(&unit, manager));
        }
        if let Some(places) = self.places_of(name) {
            finding = finding
                .say(format!("{verb} {name} in {places}, and log in again. For this shell:"));
        }
        finding.run(command)
    }
}

/// A GPU as findings name it: `0000:03:00.0 (1002:744c, AMD Radeon RX 7900 XTX)`.
pub fn describe(gpu: &Gpu) -> String {
    let details = [gpu.pci_id.map(|id| id.to_string()), gpu.model.clone()];
    let details: Vec<String> = details.into_iter().flatten().collect();
    format!("{} ({})", gpu.address, details.join(", "))
}

/// A few in full, and the number of the rest.
pub fn describe_all(gpus: &[&Gpu]) -> String {
    const MAX_SHOWN: usize = 3;
    let mut names: Vec<String> = gpus.iter().take(MAX_SHOWN).map(|gpu| describe(gpu)).collect();
    if gpus.len() > MAX_SHOWN {
        names.push(format!("{} more", gpus.len() - MAX_SHOWN));
    }
    joined(&names)
}

/// `A`, `A and B`, or `A, B and C`.
pub fn joined(items: &[impl ToString]) -> String {
    let texts: Vec<String> = items.iter().map(ToString::to_string).collect();
    match texts.split_last() {
        Some((last, others @ [_, ..])) => format!("{} and {last}", others.join(", ")),
        _ => texts.concat(),
    }
}

// The rules that bear on each service, menu entry and Flatpak of a survey.

/// The launchers of a survey, with the rules that bear on them.
#[derive(Default)]
pub struct Launchers<'a> {
    pub all: Vec<Launched<'a>>,
    /// What the caller has stored. Under sudo that is not root's.
    pub callers_rules: Rules,
}

pub struct Launched<'a> {
    pub launcher: &'a Launcher,
    /// Those that it has, or would have with the drop-in.
    pub rules: Rules,
    pub has_block: bool,
}

impl<'a> Launchers<'a> {
    pub fn new(launchers: &'a [Launcher], env: &Env) -> Self {
        if launchers.is_empty() {
            return Self::default();
        }
        let callers = &users::only_home(&users::Invoker::new(env.clone()).env);
        let load = |env: &_| Rules::load(ConfigLayer::default(), env, Program::default);
        let with_rules = |launcher: &'a Launcher| {
            let own = launcher.env_for_rules(callers);
            let name = own.text("CLSTEER_APP");
            let has_block = AppBlock::all(&own).iter().any(|own| own.app.matches(name.as_slice()));
            Launched { launcher, rules: load(&own), has_block }
        };
        Self { all: launchers.iter().map(with_rules).collect(), callers_rules: load(callers) }
    }
}

// The process or the service that `doctor` is to judge in place of the caller's shell.

const SYSTEMDS_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct OtherProgram {
    pub name: String,
    pub env: Env,
    pub program: Program,
    /// Its unit.
    pub launcher: Option<Launcher>,
    /// A process has what its drop-in gave it among its variables.
    pub has_started: bool,
    /// `None` is root.
    account: Option<Account>,
}

impl OtherProgram {
    pub fn current(pid: u32, callers: &Env) -> Result<Self> {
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
        let mounts = |process: &Path| process.join("ns/mnt").read_link().ok();
        if account.user.is_root() && mounts(&directory) != mounts(Path::new("/proc/self")) {
            env = with_gpu_settings(callers, &env);
        }
        let (arguments, executable) = (text("cmdline")?, directory.join("exe").read_link());
        let arguments: Vec<&str> = arguments.split_terminator('\0').collect();
        let unit = services::unit_in(&text("cgroup").unwrap_or_default());
        let mut services = services::with_gpus(&users::Invoker::new(callers.clone())).into_iter();
        Ok(Self {
            name: format!("process {pid} ({})", text("comm")?.trim_end()),
            env,
            program: Program::new(&executable.unwrap_or_default(), &arguments),
            launcher: services.find(|service| service.unit() == unit),
            has_started: true,
            account: Some(account),
        })
    }

    pub fn of_service(name: &UnitName, callers: &Env) -> Result<Self> {
        let unit = Units::for_unit(name, None, &users::Invoker::new(callers.clone())).get(name)?;
        // A service that is stopped has the process id 0.
        let pid = unit.value("MainPID").parse().ok();
        if let Some(Ok(process)) = pid.map(|pid| Self::current(pid, callers)) {
            let (name, launcher) = (unit.name.to_string(), Some(Launcher::from_unit(&unit)));
            return Ok(Self { name, launcher, ..process });
        }
        let (mut env, mut account) = (Env::default(), unit.account());
        if unit.manager == Manager::User {
            env = users::only_home(callers);
            account = Account::from_proc_status(
                &fs::read_to_string("/proc/self/status").unwrap_or_default(),
            );
        } else {
            let id = account.as_ref().map_or(0.into(), |account| account.user);
            env.set("HOME", User::from_uid(id).ok().flatten().map_or("/".into(), |user| user.dir));
        }
        env.set("PATH", SYSTEMDS_PATH);
        env = unit.add_to_env(env, |_| true);
        if unit.is_steered {
            let choice = drop_in::rules_env(&unit.name, unit.manager, &env);
            env = env.with(&choice);
        }
        let command = unit.command();
        Ok(Self {
            name: unit.name.to_string(),
            env,
            program: Program::new(Path::new(command.first().unwrap_or(&"")), &command),
            launcher: Some(Launcher::from_unit(&unit)),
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
            let unit = Units::for_system(Path::new("/")).find(&name);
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
fn with_gpu_settings(own: &Env, process: &Env) -> Env {
    let mut env = Env::default();
    let others = own.untrusted().filter(|(name, _)| !concerns_gpus(name));
    let settings = process
        .untrusted()
        .filter(|(name, value)| concerns_gpus(name) && !value.as_encoded_bytes().contains(&b'/'));
    others.chain(settings).for_each(|(name, value)| env.set(name, value));
    env
}

// What the rules mean an API to get, against which to hold what it got.

pub struct Intentions {
    /// What the rules and the user's own variables leave, in order.
    pub planned: Vec<PciAddress>,
    /// What the rules alone keep from it.
    pub hidden: Vec<PciAddress>,
    /// With no index in them.
    pub rules: Rules,
}

impl Intentions {
    pub fn new(api: Api, scan: &FullScan, rules: &Rules) -> Self {
        let resolved = Resolved::new(scan, rules);
        let rules = resolved.rules_without_indexes();
        let (planned, mut hidden) = match api {
            Api::OpenCl => of_opencl(&resolved.view),
            _ => (gpus_in(api, &resolved.plan), hidden_from(api, &resolved, &rules)),
        };
        hidden.sort();
        hidden.dedup();
        Self { planned, hidden, rules }
    }
}

fn of_opencl(view: &View) -> (Vec<PciAddress>, Vec<PciAddress>) {
    let planned: Vec<PciAddress> =
        view.visible().filter_map(|device| device.properties.address).collect();
    let offered = view.devices.iter().filter_map(|device| device.properties.address);
    let hidden = offered.filter(|gpu| !planned.contains(gpu)).collect();
    (planned, hidden)
}

fn gpus_in(api: Api, plan: &Plan) -> Vec<PciAddress> {
    match api {
        Api::Hip => plan.amd.hip.clone(),
        Api::Cuda => plan.cuda.iter().flatten().map(|gpu| gpu.address).collect(),
        _ => plan.vulkan.clone(),
    }
}

fn hidden_from(api: Api, resolved: &Resolved, rules: &Rules) -> Vec<PciAddress> {
    let mut machine = Machine { dropped_by_amd: Vec::new(), ..resolved.scan.machine.clone() };
    machine.environment.remove(amd::ROCR_VISIBLE_DEVICES);
    amd::API_MASKS.iter().for_each(|name| machine.environment.remove(name));
    let devices: Vec<&Properties> =
        resolved.view.devices.iter().map(|device| &device.properties).collect();
    let plan = Plan::new(&machine, rules, Some(&devices));
    let offered = machine.gpus.iter().filter(|gpu| match api {
        Api::Hip => gpu.kfd_node.is_some(),
        Api::Cuda => gpu.has_nvidia_driver() && plan.cuda.is_some(),
        _ => gpu.has_compute_vendor(),
    });
    // A usable GPU can be missing from a list too, as when it has an ISA that HIP must not meet.
    let listed = gpus_in(api, &plan);
    let is_hidden = |gpu: &PciAddress| {
        rules.concerns_gpus() && !listed.contains(gpu) && !plan.usable.contains(gpu)
    };
    offered.filter(|gpu| gpu.is_available()).map(|gpu| gpu.address).filter(is_hidden).collect()
}
