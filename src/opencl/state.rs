//! The state of the process: the platforms that we have hooked, and a snapshot of their devices.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use log::{Level, info, log_enabled, warn};
use once_cell::race::OnceBox;

use super::cache::{CachedTable, TABLES, invalidate_all};
use super::device::{Device, ReportedPlatform};
use super::ffi::PlatformId;
use super::identify::{add_driver_info, read_machine, read_model_names};
use super::layer::LayerRequests;
use super::loader::LoaderId;
use super::ocl_icd::PendingSort;
use super::patch::{HookState, HookedPlatform};
use super::view::View;
use crate::config::error::cite;
use crate::config::load::{self, Settings};
use crate::config::{Problem, Rules};
use crate::gpu::{Compat, Isa};
use crate::policy::Machine;
use crate::policy::amd::OVERRIDE;
use crate::rocr::startup;
use crate::sys::dl::LoadedObject;
use crate::sys::got::Got;
use crate::sys::sync::{Locked, unless_reentered};

/// The answers for the table with this index. `None` if a driver calls its own table while we are
/// querying its devices; it must then get its own answers.
#[inline]
pub fn cached_table(number: usize) -> Option<&'static CachedTable> {
    TABLES[number].cached().or_else(|| fill_cache(number))
}

#[cold]
fn fill_cache(number: usize) -> Option<&'static CachedTable> {
    unless_reentered(snapshot)?.tables.get(&number)
}

/// Returns the current snapshot, which it builds if there is none.
///
/// Building one calls drivers and reads files, so that happens outside the lock: racing threads each
/// build one, and the first is kept. The caller must guard against a driver that calls us back, as
/// [`cached_table`] does.
pub fn snapshot() -> &'static DeviceSnapshot {
    loop {
        let current = REGISTRY.with(|registry| {
            let snapshot = registry.snapshot?;
            Some((snapshot, registry.activate(snapshot)))
        });
        let Some((snapshot, to_log)) = current else {
            let has_offline_context = REGISTRY.with(|registry| registry.has_offline_context);
            let new = DeviceSnapshot::new(platforms(), load::get(), has_offline_context);
            new.relabelling_platforms().for_each(HookedPlatform::hook_binaries);
            REGISTRY.with(|registry| registry.offer(new));
            continue;
        };
        if let Some(problems) = to_log {
            for line in Problem::summarize(&problems) {
                warn!("{line}");
            }
            snapshot.log_decisions();
            static HAS_WARNED: AtomicBool = AtomicBool::new(false);
            if !HAS_WARNED.swap(true, Ordering::Relaxed) {
                snapshot.warn_of_incompatible_code(&load::get().rules);
            }
        }
        return snapshot;
    }
}

/// The process's one [`Registry`].
pub static REGISTRY: Locked<Registry> = Locked::new(Registry {
    layer_requests: LayerRequests::new(),
    sort: PendingSort::new(),
    reported: Vec::new(),
    snapshot: None,
    snapshot_is_logged: false,
    generation: 0,
    has_offline_context: false,
    warned: Vec::new(),
});

/// The state that changes, behind the library's lock.
pub struct Registry {
    pub layer_requests: LayerRequests,
    pub sort: PendingSort,
    /// The platforms that we returned to each loader, which asks more than once.
    pub reported: Vec<(LoaderId, Vec<PlatformId>)>,
    /// Made on first need, and again if a loader brings new platforms.
    snapshot: Option<&'static DeviceSnapshot>,
    snapshot_is_logged: bool,
    /// How many different sets of platforms the program has seen devices of.
    generation: usize,
    /// The program has asked for a context with `CL_CONTEXT_OFFLINE_DEVICES_AMD`.
    has_offline_context: bool,
    /// The problems that have been logged.
    warned: Vec<Problem>,
}

impl Registry {
    pub fn generation(&self) -> usize {
        self.generation
    }

