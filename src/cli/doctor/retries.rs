//! Starts a driver or an API that fails, or shows too few GPUs, again and again to find what brings
//! them back.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;
use std::time::Instant;

use clsteer::config::{
    Api, Driver, Family, IsaRule, IsaTarget, Located, Origin, Overrides, Rules, Selector,
};
use clsteer::gpu::{Access, Gpu, Isa, PciAddress, Vendor};
use clsteer::opencl::View;
use clsteer::policy::{Machine, amd, intel, nvidia};
use clsteer::sys::Env;
use serde::{Deserialize, Serialize};

use super::scan::{FullScan, Observation, Setup};
use crate::error::Result;
use crate::probe::prober::{ProbeResult, Prober, State};
use crate::sys::output::Progress;

const AT_ONCE: usize = 4;

struct Experiment<'a> {
    machine: &'a Machine,
    view: View,
    rules: &'a Rules,
    env: &'a Env,
    prober: Prober,
    start: Instant,
}

/// What one library is tried for.
struct Case<'a> {
    entry: &'a ProbeResult,
    /// The GPUs that it should show.
    wanted: Vec<&'a Gpu>,
    shown: Vec<PciAddress>,
    /// A trial lacks our layer and our lists, so it shows these whatever its tweaks are.
    hidden: &'a [PciAddress],
    /// It starts AMD's runtime.
    has_rocr: bool,
}

/// No trial starts after twice the time that one driver is given.
pub fn trials(
    FullScan { machine, platforms, .. }: &FullScan,
    setup: &Setup,
    rules: &Rules,
    env: &Env,
) -> Result<Vec<Trial>> {
    let (view, prober) = (View::new(machine, platforms, &Rules::default()), Prober::new(env)?);
    let experiment = Experiment { machine, view, rules, env, prober, start: Instant::now() };
    let (mut trials, mut libraries, mut has_cured_rocr) = (Vec::new(), BTreeSet::new(), false);
    for entry in &setup.entries {
        if rules.skips_library(&entry.library).is_none() && libraries.insert(&entry.library) {
            let case = experiment.case_of_driver(entry);
            trials.extend(experiment.on(&case)?);
            has_cured_rocr |=
                case.has_rocr && Trial::best(&trials, &entry.library, entry.devices).is_some();
        }
    }
    for observation in &setup.observations {
        let Some(entry) = observation.last_result() else { continue };
        // HIP would show the same cause, and its trials start from what `run` gives it.
        if observation.api != Api::Hip || (!has_cured_rocr && observation.under_run.is_some()) {
            trials.extend(experiment.on(&experiment.case_of_api(&entry, observation))?);
        }
    }
    Ok(trials)
}

