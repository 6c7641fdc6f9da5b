//! The library, which `build.rs` builds without the command's dependencies.

use std::io::Read;
use std::path::Path;

use clsteer::host::file;

pub const LIBRARY: &[u8] = include_bytes!(env!("CLSTEER_LIBRARY"));
pub const STUB: &[u8] = include_bytes!(env!("CLSTEER_STUB"));
/// It must lie beside the library.
pub const STUB_NAME: &str = "libclsteer-stub.so";
/// Of the two together.
pub const LIBRARY_HASH: &str = env!("CLSTEER_LIBRARY_HASH");

/// Has systemd make the lock directory at each boot.
pub const TMPFILES_ENTRY: &[u8] = include_bytes!("../../../../config/tmpfiles.conf");

/// For POSIX shells, for fish, and for the user's systemd.
pub const LOGIN_SCRIPTS: [&str; 3] = [
    include_str!("../../../../config/login/profile.sh"),
    include_str!("../../../../config/login/conf.fish"),
    include_str!("../../../../config/login/generator.sh"),
];

/// Goes by the length and the first page, which has the linker's hash of the whole. Comparing all
/// would be a good part of what `run` adds to a program's start.
pub fn is_library(path: &Path) -> bool {
    let mut start = [0; 4096];
    file::open(path).is_ok_and(|mut found| {
        found.metadata().is_ok_and(|facts| facts.len() == LIBRARY.len() as u64)
            && found.read_exact(&mut start).is_ok()
            && LIBRARY.starts_with(&start)
    })
}
