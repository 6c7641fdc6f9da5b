//! The functions of a driver that we call or replace.

use super::sys::{
    CreateContext, CreateContextFromType, CreateProgramWithBinary, GetAddressForPlatform,
    GetDeviceIds, GetGlContextInfo, GetInfo,
};

/// The driver's own functions, from before we replaced any.
#[derive(Clone, Copy)]
pub struct DriverFunctions {
    pub get_platform_info: GetInfo,
    pub get_device_ids: GetDeviceIds,
    pub get_device_info: GetInfo,
    pub create_context: Option<CreateContext>,
    pub create_context_from_type: Option<CreateContextFromType>,
    pub create_program_with_binary: Option<CreateProgramWithBinary>,
    pub get_gl_context_info: Option<GetGlContextInfo>,
    pub get_address_for_platform: Option<GetAddressForPlatform>,
}
