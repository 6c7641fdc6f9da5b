//! `clGetExtensionFunctionAddress` for vendors' functions, which loaders route by suffix.
//!
//! Programs call it at any time, also from a library's constructor and after a fork, so it takes
//! no lock.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use crate::cl::Handle;
use crate::driver::Platform;

/// A list that only grows, and so can be read while it does.
struct Owner {
    platform: Platform,
    is_skipped: bool,
    next: OnceLock<Box<Owner>>,
}

static FIRST: OnceLock<Box<Owner>> = OnceLock::new();

fn owners() -> impl Iterator<Item = &'static Owner> {
    std::iter::successors(FIRST.get(), |owner| owner.next.get()).map(|owner| &**owner)
}

/// Only under the registry's lock.
pub fn register(platform: Platform, is_skipped: bool) {
    let end = owners().last().map_or(&FIRST, |last| &last.next);
    end.get_or_init(|| Box::new(Owner { platform, is_skipped, next: OnceLock::new() }));
}

/// Asks each platform that `is_among` takes and whose suffix ends the name, as rusticl and Clover
/// share theirs. `None` if there is no such platform.
pub fn vendor_function(name: &CStr, is_among: &dyn Fn(Handle) -> bool) -> Option<*mut c_void> {
    let fits = |Owner { platform, .. }: &&Owner| {
        let suffix = platform.claims.suffix.as_bytes();
        !suffix.is_empty() && name.to_bytes().ends_with(suffix) && is_among(platform.handle)
    };
    let mut fitting = owners().filter(fits).peekable();
    fitting.peek()?;
    let mut addresses =
        fitting.filter(|owner| !owner.is_skipped).map(|Owner { platform, .. }| {
            match (platform.library, platform.calls.get_address_for_platform) {
                (Some(library), _) => library.extension(name),
                // SAFETY: the function is the platform's, and the name is a C string.
                (None, Some(get_address)) => unsafe {
                    get_address(platform.handle.0, name.as_ptr())
                },
                (None, None) => null_mut(),
            }
        });
    Some(addresses.find(|address| !address.is_null()).unwrap_or(null_mut()))
}
