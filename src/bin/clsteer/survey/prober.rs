//! Opens drivers in child processes with a time limit, so that none can take the command down.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use clsteer::config::{Api, Overrides, Rules};
use clsteer::host::Variables;
use clsteer::host::text::shortened;
use clsteer::inventory::PciAddress;
use clsteer::opencl::loader::Loader;
use clsteer::plan::cuda::CudaGpu;
use clsteer::plan::exported::{self, Route};
use clsteer::plan::{Machine, Plan, drivers_variables};

use super::answer::{Answer, State};
use super::entry::Entry;
use super::privileges;
use super::setup::Conflict;
use crate::arguments;
use crate::failure::{Failure, Result};
use crate::system::{files, processes};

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
    variables: Variables,
}

struct Running {
    child: Child,
    answer: File,
    messages: File,
    start: Instant,
}

impl Prober {
    pub fn new(variables: &Variables) -> Result<Self> {
        let wrong = |error| Failure::usage(format!("CLSTEER_PROBE_TIMEOUT: {error}"));
        let limit = match variables.text("CLSTEER_PROBE_TIMEOUT") {
            Some(text) => arguments::seconds(&text).map_err(wrong)?,
            None => DEFAULT_LIMIT,
        };
        Ok(Self { limit, flags: Vec::new(), variables: variables.clone() })
    }

    /// One like it, whose children have these variables and are not steered.
    pub fn with(&self, variables: Variables) -> Self {
        Self { limit: self.limit, flags: Vec::new(), variables }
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
        let machine =
            &Machine { environment: drivers_variables(&self.variables), ..machine.clone() };
        let changes = Plan::new(machine, rules, None).variables(machine, &[Api::Hip].into());
        let changes = exported::recorded(changes, Route::Job, &self.variables, None);
        self.with(self.variables.with(&changes)).steered(rules).start_api(Api::Hip, library)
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
        let (answer, messages) = (files::in_memory()?, files::in_memory()?);
        // We may have become a service's user, who cannot reach this command by its path.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("clsteer");
        command.arg("__probe").args(&self.flags).arg("--").args(libraries);
        command.env_clear().envs(self.variables.untrusted());
        let loads_drivers = self.flags.contains(&format!("--api={}", Api::OpenCl.name()));
        privileges::restrict(&mut command, libraries, loads_drivers, &self.variables);
        command.stdin(Stdio::null()).stdout(answer.try_clone()?).stderr(messages.try_clone()?);
        Ok(Running { child: command.spawn()?, answer, messages, start: Instant::now() })
    }

    fn finish(&self, mut running: Running) -> io::Result<Answer> {
        let left = self.limit.saturating_sub(running.start.elapsed());
        let status = processes::wait_at_most(&mut running.child, left)?;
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
