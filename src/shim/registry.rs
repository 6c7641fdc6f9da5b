//! The state of the library: the platforms that it knows, and the view of their devices.

use std::io::Write;

use log::warn;

use super::environ::LayerRequests;
use super::known::{Known, Steering};
use super::lock::Lock;
use super::served::Served;
use super::snapshot::Snapshot;
use super::sorting::PendingSort;
use super::{extensions, hooks};
use crate::cl::Handle;
use crate::driver::Platform;
use crate::host::{Program, Variables, messages};
use crate::identity::Driver;
use crate::rules::{Config, Problem, Source};

static REGISTRY: Lock<Option<Registry>> = Lock::new(None);

#[derive(Default)]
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
    views_announced: usize,
    warned: Vec<Problem>,
}

impl Registry {
    /// Runs `action` under the lock, or gives `None` if this thread is already doing that.
    pub fn with<T>(action: impl FnOnce(&mut Self) -> T) -> Option<T> {
        REGISTRY.with(|registry| action(registry.get_or_insert_with(Self::start)))
    }

    #[inline(never)]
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
        Self { variables, config, ..Self::default() }
    }

    fn find(&self, handle: Handle) -> Option<&Known> {
        self.known.iter().find(|known| known.platform.handle == handle)
    }

    pub fn platform(&self, handle: Handle) -> Option<&Platform> {
        Some(&self.find(handle)?.platform)
    }

    pub fn is_hooked(&self, handle: Handle) -> bool {
        matches!(self.find(handle), Some(Known { steering: Steering::Hooked(_), .. }))
    }

    pub fn is_skipped(&self, platform: &Platform) -> bool {
        self.config.skips(&Driver::of(&platform.claims)).is_some()
    }

    /// Takes a platform under our rules, unless it is there already.
    pub fn adopt(&mut self, platform: Platform) {
        if self.find(platform.handle).is_some() {
            return;
        }
        let known = Known::new(platform, &self.known, &self.config, self.views_announced);
        extensions::register(known.platform.clone(), self.is_skipped(&known.platform));
        self.known.push(known);
        self.snapshot = None;
        hooks::unpublish_all();
    }

    /// The platform list for a loader that has these platforms.
    pub fn arrange(&mut self, handles: &[Handle]) -> Vec<Handle> {
        if self.config.disabled {
            return handles.to_vec();
        }
        let is_usable = |&index: &usize| {
            let Known { platform, steering, .. } = &self.known[index];
            let would_break_pin = *steering == Steering::Untouched && self.config.is_pinned();
            handles.contains(&platform.handle) && !self.is_skipped(platform) && !would_break_pin
        };
        let usable: Vec<usize> = (0..self.known.len()).filter(is_usable).collect();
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

    pub fn served(&mut self, number: usize) -> Option<&'static Served> {
        self.snapshot().served.get(&number).copied()
    }

    fn snapshot(&mut self) -> &Snapshot {
        let snapshot = self
            .snapshot
            .get_or_insert_with(|| Snapshot::take(&mut self.known, &self.config, &self.variables));
        // A loader that is still starting may bring more drivers, or be about to sort.
        if !self.layer_requests.is_waiting() && !self.sort.is_pending() {
            if !snapshot.is_announced {
                snapshot.announce(&self.config, &mut self.warned);
                self.views_announced += 1;
            }
            for (&number, served) in &snapshot.served {
                hooks::publish(number, served);
            }
        }
        snapshot
    }
}
