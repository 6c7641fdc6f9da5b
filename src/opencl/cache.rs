//! The precomputed answers of the hooks, for each hooked dispatch table. Reading them takes no lock.
//!
//! [`super::state`] fills the cache on a program's first device query.

#![forbid(unsafe_code)]

use std::sync::OnceLock;

use once_cell::race::OnceBox;

use super::device_info::CachedInfo;
use super::ffi::sys::*;
use super::ffi::{
    DeviceId, DriverDevice, DriverFunctions, ErrorCode, PlatformId, Result, RootDevice,
};
use super::patch::HookedPlatform;
use super::view::View;
use crate::sys::sync::Latest;

/// How many dispatch tables can be hooked. Each needs its own instance of the hooks.
pub const MAX_TABLES: usize = 24;

/// What the hooks in one dispatch table need.
pub struct HookedTable {
    /// The driver's original functions. Set before the hooks are written.
    driver: OnceLock<DriverFunctions>,
    /// The driver's `clGetGLContextInfoKHR`, as a look-up by name returned it.
    pub gl_info_by_name: OnceBox<GetGlContextInfo>,
    cached: Latest<CachedTable>,
}

/// The hooked tables. The hooks with the const parameter `N` use entry `N`.
pub static TABLES: [HookedTable; MAX_TABLES] = [const {
    HookedTable { driver: OnceLock::new(), gl_info_by_name: OnceBox::new(), cached: Latest::new() }
}; MAX_TABLES];

/// Reserves an entry of [`TABLES`] for a driver, and returns its index.
pub fn reserve(driver: DriverFunctions) -> Option<usize> {
    TABLES.iter().position(|table| table.driver.set(driver).is_ok())
}

/// Empties the cache, so that the next call of each hook takes the slow path.
pub fn invalidate_all() {
    for table in &TABLES {
        table.cached.clear();
    }
}

impl HookedTable {
    pub fn driver(&self) -> &DriverFunctions {
        self.driver.get().expect("hooks are handed out only for a reserved number")
    }

    /// Lets the table's hooks answer on their fast path.
    pub fn set_cached(&self, table: &'static CachedTable) {
        self.cached.set(table);
    }

    pub fn cached(&self) -> Option<&'static CachedTable> {
        self.cached.get()
    }
}

const KNOWN_TYPES: cl_device_type = CL_DEVICE_TYPE_DEFAULT
    | CL_DEVICE_TYPE_CPU
    | CL_DEVICE_TYPE_GPU
    | CL_DEVICE_TYPE_ACCELERATOR
    | CL_DEVICE_TYPE_CUSTOM;

/// Whether a known type's bit is set. Drivers ignore unknown bits beside one, so we do too.
pub fn is_valid_type(device_type: cl_device_type) -> bool {
    device_type & KNOWN_TYPES != 0
}

/// The [`View`] in terms of one driver's handles. It never changes once built.
#[derive(Default)]
pub struct CachedTable {
    /// In the order of the platform list, skipped ones last.
    platforms: Vec<CachedPlatform>,
    /// Every root device, hidden ones too, sorted by id.
    infos: Vec<(DeviceId, CachedInfo)>,
}

/// The answers to `clGetDeviceIDs` for one platform.
pub struct CachedPlatform {
    pub hooked: &'static HookedPlatform,
    /// In the order that programs see.
    visible: Vec<DriverDevice>,
    /// The visible devices for each combination of the known type bits.
    by_type: [Vec<DriverDevice>; KNOWN_TYPES as usize + 1],
    /// The visible devices for `CL_DEVICE_TYPE_ALL`.
    all_types: Vec<DriverDevice>,
    /// The driver's own list is already right, and no pin depends on it staying so.
    pub is_unchanged: bool,
    /// The driver is one of AMD's own.
    pub is_amd: bool,
    /// The error to return when no device matches.
    pub not_found: ErrorCode,
}

