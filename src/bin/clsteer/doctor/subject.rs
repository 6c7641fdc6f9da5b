//! What the checks look at.

use std::collections::BTreeSet;
use std::rc::Rc;

use clsteer::config::{Api, Driver, Facts, Origin, Rules};
use clsteer::host::Variables;
use clsteer::inventory::{Gpu, Kind, PciAddress};
use clsteer::opencl::model::{PlatformClaims, View};
use clsteer::opencl::registration::SYSTEM_VENDORS;
use clsteer::plan::Machine;
use clsteer::plan::exported::{self, Route};
use clsteer::plan::login::{Login, NoMask};

use super::finding::Finding;
use super::launched::Launchers;
use crate::service::drop_in;
use crate::survey::launchers::Launcher;
use crate::survey::{Entry, Host, Observation, Setup, State, Survey, assignments};
use crate::system::shell::quote;

pub struct Subject<'a> {
    pub machine: &'a Machine,
    pub platforms: &'a [PlatformClaims],
    pub setup: Option<&'a Setup>,
    pub rules: &'a Rules,
    pub apps: Vec<AppRules>,
    /// The user's variables with our exports still in them. A report has none.
    pub shell: Option<&'a Variables>,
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
    pub variables: Rc<Variables>,
    /// No program has its name, but one has this.
    pub similar_program: Option<String>,
}

impl<'a> Subject<'a> {
    pub fn new(
        survey: &'a Survey,
        rules: &'a Rules,
        apps: Vec<AppRules>,
        shell: Option<&'a Variables>,
        callers: &Variables,
    ) -> Self {
        let Survey { machine, platforms, setup, .. } = survey;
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

    pub fn facts_of(&self, gpu: &Gpu) -> Facts {
        self.machine.facts_of(gpu)
    }

    pub fn entries(&self) -> &'a [Entry] {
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
        let has_opencl_gpu = self.unsteered.devices.iter().any(|device| device.facts.kind.is_gpu());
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
        exported::route_of(name, &self.machine.environment) == Some(Route::Job)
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
        let registered = self.entries().iter().map(|entry| Driver::of_library(&entry.library));
        let working = self.platforms.iter().map(|platform| platform.driver());
        registered.chain(working).any(|driver| is_wanted(&driver))
    }

    /// The GPUs that these drivers show.
    pub fn gpus_of(&self, is_wanted: impl Fn(&Driver) -> bool) -> BTreeSet<PciAddress> {
        let devices = self.unsteered.devices.iter().filter(|device| is_wanted(&device.driver));
        devices.filter_map(|device| device.facts.address).collect()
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
        if self.unsteered.grant.as_ref().is_some_and(|grant| grant.variables.contains(&name)) {
            return finding.say(format!(
                "{name} is this job's grant, so leave it. Ask the scheduler for a GPU, as with \
                 --gres=gpu:1."
            ));
        }
        self.advise_changing(finding, name, &format!("unset {}", quote(name)))
    }

    /// The files and lines that set a variable.
    pub fn places_of(&self, name: &str) -> Option<String> {
        assignments::places(&self.host()?.assignments, name)
    }

    /// Adds the files that set a variable, and the command that changes it in this shell. No shell
    /// reaches a service, so that gets its restart.
    pub fn advise_changing(&self, mut finding: Finding, name: &str, command: &str) -> Finding {
        finding.blamed.push(name.to_owned());
        let is_removal = command.starts_with("unset");
        let verb = if is_removal { "Remove" } else { "Change" };
        if let Some((service, (unit, manager))) = self.service.and_then(|it| Some((it, it.unit()?)))
        {
            let setting = service.variables.iter().find(|setting| setting.name == name);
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
    const MOST_SHOWN: usize = 3;
    let mut names: Vec<String> = gpus.iter().take(MOST_SHOWN).map(|gpu| describe(gpu)).collect();
    if gpus.len() > MOST_SHOWN {
        names.push(format!("{} more", gpus.len() - MOST_SHOWN));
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
