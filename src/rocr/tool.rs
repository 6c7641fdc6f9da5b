//! clsteer as an HSA tool, which replaces `hsa_iterate_agents` to change the GPUs of HIP and OpenCL.
//!
//! ROCr treats any loaded library that exports `HSA_AMD_TOOL_PRIORITY` as a tool, and lets it change
//! its API table. The C types are those of `hsa_api_trace.h` and `hsa.h`; an *agent* is a CPU or GPU.

use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute;
use std::panic::{AssertUnwindSafe, catch_unwind};

use log::warn;

use super::hip;
use super::startup::{self, StartupPlan};
use crate::gpu::{PciAddress, Topology};
use crate::sys::dl::{Library, LoadedObject};
use crate::sys::sync::{Latest, Locked, protected};

/// A copy of ROCr that has our hook, and the plan that it was initialised with.
struct HookedRuntime {
    original: AgentFunctions,
    plan: &'static StartupPlan,
}

/// `hsa_iterate_agents` carries no handle, so each runtime in the process gets a numbered hook.
static HOOKS: [IterateAgents; 3] = [iterate_agents::<0>, iterate_agents::<1>, iterate_agents::<2>];
static RUNTIMES: [Latest<HookedRuntime>; 3] = [const { Latest::new() }; 3];

/// Hooks `hsa_iterate_agents`, if the plan for this runtime needs that.
///
/// # Safety
/// `table` is NULL, or the runtime's own, which no other thread uses while it starts.
pub unsafe fn on_load(table: *mut ApiTable) {
    let Some(plan) = startup::finish().filter(|plan| plan.needs_tool()) else { return };
    // SAFETY: the table is NULL or the runtime's.
    let core = unsafe { core_table(table) };
    if core.and_then(|core| hook_iterate_agents(core, plan)).is_none() {
        warn!("AMD's runtime has an unknown API table, so HIP may see a GPU of an unexpected ISA");
    }
}

/// # Safety
/// As [`on_load`].
unsafe fn core_table<'t>(table: *mut ApiTable) -> Option<&'t mut CoreTable> {
    // SAFETY: every table starts with its version, and we go on only if that says it is large
    // enough and laid out as we know it.
    unsafe {
        if !table.cast::<ApiTableVersion>().as_ref()?.is_known::<ApiTable>(3) {
            return None;
        }
        let core = (*table).core;
        if !core.cast::<ApiTableVersion>().as_ref()?.is_known::<CoreTable>(2) {
            return None;
        }
        core.as_mut()
    }
}

fn hook_iterate_agents(core: &mut CoreTable, plan: &'static StartupPlan) -> Option<()> {
    static NUMBERING: Locked<()> = Locked::new(());
    let original = AgentFunctions {
        iterate_agents: core.iterate_agents?,
        get_agent_info: core.get_agent_info?,
    };
    let is_original = |other: IterateAgents| std::ptr::fn_addr_eq(other, original.iterate_agents);
    if HOOKS.into_iter().any(is_original) {
        return Some(());
    }
    // A runtime that starts again keeps its number, and one that was unloaded gives it up.
    let is_gone = |other: &&HookedRuntime| {
        LoadedObject::containing(other.original.iterate_agents as usize).is_none()
    };
    let gone: Vec<&HookedRuntime> =
        RUNTIMES.iter().filter_map(Latest::get).filter(is_gone).collect();
    let is_free = |other: &HookedRuntime| {
        is_original(other.original.iterate_agents)
            || gone.iter().any(|gone| std::ptr::eq(*gone, other))
    };
    let number = NUMBERING.with(|()| {
        let number = RUNTIMES.iter().position(|slot| slot.get().is_none_or(is_free))?;
        RUNTIMES[number].set(Box::leak(Box::new(HookedRuntime { original, plan })));
        Some(number)
    })?;
    core.iterate_agents = Some(HOOKS[number]);
    Some(())
}

/// Our `hsa_iterate_agents`, for the runtime with index `N`.
unsafe extern "C-unwind" fn iterate_agents<const N: usize>(
    visit: Option<AgentCallback>,
    data: *mut c_void,
) -> HsaStatus {
    let runtime = RUNTIMES[N].get().expect("a hook is handed out only for a stored runtime");
    let ours = catch_unwind(AssertUnwindSafe(|| agents_for(visit?, runtime)));
    let (Ok(Some(agents)), Some(visit)) = (ours, visit) else {
        // SAFETY: this is the very call that the caller meant to make.
        return unsafe { (runtime.original.iterate_agents)(visit, data) };
    };
    for agent in agents {
        // SAFETY: the caller gave this function and its data to be called with each agent.
        let status = unsafe { visit(agent, data) };
        if status != SUCCESS {
            return status;
        }
    }
    SUCCESS
}

/// The agents to give the library that `visit` is in. `None` leaves the list to the runtime, as for
/// every caller but HIP and OpenCL.
fn agents_for(
    visit: AgentCallback,
    HookedRuntime { original, plan }: &HookedRuntime,
) -> Option<Vec<Agent>> {
    let is_hip = hip::is_hip_code(visit as usize);
    if !is_hip && LoadedObject::named_and_containing("amdocl", visit as usize).is_none() {
        return None;
    }
    let agents = original.agents()?;
    let present: Vec<PciAddress> = agents.iter().filter_map(|&(_, address)| address).collect();
    let at = |wanted| agents.iter().filter(move |(_, address)| *address == wanted);
    // We know GPUs only by address, so change nothing if one is unknown or two share an address.
    let is_known = |&gpu: &PciAddress| plan.listed.contains(&gpu) && at(Some(gpu)).count() == 1;
    if !present.iter().all(is_known) {
        return None;
    }
    let gpus = protected(|| match is_hip {
        true => Some(hip::for_hip(plan, &present)),
        false => hip::for_opencl(plan, &present),
    })?;
    let (cpus, gpus) = (at(None), gpus.into_iter().flat_map(|gpu| at(Some(gpu))));
    Some(cpus.chain(gpus).map(|&(agent, _)| agent).collect())
}

