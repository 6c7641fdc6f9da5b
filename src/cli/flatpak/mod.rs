//! Steers Flatpak apps.
//!
//! An app has its own OpenCL and Vulkan loaders, and cannot read the host's files. So we install an
//! [`extension`] that Flatpak mounts into every app, and add an entry to its [`overrides`].

pub mod apps;
pub mod extension;
pub mod install;
pub mod overrides;
pub mod status;
