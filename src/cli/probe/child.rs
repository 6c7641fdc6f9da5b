//! `clsteer __probe`, the child process in which the other commands open drivers.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use clsteer::config::load::{self, Settings};
use clsteer::config::{Api, Rules};
use clsteer::gpu::{Detail, Hardware};
use clsteer::opencl::ReportedInfo;
use clsteer::opencl::ffi::{DeviceList, DriverLibrary, DriverPlatform, NotADriver};
use clsteer::opencl::loader::Loader;
use clsteer::policy::nvidia::{CudaGpu, instance_at};
use clsteer::policy::{Machine, graphics};
use clsteer::rocr::{hooks, startup, tool};
use clsteer::sys::Env;
use clsteer::sys::dl::{Library, LoadedObject};
use clsteer::sys::text::shortened;
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal;

use super::apis::{self, OpenCl, list_devices};
use super::prober::{LibraryInfo, ProbeResult, SeenDevice, State};
use crate::args::Flags;
use crate::context::Context;
use crate::error::{Failure, Result};
use crate::sys::users::Account;

/// Like ocl-icd, this opens all libraries and then starts each. It answers for the last one.
pub fn answer(
    context: &Context,
    steering: Option<&Flags>,
    lists_agents: bool,
    api: Option<Api>,
    libraries: &[PathBuf],
) -> Result {
    confine().map_err(Failure::new)?;
    let out = take_stdout().map_err(Failure::new)?;
    let opened: Vec<_> = libraries.iter().map(|name| load_library(name)).collect();
    if let Some(flags) = steering {
        let mut rules = Rules::default();
        rules.add_lower(flags.to_layer(&mut Vec::new()));
        load::preset(Settings { env: context.env.clone(), rules });
        hooks::install();
    }
    let mut answer = ProbeResult::default();
    for library in opened {
        answer = match (library, api) {
            (Ok(library), Some(api)) => start(api, library, &context.env, &out),
            (Ok(library), None) if lists_agents => {
                let agents = tool::start_and_list_gpus(library);
                ProbeResult {
                    info: LibraryInfo { agents, ..LibraryInfo::default() },
                    ..ProbeResult::default()
                }
            }
            (Ok(library), None) => examine(library, &context.env),
            // The dynamic linker gives us nothing but its message.
            (Err(error), _) if error.contains("wrong ELF class") => {
                ProbeResult::failed(State::OtherClass, &error)
            }
            (Err(error), _) => ProbeResult::failed(State::DoesNotLoad, &error),
        };
    }
    answer.info.amd_runtime =
        startup::machine_at_start().map(|machine| machine.amd_runtime.clone());
    serde_json::to_writer(out, &(&answer, &answer.info)).map_err(Failure::new)?;
    exit_now()
}

fn examine(library: Library, env: &Env) -> ProbeResult {
    let entry = library.symbol(c"clGetExtensionFunctionAddress");
    let image = entry.and_then(|entry| LoadedObject::containing(entry.addr().get()));
    let driver = match DriverLibrary::new(library) {
        Ok(driver) => driver,
        Err(NotADriver::Clsteer) => return ProbeResult::failed(State::Clsteer, ""),
        Err(why) => {
            let mut answer = ProbeResult::failed(State::NotADriver, &why.to_string());
            if why == NotADriver::Loader {
                answer.info.loader = Some(Loader::recognise(image.as_ref(), &Env::default()));
            }
            examine_other_api(library, env, &mut answer);
            return answer;
        }
    };
    let platforms = DriverPlatform::for_library(&driver);
    let claims = |platform| DeviceList::query(platform).reported(platform);
    let platforms: Vec<_> = platforms.iter().map(claims).collect();
    // The dynamic linker too takes two names of one file for one library.
    let file = image.and_then(|image| image.path().metadata().ok());
    ProbeResult {
        state: if platforms.is_empty() { State::NoPlatform } else { State::Works },
        resolved: file.map(|file| format!("{}:{}", file.dev(), file.ino())),
        devices: platforms.iter().map(|platform| platform.devices.len()).sum(),
        info: LibraryInfo {
            platforms,
            has_node_overrides: has_node_overrides(library),
            ..LibraryInfo::default()
        },
        ..ProbeResult::default()
    }
}

/// `None` unless the library is AMD's ROCR, or links it.
fn has_node_overrides(library: Library) -> Option<bool> {
    let runtime = LoadedObject::containing(library.symbol(c"hsa_init")?.addr().get())?;
    Some(hooks::has_node_overrides(&runtime))
}

fn examine_other_api(library: Library, env: &Env, answer: &mut ProbeResult) {
    answer.info.has_node_overrides = has_node_overrides(library);

    let with_instance =
        |(number, (address, uuid))| CudaGpu { address, uuid, instance: instance_at(number, env) };
    answer.info.cuda = apis::cuda_gpus(library)
        .ok()
        .map(|gpus| gpus.into_iter().enumerate().map(with_instance).collect());
}

// Starts an API as a program does, and tells what that got.

