//! `clGetExtensionFunctionAddress` for vendors' functions, which loaders route by suffix.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use super::registry::Registry;
use crate::cl::Handle;

/// Asks every one of `platforms` whose suffix ends the name, as rusticl and Clover share theirs.
/// `None` if there is no such platform.
pub fn vendor_function(name: &CStr, platforms: &[Handle]) -> Option<*mut c_void> {
    let mut owners = Registry::with(|registry| {
        let known = platforms.iter().filter_map(|&handle| registry.platform(handle));
        let owners = known.filter(|platform| {
            !platform.claims.suffix.is_empty()
                && name.to_bytes().ends_with(platform.claims.suffix.as_bytes())
        });
        owners.map(|platform| (registry.is_skipped(platform), platform.clone())).collect::<Vec<_>>()
    })?;
    owners.first()?;
    owners.retain(|(is_skipped, _)| !is_skipped);
    let mut addresses = owners.iter().map(|(_, platform)| {
        match (platform.library, platform.calls.get_address_for_platform) {
            (Some(library), _) => library.extension(name),
            // SAFETY: the function is the platform's, and the name is a C string.
            (None, Some(get_address)) => unsafe { get_address(platform.handle.0, name.as_ptr()) },
            (None, None) => null_mut(),
        }
    });
    Some(addresses.find(|address| !address.is_null()).unwrap_or(null_mut()))
}
