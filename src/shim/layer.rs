//! The layer. It serves only what a table cannot: the platform list, the default platform, and
//! extension look-up by name.

use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;

use super::registry::Registry;
use super::{caller, extensions, icd, placeholder};
use crate::cl::sys::*;
use crate::cl::{Error, Handle, Reply, Table, ask_list, check, guard, slot};
use crate::driver::Platform;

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

/// The loader fills the slots that we leave NULL with the next table's functions.
fn table<const N: usize>(is_disabled: bool) -> Table {
    let always = [
        slot!(clGetPlatformIDs).holding(get_platform_ids::<N>),
        slot!(clGetExtensionFunctionAddress).holding(get_address::<N>),
    ];
    let for_the_default_platform = [
        slot!(clGetPlatformInfo).holding(get_platform_info::<N>),
        slot!(clGetDeviceIDs).holding(get_device_ids::<N>),
        slot!(clCreateContextFromType).holding(create_context_from_type::<N>),
        slot!(clGetExtensionFunctionAddressForPlatform).holding(get_address_for_platform::<N>),
    ];
    Table::leak(
        LENGTH,
        always.into_iter().chain(for_the_default_platform.into_iter().filter(|_| !is_disabled)),
    )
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

unsafe extern "C" fn get_platform_ids<const N: usize>(
    room: cl_uint,
    list: *mut cl_platform_id,
    count: *mut cl_uint,
) -> cl_int {
    // SAFETY: the caller keeps the rules of clGetPlatformIDs.
    guard::status(|| unsafe {
        icd::list_platforms(Layer::numbered(N)?.listed(), room, list, count)
    })
}

unsafe extern "C" fn get_platform_info<const N: usize>(
    platform: cl_platform_id,
    query: cl_uint,
    room: usize,
    value: *mut c_void,
    size: *mut usize,
) -> cl_int {
    guard::status(|| {
        let layer = Layer::numbered(N)?;
        // SAFETY: the arguments are the caller's.
        check(unsafe {
            (layer.next.get_platform_info)(layer.or_default(platform)?, query, room, value, size)
        })
    })
}

/// Only chooses where to jump, as it is on the path of every `clGetDeviceIDs`.
unsafe extern "C" fn get_device_ids<const N: usize>(
    platform: cl_platform_id,
    types: cl_device_type,
    room: cl_uint,
    list: *mut cl_device_id,
    count: *mut cl_uint,
) -> cl_int {
    // SAFETY: the arguments are the caller's.
    unsafe {
        match Layer::numbered(N) {
            Ok(layer) if platform.is_null() => default_device_ids(layer, types, room, list, count),
            Ok(layer) => (layer.next.get_device_ids)(platform, types, room, list, count),
            Err(error) => error,
        }
    }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn default_device_ids(
    layer: &Layer,
    types: cl_device_type,
    room: cl_uint,
    list: *mut cl_device_id,
    count: *mut cl_uint,
) -> cl_int {
    guard::status(|| {
        let platform = layer.or_default(std::ptr::null_mut())?;
        // SAFETY: the arguments are the caller's.
        check(unsafe { (layer.next.get_device_ids)(platform, types, room, list, count) })
    })
}

unsafe extern "C" fn create_context_from_type<const N: usize>(
    properties: *const cl_context_properties,
    types: cl_device_type,
    notify: Notify,
    user_data: *mut c_void,
    error_code: *mut cl_int,
) -> cl_context {
    // SAFETY: the arguments are the caller's, and the default platform is a driver's.
    unsafe {
        guard::object(error_code, || {
            let layer = Layer::numbered(N)?;
            if !properties.is_null() {
                return Ok((layer.next.create_context_from_type)(
                    properties, types, notify, user_data, error_code,
                ));
            }
            // Straight to the table, as the loader would go: properties of our making would
            // show in CL_CONTEXT_PROPERTIES.
            let table = Table::of(Handle(layer.or_default(std::ptr::null_mut())?));
            let create = table
                .and_then(|table| table.get(slot!(clCreateContextFromType)))
                .ok_or(CL_INVALID_PLATFORM)?;
            Ok(create(properties, types, notify, user_data, error_code))
        })
    }
}

/// ocl-icd reads freed memory here for the last vendor's functions, if we came before that vendor.
unsafe extern "C" fn get_address<const N: usize>(name: *const c_char) -> *mut c_void {
    guard::address(|| {
        let Some(layer) = Layer::numbered(N).ok().filter(|_| !name.is_null()) else {
            return std::ptr::null_mut();
        };
        // SAFETY: the caller passes a C string.
        unsafe {
            extensions::vendor_function(CStr::from_ptr(name), &|platform| {
                layer.found.contains(&platform)
            })
            .unwrap_or_else(|| (layer.next.get_address)(name))
        }
    })
}

unsafe extern "C" fn get_address_for_platform<const N: usize>(
    platform: cl_platform_id,
    name: *const c_char,
) -> *mut c_void {
    guard::address(|| match Layer::numbered(N) {
        // SAFETY: the arguments are the caller's.
        Ok(layer) => unsafe {
            (layer.next.get_address_for_platform)(
                layer.or_default(platform).unwrap_or(platform),
                name,
            )
        },
        Err(_) => std::ptr::null_mut(),
    })
}