impl Experiment<'_> {
    fn case_of_driver<'c>(&'c self, entry: &'c ProbeResult) -> Case<'c> {
        let driver = Driver::for_library(&entry.library);
        let of_rocm = self.view.devices.iter().filter(|device| device.driver.may_be_rocm());
        Case {
            entry,
            wanted: self.gpus_expected_of(&driver),
            shown: of_rocm.filter_map(|device| device.properties.address).collect(),
            hidden: &[],
            has_rocr: driver.may_be_rocm(),
        }
    }

    fn case_of_api<'c>(&'c self, entry: &'c ProbeResult, observation: &'c Observation) -> Case<'c> {
        let mut wanted: Vec<&Gpu> =
            observation.planned.iter().filter_map(|&gpu| self.machine.gpu_at(gpu)).collect();
        // Only HIP's trials get the rules' variables, and many a GPU has no driver for Vulkan.
        if observation.api != Api::Hip {
            wanted.truncate(1);
        }
        let shown = observation.under_run.as_ref().unwrap_or(observation.settled()).addresses();
        let (hidden, has_rocr) = (&observation.hidden, observation.api == Api::Hip);
        Case { entry, wanted, shown, hidden, has_rocr }
    }

    /// First each step is tried alone. Whenever a round finds better tweaks, the next one tries
    /// those with one left out, in case it is needless, and with a further step, if GPUs are still missing.
    fn on(&self, case @ Case { entry, wanted, .. }: &Case) -> Result<Vec<Trial>> {
        let has_started = matches!(entry.state, State::Works | State::NoPlatform);
        if !(entry.state.has_failed() || (has_started && entry.devices < wanted.len())) {
            return Ok(Vec::new());
        }

        let steps = self.steps(case);
        let (mut trials, mut best) = (Vec::<Trial>::new(), Tweaks::new());
        let mut untried: BTreeSet<Tweaks> = steps.iter().cloned().collect();
        while !untried.is_empty() {
            let batch: Vec<Tweaks> = (0..AT_ONCE).map_while(|_| untried.pop_first()).collect();
            if self.start.elapsed() > self.prober.timeout.saturating_mul(2) {
                break;
            }
            trials.extend(self.try_all(case, batch, trials.len())?);
            let Some(leader) = Trial::best(&trials, &entry.library, entry.devices) else {
                continue;
            };
            if untried.is_empty() && leader.tweaks != best {
                best = leader.tweaks.clone();
                untried.extend(best.iter().map(|tweak| &best - &Tweaks::from([tweak.clone()])));
                if leader.devices + skipped_count(&best) < wanted.len() {
                    untried.extend(steps.iter().map(|step| &best | step));
                }
                untried.retain(|tweaks| {
                    !tweaks.is_empty() && trials.iter().all(|trial| trial.tweaks != *tweaks)
                });
            }
        }
        Ok(trials)
    }

    /// Empty where a variable or a permission already explains what is missing.
    fn gpus_expected_of(&self, driver: &Driver) -> Vec<&Gpu> {
        let environment = &self.machine.environment;
        let ours = self.view.gpus.iter().filter(|gpu| gpu.is_available());
        let gpus: Vec<&Gpu> = match driver.family {
            _ if driver.may_be_rocm() => self.machine.expected_rocm_gpus(),
            Some(Family::Nvidia) if !environment.has(nvidia::CUDA_VISIBLE_DEVICES) => {
                ours.filter(|gpu| gpu.has_nvidia_driver()).collect()
            }
            Some(Family::Intel) if intel::mask(environment).is_none() => {
                ours.filter(|gpu| gpu.vendor() == Some(Vendor::Intel)).collect()
            }
            _ => Vec::new(),
        };
        if gpus.iter().any(|gpu| gpu.access == Some(Access::Denied)) { Vec::new() } else { gpus }
    }

    fn steps(&self, case @ Case { entry, .. }: &Case) -> Vec<Tweaks> {
        let unset = |name: &str| Tweak::Unset(name.to_owned());
        let has_crashed = matches!(entry.state, State::Crashes | State::Hangs);
        let grant = self.view.allocation.iter().flat_map(|grant| &grant.env);
        let mut names = of_library(entry.api, &entry.library, self.env);
        // A list of GPUs hides some on purpose, and a grant is never ours to leave.
        let is_misread = has_crashed || (entry.api.is_some() && entry.devices == 0);
        names.retain(|name| is_misread || !LISTS.contains(name));
        names.retain(|name| grant.clone().all(|granted| granted != name));

        let mut steps = vec![names.iter().map(|name| unset(name)).collect()];
        names.extend(OF_LINKER.into_iter().filter(|name| self.env.raw(name).is_some()));
        steps.extend(names.iter().map(|name| Tweaks::from([unset(name)])));
        if case.has_rocr && entry.state != State::DoesNotLoad && !self.rules.is_disabled {
            if entry.devices == 0 {
                steps.extend(self.skips());
            }
            steps.extend(self.overrides(case));
        }
        steps.retain(|tweaks| !tweaks.is_empty());
        steps
    }

    /// Each GPU, each model, and all but one. Even a GPU that a variable hides is started.
    fn skips(&self) -> Vec<Tweaks> {
        const MAX_ONE_BY_ONE: usize = 16;
        let gpus = amd::numbered(&self.view.gpus);
        let mut by_model: BTreeMap<_, Tweaks> = BTreeMap::new();
        for gpu in &gpus {
            by_model.entry(gpu.pci_id).or_default().insert(Tweak::Skip(gpu.address));
        }
        let all: Tweaks = by_model.values().flatten().cloned().collect();
        let mut skips: Vec<Tweaks> = by_model.into_values().collect();
        for tweak in all.iter().take(MAX_ONE_BY_ONE) {
            let one = Tweaks::from([tweak.clone()]);
            skips.extend([&all - &one, one]);
        }
        skips.retain(|tweaks| tweaks.len() < all.len());
        skips
    }

    /// For each model that the driver does not show, an ISA that every runtime knows. If a rule has
    /// given it another, also its own.
    fn overrides(&self, Case { wanted, shown, .. }: &Case) -> Vec<Tweaks> {
        if matches!(self.rules.overrides, Some(Overrides::Keep)) {
            return Vec::new();
        }
        let mut by_model: BTreeMap<_, Tweaks> = BTreeMap::new();
        for gpu in wanted.iter().filter(|gpu| !shown.contains(&gpu.address)) {
            let Some(own) = gpu.isa else { continue };
            let change = self.machine.amd_runtime.isa_at(gpu.address);
            let has_another = change.is_some_and(|change| change.given.is_some());
            for isa in own.fallback().into_iter().chain(has_another.then_some(own)) {
                let tweak = Tweak::Override { gpu: gpu.address, isa };
                by_model.entry((gpu.pci_id, isa)).or_default().insert(tweak);
            }
        }
        by_model.into_values().collect()
    }

    fn try_one(&self, Case { entry, hidden, .. }: &Case, tweaks: Tweaks) -> Result<Trial> {
        let (mut rules, mut env) = (self.rules.clone(), self.env.clone());
        tweaks.iter().for_each(|tweak| tweak.apply(&mut rules, &mut env));
        let (prober, library) = (self.prober.with(env), Path::new(&entry.library));
        let mut answer = match entry.api {
            None => prober.steered(&rules).together(&[library]),
            Some(Api::Hip) => prober.hip_under_run(library, self.machine, &rules),
            Some(api) => prober.start_api(api, library),
        }?;
        answer.seen.retain(|device| device.address.is_none_or(|gpu| !hidden.contains(&gpu)));
        let (state, devices) = (answer.state, answer.device_count());
        Ok(Trial { library: entry.library.clone(), state, devices, tweaks })
    }

    fn try_all(&self, case: &Case, batch: Vec<Tweaks>, done: usize) -> Result<Vec<Trial>> {
        let first: Vec<String> = batch[0].iter().map(Tweak::to_string).collect();
        let _progress = Progress::show(&format!(
            "Trial {}: {} {}",
            done + 1,
            case.entry.name(),
            first.join(" and ")
        ));
        std::thread::scope(|scope| {
            let running: Vec<_> = batch
                .into_iter()
                .map(|tweaks| scope.spawn(|| self.try_one(case, tweaks)))
                .collect();
            running.into_iter().map(|thread| thread.join().expect("a trial panicked")).collect()
        })
    }
}

