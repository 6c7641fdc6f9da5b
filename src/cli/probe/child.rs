//! `clsteer __probe`, the child process in which the other commands load drivers. It is the only
//! process that a driver may crash. [`super::prober`] is its parent's side.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use crate::config::Api;
use crate::config::load::{self, Settings};
use crate::gpu::{Detail, Hardware};
use crate::opencl::ReportedInfo;
use crate::opencl::ffi::{DeviceList, DriverLibrary, DriverPlatform, NotADriver};
use crate::opencl::loader::Loader;
use crate::policy::nvidia::{CudaGpu, instance_at};
use crate::policy::{Machine, graphics};
use crate::rocr::{hooks, startup, tool};
use crate::sys::Env;
use crate::sys::dl::{Library, LoadedObject};
use crate::sys::text::shortened;
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal;

use super::apis::{self, OpenCl};
use super::prober::{LibraryInfo, ProbeResult, Request, SeenDevice, State, Task};
use crate::cli::error::{Failure, Result};
use crate::cli::sys::users::Account;

/// Carries out the request on standard input, writes the result, and exits.
pub fn serve(env: &Env) -> Result {
    let request: Request = serde_json::from_reader(io::stdin().lock()).map_err(Failure::new)?;
    confine().map_err(Failure::new)?;
    let out = take_stdout().map_err(Failure::new)?;
    // Like ocl-icd, we load all libraries before we start any.
    let loaded: Vec<_> = request.libraries.iter().map(|name| load_library(name.as_ref())).collect();
    if let Some(rules) = &request.rocr_rules {
        load::preset(Settings { env: env.clone(), rules: rules.to_rules() });
        hooks::install();
    }
    let mut result = ProbeResult::default();
    for library in loaded {
        result = match (library, request.task) {
            (Ok(library), Task::Examine) => examine(library, env),
            (Ok(library), Task::ListAgents) => list_agents(library),
            (Ok(library), Task::StartApi(api)) => start_api(api, library, env, &out),
            // `dlopen` gives us nothing but its message.
            (Err(error), _) if error.contains("wrong ELF class") => {
                ProbeResult::failed(State::OtherClass, &error)
            }
            (Err(error), _) => ProbeResult::failed(State::DoesNotLoad, &error),
        };
    }
    result.info.amd_runtime =
        startup::machine_at_start().map(|machine| machine.amd_runtime.clone());
    write_result(&result, &out).map_err(Failure::new)?;
    exit_now()
}

/// Makes a child process give up root, and root's terminal, before the dynamic linker runs.
pub fn run_as(probe: &mut Command, account: Account) {
    let drop_root = move || Ok(nix::unistd::setsid().and_then(|_| account.assume())?);
    // SAFETY: the closure only makes system calls, and neither allocates nor locks.
    unsafe { probe.pre_exec(drop_root) };
}

fn write_result(result: &ProbeResult, out: &File) -> serde_json::Result<()> {
    serde_json::to_writer(out, &(result, &result.info))
}

