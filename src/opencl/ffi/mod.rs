//! OpenCL's C interface behind safe types.
//!
//! Raw arguments become typed values in an `unsafe fn from_raw`, once for each call. Such a value
//! carries the driver's function that goes with it, so all that can be done with it is safe.

mod ask;
mod call;
mod claims;
mod device;
mod error;
mod functions;
pub mod guard;
mod library;
mod platform;
mod reply;
pub mod sys;
mod table;
pub mod unsupported;

pub use ask::{ask_bytes, ask_list, ask_text, ask_value};
pub use call::{ContextCall, DeviceIdsCall, GlInfoCall, ProgramCall};
pub use claims::{DeviceList, RootDevice, device_claims};
pub use device::{Device, DeviceId};
pub use error::{Error, Result, check};
pub use functions::DriverFunctions;
pub use library::{DriverLibrary, NotADriver, is_clsteer};
pub use platform::{Platform, PlatformId};
pub use reply::{InfoReply, ListReply};
pub(crate) use table::slot;
pub use table::{Slot, SlotValue, Table};
