//! clsteer as an HSA tool, which changes the list of GPUs that HIP and OpenCL get.
//!
//! The runtime takes any loaded library that exports `HSA_AMD_TOOL_PRIORITY` for a tool, which may
//! change its table of functions. The types are those of `hsa_api_trace.h`.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

use log::warn;

use super::agents::{Agent, Functions, GetAgentInfo, IterateAgents, SUCCESS, Status, Visit};
use super::start::{self, Start};
use super::{agent_list, hip};
use crate::host::image::Image;
use crate::host::latest::Latest;
use crate::host::lock::Locked;
use crate::inventory::PciAddress;
use crate::reentry::protected;

/// How every table starts.
#[repr(C)]
struct Version {
    major: u32,
    /// The table's size in bytes.
    size: u32,
    step: u32,
    reserved: u32,
}

/// The start of the table that a tool is given.
#[repr(C)]
pub struct ApiTable {
    version: Version,
    core: *mut CoreTable,
}

#[repr(C)]
struct CoreTable {
    version: Version,
    earlier_functions: [usize; 5],
    iterate_agents: Option<IterateAgents>,
    get_agent_info: Option<GetAgentInfo>,
}

/// A copy of the runtime, and what it was told when it started.
struct Runtime {
    own: Functions,
    start: &'static Start,
}

/// `hsa_iterate_agents` carries no handle, so each runtime in the process gets a numbered hook.
static HOOKS: [IterateAgents; 3] = [iterate_agents::<0>, iterate_agents::<1>, iterate_agents::<2>];
static RUNTIMES: [Latest<Runtime>; 3] = [const { Latest::new() }; 3];

impl Version {
    /// A new major version is one whose layout has changed.
    fn is_known<Table>(&self, newest: u32) -> bool {
        (1..=newest).contains(&self.major) && self.size as usize >= size_of::<Table>()
    }
}

/// # Safety
/// `table` is NULL, or the runtime's own, which no other thread uses while it starts.
pub unsafe fn on_load(table: *mut ApiTable) {
    let Some(start) = start::complete().filter(|start| start.has_work_for_tool()) else { return };
    // SAFETY: the table is NULL or the runtime's.
    let core = unsafe { core_table(table) };
    if core.and_then(|core| replace_function(core, start)).is_none() {
        warn!("AMD's runtime has a table that we do not know, so HIP may see a spared GPU");
    }
}

/// # Safety
/// As [`on_load`].
unsafe fn core_table<'t>(table: *mut ApiTable) -> Option<&'t mut CoreTable> {
    // SAFETY: every table starts with its version, and we go on only if that says it is large
    // enough and laid out as we know it.
    unsafe {
        if !table.cast::<Version>().as_ref()?.is_known::<ApiTable>(3) {
            return None;
        }
        let core = (*table).core;
        if !core.cast::<Version>().as_ref()?.is_known::<CoreTable>(2) {
            return None;
        }
        core.as_mut()
    }
}

fn replace_function(core: &mut CoreTable, start: &'static Start) -> Option<()> {
    static NUMBERING: Locked<()> = Locked::new(());
    let own =
        Functions { iterate_agents: core.iterate_agents?, get_agent_info: core.get_agent_info? };
    let is_own = |other: IterateAgents| std::ptr::fn_addr_eq(other, own.iterate_agents);
    if HOOKS.into_iter().any(is_own) {
        return Some(());
    }
    // A runtime that starts again keeps its number, and one that was unloaded gives it up.
    let is_gone = |other: &&Runtime| Image::containing(other.own.iterate_agents as usize).is_none();
    let gone: Vec<&Runtime> = RUNTIMES.iter().filter_map(Latest::get).filter(is_gone).collect();
    let is_free = |other: &Runtime| {
        is_own(other.own.iterate_agents) || gone.iter().any(|gone| std::ptr::eq(*gone, other))
    };
    let number = NUMBERING.with(|()| {
        let number = RUNTIMES.iter().position(|slot| slot.get().is_none_or(is_free))?;
        RUNTIMES[number].set(Box::leak(Box::new(Runtime { own, start })));
        Some(number)
    })?;
    core.iterate_agents = Some(HOOKS[number]);
    Some(())
}

unsafe extern "C-unwind" fn iterate_agents<const N: usize>(
    visit: Option<Visit>,
    data: *mut c_void,
) -> Status {
    let runtime = RUNTIMES[N].get().expect("a hook is handed out only for a stored runtime");
    let ours = catch_unwind(AssertUnwindSafe(|| agents_for(visit?, runtime)));
    let (Ok(Some(agents)), Some(visit)) = (ours, visit) else {
        // SAFETY: this is the very call that the caller meant to make.
        return unsafe { (runtime.own.iterate_agents)(visit, data) };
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

/// `None` leaves the list to the runtime, as for every caller but HIP and OpenCL.
fn agents_for(visit: Visit, Runtime { own, start }: &Runtime) -> Option<Vec<Agent>> {
    let is_hip = hip::is_hips_code(visit as usize);
    if !is_hip && Image::named_and_containing("amdocl", visit as usize).is_none() {
        return None;
    }
    let agents = own.agents()?;
    let present: Vec<PciAddress> = agents.iter().filter_map(|&(_, address)| address).collect();
    let at = |wanted| agents.iter().filter(move |(_, address)| *address == wanted);
    // We know a GPU only by its address, and must not hand on two for one, or drop a stranger.
    let is_known = |&gpu: &PciAddress| start.listed.contains(&gpu) && at(Some(gpu)).count() == 1;
    if !present.iter().all(is_known) {
        return None;
    }
    let gpus = protected(|| match is_hip {
        true => Some(agent_list::for_hip(start, &present)),
        false => agent_list::for_opencl(start, &present),
    })?;
    let (cpus, gpus) = (at(None), gpus.into_iter().flat_map(|gpu| at(Some(gpu))));
    Some(cpus.chain(gpus).map(|&(agent, _)| agent).collect())
}
