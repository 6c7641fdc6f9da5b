//! Queries a driver's devices. Any answer may be an error, or nonsense.

use super::guard::{ErrorCode, Result, check};
use super::platform::{DriverFunctions, DriverPlatform};
use super::reply::{InfoReply, ask_handles, ask_text, ask_value};
use super::sys::*;
use crate::gpu::{PciAddress, Topology, Uuid, Vendor};
use crate::opencl::device::{DeviceType, ReportedInfo, ReportedPlatform};

/// A `cl_device_id` as a plain number, which can be compared but not dereferenced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceId(pub usize);

impl DeviceId {
    /// The handles as a `clGet…Info` returns them.
    pub fn to_bytes(devices: &[Self]) -> Vec<u8> {
        devices.iter().flat_map(|device| device.0.to_ne_bytes()).collect()
    }
}

/// A device's handle, with its driver's original `clGetDeviceInfo`.
#[derive(Clone, Copy)]
pub struct DriverDevice {
    id: DeviceId,
    get_info: GetInfo,
}

impl From<DriverDevice> for usize {
    fn from(device: DriverDevice) -> Self {
        device.id.0
    }
}

impl DriverDevice {
    /// # Safety
    /// `device` belongs to the driver that has these functions, and outlives the result.
    pub unsafe fn from_raw(device: cl_device_id, driver: &DriverFunctions) -> Self {
        Self { id: DeviceId(device.expose_provenance()), get_info: driver.get_device_info }
    }

    pub fn id(self) -> DeviceId {
        self.id
    }

    pub fn belongs_to(self, driver: &DriverFunctions) -> bool {
        std::ptr::fn_addr_eq(self.get_info, driver.get_device_info)
    }

    /// The driver's own answer to a query.
    pub fn info(self, param_name: cl_uint, reply: InfoReply) -> Result {
        // SAFETY: the device is this driver's, and `InfoReply` holds valid buffers.
        check(unsafe {
            (self.get_info)(
                self.id.0 as cl_device_id,
                param_name,
                reply.param_value_size,
                reply.param_value,
                reply.param_value_size_ret,
            )
        })
    }

    pub fn text(self, param_name: cl_uint) -> Option<String> {
        ask_text(|reply| self.info(param_name, reply))
    }

    pub fn value<T: bytemuck::Pod>(self, param_name: cl_uint) -> Option<T> {
        ask_value(|reply| self.info(param_name, reply))
    }

    /// The device that this sub-device was split from. A parent outlives its sub-devices.
    pub fn parent(self) -> Option<Self> {
        match self.value(CL_DEVICE_PARENT_DEVICE)? {
            0 => None,
            parent => Some(Self { id: DeviceId(parent), ..self }),
        }
    }

    /// The devices whose memory this AMD device can reach, if it says that there are any.
    pub fn peers(self) -> Option<Vec<DeviceId>> {
        let count = self.value::<u32>(CL_DEVICE_NUM_P2P_DEVICES_AMD).filter(|&count| count > 0)?;
        let peers =
            ask_handles(count as usize, |reply| self.info(CL_DEVICE_P2P_DEVICES_AMD, reply));
        Some(peers.unwrap_or_default().into_iter().map(DeviceId).collect())
    }
}

/// A device that a platform lists, as opposed to a sub-device or one of AMD's offline devices.
#[derive(Clone)]
pub struct RootDevice {
    pub device: DriverDevice,
    pub type_bits: cl_device_type,
    /// The driver lists it under `CL_DEVICE_TYPE_ALL`, which may leave out custom devices.
    pub is_in_all: bool,
    /// The specification forbids a custom device to be the default, but some drivers have one.
    pub can_be_default: bool,
    pub reported: ReportedInfo,
}

/// All root devices of a platform.
#[derive(Clone, Default)]
pub struct DeviceList {
    /// In the driver's order.
    pub devices: Vec<RootDevice>,
    /// The error of `clGetDeviceIDs`, unless that was `CL_DEVICE_NOT_FOUND`.
    pub error: Option<ErrorCode>,
}

/// A device of several types counts as the first of these that it has.
const TYPES: [(cl_device_type, DeviceType); 3] = [
    (CL_DEVICE_TYPE_GPU, DeviceType::Gpu),
    (CL_DEVICE_TYPE_ACCELERATOR, DeviceType::Accelerator),
    (CL_DEVICE_TYPE_CPU, DeviceType::Cpu),
];

