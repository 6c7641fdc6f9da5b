//! The library, which `build.rs` builds without the command's dependencies.

pub const LIBRARY: &[u8] = include_bytes!(env!("CLSTEER_LIBRARY"));
pub const STUB: &[u8] = include_bytes!(env!("CLSTEER_STUB"));
/// Of the two together.
pub const LIBRARY_HASH: &str = env!("CLSTEER_LIBRARY_HASH");

/// Has systemd make the lock directory at each boot.
pub const TMPFILES_ENTRY: &[u8] = include_bytes!("../../../../config/tmpfiles.conf");
