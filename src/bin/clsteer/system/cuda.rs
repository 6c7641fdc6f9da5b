//! Asks NVIDIA's driver for its GPUs. The functions are those of `cuda.h`.

use std::ffi::{CStr, c_char, c_int, c_uint};

use clsteer::host::library::Library;
use clsteer::inventory::{PciAddress, Uuid};
use clsteer::opencl::ffi::sys::function;

const SUCCESS: c_int = 0;
const NO_DEVICE: c_int = 100;

struct Functions {
    init: unsafe extern "C" fn(flags: c_uint) -> c_int,
    get_count: unsafe extern "C" fn(count: *mut c_int) -> c_int,
    get_device: unsafe extern "C" fn(device: *mut c_int, number: c_int) -> c_int,
    /// This first version gives a MIG instance the UUID of its whole GPU.
    get_uuid: unsafe extern "C" fn(uuid: *mut [u8; 16], device: c_int) -> c_int,
    get_address: unsafe extern "C" fn(text: *mut c_char, size: c_int, device: c_int) -> c_int,
}

/// In the driver's order. This starts the driver.
pub fn gpus(library: Library) -> Result<Vec<(PciAddress, Uuid)>, String> {
    let cuda = Functions::of(library).ok_or("it lacks CUDA's functions")?;
    // SAFETY: cuInit takes only 0.
    match unsafe { (cuda.init)(0) } {
        SUCCESS => {}
        NO_DEVICE => return Ok(Vec::new()),
        status => return Err(format!("cuInit gives error {status}{}", reason(library, status))),
    }
    let mut count = 0;
    // SAFETY: the driver has started, and writes one number.
    let has_counted = unsafe { (cuda.get_count)(&mut count) } == SUCCESS;
    let gpus: Option<Vec<_>> = (0..count).map(|number| cuda.gpu(number)).collect();
    gpus.filter(|_| has_counted).ok_or("it cannot describe its GPUs".into())
}

/// The driver's own words for a status, after a colon.
fn reason(library: Library, status: c_int) -> String {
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

impl Functions {
    fn of(library: Library) -> Option<Self> {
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
            (self.get_device)(&mut device, number) == SUCCESS
                && (self.get_uuid)(&mut uuid, device) == SUCCESS
                && (self.get_address)(text.as_mut_ptr().cast(), 32, device) == SUCCESS
        };
        if !has_answered {
            return None;
        }
        let address = CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?.to_lowercase();
        Some((address.parse().ok()?, Uuid(uuid)))
    }
}
