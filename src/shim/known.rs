//! One platform that the library has met, and how far it could take it over.

use std::io;

use log::{info, warn};

use super::{hooks, icd2, patch};
use crate::driver::{DeviceList, Platform};
use crate::rules::Config;

#[derive(Clone, Copy, PartialEq)]
pub enum Steering {
    /// The number of its table's hooks.
    Hooked(usize),
    /// By a copy of clsteer that does not know of this one.
    Elsewhere,
    Untouched,
}

pub struct Known {
    pub platform: Platform,
    pub steering: Steering,
    /// Asked for once, and as late as can be.
    pub devices: Option<DeviceList>,
    /// How many views programs had seen before it came.
    pub arrival: usize,
}

impl Known {
    /// Hooks the platform's table, unless one of `others` has the same.
    pub fn new(mut platform: Platform, others: &[Self], config: &Config, arrival: usize) -> Self {
        let library = &platform.claims.library;
        let steering = if let Some(sibling) =
            others.iter().find(|other| other.platform.table == platform.table)
        {
            // The table holds our hooks by now, so the driver's functions are the sibling's.
            platform.calls = sibling.platform.calls;
            sibling.steering
        } else if config.disabled {
            Steering::Untouched
        } else if platform.is_hooked() {
            info!("another copy of clsteer steers {library}");
            Steering::Elsewhere
        } else {
            hook(&platform).map(Steering::Hooked).unwrap_or_else(|error| {
                warn!("cannot steer {library}: {error}; no rule or pin holds for its devices where the loader lists them");
                Steering::Untouched
            })
        };
        Self { platform, steering, devices: None, arrival }
    }
}

/// Puts a set of hooks into the platform's table, and gives their number.
fn hook(platform: &Platform) -> io::Result<usize> {
    let (number, ours) =
        hooks::claim(platform.calls).ok_or(io::Error::other("there are too many drivers"))?;
    let mut rest = icd2::untagging(platform);
    rest.retain(|write| ours.iter().all(|own| own.0 != write.0));
    // SAFETY: `claim` and `untagging` name only slots that the table has, with fitting functions,
    // and neither the driver nor we are ever unloaded.
    unsafe { patch::write_slots(platform.table, &[ours, rest].concat()) }.map_err(|error| {
        io::Error::other(format!("its dispatch table cannot be made writable: {error}"))
    })?;
    Ok(number)
}
