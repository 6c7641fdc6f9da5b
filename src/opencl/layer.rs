//! clsteer as a layer (`cl_loader_layers`).
//!
//! The layer provides only what a driver's table cannot: the platform list, the default platform
//! that NULL stands for, and the look-up of extension functions by name. Users need not configure it:
//! when a loader starts us as an ICD, [`LayerRequests`] adds us to `OPENCL_LAYERS`.
//!
//! A process can have several loaders. Each gets its own `ChainLink` and its own instance of the
//! layer's functions, whose `N` is the link's index.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{self, null_mut};
use std::sync::OnceLock;

use log::debug;
use once_cell::race::OnceBox;

use super::ffi::guard::{self, check};
use super::ffi::sys::*;
use super::ffi::table::slot;
use super::ffi::{ContextCall, DriverPlatform, InfoReply, ListReply, PlatformId, Result, Table};
use super::loader::{self, Loader, LoaderId};
use super::patch::{self, HookState};
use super::state::{self, REGISTRY};
use super::vendors::SONAME;
use super::{hooks, ocl_icd, platforms};
use crate::config::load;
use crate::sys::env::{self, Entry};
use crate::sys::sync::unless_reentered;

/// `clGetLayerInfo`.
///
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

/// `clInitLayer`: restores `OPENCL_LAYERS`, hooks the loader's platforms, and returns our table.
///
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
        let object = loader::calling_object();
        let id = LoaderId::new(object.as_ref());
        REGISTRY.with(|registry| registry.layer_requests.remove(id));
        let (length, table) = results.ok_or(CL_INVALID_VALUE)?;
        let next = target.and_then(NextLayer::read).ok_or(CL_INVALID_VALUE)?;
        // Both the user and we may have named us in `OPENCL_LAYERS`. Join the chain only once.
        if ChainLink::exists_for(id) {
            return Err(CL_INVALID_OPERATION);
        }
        let joined = unless_reentered(|| {
            let loader = Loader::recognise(object.as_ref(), &load::get().env);
            // SAFETY: a layer may call the next one while it is being initialised.
            let found = unsafe { DriverPlatform::ids_from(next.get_platform_ids) };
            // SAFETY: the loader has just listed these platforms.
            unsafe { join_chain(id, &loader, next, found) }
        });
        *table = joined.ok_or(CL_INVALID_OPERATION)??;
        *length = TABLE_LENGTH as cl_uint;
        Ok(())
    })
}

/// Hooks the loader's platforms, stores our link, and returns the layer's dispatch table.
///
/// The hooks must be in place now, or the program's first call could miss them.
///
/// # Safety
/// The loader has listed `found` as its platforms.
unsafe fn join_chain(
    id: LoaderId,
    loader: &Loader,
    next: NextLayer,
    mut found: Vec<PlatformId>,
) -> Result<*const cl_icd_dispatch> {
    let settings = load::get();
    found.retain(|&platform| !ocl_icd::is_placeholder(platform));
    debug!("started as a layer of {}, with {} platforms", loader.path.display(), found.len());
    found.retain(|&platform| {
        // SAFETY: the loader has listed the platform.
        let inspect = || unsafe { DriverPlatform::inspect(platform) };
        let hooked =
            state::find(platform).or_else(|| Some(patch::hook_platform(inspect()?, loader)));
        let is_out_of_reach = hooked.is_some_and(|hooked| {
            patch::needs_loader_table(hooked, loader) && !patch::hook_loader_table(hooked)
        });
        !(is_out_of_reach && settings.rules.is_pinned())
    });

    let default_position = loader.default_platform(&settings.env);
    let loader_sorts = loader.sorts_platforms(&settings.env);
    let link = ChainLink {
        loader: id,
        next,
        found,
        default_position,
        loader_sorts,
        listed: OnceBox::new(),
    };
    let number = REGISTRY.with(|_| link.store()).ok_or(CL_INVALID_OPERATION)?;
    Ok(layer_table(number, settings.rules.is_disabled))
}

