//! Takes `doctor`'s survey, in the environment that the user's programs have.

use std::borrow::Borrow;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use clsteer::config::{Api, Driver, Rules};
use clsteer::gpu::{Access, Compat, Gpu, Hardware, Kind, PciAddress, SystemRoot, Vendor};
use clsteer::opencl::loader::Loader;
use clsteer::opencl::vendors::{self, IcdContent, IcdForm, Registration, SYSTEM_VENDORS};
use clsteer::policy::{Machine, VisibleGpu, env, graphics};
use clsteer::sys::text::decode;
use clsteer::sys::{Env, Program, fs};
use serde::{Deserialize, Serialize};

use super::retries::{self, Trial};
use super::settings;
use super::subject::Intentions;
use crate::context::Context;
use crate::edit;
use crate::error::Result;
use crate::flatpak::status::FlatpakStatus;
use crate::install::status::InstallStatus;
use crate::launch::login;
use crate::probe::prober::{ProbeResult, Prober, SeenDevice, State};
use crate::probe::scan::{self, Conflict, DriverSetup, Scan};
use crate::probe::shell_files::{self, Assignment};
use crate::probe::sources::{Sources, conda_prefix};
use crate::sys::output::Progress;
use crate::sys::users::{self, AsUser};
use crate::sys::{libraries, process};
use crate::systemd::launcher::Launcher;

/// A scan with all that `doctor` looks at, and `report` writes.
pub type FullScan = Scan<Setup>;

/// The whole `[setup]` table of a machine file. A key may be added but never renamed.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    #[serde(flatten)]
    pub drivers: DriverSetup,
    /// An installed program that opens `libOpenCL.so`, where only `libOpenCL.so.1` exists.
    pub misses_unversioned_loader: Option<String>,
    pub host: Host,
    pub installation: InstallStatus,
    pub dead_path: Option<DeadPath>,
    pub conda: Option<Conda>,
    pub flatpak: Option<FlatpakStatus>,
    /// AMD's driver, if it is installed and no file leads to it.
    pub unregistered: Option<ProbeResult>,
    #[serde(rename = "unusable_node", skip_serializing_if = "Vec::is_empty")]
    pub device_nodes: Vec<DeviceNode>,
    #[serde(rename = "api", skip_serializing_if = "Vec::is_empty")]
    pub observations: Vec<Observation>,
    #[serde(rename = "trial", skip_serializing_if = "Vec::is_empty")]
    pub trials: Vec<Trial>,
    #[serde(rename = "launcher", skip_serializing_if = "Vec::is_empty")]
    pub launchers: Vec<Launcher>,
}

/// A variable sends the loader to a place that does not exist.
#[derive(Serialize, Deserialize)]
pub struct DeadPath {
    pub variable: String,
    pub path: String,
    /// It came from `clsteer env`.
    pub is_ours: bool,
}

/// An active conda environment that has a loader of its own.
#[derive(Serialize, Deserialize)]
pub struct Conda {
    pub prefix: String,
    pub installed: bool,
}

/// A device file of a GPU that this user cannot open.
#[derive(Serialize, Deserialize)]
pub struct DeviceNode {
    pub path: String,
    /// By its permissions. Otherwise a container or a cgroup withholds it.
    pub denied: bool,
    pub group: Option<String>,
}

impl Deref for Setup {
    type Target = DriverSetup;

    fn deref(&self) -> &DriverSetup {
        &self.drivers
    }
}

impl Borrow<DriverSetup> for Setup {
    fn borrow(&self) -> &DriverSetup {
        &self.drivers
    }
}

impl Setup {
    /// Whether this names a build of AMD's driver that is gone, while another awaits its registration.
    pub fn is_superseded(&self, entry: &ProbeResult) -> bool {
        self.unregistered.is_some() && Driver::for_library(&entry.library).may_be_rocm()
    }

