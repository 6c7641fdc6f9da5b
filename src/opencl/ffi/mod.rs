//! OpenCL's C interface behind safe types.
//!
//! A hook makes these from its raw arguments, with an `unsafe` constructor. What it then does with
//! them is safe code. The fields that hold raw pointers are private to this folder for that reason.

pub mod call;
pub mod device;
pub mod guard;
pub mod platform;
pub mod reply;
pub mod sys;
pub mod table;

pub use call::{ContextCall, DeviceIdsCall, GlInfoCall, ProgramCall};
pub use device::{DeviceId, DeviceList, DriverDevice, RootDevice};
pub use guard::{ErrorCode, Result};
pub use platform::{DriverFunctions, DriverLibrary, DriverPlatform, NotADriver, PlatformId};
pub use reply::{InfoReply, ListReply};
pub use table::{SlotValue, Table};
