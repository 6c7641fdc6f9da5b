//! What the checks look at, with the queries and the advice that several of them share.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::path::Path;

use crate::config::{Api, ConfigLayer, Driver, Origin, Properties, Rules};
use crate::gpu::{Gpu, Kind, PciAddress};
use crate::opencl::View;
use crate::opencl::vendors::SYSTEM_VENDORS;
use crate::policy::Machine;
use crate::policy::env_journal::{self, SetBy};
use crate::policy::login::{Login, NoMask};
use crate::sys::Env;

use super::finding::Finding;
use super::inspection::Inspection;
use super::observe::Observation;
use super::retries::Retry;
use super::scan::{FullScan, Host, Setup};
use crate::cli::flatpak::status::FlatpakStatus;
use crate::cli::probe::prober::{ProbeResult, State};
use crate::cli::probe::resolved::Resolved;
use crate::cli::probe::shell_files;
use crate::cli::sys::output::quote;
use crate::cli::systemd::drop_in;
use crate::cli::systemd::launcher::{Launcher, LauncherKind};

/// A machine under some rules, with all else that `doctor` has gathered. It is plain data, and
/// dereferences to the [`Resolved`].
pub struct Subject {
    resolved: Resolved,
    /// A machine file written by hand may lack this.
    pub setup: Option<Setup>,
    /// What OpenCL would get with no rules, so with the devices of skipped drivers too.
    pub unsteered: View,
    /// The user's environment with clsteer's exports still in it. A report has none.
    pub shell: Option<Env>,
    pub apps: Vec<AppRules>,
    /// Some programs whose `[[app]]` block has a pin, each with all the rules that it gets.
    pub pinned_apps: Vec<(String, Rules)>,
    pub launchers: Vec<LauncherRules>,
    /// The rules in the invoker's config files. They are read only if there are launchers.
    pub invokers_rules: Rules,
    /// The environment is that of the only launcher, a service, and not a shell's.
    pub is_service: bool,
    /// What we know of the program that `--pid` or `--service` names.
    pub inspection: Option<Inspection>,
    /// The APIs whose results a report took under other rules, and that are therefore ignored.
    pub left_out: Vec<Api>,
}

/// One `[[app]]` block.
pub struct AppRules {
    pub name: String,
    /// What the block alone says.
    pub own: Rules,
    /// If no program has its name, one with a similar name.
    pub similar_program: Option<String>,
}

/// A service, menu entry or Flatpak, with its rules.
pub struct LauncherRules {
    pub launcher: Launcher,
    /// The rules that it has, or would have with our drop-in.
    pub rules: Rules,
    /// An `[[app]]` block matches it.
    pub has_block: bool,
}

impl Deref for Subject {
    type Target = Resolved;

    fn deref(&self) -> &Resolved {
        &self.resolved
    }
}

impl Subject {
    /// A subject with no shell, apps or launchers.
    pub fn new(scan: FullScan, rules: &Rules) -> Self {
        Self {
            resolved: Resolved::new(&scan, rules),
            unsteered: View::new(&scan.machine, &scan.platforms, &Rules::default()),
            setup: scan.setup,
            shell: None,
            apps: Vec::new(),
            pinned_apps: Vec::new(),
            launchers: Vec::new(),
            invokers_rules: Rules::default(),
            is_service: false,
            inspection: None,
            left_out: Vec::new(),
        }
    }

    /// Adds rules as if they had been saved in this file. What the APIs got stays as it was.
    pub fn assume_rules(&mut self, path: &Path, layer: &ConfigLayer) {
        let reads_it = |it: &&mut LauncherRules| {
            path.starts_with("/etc/clsteer") || it.launcher.kind != LauncherKind::Service
        };
        let launchers = self.launchers.iter_mut().filter(reads_it).map(|it| &mut it.rules);
        for rules in launchers.chain([&mut self.resolved.rules, &mut self.invokers_rules]) {
            let old = std::mem::replace(&mut rules.merged, layer.clone());
            rules.add_lower(old);
        }
    }

    pub fn machine(&self) -> &Machine {
        &self.scan.machine
    }

    /// The drivers' environment variables as the user has set them, without clsteer's exports.
    pub fn env(&self) -> &Env {
        &self.machine().environment
    }