    /// Changes every text that can hold a path or a driver's message.
    pub fn map_free_texts(&mut self, change: impl Fn(&str) -> String) {
        if let Some(loader) = &mut self.drivers.loader {
            for path in [&mut loader.path, &mut loader.built_in_vendors] {
                *path = change(&path.to_string_lossy()).into();
            }
        }
        let mut texts: Vec<&mut String> = self.drivers.orphans.iter_mut().collect();
        texts.extend(self.installation.paths_mut());
        texts.extend(self.conda.as_mut().map(|conda| &mut conda.prefix));
        if let Some(Conflict { libraries, detail }) = &mut self.drivers.conflict {
            texts.extend(libraries.iter_mut().chain([detail]));
        }
        texts.extend(self.device_nodes.iter_mut().flat_map(|node| &mut node.group));
        texts
            .extend(self.flatpak.iter_mut().flat_map(|flatpak| &mut flatpak.conflicting_extension));
        texts.extend(self.dead_path.as_mut().map(|dead| &mut dead.path));
        texts.extend(self.host.assignments.iter_mut().map(|found| &mut found.file));
        texts.extend(self.trials.iter_mut().map(|trial| &mut trial.library));
        texts.extend(self.launchers.iter_mut().flat_map(Launcher::texts_mut));
        texts.extend(self.observations.iter_mut().flat_map(Observation::texts_mut));
        let entries = self.drivers.entries.iter_mut().chain(&mut self.unregistered);
        for ProbeResult { file, library, resolved, detail, message, found_in, .. } in entries {
            texts.extend(file.iter_mut().chain(resolved).chain(found_in));
            texts.extend([library, detail, message]);
        }
        for text in texts {
            *text = change(text);
        }
    }
}

/// As the files have them now, with the problems that other users would have with them.
pub fn current_rules(context: &Context) -> Rules {
    let mut rules = context.read_rules();
    rules.problems.extend(edit::report::unreadable_system_files(&rules));
    rules
}

/// Scans the machine in the user's environment, and hands that to `judge`. Under sudo both happen
/// as the caller, with the caller's environment and rules.
pub fn with_users_scan<T>(
    own: &Context,
    judge: impl FnOnce(&Context, &Rules, FullScan) -> Result<T>,
) -> Result<T> {
    // Only root sees other users' processes, and the environment of sudo.
    let launchers = settings::all(&own.env);
    let is_under_sudo = own.invoker.is_under_sudo();
    let environment = if is_under_sudo { callers_environment(own) } else { own.inherited.clone() };
    let _as_caller = is_under_sudo.then(|| AsUser::new(own.invoker.uid));

    let context = &Context::for_program(environment, Program::default());
    let rules = &current_rules(context);
    let mut scan = scan_full(context, rules, &context.inherited, true)?;
    scan.setup.get_or_insert_default().launchers = launchers;
    judge(context, rules, scan)
}

/// The environment in which sudo was called, with the GPU settings that were made since.
fn callers_environment(Context { invoker, env, .. }: &Context) -> Env {
    let Some(mut callers) = process::sudo_env() else {
        return invoker.env.clone();
    };
    for (name, value) in env.untrusted() {
        if retries::concerns_gpus(name) && name != env::RECORD && !callers.has(name) {
            callers.set(name, value);
        }
    }
    callers
}

/// What programs got under other rules than these says nothing about these, unless they could not
/// even start. Also gives the APIs that are left out for that.
pub fn of_file(path: &Path, rules: &Rules) -> Result<(FullScan, Vec<Api>)> {
    let (mut scan, mut left_out) = (FullScan::read(path)?, Vec::new());
    if let Some(mut setup) = scan.setup.take() {
        setup.observations.retain(|observation| {
            let Intentions { planned, hidden, .. } = Intentions::new(observation.api, &scan, rules);
            let holds = (planned == observation.planned && hidden == observation.hidden)
                || observation.settled().state.has_failed();
            left_out.extend((!holds).then_some(observation.api));
            holds
        });
        scan.setup = Some(setup);
    }
    Ok((scan, left_out))
}

// Everything that `doctor` looks at.

