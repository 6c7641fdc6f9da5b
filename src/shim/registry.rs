//! The state of the library: the platforms that it knows, and the view of their devices.

use std::cell::RefCell;
use std::io::{self, Write};

use log::{Level, info, log_enabled, warn};
use parking_lot::ReentrantMutex;

use super::environ::LayerRequests;
use super::served::Served;
use super::sorting::PendingSort;
use super::{hooks, icd2, patch};
use crate::cl::Handle;
use crate::driver::{DeviceList, Platform};
use crate::host::{Program, Variables, messages};
use crate::identity::Driver;
use crate::machine::Machine;
use crate::rules::{Config, Problem, Source, View, cite};

/// Reentrant, so that a driver which calls back into us is noticed and does not deadlock.
static REGISTRY: ReentrantMutex<RefCell<Option<Registry>>> =
    ReentrantMutex::new(RefCell::new(None));

pub struct Registry {
    /// As they were at start-up, when the drivers read theirs.
    pub variables: Variables,
    pub config: Config,
    pub layer_requests: LayerRequests,
    pub sort: PendingSort,
    /// What we told each loader, which asks more than once.
    pub reported: Vec<(usize, Vec<Handle>)>,
    known: Vec<Known>,
    /// Made on first need, and again if a loader brings new platforms.
    snapshot: Option<Snapshot>,
    warned: Vec<Problem>,
}

struct Known {
    platform: Platform,
    /// The number of its table's hooks; `None` if the table is untouched.
    hooks: Option<usize>,
    devices: Option<DeviceList>,
}

struct Snapshot {
    view: View,
    served: Vec<(usize, &'static Served)>,
    is_announced: bool,
}

impl Registry {
    /// Runs `action` under the lock, or gives `None` if this thread is already doing that.
    pub fn with<T>(action: impl FnOnce(&mut Self) -> T) -> Option<T> {
        let lock = REGISTRY.lock();
        let mut registry = lock.try_borrow_mut().ok()?;
        Some(action(registry.get_or_insert_with(Self::start)))
    }

    fn start() -> Self {
        // The library has its own copy of std, so this hook is not the host's.
        std::panic::set_hook(Box::new(|panic| {
            let _ = writeln!(
                messages::StandardError,
                "clsteer: internal error; the OpenCL call fails: {panic}"
            );
        }));
        let variables = Variables::of_process();
        messages::start(&variables);
        let config = Config::load(Source::default(), &variables, Program::of_process);
        for line in Problem::summarize(&config.problems) {
            warn!("{line}");
        }
        Self {
            variables,
            config,
            layer_requests: LayerRequests::default(),
            sort: PendingSort::default(),
            reported: Vec::new(),
            known: Vec::new(),
            snapshot: None,
            warned: Vec::new(),
        }
    }

    fn index_of(&self, handle: Handle) -> Option<usize> {
        self.known.iter().position(|known| known.platform.handle == handle)
    }

    pub fn platform(&self, handle: Handle) -> Option<&Platform> {
        Some(&self.known[self.index_of(handle)?].platform)
    }

    pub fn is_hooked(&self, handle: Handle) -> bool {
        self.index_of(handle).is_some_and(|index| self.known[index].hooks.is_some())
    }

    /// Takes a platform under our rules, unless it is there already.
    pub fn adopt(&mut self, mut platform: Platform) {
        if self.index_of(platform.handle).is_some() {
            return;
        }
        let hooks = if let Some(sibling) =
            self.known.iter().find(|known| known.platform.table == platform.table)
        {
            // The table holds our hooks by now, so the driver's functions are the sibling's.
            platform.calls = sibling.platform.calls;
            sibling.hooks
        } else if self.config.disabled {
            None
        } else if platform.is_hooked() {
            info!(
                "another copy of clsteer steers {}, so this one stands down",
                platform.claims.library
            );
            self.config = Config { disabled: true, ..Config::default() };
            None
        } else {
            let warn = |error: &io::Error| {
                warn!(
                    "cannot steer {}, so no rule applies to its devices: {error}",
                    platform.claims.library
                )
            };
            hook(&platform).inspect_err(warn).ok()
        };
        self.known.push(Known { platform, hooks, devices: None });
        self.snapshot = None;
        hooks::unpublish_all();
    }

    /// The platform list for a loader that has these platforms.
    pub fn arrange(&mut self, handles: &[Handle]) -> Vec<Handle> {
        if self.config.disabled {
            return handles.to_vec();
        }
        let usable = self.usable(handles);
        // Starting devices hangs a forked child, so one platform is listed without a look at them.
        let is_settled =
            |&index: &usize| !self.config.may_skip(&Driver::of(&self.known[index].platform.claims));
        let listed = if usable.len() <= 1 && usable.iter().all(is_settled) {
            usable
        } else {
            let listed = self.snapshot().view.listed(|index| usable.contains(&index));
            listed.iter().map(|shown| shown.platform).collect()
        };
        listed.into_iter().map(|index| self.known[index].platform.handle).collect()
    }

