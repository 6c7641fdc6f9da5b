//! Asks a driver about its devices. Any answer may be an error, or nonsense.

use std::ffi::c_void;

use super::Platform;
use crate::cl::sys::*;
use crate::cl::{Error, Handle, ask_list, ask_text, ask_value};
use crate::machine::{
    AMD, DeviceClaims, DeviceType, NVIDIA, PciAddress, PlatformClaims, Topology, Uuid,
};

/// A root device of a platform.
#[derive(Clone)]
pub struct Listed {
    pub handle: Handle,
    pub types: cl_device_type,
    /// The driver lists it under `CL_DEVICE_TYPE_ALL`, as it need not a custom device.
    pub is_in_all: bool,
    pub claims: DeviceClaims,
}

#[derive(Clone, Default)]
pub struct DeviceList {
    /// In the driver's order.
    pub devices: Vec<Listed>,
    /// Why there are none, if the driver gave another reason than that there are none.
    pub error: Option<Error>,
}

/// A device of several types counts as the first of these that it has.
const TYPES: [(cl_device_type, DeviceType); 3] = [
    (CL_DEVICE_TYPE_GPU, DeviceType::Gpu),
    (CL_DEVICE_TYPE_ACCELERATOR, DeviceType::Accelerator),
    (CL_DEVICE_TYPE_CPU, DeviceType::Cpu),
];

impl Platform {
    /// Starts the devices, after which some drivers no longer survive a fork.
    pub fn list_devices(&self) -> DeviceList {
        let all = self.handles(CL_DEVICE_TYPE_ALL);
        let error = all.as_ref().err().copied().filter(|&error| error != CL_DEVICE_NOT_FOUND);
        let all = all.unwrap_or_default();
        let mut custom = self.handles(CL_DEVICE_TYPE_CUSTOM).unwrap_or_default();
        custom.retain(|handle| !all.contains(handle));
        let handles = all
            .iter()
            .map(|&handle| (handle, true))
            .chain(custom.into_iter().map(|handle| (handle, false)));
        let devices = handles.map(|(handle, is_in_all)| {
            let types = self.types(handle);
            Listed { handle, types, is_in_all, claims: self.device_claims(handle, types) }
        });
        DeviceList { devices: devices.collect(), error }
    }

    /// The platform's claims, with those of its devices.
    pub fn claims_with(&self, list: &DeviceList) -> PlatformClaims {
        PlatformClaims {
            devices: list.devices.iter().map(|device| device.claims.clone()).collect(),
            ..self.claims.clone()
        }
    }

    /// One of the driver's own `clGetDeviceInfo` queries, for the `ask_…` functions of [`crate::cl`].
    ///
    /// # Safety
    /// `device` is this platform's, and the result is called with the room that it is told of.
    pub unsafe fn query(
        &self,
        device: Handle,
        name: cl_uint,
    ) -> impl Fn(usize, *mut c_void, *mut usize) -> cl_int {
        let get_info = self.calls.get_device_info;
        // SAFETY: the caller's promise.
        move |room, value, size| unsafe { get_info(device.0, name, room, value, size) }
    }

    fn handles(&self, types: cl_device_type) -> Result<Vec<Handle>, Error> {
        // SAFETY: the function is the platform's, and `ask_list` passes the room that it states.
        ask_list(|room, list, count| unsafe {
            (self.calls.get_device_ids)(self.handle.0, types, room, list, count)
        })
    }

    fn types(&self, device: Handle) -> cl_device_type {
        let is_listed_as =
            |bit: &cl_device_type| self.handles(*bit).is_ok_and(|list| list.contains(&device));
        // SAFETY: the driver has just listed the device.
        ask_value(unsafe { self.query(device, CL_DEVICE_TYPE) })
            .unwrap_or_else(|| TYPES.iter().map(|(bit, _)| *bit).filter(is_listed_as).sum())
    }

    fn device_claims(&self, device: Handle, types: cl_device_type) -> DeviceClaims {
        // SAFETY: the driver has just listed the device.
        let query = |name| unsafe { self.query(device, name) };
        let text = |name| ask_text(query(name));
        let number = |name| ask_value::<u32>(query(name));
        let mut claims = DeviceClaims {
            name: text(CL_DEVICE_NAME).unwrap_or_default(),
            device_type: TYPES
                .iter()
                .find(|(bit, _)| types & bit != 0)
                .map_or(DeviceType::Custom, |known| known.1),
            vendor: text(CL_DEVICE_VENDOR).unwrap_or_default(),
            vendor_id: number(CL_DEVICE_VENDOR_ID).unwrap_or(0),
            driver_version: text(CL_DRIVER_VERSION).unwrap_or_default(),
            compute_units: number(CL_DEVICE_MAX_COMPUTE_UNITS).filter(|&units| units > 0),
            memory: ask_value::<u64>(query(CL_DEVICE_GLOBAL_MEM_SIZE))
                .filter(|bytes| (1..1 << 60).contains(bytes)),
            unified_memory: number(CL_DEVICE_HOST_UNIFIED_MEMORY).map(|flag| flag != 0),
            uuid: ask_value(query(CL_DEVICE_UUID_KHR)).map(Uuid).filter(|uuid| uuid.0 != [0; 16]),
            ..DeviceClaims::default()
        };
        if !claims.is_card() {
            return claims;
        }
        claims.pci_bus_info = ask_value(query(CL_DEVICE_PCI_BUS_INFO_KHR)).and_then(full_address);
        if claims.is_by(AMD) {
            claims.board = text(CL_DEVICE_BOARD_NAME_AMD);
            claims.pcie_id = number(CL_DEVICE_PCIE_ID_AMD)
                .and_then(|id| id.try_into().ok())
                .filter(|&id| id != 0);
            claims.topology = ask_value::<AmdTopology>(query(CL_DEVICE_TOPOLOGY_AMD))
                .filter(|answer| answer.kind == AmdTopology::PCIE)
                .map(|AmdTopology { bus, device, function, .. }| Topology {
                    bus,
                    device,
                    function,
                });
        } else if claims.is_by(NVIDIA) && claims.pci_bus_info.is_none() {
            let place = number(CL_DEVICE_PCI_BUS_ID_NV).zip(number(CL_DEVICE_PCI_SLOT_ID_NV));
            let domain = number(CL_DEVICE_PCI_DOMAIN_ID_NV).unwrap_or(0);
            claims.nvidia_address =
                place.and_then(|(bus, slot)| full_address([domain, bus, slot >> 3, slot & 7]));
        }
        claims
    }
}

/// All zeros is the host bridge: a driver's way of not knowing.
fn full_address(numbers @ [domain, bus, device, function]: [u32; 4]) -> Option<PciAddress> {
    let topology = Topology {
        bus: bus.try_into().ok()?,
        device: device.try_into().ok()?,
        function: function.try_into().ok()?,
    };
    (topology.is_well_formed() && numbers != [0; 4]).then_some(PciAddress { domain, topology })
}
