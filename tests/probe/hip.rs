//! HIP's view of the GPUs, and launches of kernels that OpenCL built, as there is no `hipcc`.

use std::ffi::c_void;

use serde_json::{Value, json};

use crate::api::{Api, call, status, text};
use crate::code_object::{self, CodeObject};
use crate::saxpy;

const PAGE: usize = 4096;

pub struct Hip(libloading::Library);

#[repr(C)]
#[derive(Clone, Copy)]
struct Dimensions([u32; 3]);

/// What `hipcc` puts in a program's `.hipFatBinSegment`.
#[repr(C)]
struct FatBinary {
    magic: u32,
    version: u32,
    bundle: *const u8,
    unused: usize,
}

impl Hip {
    /// The library's name holds ROCm's major version. It is never closed, as HIP starts threads.
    pub fn open() -> &'static Self {
        let library = (5..20).find_map(|major| {
            // SAFETY: HIP's constructors need nothing of the program.
            unsafe { libloading::Library::new(format!("libamdhip64.so.{major}")) }.ok()
        });
        Box::leak(Box::new(Self(library.expect("HIP is installed"))))
    }

    fn find(&self, name: &str) -> Option<usize> {
        // SAFETY: only the address is taken.
        unsafe { self.0.get::<usize>(name.as_bytes()) }.ok().map(|address| *address)
    }

    fn symbol(&self, name: &str) -> usize {
        self.find(name).unwrap()
    }

    /// With no device HIP gives an error, and leaves the count at 0.
    fn count(&self) -> i32 {
        let mut count = 0_i32;
        call!(self, "hipGetDeviceCount", &raw mut count);
        count
    }

    fn bus(&self, device: i32) -> u8 {
        let mut address = [0_u8; 32];
        status(call!(self, "hipDeviceGetPCIBusId", address.as_mut_ptr(), 32, device)).unwrap();
        u8::from_str_radix(text(&address).split(':').nth(1).unwrap(), 16).unwrap()
    }

    /// `gcnArchName` moves between versions, but is always the first ISA after the 256-byte name.
    fn architecture(&self, device: i32) -> String {
        let mut properties = [0_u64; 1024];
        let since_rocm_6 = "hipGetDevicePropertiesR0600";
        let result = match self.find(since_rocm_6) {
            Some(function) => crate::api::call_at!(function, properties.as_mut_ptr(), device),
            None => call!(self, "hipGetDeviceProperties", properties.as_mut_ptr(), device),
        };
        status(result).unwrap();
        let bytes: Vec<u8> = properties.into_iter().flat_map(u64::to_ne_bytes).skip(256).collect();
        text(&bytes[memchr::memmem::find(&bytes, b"gfx").unwrap()..])
    }

    /// Each device's `gcnArchName` and bus, as `gfx1100@03`.
    pub fn devices(&self) -> Value {
        let label = |device| format!("{}@{:02x}", self.architecture(device), self.bus(device));
        (0..self.count()).map(label).collect()
    }

    /// Builds a kernel through OpenCL for the GPU on this bus alone, and gives the status of
    /// launching it there through HIP. It is null if either API lacks that GPU.
    pub fn launch(&self, api: &Api, bus: u8) -> Value {
        let Some(device) = api.all_devices().into_iter().find(|&device| api.bus(device) == bus)
        else {
            return Value::Null;
        };
        let kernel =
            self.register(&code_object::build(api, device, code_object::SMALL_KERNEL).unwrap());
        let Some(device) = (0..self.count()).find(|&device| self.bus(device) == bus) else {
            return Value::Null;
        };
        let mut memory = 0_usize;
        status(call!(self, "hipSetDevice", device)).unwrap();
        status(call!(self, "hipMalloc", &raw mut memory, PAGE)).unwrap();
        type Launch = unsafe extern "C" fn(
            usize,
            Dimensions,
            Dimensions,
            *mut *mut c_void,
            usize,
            usize,
        ) -> i32;
        let (one, mut arguments) = (Dimensions([1; 3]), [(&raw mut memory).cast()]);
        // SAFETY: `Launch` is hipLaunchKernel's signature, and the kernel takes one pointer.
        json!(unsafe {
            let launch = self.0.get::<Launch>(b"hipLaunchKernel").unwrap();
            launch(kernel, one, one, arguments.as_mut_ptr(), 0, 0)
        })
    }

    /// Runs the saxpy in this code on the GPU on this bus. It is null if HIP lacks that GPU.
    pub fn saxpy(&self, code: &CodeObject, bus: u8) -> Result<Value, i32> {
        const TO_DEVICE: u32 = 1;
        const TO_HOST: u32 = 2;
        let Some(device) = (0..self.count()).find(|&device| self.bus(device) == bus) else {
            return Ok(Value::Null);
        };
        let (mut module, mut kernel) = (0_usize, 0_usize);
        status(call!(self, "hipSetDevice", device))?;
        status(call!(self, "hipModuleLoadData", &raw mut module, code.bytes.as_ptr()))?;
        status(call!(self, "hipModuleGetFunction", &raw mut kernel, module, c"saxpy".as_ptr()))?;
        let upload = |numbers: saxpy::Numbers| {
            let mut memory = 0_usize;
            status(call!(self, "hipMalloc", &raw mut memory, saxpy::BYTES))?;
            status(call!(self, "hipMemcpy", memory, numbers.as_ptr(), saxpy::BYTES, TO_DEVICE))
                .map(|()| memory)
        };
        let [x, y] = saxpy::inputs();
        let (x, y, a, used) = (upload(x)?, upload(y)?, saxpy::A, saxpy::USED);
        let arguments: [*const c_void; 4] = [
            (&raw const x).cast(),
            (&raw const y).cast(),
            (&raw const a).cast(),
            (&raw const used).cast(),
        ];
        let (groups, group, list) = (saxpy::ITEMS / saxpy::GROUP, saxpy::GROUP, arguments.as_ptr());
        status(call!(
            self,
            "hipModuleLaunchKernel",
            kernel,
            groups,
            1,
            1,
            group,
            1,
            1,
            0,
            0,
            list,
            0
        ))?;
        let mut result = [0.0; saxpy::ITEMS];
        status(call!(self, "hipMemcpy", result.as_mut_ptr(), y, saxpy::BYTES, TO_HOST))?;
        Ok(saxpy::score(&result))
    }

    /// Does what a HIP program's constructor does, and gives the handle of the kernel `k`.
    fn register(&self, code: &CodeObject) -> usize {
        let magic = u32::from_be_bytes(*b"HIPF");
        let binary = FatBinary { magic, version: 1, bundle: bundle(code).as_ptr(), unused: 0 };
        // HIP knows a kernel by any unique address, so the binary's serves.
        let binary = Box::into_raw(Box::new(binary));
        let module = call!(self, "__hipRegisterFatBinary", binary);
        let name = c"k".as_ptr();
        call!(self, "__hipRegisterFunction", module, binary, name, name, u32::MAX, 0, 0, 0, 0, 0);
        binary as usize
    }
}

/// Clang's offload bundle, with an empty entry for the host. HIP reads it until the process ends.
fn bundle(code: &CodeObject) -> &'static [u8] {
    let entries = [
        ("host-x86_64-unknown-linux-gnu-".to_owned(), 0),
        (format!("hipv4-amdgcn-amd-amdhsa--{}", code.target), code.bytes.len()),
    ];
    let mut bundle = b"__CLANG_OFFLOAD_BUNDLE__".to_vec();
    bundle.extend(entries.len().to_le_bytes());
    for (target, size) in entries {
        let offset = PAGE;
        bundle.extend([offset, size, target.len()].into_iter().flat_map(usize::to_le_bytes));
        bundle.extend(target.bytes());
    }
    bundle.resize(PAGE, 0);
    bundle.extend(&code.bytes);

    // `hipcc` starts a bundle on a page.
    let pages = vec![0_u8; bundle.len() + PAGE].leak();
    let start = pages.as_ptr().align_offset(PAGE);
    let aligned = &mut pages[start..][..bundle.len()];
    aligned.copy_from_slice(&bundle);
    aligned
}
