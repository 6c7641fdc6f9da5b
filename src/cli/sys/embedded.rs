//! The library, which `build.rs` builds without the command's dependencies.

use std::io::Read;
use std::path::{Path, PathBuf};

use clsteer::sys::fs;
use serde_json::Value;

pub const LIBRARY: &[u8] = include_bytes!(env!("CLSTEER_LIBRARY"));
pub const STUB: &[u8] = include_bytes!(env!("CLSTEER_STUB"));
/// It must lie beside the library.
pub const STUB_NAME: &str = "libclsteer-stub.so";
/// Of the two together.
pub const LIBRARY_HASH: &str = env!("CLSTEER_LIBRARY_HASH");

/// Has systemd make the lock directory at each boot.
pub const TMPFILES_ENTRY: &[u8] = include_bytes!("../../../config/tmpfiles.conf");

/// For POSIX shells, for fish, and for the user's systemd.
pub const LOGIN_SCRIPTS: [&str; 3] = [
    include_str!("../../../config/login/profile.sh"),
    include_str!("../../../config/login/conf.fish"),
    include_str!("../../../config/login/generator.sh"),
];

/// Goes by the length and the first page, which has the linker's hash of the whole. Comparing all
/// would be a good part of what `run` adds to a program's start.
pub fn is_library(path: &Path) -> bool {
    let mut start = [0; 4096];
    fs::open(path).is_ok_and(|mut found| {
        found.metadata().is_ok_and(|properties| properties.len() == LIBRARY.len() as u64)
            && found.read_exact(&mut start).is_ok()
            && LIBRARY.starts_with(&start)
    })
}

// The file that registers the library with Vulkan's loader, as an implicit layer.

const TEMPLATE: &str = include_str!("../../../icd/clsteer.json");

/// Below `/etc`, or a directory of `XDG_CONFIG_DIRS`. The loader reads these before `/usr/share`,
/// so we have the last word after Mesa's layer and NVIDIA's.
pub const IN_CONFIG_DIRECTORY: &str = "vulkan/implicit_layer.d/clsteer.json";

/// A relative `library` starts at the manifest's directory, and a bare name is for the linker to find.
pub fn vulkan_manifest(library: &Path) -> String {
    let path = Value::from(library.to_string_lossy()).to_string();
    TEMPLATE
        .replace("\"64\"", &format!("\"{}\"", usize::BITS))
        .replace("\"/usr/local/lib/libclsteer.so\"", &path)
}

/// The library that the system's manifest names.
pub fn installed_library() -> Option<PathBuf> {
    let bytes = fs::read(&Path::new("/etc").join(IN_CONFIG_DIRECTORY), 64).ok()?;
    let manifest: Value = serde_json::from_slice(&bytes).ok()?;
    Some(manifest["layer"]["library_path"].as_str()?.into())
}
