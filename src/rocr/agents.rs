//! The runtime's CPUs and GPUs, which it calls agents. The types are those of `hsa.h`.

use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute;

use crate::host::library::Library;
use crate::inventory::{PciAddress, Topology};

pub(super) type Status = c_int;
pub(super) const SUCCESS: Status = 0;
const DEVICE_TYPE_GPU: u32 = 1;

/// The attributes of an agent that we ask for. Each is a 32-bit number.
#[derive(Clone, Copy)]
enum Number {
    DeviceType = 17,
    BusDeviceFunction = 0xA006,
    Domain = 0xA00F,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Agent(u64);

/// The runtime lets a C++ exception pass from this callback to its own caller, and so do we.
pub(super) type Visit = unsafe extern "C-unwind" fn(Agent, *mut c_void) -> Status;
pub(super) type IterateAgents = unsafe extern "C-unwind" fn(Option<Visit>, *mut c_void) -> Status;
pub(super) type GetAgentInfo = unsafe extern "C" fn(Agent, u32, *mut c_void) -> Status;
type Init = unsafe extern "C" fn() -> Status;

/// One runtime's own functions.
#[derive(Clone, Copy)]
pub(super) struct Functions {
    pub iterate_agents: IterateAgents,
    pub get_agent_info: GetAgentInfo,
}

/// Starts the runtime that this library is, and lists its GPUs. It is for a probing child.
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
    let agents = Functions { iterate_agents, get_agent_info }.agents()?;
    Some(agents.into_iter().filter_map(|(_, address)| address).collect())
}

impl Functions {
    /// Each agent, with its address if it is a GPU.
    pub fn agents(self) -> Option<Vec<(Agent, Option<PciAddress>)>> {
        let with_address = |agent| match self.number(agent, Number::DeviceType)? {
            DEVICE_TYPE_GPU => Some((agent, Some(self.address_of(agent)?))),
            _ => Some((agent, None)),
        };
        self.all_agents()?.into_iter().map(with_address).collect()
    }

    fn all_agents(self) -> Option<Vec<Agent>> {
        unsafe extern "C-unwind" fn collect(agent: Agent, list: *mut c_void) -> Status {
            // SAFETY: `list` is the vector below, which nothing else uses during the call.
            unsafe { &mut *list.cast::<Vec<Agent>>() }.push(agent);
            SUCCESS
        }
        let mut agents: Vec<Agent> = Vec::new();
        // SAFETY: `collect` takes a pointer to just such a vector.
        let status = unsafe { (self.iterate_agents)(Some(collect), (&raw mut agents).cast()) };
        (status == SUCCESS).then_some(agents)
    }

    fn number(self, agent: Agent, attribute: Number) -> Option<u32> {
        let mut value = 0_u32;
        // SAFETY: the agent is this runtime's, and a `Number` has 32 bits.
        let status =
            unsafe { (self.get_agent_info)(agent, attribute as u32, (&raw mut value).cast()) };
        (status == SUCCESS).then_some(value)
    }

    fn address_of(self, agent: Agent) -> Option<PciAddress> {
        let topology =
            Topology::from_packed(self.number(agent, Number::BusDeviceFunction)?.try_into().ok()?);
        Some(PciAddress { domain: self.number(agent, Number::Domain)?, topology })
    }
}
