//! The layer. It serves only what a table cannot: the platform list, the default platform, and
//! extension look-up by name.

mod calls;

use std::ffi::c_void;
use std::sync::OnceLock;

use super::registry::Registry;
use super::{caller, placeholder};
use crate::cl::sys::*;
use crate::cl::{Error, Handle, Reply, Table, ask_list, guard, slot};
use crate::driver::Platform;
use calls::table;

/// Our place in one loader's chain. A process can have several loaders.
struct Layer {
    loader: usize,
    next: Next,
    /// The loader's platforms, in its order.
    found: Vec<Handle>,
    /// What applications get, from their first look on.
    listed: OnceLock<Vec<Handle>>,
    /// The default platform's position, or `None` if `OCL_ICD_DEFAULT_PLATFORM` is nonsense.
    default: Option<usize>,
}

#[derive(Clone, Copy)]
struct Next {
    get_platform_ids: GetPlatformIds,
    get_platform_info: GetInfo,
    get_device_ids: GetDeviceIds,
    create_context_from_type: CreateContextFromType,
    get_address: GetAddress,
    get_address_for_platform: GetAddressForPlatform,
}

const LENGTH: usize = slot!(clGetExtensionFunctionAddressForPlatform).index + 1;
const POOL: [fn(bool) -> Table; 6] =
    [table::<0>, table::<1>, table::<2>, table::<3>, table::<4>, table::<5>];
static LAYERS: [OnceLock<Layer>; POOL.len()] = [const { OnceLock::new() }; POOL.len()];

/// # Safety
/// As `clGetLayerInfo`.
pub unsafe fn get_info(
    query: cl_uint,
    room: usize,
    value: *mut c_void,
    size: *mut usize,
) -> cl_int {
    // SAFETY: the caller's promise.
    let reply = unsafe { Reply::new(room, value, size) };
    guard::status(|| match query {
        CL_LAYER_API_VERSION => reply.send(&CL_LAYER_API_VERSION_100.to_ne_bytes()),
        CL_LAYER_NAME => reply.send_text(concat!("clsteer ", env!("CARGO_PKG_VERSION"))),
        _ => Err(CL_INVALID_VALUE),
    })
}

/// Hooks the loader's drivers now: any later, and a program's first call could miss the hooks.
///
/// # Safety
/// As `clInitLayer`.
pub unsafe extern "C" fn init(
    next_length: cl_uint,
    next: *const cl_icd_dispatch,
    length: *mut cl_uint,
    layer: *mut *const cl_icd_dispatch,
) -> cl_int {
    guard::status(|| {
        let loader = caller::calling_image().map_or(0, |image| image.base);
        Registry::with(|registry| registry.layer_requests.remove(loader));
        if (next_length as usize) < LENGTH || length.is_null() || layer.is_null() {
            return Err(CL_INVALID_VALUE);
        }
        // SAFETY: the loader's table is as long as it says, and we keep only its functions.
        let next = unsafe { Next::read(next) }.ok_or(CL_INVALID_VALUE)?;
        // SAFETY: the function is the loader's, and `ask_list` passes the room that it states.
        let mut found =
            ask_list(|room, list, count| unsafe { (next.get_platform_ids)(room, list, count) })
                .unwrap_or_default();
        found.retain(|&platform| !placeholder::is(platform));

        let table = Registry::with(|registry| {
            // Named twice, as by the user and by us, we join the chain once.
            if LAYERS.iter().filter_map(OnceLock::get).any(|layer| layer.loader == loader) {
                return None;
            }
            for &handle in &found {
                // SAFETY: the loader gave the handle.
                if let Some(platform) = unsafe { Platform::inspect(handle) } {
                    registry.adopt(platform);
                }
            }
            let chosen = registry.variables.text("OCL_ICD_DEFAULT_PLATFORM");
            let default = chosen.map_or(Some(0), |position| position.parse().ok());
            let number = LAYERS.iter().position(|layer| layer.get().is_none())?;
            LAYERS[number].get_or_init(|| Layer {
                loader,
                next,
                found,
                listed: OnceLock::new(),
                default,
            });
            Some(POOL[number](registry.config.disabled))
        });
        let table = table.flatten().ok_or(CL_INVALID_OPERATION)?;
        // SAFETY: both are writable, by the caller's promise and the test above.
        unsafe {
            length.write(LENGTH as cl_uint);
            layer.write(table.as_ptr());
        }
        Ok(())
    })
}

impl Next {
    /// # Safety
    /// `table` is NULL or a loader's table of at least [`LENGTH`] slots.
    unsafe fn read(table: *const cl_icd_dispatch) -> Option<Self> {
        // SAFETY: the caller's promise; a loader's table has no tags.
        unsafe {
            let table = Table::at(table)?;
            Some(Self {
                get_platform_ids: table.get(slot!(clGetPlatformIDs))?,
                get_platform_info: table.get(slot!(clGetPlatformInfo))?,
                get_device_ids: table.get(slot!(clGetDeviceIDs))?,
                create_context_from_type: table.get(slot!(clCreateContextFromType))?,
                get_address: table.get(slot!(clGetExtensionFunctionAddress))?,
                get_address_for_platform: table
                    .get(slot!(clGetExtensionFunctionAddressForPlatform))?,
            })
        }
    }
}

impl Layer {
    #[inline(always)]
    fn numbered(number: usize) -> Result<&'static Self, Error> {
        LAYERS[number].get().ok_or(CL_INVALID_OPERATION)
    }

    #[inline(never)]
    fn listed(&self) -> &[Handle] {
        let arrange = || {
            let listed = Registry::with(|registry| registry.arrange(&self.found))?;
            Some(self.listed.get_or_init(|| listed))
        };
        // A driver that asks the loader while we ask it for devices gets the loader's list.
        self.listed.get().or_else(arrange).unwrap_or(&self.found)
    }

    #[inline(never)]
    fn or_default(&self, platform: cl_platform_id) -> Result<cl_platform_id, Error> {
        if !platform.is_null() {
            return Ok(platform);
        }
        let default = self.default.and_then(|position| self.listed().get(position));
        default.map(|platform| platform.0).ok_or(CL_INVALID_PLATFORM)
    }
}
