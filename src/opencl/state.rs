//! The state of the library: the platforms that it has adopted, and the view of their devices.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use log::{Level, info, log_enabled, warn};
use once_cell::race::OnceBox;

use super::device::{Device, ReportedPlatform};
use super::device_info::Answers;
use super::ffi::sys::{GetGlContextInfo, *};
use super::ffi::{DeviceId, DriverDevice, DriverFunctions, Error, PlatformId, Result, RootDevice};
use super::identify::{add_driver_info, read_machine, read_model_names};
use super::layer::LayerRequests;
use super::loader::LoaderId;
use super::patch::{HookState, HookedPlatform};
use super::platforms::PendingSort;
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
use crate::sys::sync::{Latest, Locked, unless_reentered};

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
    platform: HookedPlatform,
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

    pub fn add(&mut self, platform: HookedPlatform) -> &'static HookedPlatform {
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
        unpublish_all();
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

pub fn find(id: PlatformId) -> Option<&'static HookedPlatform> {
    entries().map(|entry| &entry.platform).find(|hooked| hooked.platform.id() == id)
}

pub fn platforms() -> Vec<&'static HookedPlatform> {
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
            let new = Snapshot::take(platforms(), load::get(), has_offline_context);
            new.relabelling_platforms().for_each(HookedPlatform::hook_binaries);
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
                snapshot.warn_of_incompatible_code(&load::get().rules);
            }
        }
        return snapshot;
    }
}

/// What the hooks of this number serve. `None` for a driver that calls its own table while we are
/// asking it for its devices.
#[inline]
pub fn served(number: usize) -> Option<&'static CachedTable> {
    TABLES[number].cached().or_else(|| served_by_new_snapshot(number))
}

#[cold]
fn served_by_new_snapshot(number: usize) -> Option<&'static CachedTable> {
    unless_reentered(snapshot)?.served.get(&number)
}

// From the adopted platforms to the view, and to what each table's hooks serve.

pub struct Snapshot {
    /// In the order of the view's machine.
    pub platforms: Vec<&'static HookedPlatform>,
    pub view: View,
    /// By the number of the table's hooks.
    pub served: BTreeMap<usize, CachedTable>,
    pub problems: Vec<Problem>,
    pub has_offline_context: bool,
}

impl Snapshot {
    pub fn take(
        platforms: Vec<&'static HookedPlatform>,
        settings: &Settings,
        has_offline_context: bool,
    ) -> Self {
        let rules = &settings.rules;
        #[cfg(debug_assertions)]
        assert!(!settings.env.is_on("CLSTEER_TEST_PANIC"), "a test asked for this panic");

        let keeps_indexes = rules.uses_indexes();
        let reported = |hooked: &&HookedPlatform| ReportedPlatform {
            arrival: if keeps_indexes { hooked.arrival } else { 0 },
            ..hooked.devices().reported(&hooked.platform)
        };
        let reported: Vec<ReportedPlatform> = platforms.iter().map(reported).collect();
        let mut view = View::new(&machine(&reported, settings), &reported, rules);
        if has_offline_context {
            view.keep_false_names();
        } else if view.has_repaired_name() && has_miopen() {
            info!("this program has loaded MIOpen, which assembles for a device's name");
            view.keep_false_names();
        }

        let mut served: BTreeMap<usize, CachedTable> = BTreeMap::new();
        for index in view.platform_order(platforms.len()) {
            if let HookState::Hooked(number) = platforms[index].steering {
                let table = served.entry(number).or_default();
                table.add_platform(platforms[index], index, &view, rules.is_pinned());
            }
        }
        Self { platforms, problems: view.problems(rules), view, served, has_offline_context }
    }