fn skipped_count(tweaks: &Tweaks) -> usize {
    tweaks.iter().filter(|tweak| matches!(tweak, Tweak::Skip(_))).count()
}

// One more start of a driver, with something changed. This is a `[[setup.trial]]` of a machine
// file, so a field may be added but never renamed.

/// The simplest comes first.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tweak {
    Unset(String),
    Skip(PciAddress),
    Override { gpu: PciAddress, isa: Isa },
}

pub type Tweaks = BTreeSet<Tweak>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Trial {
    pub library: String,
    pub state: State,
    /// How many devices the driver showed.
    pub devices: usize,
    pub tweaks: Tweaks,
}

impl Trial {
    /// The one that brought the most devices back, with the fewest and simplest tweaks.
    pub fn best<'t>(trials: &'t [Self], library: &str, devices_before: usize) -> Option<&'t Self> {
        let helped = |trial: &&Self| trial.library == library && trial.devices > devices_before;
        let effort = |trial: &&'t Self| (Reverse(trial.devices), trial.tweaks.len(), &trial.tweaks);
        trials.iter().filter(helped).min_by_key(effort)
    }
}

impl Tweak {
    pub fn apply(&self, rules: &mut Rules, env: &mut Env) {
        let origin = Origin::Named("a trial");
        match *self {
            Self::Unset(ref name) => env.remove(name),
            Self::Skip(gpu) => rules.skip_gpus.push(Located { value: Selector::at(gpu), origin }),
            Self::Override { gpu, isa } => {
                let value = IsaRule { gpus: Selector::at(gpu), target: IsaTarget::Isa(isa) };
                let all = [&[Located { value, origin }], rules.isa_rules()].concat();
                rules.overrides = Some(Overrides::Rules(all));
            }
        }
    }
}

