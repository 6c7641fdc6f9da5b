//! Asks AMD's HIP for its GPUs. The functions are those of `hip_runtime_api.h`.

use std::ffi::{CStr, c_char, c_int, c_void};

use clsteer::host::library::Library;
use clsteer::inventory::{Isa, PciAddress};
use clsteer::opencl::ffi::sys::function;

const SUCCESS: c_int = 0;
/// Versions differ in which of these they give when there is no GPU.
const NO_DEVICE: [c_int; 2] = [100, 101];
/// `hipDeviceProp_t` starts with the name, and no version's is a quarter of this size.
const PROPERTIES_WORDS: usize = 1024;
const NAME_SIZE: usize = 256;

pub struct HipGpu {
    pub name: String,
    pub address: Option<PciAddress>,
    /// What a program must have code for.
    pub isa: Option<Isa>,
}

struct Functions {
    get_count: unsafe extern "C" fn(count: *mut c_int) -> c_int,
    get_properties: unsafe extern "C" fn(properties: *mut c_void, device: c_int) -> c_int,
    get_address: unsafe extern "C" fn(text: *mut c_char, size: c_int, device: c_int) -> c_int,
}

/// In HIP's order. This starts the runtime.
pub fn gpus(library: Library) -> Result<Vec<HipGpu>, String> {
    let hip = Functions::of(library).ok_or("it lacks HIP's functions")?;
    let mut count = 0;
    // SAFETY: HIP starts in any call, and this one writes one number.
    match unsafe { (hip.get_count)(&mut count) } {
        SUCCESS => Ok((0..count).map(|device| hip.gpu(device)).collect()),
        status if NO_DEVICE.contains(&status) => Ok(Vec::new()),
        status => Err(format!("hipGetDeviceCount gives error {status}")),
    }
}

impl Functions {
    fn of(library: Library) -> Option<Self> {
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

    fn gpu(&self, device: c_int) -> HipGpu {
        let (mut properties, mut address) = ([0_u64; PROPERTIES_WORDS], [0_u8; 32]);
        // SAFETY: HIP has counted the device, and each buffer is as large as its function needs.
        unsafe {
            (self.get_properties)(properties.as_mut_ptr().cast(), device);
            (self.get_address)(address.as_mut_ptr().cast(), 32, device);
        }
        let (name, rest) = bytemuck::cast_slice::<_, u8>(&properties).split_at(NAME_SIZE);
        // `gcnArchName` moves between versions, but is always the first ISA after the name.
        let isa = memchr::memmem::find(rest, b"gfx").and_then(|at| text(&rest[at..]).parse().ok());
        HipGpu { name: text(name), address: text(&address).to_lowercase().parse().ok(), isa }
    }
}

fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
}