    /// The known platforms among `handles`, less those that no rule could make visible.
    fn usable(&self, handles: &[Handle]) -> Vec<usize> {
        let is_usable = |&index: &usize| {
            let Known { platform, hooks, .. } = &self.known[index];
            handles.contains(&platform.handle)
                && !self.is_skipped(platform)
                && (hooks.is_some() || !self.config.is_pinned())
        };
        (0..self.known.len()).filter(is_usable).collect()
    }

    pub fn is_skipped(&self, platform: &Platform) -> bool {
        self.config.skips(&Driver::of(&platform.claims)).is_some()
    }

    pub fn served(&mut self, number: usize) -> Option<&'static Served> {
        self.snapshot().served.iter().find(|entry| entry.0 == number).map(|entry| entry.1)
    }

    fn snapshot(&mut self) -> &Snapshot {
        let mut snapshot = self.snapshot.take().unwrap_or_else(|| self.survey());
        // A loader that is still starting may bring more drivers, or be about to sort.
        if !self.layer_requests.is_waiting() && !self.sort.is_pending() {
            if !std::mem::replace(&mut snapshot.is_announced, true) {
                self.announce(&snapshot.view);
            }
            for &(number, served) in &snapshot.served {
                hooks::publish(number, served);
            }
        }
        self.snapshot.insert(snapshot)
    }

    fn survey(&mut self) -> Snapshot {
        #[cfg(debug_assertions)]
        assert!(!self.variables.is_on("CLSTEER_TEST_PANIC"), "a test asked for this panic");
        for index in 0..self.known.len() {
            let Known { platform, devices, .. } = &self.known[index];
            if devices.is_none() {
                let list = if self.is_skipped(platform) {
                    DeviceList::default()
                } else {
                    platform.list_devices()
                };
                self.known[index].devices = Some(list);
            }
        }
        let members = || {
            self.known.iter().enumerate().filter_map(|(index, known)| {
                Some((index, &known.platform, known.devices.as_ref()?))
            })
        };
        let mut machine = Machine {
            environment: self.variables.for_drivers(),
            platforms: members().map(|(_, platform, list)| platform.claims_with(list)).collect(),
            ..Machine::default()
        };
        machine.read_hardware(
            self.variables.sysfs(),
            self.config.needs_models() || log_enabled!(Level::Info),
        );
        let view = View::new(&machine, &self.config);

        let mut served: Vec<(usize, &'static Served)> = Vec::new();
        for Known { platform, hooks, .. } in &self.known {
            let Some(number) = hooks.filter(|&number| served.iter().all(|entry| entry.0 != number))
            else {
                continue;
            };
            let sharing: Vec<_> =
                members().filter(|member| member.1.table == platform.table).collect();
            served.push((
                number,
                Box::leak(Box::new(Served::new(
                    platform.calls,
                    &sharing,
                    &view,
                    self.config.is_pinned(),
                ))),
            ));
        }
        Snapshot { view, served, is_announced: false }
    }

    fn announce(&mut self, view: &View) {
        let mut problems = view.problems(&self.config);
        problems.retain(|problem| !self.warned.contains(problem));
        for line in Problem::summarize(&problems) {
            warn!("{line}");
        }
        self.warned.extend(problems);
        if !log_enabled!(Level::Info) {
            return;
        }
        for (library, skip) in &view.skipped {
            info!("{library}: skipped by {}", cite("skip-drivers", skip));
        }
        for device in &view.devices {
            info!("{}: {}", view.describe(device), view.steps(device).join("; "));
        }
    }
}

/// Puts a set of hooks into the platform's table, and gives their number.
fn hook(platform: &Platform) -> io::Result<usize> {
    let (number, ours) =
        hooks::claim(platform.calls).ok_or(io::Error::other("there are too many drivers"))?;
    let mut rest = icd2::untagging(platform);
    rest.retain(|write| ours.iter().all(|own| own.0 != write.0));
    // SAFETY: `claim` and `untagging` name only slots that the table has, with fitting functions,
    // and neither the driver nor we are ever unloaded.
    unsafe { patch::write_slots(platform.table, &[ours, rest].concat()) }.map_err(|error| {
        io::Error::other(format!("its dispatch table cannot be made writable: {error}"))
    })?;
    Ok(number)
}
