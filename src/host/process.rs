//! What the kernel told this process when it started it. See getauxval(3).

use std::ffi::{CStr, OsStr, c_char, c_ulong};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

fn auxiliary_value(key: c_ulong) -> c_ulong {
    // SAFETY: getauxval has no preconditions.
    unsafe { libc::getauxval(key) }
}

/// Whether the process is setuid or setgid, so that whoever set its environment is not trusted.
pub fn is_privileged() -> bool {
    auxiliary_value(libc::AT_SECURE) != 0
}

/// Whether it was started as `ld.so PROGRAM`. The kernel then loads no linker beside that one.
pub fn was_started_through_the_linker() -> bool {
    auxiliary_value(libc::AT_BASE) == 0
}

pub fn path_given_to_exec() -> PathBuf {
    let path = auxiliary_value(libc::AT_EXECFN) as *const c_char;
    if path.is_null() {
        return PathBuf::new();
    }
    // SAFETY: the kernel puts this C string on the first stack, which is never unmapped.
    OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()).into()
}

/// Differs between any two machines, and any two boots of one.
pub fn boot_id() -> Option<String> {
    Some(std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().to_owned())
}
