//! The functions that a loader asks of a layer. The layer serves only what a driver's table cannot:
//! the platform list, the default platform, and extension look-up by name.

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
use super::{hooks, platforms};
use crate::config::load;
use crate::sys::env::{self, Entry};
use crate::sys::sync::unless_reentered;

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
        let image = loader::calling_image();
        let id = LoaderId::of(image.as_ref());
        REGISTRY.with(|registry| registry.layer_requests.remove(id));
        let (length, table) = results.ok_or(CL_INVALID_VALUE)?;
        let next = target.and_then(NextLayer::read).ok_or(CL_INVALID_VALUE)?;
        // Named twice, as by the user and by us, we join the chain once.
        if Link::exists_for(id) {
            return Err(CL_INVALID_OPERATION);
        }
        let joined = unless_reentered(|| {
            let loader = Loader::recognise(image.as_ref(), &load::get().env);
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
    let settings = load::get();
    found.retain(|&platform| !platforms::is_placeholder(platform));
    debug!("started as a layer of {}, with {} platforms", loader.path.display(), found.len());
    found.retain(|&platform| {
        // SAFETY: the loader has listed the platform.
        let inspect = || unsafe { DriverPlatform::inspect(platform) };
        let hooked =
            state::find(platform).or_else(|| Some(patch::hook_platform(inspect()?, loader)));
        let is_out_of_reach = hooked.is_some_and(|hooked| {
            patch::needs_loaders_table(hooked, loader) && !patch::hook_loaders_table(hooked)
        });
        !(is_out_of_reach && settings.rules.is_pinned())
    });

    let default_position = loader.default_platform(&settings.env);
    let loader_sorts = loader.sorts_platforms(&settings.env);
    let link =
        Link { loader: id, next, found, default_position, loader_sorts, listed: OnceBox::new() };
    let number = REGISTRY.with(|_| link.store()).ok_or(CL_INVALID_OPERATION)?;
    Ok(layer_table(number, settings.rules.is_disabled))
}

// Our link in each loader's chain of layers. A process can have several loaders.

pub const MAX_LOADERS: usize = 6;
/// How many slots of a table the layer uses.
pub const TABLE_LENGTH: usize = slot!(clGetExtensionFunctionAddressForPlatform).index() + 1;

static LINKS: [OnceLock<Link>; MAX_LOADERS] = [const { OnceLock::new() }; MAX_LOADERS];

pub struct Link {
    pub loader: LoaderId,
    pub next: NextLayer,
    /// The loader's platforms, in its order.
    pub found: Vec<PlatformId>,
    /// The default platform's position, or `None` if `OCL_ICD_DEFAULT_PLATFORM` is nonsense.
    pub default_position: Option<usize>,
    /// Whether the loader has counted each platform's devices, to sort them.
    pub loader_sorts: bool,
    /// What programs get, from their first look on.
    pub listed: OnceBox<Vec<PlatformId>>,
}

/// The functions of the next layer, or of the loader itself.
pub struct NextLayer {
    pub get_platform_ids: GetPlatformIds,
    pub get_platform_info: GetInfo,
    pub get_device_ids: GetDeviceIds,
    pub create_context_from_type: CreateContextFromType,
    pub get_address: GetAddress,
    pub get_address_for_platform: GetAddressForPlatform,
}

impl NextLayer {
    pub fn read(table: Table) -> Option<Self> {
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

impl Link {
    pub fn exists_for(loader: LoaderId) -> bool {
        LINKS.iter().filter_map(OnceLock::get).any(|link| link.loader == loader)
    }

    /// Stores the link under a free number, and gives that. Call it under the registry's lock.
    pub fn store(self) -> Option<usize> {
        let number = LINKS.iter().position(|link| link.get().is_none())?;
        LINKS[number].set(self).ok()?;
        Some(number)
    }

    pub fn stored(number: usize) -> Option<&'static Self> {
        LINKS.get(number)?.get()
    }

    pub fn numbered(number: usize) -> &'static Self {
        Self::stored(number).expect("a layer's table is made only for a stored link")
    }

    pub fn listed(&self) -> &[PlatformId] {
        if let Some(listed) = self.listed.get() {
            return listed;
        }
        match unless_reentered(|| platforms::arrange(&self.found, self.loader_sorts)) {
            Some(arranged) => self.listed.get_or_init(|| Box::new(arranged)),
            // A driver that asks the loader while we ask it for devices gets the loader's list.
            None => &self.found,
        }
    }

    pub fn default_platform(&self) -> Result<PlatformId> {
        let position = self.default_position.ok_or(CL_INVALID_PLATFORM)?;
        self.listed().get(position).copied().ok_or(CL_INVALID_PLATFORM)
    }

    /// The platform that a program named, or the default one for NULL.
    pub fn or_default(&self, platform: cl_platform_id) -> Result<cl_platform_id> {
        if platform.is_null() { Ok(self.default_platform()?.as_raw()) } else { Ok(platform) }
    }
}

// Adds clsteer to `OPENCL_LAYERS` while a loader starts, and takes it out again.

const VARIABLE: &str = "OPENCL_LAYERS";

pub struct LayerRequests {
    /// The loaders that have started us as an ICD and not yet as a layer.
    waiting: Vec<LoaderId>,
    /// The addresses of the entries that we made.
    own_entries: Vec<usize>,
    hosts_entry: Option<Entry>,
}

impl LayerRequests {
    pub const fn new() -> Self {
        Self { waiting: Vec::new(), own_entries: Vec::new(), hosts_entry: None }
    }

    fn is_own(&self, entry: Option<&Entry>) -> bool {
        entry.is_some_and(|entry| self.own_entries.contains(&entry.address))
    }

    pub fn add(&mut self, loader: LoaderId) {
        self.waiting.push(loader);
        let current = env::entry(VARIABLE);
        if !self.is_own(current.as_ref()) {
            self.hosts_entry = current;
        }
        // A fresh string each time, as ocl-icd cuts the one that it reads at every colon.
        let mut entry = format!("{VARIABLE}={SONAME}").into_bytes();
        if let Some(hosts_entry) = &self.hosts_entry {
            entry.push(b':');
            entry.extend(&hosts_entry.value);
        }
        entry.push(0);
        let entry = entry.leak().as_mut_ptr();
        self.own_entries.push(entry.addr());
        // SAFETY: the entry is a C string for this variable, and it is leaked.
        unsafe { env::replace_environ_entry(VARIABLE, Some(entry.cast())) };
    }

    pub fn remove(&mut self, loader: LoaderId) {
        let was_waiting = self.waiting.contains(&loader);
        self.waiting.retain(|&other| other != loader);
        // If the host has set the variable meanwhile, its value stands.
        if was_waiting && self.waiting.is_empty() && self.is_own(env::entry(VARIABLE).as_ref()) {
            let address = self.hosts_entry.take().map(|entry| entry.address);
            // SAFETY: it is the entry that the host had. The host has not replaced the variable,
            // so it must still keep that string valid.
            unsafe {
                env::replace_environ_entry(VARIABLE, address.map(ptr::with_exposed_provenance_mut))
            };
        }
    }
}

// The calls that pass through the layer, in a numbered copy for each loader.

/// The layer's table for the link of this number.
pub fn layer_table(number: usize, is_disabled: bool) -> *const cl_icd_dispatch {
    static COPIES: [fn(bool) -> *const cl_icd_dispatch; MAX_LOADERS] =
        [table::<0>, table::<1>, table::<2>, table::<3>, table::<4>, table::<5>];
    COPIES[number](is_disabled)
}

/// The loader fills the slots that we leave NULL with the next table's functions.
fn table<const N: usize>(is_disabled: bool) -> *const cl_icd_dispatch {
    let mut functions = vec![
        slot!(clGetPlatformIDs).holding(get_platform_ids::<N>),
        slot!(clGetExtensionFunctionAddress).holding(get_address::<N>),
    ];
    if !is_disabled {
        // These only put our default platform in the place of NULL.
        functions.extend([
            slot!(clGetPlatformInfo).holding(get_platform_info::<N>),
            slot!(clGetDeviceIDs).holding(get_device_ids::<N>),
            slot!(clCreateContextFromType).holding(create_context_from_type::<N>),
            slot!(clGetExtensionFunctionAddressForPlatform).holding(get_address_for_platform::<N>),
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
    guard::status(|| platforms::send(Link::numbered(N).listed(), reply))
}

unsafe extern "C" fn get_platform_info<const N: usize>(
    platform: cl_platform_id,
    param_name: cl_uint,
    param_value_size: usize,
    param_value: *mut c_void,
    param_value_size_ret: *mut usize,
) -> cl_int {
    guard::status(|| {
        let link = Link::numbered(N);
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
        let next = match Link::stored(N) {
            Some(link) if !platform.is_null() => link.next.get_device_ids,
            _ => get_default_device_ids::<N>,
        };
        next(platform, device_type, num_entries, devices, num_devices)
    }
}

/// Apart, so that the usual call is only a jump.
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
        let link = Link::numbered(N);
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
            let link = Link::numbered(N);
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
            match default.steering {
                HookState::Hooked(number) => hooks::create_from_type(number, call),
                HookState::ByAnotherCopy | HookState::Untouched => call.forward(),
            }
        })
    }
}

/// ocl-icd reads freed memory here for the last vendor's functions, if we came before that vendor.
unsafe extern "C" fn get_address<const N: usize>(func_name: *const c_char) -> *mut c_void {
    if func_name.is_null() {
        return null_mut();
    }
    guard::address(|| {
        let link = Link::numbered(N);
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
        let link = Link::numbered(N);
        let platform = link.or_default(platform).unwrap_or(platform);
        // SAFETY: the next layer gets the same arguments, or one of its own platforms for NULL.
        unsafe { (link.next.get_address_for_platform)(platform, func_name) }
    })
}
