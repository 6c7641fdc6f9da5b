//! Starts each API as a program does, and records what it got beside what it should get.

use std::cmp::Reverse;
use std::path::PathBuf;

use crate::config::{Api, Properties, Rules};
use crate::gpu::{Compat, Gpu, Kind, PciAddress};
use crate::policy::{Machine, Plan, VisibleGpu, amd, graphics};
use crate::sys::Env;
use serde::{Deserialize, Serialize};

use crate::cli::error::Result;
use crate::cli::probe::prober::{ProbeResult, Prober, SeenDevice, State};
use crate::cli::probe::resolved::Resolved;
use crate::cli::probe::scan::DriverSetup;
use crate::cli::sys::libraries;
use crate::cli::sys::output::Progress;

/// AMD's OpenCL adds this variable's value to the options of every build.
pub const BUILD_OPTIONS: &str = "AMD_OCL_BUILD_OPTIONS_APPEND";
/// The options to try on a failed build. Debian's ROCm 6.4 declares images only in OpenCL C 2.0.
const BUILD_WORKAROUNDS: [&str; 1] = ["-cl-std=CL2.0"];

/// What a program got from one API. This is a `[[setup.api]]` of a machine file, so a key may be
/// added but never renamed.
#[derive(Serialize, Deserialize)]
pub struct Observation {
    pub api: Api,
    /// `None` for a HIP that is not installed. A program may bring its own, so the results are then
    /// predicted from the kernel's GPUs.
    pub library: Option<String>,
    /// The GPUs that the rules and the user's own masks leave to this API, in order.
    #[serde(default, rename = "planned")]
    pub expected: Vec<PciAddress>,
    /// The GPUs that the rules alone keep from it.
    #[serde(default)]
    pub hidden: Vec<PciAddress>,
    pub now: ProbeResult,
    /// Taken if a new login would change the environment.
    pub after_login: Option<ProbeResult>,
    /// Taken as under `clsteer run`, if HIP lacks a GPU even after a login.
    pub under_run: Option<ProbeResult>,
    /// The value of [`BUILD_OPTIONS`] under which AMD's compiler built a kernel that had failed.
    pub builds_with: Option<String>,
}

/// Starts the APIs in each environment that a program can have.
pub struct Observer<'a> {
    pub resolved: &'a Resolved,
    /// The environment with clsteer's exports still in it.
    pub now: &'a Env,
    /// `None` if a new login would change nothing.
    pub after_login: Option<Env>,
    /// The libraries of a running process, which take the place of the system's.
    pub mapped: &'a [(Api, PathBuf)],
    /// Its environment has none of clsteer's exports.
    pub prober: &'a Prober,
}

impl Observation {
    /// What a program gets once a login has done what it can.
    pub fn settled(&self) -> &ProbeResult {
        self.after_login.as_ref().unwrap_or(&self.now)
    }

    /// The last start of an installed API other than OpenCL, which retries are to improve on.
    pub fn last_result(&self) -> Option<ProbeResult> {
        let api = Some(self.api).filter(|&api| api != Api::OpenCl)?;
        let result = self.under_run.as_ref().unwrap_or(self.settled()).clone();
        Some(ProbeResult { api: Some(api), library: self.library.clone()?, ..result })
    }

    pub fn is_predicted(&self) -> bool {
        self.library.is_none()
    }

    /// A sentence to append to a cause that was not seen with the system's own library.
    pub fn basis(&self) -> String {
        match &self.library {
            None => ". No HIP is installed, so this is predicted from the kernel's GPUs, for a \
                     program that brings its own, as PyTorch does"
                .into(),
            Some(path) if path.contains('/') => {
                format!(". That is with the {} in {path}", self.api)
            }
            Some(_) => String::new(),
        }
    }
}

impl ProbeResult {
    /// The GPUs among the devices that an API gave.
    pub fn gpus(&self) -> impl Iterator<Item = &SeenDevice> {
        self.seen.iter().filter(|device| device.is_gpu)
    }

    pub fn has_gpu(&self) -> bool {
        self.gpus().next().is_some()
    }

    pub fn addresses(&self) -> Vec<PciAddress> {
        self.gpus().filter_map(|gpu| gpu.address).collect()
    }
}

