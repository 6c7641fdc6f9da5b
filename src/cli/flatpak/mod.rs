//! Steers Flatpak's apps.

pub mod apps;
pub mod extension;
pub mod install;