const MAX_LOADERS: usize = 6;
/// The number of slots in the layer's dispatch table.
const TABLE_LENGTH: usize = slot!(clGetExtensionFunctionAddressForPlatform).index() + 1;

static LINKS: [OnceLock<ChainLink>; MAX_LOADERS] = [const { OnceLock::new() }; MAX_LOADERS];

/// Our place in one loader's chain of layers.
struct ChainLink {
    loader: LoaderId,
    next: NextLayer,
    /// The loader's platforms, in its order.
    found: Vec<PlatformId>,
    /// The default platform's position, or `None` if `OCL_ICD_DEFAULT_PLATFORM` is invalid.
    default_position: Option<usize>,
    /// Whether the loader has counted each platform's devices, to sort them.
    loader_sorts: bool,
    /// The platform list that programs get. It is computed on first use, and then never changes.
    listed: OnceBox<Vec<PlatformId>>,
}

/// The functions of the next layer, or of the loader itself.
struct NextLayer {
    get_platform_ids: GetPlatformIds,
    get_platform_info: GetInfo,
    get_device_ids: GetDeviceIds,
    create_context_from_type: CreateContextFromType,
    get_address: GetAddress,
    get_address_for_platform: GetAddressForPlatform,
}

impl NextLayer {
    fn read(table: Table) -> Option<Self> {
        Some(Self {
            get_platform_ids: table.get(slot!(clGetPlatformIDs))?,
            get_platform_info: table.get(slot!(clGetPlatformInfo))?,
            get_device_ids: table.get(slot!(clGetDeviceIDs))?,
            create_context_from_type: table.get(slot!(clCreateContextFromType))?,
            get_address: table.get(slot!(clGetExtensionFunctionAddress))?,
            get_address_for_platform: table.get(slot!(clGetExtensionFunctionAddressForPlatform))?,
        })
    }
}

impl ChainLink {
    fn exists_for(loader: LoaderId) -> bool {
        LINKS.iter().filter_map(OnceLock::get).any(|link| link.loader == loader)
    }

    /// Stores the link and returns its index. The caller holds the registry's lock.
    fn store(self) -> Option<usize> {
        let number = LINKS.iter().position(|link| link.get().is_none())?;
        LINKS[number].set(self).ok()?;
        Some(number)
    }

    fn stored(number: usize) -> Option<&'static Self> {
        LINKS.get(number)?.get()
    }

    fn numbered(number: usize) -> &'static Self {
        Self::stored(number).expect("a layer's table is made only for a stored link")
    }

    fn listed(&self) -> &[PlatformId] {
        if let Some(listed) = self.listed.get() {
            return listed;
        }
        match unless_reentered(|| platforms::arrange(&self.found, self.loader_sorts)) {
            Some(arranged) => self.listed.get_or_init(|| Box::new(arranged)),
            // A driver that calls the loader while we query its devices gets the loader's list.
            None => &self.found,
        }
    }

    fn default_platform(&self) -> Result<PlatformId> {
        let position = self.default_position.ok_or(CL_INVALID_PLATFORM)?;
        self.listed().get(position).copied().ok_or(CL_INVALID_PLATFORM)
    }

    /// The platform that a program named, or the default one for NULL.
    fn or_default(&self, platform: cl_platform_id) -> Result<cl_platform_id> {
        if platform.is_null() { Ok(self.default_platform()?.as_raw()) } else { Ok(platform) }
    }
}

/// Builds the layer's dispatch table for the link with this index.
fn layer_table(number: usize, is_disabled: bool) -> *const cl_icd_dispatch {
    static COPIES: [fn(bool) -> *const cl_icd_dispatch; MAX_LOADERS] =
        [table::<0>, table::<1>, table::<2>, table::<3>, table::<4>, table::<5>];
    COPIES[number](is_disabled)
}

