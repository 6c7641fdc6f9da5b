//! Starts a driver or an API again if it failed or showed too few GPUs, to find a workaround.
//!
//! There are three kinds of retries: without its environment variables, with each model of AMD's
//! GPUs skipped, and with a fallback ISA. They are not combined. Where two things are wrong, the
//! next run of `doctor` finds the second.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;
use std::time::Instant;

use crate::config::{
    Api, Driver, Family, IsaRule, IsaTarget, Located, Origin, Overrides, Rules, Selector,
};
use crate::gpu::{Access, Gpu, Isa, PciAddress, Vendor};
use crate::opencl::View;
use crate::policy::{Machine, amd, intel, nvidia};
use crate::sys::Env;
use serde::{Deserialize, Serialize};

use super::env_vars;
use super::observe::Observation;
use super::scan::{FullScan, Setup};
use crate::cli::error::Result;
use crate::cli::probe::prober::{ProbeResult, Prober, State};
use crate::cli::sys::output::Progress;

const MAX_PARALLEL: usize = 4;

/// One more start of a library. This is a `[[setup.trial]]` of a machine file, so a key may be
/// added but never renamed.
#[derive(Serialize, Deserialize)]
pub struct Retry {
    /// Only its library, state and number of devices are kept.
    #[serde(flatten)]
    pub result: ProbeResult,
    #[serde(rename = "tweaks")]
    pub workarounds: Workarounds,
}

/// One thing that a retry changes. The simplest sorts first.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Workaround {
    Unset(String),
    Skip(PciAddress),
    Override { gpu: PciAddress, isa: Isa },
}

pub type Workarounds = BTreeSet<Workaround>;

struct Retrier<'a> {
    machine: &'a Machine,
    unsteered: View,
    rules: &'a Rules,
    env: &'a Env,
    prober: Prober,
    start: Instant,
}

/// A library, with what its first start gave and what it should give.
struct Case<'a> {
    first: &'a ProbeResult,
    wanted: Vec<&'a Gpu>,
    shown: Vec<PciAddress>,
    /// The GPUs not to count. A retry lacks our layer and our masks, so it shows them in any case.
    hidden: &'a [PciAddress],
    starts_rocr: bool,
}

/// Retries each driver and API that needs it. None starts after twice the timeout of one probe.
pub fn retry_all(scan: &FullScan, setup: &Setup, rules: &Rules, env: &Env) -> Result<Vec<Retry>> {
    let machine = &scan.machine;
    let unsteered = View::new(machine, &scan.platforms, &Rules::default());
    let (prober, start) = (Prober::new(env)?, Instant::now());
    let retrier = Retrier { machine, unsteered, rules, env, prober, start };
    let (mut retries, mut libraries, mut has_helped_rocr) = (Vec::new(), BTreeSet::new(), false);
    for icd in &setup.entries {
        if rules.skips_library(&icd.library).is_none() && libraries.insert(&icd.library) {
            let case = retrier.driver_case(icd);
            retries.extend(retrier.retry(&case)?);
            has_helped_rocr |= case.starts_rocr && Retry::best(&retries, icd).is_some();
        }
    }
    for observation in &setup.observations {
        let Some(last) = observation.last_result() else { continue };
        // HIP would show the same cause as AMD's OpenCL, and its retries start as under `run`.
        if observation.api != Api::Hip || (!has_helped_rocr && observation.under_run.is_some()) {
            retries.extend(retrier.retry(&retrier.api_case(&last, observation))?);
        }
    }
    Ok(retries)
}

impl Retry {
    /// The retry that gained the most devices over `first`, with the fewest and simplest workarounds.
    pub fn best<'r>(retries: &'r [Self], first: &ProbeResult) -> Option<&'r Self> {
        let has_helped = |retry: &&Self| {
            retry.result.library == first.library && retry.result.devices > first.device_count()
        };
        let effort = |retry: &&'r Self| {
            (Reverse(retry.result.devices), retry.workarounds.len(), &retry.workarounds)
        };
        retries.iter().filter(has_helped).min_by_key(effort)
    }
}