impl DeviceList {
    /// Lists and queries the devices. This initialises them, and some drivers then do not survive a fork.
    pub fn query(platform: &DriverPlatform) -> Self {
        let (mut devices, error) = match platform.devices(CL_DEVICE_TYPE_ALL) {
            Ok(devices) => (devices, None),
            Err(CL_DEVICE_NOT_FOUND) => (Vec::new(), None),
            Err(error) => (Vec::new(), Some(error)),
        };
        let count_in_all = devices.len();
        for custom in platform.devices(CL_DEVICE_TYPE_CUSTOM).unwrap_or_default() {
            if devices.iter().all(|listed| listed.id() != custom.id()) {
                devices.push(custom);
            }
        }
        let query = |(position, device): (usize, DriverDevice)| {
            let type_bits = type_bits(platform, device);
            RootDevice {
                device,
                type_bits,
                is_in_all: position < count_in_all,
                can_be_default: type_bits & CL_DEVICE_TYPE_CUSTOM == 0
                    || is_listed_as(platform, device, CL_DEVICE_TYPE_DEFAULT),
                reported: query_device(device, type_bits),
            }
        };
        Self { devices: devices.into_iter().enumerate().map(query).collect(), error }
    }

    /// What the driver reports about the platform and these devices.
    pub fn reported(&self, platform: &DriverPlatform) -> ReportedPlatform {
        let devices = self.devices.iter().map(|device| device.reported.clone()).collect();
        ReportedPlatform { devices, ..platform.reported().clone() }
    }
}

fn is_listed_as(
    platform: &DriverPlatform,
    device: DriverDevice,
    device_type: cl_device_type,
) -> bool {
    let listed = platform.devices(device_type).unwrap_or_default();
    listed.iter().any(|other| other.id() == device.id())
}

/// `CL_DEVICE_TYPE`, or if that fails, the types under which the driver lists the device.
fn type_bits(platform: &DriverPlatform, device: DriverDevice) -> cl_device_type {
    device.value(CL_DEVICE_TYPE).unwrap_or_else(|| {
        TYPES.iter().map(|&(bit, _)| bit).filter(|&bit| is_listed_as(platform, device, bit)).sum()
    })
}

/// Makes the `clGetDeviceInfo` queries that help to identify a device.
pub fn query_device(device: DriverDevice, type_bits: cl_device_type) -> ReportedInfo {
    let number = |name| device.value::<u32>(name);
    let known_type = TYPES.iter().find(|(bit, _)| type_bits & bit != 0);
    let mut reported = ReportedInfo {
        name: device.text(CL_DEVICE_NAME).unwrap_or_default(),
        device_type: known_type.map_or(DeviceType::Custom, |&(_, device_type)| device_type),
        vendor: device.text(CL_DEVICE_VENDOR).unwrap_or_default(),
        vendor_id: number(CL_DEVICE_VENDOR_ID).unwrap_or(0),
        driver_version: device.text(CL_DRIVER_VERSION).unwrap_or_default(),
        compute_units: number(CL_DEVICE_MAX_COMPUTE_UNITS).filter(|&units| units > 0),
        memory: device.value(CL_DEVICE_GLOBAL_MEM_SIZE).filter(|size| (1..1 << 60).contains(size)),
        unified_memory: number(CL_DEVICE_HOST_UNIFIED_MEMORY).map(|flag| flag != 0),
        uuid: device.value(CL_DEVICE_UUID_KHR).map(Uuid).filter(|uuid| uuid.0 != [0; 16]),
        ..ReportedInfo::default()
    };
    if !reported.is_card() {
        return reported;
    }
    reported.pci_bus_info = device.value(CL_DEVICE_PCI_BUS_INFO_KHR).and_then(full_address);
    if reported.is_by(Vendor::Amd) {
        reported.board = device.text(CL_DEVICE_BOARD_NAME_AMD);
        reported.pcie_id = match number(CL_DEVICE_PCIE_ID_AMD) {
            Some(id @ 1..) => id.try_into().ok(),
            _ => None,
        };
        reported.topology = device.value(CL_DEVICE_TOPOLOGY_AMD).and_then(amd_topology);
    } else if reported.is_by(Vendor::Nvidia) && reported.pci_bus_info.is_none() {
        reported.nvidia_address = nvidia_address(device);
    }
    reported
}

fn amd_topology(answer: AmdTopology) -> Option<Topology> {
    let [.., bus, device, function] = answer;
    let is_pcie = answer.starts_with(&CL_DEVICE_TOPOLOGY_TYPE_PCIE_AMD.to_ne_bytes());
    is_pcie.then_some(Topology { bus, device, function })
}

fn nvidia_address(device: DriverDevice) -> Option<PciAddress> {
    let domain = device.value(CL_DEVICE_PCI_DOMAIN_ID_NV).unwrap_or(0);
    let bus = device.value(CL_DEVICE_PCI_BUS_ID_NV)?;
    let slot: u32 = device.value(CL_DEVICE_PCI_SLOT_ID_NV)?;
    full_address([domain, bus, slot >> 3, slot & 7])
}

/// Parses domain, bus, device and function. Drivers report all zeros when they do not know.
fn full_address(numbers: [u32; 4]) -> Option<PciAddress> {
    let [domain, bus, device, function] = numbers;
    let topology = Topology {
        bus: bus.try_into().ok()?,
        device: device.try_into().ok()?,
        function: function.try_into().ok()?,
    };
    (topology.is_well_formed() && numbers != [0; 4]).then_some(PciAddress { domain, topology })
}