/// The loader fills the slots that we leave NULL with the next layer's functions.
fn table<const N: usize>(is_disabled: bool) -> *const cl_icd_dispatch {
    let mut functions = vec![
        slot!(clGetPlatformIDs).with(get_platform_ids::<N>),
        slot!(clGetExtensionFunctionAddress).with(get_address::<N>),
    ];
    if !is_disabled {
        // These only put our default platform in the place of NULL.
        functions.extend([
            slot!(clGetPlatformInfo).with(get_platform_info::<N>),
            slot!(clGetDeviceIDs).with(get_device_ids::<N>),
            slot!(clCreateContextFromType).with(create_context_from_type::<N>),
            slot!(clGetExtensionFunctionAddressForPlatform).with(get_address_for_platform::<N>),
        ]);
    }
    Table::leak(TABLE_LENGTH, functions)
}

unsafe extern "C" fn get_platform_ids<const N: usize>(
    num_entries: cl_uint,
    platforms: *mut cl_platform_id,
    num_platforms: *mut cl_uint,
) -> cl_int {
    // SAFETY: OpenCL requires the list to have `num_entries` entries.
    let reply = unsafe { ListReply::from_raw(num_entries, platforms, num_platforms) };
    guard::status(|| platforms::send(ChainLink::numbered(N).listed(), reply))
}

unsafe extern "C" fn get_platform_info<const N: usize>(
    platform: cl_platform_id,
    param_name: cl_uint,
    param_value_size: usize,
    param_value: *mut c_void,
    param_value_size_ret: *mut usize,
) -> cl_int {
    guard::status(|| {
        let link = ChainLink::numbered(N);
        let (next, platform) = (link.next.get_platform_info, link.or_default(platform)?);
        // SAFETY: the next layer gets the same arguments, or one of its own platforms for NULL.
        check(unsafe {
            next(platform, param_name, param_value_size, param_value, param_value_size_ret)
        })
    })
}

unsafe extern "C" fn get_device_ids<const N: usize>(
    platform: cl_platform_id,
    device_type: cl_device_type,
    num_entries: cl_uint,
    devices: *mut cl_device_id,
    num_devices: *mut cl_uint,
) -> cl_int {
    // SAFETY: both functions get the same arguments. Passing a call on cannot panic.
    unsafe {
        let next = match ChainLink::stored(N) {
            Some(link) if !platform.is_null() => link.next.get_device_ids,
            _ => get_default_device_ids::<N>,
        };
        next(platform, device_type, num_entries, devices, num_devices)
    }
}

/// `clGetDeviceIDs` for a NULL platform. It is out of line so that the usual call is only a jump.
#[cold]
#[inline(never)]
unsafe extern "C" fn get_default_device_ids<const N: usize>(
    platform: cl_platform_id,
    device_type: cl_device_type,
    num_entries: cl_uint,
    devices: *mut cl_device_id,
    num_devices: *mut cl_uint,
) -> cl_int {
    guard::status(|| {
        let link = ChainLink::numbered(N);
        let (next, platform) = (link.next.get_device_ids, link.or_default(platform)?);
        // SAFETY: the next layer gets the same arguments, or one of its own platforms for NULL.
        check(unsafe { next(platform, device_type, num_entries, devices, num_devices) })
    })
}

unsafe extern "C" fn create_context_from_type<const N: usize>(
    properties: *const cl_context_properties,
    device_type: cl_device_type,
    pfn_notify: Notify,
    user_data: *mut c_void,
    errcode_ret: *mut cl_int,
) -> cl_context {
    // SAFETY: the next layer gets the same arguments. With no properties they name no platform,
    // and so are valid for any driver. OpenCL requires `errcode_ret` to be NULL or writable.
    unsafe {
        guard::object(errcode_ret, || {
            let link = ChainLink::numbered(N);
            if !properties.is_null() {
                let next = link.next.create_context_from_type;
                return Ok(next(properties, device_type, pfn_notify, user_data, errcode_ret));
            }
            // We go straight to the default platform's driver, as the loader would. Properties of
            // our making would show in CL_CONTEXT_PROPERTIES.
            let default = state::find(link.default_platform()?).ok_or(CL_INVALID_PLATFORM)?;
            let driver = default.platform.functions();
            let call = ContextCall::from_raw(
                driver,
                properties,
                device_type,
                pfn_notify,
                user_data,
                errcode_ret,
            );
            match default.hook_state {
                HookState::Hooked(number) => hooks::create_from_type(number, call),
                HookState::ByAnotherCopy | HookState::Untouched => call.forward(),
            }
        })
    }
}

