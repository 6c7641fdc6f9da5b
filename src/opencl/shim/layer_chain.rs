//! Our link in each loader's chain of layers. A process can have several loaders.

use std::sync::OnceLock;

use once_cell::race::OnceBox;

use super::caller::LoaderId;
use super::platform_list;
use crate::opencl::ffi::sys::*;
use crate::opencl::ffi::{PlatformId, Result, Table, slot};
use crate::reentry::unless_reentered;

pub const MOST_LOADERS: usize = 6;
/// How many slots of a table the layer uses.
pub const TABLE_LENGTH: usize = slot!(clGetExtensionFunctionAddressForPlatform).index() + 1;

static LINKS: [OnceLock<Link>; MOST_LOADERS] = [const { OnceLock::new() }; MOST_LOADERS];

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
        match unless_reentered(|| platform_list::arrange(&self.found, self.loader_sorts)) {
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
