//! ICD 2.0, where a tagged table tells the loader to bypass it for one of its own.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;

use super::registry::Registry;
use crate::cl::sys::{CL_INVALID_PLATFORM, SetDispatchData, cl_int, cl_platform_id};
use crate::cl::{Handle, check, guard, slot, unsupported};
use crate::driver::Platform;
use crate::sort;

/// The writes that make a tagged table fit to be used, ending with those that remove its tags.
/// The loader's table had a function in every slot, so this one must too.
pub fn untagging(platform: &Platform) -> Vec<(usize, *mut c_void)> {
    if !platform.table.is_tagged() {
        return Vec::new();
    }
    let tags = [slot!(clGetPlatformIDs).index, slot!(clUnloadCompiler).index];
    let mut slots = unsupported::stand_ins();
    // SAFETY: ICD 2.0 is newer than OpenCL 3.0, so the table has all of these slots.
    let is_empty = |index| unsafe { platform.table.raw(index) }.is_null();
    slots.retain(|slot| tags.contains(&slot.index) || is_empty(slot.index));
    sort::by_key(&mut slots, |slot| tags.contains(&slot.index));
    let write = |slot: unsupported::StandIn| {
        let own = platform.icd2_function(slot.name);
        (slot.index, if own.is_null() { slot.function } else { own })
    };
    slots.into_iter().map(write).collect()
}

// A platform that we report with its tags in place, because we are disabled or cannot write its
// table, vanishes unless we pass these two calls on.

fn known(platform: cl_platform_id) -> Option<Platform> {
    Registry::with(|registry| registry.platform(Handle(platform)).cloned())?
}

/// # Safety
/// As `clIcdGetFunctionAddressForPlatformKHR`.
pub unsafe extern "C" fn get_function_address(
    platform: cl_platform_id,
    name: *const c_char,
) -> *mut c_void {
    guard::address(|| match known(platform) {
        Some(platform) if !name.is_null() => {
            // SAFETY: the loader passes a C string.
            platform.icd2_function(unsafe { CStr::from_ptr(name) })
        }
        _ => null_mut(),
    })
}

/// # Safety
/// As `clIcdSetPlatformDispatchDataKHR`.
pub unsafe extern "C" fn set_dispatch_data(platform: cl_platform_id, data: *mut c_void) -> cl_int {
    guard::status(|| {
        let library =
            known(platform).and_then(|platform| platform.library).ok_or(CL_INVALID_PLATFORM)?;
        // SAFETY: ICD 2.0 gives the function its type, and the arguments are the loader's.
        unsafe {
            let set: SetDispatchData =
                library.function(c"clIcdSetPlatformDispatchDataKHR").ok_or(CL_INVALID_PLATFORM)?;
            check(set(platform, data))
        }
    })
}
