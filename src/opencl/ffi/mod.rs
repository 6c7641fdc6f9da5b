//! OpenCL's C interface behind safe types.

pub mod call;
pub mod device;
pub mod guard;
pub mod platform;
pub mod reply;
pub mod sys;
pub mod table;

pub use call::{ContextCall, DeviceIdsCall, GlInfoCall, ProgramCall};
pub use device::{DeviceId, DeviceList, DriverDevice, RootDevice};
pub use guard::{Error, Result};
pub use platform::{DriverFunctions, DriverLibrary, DriverPlatform, NotADriver, PlatformId};
pub use reply::{InfoReply, ListReply};
pub use table::{SlotValue, Table};