/// Starts every driver, skipped ones too, and each API in the environment `now`. With `has_login`,
/// the APIs are tried with a new login's exports as well. The caller adds the launchers.
pub fn scan_full(context: &Context, rules: &Rules, now: &Env, has_login: bool) -> Result<FullScan> {
    let env = &context.env;
    let progress = Progress::show("Starting the drivers");
    let mut unskipped = rules.clone();
    unskipped.skip_drivers.clear();
    let sources = Sources::for_programs(env);
    let (mut scan, drivers, prober) = scan::scan_drivers(&sources, &unskipped, env)?;
    let mut setup = Setup { drivers, ..Setup::default() };
    setup.installation = InstallStatus::examine(&sources, env);
    setup.drivers.loader = prober.loader()?;
    setup.drivers.conflict = prober.conflict(&setup.entries)?;
    setup.drivers.other_apis = libraries::installed_apis(env);
    setup.conda = conda_prefix(env).and_then(Conda::examine);
    setup.device_nodes = DeviceNode::unusable(&scan.machine.hardware, env.sysfs());
    setup.flatpak = FlatpakStatus::examine(env, &crate::sys::users::Invoker::new(env.clone()));
    setup.dead_path = DeadPath::find(env);
    setup.host = Host::read(env);
    for entry in &mut setup.drivers.entries {
        let bare_name = entry.missing_file().filter(|name| !name.contains('/'));
        let directory = bare_name.and_then(|name| libraries::directory_with(name, env));
        entry.found_in = directory.map(|directory| directory.display().to_string());
    }
    if setup.other_apis.contains(&Api::Cuda) && rules.steers(Api::Cuda) {
        scan.machine.cuda = prober.cuda_gpus()?.or(scan.machine.cuda);
    }
    scan::probe_node_overrides(&mut scan.machine, rules, env)?;
    setup.drivers.has_node_overrides = scan.machine.has_node_overrides;
    if scan.machine.gpus.iter().any(|gpu| gpu.kfd_node.is_some()) {
        setup.unregistered = unregistered_driver(&setup, &prober, env)?;
    }
    setup.misses_unversioned_loader = misses_unversioned_loader(&setup, &prober, env)?;
    drop(progress);

    let after_login = login::renewed_environment(context, &scan.machine).filter(|_| has_login);
    let observer = Observer { scan: &scan, rules, now, after_login, prober: &prober };
    setup.observations = observer.observe_all(&setup)?;
    setup.trials = retries::trials(&scan, &setup, rules, env)?;
    Ok(FullScan { setup: Some(setup), ..scan })
}

fn unregistered_driver(setup: &Setup, prober: &Prober, env: &Env) -> Result<Option<ProbeResult>> {
    // A file that names a library which is gone is often one that an older ROCm left behind.
    let is_gone = |entry: &ProbeResult| {
        entry.missing_file() == Some(&entry.library) && entry.found_in.is_none()
    };
    let mut of_rocm =
        setup.entries.iter().filter(|entry| Driver::for_library(&entry.library).may_be_rocm());
    let library = libraries::amd_opencl_driver(env)
        .filter(|_| of_rocm.all(is_gone) && setup.orphans.is_empty());
    let Some(library) = library else { return Ok(None) };
    let answer = prober.together(&[&library])?;
    let found =
        Registration { file: None, content: Ok(IcdContent { library, form: IcdForm::Clean }) };
    Ok(Some(answer.for_registration(&found, false)))
}

/// Most programs try both of the loader's names. Folding@home's cores do not.
fn misses_unversioned_loader(setup: &Setup, prober: &Prober, env: &Env) -> Result<Option<String>> {
    let is_installed = |name: &&str| which::which_in(name, env.raw("PATH"), "/").is_ok();
    let client = ["fah-client", "FAHClient"].into_iter().find(is_installed);
    let (Some(client), Some(_)) = (client, &setup.loader) else { return Ok(None) };
    let is_missing = prober.together(&[Path::new("libOpenCL.so")])?.state == State::DoesNotLoad;
    Ok(is_missing.then(|| client.to_owned()))
}

