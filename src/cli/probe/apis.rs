//! Lists the devices of OpenCL, HIP, CUDA and Vulkan through their public functions, as any program
//! does. This starts drivers, so it is only for the probe's child process.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};

use crate::gpu::{PciAddress, Uuid};
use crate::opencl::ReportedInfo;
use crate::opencl::ffi::device::query_device;
use crate::opencl::ffi::sys::{self, function, *};
use crate::opencl::ffi::{DriverDevice, DriverFunctions, DriverPlatform};
use crate::policy::graphics::VulkanDevice;
use crate::sys::dl::Library;
use crate::vulkan::enumerate::{Enumerator, INITIAL_CAPACITY, enumerate_all};
use crate::vulkan::select::PROBE_APPLICATION;
use ash::vk;

use super::prober::SeenDevice;

/// The kernel that tests a compiler. It uses images, as photo and video programs all do, and some
/// drivers lack the headers for just those.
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
const MAX_DEVICES: usize = 4096;
const MAX_LOG_SIZE: usize = 1 << 16;

type Handle = *mut c_void;

/// The functions that an ICD loader exports.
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
    pub reported: ReportedInfo,
}

impl OpenCl {
    /// `None` if the library is no loader.
    pub fn new(loader: Library) -> Option<Self> {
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

    /// The devices of all platforms, in their order.
    pub fn devices(&self) -> Vec<ListedDevice> {
        let mut devices = Vec::new();
        // SAFETY: it is a loader's `clGetPlatformIDs`.
        for platform in unsafe { DriverPlatform::ids_from(self.get_platforms) } {
            let (mut handles, mut count) = (vec![null_mut(); MAX_DEVICES], 0);
            let (room, list) = (MAX_DEVICES as cl_uint, handles.as_mut_ptr());
            let get_ids = self.functions.get_device_ids;
            // SAFETY: the loader has listed the platform, and the list has that room.
            unsafe { get_ids(platform.as_raw(), CL_DEVICE_TYPE_ALL, room, list, &mut count) };
            for handle in
                handles.into_iter().take(count as usize).filter(|handle| !handle.is_null())
            {
                // SAFETY: the loader has just listed the device, and serves every driver's.
                let device = unsafe { DriverDevice::from_raw(handle, &self.functions) };
                let reported =
                    query_device(device, device.value(CL_DEVICE_TYPE).unwrap_or_default());
                devices.push(ListedDevice { handle, reported });
            }
        }
        devices
    }

    /// The compiler's log, if a small kernel does not build. A device that is busy, or that has no
    /// compiler, gives `None`. Nothing is released, as the process is about to end.
    pub fn failure_to_build(&self, ListedDevice { handle, .. }: &ListedDevice) -> Option<String> {
        let is_created = |object: &Handle| !object.is_null();
        let mut log = vec![0_u8; MAX_LOG_SIZE];
        // SAFETY: the device is this loader's, each object is checked before its use, the source is
        // a C string, and the log has that room and a NUL beyond.
        unsafe {
            let create_context = self.functions.create_context?;
            let context = create_context(null(), 1, handle, None, null_mut(), null_mut());
            let context = Some(context).filter(is_created)?;
            let program = (self.create_program)(context, 1, &KERNEL.as_ptr(), null(), null_mut());
            let program = Some(program).filter(is_created)?;
            let status =
                (self.build_program)(program, 1, handle, c"".as_ptr(), null_mut(), null_mut());
            if status != CL_BUILD_PROGRAM_FAILURE {
                return None;
            }
            let (name, room) = (CL_PROGRAM_BUILD_LOG, MAX_LOG_SIZE - 1);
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

const HIP_SUCCESS: c_int = 0;
/// Versions differ in which of these they give when there is no GPU.
const HIP_NO_DEVICE: [c_int; 2] = [100, 101];
/// `hipDeviceProp_t` starts with the name, and no version's is a quarter of this size.
const PROPERTIES_WORDS: usize = 1024;
const NAME_SIZE: usize = 256;

/// The functions of `hip_runtime_api.h` that we call.
struct HipFunctions {
    get_count: unsafe extern "C" fn(count: *mut c_int) -> c_int,
    get_properties: unsafe extern "C" fn(properties: *mut c_void, device: c_int) -> c_int,
    get_address: unsafe extern "C" fn(text: *mut c_char, size: c_int, device: c_int) -> c_int,
}

/// Initialises HIP, and lists its GPUs in its order.
pub fn hip_gpus(library: Library) -> Result<Vec<SeenDevice>, String> {
    let hip = HipFunctions::new(library).ok_or("it lacks HIP's functions")?;
    let mut count = 0;
    // SAFETY: HIP starts in any call, and this one writes one number.
    match unsafe { (hip.get_count)(&mut count) } {
        HIP_SUCCESS => Ok((0..count).map(|device| hip.gpu(device)).collect()),
        status if HIP_NO_DEVICE.contains(&status) => Ok(Vec::new()),
        status => Err(format!("hipGetDeviceCount gives error {status}")),
    }
}

impl HipFunctions {
    fn new(library: Library) -> Option<Self> {
        let find = |name: &CStr| Some(library.symbol(name)?.as_ptr());
        let get_properties =
            find(c"hipGetDevicePropertiesR0600").or(find(c"hipGetDeviceProperties"));
        // SAFETY: each function has the type that the header gives the one of that name, but for
        // what its pointer to the properties points to.
        unsafe {
            Some(Self {
                get_count: function(find(c"hipGetDeviceCount")?)?,
                get_properties: function(get_properties?)?,
                get_address: function(find(c"hipDeviceGetPCIBusId")?)?,
            })
        }
    }

    fn gpu(&self, device: c_int) -> SeenDevice {
        let (mut properties, mut address) = ([0_u64; PROPERTIES_WORDS], [0_u8; 32]);
        // SAFETY: HIP has counted the device, and each buffer is as large as its function needs.
        unsafe {
            (self.get_properties)(properties.as_mut_ptr().cast(), device);
            (self.get_address)(address.as_mut_ptr().cast(), 32, device);
        }
        let (name, rest) = bytemuck::cast_slice::<_, u8>(&properties).split_at(NAME_SIZE);
        // `gcnArchName` moves between versions, but is always the first ISA after the name.
        let isa =
            memchr::memmem::find(rest, b"gfx").and_then(|at| c_text(&rest[at..]).parse().ok());
        let address = c_text(&address).to_lowercase().parse().ok();
        SeenDevice { name: c_text(name), isa, ..SeenDevice::gpu(address) }
    }
}

fn c_text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
}

const CUDA_SUCCESS: c_int = 0;
const CUDA_NO_DEVICE: c_int = 100;

/// The functions of `cuda.h` that we call.
struct CudaFunctions {
    init: unsafe extern "C" fn(flags: c_uint) -> c_int,
    get_count: unsafe extern "C" fn(count: *mut c_int) -> c_int,
    get_device: unsafe extern "C" fn(device: *mut c_int, number: c_int) -> c_int,
    /// `cuDeviceGetUuid`, unlike its `_v2`, gives a MIG instance the UUID of its whole GPU.
    get_uuid: unsafe extern "C" fn(uuid: *mut [u8; 16], device: c_int) -> c_int,
    get_address: unsafe extern "C" fn(text: *mut c_char, size: c_int, device: c_int) -> c_int,
}

/// Initialises CUDA, and lists its GPUs in its order.
pub fn cuda_gpus(library: Library) -> Result<Vec<(PciAddress, Uuid)>, String> {
    let cuda = CudaFunctions::new(library).ok_or("it lacks CUDA's functions")?;
    // SAFETY: cuInit takes only 0.
    match unsafe { (cuda.init)(0) } {
        CUDA_SUCCESS => {}
        CUDA_NO_DEVICE => return Ok(Vec::new()),
        status => {
            return Err(format!(
                "cuInit gives error {status}{}",
                cuda_error_suffix(library, status)
            ));
        }
    }
    let mut count = 0;
    // SAFETY: the driver has started, and writes one number.
    let has_counted = unsafe { (cuda.get_count)(&mut count) } == CUDA_SUCCESS;
    let gpus: Option<Vec<_>> = (0..count).map(|number| cuda.gpu(number)).collect();
    gpus.filter(|_| has_counted).ok_or("it cannot describe its GPUs".into())
}

/// `: ` and CUDA's own description of a status, if it has one.
fn cuda_error_suffix(library: Library, status: c_int) -> String {
    type GetErrorString = unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int;
    let Some(address) = library.symbol(c"cuGetErrorString") else { return String::new() };
    let mut text = std::ptr::null();
    // SAFETY: cuda.h gives the function this type, and it gives NULL or a static C string.
    let text = unsafe {
        function::<GetErrorString>(address.as_ptr()).map(|get| get(status, &mut text));
        (!text.is_null()).then(|| CStr::from_ptr(text))
    };
    text.map(|text| format!(": {}", text.to_string_lossy())).unwrap_or_default()
}

impl CudaFunctions {
    fn new(library: Library) -> Option<Self> {
        let find = |name: &CStr| Some(library.symbol(name)?.as_ptr());
        // SAFETY: each function has the type that cuda.h gives the one of that name.
        unsafe {
            Some(Self {
                init: function(find(c"cuInit")?)?,
                get_count: function(find(c"cuDeviceGetCount")?)?,
                get_device: function(find(c"cuDeviceGet")?)?,
                get_uuid: function(find(c"cuDeviceGetUuid")?)?,
                get_address: function(find(c"cuDeviceGetPCIBusId")?)?,
            })
        }
    }

    fn gpu(&self, number: c_int) -> Option<(PciAddress, Uuid)> {
        let (mut device, mut uuid, mut text) = (0, [0; 16], [0_u8; 32]);
        // SAFETY: the driver has started, and each buffer has the size that its function writes.
        let has_answered = unsafe {
            (self.get_device)(&mut device, number) == CUDA_SUCCESS
                && (self.get_uuid)(&mut uuid, device) == CUDA_SUCCESS
                && (self.get_address)(text.as_mut_ptr().cast(), 32, device) == CUDA_SUCCESS
        };
        if !has_answered {
            return None;
        }
        let address = CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?.to_lowercase();
        Some((address.parse().ok()?, Uuid(uuid)))
    }
}

/// Lists Vulkan's devices as a compute program does. The instance is never destroyed, as the
/// process is about to end.
pub fn vulkan_devices(loader: Library) -> Result<Vec<VulkanDevice>, String> {
    const NO_LOADER: &str = "it lacks Vulkan's functions";
    let address = loader.symbol(c"vkGetInstanceProcAddr").ok_or(NO_LOADER)?;
    // SAFETY: vulkan.h gives each function its type, and the second one is global.
    let (get, create) = unsafe {
        let get: vk::PFN_vkGetInstanceProcAddr =
            sys::function(address.as_ptr()).ok_or(NO_LOADER)?;
        let create = crate::vulkan::enumerate::load_function::<vk::PFN_vkCreateInstance>(
            get,
            vk::Instance::null(),
            c"vkCreateInstance",
        );
        (get, create.ok_or(NO_LOADER)?)
    };
    let application = vk::ApplicationInfo::default()
        .application_name(PROBE_APPLICATION)
        .api_version(vk::API_VERSION_1_1);
    let extensions = [vk::KHR_GET_PHYSICAL_DEVICE_PROPERTIES2_NAME.as_ptr()];
    let request = vk::InstanceCreateInfo::default()
        .application_info(&application)
        .enabled_extension_names(&extensions);
    let failed = |status: vk::Result| format!("its loader gives error {}", status.as_raw());

    let mut handle = vk::Instance::null();
    // SAFETY: what the request points to outlives the call, the instance is used only once it
    // exists, it has the version and the extension that `describe` needs, and `enumerate_all` passes a
    // buffer of `count` items.
    unsafe {
        create(&request, null(), &mut handle).result().map_err(failed)?;
        let functions = Enumerator::new(handle, get).ok_or(NO_LOADER)?;
        let devices = enumerate_all(INITIAL_CAPACITY, |count, items| {
            (functions.enumerate_devices)(handle, count, items)
        });
        Ok(devices.map_err(failed)?.into_iter().map(|device| functions.describe(device)).collect())
    }
}
