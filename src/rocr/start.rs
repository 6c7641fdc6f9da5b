//! The plan for one start of the runtime, in the form in which the hooks need it.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};

use log::info;

use crate::apis::DriverEnvironment;
use crate::apis::rocr::{Changes, Runtime};
use crate::config::{Api, Rules};
use crate::host::Variables;
use crate::host::image::Image;
use crate::host::latest::Latest;
use crate::inventory::{Gpu, Hardware, Isa};
use crate::reentry::protected;
use crate::settings;

pub struct Start {
    hardware: Hardware,
    environment: DriverEnvironment,
    changes: Changes,
    /// What `getenv` is to give for these names.
    variables: BTreeMap<Vec<u8>, Option<CString>>,
    /// For a runtime without per-node overrides: the global one, by the number of KFD's directory.
    override_by_node: BTreeMap<u32, Option<CString>>,
    skipped_files: Vec<String>,
}

/// One for runtimes without per-node overrides, and one for those with. A process can have both.
static STARTS: [Latest<Start>; 2] = [const { Latest::new() }; 2];

/// `None` until a runtime of this kind has begun to start under our hooks.
pub fn decided(has_node_overrides: bool) -> Option<&'static Start> {
    STARTS[usize::from(has_node_overrides)].get()
}

/// What AMD's runtime in this process really does differently. `None` if we were not in time.
pub fn changes_made() -> Option<&'static Changes> {
    decided(true).or(decided(false)).map(|start| &start.changes)
}

/// In the detail that the rules need. Reading it is most of what we add to the runtime's start.
pub fn hardware_at_start() -> Option<&'static Hardware> {
    decided(true).or(decided(false)).map(|start| &start.hardware)
}

/// The variables as the runtime found them. A program may set them at any time before its start.
pub fn environment_at_start() -> Option<&'static DriverEnvironment> {
    decided(true).or(decided(false)).map(|start| &start.environment)
}

/// The runtime comes here several times in one start, and again if the program restarts it.
pub fn decide(has_node_overrides: bool) {
    protected(|| {
        let variables = Variables::of_process();
        let environment = DriverEnvironment::of(&variables);
        if decided(has_node_overrides).is_none_or(|start| start.environment != environment) {
            let start = Start::new(&variables, &settings::get().rules, has_node_overrides);
            STARTS[usize::from(has_node_overrides)].set(Box::leak(Box::new(start)));
        }
    });
}

const IN_HIPS_NAME: &str = "amdhip";

fn is_hip(image: &Image) -> bool {
    image.own_symbol(c"hipGetDeviceCount").is_some()
}

pub fn hip_library_at(address: usize) -> Option<Image> {
    Image::named_and_containing(IN_HIPS_NAME, address).filter(is_hip)
}

fn c_string(text: String) -> CString {
    CString::new(text).expect("it is made of numbers, or came from the environment")
}

impl Start {
    fn new(variables: &Variables, rules: &Rules, has_node_overrides: bool) -> Self {
        let hardware = Hardware::read(variables.sysfs(), rules.needed_detail());
        let (gpus, environment) = (Gpu::all(&hardware), DriverEnvironment::of(variables));
        let runtime = Runtime {
            hardware: &hardware,
            gpus: &gpus,
            environment: &environment,
            has_node_overrides,
        };
        let mut changes = runtime.changes(rules);
        let would_surprise_hip = !changes.isas.is_empty() && !rules.steers(Api::Hip);
        if would_surprise_hip && Image::all_named(IN_HIPS_NAME).iter().any(is_hip) {
            info!("this program has loaded HIP, which must find each GPU's ISA as it expects");
            changes.isas.clear();
        }
        log_changes(&changes);

        let variables = runtime.variables_for(&changes).into_iter();
        let variables = variables.map(|(name, value)| (name.into(), value.map(c_string))).collect();
        let (mut override_by_node, mut skipped_files) = (BTreeMap::new(), Vec::new());
        for gpu in &gpus {
            if let (Some(node), Some(change)) = (gpu.kfd_node, changes.isa_at(gpu.address)) {
                override_by_node.insert(node, change.given.map(Isa::as_override).map(c_string));
            }
            if let (Some(file), true) = (gpu.render_node, changes.skips(gpu.address)) {
                skipped_files.push(file.to_string());
            }
        }
        Self { hardware, environment, changes, variables, override_by_node, skipped_files }
    }

    /// The outer `None` leaves the answer to the real environment; the inner one means unset.
    pub fn variable(&self, name: &[u8]) -> Option<Option<&CStr>> {
        self.variables.get(name).map(Option::as_deref)
    }

    /// Likewise.
    pub fn override_for(&self, kfd_node: u32) -> Option<Option<&CStr>> {
        self.override_by_node.get(&kfd_node).map(Option::as_deref)
    }

    pub fn skips_file(&self, path: &[u8]) -> bool {
        self.skipped_files.iter().any(|file| file.as_bytes() == path)
    }
}

fn log_changes(changes: &Changes) {
    for address in &changes.skipped {
        info!("{address}: AMD's runtime skips it");
    }
    for change in &changes.isas {
        match change.given {
            Some(isa) => info!("{}: AMD's runtime compiles for {isa}", change.address),
            None => info!("{}: spared the override", change.address),
        }
    }
}
