//! `libclsteer.so`, which orders, hides and renames GPUs for OpenCL, AMD's runtime and Vulkan.
//!
//! This file has every symbol that the library exports. They are called by four kinds of host:
//!
//! | Caller | Entry points | Implemented in |
//! |---|---|---|
//! | an OpenCL loader, of an ICD | [`clGetExtensionFunctionAddress`], [`clIcdGetPlatformIDsKHR`], [`clGetPlatformInfo`] | `opencl/icd.rs` |
//! | an OpenCL loader, of a layer | [`clGetLayerInfo`], [`clInitLayer`], [`clInitLayerWithProperties`] | `opencl/layer.rs` |
//! | ROCr, AMD's runtime | [`clsteer_hook_amd_runtimes`], [`OnLoad`] | `rocr/` |
//! | the Vulkan loader | [`clsteer_negotiate_vulkan`] | `vulkan/` |
//!
//! `clGetDeviceIDs` is not exported. Programs keep the drivers' own handles, and we patch a few
//! slots of each driver's dispatch table. `opencl/mod.rs` follows that call from start to end.
//!
//! All three APIs get their answers in the same way: `gpu` reads the hardware from sysfs, `config`
//! reads the user's rules, and `policy` decides which GPUs are visible, and in what order.
//!
//! The library's interface is these C entry points and its configuration. The Rust modules are
//! public only for the command and the tests, and may change in any release.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_void};

use crate::opencl::ffi::sys::*;
use crate::opencl::primary::{self, EntryPoints};
use crate::opencl::{icd, layer};
use crate::rocr::{hooks, tool};
use crate::sys::{Env, dl, logging, sync};
use crate::vulkan::layer::{Negotiation, negotiate};

// Each module uses only those above it.
#[doc(hidden)]
pub mod sys;

#[doc(hidden)]
#[forbid(unsafe_code)]
pub mod gpu;

#[doc(hidden)]
#[forbid(unsafe_code)]
pub mod config;

#[doc(hidden)]
#[forbid(unsafe_code)]
pub mod policy;

#[doc(hidden)]
pub mod rocr;

#[doc(hidden)]
pub mod opencl;

#[doc(hidden)]
pub mod vulkan;

// The `clsteer` command. Nothing in the shared library calls it.
#[doc(hidden)]
#[cfg(feature = "cli")]
pub mod cli;

/// Identifies this library as clsteer to other copies of it, whatever its file is called.
#[unsafe(export_name = "clsteer_marker")]
pub static MARKER: u32 = 1;

/// Makes ROCr treat this library as a tool and call [`OnLoad`], after the user's own tools.
#[unsafe(no_mangle)]
pub static HSA_AMD_TOOL_PRIORITY: u32 = 1000;

/// The dynamic linker calls this when it loads the library.
#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = constructor;

extern "C" fn constructor() {
    // There is nobody to report a panic to, and the library works without what failed.
    let _ = std::panic::catch_unwind(|| {
        sync::hold_across_forks();
        // The command and the tests have this code in their executables.
        if dl::LoadedObject::own().is_some_and(|own| !own.is_executable()) {
            logging::init();
            primary::find();
            // ocl-icd starts the drivers whose files come before ours without asking us first.
            clsteer_hook_amd_runtimes();
        }
    });
}

/// Hooks each loaded copy of ROCr. `rocr/stub.c` calls this whenever one is loaded.
#[unsafe(no_mangle)]
pub extern "C" fn clsteer_hook_amd_runtimes() {
    let _ = std::panic::catch_unwind(|| {
        if primary::other_copy().is_none() && !Env::current().is_on("CLSTEER_DISABLE") {
            hooks::install();
        }
    });
}

/// The functions that implement the exports below: ours, unless another copy was loaded first.
fn primary_entry_points() -> &'static EntryPoints {
    const OWN: EntryPoints = EntryPoints {
        get_address: icd::get_address,
        get_platform_ids: icd::get_platform_ids,
        get_platform_info: icd::get_platform_info,
        init_layer: layer::init,
    };
    primary::other_copy().unwrap_or(&OWN)
}

/// A loader's first call to an ICD, in which it looks up the two functions below.
///
/// # Safety
/// `func_name` is NULL or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clGetExtensionFunctionAddress(func_name: *const c_char) -> *mut c_void {
    // SAFETY: the primary copy's function has the same contract.
    unsafe { (primary_entry_points().get_address)(func_name) }
}

/// Loads and hooks the drivers, and returns the platforms that the loader would not find itself.
///
/// # Safety
/// As `cl_khr_icd` specifies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clIcdGetPlatformIDsKHR(
    num_entries: cl_uint,
    platforms: *mut cl_platform_id,
    num_platforms: *mut cl_uint,
) -> cl_int {
    // SAFETY: the primary copy's function has the same contract.
    unsafe { (primary_entry_points().get_platform_ids)(num_entries, platforms, num_platforms) }
}

/// Forwards a query about one of the platforms that we returned to its driver.
///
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
    let get_info = primary_entry_points().get_platform_info;
    // SAFETY: the primary copy's function has the same contract.
    unsafe { get_info(platform, param_name, param_value_size, param_value, param_value_size_ret) }
}

/// Returns the layer's name and API version.
///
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

/// Adds us to the loader's chain of layers, where we order and filter the platform list.
///
/// # Safety
/// As `cl_loader_layers` specifies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clInitLayer(
    num_entries: cl_uint,
    target_dispatch: *const cl_icd_dispatch,
    num_entries_ret: *mut cl_uint,
    layer_dispatch_ret: *mut *const cl_icd_dispatch,
) -> cl_int {
    let init = primary_entry_points().init_layer;
    // SAFETY: the primary copy's function has the same contract.
    unsafe { init(num_entries, target_dispatch, num_entries_ret, layer_dispatch_ret) }
}

/// The form of [`clInitLayer`] that the newest loaders call. No property is defined yet.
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

/// The Vulkan loader's first call to our layer.
///
/// Our manifest maps `vkNegotiateLoaderLayerInterfaceVersion` to this. The library must not export
/// that name itself, as any program may load it.
#[unsafe(no_mangle)]
pub extern "system" fn clsteer_negotiate_vulkan(negotiation: &mut Negotiation) -> ash::vk::Result {
    negotiate(negotiation)
}

/// ROCr calls this at the end of `hsa_init`. Returning `false` would make it unload the library.
///
/// # Safety
/// `table` is ROCr's API table.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn OnLoad(
    table: *mut tool::ApiTable,
    _runtime_version: u64,
    _failed_tool_count: u64,
    _failed_tool_names: *const *const c_char,
) -> bool {
    // The runtime calls the primary copy too.
    if primary::other_copy().is_none() {
        // SAFETY: the runtime passes its own table, before any program can call through it.
        let _ = std::panic::catch_unwind(|| unsafe { tool::on_load(table) });
    }
    true
}
