//! Starts a driver that fails, or shows too few GPUs, again and again to find what brings them back.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Instant;

use clsteer::config::{Driver, Family, Overrides, Rules};
use clsteer::host::Variables;
use clsteer::inventory::{Access, Gpu, PciAddress, Vendor};
use clsteer::opencl::model::View;
use clsteer::plan::Machine;
use clsteer::plan::{cuda, level_zero, rocr};

use super::answer::State;
use super::machine_file::Survey;
use super::prober::Prober;
use super::setup::Entry;
use super::suspects;
use super::trial::{Trial, Tweak, Tweaks};
use crate::failure::Result;
use crate::system::progress::Progress;

const AT_ONCE: usize = 4;

struct Experiment<'a> {
    machine: &'a Machine,
    view: View,
    rules: &'a Rules,
    variables: &'a Variables,
    prober: Prober,
    start: Instant,
}

/// No trial starts after twice the time that one driver is given.
pub fn trials(
    Survey { machine, platforms, .. }: &Survey,
    entries: &[Entry],
    rules: &Rules,
    variables: &Variables,
) -> Result<Vec<Trial>> {
    let (view, prober) =
        (View::new(machine, platforms, &Rules::default()), Prober::new(variables)?);
    let experiment = Experiment { machine, view, rules, variables, prober, start: Instant::now() };
    let (mut trials, mut libraries) = (Vec::new(), BTreeSet::new());
    for entry in entries {
        if rules.skips_library(&entry.library).is_none() && libraries.insert(&entry.library) {
            trials.extend(experiment.on(entry)?);
        }
    }
    Ok(trials)
}

