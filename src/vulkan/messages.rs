//! What the layer says about its choice.

#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};

use log::{info, warn};

use crate::config::Rules;
use crate::host::text::shortened;
use crate::plan::Selection;
use crate::plan::vulkan::VulkanDevice;

/// Only once, as programs ask for their devices again and again.
pub fn tell_of(selection: &Selection, devices: &[VulkanDevice], rules: &Rules) {
    static HAS_TOLD: AtomicBool = AtomicBool::new(false);
    if HAS_TOLD.swap(true, Ordering::Relaxed) {
        return;
    }
    for (device, decision) in devices.iter().zip(&selection.decisions) {
        let address = device.address.map_or("no address".into(), |address| address.to_string());
        info!("Vulkan's {} ({address}): {}", shortened(&device.name, 60), decision.verdict);
    }
    if rules.uses_indexes() {
        warn!("an index names no GPU in Vulkan here; use a PCI address, or `clsteer run`");
    } else if selection.visible.is_empty() && !devices.is_empty() {
        warn!("the rules leave Vulkan no device; see `clsteer list`");
    }
}
