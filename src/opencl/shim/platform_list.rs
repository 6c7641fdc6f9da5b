//! The platform list that programs get, where it is ours to give.

#![forbid(unsafe_code)]

use super::adopted::{AdoptedPlatform, Steering};
use super::{presumed, registry};
use crate::opencl::ffi::sys::CL_PLATFORM_NOT_FOUND_KHR;
use crate::opencl::ffi::{ListReply, PlatformId, Result};
use crate::settings;

/// Orders a loader's platforms, and drops those that are empty, doubled or skipped.
/// Under a loader that sorts them, every program has its devices started anyway.
pub fn arrange(platforms: &[PlatformId], loader_sorts: bool) -> Vec<PlatformId> {
    let rules = &settings::get().rules;
    if rules.is_disabled {
        return platforms.to_vec();
    }
    let is_usable = |adopted: &AdoptedPlatform| {
        let would_break_pin = adopted.steering == Steering::Untouched && rules.is_pinned();
        platforms.contains(&adopted.platform.id()) && !adopted.is_skipped && !would_break_pin
    };

    // Starting devices hangs a forked child, so one platform is listed without a look at them.
    let mut usable = registry::platforms();
    usable.retain(|adopted| is_usable(adopted));
    match usable[..] {
        [] => return Vec::new(),
        [only] if !rules.may_skip(&only.platform.claims().driver()) => {
            return vec![only.platform.id()];
        }
        _ => {}
    }
    if !loader_sorts {
        if let Some(ordered) = presumed::order(&usable, settings::get()) {
            return ordered;
        }
    }
    let snapshot = registry::snapshot();
    let listed = snapshot.view.listed(|index| is_usable(snapshot.platforms[index]));
    listed.iter().map(|shown| snapshot.platforms[shown.platform].platform.id()).collect()
}

/// Answers a `clGetPlatformIDs`.
pub fn send(platforms: &[PlatformId], mut reply: ListReply) -> Result {
    reply.send(platforms)?;
    if platforms.is_empty() { Err(CL_PLATFORM_NOT_FOUND_KHR) } else { Ok(()) }
}