    /// The environment with clsteer's exports, where we know it.
    pub fn shell_env(&self) -> &Env {
        self.shell.as_ref().unwrap_or(self.env())
    }

    pub fn setup(&self) -> Option<&Setup> {
        self.setup.as_ref()
    }

    pub fn host(&self) -> Option<&Host> {
        Some(&self.setup()?.host)
    }

    pub fn flatpaks(&self) -> Option<&FlatpakStatus> {
        self.setup()?.flatpak.as_ref()
    }

    /// The service whose environment this is.
    pub fn service(&self) -> Option<&Launcher> {
        self.launchers.first().filter(|_| self.is_service).map(|it| &it.launcher)
    }

    /// Each registered OpenCL library, with what came of loading it.
    pub fn icds(&self) -> &[ProbeResult] {
        self.setup().map_or(&[], |setup| &setup.entries)
    }

    pub fn observations(&self) -> &[Observation] {
        self.setup().map_or(&[], |setup| &setup.observations)
    }

    pub fn observation(&self, api: Api) -> Option<&Observation> {
        self.observations().iter().find(|observation| observation.api == api)
    }

    /// The retry that improved most on this start of a library, if any did.
    pub fn best_retry(&self, first: &ProbeResult) -> Option<&Retry> {
        Retry::best(&self.setup()?.retries, first)
    }

    /// A machine file that does not say counts as installed.
    pub fn is_installed(&self) -> bool {
        self.setup().is_none_or(|setup| setup.installed)
    }

    /// Whether clsteer is installed, but not in the system. `--fix` then does not install it there.
    pub fn is_installed_only_in_prefix(&self) -> bool {
        let ours = self.icds().iter().filter(|icd| icd.state == State::Clsteer);
        let mut files = ours.filter_map(|icd| icd.file.as_ref());
        self.is_installed() && !files.any(|file| file.starts_with(SYSTEM_VENDORS))
    }

    /// Whether the files that export the rules at login are installed.
    pub fn has_login_files(&self) -> bool {
        self.setup().is_some_and(|setup| setup.installation.logins == Some(true))
    }

    pub fn steers_logins(&self) -> bool {
        self.is_installed() && self.has_login_files()
    }

    pub fn has_vulkan_layer(&self) -> bool {
        self.setup().is_some_and(|setup| setup.installation.vulkan_layer == Some(true))
    }

    /// Whether the ICD loader starts ROCr before it loads clsteer, which then cannot hook it.
    pub fn rocr_starts_first(&self) -> bool {
        self.setup().is_some_and(|setup| setup.rocr_starts_first)
    }

    /// Whether the library of HIP, CUDA or Vulkan is installed.
    pub fn has_api(&self, api: Api) -> bool {
        self.setup().is_some_and(|setup| setup.other_apis.contains(&api))
    }

    /// Whether such an OpenCL driver is registered, be it working or not.
    pub fn has_driver(&self, is_wanted: impl Fn(&Driver) -> bool) -> bool {
        let icds = self.icds().iter().filter(|icd| icd.state != State::OtherClass);
        let registered = icds.map(|icd| Driver::for_library(&icd.library));
        let working = self.scan.platforms.iter().map(|platform| platform.driver());
        registered.chain(working).any(|driver| is_wanted(&driver))
    }

    /// Whether any OpenCL driver shows a GPU, whatever the rules say.
    pub fn has_opencl_gpu(&self) -> bool {
        self.unsteered.devices.iter().any(|device| device.properties.kind.is_gpu())
    }

    /// Whether OpenCL has no device at all, while the rules leave another API a GPU.
    pub fn computes_without_opencl(&self) -> bool {
        let has_gpu = |api| self.observation(api).is_some_and(|it| !it.expected.is_empty());
        self.unsteered.devices.is_empty()
            && (has_gpu(Api::Hip) || has_gpu(Api::Cuda) || self.has_vulkan_gpu())
    }

    pub fn has_vulkan_gpu(&self) -> bool {
        self.observation(Api::Vulkan).is_some_and(|vulkan| vulkan.settled().has_gpu())
    }

