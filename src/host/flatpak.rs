//! A Flatpak's sandbox, from the inside.

#![forbid(unsafe_code)]

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

use super::Variables;

/// Within the extension that `install --flatpak` makes.
pub const LIBRARY: &str = "lib/libclsteer.so";
/// The host's `/etc` is out of reach, so the extension has a copy of the system's rules.
pub const SYSTEM_FILE: &str = "clsteer/config.toml";

/// Where freedesktop's runtimes have their libraries, below `/usr`.
pub fn libraries() -> PathBuf {
    format!("lib/{ARCH}-linux-gnu").into()
}

/// Where those runtimes mount the extension.
pub fn extension() -> PathBuf {
    Path::new("/usr").join(libraries()).join("GL/host")
}

/// `None` outside a sandbox that has the extension, even if the variable has got out of one.
pub fn app_id(variables: &Variables) -> Option<String> {
    variables.text("FLATPAK_ID").filter(|_| extension().join(LIBRARY).exists())
}
