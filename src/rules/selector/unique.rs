//! Finds a selector that picks one device in any process.

use super::{Comparison, DriverPattern, Keyword, Selector, Term, Test};
use crate::identity::Device;
use crate::machine::DeviceType;
use crate::text::printable;

/// The shortest selector that matches `device` alone among `devices`, or `None` if nothing
/// lasting tells it from a twin.
pub fn lasting_selector(device: &Device, devices: &[Device]) -> Option<Selector> {
    let term = |test| Term { negated: false, test };
    let driver = DriverPattern::parse(device.driver.family.clone()).ok().map(Test::Driver);
    let name = printable(&device.true_name()).to_lowercase();
    let name = (1..=255).contains(&name.len()).then_some(Test::Name(name));
    let anchor = match (device.place.address(), device.uuid) {
        (Some(address), _) => vec![Some(Test::Address(address))],
        (None, Some(uuid)) if device.claims.is_card() => vec![Some(Test::Uuid(uuid))],
        // Without an address, say enough that a device which another process has is not taken.
        _ => {
            let keyword = match device.claims.device_type {
                DeviceType::Gpu => Keyword::Gpu,
                DeviceType::Cpu => Keyword::Cpu,
                DeviceType::Accelerator => Keyword::Accelerator,
                DeviceType::Custom => Keyword::All,
            };
            vec![Some(Test::Is(keyword)), driver.clone(), name]
        }
    };
    let mut selector = Selector(anchor.into_iter().flatten().map(term).collect());
    selector.0.retain(|term| Selector(vec![term.clone()]).matches(device));
    let count =
        |selector: &Selector| devices.iter().filter(|other| selector.matches(other)).count();

    let refinements = [
        driver,
        device.uuid.map(Test::Uuid),
        device.pci_id.map(Test::Id),
        device.compute_units.map(|units| Test::ComputeUnits(Comparison::Equal, units)),
        device
            .claims
            .memory
            .filter(|&bytes| bytes >> 20 > 0)
            .map(|bytes| Test::Memory(Comparison::Equal, bytes >> 20 << 20)),
    ];
    // Two installations of one driver differ in nothing else.
    let same_driver_again = device
        .place
        .address()
        .map(|_| Term { negated: !device.duplicate, test: Test::Is(Keyword::Duplicate) });
    for refinement in refinements.into_iter().flatten().map(term).chain(same_driver_again) {
        let before = count(&selector);
        if before == 1 {
            break;
        }
        selector.0.push(refinement);
        if !selector.matches(device) || count(&selector) == before {
            selector.0.pop();
        }
    }
    (count(&selector) == 1).then_some(selector)
}