/// Initialises this copy of ROCr and lists its GPUs. Only the command's probe process calls this.
pub fn start_and_list_gpus(runtime: Library) -> Option<Vec<PciAddress>> {
    let find = |name: &CStr| Some(runtime.symbol(name)?.as_ptr());
    // SAFETY: each function has the type that hsa.h gives the one of that name.
    let (init, iterate_agents, get_agent_info) = unsafe {
        (
            transmute::<*mut c_void, Init>(find(c"hsa_init")?),
            transmute::<*mut c_void, IterateAgents>(find(c"hsa_iterate_agents")?),
            transmute::<*mut c_void, GetAgentInfo>(find(c"hsa_agent_get_info")?),
        )
    };
    // SAFETY: hsa_init has no preconditions.
    if unsafe { init() } != SUCCESS {
        return None;
    }
    let agents = AgentFunctions { iterate_agents, get_agent_info }.agents()?;
    Some(agents.into_iter().filter_map(|(_, address)| address).collect())
}

/// One runtime's original functions.
#[derive(Clone, Copy)]
struct AgentFunctions {
    iterate_agents: IterateAgents,
    get_agent_info: GetAgentInfo,
}

impl AgentFunctions {
    /// Each agent, with its address if it is a GPU.
    fn agents(self) -> Option<Vec<(Agent, Option<PciAddress>)>> {
        let with_address = |agent| match self.attribute(agent, Attribute::DeviceType)? {
            DEVICE_TYPE_GPU => Some((agent, Some(self.pci_address(agent)?))),
            _ => Some((agent, None)),
        };
        self.all_agents()?.into_iter().map(with_address).collect()
    }

    fn all_agents(self) -> Option<Vec<Agent>> {
        unsafe extern "C-unwind" fn collect(agent: Agent, list: *mut c_void) -> HsaStatus {
            // SAFETY: `list` is the vector below, which nothing else uses during the call.
            unsafe { &mut *list.cast::<Vec<Agent>>() }.push(agent);
            SUCCESS
        }
        let mut agents: Vec<Agent> = Vec::new();
        // SAFETY: `collect` takes a pointer to just such a vector.
        let status = unsafe { (self.iterate_agents)(Some(collect), (&raw mut agents).cast()) };
        (status == SUCCESS).then_some(agents)
    }

    fn attribute(self, agent: Agent, attribute: Attribute) -> Option<u32> {
        let mut value = 0_u32;
        // SAFETY: the agent is this runtime's, and an `Attribute` has 32 bits.
        let status =
            unsafe { (self.get_agent_info)(agent, attribute as u32, (&raw mut value).cast()) };
        (status == SUCCESS).then_some(value)
    }

    fn pci_address(self, agent: Agent) -> Option<PciAddress> {
        let topology = Topology::from_packed(
            self.attribute(agent, Attribute::BusDeviceFunction)?.try_into().ok()?,
        );
        Some(PciAddress { domain: self.attribute(agent, Attribute::Domain)?, topology })
    }
}

/// The header of every API table.
#[repr(C)]
struct ApiTableVersion {
    major: u32,
    /// The table's size in bytes.
    size: u32,
    step: u32,
    reserved: u32,
}

/// The first fields of `HsaApiTable`.
#[repr(C)]
pub struct ApiTable {
    version: ApiTableVersion,
    core: *mut CoreTable,
}

/// The first fields of `CoreApiTable`.
#[repr(C)]
struct CoreTable {
    version: ApiTableVersion,
    earlier_functions: [usize; 5],
    iterate_agents: Option<IterateAgents>,
    get_agent_info: Option<GetAgentInfo>,
}

impl ApiTableVersion {
    /// Whether the table has the layout of `Table`. That changes only with the major version.
    fn is_known<Table>(&self, newest: u32) -> bool {
        (1..=newest).contains(&self.major) && self.size as usize >= size_of::<Table>()
    }
}

type HsaStatus = c_int;
const SUCCESS: HsaStatus = 0;
const DEVICE_TYPE_GPU: u32 = 1;

/// The attributes of an agent that we ask for. Each is a 32-bit number.
#[derive(Clone, Copy)]
enum Attribute {
    DeviceType = 17,
    BusDeviceFunction = 0xA006,
    Domain = 0xA00F,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Agent(u64);

/// The runtime lets a C++ exception pass from this callback to its own caller, and so do we.
type AgentCallback = unsafe extern "C-unwind" fn(Agent, *mut c_void) -> HsaStatus;
type IterateAgents = unsafe extern "C-unwind" fn(Option<AgentCallback>, *mut c_void) -> HsaStatus;
type GetAgentInfo = unsafe extern "C" fn(Agent, u32, *mut c_void) -> HsaStatus;
type Init = unsafe extern "C" fn() -> HsaStatus;
