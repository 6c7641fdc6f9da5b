//! Opens drivers in child processes with a time limit, so that none can take the command down.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use clsteer::config::{Api, Driver, Overrides, Rules};
use clsteer::gpu::{Isa, PciAddress};
use clsteer::opencl::ReportedPlatform;
use clsteer::opencl::loader::Loader;
use clsteer::opencl::vendors::{IcdForm, Registration, SONAME};
use clsteer::policy::env::driver_env;
use clsteer::policy::env_journal::{self, SetBy};
use clsteer::policy::nvidia::CudaGpu;
use clsteer::policy::{Machine, Plan, RocrChanges};
use clsteer::sys::Env;
use clsteer::sys::text::{file_name, shortened};
use serde::{Deserialize, Serialize};

use super::scan::Conflict;
use super::{privileges, sources};
use crate::args;
use crate::error::{Failure, Result};
use crate::sys::{fs, process};

/// NVIDIA's driver can take several seconds for each GPU that it has to wake.
const DEFAULT_LIMIT: Duration = Duration::from_secs(30);
const AT_ONCE: usize = 8;
/// In the detail of a crash, this comes before what the driver printed.
pub const LAST_WORDS: &str = ", after saying: ";

pub struct Prober {
    /// For one start of a driver.
    pub timeout: Duration,
    /// For the child.
    flags: Vec<String>,
    env: Env,
}

struct Running {
    child: Child,
    answer: File,
    messages: File,
    start: Instant,
}

impl Prober {
    pub fn new(env: &Env) -> Result<Self> {
        let wrong = |error| Failure::usage(format!("CLSTEER_PROBE_TIMEOUT: {error}"));
        let timeout = match env.text("CLSTEER_PROBE_TIMEOUT") {
            Some(text) => args::seconds(&text).map_err(wrong)?,
            None => DEFAULT_LIMIT,
        };
        Ok(Self { timeout, flags: Vec::new(), env: env.clone() })
    }

    /// One like it, whose children have these variables and are not steered.
    pub fn with(&self, env: Env) -> Self {
        Self { timeout: self.timeout, flags: Vec::new(), env }
    }

    /// Has AMD's runtime start as it does in a steered program.
    pub fn steered(mut self, rules: &Rules) -> Self {
        if rules.is_disabled {
            return self;
        }
        self.flags.push("--steer".into());
        if let Some(Overrides::Keep) = rules.overrides {
            self.flags.push("--override=keep".into());
        }
        self.flags
            .extend(rules.isa_rules().iter().map(|rule| format!("--override={}", rule.value)));
        self.flags.extend(rules.skip_gpus.iter().map(|rule| format!("--skip-gpus={}", rule.value)));
        self
    }

    pub fn start_api(mut self, api: Api, library: &Path) -> Result<ProbeResult> {
        self.flags.push(format!("--api={}", api.name()));
        self.together(&[library])
    }

    /// With the variables and the hooks that `run` gives HIP.
    pub fn hip_under_run(
        &self,
        library: &Path,
        machine: &Machine,
        rules: &Rules,
    ) -> Result<ProbeResult> {
        let machine = &Machine { environment: driver_env(&self.env), ..machine.clone() };
        let changes = Plan::new(machine, rules, None).env(machine, &[Api::Hip].into());
        let changes = env_journal::recorded(changes, SetBy::Job, &self.env, None);
        self.with(self.env.with(&changes)).steered(rules).start_api(Api::Hip, library)
    }

    pub fn each_alone(&self, libraries: &[&Path]) -> Result<Vec<ProbeResult>> {
        let mut answers = Vec::new();
        for batch in libraries.chunks(AT_ONCE) {
            let running: Vec<_> = batch.iter().map(|library| self.start(&[library])).collect();
            for child in running {
                answers.push(child.and_then(|child| self.finish(child)).map_err(cannot_probe)?);
            }
        }
        Ok(answers)
    }

    /// The answer is for the last library.
    pub fn together(&self, libraries: &[&Path]) -> Result<ProbeResult> {
        self.start(libraries).and_then(|child| self.finish(child)).map_err(cannot_probe)
    }

    /// The loader that a program linked with `-lOpenCL` gets.
    pub fn loader(&self) -> Result<Option<Loader>> {
        Ok(self.together(&[Path::new("libOpenCL.so.1")])?.info.loader)
    }

    /// What CUDA lists under our own variables; `None` if its driver is missing or fails.
    pub fn cuda_gpus(&self) -> Result<Option<Vec<CudaGpu>>> {
        Ok(self.together(&[Path::new("libcuda.so.1")])?.info.cuda)
    }

