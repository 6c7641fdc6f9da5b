//! Plans one initialisation of ROCr: which GPUs it skips, and which ISA each of the others gets.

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

/// Unless this is set, AMD's build of ROCr loads no tool in a process that has PyTorch.
const ALLOW_TOOLS: &[u8] = b"HSA_TOOLS_ROCPROFILER_V1_TOOLS";

/// What the hooks tell ROCr during one `hsa_init`.
pub struct StartupPlan {
    /// The drivers' environment variables that the plan was made for.
    environment: Env,
    /// The machine with the overrides that the user set, and with our changes in `amd_runtime`.
    pub machine: Machine,
    /// The GPUs that `ROCR_VISIBLE_DEVICES` names, skipped ones too. The other masks count in these.
    pub listed: Vec<PciAddress>,
    /// The GPUs that get another ISA than the environment says.
    unexpected_isa: Vec<PciAddress>,
    /// The GPUs that HIP gets only if it has no other, as their ISAs do not go with the others'.
    pub last_for_hip: Vec<PciAddress>,
    /// What `getenv` returns for `ROCR_VISIBLE_DEVICES` and for the overrides.
    values: BTreeMap<Vec<u8>, CString>,
    /// For a runtime without per-node overrides: the value of the global one for each KFD node.
    override_by_node: BTreeMap<u32, Option<CString>>,
}

/// One for runtimes without per-node overrides, and one for those with. A process can have both.
static PLANS: [Latest<StartupPlan>; 2] = [const { Latest::new() }; 2];

/// The latest plan for this kind of runtime. `None` until one has begun to initialise under our hooks.
pub fn current_plan(has_node_overrides: bool) -> Option<&'static StartupPlan> {
    PLANS[usize::from(has_node_overrides)].get()
}

thread_local! {
    static IN_PROGRESS: Cell<Option<&'static StartupPlan>> = const { Cell::new(None) };
}

/// Takes the plan of the `hsa_init` that is ending on this thread. `None` for a runtime that we have
/// not hooked, such as a wheel's own copy that was loaded after OpenCL started.
pub fn finish() -> Option<&'static StartupPlan> {
    IN_PROGRESS.take()
}

/// The machine as ROCr found it, in the detail that the rules need. `None` unless we were loaded
/// before ROCr initialised.
pub fn machine_at_start() -> Option<&'static Machine> {
    current_plan(true).or(current_plan(false)).map(|plan| &plan.machine)
}

/// Makes the plan for the `hsa_init` that is beginning on this thread.
///
/// The runtime triggers this several times in one initialisation, and again if the program restarts
/// it. The plan is made anew only if the environment has changed.
pub fn begin(has_node_overrides: bool) {
    protected(|| {
        let env = Env::current();
        let environment = driver_env(&env);
        if current_plan(has_node_overrides).is_none_or(|plan| plan.environment != environment) {
            let plan = StartupPlan::new(&env, &load::get().rules, has_node_overrides);
            PLANS[usize::from(has_node_overrides)].set(Box::leak(Box::new(plan)));
        }
        IN_PROGRESS.set(current_plan(has_node_overrides));
    });
}

impl StartupPlan {
    fn new(env: &Env, rules: &Rules, has_node_overrides: bool) -> Self {
        let mut real = Machine::new(Hardware::read(env.sysfs(), rules.needed_detail()), env);
        real.has_node_overrides = Some(has_node_overrides);
        let undone = env_journal::undo_overrides(&real.environment);
        let mut machine = Machine { environment: real.environment.with(&undone), ..real.clone() };

        let mut changes = RocrChanges::new(&machine, rules);
        let listed = addresses(&real.rocr_gpus());
        // Per-node overrides that we exported tell HIP programs what to expect, also on an old runtime.
        if undone.iter().any(|(name, _)| name.starts_with(&format!("{}_", amd::OVERRIDE))) {
            real.has_node_overrides = Some(true);
        }
        let unexpected_isa = hip::revert_unexpected_isas(&mut changes, &listed, &machine, &real);
        let last_for_hip = hip::last_resort(&unexpected_isa, &listed, &machine, rules);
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
        let values = getenv_values(&machine, &listed);
        let environment = real.environment;
        Self {
            environment,
            machine,
            listed,
            unexpected_isa,
            last_for_hip,
            values,
            override_by_node,
        }
    }

    /// Whether the tool must correct the list of GPUs that HIP or OpenCL gets.
    pub fn needs_tool(&self) -> bool {
        !self.unexpected_isa.is_empty() || self.lists_skipped_gpu()
    }

    pub fn lists_skipped_gpu(&self) -> bool {
        self.listed.iter().any(|&gpu| self.machine.amd_runtime.skips(gpu))
    }

    /// The planned value of an environment variable. `None` leaves it to the real environment, and
    /// `Some(None)` means unset.
    pub fn getenv(&self, name: &[u8]) -> Option<Option<&CStr>> {
        if name == ALLOW_TOOLS && self.needs_tool() {
            return Some(Some(c"1"));
        }
        let is_ours = name == amd::ROCR_VISIBLE_DEVICES.as_bytes()
            || name.starts_with(amd::OVERRIDE.as_bytes());
        is_ours.then(|| self.values.get(name).map(CString::as_c_str))
    }

    /// The planned value of the global override while the runtime reads this node, as [`Self::getenv`].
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
/// A skipped GPU takes no index in the mask, so the mask is renumbered to name the same GPUs. The
/// per-node overrides are not, as a skipped GPU keeps its node.
fn getenv_values(machine: &Machine, listed: &[PciAddress]) -> BTreeMap<Vec<u8>, CString> {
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
        let mut remaining = addresses(&amd::numbered(&machine.gpus));
        remaining.retain(|&gpu| !changes.skips(gpu));
        mask = Some(amd::indexes_of(listed, &remaining));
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
            None => info!("{}: exempt from the override", change.address),
        }
    }
}

fn c_string(text: impl Into<Vec<u8>>) -> CString {
    CString::new(text).expect("it is made of numbers, or came from the environment")
}