    /// Whether a fault in this API matters. A HIP that is not installed matters only if a program's
    /// own copy is the sole way to use an AMD GPU, and that is not just an iGPU beside a CUDA card.
    pub fn is_in_use(&self, observation: &Observation) -> bool {
        let mut amd_gpus = self.view.gpus.iter().filter(|gpu| gpu.kfd_node.is_some());
        let is_for_cuda = self.observation(Api::Cuda).is_some()
            && amd_gpus.all(|gpu| gpu.kind == Kind::Integrated);
        !observation.is_predicted()
            || !(self.has_opencl_gpu() || is_for_cuda || self.has_driver(Driver::is_amd))
    }

    /// Why a login would export no visibility mask for HIP under these rules. A service has no login.
    pub fn no_hip_mask(&self, rules: &Rules) -> Option<NoMask> {
        let is_submit_host = self.host().is_some_and(|host| host.is_submit_host);
        Login::new(self.machine(), rules, is_submit_host).no_hip_mask.filter(|_| !self.is_service)
    }

    /// Whether `clsteer run` has set this environment variable, to keep a job to its GPUs.
    pub fn is_set_by_run(&self, name: &str) -> bool {
        env_journal::set_by(name, self.env()) == Some(SetBy::Job)
    }

    /// Whether this environment variable holds the job's allocation.
    pub fn is_set_by_scheduler(&self, name: &str) -> bool {
        self.unsteered.allocation.as_ref().is_some_and(|it| it.env.contains(&name))
    }

    /// The lines of start-up files that set an environment variable.
    pub fn where_set(&self, name: &str) -> Option<String> {
        shell_files::places(&self.host()?.assignments, name)
    }

    pub fn properties(&self, gpu: &Gpu) -> Properties {
        self.machine().properties_of(gpu)
    }

    /// Whether `skip-gpus` names this GPU.
    pub fn skips(&self, gpu: &Gpu) -> bool {
        self.rules.skips_gpu(&self.properties(gpu)).is_some()
    }

    pub fn gpus_shown_by(&self, is_wanted: impl Fn(&Driver) -> bool) -> BTreeSet<PciAddress> {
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
    pub fn advise_editing_rule(&self, finding: Finding, origin: &Origin) -> Finding {
        match origin {
            Origin::Named(variable) => self.advise_unsetting(finding, variable),
            Origin::File(path) => finding.suggest(format!("ls -l {}", quote(&**path))),
            Origin::Line(path, line) => {
                finding.suggest(format!("\"${{EDITOR:-nano}}\" +{line} {}", quote(&**path)))
            }
        }
    }

    /// Adds how to remove an environment variable. No advice may lead a job out of its allocation.
    pub fn advise_unsetting(&self, finding: Finding, name: &str) -> Finding {
        if self.is_set_by_scheduler(name) {
            return finding.say(format!(
                "{name} is this job's allocation, so leave it. Ask the scheduler for a GPU, as with \
                 --gres=gpu:1."
            ));
        }
        self.advise_changing(finding, name, &format!("unset {}", quote(name)))
    }

    /// Adds the files that set an environment variable, and the `command` that changes it in this
    /// shell. For a service it adds the restart in place of that.
    pub fn advise_changing(&self, finding: Finding, name: &str, command: &str) -> Finding {
        let finding = finding.about_env_var(name);
        let is_removal = command.starts_with("unset");
        let verb = if is_removal { "Remove" } else { "Change" };
        if let Some((service, (unit, manager))) =
            self.service().and_then(|it| Some((it, it.unit()?)))
        {
            let setting = service.env.iter().find(|setting| setting.name == name);
            let place = setting.map_or(unit.to_string(), |setting| setting.place());
            let how = if is_removal { String::new() } else { format!(", as `{command}` would") };
            return finding
                .say(format!("{verb} {name} in {place}{how}. Then:"))
                .suggest(drop_in::restart_command(&unit, manager));
        }
        match self.where_set(name) {
            Some(places) => finding
                .say(format!("{verb} {name} in {places}, and log in again. For this shell:"))
                .suggest(command),
            None => finding.suggest(command),
        }
    }
}

/// Names a GPU by its model and its address: `AMD Radeon RX 7900 XTX (03:00.0)`.
pub fn describe(gpu: &Gpu) -> String {
    let model = gpu.model.clone().or(gpu.pci_id.map(|id| format!("GPU {id}")));
    let address = gpu.address.to_string();
    format!("{} ({})", model.as_deref().unwrap_or("GPU"), address.trim_start_matches("0000:"))
}

/// Names the first few GPUs, and counts the rest.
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
