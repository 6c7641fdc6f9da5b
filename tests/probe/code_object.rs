//! What AMD's compiler really builds for a device, whatever the device is called.

use std::ffi::CStr;
use std::fs::File;
use std::os::fd::AsRawFd;

use serde_json::{Value, json};

use crate::api::{ALL, Api, CONTEXT_PLATFORM, NAME, ask, call, status, text, words};

pub struct CodeObject {
    pub bytes: Vec<u8>,
    /// With its features, as `gfx90a:sramecc+:xnack-`.
    pub target: String,
}

/// A kernel `k` that takes one pointer.
pub const SMALL_KERNEL: &CStr = c"kernel void k(global int *out) { out[0] = 42; }";

/// Gives a new context for the device, and the built program.
pub fn compile(api: &Api, device: usize, source: &CStr) -> Result<(usize, usize), i32> {
    let source = source.as_ptr();
    build_in_new_context(api, device, |context| {
        call!(api, "clCreateProgramWithSource", context, 1, &raw const source, 0, 0)
    })
}

/// Likewise from the file `NAME.co`, where NAME is the device's. The driver gets read-only memory.
pub fn load_by_name(api: &Api, device: usize) -> Result<(usize, usize), i32> {
    let file = File::open(format!("{}.co", name_of(api, device))).unwrap();
    let length = file.metadata().unwrap().len() as usize;
    // SAFETY: this makes a new mapping, which is never unmapped.
    let binary = unsafe {
        libc::mmap(
            std::ptr::null_mut(),
            length,
            libc::PROT_READ,
            libc::MAP_PRIVATE,
            file.as_raw_fd(),
            0,
        )
    };
    let (devices, lengths, binaries) = (&raw const device, &raw const length, &raw const binary);
    build_in_new_context(api, device, |context| {
        call!(api, "clCreateProgramWithBinary", context, 1, devices, lengths, binaries, 0, 0)
    })
}

fn name_of(api: &Api, device: usize) -> String {
    text(&api.info(device, NAME).unwrap())
}

fn build_in_new_context(
    api: &Api,
    device: usize,
    create_program: impl FnOnce(usize) -> usize,
) -> Result<(usize, usize), i32> {
    let mut error = 0_i32;
    let context = call!(api, "clCreateContext", 0, 1, &raw const device, 0, 0, &raw mut error);
    status(error as usize)?;
    let program = create_program(context);
    status(call!(api, "clBuildProgram", program, 0, 0, c"".as_ptr(), 0, 0))?;
    Ok((context, program))
}

/// Compiles into `NAME.co` for each device of an offline context that has one of these names, as a
/// program's build does. Gives the names, each with the target of its code.
pub fn compile_offline(api: &Api, names: &str, source: &CStr) -> Value {
    let devices = api.context(&[CONTEXT_PLATFORM, api.platforms()[0], 0x403F, 1], ALL).unwrap();
    let mut compiled = Vec::new();
    for device in devices {
        let name = name_of(api, device);
        if names.split(',').any(|wanted| wanted == name) {
            let code = build(api, device, source).unwrap();
            std::fs::write(format!("{name}.co"), code.bytes).unwrap();
            compiled.push(format!("{name}={}", code.target));
        }
    }
    compiled.sort();
    json!(compiled)
}

pub fn build(api: &Api, device: usize, source: &CStr) -> Result<CodeObject, i32> {
    const BINARY_SIZES: u32 = 0x1165;
    const BINARIES: u32 = 0x1166;
    let (_context, program) = compile(api, device, source)?;
    let sizes = ask(|room, value, size| {
        call!(api, "clGetProgramInfo", program, BINARY_SIZES, room, value, size)
    })?;
    let mut bytes = vec![0_u8; words(&sizes)[0]];
    let start = bytes.as_mut_ptr();
    status(call!(api, "clGetProgramInfo", program, BINARIES, 8, &raw const start, 0))?;
    Ok(CodeObject { target: target_of(&bytes), bytes })
}

/// The metadata is MessagePack, where a string's length is in the byte before it.
fn target_of(code: &[u8]) -> String {
    const TRIPLE: &[u8] = b"amdgcn-amd-amdhsa--";
    let start = memchr::memmem::find(code, TRIPLE).expect("the code object names its target");
    let length = match code[start - 1] {
        short @ 0xa0..=0xbf => short - 0xa0,
        long => long,
    };
    String::from_utf8(code[start + TRIPLE.len()..start + usize::from(length)].into()).unwrap()
}

/// Each device's target and bus, as `gfx1100@03`, or the error of its build.
pub fn targets(api: &Api) -> Value {
    let target = |device| match build(api, device, SMALL_KERNEL) {
        Ok(code) => json!(format!("{}@{:02x}", code.target, api.bus(device))),
        Err(error) => json!(error),
    };
    api.all_devices().into_iter().map(target).collect()
}
