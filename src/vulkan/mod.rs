//! The implicit Vulkan layer, which hides and orders physical devices.

pub mod enumerate;
pub mod layer;
pub mod select;
