//! An OpenCL ICD and layer that orders, hides and truthfully names devices, and a Vulkan layer that
//! orders and hides them by the same rules.
//!
//! The library's interface is the C entry points below, and its configuration. The Rust modules
//! are public only for the `clsteer` command, and may change in any release.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_void};

use crate::opencl::ffi::sys::*;
use crate::opencl::loader::{self, EntryPoints};
use crate::opencl::{icd, layer};
use crate::rocr::{hooks, tool};
use crate::sys::{Env, dl, logging, sync};
use crate::vulkan::layer::{Negotiation, negotiate};

// Each module uses only those above it.
#[doc(hidden)]
pub mod sys;

#[doc(hidden)]
pub mod gpu;

#[doc(hidden)]
pub mod config;

#[doc(hidden)]
pub mod policy;

#[doc(hidden)]
pub mod rocr;

#[doc(hidden)]
pub mod opencl;

#[doc(hidden)]
pub mod vulkan;

/// Tells every copy of clsteer that this library is one too.
#[unsafe(export_name = "clsteer_marker")]
pub static MARKER: u32 = 1;

/// Makes AMD's runtime call [`OnLoad`], after the tools that the user has named.
#[unsafe(no_mangle)]
pub static HSA_AMD_TOOL_PRIORITY: u32 = 1000;

/// The dynamic linker calls this when it loads the library.
#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = on_load;

extern "C" fn on_load() {
    // There is nobody to report a panic to, and the library works without what failed.
    let _ = std::panic::catch_unwind(|| {
        sync::hold_across_forks();
        // The command and the tests have this code in their executables.
        if dl::LoadedObject::own().is_some_and(|own| !own.is_executable()) {
            logging::init();
            loader::find_leader();
            // ocl-icd starts the drivers whose files come before ours without asking us first.
            clsteer_hook_amd_runtimes();
        }
    });
}

/// Hooks each copy of AMD's runtime that is mapped. The stub calls this whenever one is loaded.
#[unsafe(no_mangle)]
pub extern "C" fn clsteer_hook_amd_runtimes() {
    let _ = std::panic::catch_unwind(|| {
        if loader::other_leader().is_none() && !Env::current().is_on("CLSTEER_DISABLE") {
            hooks::install();
        }
    });
}

fn leading_copy() -> &'static EntryPoints {
    const OWN: EntryPoints = EntryPoints {
        get_address: icd::get_address,
        get_platform_ids: icd::get_platform_ids,
        get_platform_info: icd::get_platform_info,
        init_layer: layer::init,
    };
    loader::other_leader().unwrap_or(&OWN)
}

/// # Safety
/// `func_name` is NULL or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clGetExtensionFunctionAddress(func_name: *const c_char) -> *mut c_void {
    // SAFETY: the leading copy's function has the same contract.
    unsafe { (leading_copy().get_address)(func_name) }
}

/// # Safety
/// As `cl_khr_icd` specifies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clIcdGetPlatformIDsKHR(
    num_entries: cl_uint,
    platforms: *mut cl_platform_id,
    num_platforms: *mut cl_uint,
) -> cl_int {
    // SAFETY: the leading copy's function has the same contract.
    unsafe { (leading_copy().get_platform_ids)(num_entries, platforms, num_platforms) }
}

/// # Safety
/// As OpenCL specifies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clGetPlatformInfo(
    platform: cl_platform_id,
    param_name: cl_uint,
    param_value_size: usize,
    param_value: *mut c_void,
    param_value_size_ret: *mut usize,
) -> cl_int {
    let get_info = leading_copy().get_platform_info;
    // SAFETY: the leading copy's function has the same contract.
    unsafe { get_info(platform, param_name, param_value_size, param_value, param_value_size_ret) }
}

/// # Safety
/// As `cl_loader_layers` specifies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clGetLayerInfo(
    param_name: cl_uint,
    param_value_size: usize,
    param_value: *mut c_void,
    param_value_size_ret: *mut usize,
) -> cl_int {
    // SAFETY: that function has the same contract.
    unsafe { layer::get_info(param_name, param_value_size, param_value, param_value_size_ret) }
}

/// # Safety
/// As `cl_loader_layers` specifies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clInitLayer(
    num_entries: cl_uint,
    target_dispatch: *const cl_icd_dispatch,
    num_entries_ret: *mut cl_uint,
    layer_dispatch_ret: *mut *const cl_icd_dispatch,
) -> cl_int {
    let init = leading_copy().init_layer;
    // SAFETY: the leading copy's function has the same contract.
    unsafe { init(num_entries, target_dispatch, num_entries_ret, layer_dispatch_ret) }
}

/// The newest loaders call only this form. No property is defined yet.
///
/// # Safety
/// As `cl_loader_layers` specifies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clInitLayerWithProperties(
    num_entries: cl_uint,
    target_dispatch: *const cl_icd_dispatch,
    num_entries_ret: *mut cl_uint,
    layer_dispatch_ret: *mut *const cl_icd_dispatch,
    _properties: *const cl_layer_properties,
) -> cl_int {
    // SAFETY: the older form has the same contract for these arguments.
    unsafe { clInitLayer(num_entries, target_dispatch, num_entries_ret, layer_dispatch_ret) }
}

/// Vulkan's loader calls this first. Our manifest gives it as `vkNegotiateLoaderLayerInterfaceVersion`,
/// a name that the library must not export, as any program may load it.
#[unsafe(no_mangle)]
pub extern "system" fn clsteer_negotiate_vulkan(negotiation: &mut Negotiation) -> ash::vk::Result {
    negotiate(negotiation)
}

/// AMD's runtime calls this at the end of its start. A `false` would make it close the library.
///
/// # Safety
/// `table` is the runtime's table of functions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn OnLoad(
    table: *mut tool::ApiTable,
    _runtime_version: u64,
    _failed_tool_count: u64,
    _failed_tool_names: *const *const c_char,
) -> bool {
    // The runtime calls the leading copy too.
    if loader::other_leader().is_none() {
        // SAFETY: the runtime passes its own table, before any program can call through it.
        let _ = std::panic::catch_unwind(|| unsafe { tool::on_load(table) });
    }
    true
}
