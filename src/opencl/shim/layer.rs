//! The functions that a loader asks of a layer. The layer serves only what a driver's table cannot:
//! the platform list, the default platform, and extension look-up by name.

use std::ffi::c_void;

use log::debug;
use once_cell::race::OnceBox;

use super::caller::{self, LoaderId};
use super::layer_chain::{Link, NextLayer, TABLE_LENGTH};
use super::registry::{self, REGISTRY};
use super::{adoption, layer_table, placeholder};
use crate::opencl::ffi::sys::*;
use crate::opencl::ffi::{InfoReply, Platform, PlatformId, Result, Table, guard};
use crate::opencl::loader::Loader;
use crate::reentry::unless_reentered;
use crate::settings;

/// # Safety
/// As `clGetLayerInfo`.
pub unsafe fn get_info(
    param_name: cl_uint,
    param_value_size: usize,
    param_value: *mut c_void,
    param_value_size_ret: *mut usize,
) -> cl_int {
    // SAFETY: cl_loader_layers requires the buffer to have the size that is stated.
    let mut reply =
        unsafe { InfoReply::from_raw(param_value_size, param_value, param_value_size_ret) };
    guard::status(|| match param_name {
        CL_LAYER_API_VERSION => reply.send(&CL_LAYER_API_VERSION_100.to_ne_bytes()),
        CL_LAYER_NAME => reply.send_text(concat!("clsteer ", env!("CARGO_PKG_VERSION"))),
        _ => Err(CL_INVALID_VALUE),
    })
}

/// # Safety
/// As `clInitLayer`.
pub unsafe extern "C" fn init(
    num_entries: cl_uint,
    target_dispatch: *const cl_icd_dispatch,
    num_entries_ret: *mut cl_uint,
    layer_dispatch_ret: *mut *const cl_icd_dispatch,
) -> cl_int {
    // SAFETY: cl_loader_layers requires the table to have `num_entries` slots, and the other two
    // pointers to be writable. We keep only the table's functions.
    let (target, results) = unsafe {
        (
            Table::from_raw(target_dispatch, num_entries as usize),
            num_entries_ret.as_mut().zip(layer_dispatch_ret.as_mut()),
        )
    };
    guard::status(|| {
        let image = caller::calling_image();
        let id = LoaderId::of(image.as_ref());
        REGISTRY.with(|registry| registry.layer_requests.remove(id));
        let (length, table) = results.ok_or(CL_INVALID_VALUE)?;
        let next = target.and_then(NextLayer::read).ok_or(CL_INVALID_VALUE)?;
        // Named twice, as by the user and by us, we join the chain once.
        if Link::exists_for(id) {
            return Err(CL_INVALID_OPERATION);
        }
        let joined = unless_reentered(|| {
            let loader = Loader::recognise(image.as_ref(), &settings::get().variables);
            // SAFETY: a layer may call the next one while it is being initialised.
            let found = unsafe { Platform::ids_from(next.get_platform_ids) };
            // SAFETY: the loader has just listed these platforms.
            unsafe { join_chain(id, &loader, next, found) }
        });
        *table = joined.ok_or(CL_INVALID_OPERATION)??;
        *length = TABLE_LENGTH as cl_uint;
        Ok(())
    })
}

/// Hooks the loader's drivers now: any later, and a program's first call could miss the hooks.
///
/// # Safety
/// The loader has listed `found` as its platforms.
unsafe fn join_chain(
    id: LoaderId,
    loader: &Loader,
    next: NextLayer,
    mut found: Vec<PlatformId>,
) -> Result<*const cl_icd_dispatch> {
    let settings = settings::get();
    found.retain(|&platform| !placeholder::is(platform));
    debug!("started as a layer of {}, with {} platforms", loader.path.display(), found.len());
    found.retain(|&platform| {
        // SAFETY: the loader has listed the platform.
        let inspect = || unsafe { Platform::inspect(platform) };
        let adopted =
            registry::find(platform).or_else(|| Some(adoption::adopt(inspect()?, loader)));
        let is_out_of_reach = adopted.is_some_and(|adopted| {
            adoption::needs_loaders_table(adopted, loader) && !adoption::hook_loaders_table(adopted)
        });
        !(is_out_of_reach && settings.rules.is_pinned())
    });

    let default_position = loader.default_platform(&settings.variables);
    let loader_sorts = loader.sorts_platforms(&settings.variables);
    let link =
        Link { loader: id, next, found, default_position, loader_sorts, listed: OnceBox::new() };
    let number = REGISTRY.with(|_| link.store()).ok_or(CL_INVALID_OPERATION)?;
    Ok(layer_table::numbered(number, settings.rules.is_disabled))
}
