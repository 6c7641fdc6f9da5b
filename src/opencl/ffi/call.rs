//! The calls that we intercept, each with its arguments and the driver's function for it.

use std::ffi::c_void;

use super::device::{DeviceId, DriverDevice};
use super::guard::{Result, check};
use super::platform::{DriverFunctions, PlatformId};
use super::reply::{InfoReply, ListReply, ask_bytes, ask_handles};
use super::sys::*;
use crate::opencl::code_object::Relabelling;

/// A call of `clGetDeviceIDs`, without its output arguments.
pub struct DeviceIdsCall {
    platform: cl_platform_id,
    pub device_type: cl_device_type,
    original: GetDeviceIds,
}

impl DeviceIdsCall {
    /// # Safety
    /// `platform` is one that the driver's `clGetDeviceIDs` may be given.
    pub unsafe fn from_raw(
        driver: &DriverFunctions,
        platform: cl_platform_id,
        device_type: cl_device_type,
    ) -> Self {
        Self { platform, device_type, original: driver.get_device_ids }
    }

    pub fn platform(&self) -> Option<PlatformId> {
        PlatformId::new(self.platform)
    }

    pub fn forward(&self, reply: ListReply) -> Result {
        let ListReply { num_entries, list, count_ret, .. } = reply;
        // SAFETY: the platform is valid for this driver, and `ListReply` holds valid buffers.
        check(unsafe {
            (self.original)(self.platform, self.device_type, num_entries, list, count_ret)
        })
    }

    /// Calls the driver with a positive `num_entries` and a NULL list, to see whether it accepts that.
    pub fn try_room_without_list(&self) -> Result {
        let mut count = 0;
        let mut reply = ListReply::new(&mut [], &mut count);
        reply.num_entries = 1;
        self.forward(reply)
    }
}

/// A call of `clCreateContextFromType`.
pub struct ContextCall<'a> {
    driver: &'a DriverFunctions,
    properties: ContextProperties,
    pub device_type: cl_device_type,
    pfn_notify: Notify,
    user_data: *mut c_void,
    errcode_ret: *mut cl_int,
}

impl<'a> ContextCall<'a> {
    /// # Safety
    /// During `'a`, the arguments are valid for the driver's `clCreateContextFromType`.
    pub unsafe fn from_raw(
        driver: &'a DriverFunctions,
        properties: *const cl_context_properties,
        device_type: cl_device_type,
        pfn_notify: Notify,
        user_data: *mut c_void,
        errcode_ret: *mut cl_int,
    ) -> Self {
        let properties = ContextProperties(properties);
        Self { driver, properties, device_type, pfn_notify, user_data, errcode_ret }
    }

    pub fn platform(&self) -> Option<PlatformId> {
        self.properties.platform()
    }

    pub fn wants_offline_devices(&self) -> bool {
        self.properties.get(CL_CONTEXT_OFFLINE_DEVICES_AMD).is_some_and(|value| value != 0)
    }

    /// Leaves the call to the driver, which writes its own error code.
    pub fn forward(self) -> Result<cl_context> {
        let create = self.driver.create_context_from_type.ok_or(CL_INVALID_OPERATION)?;
        let Self { properties, device_type, pfn_notify, user_data, errcode_ret, .. } = self;
        // SAFETY: these are the unchanged arguments of a call to this very function.
        Ok(unsafe { create(properties.0, device_type, pfn_notify, user_data, errcode_ret) })
    }

    /// Calls the driver's `clCreateContext` with these devices instead. It writes its own error code.
    pub fn create_with(self, devices: &[DriverDevice]) -> Result<cl_context> {
        assert!(devices.iter().all(|device| device.belongs_to(self.driver)));
        let create = self.driver.create_context.ok_or(CL_INVALID_OPERATION)?;
        let handles: Vec<cl_device_id> =
            devices.iter().map(|device| device.id().0 as cl_device_id).collect();
        let (count, list) = (handles.len() as cl_uint, handles.as_ptr());
        let Self { properties, pfn_notify, user_data, errcode_ret, .. } = self;
        // SAFETY: the list has `count` devices of this driver, and `clCreateContext` takes the
        // other arguments as `clCreateContextFromType` does.
        Ok(unsafe { create(properties.0, count, list, pfn_notify, user_data, errcode_ret) })
    }
}

/// A call of `clCreateProgramWithBinary`.
pub struct ProgramCall {
    pub original: CreateProgramWithBinary,
    pub context: cl_context,
    pub num_devices: cl_uint,
    pub device_list: *const cl_device_id,
    pub lengths: *const usize,
    pub binaries: *mut *const u8,
    pub binary_status: *mut cl_int,
    pub errcode_ret: *mut cl_int,
}

