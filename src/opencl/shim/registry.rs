//! The state of the library: the platforms that it has adopted, and the view of their devices.

use std::sync::atomic::{AtomicBool, Ordering};

use log::warn;
use once_cell::race::OnceBox;

use super::adopted::AdoptedPlatform;
use super::caller::LoaderId;
use super::layer_request::LayerRequests;
use super::served::ServedTable;
use super::snapshot::Snapshot;
use super::sorting::PendingSort;
use super::tables::{self, TABLES};
use crate::config::Problem;
use crate::host::lock::Locked;
use crate::opencl::ffi::PlatformId;
use crate::reentry::unless_reentered;
use crate::settings;

pub static REGISTRY: Locked<Registry> = Locked::new(Registry {
    layer_requests: LayerRequests::new(),
    sort: PendingSort::new(),
    reported: Vec::new(),
    snapshot: None,
    snapshot_is_announced: false,
    views_announced: 0,
    has_offline_context: false,
    warned: Vec::new(),
});

/// The adopted platforms, in a list that only grows. It is read without the lock, so that after
/// start-up no call waits for a fork, whose other handlers may be waiting for that call.
static FIRST_ENTRY: OnceBox<Entry> = OnceBox::new();

struct Entry {
    platform: AdoptedPlatform,
    next: OnceBox<Entry>,
}

fn entries() -> impl Iterator<Item = &'static Entry> {
    std::iter::successors(FIRST_ENTRY.get(), |entry| entry.next.get())
}

pub struct Registry {
    pub layer_requests: LayerRequests,
    pub sort: PendingSort,
    /// What we told each loader, which asks more than once.
    pub reported: Vec<(LoaderId, Vec<PlatformId>)>,
    /// Made on first need, and again if a loader brings new platforms.
    snapshot: Option<&'static Snapshot>,
    snapshot_is_announced: bool,
    views_announced: usize,
    /// The program has asked for a context with `CL_CONTEXT_OFFLINE_DEVICES_AMD`.
    has_offline_context: bool,
    warned: Vec<Problem>,
}

impl Registry {
    pub fn views_announced(&self) -> usize {
        self.views_announced
    }

    pub fn add(&mut self, platform: AdoptedPlatform) -> &'static AdoptedPlatform {
        let end = entries().last().map_or(&FIRST_ENTRY, |last| &last.next);
        let entry = end.get_or_init(|| Box::new(Entry { platform, next: OnceBox::new() }));
        self.drop_snapshot();
        self.snapshot_is_announced = false;
        &entry.platform
    }

    /// Ends the repair of names for the rest of the process.
    ///
    /// AMD's driver has an offline device for each ISA that no real device compiles for. So beside
    /// a repaired name there would be a second device of that name, and none of the override's.
    pub fn note_offline_context(&mut self) {
        if !std::mem::replace(&mut self.has_offline_context, true) {
            self.drop_snapshot();
        }
    }

    fn drop_snapshot(&mut self) {
        self.snapshot = None;
        tables::unpublish_all();
    }

    /// Keeps a new snapshot, unless another thread was faster or has outdated it meanwhile.
    fn offer(&mut self, snapshot: Snapshot) {
        let is_current = snapshot.platforms.len() == entries().count()
            && snapshot.has_offline_context == self.has_offline_context;
        if self.snapshot.is_none() && is_current {
            self.snapshot = Some(Box::leak(Box::new(snapshot)));
        }
    }

    /// Lets the hooks serve the snapshot by themselves. If nobody has announced it yet, gives those
    /// of its problems that we have not warned of.
    fn publish(&mut self, snapshot: &'static Snapshot) -> Option<Vec<Problem>> {
        // A hook must come here to notice the calls of ocl-icd's sort.
        if self.sort.is_pending() {
            return None;
        }
        for (&number, served) in &snapshot.served {
            TABLES[number].publish(served);
        }
        if self.snapshot_is_announced {
            return None;
        }
        self.snapshot_is_announced = true;
        self.views_announced += 1;
        let mut problems = snapshot.problems.clone();
        problems.retain(|problem| !self.warned.contains(problem));
        self.warned.extend(problems.clone());
        Some(problems)
    }
}

pub fn find(id: PlatformId) -> Option<&'static AdoptedPlatform> {
    entries().map(|entry| &entry.platform).find(|adopted| adopted.platform.id() == id)
}

pub fn platforms() -> Vec<&'static AdoptedPlatform> {
    entries().map(|entry| &entry.platform).collect()
}

/// The view of all adopted platforms. Call it only within [`unless_reentered`].
///
/// Making it calls drivers and reads files, so that happens outside the lock. Threads that come at
/// once each make one, and one of those is kept.
pub fn snapshot() -> &'static Snapshot {
    loop {
        let current = REGISTRY.with(|registry| {
            let snapshot = registry.snapshot?;
            Some((snapshot, registry.publish(snapshot)))
        });
        let Some((snapshot, to_announce)) = current else {
            let has_offline_context = REGISTRY.with(|registry| registry.has_offline_context);
            let new = Snapshot::take(platforms(), settings::get(), has_offline_context);
            new.relabelling_platforms().for_each(AdoptedPlatform::hook_binaries);
            REGISTRY.with(|registry| registry.offer(new));
            continue;
        };
        if let Some(problems) = to_announce {
            for line in Problem::summarize(&problems) {
                warn!("{line}");
            }
            snapshot.log_decisions();
            static HAS_WARNED: AtomicBool = AtomicBool::new(false);
            if !HAS_WARNED.swap(true, Ordering::Relaxed) {
                snapshot.warn_of_incompatible_code(&settings::get().rules);
            }
        }
        return snapshot;
    }
}

/// What the hooks of this number serve. `None` for a driver that calls its own table while we are
/// asking it for its devices.
#[inline]
pub fn served(number: usize) -> Option<&'static ServedTable> {
    TABLES[number].published().or_else(|| served_by_new_snapshot(number))
}

#[cold]
fn served_by_new_snapshot(number: usize) -> Option<&'static ServedTable> {
    unless_reentered(snapshot)?.served.get(&number)
}