    /// Appends a platform, which invalidates the snapshot.
    pub fn add(&mut self, platform: HookedPlatform) -> &'static HookedPlatform {
        let end = nodes().last().map_or(&FIRST_PLATFORM, |last| &last.next);
        let node = end.get_or_init(|| Box::new(PlatformNode { platform, next: OnceBox::new() }));
        self.drop_snapshot();
        self.snapshot_is_logged = false;
        &node.platform
    }

    /// Stops the repair of device names for the rest of the process.
    ///
    /// AMD's driver has an offline device for each ISA that no real device compiles for. Beside a
    /// repaired name there would be a second device of that name, and none named as the override.
    pub fn note_offline_context(&mut self) {
        if !std::mem::replace(&mut self.has_offline_context, true) {
            self.drop_snapshot();
        }
    }

    fn drop_snapshot(&mut self) {
        self.snapshot = None;
        invalidate_all();
    }

    /// Stores a new snapshot, unless another thread was faster or has made it stale.
    fn offer(&mut self, snapshot: DeviceSnapshot) {
        let is_current = snapshot.platforms.len() == nodes().count()
            && snapshot.has_offline_context == self.has_offline_context;
        if self.snapshot.is_none() && is_current {
            self.snapshot = Some(Box::leak(Box::new(snapshot)));
        }
    }

    /// Puts the snapshot into the hooks' cache. If it has not been logged yet, returns those of its
    /// problems that are new.
    fn activate(&mut self, snapshot: &'static DeviceSnapshot) -> Option<Vec<Problem>> {
        // The hooks recognise the calls of ocl-icd's sort only on their slow path.
        if self.sort.is_pending() {
            return None;
        }
        for (&number, table) in &snapshot.tables {
            TABLES[number].set_cached(table);
        }
        if self.snapshot_is_logged {
            return None;
        }
        self.snapshot_is_logged = true;
        self.generation += 1;
        let mut problems = snapshot.problems.clone();
        problems.retain(|problem| !self.warned.contains(problem));
        self.warned.extend(problems.clone());
        Some(problems)
    }
}

/// The head of the append-only list of hooked platforms.
///
/// It is read without the lock, so that after start-up no call waits for a `fork`, whose other
/// `pthread_atfork` handlers may be waiting for that call.
static FIRST_PLATFORM: OnceBox<PlatformNode> = OnceBox::new();

struct PlatformNode {
    platform: HookedPlatform,
    next: OnceBox<PlatformNode>,
}

fn nodes() -> impl Iterator<Item = &'static PlatformNode> {
    std::iter::successors(FIRST_PLATFORM.get(), |node| node.next.get())
}

/// The platform with this handle, if we know it.
pub fn find(id: PlatformId) -> Option<&'static HookedPlatform> {
    nodes().map(|node| &node.platform).find(|hooked| hooked.platform.id() == id)
}

/// All platforms that we know, in the order in which we found them.
pub fn platforms() -> Vec<&'static HookedPlatform> {
    nodes().map(|node| &node.platform).collect()
}

/// The rules, applied to the devices of all hooked platforms. It is immutable, and never freed.
pub struct DeviceSnapshot {
    /// The view refers to these by index.
    pub platforms: Vec<&'static HookedPlatform>,
    pub view: View,
    /// The answers for each table, by its index in [`TABLES`].
    tables: BTreeMap<usize, CachedTable>,
    problems: Vec<Problem>,
    has_offline_context: bool,
}

