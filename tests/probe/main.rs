//! An ordinary OpenCL program for the tests to run: `probe LOADER STEP...`.
//! Each step that finds something prints it as one line of JSON.

// The call macros turn every argument into a word, also those that are one already.
#![allow(clippy::unnecessary_cast, clippy::macro_metavars_in_unsafe)]

mod api;
mod code_object;
mod compute;
mod forks;
mod hip;
mod host;
mod hsa;
mod routes;
mod saxpy;
mod threads;
mod transcript;

use std::ffi::{CStr, c_char};
use std::time::Instant;

use serde_json::{Value, json};

use api::{ALL, Api, CONTEXT_PLATFORM, call, call_at};
use routes::{each_platform, shown};

fn main() {
    let mut arguments = std::env::args().skip(1);
    let mut loader = arguments.next().expect("usage: probe LOADER STEP...");
    // Never closed, and opened only when a step needs it, so that `reload` starts with none.
    let mut apis: Vec<Api> = Vec::new();
    for step in arguments {
        let (name, argument) = step.split_once(':').unwrap_or((&step, ""));
        match name {
            "fork" => host::fork(),
            "fork-with-handler" => println!("{}", forks::with_waiting_handler(&loader)),
            "at-exit" => host::at_exit(&loader),
            "break-stderr" => host::break_stderr(argument),
            "has-sigpipe" => println!("{}", host::has_sigpipe()),
            "reload" => println!("{}", host::reload(&loader, argument.parse().unwrap())),
            "environment" => println!("{}", host::environment()),
            "status" => println!("{}", host::own_status(argument)),
            "open" => {
                loader = if argument.is_empty() { loader } else { argument.to_owned() };
                apis.push(Api::open(&loader));
            }
            "set" => host::set_variable(argument),
            "refuse-futex-op" => host::refuse_futex_op(),
            "refuse-mprotect" => host::refuse_mprotect(),
            "load" => host::load(argument),
            "rights" => println!("{}", host::bytes_by_rights(argument)),
            "hip" => println!("{}", hip::Hip::open().devices()),
            "load-hip" => _ = hip::Hip::open(),
            "cycle-hsa" => println!("{}", hsa::cycle(argument)),
            "outlive-main" => threads::outlive_main(loader),
            "back" => apis.rotate_right(1),
            _ => {
                let start = Instant::now();
                if apis.is_empty() {
                    apis.push(Api::open(&loader));
                }
                println!("{}", ask(&apis, name, argument, start));
            }
        }
    }
    std::mem::forget(apis);
}

fn ask(apis: &[Api], step: &str, argument: &str, start: Instant) -> Value {
    let api = apis.last().unwrap();
    let types = match argument {
        "default" => 1,
        "cpu" => 2,
        "gpu" => 4,
        "custom" => 16,
        _ => ALL,
    };
    let each_device =
        |step: &dyn Fn(usize) -> Value| api.all_devices().into_iter().map(step).collect();
    match step {
        "platforms" => api
            .platforms()
            .into_iter()
            .map(|platform| json!(api.platform_name(platform).unwrap()))
            .collect(),
        "devices" => json!(api.labels(&api.all_devices())),
        "ids" => each_platform(api, |platform| api.devices(platform, types)),
        "context" => {
            each_platform(api, |platform| api.context(&[CONTEXT_PLATFORM, platform], types))
        }
        "offline" => each_platform(api, |platform| {
            api.context(&[CONTEXT_PLATFORM, platform, 0x403F, 1], ALL)
        }),
        "null-platform" => api.platform_name(0).map_or_else(Value::from, Value::from),
        "null-ids" => shown(api, api.devices(0, types)),
        "null-context" => shown(api, api.context(&[], types)),
        "gl" => routes::gl(api, api.platforms()[0])
            .into_iter()
            .map(|devices| shown(api, devices))
            .collect(),
        "peers" => each_device(&|device| shown(api, routes::peers(api, device))),
        "sub-devices" => each_device(&|device| shown(api, routes::sub_device(api, device))),
        "reachable" => routes::reachable(api),
        "details" => each_device(&|device| routes::details(api, device)),
        "edges" => routes::edges(api),
        "vendor-function" => match api.extension(None, argument) {
            0 => Value::Null,
            function => {
                let name = call_at!(function, 0) as *const c_char;
                // SAFETY: the fake driver's function returns a C string.
                let name = unsafe { CStr::from_ptr(name) };
                json!(name.to_str().unwrap())
            }
        },
        "has-function" => json!(api.extension(None, argument) != 0),
        "missing-functions" => missing_functions(api),
        "compute" => compute::compute(api).unwrap_or_else(Value::from),
        "targets" => code_object::targets(api),
        "launch" => hip::Hip::open().launch(api, u8::from_str_radix(argument, 16).unwrap()),
        "compile-offline" => code_object::compile_offline(api, argument, saxpy::SOURCE),
        "saxpy" | "mapped-saxpy" | "binary-saxpy" | "hip-saxpy" => {
            run_saxpy(api, step, argument).unwrap_or_else(Value::from)
        }
        "transcript" => transcript::transcript(api, argument),
        "later-functions" => later_functions(api),
        "fork-during-start" => threads::fork_during_start(api),
        "fork-during-message" => forks::during_a_message(api),
        "fork-during-setenv" => forks::during_setenv(api),
        "fork-during-walk" => forks::during_a_walk_of_the_libraries(api),
        "look-up-during-start" => threads::look_up_during_start(api),
        "load-during-start" => threads::load_during_start(api, argument),
        "churn" => json!(threads::while_the_environment_changes(|| host::view(api))),
        "small-stack" => threads::on_small_stack(api, argument.parse().unwrap()),
        "dlerror-after-devices" => dlerror_after_devices(api),
        "dlerror-after-exports" => dlerror_after_exports(api),
        "slow-getenv" => host::slow_getenv(api),
        "race" => host::race(apis),
        "table-rights" => host::table_rights(api.platforms()[0]),
        "repeat" => argument
            .split_once(':')
            .map(|(what, times)| compute::repeat(api, what, times.parse().unwrap()))
            .unwrap(),
        "start-up" => {
            api.info(api.devices(api.platforms()[0], ALL).unwrap()[0], api::NAME).unwrap();
            json!(start.elapsed().as_micros())
        }
        _ => panic!("unknown step {step}"),
    }
}