impl DeadPath {
    pub fn find(env: &Env) -> Option<Self> {
        let path = Loader::any().named_source(env)?;
        // A bare name may be a library's, for the dynamic linker to find.
        if path.components().count() == 1 || path.exists() {
            return None;
        }
        let names = ["OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH"];
        let variable = names.into_iter().find(|name| env.path(name).is_some())?.to_owned();
        let path = path.display().to_string();
        let is_ours = env.path("CLSTEER_VENDORS").is_some() && path.contains("/clsteer");
        Some(Self { variable, path, is_ours })
    }
}

impl Conda {
    pub fn examine(prefix: &Path) -> Option<Self> {
        if !prefix.join("lib/libOpenCL.so.1").exists() {
            return None;
        }
        let registered = vendors::in_directory(&fs::below(prefix, SYSTEM_VENDORS), 1);
        let installed = registered.iter().any(Registration::names_clsteer);
        Some(Self { prefix: prefix.display().to_string(), installed })
    }
}

impl DeviceNode {
    /// Among those that AMD's and Intel's drivers need.
    pub fn unusable(hardware: &Hardware, sysfs: &Path) -> Vec<Self> {
        let (root, mut gpus) = (SystemRoot::around(sysfs), Gpu::all(hardware));
        gpus.retain(|gpu| matches!(gpu.vendor(), Some(Vendor::Amd | Vendor::Intel)));
        let render_nodes = gpus.iter().filter_map(|gpu| gpu.render_node);
        let mut paths: Vec<String> = render_nodes.map(|node| node.to_string()).collect();
        if gpus.iter().any(|gpu| gpu.kfd_node.is_some()) {
            paths.insert(0, "/dev/kfd".into());
        }
        let if_unusable = |path: String| match root.access(&path)? {
            Access::Allowed => None,
            access => {
                let group = users::file_group(&root.locate(&path));
                Some(Self { path, denied: access == Access::Denied, group })
            }
        };
        paths.into_iter().filter_map(if_unusable).collect()
    }
}

// The system around the drivers. This is the `[setup.host]` of a machine file, so a field may be
// added but never renamed.

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Host {
    /// `ID` and then `ID_LIKE` of os-release, such as `linuxmint ubuntu debian`.
    pub distribution: Option<String>,
    pub distribution_version: Option<String>,
    pub is_container: bool,
    pub rocm_version: Option<String>,
    /// It can submit jobs to a scheduler, so its logins export no visibility mask.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_submit_host: bool,
    /// The environment variables that sudo dropped, in a report of version 0.3.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub lost_variables: BTreeSet<String>,
    #[serde(rename = "assignment", skip_serializing_if = "Vec::is_empty")]
    pub assignments: Vec<Assignment>,
}

impl Host {
    pub fn read(env: &Env) -> Self {
        let ids: Vec<String> = ["ID", "ID_LIKE"].into_iter().filter_map(os_release).collect();
        Self {
            distribution: (!ids.is_empty()).then(|| ids.join(" ")),
            distribution_version: os_release("VERSION_ID"),
            is_container: is_container(env),
            rocm_version: libraries::rocm_version(env),
            is_submit_host: login::is_submit_host(env),
            lost_variables: BTreeSet::new(),
            assignments: shell_files::find(env, |name| {
                retries::concerns_gpus(name) || retries::OF_LINKER.contains(&name)
            }),
        }
    }
}

fn os_release(key: &str) -> Option<String> {
    let text = decode(&fs::read(Path::new("/etc/os-release"), 64).ok()?);
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='))?;
    Some(shlex::split(value)?.join(" "))
}

fn is_container(env: &Env) -> bool {
    let names = ["container", "APPTAINER_NAME", "SINGULARITY_NAME", "KUBERNETES_SERVICE_HOST"];
    names.iter().any(|name| env.raw(name).is_some())
        || ["/.dockerenv", "/run/.containerenv"].iter().any(|mark| Path::new(mark).exists())
}

// What a program got from one API. This is a `[[setup.api]]` of a machine file, so a field may be
// added but never renamed.

