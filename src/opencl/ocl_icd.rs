//! Workarounds for the ocl-icd loader: control of its platform sort, and a placeholder platform.

use std::ffi::c_void;

use once_cell::race::OnceBox;

use super::ffi::sys::*;
use super::ffi::table::{self, slot};
use super::ffi::{InfoReply, ListReply, PlatformId, Result, Table, guard};

/// Controls the platform sort of ocl-icd 2.2, which has no layers.
///
/// Right after it has asked its ICDs for platforms, and on the same thread, ocl-icd counts each
/// platform's GPUs, CPUs and all devices through the table, and so through our hook. We answer those
/// three calls with a rank. That keeps our order, and starts no device that would hang a forked child.
pub struct PendingSort {
    expected: Vec<ExpectedCount>,
}

struct ExpectedCount {
    thread: libc::pthread_t,
    platform: PlatformId,
    /// The sort puts the highest first.
    rank: cl_uint,
}

/// Identifies this thread. `std::thread::current` would register a destructor, which takes the
/// dynamic linker's lock.
fn this_thread() -> libc::pthread_t {
    // SAFETY: pthread_self has no preconditions.
    unsafe { libc::pthread_self() }
}

impl PendingSort {
    pub(super) const fn new() -> Self {
        Self { expected: Vec::new() }
    }

    /// Prepares the ranks for this order. The sort must be sure to come, or the program's first calls
    /// would get them.
    pub fn expect(&mut self, order: &[PlatformId]) {
        for (&platform, rank) in order.iter().rev().zip(1..) {
            self.expected.push(ExpectedCount { thread: this_thread(), platform, rank });
        }
    }

    pub fn is_pending(&self) -> bool {
        !self.expected.is_empty()
    }

    /// The rank to return as the device count, if this call belongs to the sort.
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

/// The placeholder's `cl_platform_id` points here. Like any object it starts with its table's address.
static PLATFORM: OnceBox<usize> = OnceBox::new();

/// A platform with no devices, which we report where ocl-icd mishandles an ICD that has none.
pub fn placeholder_id() -> PlatformId {
    let object = PLATFORM.get_or_init(|| {
        let own = [
            slot!(clGetPlatformInfo).with(get_platform_info),
            slot!(clGetDeviceIDs).with(get_device_ids),
            slot!(clCreateContextFromType).with(create_context_from_type),
        ];
        let functions = table::stubs().into_iter().chain(own);
        Box::new(Table::leak(Table::length_for((3, 0)), functions).expose_provenance())
    });
    PlatformId::new(std::ptr::from_ref(object).cast_mut().cast()).expect("a reference is not NULL")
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
