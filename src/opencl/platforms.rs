//! The platform list that programs get, where it is ours to give.

use std::ffi::{OsStr, c_void};

use once_cell::race::OnceBox;

use super::device::{DeviceType, ReportedInfo, ReportedPlatform};
use super::ffi::sys::{CL_DEVICE_TYPE_ALL, CL_PLATFORM_NOT_FOUND_KHR, cl_device_type, cl_uint, *};
use super::ffi::table::{self, slot};
use super::ffi::{InfoReply, ListReply, PlatformId, Result, Table, guard};
use super::identify::read_machine;
use super::patch::{HookState, HookedPlatform};
use super::state;
use super::view::View;
use crate::config::load::{self, Settings};
use crate::config::{Family, Rules};
use crate::gpu::{Access, Detail, Gpu, Hardware, Vendor};
use crate::policy::env;
use crate::sys::Env;

/// Orders a loader's platforms, and drops those that are empty, doubled or skipped.
/// Under a loader that sorts them, every program has its devices started anyway.
pub fn arrange(platforms: &[PlatformId], loader_sorts: bool) -> Vec<PlatformId> {
    let rules = &load::get().rules;
    if rules.is_disabled {
        return platforms.to_vec();
    }
    let is_usable = |hooked: &HookedPlatform| {
        let would_break_pin = hooked.steering == HookState::Untouched && rules.is_pinned();
        platforms.contains(&hooked.platform.id()) && !hooked.is_skipped && !would_break_pin
    };

    // Starting devices hangs a forked child, so one platform is listed without a look at them.
    let mut usable = state::platforms();
    usable.retain(|hooked| is_usable(hooked));
    match usable[..] {
        [] => return Vec::new(),
        [only] if !rules.may_skip(&only.platform.reported().driver()) => {
            return vec![only.platform.id()];
        }
        _ => {}
    }
    if !loader_sorts {
        if let Some(ordered) = presumed_order(&usable, load::get()) {
            return ordered;
        }
    }
    let snapshot = state::snapshot();
    let listed = snapshot.view.listed(|index| is_usable(snapshot.platforms[index]));
    listed.iter().map(|shown| snapshot.platforms[shown.platform].platform.id()).collect()
}

/// Answers a `clGetPlatformIDs`.
pub fn send(platforms: &[PlatformId], mut reply: ListReply) -> Result {
    reply.send(platforms)?;
    if platforms.is_empty() { Err(CL_PLATFORM_NOT_FOUND_KHR) } else { Ok(()) }
}

// Orders platforms without starting the devices of PoCL and rusticl.
//
// Those two start their threads when they are first asked for a device. A program may list the
// platforms, fork, and compute in the child, which would then wait for threads that it lacks.

/// The values of `POCL_DEVICES` that give a CPU.
const POCL_CPUS: [&str; 4] = ["pthread", "basic", "cpu", "cpu-minimal"];
/// The values of `RUSTICL_ENABLE` that give a CPU, and those that give a vendor's GPUs.
const RUSTICL_CPUS: [&str; 3] = ["llvmpipe", "swrast", "lp"];
const RUSTICL_GPUS: [(&str, Vendor); 2] = [("radeonsi", Vendor::Amd), ("iris", Vendor::Intel)];

/// `None` if the order takes a look at every device.
pub fn presumed_order(
    platforms: &[&HookedPlatform],
    settings: &Settings,
) -> Option<Vec<PlatformId>> {
    let Settings { rules, env } = settings;
    let types: Vec<Option<DeviceType>> =
        platforms.iter().map(|hooked| presumed_type(hooked, env)).collect();
    if types.iter().all(Option::is_none) || needs_devices(rules) {
        return None;
    }
    let reported = |(hooked, presumed): (&&HookedPlatform, &Option<DeviceType>)| match *presumed {
        Some(device_type) => ReportedPlatform {
            devices: vec![ReportedInfo { device_type, ..ReportedInfo::default() }],
            ..hooked.platform.reported().clone()
        },
        None => hooked.devices().reported(&hooked.platform),
    };
    let reported: Vec<ReportedPlatform> = platforms.iter().zip(&types).map(reported).collect();

    // Only its devices tell where rusticl stands among other GPUs, or whether a job was given them.
    let has_gpu = |reported: &&ReportedPlatform| reported.devices.iter().any(ReportedInfo::is_card);
    let is_in_job = env::job_id(env).is_some();
    let has_rival = reported.iter().filter(has_gpu).count() > 1;
    if types.contains(&Some(DeviceType::Gpu)) && (has_rival || is_in_job) {
        return None;
    }
    let view = View::new(&read_machine(&reported, env, Detail::Quick), &reported, rules);
    let listed = view.listed(|_| true);
    Some(listed.iter().map(|shown| platforms[shown.platform].platform.id()).collect())
}

fn needs_devices(rules: &Rules) -> bool {
    rules.is_pinned() || !rules.selectors().is_empty() || !rules.skip_drivers.is_empty()
}

/// `None` for a driver that is to be asked.
fn presumed_type(hooked: &HookedPlatform, env: &Env) -> Option<DeviceType> {
    match hooked.platform.reported().driver().family? {
        Family::Pocl => {
            let devices = env.raw("POCL_DEVICES").map_or(Some("cpu"), OsStr::to_str)?;
            devices.split(' ').all(|name| POCL_CPUS.contains(&name)).then_some(DeviceType::Cpu)
        }
        Family::Rusticl => presumed_type_of_rusticl(env),
        _ => None,
    }
}

