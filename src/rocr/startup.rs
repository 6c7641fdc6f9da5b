//! The plan for one start of the runtime, in the form in which the hooks need it.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString};

use log::info;

use super::hip;
use crate::config::{Rules, load};
use crate::gpu::{Hardware, Isa, PciAddress, addresses};
use crate::policy::env::driver_env;
use crate::policy::{Machine, RocrChanges, amd, env_journal};
use crate::sys::Env;
use crate::sys::sync::{Latest, protected};

/// Without it, AMD's own build loads no tool in a process that has PyTorch.
const ALLOW_TOOLS: &[u8] = b"HSA_TOOLS_ROCPROFILER_V1_TOOLS";

pub struct Start {
    /// The drivers' variables as the process has them.
    environment: Env,
    /// With the overrides as the user set them, and with what we change.
    pub machine: Machine,
    /// The GPUs that `ROCR_VISIBLE_DEVICES` names, skipped ones too. The other masks count in these.
    pub listed: Vec<PciAddress>,
    /// The GPUs that get another ISA than the process's variables say.
    pub surprising: Vec<PciAddress>,
    /// What `getenv` is to give for ROCR's list and for the overrides.
    env: BTreeMap<Vec<u8>, CString>,
    /// For a runtime without per-node overrides: the global one, by the number of KFD's directory.
    override_by_node: BTreeMap<u32, Option<CString>>,
}

/// One for runtimes without per-node overrides, and one for those with. A process can have both.
static STARTS: [Latest<Start>; 2] = [const { Latest::new() }; 2];

/// `None` until a runtime of this kind has begun to start under our hooks.
pub fn decided(has_node_overrides: bool) -> Option<&'static Start> {
    STARTS[usize::from(has_node_overrides)].get()
}

thread_local! {
    static UNDER_WAY: Cell<Option<&'static Start>> = const { Cell::new(None) };
}

/// The start that this thread is completing. `None` for a runtime that we have not hooked, such as
/// a wheel's own copy that was loaded after OpenCL started.
pub fn complete() -> Option<&'static Start> {
    UNDER_WAY.take()
}

/// The machine as AMD's runtime in this process found it, in the detail that the rules need.
/// `None` if we were not in time.
pub fn machine_at_start() -> Option<&'static Machine> {
    decided(true).or(decided(false)).map(|start| &start.machine)
}

/// The runtime comes here several times in one start, and again if the program restarts it.
pub fn decide(has_node_overrides: bool) {
    protected(|| {
        let env = Env::current();
        let environment = driver_env(&env);
        if decided(has_node_overrides).is_none_or(|start| start.environment != environment) {
            let start = Start::new(&env, &load::get().rules, has_node_overrides);
            STARTS[usize::from(has_node_overrides)].set(Box::leak(Box::new(start)));
        }
        UNDER_WAY.set(decided(has_node_overrides));
    });
}

fn c_string(text: impl Into<Vec<u8>>) -> CString {
    CString::new(text).expect("it is made of numbers, or came from the environment")
}

impl Start {
    fn new(env: &Env, rules: &Rules, has_node_overrides: bool) -> Self {
        let mut real = Machine::new(Hardware::read(env.sysfs(), rules.needed_detail()), env);
        real.has_node_overrides = Some(has_node_overrides);
        let undone = env_journal::undo_overrides(&real.environment);
        let mut machine = Machine { environment: real.environment.with(&undone), ..real.clone() };

        let mut changes = RocrChanges::new(&machine, rules);
        let listed = addresses(&real.rocr_gpus());
        // Our own per-node variables tell HIP's programs what to expect, also on an old runtime.
        if undone.iter().any(|(name, _)| name.starts_with(&format!("{}_", amd::OVERRIDE))) {
            real.has_node_overrides = Some(true);
        }
        let surprising = hip::withhold_surprises(&mut changes, &listed, &machine, &real);
        log_changes(&changes);
        machine.amd_runtime = changes;

        let mut override_by_node = BTreeMap::new();
        for gpu in &machine.gpus {
            if let (Some(node), Some(change)) =
                (gpu.kfd_node, machine.amd_runtime.isa_at(gpu.address))
            {
                override_by_node.insert(node, change.given.map(Isa::as_override).map(c_string));
            }
        }
        let env = variables_for(&machine, &listed);
        let environment = real.environment;
        Self { environment, machine, listed, surprising, env, override_by_node }
    }

    /// Whether HIP or OpenCL must not get the runtime's list of GPUs as it is.
    pub fn has_work_for_tool(&self) -> bool {
        !self.surprising.is_empty() || self.lists_skipped_gpu()
    }

    pub fn lists_skipped_gpu(&self) -> bool {
        self.listed.iter().any(|&gpu| self.machine.amd_runtime.skips(gpu))
    }

    /// The outer `None` leaves the answer to the real environment; the inner one means unset.
    pub fn variable(&self, name: &[u8]) -> Option<Option<&CStr>> {
        if name == ALLOW_TOOLS && self.has_work_for_tool() {
            return Some(Some(c"1"));
        }
        let is_ours = name == amd::ROCR_VISIBLE_DEVICES.as_bytes()
            || name.starts_with(amd::OVERRIDE.as_bytes());
        is_ours.then(|| self.env.get(name).map(CString::as_c_str))
    }

    /// Likewise.
    pub fn override_for(&self, kfd_node: u32) -> Option<Option<&CStr>> {
        self.override_by_node.get(&kfd_node).map(Option::as_deref)
    }

    pub fn skips_node(&self, kfd_node: u32) -> bool {
        let mut skipped = self.machine.amd_runtime.skipped.iter();
        skipped
            .any(|&gpu| self.machine.gpu_at(gpu).is_some_and(|gpu| gpu.kfd_node == Some(kfd_node)))
    }
}

/// The values that `getenv` gives the runtime for its visibility mask and its overrides.
///
/// A skipped GPU takes no index in the mask, so that is renumbered to name the GPUs that it did.
/// The GPU keeps its node's number, and so the per-node overrides keep theirs.
fn variables_for(machine: &Machine, listed: &[PciAddress]) -> BTreeMap<Vec<u8>, CString> {
    let Machine { environment, amd_runtime: changes, .. } = machine;
    let mut values: BTreeMap<String, String> =
        amd::overrides(environment).map(|(name, value)| (name.into(), value.into())).collect();
    for change in &changes.isas {
        if let Some(number) = amd::node_number(&machine.hardware, change.address) {
            values.insert(amd::node_override(number), amd::node_override_value(change.given));
        }
    }

    let mut mask = environment.get(amd::ROCR_VISIBLE_DEVICES).map(str::to_owned);
    if mask.is_some() && !changes.skipped.is_empty() {
        let mut started = addresses(&amd::numbered(&machine.gpus));
        started.retain(|&gpu| !changes.skips(gpu));
        mask = Some(amd::indexes_of(listed, &started));
    }
    values.extend(mask.map(|mask| (amd::ROCR_VISIBLE_DEVICES.into(), mask)));
    values.into_iter().map(|(name, value)| (name.into(), c_string(value))).collect()
}

fn log_changes(changes: &RocrChanges) {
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
