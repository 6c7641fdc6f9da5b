//! Uses OpenCL through a loader's exported functions, as any program does.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{null, null_mut};

use clsteer::host::library::Library;
use clsteer::opencl::ffi::sys::*;
use clsteer::opencl::ffi::{Device, DriverFunctions, Platform, device_claims};
use clsteer::opencl::model::DeviceClaims;

/// Photo and video programs all use images, and some drivers lack the headers for just those.
const KERNEL: &CStr = c"
#ifdef __IMAGE_SUPPORT__
constant sampler_t near = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP_TO_EDGE | CLK_FILTER_NEAREST;
kernel void copy(read_only image2d_t from, write_only image2d_t to) {
    int2 place = (int2)(get_global_id(0), get_global_id(1));
    write_imagef(to, place, read_imagef(from, near, place));
}
#else
kernel void fill(global float *out) { out[get_global_id(0)] = M_PI_F; }
#endif
";
const MOST_DEVICES: usize = 4096;
const LONGEST_LOG: usize = 1 << 16;

type Handle = *mut c_void;

pub struct OpenCl {
    get_platforms: GetPlatformIds,
    functions: DriverFunctions,
    create_program: unsafe extern "C" fn(
        Handle,
        cl_uint,
        *const *const c_char,
        *const usize,
        *mut cl_int,
    ) -> Handle,
    build_program: unsafe extern "C" fn(
        Handle,
        cl_uint,
        *const Handle,
        *const c_char,
        Handle,
        Handle,
    ) -> cl_int,
    get_build_info:
        unsafe extern "C" fn(Handle, Handle, cl_uint, usize, Handle, *mut usize) -> cl_int,
}

pub struct ListedDevice {
    handle: cl_device_id,
    pub claims: DeviceClaims,
}

impl OpenCl {
    /// `None` if the library is no loader.
    pub fn of(loader: Library) -> Option<Self> {
        let find = |name: &CStr| Some(loader.symbol(name)?.as_ptr());
        // SAFETY: each function has the type that cl.h gives the one of that name.
        unsafe {
            Some(Self {
                get_platforms: function(find(c"clGetPlatformIDs")?)?,
                functions: DriverFunctions {
                    get_platform_info: function(find(c"clGetPlatformInfo")?)?,
                    get_device_ids: function(find(c"clGetDeviceIDs")?)?,
                    get_device_info: function(find(c"clGetDeviceInfo")?)?,
                    create_context: function(find(c"clCreateContext")?),
                    create_context_from_type: None,
                    create_program_with_binary: None,
                    get_gl_context_info: None,
                    get_address_for_platform: None,
                },
                create_program: function(find(c"clCreateProgramWithSource")?)?,
                build_program: function(find(c"clBuildProgram")?)?,
                get_build_info: function(find(c"clGetProgramBuildInfo")?)?,
            })
        }
    }

    /// Those of all platforms, in their order.
    pub fn devices(&self) -> Vec<ListedDevice> {
        let mut devices = Vec::new();
        // SAFETY: it is a loader's `clGetPlatformIDs`.
        for platform in unsafe { Platform::ids_from(self.get_platforms) } {
            let (mut handles, mut count) = (vec![null_mut(); MOST_DEVICES], 0);
            let (room, list) = (MOST_DEVICES as cl_uint, handles.as_mut_ptr());
            let get_ids = self.functions.get_device_ids;
            // SAFETY: the loader has listed the platform, and the list has that room.
            unsafe { get_ids(platform.as_raw(), CL_DEVICE_TYPE_ALL, room, list, &mut count) };
            for handle in
                handles.into_iter().take(count as usize).filter(|handle| !handle.is_null())
            {
                // SAFETY: the loader has just listed the device, and serves every driver's.
                let device = unsafe { Device::from_raw(handle, &self.functions) };
                let claims =
                    device_claims(device, device.value(CL_DEVICE_TYPE).unwrap_or_default());
                devices.push(ListedDevice { handle, claims });
            }
        }
        devices
    }

    /// The compiler's log, if a small kernel does not build. A device that is busy, or that has no
    /// compiler, gives `None`. Nothing is released, as the process is about to end.
    pub fn failure_to_build(&self, ListedDevice { handle, .. }: &ListedDevice) -> Option<String> {
        let is_made = |object: &Handle| !object.is_null();
        let mut log = vec![0_u8; LONGEST_LOG];
        // SAFETY: the device is this loader's, each object is checked before its use, the source is
        // a C string, and the log has that room and a NUL beyond.
        unsafe {
            let create_context = self.functions.create_context?;
            let context = create_context(null(), 1, handle, None, null_mut(), null_mut());
            let context = Some(context).filter(is_made)?;
            let program = (self.create_program)(context, 1, &KERNEL.as_ptr(), null(), null_mut());
            let program = Some(program).filter(is_made)?;
            let status =
                (self.build_program)(program, 1, handle, c"".as_ptr(), null_mut(), null_mut());
            if status != CL_BUILD_PROGRAM_FAILURE {
                return None;
            }
            let (name, room) = (CL_PROGRAM_BUILD_LOG, LONGEST_LOG - 1);
            (self.get_build_info)(
                program,
                *handle,
                name,
                room,
                log.as_mut_ptr().cast(),
                null_mut(),
            );
        }
        Some(CStr::from_bytes_until_nul(&log).ok()?.to_string_lossy().into_owned())
    }
}