impl Retrier<'_> {
    fn retry(&self, case @ Case { first, wanted, .. }: &Case) -> Result<Vec<Retry>> {
        let has_started = matches!(first.state, State::Works | State::NoPlatform);
        if !(first.state.has_failed() || (has_started && first.device_count() < wanted.len())) {
            return Ok(Vec::new());
        }
        let mut all = BTreeSet::from_iter(self.without_env_vars(first));
        if case.starts_rocr && first.state != State::DoesNotLoad && !self.rules.is_disabled {
            if first.device_count() == 0 {
                all.extend(self.skipping_each_model());
            }
            all.extend(self.with_fallback_isas(case));
        }
        all.remove(&Workarounds::new());

        let mut retries = Vec::new();
        for batch in Vec::from_iter(all).chunks(MAX_PARALLEL) {
            if self.start.elapsed() > self.prober.timeout.saturating_mul(2) {
                break;
            }
            let how = Vec::from_iter(batch[0].iter().map(Workaround::to_string)).join(" and ");
            let _progress = Progress::show(&format!("Retrying {} {how}", first.name()));
            let ended: Vec<_> = std::thread::scope(|scope| {
                let start = |workarounds| scope.spawn(move || self.start_with(workarounds, case));
                let running: Vec<_> = batch.iter().map(start).collect();
                running.into_iter().map(|thread| thread.join().expect("a retry panicked")).collect()
            });
            retries.extend(ended.into_iter().collect::<Result<Vec<_>>>()?);
        }
        Ok(retries)
    }

    /// Without all of the library's own environment variables, and without each of those and of the
    /// dynamic linker's alone.
    fn without_env_vars(&self, first: &ProbeResult) -> Vec<Workarounds> {
        let mut names = env_vars::read_by(first.api, &first.library, self.env);
        // A visibility mask hides GPUs on purpose, unless the runtime chokes on it. And no job may
        // leave its allocation.
        let may_be_malformed = matches!(first.state, State::Crashes | State::Hangs)
            || (first.api.is_some() && first.device_count() == 0);
        names.retain(|name| may_be_malformed || !env_vars::MASKS.contains(name));
        names.retain(|name| self.unsteered.allocation.iter().all(|it| !it.env.contains(name)));

        let unset = |name: &&str| Workaround::Unset((*name).to_owned());
        let all: Workarounds = names.iter().map(unset).collect();
        names.extend(env_vars::LINKER.into_iter().filter(|name| self.env.raw(name).is_some()));
        names.iter().map(|name| [unset(name)].into()).chain([all]).collect()
    }

    /// ROCr opens even a GPU that a mask hides, so every model counts.
    fn skipping_each_model(&self) -> Vec<Workarounds> {
        let mut by_model: BTreeMap<_, Workarounds> = BTreeMap::new();
        for gpu in amd::numbered(&self.unsteered.gpus) {
            by_model.entry(gpu.pci_id).or_default().insert(Workaround::Skip(gpu.address));
        }
        if by_model.len() < 2 { Vec::new() } else { by_model.into_values().collect() }
    }

    /// For each model that is missing, an ISA that every ROCr knows. If a rule has given it
    /// another, also its native one.
    fn with_fallback_isas(&self, Case { wanted, shown, .. }: &Case) -> Vec<Workarounds> {
        if matches!(self.rules.overrides, Some(Overrides::Keep)) {
            return Vec::new();
        }
        let mut by_model: BTreeMap<_, Workarounds> = BTreeMap::new();
        for gpu in wanted.iter().filter(|gpu| !shown.contains(&gpu.address)) {
            let Some(own) = gpu.isa else { continue };
            let change = self.machine.amd_runtime.isa_at(gpu.address);
            let has_another = change.is_some_and(|change| change.given.is_some());
            for isa in own.fallback().into_iter().chain(has_another.then_some(own)) {
                let workaround = Workaround::Override { gpu: gpu.address, isa };
                by_model.entry((gpu.pci_id, isa)).or_default().insert(workaround);
            }
        }
        by_model.into_values().collect()
    }

    fn start_with(
        &self,
        workarounds: &Workarounds,
        Case { first, hidden, .. }: &Case,
    ) -> Result<Retry> {
        let (mut rules, mut env) = (self.rules.clone(), self.env.clone());
        workarounds.iter().for_each(|workaround| workaround.apply(&mut rules, &mut env));
        let (prober, library) = (self.prober.with(env), Path::new(&first.library));
        let mut result = match first.api {
            None => prober.steered(&rules).together(&[library]),
            Some(Api::Hip) => prober.hip_under_run(library, self.machine, &rules),
            Some(api) => prober.start_api(api, library),
        }?;
        result.seen.retain(|device| device.address.is_none_or(|gpu| !hidden.contains(&gpu)));
        let (library, state, devices) =
            (first.library.clone(), result.state, result.device_count());
        let result = ProbeResult { library, state, devices, ..ProbeResult::default() };
        Ok(Retry { result, workarounds: workarounds.clone() })
    }

    fn driver_case<'c>(&'c self, first: &'c ProbeResult) -> Case<'c> {
        let driver = Driver::for_library(&first.library);
        let from_rocm = self.unsteered.devices.iter().filter(|device| device.driver.may_be_rocm());
        Case {
            first,
            wanted: self.expected_gpus(&driver),
            shown: from_rocm.filter_map(|device| device.properties.address).collect(),
            hidden: &[],
            starts_rocr: driver.may_be_rocm(),
        }
    }

    fn api_case<'c>(&'c self, first: &'c ProbeResult, observation: &'c Observation) -> Case<'c> {
        let is_hip = observation.api == Api::Hip;
        let mut wanted: Vec<&Gpu> =
            observation.expected.iter().filter_map(|&gpu| self.machine.gpu_at(gpu)).collect();
        // Only HIP's retries get the rules' masks, and many GPUs have no Vulkan driver.
        if !is_hip {
            wanted.truncate(1);
        }
        Case {
            first,
            wanted,
            shown: first.addresses(),
            hidden: &observation.hidden,
            starts_rocr: is_hip,
        }
    }

    /// The GPUs that a driver should show. None where a mask or a permission explains their absence.
    fn expected_gpus(&self, driver: &Driver) -> Vec<&Gpu> {
        let env = &self.machine.environment;
        let available = self.unsteered.gpus.iter().filter(|gpu| gpu.is_available());
        let gpus: Vec<&Gpu> = match driver.family {
            _ if driver.may_be_rocm() => self.machine.expected_rocm_gpus(),
            Some(Family::Nvidia) if !env.has(nvidia::CUDA_VISIBLE_DEVICES) => {
                available.filter(|gpu| gpu.has_nvidia_driver()).collect()
            }
            Some(Family::Intel) if intel::mask(env).is_none() => {
                available.filter(|gpu| gpu.vendor() == Some(Vendor::Intel)).collect()
            }
            _ => Vec::new(),
        };
        if gpus.iter().any(|gpu| gpu.access == Some(Access::Denied)) { Vec::new() } else { gpus }
    }
}

impl Workaround {
    fn apply(&self, rules: &mut Rules, env: &mut Env) {
        let origin = Origin::Named("a retry");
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

impl fmt::Display for Workaround {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unset(name) => write!(f, "without {name}"),
            Self::Skip(gpu) => write!(f, "with {gpu} skipped"),
            Self::Override { gpu, isa } => write!(f, "with {gpu} as {isa}"),
        }
    }
}
