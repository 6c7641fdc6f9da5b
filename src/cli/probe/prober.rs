//! Loads drivers in child processes with a timeout, so that none can crash or hang the command.
//!
//! The parent writes one [`Request`] as JSON to the child's standard input. The child writes a
//! [`ProbeResult`] and its [`LibraryInfo`] as JSON to its standard output. It may write several, and
//! the last one counts.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::str::FromStr;
use std::time::{Duration, Instant};

use crate::config::{Api, ConfigLayer, Driver, Located, Origin, Overrides, Rules};
use crate::gpu::{Isa, PciAddress};
use crate::opencl::ReportedPlatform;
use crate::opencl::loader::Loader;
use crate::opencl::vendors::{IcdForm, Registration, SONAME};
use crate::policy::env_journal::{self, SetBy};
use crate::policy::nvidia::CudaGpu;
use crate::policy::{Machine, Plan, RocrChanges};
use crate::sys::Env;
use crate::sys::text::{file_name, shortened};
use serde::{Deserialize, Serialize};

use super::scan::Conflict;
use super::{privileges, sources};
use crate::cli::args;
use crate::cli::error::{Failure, Result};
use crate::cli::sys::{fs, process};

/// NVIDIA's driver can take several seconds for each GPU that it has to wake.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_PARALLEL: usize = 8;
const ROCR: &str = "libhsa-runtime64.so.1";
/// In the detail of a crash, this comes before what the driver printed.
pub const LAST_WORDS: &str = ", after saying: ";

pub struct Prober {
    /// How long one child may take.
    pub timeout: Duration,
    /// What each child's request starts from.
    request: Request,
    env: Env,
}

impl Prober {
    /// A prober whose children have this environment, and no hooks of ours.
    pub fn new(env: &Env) -> Result<Self> {
        let invalid = |error| Failure::usage(format!("CLSTEER_PROBE_TIMEOUT: {error}"));
        let timeout = match env.text("CLSTEER_PROBE_TIMEOUT") {
            Some(text) => args::seconds(&text).map_err(invalid)?,
            None => DEFAULT_TIMEOUT,
        };
        Ok(Self { timeout, request: Request::default(), env: env.clone() })
    }

    /// Like [`Self::new`], with the same timeout as this one.
    pub fn with(&self, env: Env) -> Self {
        Self { timeout: self.timeout, request: Request::default(), env }
    }

    /// Has the children hook ROCr, so that it starts as it does in a steered program.
    pub fn steered(mut self, rules: &Rules) -> Self {
        self.request.rocr_rules = (!rules.is_disabled).then(|| RocrRules::new(rules));
        self
    }

    /// Starts an API through its loader or runtime, as a program does, and lists its devices.
    pub fn start_api(mut self, api: Api, library: &Path) -> Result<ProbeResult> {
        self.request.task = Task::StartApi(api);
        self.together(&[library])
    }

    /// Starts HIP with the environment variables and the hooks that `run` gives it.
    pub fn hip_under_run(
        &self,
        library: &Path,
        machine: &Machine,
        rules: &Rules,
    ) -> Result<ProbeResult> {
        let machine = &machine.with_env(&self.env);
        let changes = Plan::new(machine, rules, None).env(machine, &[Api::Hip].into());
        let changes = env_journal::recorded(changes, SetBy::Job, &self.env, None);
        self.with(self.env.with(&changes)).steered(rules).start_api(Api::Hip, library)
    }

    /// Probes each library in a child of its own.
    pub fn each_alone(&self, libraries: &[&Path]) -> Result<Vec<ProbeResult>> {
        let mut results = Vec::new();
        for batch in libraries.chunks(MAX_PARALLEL) {
            let running: Vec<_> = batch.iter().map(|library| self.start(&[library])).collect();
            for child in running {
                results.push(child.and_then(|child| self.finish(child)).map_err(cannot_probe)?);
            }
        }
        Ok(results)
    }

    /// Probes the libraries in one child. The result is that of the last library.
    pub fn together(&self, libraries: &[&Path]) -> Result<ProbeResult> {
        self.start(libraries).and_then(|child| self.finish(child)).map_err(cannot_probe)
    }

    /// The loader that a program linked with `-lOpenCL` gets.
    pub fn loader(&self) -> Result<Option<Loader>> {
        Ok(self.together(&[Path::new("libOpenCL.so.1")])?.info.loader)
    }