/// Answers that are not yet final go to `out`.
pub fn start(api: Api, library: Library, env: &Env, out: &File) -> ProbeResult {
    let machine = &Machine::new(Hardware::read(env.sysfs(), Detail::Quick), env);
    let seen = match api {
        Api::OpenCl => of_opencl(library, machine, out),
        Api::Hip => of_hip(library),
        Api::Cuda => of_cuda(library),
        Api::Vulkan | Api::OpenGl => of_vulkan(library, machine),
    };
    match seen {
        Ok(seen) => ProbeResult { seen, ..ProbeResult::default() },
        Err(reason) => ProbeResult::failed(State::NoPlatform, &reason),
    }
}

type Seen = Result<Vec<SeenDevice>, String>;

fn of_hip(library: Library) -> Seen {
    let seen =
        |apis::HipGpu { name, address, isa }| SeenDevice { name, isa, ..SeenDevice::gpu(address) };
    Ok(apis::hip_gpus(library)?.into_iter().map(seen).collect())
}

fn of_cuda(library: Library) -> Seen {
    Ok(apis::cuda_gpus(library)?
        .into_iter()
        .map(|(address, _)| SeenDevice::gpu(Some(address)))
        .collect())
}

fn of_vulkan(loader: Library, machine: &Machine) -> Seen {
    let seen = |device: graphics::VulkanDevice| SeenDevice {
        is_gpu: device.kind.is_gpu(),
        address: device.address.or(graphics::gpu_of(&device, machine).map(|gpu| gpu.address)),
        name: shortened(&device.name, 60),
        ..SeenDevice::default()
    };
    Ok(list_devices(loader)?.into_iter().map(seen).collect())
}

fn of_opencl(loader: Library, machine: &Machine, out: &File) -> Seen {
    let opencl = OpenCl::of(loader).ok_or("it lacks OpenCL's functions")?;
    let devices = opencl.devices();
    let mut seen: Vec<SeenDevice> =
        devices.iter().map(|device| claimed(&device.reported, machine)).collect();
    // A node may have hundreds of devices with one compiler and one target.
    let kind = |nth: usize| (&devices[nth].reported.name, &devices[nth].reported.driver_version);
    for nth in (0..devices.len()).filter(|&nth| (0..nth).all(|other| kind(other) != kind(nth))) {
        // This answer stands if the process never gives another.
        seen[nth].build_failure = Some("the driver crashed or hung".into());
        let _ = serde_json::to_writer(
            out,
            &(ProbeResult { seen: seen.clone(), ..ProbeResult::default() }, LibraryInfo::default()),
        );
        seen[nth].build_failure =
            opencl.failure_to_build(&devices[nth]).map(|log| first_error(&log));
    }
    Ok(seen)
}

fn claimed(claims: &ReportedInfo, machine: &Machine) -> SeenDevice {
    // AMD's driver leaves the domain out of an address.
    let mut addresses = machine.gpus.iter().map(|gpu| gpu.address);
    let mut next_match = || addresses.find(|address| Some(address.topology) == claims.topology);
    let only_match = next_match().filter(|_| next_match().is_none());
    // Where we have repaired a name, the version ends in what the driver compiles for.
    let tag = claims.driver_version.rsplit_once('[').map(|(_, tag)| tag.trim_end_matches(']'));
    let isa = tag.unwrap_or(&claims.name).parse().ok();
    SeenDevice {
        name: shortened(&claims.name, 60),
        is_gpu: claims.is_card(),
        address: claims.full_address().or(only_match),
        isa,
        build_failure: None,
    }
}

fn first_error(log: &str) -> String {
    let mut lines = log.lines().map(str::trim).filter(|line| !line.is_empty());
    let error = lines.clone().find_map(|line| Some(line.split_once("error: ")?.1));
    shortened(error.or(lines.next()).unwrap_or("its log is empty"), 200)
}

// For the child process that opens drivers, which is the only one that a driver may crash.

/// Makes a child process give up root, and root's terminal, before the dynamic linker runs.
pub fn run_as(probe: &mut Command, account: Account) {
    let drop_root = move || Ok(nix::unistd::setsid().and_then(|_| account.assume())?);
    // SAFETY: the closure only makes system calls, and neither allocates nor locks.
    unsafe { probe.pre_exec(drop_root) };
}

/// Makes this process die with its parent, and leave no core file if a driver crashes in it.
pub fn confine() -> io::Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    Ok(setrlimit(Resource::RLIMIT_CORE, 0, 0)?)
}

/// Takes standard output for ourselves, and sends what drivers print to standard error.
pub fn take_stdout() -> io::Result<File> {
    let own = io::stdout().as_fd().try_clone_to_owned()?;
    nix::unistd::dup2_stdout(io::stderr())?;
    Ok(own.into())
}

pub fn load_library(name: &Path) -> Result<Library, String> {
    // SAFETY: the parent names only loaders and runtimes that the user's programs would load, and
    // the drivers that are installed.
    unsafe { Library::load(name) }
}

/// Exits without the drivers' exit handlers, which can hang.
pub fn exit_now() -> ! {
    // SAFETY: _exit has no preconditions.
    unsafe { libc::_exit(0) }
}