impl Experiment<'_> {
    /// First each step is tried alone. Whenever a round finds better tweaks, the next one tries
    /// those with one left out, in case it is needless, and with a further step, if GPUs are still missing.
    fn on(&self, entry: &Entry) -> Result<Vec<Trial>> {
        let driver = Driver::of_library(&entry.library);
        let wanted = self.gpus_expected_of(&driver);
        let has_failed = matches!(entry.state, State::Crashes | State::Hangs | State::DoesNotLoad);
        let has_started = matches!(entry.state, State::Works | State::NoPlatform);
        if !(has_failed || (has_started && entry.devices < wanted.len())) {
            return Ok(Vec::new());
        }

        let steps = self.steps(entry, &driver, &wanted);
        let (mut trials, mut best) = (Vec::<Trial>::new(), Tweaks::new());
        let mut untried: BTreeSet<Tweaks> = steps.iter().cloned().collect();
        while !untried.is_empty() {
            let batch: Vec<Tweaks> = (0..AT_ONCE).map_while(|_| untried.pop_first()).collect();
            if self.start.elapsed() > self.prober.limit.saturating_mul(2) {
                break;
            }
            trials.extend(self.try_all(&entry.library, batch, trials.len())?);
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
        let ours = self.view.gpus.iter().filter(|gpu| gpu.is_ours());
        let gpus: Vec<&Gpu> = match driver.family {
            _ if driver.may_be_rocm() => self.machine.expected_of_rocm(),
            Some(Family::Nvidia) if !environment.has(cuda::VISIBLE_DEVICES) => {
                ours.filter(|gpu| gpu.is_nvidias_own()).collect()
            }
            Some(Family::Intel) if level_zero::mask(environment).is_none() => {
                ours.filter(|gpu| gpu.vendor() == Some(Vendor::Intel)).collect()
            }
            _ => Vec::new(),
        };
        if gpus.iter().any(|gpu| gpu.access == Some(Access::Denied)) { Vec::new() } else { gpus }
    }

    fn steps(&self, entry: &Entry, driver: &Driver, wanted: &[&Gpu]) -> Vec<Tweaks> {
        let unset = |name: &str| Tweak::Unset(name.to_owned());
        let has_crashed = matches!(entry.state, State::Crashes | State::Hangs);
        let grant = self.view.grant.iter().flat_map(|grant| &grant.variables);
        let mut names = suspects::of_driver(driver, self.variables);
        // A list of GPUs hides some on purpose, and a grant is never ours to leave.
        names.retain(|name| has_crashed || !suspects::LISTS.contains(name));
        names.retain(|name| grant.clone().all(|granted| granted != name));

        let mut steps = vec![names.iter().map(|name| unset(name)).collect()];
        names.extend(
            suspects::OF_LINKER.into_iter().filter(|name| self.variables.raw(name).is_some()),
        );
        steps.extend(names.iter().map(|name| Tweaks::from([unset(name)])));
        if driver.may_be_rocm() && entry.state != State::DoesNotLoad && !self.rules.is_disabled {
            if entry.devices == 0 {
                steps.extend(self.skips());
            }
            steps.extend(self.overrides(wanted));
        }
        steps.retain(|tweaks| !tweaks.is_empty());
        steps
    }

    /// Each GPU, each model, and all but one. Even a GPU that a variable hides is started.
    fn skips(&self) -> Vec<Tweaks> {
        const MOST_ONE_BY_ONE: usize = 16;
        let gpus = rocr::numbered(&self.view.gpus);
        let mut by_model: BTreeMap<_, Tweaks> = BTreeMap::new();
        for gpu in &gpus {
            by_model.entry(gpu.pci_id).or_default().insert(Tweak::Skip(gpu.address));
        }
        let all: Tweaks = by_model.values().flatten().cloned().collect();
        let mut skips: Vec<Tweaks> = by_model.into_values().collect();
        for tweak in all.iter().take(MOST_ONE_BY_ONE) {
            let one = Tweaks::from([tweak.clone()]);
            skips.extend([&all - &one, one]);
        }
        skips.retain(|tweaks| tweaks.len() < all.len());
        skips
    }

    /// For each model that the driver does not show, an ISA that every runtime knows. If a rule has
    /// given it another, also its own.
    fn overrides(&self, wanted: &[&Gpu]) -> Vec<Tweaks> {
        if matches!(self.rules.overrides, Some(Overrides::Keep)) {
            return Vec::new();
        }
        let of_rocm = self.view.devices.iter().filter(|device| device.driver.may_be_rocm());
        let shown: Vec<PciAddress> = of_rocm.filter_map(|device| device.facts.address).collect();
        let mut by_model: BTreeMap<_, Tweaks> = BTreeMap::new();
        for gpu in wanted.iter().filter(|gpu| !shown.contains(&gpu.address)) {
            let Some(own) = gpu.isa else { continue };
            let change = self.machine.amd_runtime.isa_at(gpu.address);
            let has_another = change.is_some_and(|change| change.given.is_some());
            for isa in own.stand_in().into_iter().chain(has_another.then_some(own)) {
                let tweak = Tweak::Override { gpu: gpu.address, isa };
                by_model.entry((gpu.pci_id, isa)).or_default().insert(tweak);
            }
        }
        by_model.into_values().collect()
    }

    fn try_all(&self, library: &str, batch: Vec<Tweaks>, done: usize) -> Result<Vec<Trial>> {
        let name = Driver::of_library(library).name();
        let first: Vec<String> = batch[0].iter().map(Tweak::to_string).collect();
        let _progress =
            Progress::show(&format!("Trial {}: {name} {}", done + 1, first.join(" and ")));
        let try_one = |tweaks: Tweaks| {
            let answer =
                self.prober.tweaked(self.rules, &tweaks).together(&[Path::new(library)])?;
            let (state, devices) = (answer.state, answer.device_count());
            Ok(Trial { library: library.to_owned(), state, devices, tweaks })
        };
        std::thread::scope(|scope| {
            let running: Vec<_> =
                batch.into_iter().map(|tweaks| scope.spawn(|| try_one(tweaks))).collect();
            running.into_iter().map(|thread| thread.join().expect("a trial panicked")).collect()
        })
    }
}

fn skipped_count(tweaks: &Tweaks) -> usize {
    tweaks.iter().filter(|tweak| matches!(tweak, Tweak::Skip(_))).count()
}