#[derive(Serialize, Deserialize)]
pub struct Observation {
    pub api: Api,
    /// `None` for a HIP that is not installed. A program may bring its own, so the outcomes are then
    /// reasoned from the kernel's GPUs.
    pub library: Option<String>,
    /// What the rules and the user's own variables leave to this API, in order.
    #[serde(default)]
    pub planned: Vec<PciAddress>,
    /// What the rules keep from it.
    #[serde(default)]
    pub hidden: Vec<PciAddress>,
    pub now: Outcome,
    /// If a login would change its variables.
    pub after_login: Option<Outcome>,
    /// If HIP lacks a GPU even after that.
    pub under_run: Option<Outcome>,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    pub state: State,
    /// How it failed.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub detail: String,
    /// The last that it printed, if it did start.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    #[serde(rename = "device", skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<SeenDevice>,
}

impl Observation {
    /// What a program gets once a login has done what it can.
    pub fn settled(&self) -> &Outcome {
        self.after_login.as_ref().unwrap_or(&self.now)
    }

    /// The last start of an API other than OpenCL, which retries are to improve on.
    pub fn last_result(&self) -> Option<ProbeResult> {
        let outcome = self.under_run.as_ref().unwrap_or(self.settled());
        Some(ProbeResult {
            api: Some(self.api).filter(|&api| api != Api::OpenCl)?.into(),
            library: self.library.clone()?,
            state: outcome.state,
            detail: outcome.detail.clone(),
            devices: outcome.gpus().count(),
            message: outcome.message.clone(),
            ..ProbeResult::default()
        })
    }

    pub fn is_reasoned(&self) -> bool {
        self.library.is_none()
    }

    pub fn texts_mut(&mut self) -> Vec<&mut String> {
        let mut texts: Vec<&mut String> = self.library.iter_mut().collect();
        let outcomes = [Some(&mut self.now), self.after_login.as_mut(), self.under_run.as_mut()];
        for Outcome { detail, message, devices, .. } in outcomes.into_iter().flatten() {
            texts.extend([detail, message]);
            texts.extend(devices.iter_mut().flat_map(|device| &mut device.build_failure));
        }
        texts
    }
}

impl Outcome {
    pub fn gpus(&self) -> impl Iterator<Item = &SeenDevice> {
        self.devices.iter().filter(|device| device.is_gpu)
    }

    pub fn has_gpu(&self) -> bool {
        self.gpus().next().is_some()
    }

    pub fn addresses(&self) -> Vec<PciAddress> {
        self.gpus().filter_map(|gpu| gpu.address).collect()
    }
}

impl From<ProbeResult> for Outcome {
    fn from(ProbeResult { state, detail, message, seen, .. }: ProbeResult) -> Self {
        Self { state, detail, message, devices: seen }
    }
}

// Starts each API in the environments that a program can have.

pub struct Observer<'a> {
    pub scan: &'a FullScan,
    pub rules: &'a Rules,
    /// The environment, with our exports still in it.
    pub now: &'a Env,
    /// `None` if a new login would change nothing.
    pub after_login: Option<Env>,
    /// It has the variables without our exports.
    pub prober: &'a Prober,
}