/// `clGetExtensionFunctionAddress`. We route vendors' functions ourselves, as ocl-icd reads freed
/// memory for those of the last vendor if it loaded us before that vendor.
unsafe extern "C" fn get_address<const N: usize>(func_name: *const c_char) -> *mut c_void {
    if func_name.is_null() {
        return null_mut();
    }
    guard::address(|| {
        let link = ChainLink::numbered(N);
        let mut platforms = state::platforms();
        platforms.retain(|hooked| link.found.contains(&hooked.platform.id()));
        // SAFETY: the name is not NULL, so it is a C string, and the next layer gets the same.
        unsafe {
            hooks::vendor_function(CStr::from_ptr(func_name), &platforms)
                .unwrap_or_else(|| (link.next.get_address)(func_name))
        }
    })
}

unsafe extern "C" fn get_address_for_platform<const N: usize>(
    platform: cl_platform_id,
    func_name: *const c_char,
) -> *mut c_void {
    guard::address(|| {
        let link = ChainLink::numbered(N);
        let platform = link.or_default(platform).unwrap_or(platform);
        // SAFETY: the next layer gets the same arguments, or one of its own platforms for NULL.
        unsafe { (link.next.get_address_for_platform)(platform, func_name) }
    })
}

const OPENCL_LAYERS: &str = "OPENCL_LAYERS";

/// Adds clsteer to `OPENCL_LAYERS` while a loader initialises, and restores the variable after.
pub struct LayerRequests {
    /// The loaders that have started us as an ICD and not yet as a layer.
    waiting: Vec<LoaderId>,
    /// The addresses of the `environ` entries that we made.
    own_entries: Vec<usize>,
    /// The program's own entry, which is to be restored.
    original_entry: Option<Entry>,
}

impl LayerRequests {
    pub(super) const fn new() -> Self {
        Self { waiting: Vec::new(), own_entries: Vec::new(), original_entry: None }
    }

    fn is_own(&self, entry: Option<&Entry>) -> bool {
        entry.is_some_and(|entry| self.own_entries.contains(&entry.address))
    }

    /// Puts clsteer first in `OPENCL_LAYERS`, which the loader reads after it has started its ICDs.
    pub fn add(&mut self, loader: LoaderId) {
        self.waiting.push(loader);
        let current = env::entry(OPENCL_LAYERS);
        if !self.is_own(current.as_ref()) {
            self.original_entry = current;
        }
        // Allocate a new string each time, as ocl-icd overwrites the colons in the one it reads.
        let mut entry = format!("{OPENCL_LAYERS}={SONAME}").into_bytes();
        if let Some(original_entry) = &self.original_entry {
            entry.push(b':');
            entry.extend(&original_entry.value);
        }
        entry.push(0);
        let entry = entry.leak().as_mut_ptr();
        self.own_entries.push(entry.addr());
        // SAFETY: the entry is a C string for this variable, and it is leaked.
        unsafe { env::replace_environ_entry(OPENCL_LAYERS, Some(entry.cast())) };
    }

    /// Restores `OPENCL_LAYERS` once no loader is left to read it.
    pub fn remove(&mut self, loader: LoaderId) {
        let was_waiting = self.waiting.contains(&loader);
        self.waiting.retain(|&other| other != loader);
        // If the program has set the variable meanwhile, its value stands.
        if was_waiting && self.waiting.is_empty() && self.is_own(env::entry(OPENCL_LAYERS).as_ref())
        {
            let address = self.original_entry.take().map(|entry| entry.address);
            // SAFETY: it is the entry that the program had. The program has not replaced the variable,
            // so it must still keep that string valid.
            unsafe {
                env::replace_environ_entry(
                    OPENCL_LAYERS,
                    address.map(ptr::with_exposed_provenance_mut),
                )
            };
        }
    }
}