/// Finds out what a library is, and lists its platforms if it is an OpenCL driver.
fn examine(library: Library, env: &Env) -> ProbeResult {
    let entry = library.symbol(c"clGetExtensionFunctionAddress");
    let object = entry.and_then(|entry| LoadedObject::containing(entry.addr().get()));
    let driver = match DriverLibrary::new(library) {
        Ok(driver) => driver,
        Err(NotADriver::Clsteer) => return ProbeResult::failed(State::Clsteer, ""),
        Err(why) => {
            let mut result = ProbeResult::failed(State::NotADriver, &why.to_string());
            if why == NotADriver::Loader {
                result.info.loader = Some(Loader::recognise(object.as_ref(), &Env::default()));
            }
            result.info.has_node_overrides = has_node_overrides(library);
            result.info.cuda = cuda_gpus(library, env);
            return result;
        }
    };
    let platforms = DriverPlatform::for_library(&driver);
    let query = |platform| DeviceList::query(platform).reported(platform);
    let platforms: Vec<_> = platforms.iter().map(query).collect();
    // Like the dynamic linker, we tell libraries apart by device and inode.
    let file = object.and_then(|object| object.path().metadata().ok());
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

/// Whether ROCr reads `HSA_OVERRIDE_GFX_VERSION_<n>`. `None` unless the library is ROCr, or links it.
fn has_node_overrides(library: Library) -> Option<bool> {
    let runtime = LoadedObject::containing(library.symbol(c"hsa_init")?.addr().get())?;
    Some(hooks::has_node_overrides(&runtime))
}

/// `None` unless the library is CUDA's driver, and starts.
fn cuda_gpus(library: Library, env: &Env) -> Option<Vec<CudaGpu>> {
    let with_instance =
        |(number, (address, uuid))| CudaGpu { address, uuid, instance: instance_at(number, env) };
    Some(apis::cuda_gpus(library).ok()?.into_iter().enumerate().map(with_instance).collect())
}

fn list_agents(rocr: Library) -> ProbeResult {
    let info = LibraryInfo { agents: tool::start_and_list_gpus(rocr), ..LibraryInfo::default() };
    ProbeResult { info, ..ProbeResult::default() }
}

/// Starts an API as a program does, and lists its devices. Interim results go to `out`.
fn start_api(api: Api, library: Library, env: &Env, out: &File) -> ProbeResult {
    let machine = &Machine::new(Hardware::read(env.sysfs(), Detail::Quick), env);
    let seen = match api {
        Api::OpenCl => opencl_devices(library, machine, out),
        Api::Hip => apis::hip_gpus(library),
        Api::Cuda => cuda_devices(library),
        Api::Vulkan | Api::OpenGl => vulkan_devices(library, machine),
    };
    match seen {
        Ok(seen) => ProbeResult { seen, ..ProbeResult::default() },
        Err(reason) => ProbeResult::failed(State::NoPlatform, &reason),
    }
}

/// An API's devices, or why it did not start.
type Devices = Result<Vec<SeenDevice>, String>;

fn cuda_devices(library: Library) -> Devices {
    let gpus = apis::cuda_gpus(library)?;
    Ok(gpus.into_iter().map(|(address, _)| SeenDevice::gpu(Some(address))).collect())
}

fn vulkan_devices(loader: Library, machine: &Machine) -> Devices {
    let seen = |device: graphics::VulkanDevice| SeenDevice {
        is_gpu: device.kind.is_gpu(),
        address: device.address.or(graphics::gpu_of(&device, machine).map(|gpu| gpu.address)),
        name: shortened(&device.name, 60),
        ..SeenDevice::default()
    };
    Ok(apis::vulkan_devices(loader)?.into_iter().map(seen).collect())
}

/// Lists OpenCL's devices, and builds a small kernel for each kind.
fn opencl_devices(loader: Library, machine: &Machine, out: &File) -> Devices {
    let opencl = OpenCl::new(loader).ok_or("it lacks OpenCL's functions")?;
    let devices = opencl.devices();
    let mut seen: Vec<SeenDevice> =
        devices.iter().map(|device| seen_device(&device.reported, machine)).collect();
    // A server may have hundreds of devices with one compiler and one target, so we try one of each.
    let kind = |nth: usize| (&devices[nth].reported.name, &devices[nth].reported.driver_version);
    for nth in (0..devices.len()).filter(|&nth| (0..nth).all(|other| kind(other) != kind(nth))) {
        // This result stands if the build crashes or hangs.
        seen[nth].build_failure = Some("the driver crashed or hung".into());
        let _ = write_result(&ProbeResult { seen: seen.clone(), ..ProbeResult::default() }, out);
        seen[nth].build_failure =
            opencl.failure_to_build(&devices[nth]).map(|log| first_error(&log));
    }
    Ok(seen)
}

fn seen_device(reported: &ReportedInfo, machine: &Machine) -> SeenDevice {
    // AMD's driver leaves the domain out of an address.
    let mut addresses = machine.gpus.iter().map(|gpu| gpu.address);
    let mut next_match = || addresses.find(|address| Some(address.topology) == reported.topology);
    let only_match = next_match().filter(|_| next_match().is_none());
    // Where our shim has repaired a name, it appends `[ISA]` to the version: the compile target.
    let tag = reported.driver_version.rsplit_once('[').map(|(_, tag)| tag.trim_end_matches(']'));
    let isa = tag.unwrap_or(&reported.name).parse().ok();
    SeenDevice {
        name: shortened(&reported.name, 60),
        is_gpu: reported.is_card(),
        address: reported.full_address().or(only_match),
        isa,
        build_failure: None,
    }
}

fn first_error(log: &str) -> String {
    let mut lines = log.lines().map(str::trim).filter(|line| !line.is_empty());
    let error = lines.clone().find_map(|line| Some(line.split_once("error: ")?.1));
    shortened(error.or(lines.next()).unwrap_or("its log is empty"), 200)
}

/// Makes this process die with its parent, and leave no core file if a driver crashes in it.
fn confine() -> io::Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    Ok(setrlimit(Resource::RLIMIT_CORE, 0, 0)?)
}

/// Takes standard output for ourselves, and sends what drivers print to standard error.
fn take_stdout() -> io::Result<File> {
    let own = io::stdout().as_fd().try_clone_to_owned()?;
    nix::unistd::dup2_stdout(io::stderr())?;
    Ok(own.into())
}

fn load_library(name: &Path) -> Result<Library, String> {
    // SAFETY: the parent names only loaders and runtimes that the user's programs would load, and
    // the drivers that are installed.
    unsafe { Library::load(name) }
}

/// Exits without the drivers' exit handlers, which can hang.
fn exit_now() -> ! {
    // SAFETY: _exit has no preconditions.
    unsafe { libc::_exit(0) }
}
