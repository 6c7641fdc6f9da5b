//! A real kernel, and the calls that the benchmark repeats.

use std::time::Instant;

use serde_json::{Value, json};

use crate::api::{ALL, Api, NAME, call, call_at, status};

const COUNT: usize = 64;

struct Kernel {
    queue: usize,
    kernel: usize,
    buffer: usize,
}

fn build(api: &Api, device: usize) -> Result<Kernel, i32> {
    let mut error = 0_i32;
    let code = &raw mut error;
    // SAFETY: `code` points to a local that the call has just written.
    let made = |object: usize| status(unsafe { *code } as usize).map(|()| object);
    let source =
        c"kernel void square(global uint *out) { uint i = get_global_id(0); out[i] = i * i; }"
            .as_ptr();
    let context = made(call!(api, "clCreateContext", 0, 1, &raw const device, 0, 0, code))?;
    let program =
        made(call!(api, "clCreateProgramWithSource", context, 1, &raw const source, 0, code))?;
    status(call!(api, "clBuildProgram", program, 0, 0, 0, 0, 0))?;
    let kernel = made(call!(api, "clCreateKernel", program, c"square".as_ptr(), code))?;
    let buffer = made(call!(api, "clCreateBuffer", context, 1, 4 * COUNT, 0, code))?;
    status(call!(api, "clSetKernelArg", kernel, 0, 8, &raw const buffer))?;
    Ok(Kernel {
        queue: made(call!(api, "clCreateCommandQueue", context, device, 0, code))?,
        kernel,
        buffer,
    })
}

/// Runs a kernel on the first device of the first platform: its label, and whether it was right.
pub fn compute(api: &Api) -> Result<Value, i32> {
    let device = api.devices(*api.platforms().first().ok_or(-1001)?, ALL)?[0];
    let Kernel { queue, kernel, buffer } = build(api, device)?;
    let (size, mut out) = (COUNT, [0_u32; COUNT]);
    status(call!(api, "clEnqueueNDRangeKernel", queue, kernel, 1, 0, &raw const size, 0, 0, 0, 0))?;
    status(call!(
        api,
        "clEnqueueReadBuffer",
        queue,
        buffer,
        1,
        0,
        4 * COUNT,
        out.as_mut_ptr(),
        0,
        0,
        0
    ))?;
    Ok(json!([api.label(device), out.iter().zip(0..).all(|(&square, i)| square == i * i)]))
}

/// Repeats one call on the first or last device, and gives the nanoseconds that each took.
pub fn repeat(api: &Api, what: &str, times: usize) -> Value {
    let platform = api.platforms()[0];
    let devices = api.devices(platform, ALL).unwrap();
    let (first, last) = (devices[0], devices[devices.len() - 1]);
    let [info, ids, set, enqueue, finish] = [
        "clGetDeviceInfo",
        "clGetDeviceIDs",
        "clSetKernelArg",
        "clEnqueueNDRangeKernel",
        "clFinish",
    ]
    .map(|name| api.symbol(name));
    let (mut value, size) = ([0_usize; 32], COUNT);
    let out = value.as_mut_ptr();
    let built = || build(api, first).unwrap();
    let nanoseconds = match what {
        "info" => timed(times, || call_at!(info, first, 0x1002, 4, out, 0)),
        "name" => timed(times, || call_at!(info, first, NAME, 256, out, 0)),
        "last-name" => timed(times, || call_at!(info, last, NAME, 256, out, 0)),
        "ids" => timed(times, || call_at!(ids, platform, ALL, 2, out, 0)),
        "set-arg" => {
            let Kernel { kernel, buffer, .. } = built();
            timed(times, || call_at!(set, kernel, 0, 8, &raw const buffer))
        }
        "launch" => {
            let Kernel { queue, kernel, .. } = built();
            timed(times, || {
                call_at!(enqueue, queue, kernel, 1, 0, &raw const size, 0, 0, 0, 0)
                    | call_at!(finish, queue)
            })
        }
        _ => panic!("unknown call {what}"),
    };
    json!(nanoseconds)
}

fn timed(times: usize, call: impl Fn() -> usize) -> f64 {
    assert_eq!(status(call()), Ok(()));
    let start = Instant::now();
    for _ in 0..times {
        call();
    }
    start.elapsed().as_nanos() as f64 / times as f64
}