impl DeviceSnapshot {
    fn new(
        platforms: Vec<&'static HookedPlatform>,
        settings: &Settings,
        has_offline_context: bool,
    ) -> Self {
        let rules = &settings.rules;
        #[cfg(debug_assertions)]
        assert!(!settings.env.is_on("CLSTEER_TEST_PANIC"), "a test asked for this panic");

        let keeps_indexes = rules.uses_indexes();
        let reported = |hooked: &&HookedPlatform| ReportedPlatform {
            generation: if keeps_indexes { hooked.generation } else { 0 },
            ..hooked.devices().reported(&hooked.platform)
        };
        let reported: Vec<ReportedPlatform> = platforms.iter().map(reported).collect();
        let mut view = View::new(&current_machine(&reported, settings), &reported, rules);
        if has_offline_context {
            view.restore_reported_names();
        } else if view.has_repaired_name() && has_miopen() {
            info!("this program has loaded MIOpen, which assembles for a device's name");
            view.restore_reported_names();
        }

        let mut tables: BTreeMap<usize, CachedTable> = BTreeMap::new();
        for index in view.platform_order(platforms.len()) {
            if let HookState::Hooked(number) = platforms[index].hook_state {
                let table = tables.entry(number).or_default();
                table.add_platform(platforms[index], index, &view, rules.is_pinned());
            }
        }
        Self { platforms, problems: view.problems(rules), view, tables, has_offline_context }
    }

    /// The platforms that have a device whose binaries we relabel.
    fn relabelling_platforms(&self) -> impl Iterator<Item = &'static HookedPlatform> {
        let devices = self.view.devices.iter();
        let relabelled = devices.filter(|device| self.view.naming(device).relabelling.is_some());
        relabelled.map(|device| self.platforms[device.platform])
    }

    fn log_decisions(&self) {
        for (library, skip) in &self.view.skipped {
            info!("{library}: skipped by {}", cite("skip-drivers", skip));
        }
        for device in &self.view.devices {
            info!("{}: {}", self.view.describe(device), self.view.steps(device).join("; "));
            if device.compat() == Some(Compat::None) && startup::machine_at_start().is_none() {
                info!("#{} keeps the override. {}", device.index, load_order_advice());
            }
        }
    }

    /// Warns of the first visible GPU whose kernels will fault, unless a rule asks for its ISA.
    fn warn_of_incompatible_code(&self, rules: &Rules) {
        let will_fault = |device: &&Device| {
            device.compat() == Some(Compat::None)
                && rules.isa_rule_for(&device.properties).is_none()
        };
        let device =
            self.view.visible().find(will_fault).filter(|_| !rules.leaves_overrides_alone());
        let Some(device) = device else { return };
        let value = device.compiles_for.map(Isa::as_override).unwrap_or_default();
        let fix = match startup::machine_at_start() {
            Some(_) => "Start the program with `clsteer run`, or unset that".to_owned(),
            None => load_order_advice(),
        };
        let gpu = self.view.describe(device);
        warn!("{gpu} cannot run the code that {OVERRIDE}={value} gives it. {fix}");
    }
}

fn load_order_advice() -> String {
    let own = LoadedObject::own().map(|own| own.path().display().to_string()).unwrap_or_default();
    format!(
        "AMD's runtime started before clsteer was loaded: set OCL_ICD_FILENAMES={own}, or run \
         `sudo clsteer install`"
    )
}

/// The machine's GPUs. Reading sysfs is most of the start-up time that we add, so this reuses what
/// the ROCr hooks have read.
fn current_machine(platforms: &[ReportedPlatform], Settings { rules, env }: &Settings) -> Machine {
    let mut machine = match startup::machine_at_start() {
        Some(machine) => machine.clone(),
        None => read_machine(platforms, env, rules.needed_detail()),
    };
    // The log names each GPU's model.
    if (log_enabled!(Level::Info) || rules.needs_models()) && machine.hardware.models.is_empty() {
        read_model_names(&mut machine, platforms);
    }
    add_driver_info(&mut machine, platforms);
    machine
}

/// Whether the process has loaded MIOpen's OpenCL back end.
///
/// That passes a device's name to the assembler, so the name must be the ISA that the driver
/// compiles for. The HIP back end has the same file name, but does not import `clGetDeviceInfo`.
fn has_miopen() -> bool {
    let asks_opencl = |object: &LoadedObject| {
        let entries = Got::new(object).and_then(|got| got.entries_for(b"clGetDeviceInfo"));
        entries.is_some_and(|entries| !entries.is_empty())
    };
    LoadedObject::all_named("MIOpen").iter().any(asks_opencl)
}
