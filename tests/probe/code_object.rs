//! What AMD's compiler really builds for a device, whatever the device is called.

use std::ffi::CStr;

use serde_json::{Value, json};

use crate::api::{Api, ask, call, status, words};

pub struct CodeObject {
    pub bytes: Vec<u8>,
    /// With its features, as `gfx90a:sramecc+:xnack-`.
    pub target: String,
}

/// A kernel `k` that takes one pointer.
pub const SMALL_KERNEL: &CStr = c"kernel void k(global int *out) { out[0] = 42; }";

/// Gives a new context for the device, and the built program.
pub fn compile(api: &Api, device: usize, source: &CStr) -> Result<(usize, usize), i32> {
    let (source, mut error) = (source.as_ptr(), 0_i32);
    let context = call!(api, "clCreateContext", 0, 1, &raw const device, 0, 0, &raw mut error);
    status(error as usize)?;
    let program = call!(api, "clCreateProgramWithSource", context, 1, &raw const source, 0, 0);
    status(call!(api, "clBuildProgram", program, 0, 0, c"".as_ptr(), 0, 0))?;
    Ok((context, program))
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
