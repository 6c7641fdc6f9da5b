//! Starts each API in the environments that a program can have.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use clsteer::config::{Api, Rules};
use clsteer::host::Variables;
use clsteer::inventory::{Fit, Gpu, Kind};
use clsteer::plan::{Machine, Seen, graphics};

use super::answer::{SeenDevice, State};
use super::intentions::Intentions;
use super::libraries;
use super::machine_file::Survey;
use super::observation::{Observation, Outcome};
use super::prober::Prober;
use super::setup::Setup;
use crate::failure::Result;
use crate::system::progress::Progress;

pub struct Observer<'a> {
    pub survey: &'a Survey,
    pub rules: &'a Rules,
    /// The environment, with our exports still in it.
    pub now: &'a Variables,
    /// `None` if a new login would change nothing.
    pub after_login: Option<Variables>,
    /// It has the variables without our exports.
    pub prober: &'a Prober,
}

impl Observer<'_> {
    /// Each API that is installed and could have a GPU here, and HIP wherever the kernel offers it.
    pub fn observe_all(&self, setup: &Setup) -> Result<Vec<Observation>> {
        let (machine, variables) = (&self.survey.machine, self.now);
        let has_gpu = |is_fit: fn(&Gpu) -> bool| machine.gpus.iter().any(is_fit);
        let mut apis: Vec<(Api, Option<PathBuf>)> = Vec::new();
        // A driver that hangs would only cost the same wait again.
        if setup.loader.is_some() && setup.entries.iter().all(|entry| entry.state != State::Hangs) {
            apis.push((Api::OpenCl, Some("libOpenCL.so.1".into())));
        }
        if has_gpu(|gpu| gpu.kfd_node.is_some()) {
            let of_system = libraries::of_api(Api::Hip, variables);
            match libraries::hip_of_wheel(variables) {
                Some(of_wheel) => apis.extend(
                    of_system.into_iter().chain([of_wheel]).map(|hip| (Api::Hip, Some(hip))),
                ),
                None => apis.push((Api::Hip, of_system)),
            }
        }
        for (api, has_gpu) in
            [(Api::Cuda, machine.has_nvidias()), (Api::Vulkan, has_gpu(graphics::can_render))]
        {
            let library = libraries::of_api(api, variables).filter(|_| has_gpu);
            apis.extend(library.map(|library| (api, Some(library))));
        }

        let mut names: Vec<String> = apis.iter().map(|(api, _)| api.to_string()).collect();
        names.dedup();
        let _progress = Progress::show(&format!("Starting {} as a program does", names.join(", ")));
        let mut observations: Vec<Observation> = std::thread::scope(|scope| {
            let start = |(api, library)| scope.spawn(move || self.observe(api, library));
            let running: Vec<_> = apis.into_iter().map(start).collect();
            let ended = running.into_iter().map(|thread| thread.join().expect("a probe panicked"));
            ended.collect::<Result<_>>()
        })?;
        // Of two HIPs, the one that fares worse stands for both.
        observations.dedup_by(|later, kept| {
            if later.api == kept.api && self.merit(later) < self.merit(kept) {
                std::mem::swap(later, kept);
            }
            later.api == kept.api
        });
        Ok(observations)
    }

    /// First its cards count, then whether it has any GPU, and then those with code that does not fit.
    fn merit(&self, observation: &Observation) -> (usize, bool, Reverse<usize>) {
        let (mut cards, mut unfit) = (0, 0);
        for seen in observation.settled().gpus() {
            let gpu = seen.address.and_then(|address| self.survey.machine.gpu_at(address));
            match seen.isa.zip(gpu.and_then(|gpu| gpu.isa)) {
                Some((given, own)) if given.fit_on(own) == Fit::No => unfit += 1,
                _ if gpu.is_some_and(|gpu| gpu.kind == Kind::Integrated) => {}
                _ => cards += 1,
            }
        }
        (cards, observation.settled().has_gpu(), Reverse(unfit))
    }

    fn observe(&self, api: Api, library: Option<PathBuf>) -> Result<Observation> {
        let Self { now, after_login, .. } = self;
        let outcome = |variables: &Variables| match &library {
            Some(library) => {
                self.prober.with(variables.clone()).start_api(api, library).map(Outcome::from)
            }
            None => Ok(reasoned_for_hip(&self.survey.machine, variables)),
        };
        let Intentions { planned, hidden, rules } = Intentions::new(api, self.survey, self.rules);
        let mut observation = Observation {
            api,
            library: library.as_ref().map(|path| path.display().to_string()),
            planned,
            hidden,
            now: outcome(now)?,
            after_login: after_login
                .as_ref()
                .filter(|_| api != Api::OpenCl)
                .map(outcome)
                .transpose()?,
            under_run: None,
        };
        let lacks_gpus = observation.settled().gpus().count() < observation.planned.len();
        if let (Api::Hip, true, Some(library)) = (api, lacks_gpus, library.as_deref()) {
            observation.under_run = self.hip_under_run(library, &rules)?;
        }
        Ok(observation)
    }

    fn hip_under_run(&self, library: &Path, rules: &Rules) -> Result<Option<Outcome>> {
        let answer = || self.prober.hip_under_run(library, &self.survey.machine, rules);
        Ok(rules.steers(Api::Hip).then(answer).transpose()?.map(Outcome::from))
    }
}

fn reasoned_for_hip(machine: &Machine, variables: &Variables) -> Outcome {
    let device = |Seen { address, foreign_isa }| {
        let isa = foreign_isa.or_else(|| machine.gpu_at(address)?.isa);
        SeenDevice { isa, ..SeenDevice::gpu(Some(address)) }
    };
    let gpus = Seen::by_variables(Api::Hip, variables, machine, &Rules::default());
    Outcome { devices: gpus.into_iter().flatten().map(device).collect(), ..Outcome::default() }
}