    /// The platforms that have a device whose binaries we relabel.
    pub fn relabelling_platforms(&self) -> impl Iterator<Item = &'static HookedPlatform> {
        let devices = self.view.devices.iter();
        let relabelled = devices.filter(|device| self.view.naming(device).relabelling.is_some());
        relabelled.map(|device| self.platforms[device.platform])
    }

    pub fn log_decisions(&self) {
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
    pub fn warn_of_incompatible_code(&self, rules: &Rules) {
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

/// Reading the kernel's files is most of what we add to a start, so it is done once.
fn machine(platforms: &[ReportedPlatform], Settings { rules, env }: &Settings) -> Machine {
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

/// MIOpen's OpenCL back end passes a device's name to the assembler, so there the name must be the
/// ISA that the driver compiles for. Its HIP back end has the same file name, and never asks us.
fn has_miopen() -> bool {
    let asks_opencl = |image: &LoadedObject| {
        let slots = Got::new(image).and_then(|imports| imports.entries_for(b"clGetDeviceInfo"));
        slots.is_some_and(|slots| !slots.is_empty())
    };
    LoadedObject::all_named("MIOpen").iter().any(asks_opencl)
}

// What the hooks of each table need, by the table's number. Reading it takes no lock.

pub const MAX_TABLES: usize = 24;

pub struct HookedTable {
    /// Set before the hooks are put into the table.
    driver: OnceLock<DriverFunctions>,
    /// What the driver gives for `clGetGLContextInfoKHR` by name.
    pub gl_info_by_name: OnceBox<GetGlContextInfo>,
    served: Latest<CachedTable>,
}

pub static TABLES: [HookedTable; MAX_TABLES] = [const {
    HookedTable { driver: OnceLock::new(), gl_info_by_name: OnceBox::new(), served: Latest::new() }
}; MAX_TABLES];

/// Takes a free number for the table of a driver with these functions.
pub fn reserve(driver: DriverFunctions) -> Option<usize> {
    TABLES.iter().position(|table| table.driver.set(driver).is_ok())
}

/// Sends every hook to the registry again, for a new view.
pub fn unpublish_all() {
    for table in &TABLES {
        table.served.clear();
    }
}

impl HookedTable {
    pub fn driver(&self) -> &DriverFunctions {
        self.driver.get().expect("hooks are handed out only for a reserved number")
    }

    /// Lets the table's hooks answer without the registry.
    pub fn publish(&self, served: &'static CachedTable) {
        self.served.set(served);
    }

    pub fn cached(&self) -> Option<&'static CachedTable> {
        self.served.get()
    }
}

// The view in terms of handles, as the hooks of one table serve it. It never changes once made.

const KNOWN_TYPES: cl_device_type = CL_DEVICE_TYPE_DEFAULT
    | CL_DEVICE_TYPE_CPU
    | CL_DEVICE_TYPE_GPU
    | CL_DEVICE_TYPE_ACCELERATOR
    | CL_DEVICE_TYPE_CUSTOM;

/// Drivers let stray bits pass beside a known one, so we do.
pub fn is_valid_type(device_type: cl_device_type) -> bool {
    device_type & KNOWN_TYPES != 0
}

#[derive(Default)]
pub struct CachedTable {
    /// In the order of the platform list, skipped ones last.
    platforms: Vec<CachedPlatform>,
    /// Every root device, hidden ones too, sorted by id.
    answers: Vec<(DeviceId, Answers)>,
}

pub struct CachedPlatform {
    pub hooked: &'static HookedPlatform,
    /// In the order that programs see.
    visible: Vec<DriverDevice>,
    /// The visible devices for each combination of the known types, and for `CL_DEVICE_TYPE_ALL`.
    by_type: [Vec<DriverDevice>; KNOWN_TYPES as usize + 1],
    of_all_types: Vec<DriverDevice>,
    /// The driver's own list is the right one, and no pin depends on it staying so.
    pub is_unchanged: bool,
    /// The driver is one of AMD's own.
    pub is_amd: bool,
    /// What to say when no device fits.
    pub not_found: Error,
}

impl CachedTable {
    /// `index` is the platform's in the machine that `view` was made of.
    pub fn add_platform(
        &mut self,
        hooked: &'static HookedPlatform,
        index: usize,
        view: &View,
        is_pinned: bool,
    ) {
        let list = hooked.devices();
        let shown = view.platforms.iter().find(|shown| shown.platform == index);
        let ordinals: Vec<usize> = shown
            .iter()
            .flat_map(|shown| &shown.visible)
            .map(|&device| view.devices[device].ordinal)
            .collect();
        let visible: Vec<&RootDevice> = ordinals.iter().map(|&nth| &list.devices[nth]).collect();
        let is_amd = shown.is_some_and(|shown| shown.driver.is_amd());

        let positions = visible.iter().map(|root| root.device.id()).zip(0..).collect();
        for identity in view.devices.iter().filter(|device| device.platform == index) {
            let device = list.devices[identity.ordinal].device;
            let naming = view.naming(identity);
            self.answers.push((device.id(), Answers::new(device, identity, naming, &positions)));
        }
        self.answers.sort_by_key(|&(device, _)| device);

        let is_drivers_list = ordinals.iter().copied().eq(0..list.devices.len());
        let types = types_with_default(&visible);
        let of_type = |wanted| {
            let fitting = visible.iter().zip(&types).filter(|&(_, bits)| bits & wanted != 0);
            fitting.map(|(root, _)| root.device).collect()
        };
        let in_all = visible.iter().filter(|root| root.is_in_all);
        self.platforms.push(CachedPlatform {
            hooked,
            visible: visible.iter().map(|root| root.device).collect(),
            by_type: std::array::from_fn(|wanted| of_type(wanted as cl_device_type)),
            of_all_types: in_all.map(|root| root.device).collect(),
            is_unchanged: !is_pinned && shown.is_some() && is_drivers_list,
            is_amd,
            not_found: list.error.unwrap_or(CL_DEVICE_NOT_FOUND),
        });
    }

    /// With no id it is the table's first platform, as it is to a driver.
    #[inline(always)]
    pub fn platform(&self, id: Option<PlatformId>) -> Result<&CachedPlatform> {
        let found = match id {
            Some(id) => self.platforms.iter().find(|served| served.hooked.platform.id() == id),
            None => self.platforms.first(),
        };
        found.ok_or(CL_INVALID_PLATFORM)
    }

    /// `None` for what is not a root device.
    #[inline(always)]
    pub fn answers(&self, device: DeviceId) -> Option<&Answers> {
        let position = self.answers.binary_search_by_key(&device, |&(id, _)| id).ok()?;
        Some(&self.answers[position].1)
    }
}

impl CachedPlatform {
    pub fn visible(&self) -> impl Iterator<Item = DriverDevice> {
        self.visible.iter().copied()
    }

    #[inline(always)]
    pub fn visible_of_type(&self, device_type: cl_device_type) -> &[DriverDevice] {
        match device_type {
            CL_DEVICE_TYPE_ALL => &self.of_all_types,
            _ => &self.by_type[(device_type & KNOWN_TYPES) as usize],
        }
    }
}

/// The default is the first device that is not a custom one, or else the driver's own default.
fn types_with_default(visible: &[&RootDevice]) -> Vec<cl_device_type> {
    let default = visible
        .iter()
        .position(|root| root.type_bits & CL_DEVICE_TYPE_CUSTOM == 0)
        .or_else(|| visible.iter().position(|root| root.can_be_default));
    let mut types: Vec<cl_device_type> =
        visible.iter().map(|root| root.type_bits & !CL_DEVICE_TYPE_DEFAULT).collect();
    if let Some(default) = default {
        types[default] |= CL_DEVICE_TYPE_DEFAULT;
    }
    types
}