impl Observer<'_> {
    /// Each API that is installed and could have a GPU here, and HIP wherever the kernel offers it.
    pub fn observe_all(&self, setup: &Setup) -> Result<Vec<Observation>> {
        let (machine, env) = (&self.scan.machine, self.now);
        let has_gpu = |is_fit: fn(&Gpu) -> bool| machine.gpus.iter().any(is_fit);
        let mut apis: Vec<(Api, Option<PathBuf>)> = Vec::new();
        // A driver that hangs would only cost the same wait again.
        if setup.loader.is_some() && setup.entries.iter().all(|entry| entry.state != State::Hangs) {
            apis.push((Api::OpenCl, Some("libOpenCL.so.1".into())));
        }
        if has_gpu(|gpu| gpu.kfd_node.is_some()) {
            let of_system = libraries::for_api(Api::Hip, env);
            match libraries::wheel_hip(env) {
                Some(of_wheel) => apis.extend(
                    of_system.into_iter().chain([of_wheel]).map(|hip| (Api::Hip, Some(hip))),
                ),
                None => apis.push((Api::Hip, of_system)),
            }
        }
        for (api, has_gpu) in
            [(Api::Cuda, machine.has_nvidia_gpus()), (Api::Vulkan, has_gpu(graphics::can_render))]
        {
            let library = libraries::for_api(api, env).filter(|_| has_gpu);
            apis.extend(library.map(|library| (api, Some(library))));
        }

        let mut names: Vec<String> = apis.iter().map(|(api, _)| api.to_string()).collect();
        names.dedup();
        let _progress = Progress::show(&format!("Starting {} as a program does", names.join(", ")));
        let mut observations: Vec<Observation> = std::thread::scope(|scope| {
            let start = |(api, library)| scope.spawn(move || self.observe(api, library));
            let running: Vec<_> = apis.into_iter().map(start).collect();
            let ended = running.into_iter().map(|thread| thread.join().expect("a probe panicked"));
            ended.collect::<Result<_>>()
        })?;
        // Of two HIPs, the one that fares worse stands for both.
        observations.dedup_by(|later, kept| {
            if later.api == kept.api && self.merit(later) < self.merit(kept) {
                std::mem::swap(later, kept);
            }
            later.api == kept.api
        });
        Ok(observations)
    }

    /// First its cards count, then whether it has any GPU, and then those with code that does not fit.
    fn merit(&self, observation: &Observation) -> (usize, bool, Reverse<usize>) {
        let (mut cards, mut unfit) = (0, 0);
        for seen in observation.settled().gpus() {
            let gpu = seen.address.and_then(|address| self.scan.machine.gpu_at(address));
            match seen.isa.zip(gpu.and_then(|gpu| gpu.isa)) {
                Some((given, own)) if given.compat_with(own) == Compat::None => unfit += 1,
                _ if gpu.is_some_and(|gpu| gpu.kind == Kind::Integrated) => {}
                _ => cards += 1,
            }
        }
        (cards, observation.settled().has_gpu(), Reverse(unfit))
    }

    fn observe(&self, api: Api, library: Option<PathBuf>) -> Result<Observation> {
        let Self { now, after_login, .. } = self;
        let outcome = |env: &Env| match &library {
            Some(library) => {
                self.prober.with(env.clone()).start_api(api, library).map(Outcome::from)
            }
            None => Ok(reasoned_for_hip(&self.scan.machine, env)),
        };
        let Intentions { planned, hidden, rules } = Intentions::new(api, self.scan, self.rules);
        let mut observation = Observation {
            api,
            library: library.as_ref().map(|path| path.display().to_string()),
            planned,
            hidden,
            now: outcome(now)?,
            after_login: after_login
                .as_ref()
                .filter(|_| api != Api::OpenCl)
                .map(outcome)
                .transpose()?,
            under_run: None,
        };
        let lacks_gpus = observation.settled().gpus().count() < observation.planned.len();
        if let (Api::Hip, true, Some(library)) = (api, lacks_gpus, library.as_deref()) {
            observation.under_run = self.hip_under_run(library, &rules)?;
        }
        Ok(observation)
    }

    fn hip_under_run(&self, library: &Path, rules: &Rules) -> Result<Option<Outcome>> {
        let answer = || self.prober.hip_under_run(library, &self.scan.machine, rules);
        Ok(rules.steers(Api::Hip).then(answer).transpose()?.map(Outcome::from))
    }
}

fn reasoned_for_hip(machine: &Machine, env: &Env) -> Outcome {
    let device = |VisibleGpu { address, foreign_isa }| {
        let isa = foreign_isa.or_else(|| machine.gpu_at(address)?.isa);
        SeenDevice { isa, ..SeenDevice::gpu(Some(address)) }
    };
    let gpus = machine.visible_in(Api::Hip, env, &Rules::default());
    Outcome { devices: gpus.into_iter().flatten().map(device).collect(), ..Outcome::default() }
}
