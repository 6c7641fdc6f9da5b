//! The files that are embedded in the command, for `install` and `run` to write out. `build.rs` builds
//! the library and its stub, without the command's dependencies.

use std::io::Read;
use std::path::{Path, PathBuf};

use crate::sys::fs;
use serde_json::Value;

pub const LIBRARY: &[u8] = include_bytes!(env!("CLSTEER_LIBRARY"));
pub const STUB: &[u8] = include_bytes!(env!("CLSTEER_STUB"));
/// The stub's file name. It must be in the library's directory.
pub const STUB_NAME: &str = "libclsteer-stub.so";
/// A hash of the library and the stub together.
pub const LIBRARY_HASH: &str = env!("CLSTEER_LIBRARY_HASH");

/// The tmpfiles.d entry that has systemd make the lock directory at each boot.
pub const TMPFILES_ENTRY: &[u8] = include_bytes!("../../../config/tmpfiles.conf");

/// The login scripts for POSIX shells, for fish, and for the user's systemd.
pub const LOGIN_SCRIPTS: [&str; 3] = [
    include_str!("../../../config/login/profile.sh"),
    include_str!("../../../config/login/conf.fish"),
    include_str!("../../../config/login/generator.sh"),
];

/// Whether this file is the embedded library. It compares only the length and the first page, which
/// has the build id. Comparing all would be a good part of what `run` adds to a program's start.
pub fn is_library(path: &Path) -> bool {
    let mut start = [0; 4096];
    fs::open(path).is_ok_and(|mut found| {
        found.metadata().is_ok_and(|metadata| metadata.len() == LIBRARY.len() as u64)
            && found.read_exact(&mut start).is_ok()
            && LIBRARY.starts_with(&start)
    })
}

/// The path of our Vulkan layer's manifest below `/etc`, or a directory of `XDG_CONFIG_DIRS`. The
/// loader reads these before `/usr/share`, so our layer sees what Mesa's and NVIDIA's return.
pub const IN_CONFIG_DIRECTORY: &str = "vulkan/implicit_layer.d/clsteer.json";

/// The manifest that registers the library with Vulkan's loader, as an implicit layer. A relative
/// `library` starts at the manifest's directory, and a bare name is for the dynamic linker to find.
pub fn vulkan_manifest(library: &Path) -> String {
    let path = Value::from(library.to_string_lossy()).to_string();
    include_str!("../../../icd/clsteer.json")
        .replace("\"64\"", &format!("\"{}\"", usize::BITS))
        .replace("\"/usr/local/lib/libclsteer.so\"", &path)
}

/// The library that the system's Vulkan manifest names.
pub fn installed_library() -> Option<PathBuf> {
    let bytes = fs::read(&Path::new("/etc").join(IN_CONFIG_DIRECTORY), 64).ok()?;
    let manifest: Value = serde_json::from_slice(&bytes).ok()?;
    Some(manifest["layer"]["library_path"].as_str()?.into())
}
