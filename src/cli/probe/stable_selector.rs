//! Stable selectors, which pick the same device or GPU in any process, unlike an index.

use crate::config::Properties;
use crate::config::selector::{Comparison, DriverPattern, Keyword, Selector, Term, Test};
use crate::gpu::{Gpu, Kind, PciAddress, PciId};
use crate::sys::text::printable;

/// The shortest selector that matches `wanted` alone among `all`, or `None` if no stable property
/// tells it from an identical device.
pub fn stable_selector(wanted: &Properties, all: &[&Properties]) -> Option<Selector> {
    let count =
        |selector: &Selector| all.iter().filter(|properties| selector.matches(properties)).count();
    let mut selector = Selector(first_terms(wanted));
    selector.0.retain(|term| term.holds(wanted));
    for term in further_terms(wanted).into_iter().filter(|term| term.holds(wanted)) {
        let before = count(&selector);
        if before == 1 {
            break;
        }
        selector.0.push(term);
        if count(&selector) == before {
            selector.0.pop();
        }
    }
    (count(&selector) == 1).then_some(selector)
}

fn driver_test(properties: &Properties) -> Option<Test> {
    DriverPattern::new(properties.opencl.as_ref()?.driver.name()).ok().map(Test::Driver)
}

/// The terms that are always included, so that a device which only another process has does not match.
fn first_terms(properties: &Properties) -> Vec<Term> {
    if let Some(address) = properties.address {
        return vec![Test::Address(address).into()];
    }
    if let (Some(uuid), true) = (properties.uuid, properties.kind.is_card()) {
        return vec![Test::Uuid(uuid).into()];
    }
    let keyword = match properties.kind {
        Kind::Discrete | Kind::Gpu | Kind::Integrated => Keyword::Gpu,
        Kind::Cpu => Keyword::Cpu,
        Kind::Accelerator => Keyword::Accelerator,
        Kind::Custom => Keyword::All,
    };
    let mut tests = vec![Test::Is(keyword)];
    tests.extend(driver_test(properties));
    let name = printable(properties.name.as_deref().unwrap_or_default()).to_lowercase();
    if (1..=255).contains(&name.len()) {
        tests.push(Test::Name(name));
    }
    tests.into_iter().map(Term::from).collect()
}

/// What else may tell it from the others, best first.
fn further_terms(properties: &Properties) -> Vec<Term> {
    const MIB: u64 = 1 << 20;
    let whole_mibs = properties.memory.map(|bytes| bytes - bytes % MIB).filter(|&bytes| bytes > 0);
    let tests = [
        driver_test(properties),
        properties.uuid.map(Test::Uuid),
        properties.pci_id.map(Test::Id),
        properties.compute_units.map(|units| Test::ComputeUnits(Comparison::Equal, units)),
        whole_mibs.map(|bytes| Test::Memory(Comparison::Equal, bytes)),
    ];
    let mut terms: Vec<Term> = tests.into_iter().flatten().map(Term::from).collect();
    // Two installations of one driver differ in nothing else.
    if properties.address.is_some() {
        terms.push(Term {
            is_negated: !properties.is_duplicate(),
            test: Test::Is(Keyword::Duplicate),
        });
    }
    terms
}

/// Selects the card in this slot. With the PCI id, another card in that slot does not match.
pub fn for_slot(address: PciAddress, id: Option<PciId>) -> Selector {
    let tests = [Some(Test::Address(address)), id.map(Test::Id)];
    Selector(tests.into_iter().flatten().map(Term::from).collect())
}

/// Selects a model. The glob must reach the end, so a model whose name only starts so does not match.
pub fn for_model(model: &str) -> Option<Selector> {
    let pattern = format!("*{}", printable(model).to_lowercase());
    (pattern.len() <= 255).then(|| Selector(vec![Test::Name(pattern).into()]))
}

/// The address that a selector asks for, and its other terms.
pub fn split_address(selector: &Selector) -> Option<(PciAddress, Selector)> {
    let address_of = |term: &Term| match term.test {
        Test::Address(address) if !term.is_negated => Some(address),
        _ => None,
    };
    let mut rest = selector.clone();
    rest.0.retain(|term| address_of(term).is_none());
    Some((selector.0.iter().find_map(address_of)?, rest))
}

/// The selector with this GPU in place of its address: by a unique id, which follows the card to
/// another slot, or else by its slot. A card's partitions share their id.
pub fn following(selector: &Selector, gpu: &Gpu, all: &[Gpu]) -> Selector {
    let Some((_, rest)) = split_address(selector) else { return selector.clone() };
    let is_unique = |id: &String| {
        all.iter().filter(|other| other.printed_id().as_ref() == Some(id)).count() == 1
    };
    let by_id = gpu.printed_id().filter(is_unique).and_then(|id| id.parse().ok());
    let mut selector = by_id.unwrap_or(for_slot(gpu.address, gpu.pci_id));
    selector.0.extend(rest.0.into_iter().filter(|term| !matches!(term.test, Test::Id(_))));
    selector
}

/// A selector of [`for_slot`] without its address, if no other GPU has this one's PCI id.
pub fn by_pci_id_alone(selector: &Selector, gpu: &Gpu, all: &[Gpu]) -> Option<Selector> {
    let id = gpu.pci_id?;
    let is_unique = all.iter().filter(|other| other.pci_id == Some(id)).count() == 1;
    split_address(selector).map(|(_, rest)| rest).filter(|_| is_unique)
}
