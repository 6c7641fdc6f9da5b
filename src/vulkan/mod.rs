//! The implicit Vulkan layer, which hides and orders physical devices. It has no function at the
//! level of devices, so the loader leaves it out of their chain.

pub mod as_program;
mod chain;
mod enumeration;
mod instance;
pub mod layer;
mod messages;
mod reach;