impl ProgramCall {
    /// Forwards the call, with relabelled copies of the binaries that need it. If none does, the
    /// driver gets the program's own arguments, and reports any error in them.
    ///
    /// # Safety
    /// The arguments are valid for `original`.
    pub unsafe fn forward_relabelled(
        self,
        relabelling_for: &dyn Fn(DeviceId) -> Option<Relabelling>,
    ) -> cl_program {
        let Self { original, context, num_devices, device_list, lengths, mut binaries, .. } = self;
        let (mut pointers, mut copies) = (Vec::new(), Vec::new());
        if !device_list.is_null() && !lengths.is_null() && !binaries.is_null() {
            for nth in 0..num_devices as usize {
                // SAFETY: the three lists have `num_devices` entries.
                let (device, pointer, length) =
                    unsafe { (*device_list.add(nth), *binaries.add(nth), *lengths.add(nth)) };
                // A length such as `(size_t)-1` is for the driver to reject. No slice can have it.
                let is_valid = !pointer.is_null() && isize::try_from(length).is_ok();
                let relabelling = relabelling_for(DeviceId(device.addr())).filter(|_| is_valid);
                let copy = relabelling.and_then(|relabelling| {
                    // SAFETY: a binary that is not NULL has the stated length, which fits an `isize`.
                    relabelling.apply(unsafe { std::slice::from_raw_parts(pointer, length) })
                });
                pointers.push(copy.as_ref().map_or(pointer, Vec::as_ptr));
                copies.extend(copy);
            }
        }
        if !copies.is_empty() {
            binaries = pointers.as_mut_ptr();
        }
        let Self { binary_status, errcode_ret, .. } = self;
        // SAFETY: only some binaries differ. Each copy has its original's length, and outlives the
        // call. The driver keeps no pointer to it, as OpenCL lets the caller free a binary afterwards.
        unsafe {
            original(
                context,
                num_devices,
                device_list,
                lengths,
                binaries,
                binary_status,
                errcode_ret,
            )
        }
    }
}

/// A call of `clGetGLContextInfoKHR`, without its output arguments.
pub struct GlInfoCall {
    original: GetGlContextInfo,
    properties: ContextProperties,
    pub param_name: cl_uint,
}

impl GlInfoCall {
    /// # Safety
    /// `properties` is valid for `original` while the result lives.
    pub unsafe fn from_raw(
        original: GetGlContextInfo,
        properties: *const cl_context_properties,
        param_name: cl_uint,
    ) -> Self {
        Self { original, properties: ContextProperties(properties), param_name }
    }

    pub fn platform(&self) -> Option<PlatformId> {
        self.properties.platform()
    }

    pub fn forward(&self, reply: InfoReply) -> Result {
        // SAFETY: the properties are valid for this function, and `InfoReply` holds valid buffers.
        check(unsafe {
            (self.original)(
                self.properties.0,
                self.param_name,
                reply.param_value_size,
                reply.param_value,
                reply.param_value_size_ret,
            )
        })
    }

    /// The driver's answer, for a query that gives one device or a list of them.
    pub fn offered_devices(&self) -> Result<Vec<DeviceId>> {
        let limit = match self.param_name {
            CL_CURRENT_DEVICE_FOR_GL_CONTEXT_KHR => 1,
            _ => ask_bytes(|reply| self.forward(reply))?.len() / size_of::<cl_device_id>(),
        };
        Ok(ask_handles(limit, |reply| self.forward(reply))?.into_iter().map(DeviceId).collect())
    }
}

/// A context's properties: NULL, or pairs of key and value and then a zero.
#[derive(Clone, Copy)]
struct ContextProperties(*const cl_context_properties);

impl ContextProperties {
    fn get(self, key: cl_context_properties) -> Option<cl_context_properties> {
        if self.0.is_null() {
            return None;
        }
        let mut pair = self.0;
        // SAFETY: each key before the closing zero is followed by its value, and we stop there.
        unsafe {
            while *pair != 0 {
                if *pair == key {
                    return Some(*pair.add(1));
                }
                pair = pair.add(2);
            }
        }
        None
    }

    fn platform(self) -> Option<PlatformId> {
        PlatformId::new(self.get(CL_CONTEXT_PLATFORM as cl_context_properties)? as cl_platform_id)
    }
}

#[cfg(test)]
mod tests {
    use std::ptr::null_mut;

    use super::*;

    /// A fake driver, which returns the list of binaries that it got as the program.
    unsafe extern "C" fn echo_binaries(
        _: cl_context,
        _: cl_uint,
        _: *const cl_device_id,
        _: *const usize,
        binaries: *mut *const u8,
        _: *mut cl_int,
        _: *mut cl_int,
    ) -> cl_program {
        binaries.cast()
    }

    #[test]
    fn invalid_binaries_reach_the_driver_as_the_program_passed_them() {
        let relabelling = Relabelling::new("gfx1031".parse().unwrap(), "gfx1030".parse().unwrap());
        assert!(relabelling.is_some());
        for (num_devices, length) in [(0, 4), (1, usize::MAX), (1, 4)] {
            let (device, mut binary) = (null_mut(), b"\x7fELF".as_ptr());
            let call = ProgramCall {
                original: echo_binaries,
                context: null_mut(),
                num_devices,
                device_list: &device,
                lengths: &length,
                binaries: &raw mut binary,
                binary_status: null_mut(),
                errcode_ret: null_mut(),
            };
            // SAFETY: the lists have one entry, and the fake driver reads none of them.
            let received = unsafe { call.forward_relabelled(&|_| relabelling) };
            assert_eq!(received, (&raw mut binary).cast(), "{num_devices} of {length} bytes");
        }
    }
}
