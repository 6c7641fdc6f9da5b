//! Computes y = 3x + y on one of AMD's GPUs, and counts the values that came out right.

use std::ffi::CStr;

use serde_json::{Value, json};

use crate::api::{Api, call, status};

/// `a + 1` is the same in every work-item, so a chip with scalar float instructions uses one for it.
pub const SOURCE: &CStr = c"
    kernel void saxpy(global const float *x, global float *y, float a, int used) {
        int i = get_global_id(0);
        if (i < used) y[i] = (a + 1) * x[i] + y[i];
    }";

/// None of the runtime's own kernels has a grid of this size, so tests can tell ours by it.
pub const ITEMS: usize = 320;
pub const GROUP: usize = 64;
pub const BYTES: usize = size_of::<Numbers>();
pub const A: f32 = 2.0;
/// The last few work-items must do nothing.
pub const USED: i32 = ITEMS as i32 - 5;

pub type Numbers = [f32; ITEMS];

/// x and y.
pub fn inputs() -> [Numbers; 2] {
    [std::array::from_fn(|i| i as f32 + 1.0), std::array::from_fn(|i| 1000.0 - i as f32)]
}

/// As `"320 of 320"`. The numbers are small and whole, so they are exact.
pub fn score(result: &Numbers) -> Value {
    let [x, y] = inputs();
    let expected = |i: usize| if i < USED as usize { (A + 1.0) * x[i] + y[i] } else { y[i] };
    let right = (0..ITEMS).filter(|&i| result[i] == expected(i)).count();
    json!(format!("{right} of {ITEMS}"))
}

#[derive(Clone, Copy)]
pub enum Buffers {
    /// The runtime's copy kernels fill and read them.
    Ordinary,
    /// They are in the host's memory, so no kernel runs but ours.
    Mapped,
}

pub fn through_opencl(
    api: &Api,
    device: usize,
    (context, program): (usize, usize),
    buffers: Buffers,
) -> Result<Value, i32> {
    let queue =
        Queue { api, buffers, handle: call!(api, "clCreateCommandQueue", context, device, 0, 0) };
    let kernel = call!(api, "clCreateKernel", program, c"saxpy".as_ptr(), 0);
    let [x, y] = inputs();
    let (x, y) = (queue.upload(context, &x)?, queue.upload(context, &y)?);
    let (a, used, items, group) = (A, USED, ITEMS, GROUP);
    status(call!(api, "clSetKernelArg", kernel, 0, 8, &raw const x))?;
    status(call!(api, "clSetKernelArg", kernel, 1, 8, &raw const y))?;
    status(call!(api, "clSetKernelArg", kernel, 2, 4, &raw const a))?;
    status(call!(api, "clSetKernelArg", kernel, 3, 4, &raw const used))?;
    let (items, group) = (&raw const items, &raw const group);
    status(call!(
        api,
        "clEnqueueNDRangeKernel",
        queue.handle,
        kernel,
        1,
        0,
        items,
        group,
        0,
        0,
        0
    ))?;
    status(call!(api, "clFinish", queue.handle))?;
    Ok(score(&queue.download(y)?))
}

struct Queue<'a> {
    api: &'a Api,
    handle: usize,
    buffers: Buffers,
}

impl Queue<'_> {
    /// Makes a buffer that holds these numbers.
    fn upload(&self, context: usize, numbers: &Numbers) -> Result<usize, i32> {
        const ALLOC_HOST_PTR: u64 = 1 << 4;
        let Self { api, handle, .. } = *self;
        let create = |flags: u64| call!(api, "clCreateBuffer", context, flags, BYTES, 0, 0);
        match self.buffers {
            Buffers::Ordinary => {
                let (buffer, from) = (create(0), numbers.as_ptr());
                status(call!(
                    api,
                    "clEnqueueWriteBuffer",
                    handle,
                    buffer,
                    1,
                    0,
                    BYTES,
                    from,
                    0,
                    0,
                    0
                ))?;
                Ok(buffer)
            }
            Buffers::Mapped => {
                let buffer = create(ALLOC_HOST_PTR);
                self.while_mapped(buffer, |mapped| *mapped = *numbers)?;
                Ok(buffer)
            }
        }
    }

    fn download(&self, buffer: usize) -> Result<Numbers, i32> {
        let Self { api, handle, .. } = *self;
        let mut numbers = [0.0; ITEMS];
        match self.buffers {
            Buffers::Ordinary => {
                let to = numbers.as_mut_ptr();
                status(call!(
                    api,
                    "clEnqueueReadBuffer",
                    handle,
                    buffer,
                    1,
                    0,
                    BYTES,
                    to,
                    0,
                    0,
                    0
                ))?;
            }
            Buffers::Mapped => self.while_mapped(buffer, |mapped| numbers = *mapped)?,
        }
        Ok(numbers)
    }

    fn while_mapped(&self, buffer: usize, work: impl FnOnce(&mut Numbers)) -> Result<(), i32> {
        const READ_AND_WRITE: u64 = 3;
        let Self { api, handle, .. } = *self;
        let mut error = 0_i32;
        let (how, code) = (READ_AND_WRITE, &raw mut error);
        let mapped =
            call!(api, "clEnqueueMapBuffer", handle, buffer, 1, how, 0, BYTES, 0, 0, 0, code);
        status(error as usize)?;
        // SAFETY: the call succeeded and blocked, so these bytes are ours until they are unmapped.
        work(unsafe { &mut *(mapped as *mut Numbers) });
        status(call!(api, "clEnqueueUnmapMemObject", handle, buffer, mapped, 0, 0, 0))
    }
}