    /// What CUDA lists in our environment. `None` if its driver is missing or fails.
    pub fn cuda_gpus(&self) -> Result<Option<Vec<CudaGpu>>> {
        Ok(self.together(&[Path::new("libcuda.so.1")])?.info.cuda)
    }

    /// Whether the system's ROCr reads `HSA_OVERRIDE_GFX_VERSION_<n>`. It is loaded, but not
    /// initialised. `None` if there is none.
    pub fn has_node_overrides(&self) -> Result<Option<bool>> {
        Ok(self.together(&[Path::new(ROCR)])?.info.has_node_overrides)
    }

    /// The GPUs that the system's ROCr supports. `None` if there is none, or if it fails.
    pub fn rocr_gpus(mut self) -> Result<Option<Vec<PciAddress>>> {
        self.request.task = Task::ListAgents;
        Ok(self.together(&[Path::new(ROCR)])?.info.agents)
    }

    /// Finds a smallest set of working drivers that fail in one process, in either load order.
    pub fn conflict(&self, entries: &[ProbeResult]) -> Result<Option<Conflict>> {
        let mut working: Vec<&ProbeResult> =
            entries.iter().filter(|entry| entry.state == State::Works).collect();
        working.sort_by_key(|entry| &entry.resolved);
        working.dedup_by_key(|entry| &entry.resolved);
        let forward: Vec<&Path> = working.iter().map(|entry| Path::new(&entry.library)).collect();
        let backward = forward.iter().copied().rev().collect();
        for mut libraries in [forward, backward] {
            let Some(mut detail) = self.failure_together(&libraries)? else { continue };
            for nth in (0..libraries.len()).rev() {
                let others = [&libraries[..nth], &libraries[nth + 1..]].concat();
                if let Some(same) = self.failure_together(&others)? {
                    (libraries, detail) = (others, same);
                }
            }
            let libraries = libraries.iter().map(|path| path.display().to_string()).collect();
            return Ok(Some(Conflict { libraries, detail }));
        }
        Ok(None)
    }

    /// How drivers that each work alone fail together, if they do.
    fn failure_together(&self, libraries: &[&Path]) -> Result<Option<String>> {
        if libraries.len() < 2 {
            return Ok(None);
        }
        let result = self.together(libraries)?;
        Ok(matches!(result.state, State::Crashes | State::Hangs).then_some(result.detail))
    }

    /// Starts a child. Its streams are files, as a pipe could fill up, or stay open in a process
    /// that a driver forks.
    fn start(&self, libraries: &[&Path]) -> io::Result<Running> {
        let (mut input, output, messages) = (fs::in_memory()?, fs::in_memory()?, fs::in_memory()?);
        let names = libraries.iter().map(OsString::from).collect();
        input.write_all(&serde_json::to_vec(&Request {
            libraries: names,
            ..self.request.clone()
        })?)?;
        input.rewind()?;

        // We may have become a service's user, who cannot reach this command by its path.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("clsteer").arg(args::PROBE_COMMAND).env_clear().envs(self.env.untrusted());
        let loads_drivers = self.request.task == Task::StartApi(Api::OpenCl);
        privileges::restrict(&mut command, libraries, loads_drivers, &self.env);
        command.stdin(input).stdout(output.try_clone()?).stderr(messages.try_clone()?);
        Ok(Running { child: command.spawn()?, output, messages, start: Instant::now() })
    }

    fn finish(&self, mut running: Running) -> io::Result<ProbeResult> {
        let left = self.timeout.saturating_sub(running.start.elapsed());
        let status = process::wait_at_most(&mut running.child, left)?;
        if status.is_none() {
            // We do not wait for it: a process that is stuck in a kernel driver may never end.
            running.child.kill()?;
        }
        let message = last_lines(&contents(running.messages)?);
        let output = contents(running.output)?;
        let results = serde_json::Deserializer::from_slice(&output).into_iter();
        if let Some((result, info)) = results.map_while(serde_json::Result::ok).last() {
            return Ok(ProbeResult { message, info, ..result });
        }
        let Some(status) = status else {
            let detail = format!("no answer in {:?}", self.timeout);
            return Ok(ProbeResult::failed(State::Hangs, &detail));
        };
        let mut detail = status.to_string();
        if !message.is_empty() {
            detail += &format!("{LAST_WORDS}{message}");
        }
        Ok(ProbeResult::failed(State::Crashes, &detail))
    }
}