impl CachedTable {
    /// Adds the answers for a platform, which `view` knows by this `index`.
    pub fn add_platform(
        &mut self,
        hooked: &'static HookedPlatform,
        index: usize,
        view: &View,
        is_pinned: bool,
    ) {
        let list = hooked.devices();
        let shown = view.platforms.iter().find(|shown| shown.platform == index);
        let ordinals: Vec<usize> = shown
            .iter()
            .flat_map(|shown| &shown.visible)
            .map(|&device| view.devices[device].ordinal)
            .collect();
        let visible: Vec<&RootDevice> = ordinals.iter().map(|&nth| &list.devices[nth]).collect();
        let is_amd = shown.is_some_and(|shown| shown.driver.is_amd());

        let positions = visible.iter().map(|root| root.device.id()).zip(0..).collect();
        for device in view.devices.iter().filter(|device| device.platform == index) {
            let handle = list.devices[device.ordinal].device;
            let info = CachedInfo::new(handle, device, view.naming(device), &positions);
            self.infos.push((handle.id(), info));
        }
        self.infos.sort_by_key(|&(id, _)| id);

        let is_driver_order = ordinals.iter().copied().eq(0..list.devices.len());
        let types = types_with_default(&visible);
        let of_type = |wanted| {
            let matching = visible.iter().zip(&types).filter(|&(_, bits)| bits & wanted != 0);
            matching.map(|(root, _)| root.device).collect()
        };
        let in_all = visible.iter().filter(|root| root.is_in_all);
        self.platforms.push(CachedPlatform {
            hooked,
            visible: visible.iter().map(|root| root.device).collect(),
            by_type: std::array::from_fn(|wanted| of_type(wanted as cl_device_type)),
            all_types: in_all.map(|root| root.device).collect(),
            is_unchanged: !is_pinned && shown.is_some() && is_driver_order,
            is_amd,
            not_found: list.error.unwrap_or(CL_DEVICE_NOT_FOUND),
        });
    }

    /// Finds a platform. NULL stands for the table's first one, as it does to a driver.
    #[inline(always)]
    pub fn platform(&self, id: Option<PlatformId>) -> Result<&CachedPlatform> {
        let found = match id {
            Some(id) => self.platforms.iter().find(|cached| cached.hooked.platform.id() == id),
            None => self.platforms.first(),
        };
        found.ok_or(CL_INVALID_PLATFORM)
    }

    /// The answers to `clGetDeviceInfo` for a root device. `None` for any other handle.
    #[inline(always)]
    pub fn info(&self, device: DeviceId) -> Option<&CachedInfo> {
        let position = self.infos.binary_search_by_key(&device, |&(id, _)| id).ok()?;
        Some(&self.infos[position].1)
    }
}

impl CachedPlatform {
    pub fn visible(&self) -> impl Iterator<Item = DriverDevice> {
        self.visible.iter().copied()
    }

    /// The answer to `clGetDeviceIDs` for this device type.
    #[inline(always)]
    pub fn visible_of_type(&self, device_type: cl_device_type) -> &[DriverDevice] {
        match device_type {
            CL_DEVICE_TYPE_ALL => &self.all_types,
            _ => &self.by_type[(device_type & KNOWN_TYPES) as usize],
        }
    }
}

/// Returns each device's type bits, with `CL_DEVICE_TYPE_DEFAULT` moved to the first device that
/// is not a custom one, or else to the driver's own default.
fn types_with_default(visible: &[&RootDevice]) -> Vec<cl_device_type> {
    let default = visible
        .iter()
        .position(|root| root.type_bits & CL_DEVICE_TYPE_CUSTOM == 0)
        .or_else(|| visible.iter().position(|root| root.can_be_default));
    let mut types: Vec<cl_device_type> =
        visible.iter().map(|root| root.type_bits & !CL_DEVICE_TYPE_DEFAULT).collect();
    if let Some(default) = default {
        types[default] |= CL_DEVICE_TYPE_DEFAULT;
    }
    types
}