/// Runs on the GPU on this bus, or with none on OpenCL's first. It is null if there is no such GPU.
fn run_saxpy(api: &Api, step: &str, bus: &str) -> Result<Value, i32> {
    let is_wanted = |&device: &usize| bus.is_empty() || format!("{:02x}", api.bus(device)) == bus;
    let Some(device) = api.all_devices().into_iter().find(is_wanted) else {
        return Ok(Value::Null);
    };
    let compile = || code_object::compile(api, device, saxpy::SOURCE);
    let run = |program, buffers| saxpy::through_opencl(api, device, program, buffers);
    match step {
        "saxpy" => run(compile()?, saxpy::Buffers::Ordinary),
        "mapped-saxpy" => run(compile()?, saxpy::Buffers::Mapped),
        "binary-saxpy" => run(code_object::load_by_name(api, device)?, saxpy::Buffers::Ordinary),
        _ => {
            let code = code_object::build(api, device, saxpy::SOURCE)?;
            hip::Hip::open().saxpy(&code, api.bus(device))
        }
    }
}

/// Calls two functions that the fake ICD 2.0 driver lacks, one of each kind of result.
fn missing_functions(api: &Api) -> Value {
    let (device, mut error) = (api.all_devices()[0], 0_i32);
    let context = call!(api, "clCreateContext", 0, 1, &raw const device, 0, 0, 0);
    let buffer = call!(api, "clCreateBuffer", context, 1, 64, 0, &raw mut error);
    json!([call!(api, "clRetainContext", context) as i32, buffer, error])
}

/// Calls the function that OpenCL 3.1 added, and one that `later_loader.c` makes up.
fn later_functions(api: &Api) -> Value {
    let device = api.all_devices()[0];
    json!([
        call!(api, "clGetKernelSuggestedLocalWorkSize", device, 0, 0, 0, 0) as i32,
        call!(api, "clFunctionOfTheFuture", device, 0, 0, 0, 0) as i32,
    ])
}

/// The functions are looked up first, as that clears the error too.
fn dlerror_after_devices(api: &Api) -> Value {
    let (platform, get_ids) = (api.platforms()[0], api.symbol("clGetDeviceIDs"));
    let mut count = 0_u32;
    host::keeps_dlerror(|| {
        assert_eq!(call_at!(get_ids, platform, ALL, 0, 0, &raw mut count) as i32, 0)
    })
}

/// For clsteer's library in the place of a loader.
fn dlerror_after_exports(api: &Api) -> Value {
    let [get_address, get_info] =
        ["clGetExtensionFunctionAddress", "clGetPlatformInfo"].map(|name| api.symbol(name));
    host::keeps_dlerror(|| {
        assert_ne!(call_at!(get_address, c"clIcdGetPlatformIDsKHR".as_ptr()), 0);
        assert_eq!(call_at!(get_info, 0, 0x0902, 0, 0, 0) as i32, -32);
    })
}