impl Observer<'_> {
    /// Starts all APIs at once. Of two HIPs, the one that fares worse stands for both.
    pub fn observe_all(&self, setup: &DriverSetup) -> Result<Vec<Observation>> {
        let apis = self.libraries(setup);
        let mut names: Vec<String> = apis.iter().map(|(api, _)| api.to_string()).collect();
        names.dedup();
        let _progress = Progress::show(&format!("Starting {} as a program does", names.join(", ")));
        let mut observations: Vec<Observation> = std::thread::scope(|scope| {
            let start = |(api, library)| scope.spawn(move || self.observe(api, library));
            let running: Vec<_> = apis.into_iter().map(start).collect();
            let ended = running.into_iter().map(|thread| thread.join().expect("a probe panicked"));
            ended.collect::<Result<_>>()
        })?;
        observations.dedup_by(|later, kept| {
            if later.api == kept.api && self.score(later) < self.score(kept) {
                std::mem::swap(later, kept);
            }
            later.api == kept.api
        });
        Ok(observations)
    }

    /// Each API that is installed and could have a GPU here, and HIP wherever the kernel offers it.
    fn libraries(&self, setup: &DriverSetup) -> Vec<(Api, Option<PathBuf>)> {
        let (machine, env) = (&self.resolved.scan.machine, self.now);
        let mut apis = Vec::new();
        // A driver that hangs would only cost the same wait again.
        if setup.loader.is_some() && setup.entries.iter().all(|icd| icd.state != State::Hangs) {
            apis.push((Api::OpenCl, Some("libOpenCL.so.1".into())));
        }
        if machine.gpus.iter().any(|gpu| gpu.kfd_node.is_some()) {
            let hips = [libraries::for_api(Api::Hip, env), libraries::wheel_hip(env)];
            match hips {
                [None, None] => apis.push((Api::Hip, None)),
                _ => apis.extend(hips.into_iter().flatten().map(|hip| (Api::Hip, Some(hip)))),
            }
        }
        let can_render = machine.gpus.iter().any(graphics::can_render);
        for (api, has_gpu) in [(Api::Cuda, machine.has_nvidia_gpus()), (Api::Vulkan, can_render)] {
            let library = libraries::for_api(api, env).filter(|_| has_gpu);
            apis.extend(library.map(|library| (api, Some(library))));
        }
        for (api, library) in self.mapped {
            // A program may load the runtime of a vendor that has no GPU here.
            let Some(place) = apis.iter().position(|(other, _)| other == api) else { continue };
            apis.retain(|(other, _)| other != api);
            apis.insert(place, (*api, Some(library.clone())));
        }
        apis
    }

    fn observe(&self, api: Api, library: Option<PathBuf>) -> Result<Observation> {
        let machine = &self.resolved.scan.machine;
        let start_in = |env: &Env| match &library {
            Some(library) => self.prober.with(env.clone()).start_api(api, library),
            None => Ok(predict_hip(machine, env)),
        };
        let (expected, hidden) = expected_and_hidden(api, self.resolved);
        let after_login = self.after_login.as_ref().filter(|_| api != Api::OpenCl);
        let mut observation = Observation {
            api,
            library: library.as_ref().map(|path| path.display().to_string()),
            expected,
            hidden,
            now: start_in(self.now)?,
            after_login: after_login.map(start_in).transpose()?,
            under_run: None,
            builds_with: None,
        };
        observation.builds_with = self.options_that_build(&observation.now, start_in)?;
        let lacks_gpus = observation.settled().gpus().count() < observation.expected.len();
        let rules = self.resolved.rules_without_indexes();
        if let (Api::Hip, Some(library), true) = (api, &library, lacks_gpus && rules.steers(api)) {
            observation.under_run = Some(self.prober.hip_under_run(library, machine, &rules)?);
        }
        Ok(observation)
    }

    /// Tries each known workaround on the kernels that AMD's compiler did not build.
    fn options_that_build(
        &self,
        first: &ProbeResult,
        start_in: impl Fn(&Env) -> Result<ProbeResult>,
    ) -> Result<Option<String>> {
        let fails = |result: &ProbeResult| {
            result.gpus().any(|gpu| gpu.isa.is_some() && gpu.build_failure.is_some())
        };
        for option in BUILD_WORKAROUNDS.into_iter().filter(|_| fails(first)) {
            let own = self.now.text(BUILD_OPTIONS);
            let options = own.map_or(option.into(), |own| format!("{own} {option}"));
            let mut env = self.now.clone();
            env.set(BUILD_OPTIONS, &options);
            let retry = start_in(&env)?;
            if retry.seen.len() == first.seen.len() && !fails(&retry) {
                return Ok(Some(options));
            }
        }
        Ok(None)
    }

    /// How well an API fares: by its working cards, then by having any GPU, and then by having few
    /// GPUs with incompatible code.
    fn score(&self, observation: &Observation) -> (usize, bool, Reverse<usize>) {
        let (mut cards, mut incompatible) = (0, 0);
        for seen in observation.settled().gpus() {
            let gpu = seen.address.and_then(|address| self.resolved.scan.machine.gpu_at(address));
            match seen.isa.zip(gpu.and_then(|gpu| gpu.isa)) {
                Some((given, own)) if given.compat_with(own) == Compat::None => incompatible += 1,
                _ if gpu.is_some_and(|gpu| gpu.kind == Kind::Integrated) => {}
                _ => cards += 1,
            }
        }
        (cards, observation.settled().has_gpu(), Reverse(incompatible))
    }
}

