//! Lists Vulkan's devices as a compute program does. It is for a probing child.

use std::ptr::null;

use ash::vk;

use super::enumeration::USUAL_MOST;
use super::instance::{Steering, function, whole_list};
use super::reach::OWN_PROBE;
use crate::host::library::Library;
use crate::opencl::ffi::sys;
use crate::plan::vulkan::VulkanDevice;

/// The instance is never destroyed, as the process is about to end.
pub fn list_devices(loader: Library) -> Result<Vec<VulkanDevice>, String> {
    const NO_LOADER: &str = "it lacks Vulkan's functions";
    let address = loader.symbol(c"vkGetInstanceProcAddr").ok_or(NO_LOADER)?;
    // SAFETY: vulkan.h gives each function its type, and the second one is global.
    let (get, create) = unsafe {
        let get: vk::PFN_vkGetInstanceProcAddr =
            sys::function(address.as_ptr()).ok_or(NO_LOADER)?;
        let create =
            function::<vk::PFN_vkCreateInstance>(get, vk::Instance::null(), c"vkCreateInstance");
        (get, create.ok_or(NO_LOADER)?)
    };
    let application =
        vk::ApplicationInfo::default().application_name(OWN_PROBE).api_version(vk::API_VERSION_1_1);
    let extensions = [vk::KHR_GET_PHYSICAL_DEVICE_PROPERTIES2_NAME.as_ptr()];
    let request = vk::InstanceCreateInfo::default()
        .application_info(&application)
        .enabled_extension_names(&extensions);
    let failed = |status: vk::Result| format!("its loader gives error {}", status.as_raw());

    let mut handle = vk::Instance::null();
    // SAFETY: what the request points to outlives the call, the instance is used only once it
    // exists, it has the version and the extension that `describe` needs, and `whole_list` passes a
    // buffer of `count` items.
    unsafe {
        create(&request, null(), &mut handle).result().map_err(failed)?;
        let functions = Steering::new(handle, get).ok_or(NO_LOADER)?;
        let devices = whole_list(USUAL_MOST, |count, items| {
            (functions.enumerate_devices)(handle, count, items)
        });
        Ok(devices.map_err(failed)?.into_iter().map(|device| functions.describe(device)).collect())
    }
}