impl fmt::Display for Tweak {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unset(name) => write!(f, "without {name}"),
            Self::Skip(gpu) => write!(f, "with {gpu} skipped"),
            Self::Override { gpu, isa } => write!(f, "with {gpu} as {isa}"),
        }
    }
}

// The variables that can spoil a driver's start.

/// These can bring a wrong library into any driver.
pub const OF_LINKER: [&str; 2] = ["LD_LIBRARY_PATH", "LD_PRELOAD"];
/// Each chooses among a vendor's GPUs.
pub const LISTS: [&str; 5] = [
    amd::ROCR_VISIBLE_DEVICES,
    amd::HIP_VISIBLE_DEVICES,
    amd::GPU_DEVICE_ORDINAL,
    nvidia::CUDA_VISIBLE_DEVICES,
    intel::ZE_AFFINITY_MASK,
];

/// How the names start that Vulkan's loader and drivers read.
const OF_VULKAN: [&str; 6] = ["VK_", "__VK_", "MESA_", "RADV_", "AMD_VULKAN", "DISABLE_LAYER_"];

/// How the names of a driver's own variables start.
fn starts(family: Family) -> &'static [&'static str] {
    match family {
        Family::Amd | Family::Rocm | Family::AmdgpuPro => &["HSA", "ROC", "GPU_", "AMD_", "HIP_"],
        Family::Nvidia => &["CUDA_"],
        Family::Intel => &["ZE_", "NEO", "IGC_"],
        Family::Rusticl | Family::Clover => &["RUSTICL_", "MESA_", "CLOVER_", "AMD_DEBUG"],
        Family::Pocl => &["POCL_"],
        Family::Arm | Family::Oclgrind => &[],
    }
}

fn has_start(name: &str, starts: &[&str]) -> bool {
    starts.iter().any(|start| name.starts_with(start))
}

/// The names of those that are set.
pub fn of_library<'v>(api: Option<Api>, library: &str, env: &'v Env) -> Vec<&'v str> {
    let starts = match api {
        Some(Api::Hip) => starts(Family::Rocm),
        Some(Api::Cuda) => starts(Family::Nvidia),
        Some(_) => &OF_VULKAN,
        None => Driver::for_library(library).family.map_or(&[][..], starts),
    };
    env.untrusted().map(|(name, _)| name).filter(|name| has_start(name, starts)).collect()
}

/// Whether a driver, a loader or clsteer reads it.
pub fn concerns_gpus(name: &str) -> bool {
    Family::ALL.into_iter().any(|family| has_start(name, starts(family)))
        || has_start(name, &OF_VULKAN)
        || has_start(name, &["OCL_ICD_", "OPENCL_", "CLSTEER_"])
}