    /// Of the system's ROCR, which is loaded but not started. `None` if there is none.
    pub fn has_node_overrides(&self) -> Result<Option<bool>> {
        Ok(self.together(&[Path::new("libhsa-runtime64.so.1")])?.info.has_node_overrides)
    }

    /// The GPUs that the system's ROCR supports. `None` if there is none, or if it fails.
    pub fn rocr_gpus(mut self) -> Result<Option<Vec<PciAddress>>> {
        self.flags.push("--agents".into());
        Ok(self.together(&[Path::new("libhsa-runtime64.so.1")])?.info.agents)
    }

    /// The fewest drivers that fail in one process, in either order of loading.
    pub fn conflict(&self, entries: &[ProbeResult]) -> Result<Option<Conflict>> {
        let mut working: Vec<&ProbeResult> =
            entries.iter().filter(|entry| entry.state == State::Works).collect();
        working.sort_by_key(|entry| &entry.resolved);
        working.dedup_by_key(|entry| &entry.resolved);
        let forward: Vec<&Path> = working.iter().map(|entry| Path::new(&entry.library)).collect();
        let backward = forward.iter().copied().rev().collect();
        for mut libraries in [forward, backward] {
            let Some(mut detail) = self.failure_of(&libraries)? else { continue };
            for nth in (0..libraries.len()).rev() {
                let others = [&libraries[..nth], &libraries[nth + 1..]].concat();
                if let Some(same) = self.failure_of(&others)? {
                    (libraries, detail) = (others, same);
                }
            }
            let libraries = libraries.iter().map(|path| path.display().to_string()).collect();
            return Ok(Some(Conflict { libraries, detail }));
        }
        Ok(None)
    }

    /// How drivers that each work alone fail together, if they do.
    fn failure_of(&self, libraries: &[&Path]) -> Result<Option<String>> {
        if libraries.len() < 2 {
            return Ok(None);
        }
        let answer = self.together(libraries)?;
        Ok(matches!(answer.state, State::Crashes | State::Hangs).then_some(answer.detail))
    }

    /// Output goes to files, as a pipe could fill up, or stay open in a driver's own child.
    fn start(&self, libraries: &[&Path]) -> io::Result<Running> {
        let (answer, messages) = (fs::in_memory()?, fs::in_memory()?);
        // We may have become a service's user, who cannot reach this command by its path.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("clsteer");
        command.arg("__probe").args(&self.flags).arg("--").args(libraries);
        command.env_clear().envs(self.env.untrusted());
        let loads_drivers = self.flags.contains(&format!("--api={}", Api::OpenCl.name()));
        privileges::restrict(&mut command, libraries, loads_drivers, &self.env);
        command.stdin(Stdio::null()).stdout(answer.try_clone()?).stderr(messages.try_clone()?);
        Ok(Running { child: command.spawn()?, answer, messages, start: Instant::now() })
    }

    fn finish(&self, mut running: Running) -> io::Result<ProbeResult> {
        let left = self.timeout.saturating_sub(running.start.elapsed());
        let status = process::wait_at_most(&mut running.child, left)?;
        if status.is_none() {
            // We do not wait for it: a process that is stuck in a kernel driver may never end.
            running.child.kill()?;
        }
        let (message, answers) =
            (last_lines(&contents(running.messages)?), contents(running.answer)?);
        let answers = serde_json::Deserializer::from_slice(&answers).into_iter();
        if let Some((answer, info)) = answers.map_while(serde_json::Result::ok).last() {
            return Ok(ProbeResult { message, info, ..answer });
        }
        let Some(status) = status else {
            return Ok(ProbeResult::failed(
                State::Hangs,
                &format!("no answer in {:?}", self.timeout),
            ));
        };
        let mut detail = status.to_string();
        if !message.is_empty() {
            detail += &format!("{LAST_WORDS}{message}");
        }
        Ok(ProbeResult::failed(State::Crashes, &detail))
    }
}

/// AMD's runtime says what failed in one line, and why in the next.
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

// What a probing child tells its parent about a library.

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    #[default]
    Works,
    NoPlatform,
    Clsteer,
    Skipped,
    /// The `.icd` file itself.
    Unreadable,
    DoesNotLoad,
    /// For 32-bit programs, or the reverse.
    OtherClass,
    NotADriver,
    Crashes,
    Hangs,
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
    /// What AMD's runtime wants code for.
    pub isa: Option<Isa>,
    /// Why a small kernel did not build for it.
    pub build_failure: Option<String>,
}

impl SeenDevice {
    pub fn gpu(address: Option<PciAddress>) -> Self {
        Self { is_gpu: true, address, ..Self::default() }
    }
}

impl State {
    pub fn has_failed(self) -> bool {
        matches!(self, Self::Crashes | Self::Hangs | Self::DoesNotLoad)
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

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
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

    /// Its API's, or else its driver's.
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