/// The values of [`Observation::expected`] and [`Observation::hidden`] under these rules.
pub fn expected_and_hidden(api: Api, resolved: &Resolved) -> (Vec<PciAddress>, Vec<PciAddress>) {
    let view = &resolved.view;
    let (expected, mut hidden) = if api == Api::OpenCl {
        let expected =
            Vec::from_iter(view.visible().filter_map(|device| device.properties.address));
        let offered = view.devices.iter().filter_map(|device| device.properties.address);
        let hidden = offered.filter(|gpu| !expected.contains(gpu)).collect();
        (expected, hidden)
    } else {
        (if_steered(api, &resolved.plan), hidden_by_rules(api, resolved))
    };
    hidden.sort();
    hidden.dedup();
    (expected, hidden)
}

/// What the rules would give an API. Unlike [`Plan::visible`], this also holds if `apis` leaves the
/// API out, which `doctor` is to point out.
fn if_steered(api: Api, plan: &Plan) -> Vec<PciAddress> {
    match api {
        Api::Hip => plan.amd.hip.clone(),
        Api::Cuda => plan.cuda.iter().flatten().map(|gpu| gpu.address).collect(),
        _ => plan.vulkan.clone(),
    }
}

/// The GPUs that the rules keep from an API other than OpenCL, even with no mask of the user's.
fn hidden_by_rules(api: Api, resolved: &Resolved) -> Vec<PciAddress> {
    let mut machine = Machine { dropped_by_amd: Vec::new(), ..resolved.scan.machine.clone() };
    machine.environment.remove(amd::ROCR_VISIBLE_DEVICES);
    amd::API_MASKS.iter().for_each(|name| machine.environment.remove(name));
    let devices: Vec<&Properties> =
        resolved.view.devices.iter().map(|device| &device.properties).collect();
    let rules = resolved.rules_without_indexes();
    let plan = Plan::new(&machine, &rules, Some(&devices));
    let is_offered = |gpu: &&Gpu| match api {
        Api::Hip => gpu.kfd_node.is_some(),
        Api::Cuda => gpu.has_nvidia_driver() && plan.cuda.is_some(),
        _ => gpu.has_compute_vendor(),
    };
    // A usable GPU can be missing from an API too, as when it has an ISA that HIP must not see.
    let listed = if_steered(api, &plan);
    let is_hidden = |gpu: &PciAddress| {
        rules.concerns_gpus() && !listed.contains(gpu) && !plan.usable.contains(gpu)
    };
    let offered = machine.gpus.iter().filter(is_offered).filter(|gpu| gpu.is_available());
    offered.map(|gpu| gpu.address).filter(is_hidden).collect()
}

fn predict_hip(machine: &Machine, env: &Env) -> ProbeResult {
    let device = |VisibleGpu { address, foreign_isa }| {
        let isa = foreign_isa.or_else(|| machine.gpu_at(address)?.isa);
        SeenDevice { isa, ..SeenDevice::gpu(Some(address)) }
    };
    let gpus = machine.visible_in(Api::Hip, env, &Rules::default()).unwrap_or_default();
    ProbeResult { seen: gpus.into_iter().map(device).collect(), ..ProbeResult::default() }
}
