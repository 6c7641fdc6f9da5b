//! The library, which `build.rs` builds without the command's dependencies.

pub const LIBRARY: &[u8] = include_bytes!(env!("CLSTEER_LIBRARY"));
pub const STUB: &[u8] = include_bytes!(env!("CLSTEER_STUB"));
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
