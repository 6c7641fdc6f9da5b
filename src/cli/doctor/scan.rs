//! The full scan of a machine, which `doctor` checks and `report` writes: its drivers, clsteer's
//! installation, the system around them, what each API gets, and the retries.

use std::borrow::Borrow;
use std::collections::BTreeSet;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use crate::config::{Api, Driver, Rules};
use crate::gpu::{Access, Gpu, Hardware, SystemRoot, Vendor};
use crate::opencl::loader::Loader;
use crate::opencl::vendors::{self, IcdContent, IcdForm, Registration, SYSTEM_VENDORS};
use crate::policy::env;
use crate::sys::text::decode;
use crate::sys::{Env, Program, fs};
use serde::{Deserialize, Serialize};

use super::observe::{Observation, Observer};
use super::retries::{self, Retry};
use super::rocblas::Rocblas;
use super::{env_vars, launchers};
use crate::cli::context::Context;
use crate::cli::edit;
use crate::cli::error::Result;
use crate::cli::flatpak::status::FlatpakStatus;
use crate::cli::install::status::InstallStatus;
use crate::cli::launch::login;
use crate::cli::probe::prober::{ProbeResult, Prober, State};
use crate::cli::probe::resolved::Resolved;
use crate::cli::probe::scan::{self, Conflict, DriverSetup, Scan};
use crate::cli::probe::shell_files::{self, Assignment};
use crate::cli::probe::sources::{Sources, conda_prefix};
use crate::cli::sys::output::Progress;
use crate::cli::sys::users::{self, AsUser};
use crate::cli::sys::{libraries, process};
use crate::cli::systemd::launcher::Launcher;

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
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rocblas: Vec<Rocblas>,
    #[serde(rename = "trial", skip_serializing_if = "Vec::is_empty")]
    pub retries: Vec<Retry>,
    #[serde(rename = "launcher", skip_serializing_if = "Vec::is_empty")]
    pub launchers: Vec<Launcher>,
}

/// The system around the drivers. This is the `[setup.host]` of a machine file.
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

/// An environment variable sends the loader to a place that does not exist.
#[derive(Serialize, Deserialize)]
pub struct DeadPath {
    pub variable: String,
    pub path: String,
    /// `clsteer env` set it.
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
    /// Its permissions deny it. Otherwise a container or a cgroup withholds it.
    pub denied: bool,
    pub group: Option<String>,
}

/// Scans the machine in the invoker's environment, and passes the scan to `then`. Under sudo both
/// happen as the invoker, with the invoker's rules.
pub fn scan_as_invoker<T>(
    own: &Context,
    then: impl FnOnce(&Context, &Rules, FullScan) -> Result<T>,
) -> Result<T> {
    // Only root sees other users' processes, and the environment of sudo.
    let launchers = launchers::find_all(&own.invoker);
    let is_under_sudo = own.invoker.is_under_sudo();
    let environment = if is_under_sudo { env_before_sudo(own) } else { own.inherited.clone() };
    let _as_invoker = is_under_sudo.then(|| AsUser::new(own.invoker.uid));

    let context = &Context::for_program(environment, Program::default());
    let rules = &current_rules(context);
    let mut scan = scan_full(context, rules, &context.inherited, true, &[])?;
    scan.setup.get_or_insert_default().launchers = launchers;
    then(context, rules, scan)
}

/// Starts every driver, skipped ones too, and each API in the environment `now`. With `has_login`,
/// the APIs are started with a new login's exports as well. `mapped` are a process's own libraries,
/// which take the place of the system's. The caller adds the launchers.
pub(super) fn scan_full(
    context: &Context,
    rules: &Rules,
    now: &Env,
    has_login: bool,
    mapped: &[(Api, PathBuf)],
) -> Result<FullScan> {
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
    setup.flatpak = FlatpakStatus::examine(env, &context.invoker);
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
        setup.rocblas = Rocblas::find_all(env);
    }
    setup.misses_unversioned_loader = misses_unversioned_loader(&setup, &prober, env)?;
    drop(progress);

    let after_login = login::renewed_environment(context, &scan.machine).filter(|_| has_login);
    let resolved = &Resolved::new(&scan, rules);
    let observer = Observer { resolved, now, after_login, mapped, prober: &prober };
    setup.observations = observer.observe_all(&setup)?;
    setup.retries = retries::retry_all(&scan, &setup, rules, env)?;
    Ok(FullScan { setup: Some(setup), ..scan })
}

/// Reads the rules anew, and counts a system file that other users cannot read as a problem.
pub(super) fn current_rules(context: &Context) -> Rules {
    let mut rules = context.read_rules();
    rules.problems.extend(edit::report::unreadable_system_files(&rules));
    rules
}

