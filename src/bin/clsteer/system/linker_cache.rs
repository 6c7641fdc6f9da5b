//! The libraries that the dynamic linker knows by name.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

pub const SYSTEM_CACHE: &str = "/etc/ld.so.cache";

/// The file of the first library whose name starts so.
pub fn find(start: &str) -> Option<&'static Path> {
    static LIBRARIES: LazyLock<Vec<(String, PathBuf)>> =
        LazyLock::new(|| read(Path::new(SYSTEM_CACHE)));
    LIBRARIES.iter().find(|(name, _)| name.starts_with(start)).map(|(_, path)| path.as_path())
}

/// Each name and its file. A name can stand for both a 32-bit and a 64-bit library.
pub fn read(cache: &Path) -> Vec<(String, PathBuf)> {
    // An ordinary user's PATH lacks /sbin.
    let output = Command::new("/sbin/ldconfig").arg("-pC").arg(cache).output();
    let text = output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned());
    // The lines are like `libz.so.1 (libc6) => /lib32/libz.so.1`.
    let parse = |line: &str| {
        let (description, path) = line.split_once(" => ")?;
        Some((description.split_whitespace().next()?.to_owned(), path.into()))
    };
    text.unwrap_or_default().lines().filter_map(parse).collect()
}