/// What a child is to do.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Request {
    /// Paths or bare names, which need not be UTF-8.
    pub libraries: Vec<OsString>,
    pub task: Task,
    /// If set, the child hooks ROCr and applies these rules to it.
    pub rocr_rules: Option<RocrRules>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Task {
    /// Find out what the library is. If it is an OpenCL driver, list its platforms.
    #[default]
    Examine,
    /// Initialise the library as ROCr, and list its GPU agents.
    ListAgents,
    /// Start the library as a program starts this API, and list the devices.
    StartApi(Api),
}

/// The rules that ROCr's hooks apply, each as a config file spells it.
#[derive(Clone, Serialize, Deserialize)]
pub struct RocrRules {
    /// `None` for `override = "keep"`.
    overrides: Option<Vec<String>>,
    skip_gpus: Vec<String>,
}

impl RocrRules {
    fn new(rules: &Rules) -> Self {
        let overrides = rules.isa_rules().iter().map(|rule| rule.value.to_string()).collect();
        Self {
            overrides: (!matches!(rules.overrides, Some(Overrides::Keep))).then_some(overrides),
            skip_gpus: rules.skip_gpus.iter().map(|rule| rule.value.to_string()).collect(),
        }
    }

    pub fn to_rules(&self) -> Rules {
        fn parse<T: FromStr>(texts: &[String]) -> Vec<Located<T>> {
            let located = |value| Located { value, origin: Origin::Named("the probe's request") };
            texts.iter().flat_map(|text| text.parse()).map(located).collect()
        }
        let overrides = match self.overrides.as_deref() {
            None => Some(Overrides::Keep),
            Some([]) => None,
            Some(texts) => Some(Overrides::Rules(parse(texts))),
        };
        let merged =
            ConfigLayer { overrides, skip_gpus: parse(&self.skip_gpus), ..ConfigLayer::default() };
        Rules { merged, ..Rules::default() }
    }
}

/// What came of loading one library in a child process. It is stored in machine files, as in
/// `[[setup.icd]]`, so a key may be added but never renamed. A key with its default is left out.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ProbeResult {
    /// The `.icd` file that registers the library.
    pub file: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub form: IcdForm,
    /// The library as `file` names it. The prober leaves this empty.
    #[serde(skip_serializing_if = "is_default")]
    pub library: String,
    /// A driver's device and inode, which are the same for all of its names.
    pub resolved: Option<String>,
    /// Only clsteer reads `file`.
    #[serde(skip_serializing_if = "is_default")]
    pub exclusive: bool,
    /// An exclusive installation diverted a file of this name, and it has come back.
    #[serde(skip_serializing_if = "is_default")]
    pub put_back: bool,
    pub state: State,
    /// How it failed.
    #[serde(skip_serializing_if = "is_default")]
    pub detail: String,
    /// The number of an OpenCL driver's devices. [`Self::device_count`] counts an API's too.
    #[serde(skip_serializing_if = "is_default")]
    pub devices: usize,
    /// The last lines that it printed, if it did not crash or hang.
    #[serde(skip_serializing_if = "is_default")]
    pub message: String,
    /// A directory that has the file which the dynamic linker did not find.
    pub found_in: Option<String>,
    /// The devices that a program gets, if the library was started as an API.
    #[serde(rename = "device", skip_serializing_if = "is_default")]
    pub seen: Vec<SeenDevice>,
    /// Set if the library is not an OpenCL driver, but the runtime of this API.
    #[serde(skip)]
    pub api: Option<Api>,
    #[serde(skip)]
    pub info: LibraryInfo,
}

impl ProbeResult {
    pub fn failed(state: State, detail: &str) -> Self {
        Self { state, detail: shortened(detail, 400), ..Self::default() }
    }

    /// Adds where the driver is registered.
    pub fn for_registration(mut self, found: &Registration, exclusive: bool) -> Self {
        self.exclusive = exclusive;
        if let Some(file) = &found.file {
            self.file = Some(file.display().to_string());
            self.put_back = fs::is_there(&sources::diverted_name(file));
        }
        match &found.content {
            Ok(content) => {
                self.library = content.library.display().to_string();
                self.form = content.form;
            }
            Err(error) => (self.state, self.detail) = (State::Unreadable, error.to_string()),
        }
        self
    }

    /// A driver's devices, or an API's GPUs.
    pub fn device_count(&self) -> usize {
        self.devices + self.seen.iter().filter(|device| device.is_gpu).count()
    }

    /// The library, or one that it needs, if the dynamic linker did not find that.
    pub fn missing_file(&self) -> Option<&str> {
        Some(self.detail.split_once(": cannot open shared object file")?.0)
    }