/// The environment in which sudo was called, with the GPU settings that were made since.
fn env_before_sudo(Context { invoker, env, .. }: &Context) -> Env {
    let Some(mut before) = process::sudo_env() else {
        return invoker.env.clone();
    };
    for (name, value) in env.untrusted() {
        if env_vars::concerns_gpus(name) && name != env::RECORD && !before.has(name) {
            before.set(name, value);
        }
    }
    before
}

/// AMD's OpenCL driver, if it is installed and no working `.icd` file names it.
fn unregistered_driver(setup: &Setup, prober: &Prober, env: &Env) -> Result<Option<ProbeResult>> {
    // A file that names a library which is gone is often one that an older ROCm left behind.
    let is_gone = |entry: &ProbeResult| {
        entry.missing_file() == Some(&entry.library) && entry.found_in.is_none()
    };
    let mut rocm_icds =
        setup.entries.iter().filter(|entry| Driver::for_library(&entry.library).may_be_rocm());
    let library = libraries::amd_opencl_driver(env)
        .filter(|_| rocm_icds.all(is_gone) && setup.orphans.is_empty());
    let Some(library) = library else { return Ok(None) };
    let answer = prober.together(&[&library])?;
    let found =
        Registration { file: None, content: Ok(IcdContent { library, form: IcdForm::Clean }) };
    Ok(Some(answer.for_registration(&found, false)))
}

/// Folding@home's client, if it is installed and `libOpenCL.so` is not. Other programs try
/// `libOpenCL.so.1` as well.
fn misses_unversioned_loader(setup: &Setup, prober: &Prober, env: &Env) -> Result<Option<String>> {
    let is_installed = |name: &&str| which::which_in(name, env.raw("PATH"), "/").is_ok();
    let client = ["fah-client", "FAHClient"].into_iter().find(is_installed);
    let (Some(client), Some(_)) = (client, &setup.loader) else { return Ok(None) };
    let is_missing = prober.together(&[Path::new("libOpenCL.so")])?.state == State::DoesNotLoad;
    Ok(is_missing.then(|| client.to_owned()))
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
    /// Whether this registers an AMD driver that is gone, while another is waiting to be registered.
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
        texts.extend(self.rocblas.iter_mut().map(|copy| &mut copy.directory));
        texts.extend(self.dead_path.as_mut().map(|dead| &mut dead.path));
        texts.extend(self.host.assignments.iter_mut().map(|found| &mut found.file));
        texts.extend(self.launchers.iter_mut().flat_map(Launcher::texts_mut));
        let mut results =
            Vec::from_iter(self.drivers.entries.iter_mut().chain(&mut self.unregistered));
        for Observation { library, now, after_login, under_run, builds_with, .. } in
            &mut self.observations
        {
            texts.extend(library.iter_mut().chain(builds_with));
            results.extend([now].into_iter().chain(after_login).chain(under_run));
        }
        results.extend(self.retries.iter_mut().map(|retry| &mut retry.result));
        for ProbeResult { file, library, resolved, detail, message, found_in, seen, .. } in results
        {
            texts.extend(seen.iter_mut().flat_map(|device| &mut device.build_failure));
            texts.extend(file.iter_mut().chain(resolved).chain(found_in));
            texts.extend([library, detail, message]);
        }
        for text in texts {
            *text = change(text);
        }
    }
}

impl DeadPath {
    fn find(env: &Env) -> Option<Self> {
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
    fn examine(prefix: &Path) -> Option<Self> {
        if !prefix.join("lib/libOpenCL.so.1").exists() {
            return None;
        }
        let registered = vendors::in_directory(&fs::below(prefix, SYSTEM_VENDORS), 1);
        let installed = registered.iter().any(Registration::names_clsteer);
        Some(Self { prefix: prefix.display().to_string(), installed })
    }
}

impl DeviceNode {
    /// The device files that AMD's and Intel's drivers need, and that we cannot open.
    fn unusable(hardware: &Hardware, sysfs: &Path) -> Vec<Self> {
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

impl Host {
    fn read(env: &Env) -> Self {
        let ids: Vec<String> = ["ID", "ID_LIKE"].into_iter().filter_map(os_release).collect();
        Self {
            distribution: (!ids.is_empty()).then(|| ids.join(" ")),
            distribution_version: os_release("VERSION_ID"),
            is_container: is_container(env),
            rocm_version: libraries::rocm_version(env),
            is_submit_host: login::is_submit_host(env),
            lost_variables: BTreeSet::new(),
            assignments: shell_files::find(env, |name| {
                env_vars::concerns_gpus(name) || env_vars::LINKER.contains(&name)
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
