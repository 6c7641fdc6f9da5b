//! A device of a real driver.

use super::ask::{ask_handles, ask_text, ask_value};
use super::error::{Result, check};
use super::functions::DriverFunctions;
use super::reply::InfoReply;
use super::sys::*;

/// The address of a device. It tells devices apart, and gives no access to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceId(pub(super) usize);

impl DeviceId {
    /// The handles as the value of a query.
    pub fn to_bytes(devices: &[Self]) -> Vec<u8> {
        devices.iter().flat_map(|device| device.0.to_ne_bytes()).collect()
    }
}

/// A device, together with its driver's own `clGetDeviceInfo`.
#[derive(Clone, Copy)]
pub struct Device {
    id: DeviceId,
    get_info: GetInfo,
}

impl From<Device> for usize {
    fn from(device: Device) -> Self {
        device.id.0
    }
}

impl Device {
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