/// An empty platform must not come first. So rusticl is asked unless its variable names a device
/// that this machine has; with no device it starts no thread.
fn presumed_type_of_rusticl(env: &Env) -> Option<DeviceType> {
    let enabled = env.text("RUSTICL_ENABLE")?;
    if enabled.split(',').all(|name| RUSTICL_CPUS.contains(&name)) {
        return Some(DeviceType::Cpu);
    }
    let is_enabled = |gpu: &Gpu| {
        let serves =
            |name| gpu.vendor().is_some_and(|vendor| RUSTICL_GPUS.contains(&(name, vendor)));
        gpu.access == Some(Access::Allowed) && enabled.split(',').any(serves)
    };
    let gpus = Gpu::all(&Hardware::read(env.sysfs(), Detail::Quick));
    gpus.iter().any(is_enabled).then_some(DeviceType::Gpu)
}

// Steers the platform sort of ocl-icd 2.2, which has no layers to do it with.
//
// Right after asking its ICDs for platforms, and on the same thread, it counts each platform's
// GPUs, CPUs and all devices through the table, and so through our hook. By answering those three
// calls with a rank we keep our order, and start no device that a forked child would hang on.

pub struct PendingSort {
    expected: Vec<ExpectedCount>,
}

struct ExpectedCount {
    thread: libc::pthread_t,
    platform: PlatformId,
    /// The sort puts the highest first.
    rank: cl_uint,
}

/// `std::thread::current` would register a destructor, which takes the dynamic linker's lock.
fn this_thread() -> libc::pthread_t {
    // SAFETY: pthread_self has no preconditions.
    unsafe { libc::pthread_self() }
}

impl PendingSort {
    pub const fn new() -> Self {
        Self { expected: Vec::new() }
    }

    /// Only for a sort that is sure to come, or the host's first calls would get the ranks.
    pub fn expect(&mut self, order: &[PlatformId]) {
        for (&platform, rank) in order.iter().rev().zip(1..) {
            self.expected.push(ExpectedCount { thread: this_thread(), platform, rank });
        }
    }

    pub fn is_pending(&self) -> bool {
        !self.expected.is_empty()
    }

    /// The count to give, if this call is the sort's.
    pub fn answer(&mut self, platform: PlatformId, device_type: cl_device_type) -> Option<cl_uint> {
        let position = self
            .expected
            .iter()
            .position(|count| count.thread == this_thread() && count.platform == platform)?;
        let rank = self.expected[position].rank;
        // The count of all devices is the last of the three.
        if device_type == CL_DEVICE_TYPE_ALL {
            self.expected.remove(position);
        }
        Some(rank)
    }
}

// A platform with no devices, for the two situations in which ocl-icd needs us to have one.

/// The platform object. Like every object it starts with the address of its table.
static PLATFORM: OnceBox<usize> = OnceBox::new();

pub fn placeholder_id() -> PlatformId {
    let object = PLATFORM.get_or_init(|| {
        let own = [
            slot!(clGetPlatformInfo).holding(get_platform_info),
            slot!(clGetDeviceIDs).holding(get_device_ids),
            slot!(clCreateContextFromType).holding(create_context_from_type),
        ];
        let functions = table::stubs().into_iter().chain(own);
        Box::new(Table::leak(Table::length_for((3, 0)), functions).expose_provenance())
    });
    PlatformId::of(std::ptr::from_ref(object).cast_mut().cast()).expect("a reference is not NULL")
}

pub fn is_placeholder(platform: PlatformId) -> bool {
    PLATFORM.get().is_some() && platform == placeholder_id()
}

fn placeholder_info(param_name: cl_uint, mut reply: InfoReply) -> Result {
    reply.send_text(match param_name {
        CL_PLATFORM_NAME => "clsteer (no devices)",
        CL_PLATFORM_VENDOR => "clsteer",
        CL_PLATFORM_VERSION => "OpenCL 1.2 clsteer",
        CL_PLATFORM_PROFILE => "FULL_PROFILE",
        CL_PLATFORM_EXTENSIONS => "cl_khr_icd",
        CL_PLATFORM_ICD_SUFFIX_KHR => "CLSTEER",
        _ => return Err(CL_INVALID_VALUE),
    })
}

unsafe extern "C" fn get_platform_info(
    _: cl_platform_id,
    param_name: cl_uint,
    param_value_size: usize,
    param_value: *mut c_void,
    param_value_size_ret: *mut usize,
) -> cl_int {
    // SAFETY: OpenCL requires the buffer to have the size that is stated.
    let reply = unsafe { InfoReply::from_raw(param_value_size, param_value, param_value_size_ret) };
    guard::status(|| placeholder_info(param_name, reply))
}

unsafe extern "C" fn get_device_ids(
    _: cl_platform_id,
    _: cl_device_type,
    num_entries: cl_uint,
    devices: *mut cl_device_id,
    num_devices: *mut cl_uint,
) -> cl_int {
    // SAFETY: OpenCL requires the list to have `num_entries` entries.
    let mut reply = unsafe { ListReply::from_raw(num_entries, devices, num_devices) };
    guard::status(|| {
        reply.send::<usize>(&[])?;
        Err(CL_DEVICE_NOT_FOUND)
    })
}

unsafe extern "C" fn create_context_from_type(
    _: *const cl_context_properties,
    _: cl_device_type,
    _: Notify,
    _: *mut c_void,
    errcode_ret: *mut cl_int,
) -> cl_context {
    // SAFETY: OpenCL requires `errcode_ret` to be NULL or writable.
    unsafe { guard::object(errcode_ret, || Err(CL_DEVICE_NOT_FOUND)) }
}
