//! The file that registers the library with Vulkan's loader, as an implicit layer.

use std::path::{Path, PathBuf};

use clsteer::host::file;
use serde_json::Value;

const TEMPLATE: &str = include_str!("../../../../icd/clsteer.json");

/// Below `/etc`, or a directory of `XDG_CONFIG_DIRS`. The loader reads these before `/usr/share`,
/// so we have the last word after Mesa's layer and NVIDIA's.
pub const IN_CONFIG_DIRECTORY: &str = "vulkan/implicit_layer.d/clsteer.json";

/// A relative `library` starts at the manifest's directory, and a bare name is for the linker to find.
pub fn text(library: &Path) -> String {
    let path = Value::from(library.to_string_lossy()).to_string();
    TEMPLATE
        .replace("\"64\"", &format!("\"{}\"", usize::BITS))
        .replace("\"/usr/local/lib/libclsteer.so\"", &path)
}

/// The library that the system's manifest names.
pub fn installed_library() -> Option<PathBuf> {
    let bytes = file::read(&Path::new("/etc").join(IN_CONFIG_DIRECTORY), 64).ok()?;
    let manifest: Value = serde_json::from_slice(&bytes).ok()?;
    Some(manifest["layer"]["library_path"].as_str()?.into())
}
