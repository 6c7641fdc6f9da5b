//! The OpenCL ICD and layer.
//!
//! clsteer wraps no OpenCL object. Programs get the drivers' own handles, and we replace five slots
//! of each driver's dispatch table with hooks (six if a device needs its binaries relabelled).
//! Every other call goes from the loader to the driver as if we were not there.
//!
//! # When the loader starts
//!
//! 1. The loader calls [`icd::get_platform_ids`], as it does for any ICD. We find out which loader
//!    it is ([`loader`]) and load the drivers that the `.icd` files name ([`vendors`]).
//! 2. [`patch::hook_platform`] writes the functions of [`hooks`] into each driver's dispatch table.
//!    No driver is asked for its devices yet, as some do not survive a `fork` after that.
//! 3. A loader that supports layers also calls [`layer::init`]. The layer provides what a driver's
//!    table cannot, above all the order of the platform list ([`platforms`]).
//!
//! # What happens in `clGetDeviceIDs`
//!
//! 1. The loader calls the slot of that name in the platform's table, which now holds
//!    `get_device_ids` of [`hooks`]. Before that, the layer replaces a NULL platform by the default.
//! 2. Usually the answer is in the [`cache`]. The hook copies the handles out and returns, with no
//!    lock, allocation or call to the driver.
//! 3. Otherwise [`state::snapshot`] fills the cache, for all platforms at once:
//!    - [`ffi::DeviceList::query`] asks each driver for its devices and their [`ReportedInfo`];
//!    - [`join`] matches each device to a GPU in sysfs, and [`identify`] makes a [`Device`] of it,
//!      with its true [`properties`];
//!    - [`View::new`] has [`crate::policy`] hide and order the devices by the user's rules;
//!    - [`cache::CachedTable`] turns the view back into the driver's handles.
//!
//! `clGetDeviceInfo` and `clCreateContextFromType` answer from the same cache.
//!
//! # Terms
//!
//! - An *exclusive* driver is one that only clsteer loads, from `CLSTEER_VENDORS`. The loader gets
//!   its platforms from us.
//! - A *tagged* table is that of an ICD 2.0 driver; see [`patch`].
//! - A *pin* is the `only` rule. Where we cannot hook a driver, a pin or a lease makes us drop its
//!   platform rather than show too many devices.

// The functions that loaders and programs call.
pub mod hooks;
pub mod icd;
pub mod layer;

// Getting between a loader and its drivers.
pub mod loader;
pub mod ocl_icd;
pub mod patch;
pub mod primary;
pub mod vendors;

// The state of the process, and the answers made from it.
pub mod cache;
pub mod code_object;
pub mod device_info;
pub mod platforms;
pub mod state;

// From what drivers report to what programs see. These call no driver, and the command uses them too.
pub mod device;
pub mod identify;
pub mod join;
pub mod properties;
pub mod view;

pub mod ffi;

pub use code_object::Relabelling;
pub use device::{Device, DeviceType, ReportedInfo, ReportedPlatform};
pub use join::Location;
pub use view::View;
