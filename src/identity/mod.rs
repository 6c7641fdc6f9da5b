//! Claims and hardware in; what each device is, out. Nothing here reads a file or a handle.

#![forbid(unsafe_code)]

mod cards;
mod chips;
mod device;
mod driver;
mod duplicate;
mod evidence;
mod join;
mod model;
mod vendor;

pub use device::{Device, Kind};
pub use driver::Driver;
pub use join::Place;
pub use vendor::VENDORS;

use crate::machine::Machine;
use crate::sort;
use evidence::Evidence;
use join::Bus;

pub struct Inventory {
    /// One for each of the machine's platforms.
    pub drivers: Vec<Driver>,
    /// In the default order.
    pub devices: Vec<Device>,
}

/// Identifies the devices of every driver that is not skipped.
pub fn identify(machine: &Machine, is_skipped: impl Fn(&Driver) -> bool) -> Inventory {
    let Machine { environment, platforms, hardware, arrivals } = machine;
    let drivers: Vec<Driver> = platforms.iter().map(Driver::of).collect();
    let bus = Bus::new(hardware);
    let mut devices = Vec::new();
    for (platform, driver) in drivers.iter().enumerate().filter(|(_, driver)| !is_skipped(driver)) {
        let claims = platforms[platform].devices.iter();
        let evidence: Vec<Evidence> =
            claims.map(|claims| Evidence::gather(claims, driver, environment)).collect();
        for (ordinal, joined) in bus.join(&evidence, driver, environment).into_iter().enumerate() {
            devices.push(Device::new(
                (platform, ordinal),
                driver,
                &evidence[ordinal],
                joined,
                &hardware.models,
            ));
        }
    }
    duplicate::mark(&mut devices, &drivers);
    sort::by(&mut devices, |a, b| a.default_order().cmp(&b.default_order()));
    sort::by_key(&mut devices, |device| arrivals.get(device.platform));
    for (index, device) in devices.iter_mut().enumerate() {
        device.index = index;
    }
    Inventory { drivers, devices }
}
