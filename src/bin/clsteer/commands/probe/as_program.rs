//! Starts an API as a program does, and tells what that got.

use std::fs::File;

use clsteer::config::Api;
use clsteer::host::Variables;
use clsteer::host::library::Library;
use clsteer::host::text::shortened;
use clsteer::inventory::{Detail, Hardware};
use clsteer::opencl::model::DeviceClaims;
use clsteer::plan::{Machine, vulkan};
use clsteer::vulkan::as_program::list_devices;

use crate::survey::{Answer, SeenDevice, State};
use crate::system::opencl::OpenCl;
use crate::system::{cuda, hip};

/// Answers that are not yet final go to `out`.
pub fn start(api: Api, library: Library, variables: &Variables, out: &File) -> Answer {
    let machine = &Machine::new(Hardware::read(variables.sysfs(), Detail::Quick), variables);
    let seen = match api {
        Api::OpenCl => of_opencl(library, machine, out),
        Api::Hip => of_hip(library),
        Api::Cuda => of_cuda(library),
        Api::Vulkan | Api::OpenGl => of_vulkan(library, machine),
    };
    match seen {
        Ok(seen) => Answer { seen, ..Answer::default() },
        Err(reason) => Answer::failed(State::NoPlatform, &reason),
    }
}

type Seen = Result<Vec<SeenDevice>, String>;

fn of_hip(library: Library) -> Seen {
    let seen =
        |hip::HipGpu { name, address, isa }| SeenDevice { name, isa, ..SeenDevice::gpu(address) };
    Ok(hip::gpus(library)?.into_iter().map(seen).collect())
}

fn of_cuda(library: Library) -> Seen {
    Ok(cuda::gpus(library)?
        .into_iter()
        .map(|(address, _)| SeenDevice::gpu(Some(address)))
        .collect())
}

fn of_vulkan(loader: Library, machine: &Machine) -> Seen {
    let seen = |device: vulkan::VulkanDevice| SeenDevice {
        is_gpu: device.kind.is_gpu(),
        address: device.address.or(vulkan::gpu_of(&device, machine).map(|gpu| gpu.address)),
        name: shortened(&device.name, 60),
        ..SeenDevice::default()
    };
    Ok(list_devices(loader)?.into_iter().map(seen).collect())
}

fn of_opencl(loader: Library, machine: &Machine, out: &File) -> Seen {
    let opencl = OpenCl::of(loader).ok_or("it lacks OpenCL's functions")?;
    let devices = opencl.devices();
    let mut seen: Vec<SeenDevice> =
        devices.iter().map(|device| claimed(&device.claims, machine)).collect();
    // A node may have hundreds of devices with one compiler and one target.
    let kind = |nth: usize| (&devices[nth].claims.name, &devices[nth].claims.driver_version);
    for nth in (0..devices.len()).filter(|&nth| (0..nth).all(|other| kind(other) != kind(nth))) {
        // This answer stands if the process never gives another.
        seen[nth].build_failure = Some("the driver crashed or hung".into());
        let _ = serde_json::to_writer(out, &Answer { seen: seen.clone(), ..Answer::default() });
        seen[nth].build_failure =
            opencl.failure_to_build(&devices[nth]).map(|log| first_error(&log));
    }
    Ok(seen)
}

fn claimed(claims: &DeviceClaims, machine: &Machine) -> SeenDevice {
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
