//! Flatpak as the host has it: its apps, and the two things by which clsteer reaches them.
//!
//! The runtimes mount the extension `org.freedesktop.Platform.GL.host` into every app, which brings
//! the library and the system's rules. An override brings the user's.

mod apps;
pub mod extension;
mod installations;
pub mod overrides;

pub use apps::{App, Gap};
pub use installations::Installations;