    /// Whether this registers clsteer, whose library is gone.
    pub fn is_lost_clsteer(&self) -> bool {
        self.missing_file().is_some_and(|file| file_name(file) == SONAME)
    }

    /// Whether this registers clsteer, whose library is there and does not work.
    pub fn is_broken_clsteer(&self) -> bool {
        let has_failed = matches!(
            self.state,
            State::DoesNotLoad | State::NotADriver | State::Crashes | State::Hangs
        );
        has_failed && file_name(&self.library) == SONAME && !self.is_lost_clsteer()
    }

    /// The name of its API, or else of its driver.
    pub fn name(&self) -> String {
        self.api.map_or_else(|| Driver::for_library(&self.library).name(), |api| api.to_string())
    }

    /// The library and the file that names it.
    pub fn title(&self) -> String {
        let library = shortened(&self.library, 200);
        match (&self.file, self.api) {
            (Some(file), _) => format!("{library} (from {file})"),
            (None, Some(api)) => format!("{api} ({library})"),
            (None, None) => library,
        }
    }

    /// What is wrong, in a sentence without its full stop.
    pub fn trouble(&self) -> Option<String> {
        let (title, detail) = (self.title(), &self.detail);
        Some(match self.state {
            State::Unreadable => format!("{} cannot be used: {detail}", self.file.as_deref()?),
            State::DoesNotLoad => format!("{title} does not load: {detail}"),
            State::NotADriver => format!("{title} is of no use: {detail}"),
            State::Crashes => format!("{title} crashes when it starts: {detail}"),
            State::Hangs => format!("{title} hangs when it starts: {detail}"),
            _ if self.form == IcdForm::Malformed && !self.exclusive => format!(
                "{} has more than a library's name in it (a CR, a space or a comment), so loaders \
                 pass it over",
                self.file.as_deref()?
            ),
            _ => return None,
        })
    }
}

/// How far a library got.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    #[default]
    Works,
    /// A driver has no platform, or an API does not start.
    NoPlatform,
    /// The library is clsteer itself.
    Clsteer,
    /// `skip-drivers` kept it from being loaded.
    Skipped,
    /// Its `.icd` file cannot be read.
    Unreadable,
    DoesNotLoad,
    /// It has the other ELF class: 32-bit where we are 64-bit, or the reverse.
    OtherClass,
    NotADriver,
    Crashes,
    Hangs,
}

impl State {
    pub fn has_failed(self) -> bool {
        matches!(self, Self::Crashes | Self::Hangs | Self::DoesNotLoad)
    }
}

/// What a probe learns about a library beyond the keys of a machine file.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LibraryInfo {
    /// An OpenCL driver's platforms.
    pub platforms: Vec<ReportedPlatform>,
    /// What we changed in ROCr, if the library started it under our hooks.
    pub amd_runtime: Option<RocrChanges>,
    /// Set if the library is an ICD loader.
    pub loader: Option<Loader>,
    /// Set if it is CUDA's driver.
    pub cuda: Option<Vec<CudaGpu>>,
    /// If it is ROCr or links it, whether that reads `HSA_OVERRIDE_GFX_VERSION_<n>`.
    pub has_node_overrides: Option<bool>,
    /// ROCr's GPU agents, if they were asked for.
    pub agents: Option<Vec<PciAddress>>,
}

/// A device as a program gets it. It is part of a machine file, so a field may be added but never
/// renamed.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SeenDevice {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    pub is_gpu: bool,
    pub address: Option<PciAddress>,
    /// The ISA that ROCr wants kernels compiled for.
    pub isa: Option<Isa>,
    /// Why a small kernel did not build for it.
    pub build_failure: Option<String>,
}

impl SeenDevice {
    pub fn gpu(address: Option<PciAddress>) -> Self {
        Self { is_gpu: true, address, ..Self::default() }
    }
}

/// A child that has been started.
struct Running {
    child: Child,
    output: File,
    messages: File,
    start: Instant,
}

/// The last two lines that a child printed. ROCr says what failed in one line, and why in the next.
fn last_lines(messages: &[u8]) -> String {
    let messages = String::from_utf8_lossy(messages);
    let lines: Vec<&str> =
        messages.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let last = lines[lines.len().saturating_sub(2)..].iter().map(|line| shortened(line, 160));
    last.collect::<Vec<_>>().join(" ")
}

fn contents(mut file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.take(16 << 20).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn cannot_probe(error: io::Error) -> Failure {
    Failure::new(format!("cannot start a process to probe the drivers: {error}"))
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
