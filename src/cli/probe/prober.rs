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
use clsteer::policy::{AmdStart, Machine, Plan};
use clsteer::sys::Env;
use clsteer::sys::text::{file_name, shortened};
use serde::{Deserialize, Serialize};

use super::scan::Conflict;
use super::{privileges, sources};
use crate::args;
use crate::doctor::scan::Observation;
use crate::error::{Failure, Result};
use crate::sys::{fs, process};

/// NVIDIA's driver can take several seconds for each GPU that it has to wake.
const DEFAULT_LIMIT: Duration = Duration::from_secs(30);
const AT_ONCE: usize = 8;
/// In the detail of a crash, this comes before what the driver printed.
pub const LAST_WORDS: &str = ", after saying: ";

pub struct Prober {
    /// For one start of a driver.
    pub limit: Duration,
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
        let limit = match env.text("CLSTEER_PROBE_TIMEOUT") {
            Some(text) => args::seconds(&text).map_err(wrong)?,
            None => DEFAULT_LIMIT,
        };
        Ok(Self { limit, flags: Vec::new(), env: env.clone() })
    }

    /// One like it, whose children have these variables and are not steered.
    pub fn with(&self, env: Env) -> Self {
        Self { limit: self.limit, flags: Vec::new(), env }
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

    pub fn start_api(mut self, api: Api, library: &Path) -> Result<Answer> {
        self.flags.push(format!("--api={}", api.name()));
        self.together(&[library])
    }

    /// With the variables and the hooks that `run` gives HIP.
    pub fn hip_under_run(
        &self,
        library: &Path,
        machine: &Machine,
        rules: &Rules,
    ) -> Result<Answer> {
        let machine = &Machine { environment: driver_env(&self.env), ..machine.clone() };
        let changes = Plan::new(machine, rules, None).env(machine, &[Api::Hip].into());
        let changes = env_journal::recorded(changes, SetBy::Job, &self.env, None);
        self.with(self.env.with(&changes)).steered(rules).start_api(Api::Hip, library)
    }

    pub fn each_alone(&self, libraries: &[&Path]) -> Result<Vec<Answer>> {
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
    pub fn together(&self, libraries: &[&Path]) -> Result<Answer> {
        self.start(libraries).and_then(|child| self.finish(child)).map_err(cannot_probe)
    }

    /// The loader that a program linked with `-lOpenCL` gets.
    pub fn loader(&self) -> Result<Option<Loader>> {
        Ok(self.together(&[Path::new("libOpenCL.so.1")])?.loader)
    }

    /// What CUDA lists under our own variables; `None` if its driver is missing or fails.
    pub fn gpus_of_cuda(&self) -> Result<Option<Vec<CudaGpu>>> {
        Ok(self.together(&[Path::new("libcuda.so.1")])?.cuda)
    }

    /// Of the system's ROCR, which is loaded but not started. `None` if there is none.
    pub fn has_node_overrides(&self) -> Result<Option<bool>> {
        Ok(self.together(&[Path::new("libhsa-runtime64.so.1")])?.has_node_overrides)
    }

    /// The GPUs that the system's ROCR supports. `None` if there is none, or if it fails.
    pub fn gpus_of_rocr(mut self) -> Result<Option<Vec<PciAddress>>> {
        self.flags.push("--agents".into());
        Ok(self.together(&[Path::new("libhsa-runtime64.so.1")])?.agents)
    }

    /// The fewest drivers that fail in one process, in either order of loading.
    pub fn conflict(&self, entries: &[Entry]) -> Result<Option<Conflict>> {
        let mut working: Vec<&Entry> =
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

    fn finish(&self, mut running: Running) -> io::Result<Answer> {
        let left = self.limit.saturating_sub(running.start.elapsed());
        let status = process::wait_at_most(&mut running.child, left)?;
        if status.is_none() {
            // We do not wait for it: a process that is stuck in a kernel driver may never end.
            running.child.kill()?;
        }
        let (message, answers) =
            (last_lines(&contents(running.messages)?), contents(running.answer)?);
        let answers = serde_json::Deserializer::from_slice(&answers).into_iter();
        if let Some(answer) = answers.map_while(serde_json::Result::ok).last() {
            return Ok(Answer { message, ..answer });
        }
        let Some(status) = status else {
            return Ok(Answer::failed(State::Hangs, &format!("no answer in {:?}", self.limit)));
        };
        let mut detail = status.to_string();
        if !message.is_empty() {
            detail += &format!("{LAST_WORDS}{message}");
        }
        Ok(Answer::failed(State::Crashes, &detail))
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

#[derive(Default, Serialize, Deserialize)]
pub struct Answer {
    pub state: State,
    pub detail: String,
    /// The last that the library printed, if it went on to answer.
    pub message: String,
    /// The same for every name of one library, if it loads.
    pub resolved: Option<String>,
    pub platforms: Vec<ReportedPlatform>,
    /// If it has AMD's runtime, and we could steer that.
    pub amd_runtime: Option<AmdStart>,
    /// If the library is a loader.
    pub loader: Option<Loader>,
    /// If it is CUDA's driver.
    pub cuda: Option<Vec<CudaGpu>>,
    /// If it is or has AMD's ROCR: whether that has per-node overrides.
    pub has_node_overrides: Option<bool>,
    /// If it is ROCR, and was to be started.
    pub agents: Option<Vec<PciAddress>>,
    /// If it was to be started as an API.
    pub seen: Vec<SeenDevice>,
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

impl Answer {
    pub fn failed(state: State, detail: &str) -> Self {
        Self { state, detail: shortened(detail, 400), ..Self::default() }
    }

    pub fn device_count(&self) -> usize {
        let of_platforms: usize =
            self.platforms.iter().map(|platform| platform.devices.len()).sum();
        of_platforms + self.seen.iter().filter(|device| device.is_gpu).count()
    }
}

// One library, and what came of starting it. This is a `[[setup.icd]]` of a machine file, so a
// field may be added but never renamed.

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Entry {
    pub file: Option<String>,
    pub form: IcdForm,
    /// As the file names it.
    pub library: String,
    /// The same for every name of one library, if it loads.
    pub resolved: Option<String>,
    /// Only clsteer reads it.
    pub exclusive: bool,
    /// An exclusive installation has set aside a file of this name, and here it is again.
    pub put_back: bool,
    pub state: State,
    pub detail: String,
    /// How many devices it shows.
    pub devices: usize,
    /// The last that it printed, if it did start.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// A directory that has the file which the dynamic linker did not find.
    pub found_in: Option<String>,
    /// The library is no OpenCL driver, but the runtime of this API.
    #[serde(skip)]
    pub api: Option<Api>,
}

impl Entry {
    /// With no `answer`, the library was not tried.
    pub fn new(found: &Registration, exclusive: bool, answer: Option<&Answer>) -> Self {
        let mut entry = Self { exclusive, state: State::Skipped, ..Self::default() };
        if let Some(file) = &found.file {
            entry.file = Some(file.display().to_string());
            entry.put_back = fs::is_there(&sources::name_for(file));
        }
        match &found.content {
            Ok(content) => {
                entry.library = content.library.display().to_string();
                entry.form = content.form;
            }
            Err(error) => (entry.state, entry.detail) = (State::Unreadable, error.to_string()),
        }
        if let Some(answer) = answer {
            entry.state = answer.state;
            entry.detail = answer.detail.clone();
            entry.resolved = answer.resolved.clone();
            entry.devices = answer.device_count();
            entry.message = answer.message.clone();
        }
        entry
    }

    /// The last start of an API other than OpenCL, which trials are to improve on.
    pub fn of_api(observation: &Observation) -> Option<Self> {
        let outcome = observation.under_run.as_ref().unwrap_or(observation.settled());
        Some(Self {
            api: Some(observation.api).filter(|&api| api != Api::OpenCl)?.into(),
            library: observation.library.clone()?,
            state: outcome.state,
            detail: outcome.detail.clone(),
            devices: outcome.gpus().count(),
            message: outcome.message.clone(),
            ..Self::default()
        })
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
        self.api.map_or_else(|| Driver::of_library(&self.library).name(), |api| api.to_string())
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
