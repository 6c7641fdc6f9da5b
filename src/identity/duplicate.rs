//! Finds the GPUs that a preferred driver offers too.

use std::collections::{BTreeMap, BTreeSet};

use super::evidence::differ;
use super::{Device, Driver, Place};
use crate::sort;

pub fn mark(devices: &mut [Device], drivers: &[Driver]) {
    let mut cards: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    for (index, device) in devices.iter().enumerate().filter(|(_, device)| device.claims.is_card())
    {
        cards.entry(device.platform).or_default().push(index);
    }
    let mut platforms: Vec<_> = cards.into_iter().collect();
    sort::by(&mut platforms, |a, b| drivers[a.0].preference().cmp(&drivers[b.0].preference()));
    for (nth, (_, lesser)) in platforms.iter().enumerate() {
        for (_, preferred) in &platforms[..nth] {
            for index in offered_by_both(devices, preferred, lesser) {
                devices[index].duplicate = true;
            }
        }
    }
}

/// Those of `lesser` that `preferred` has too: by address, else one to one by chip.
fn offered_by_both(devices: &[Device], preferred: &[usize], lesser: &[usize]) -> Vec<usize> {
    let address = |index: &usize| devices[*index].place.address();
    let split_by = |these: &[usize], others: &[usize]| -> (Vec<usize>, Vec<usize>) {
        let theirs: BTreeSet<_> = sort::into_tree(others.iter().filter_map(address));
        these
            .iter()
            .partition(|index| address(index).is_some_and(|address| theirs.contains(&address)))
    };
    let (mut found, unmatched) = split_by(lesser, preferred);
    let (_, mut unclaimed) = split_by(preferred, lesser);
    for index in unmatched {
        if let Some(nth) =
            unclaimed.iter().position(|&other| may_be_one_gpu(&devices[index], &devices[other]))
        {
            unclaimed.remove(nth);
            found.push(index);
        }
    }
    found
}

fn may_be_one_gpu(a: &Device, b: &Device) -> bool {
    let places_allow = match (&a.place, &b.place) {
        (Place::Unknown, _) | (_, Place::Unknown) => true,
        (Place::OneOf(ours), Place::OneOf(theirs)) => {
            ours.iter().any(|address| theirs.contains(address))
        }
        (Place::OneOf(some), one) | (one, Place::OneOf(some)) => {
            one.address().is_some_and(|address| some.contains(&address))
        }
        _ => false,
    };
    let same_chip = match (a.pci_id.zip(b.pci_id), a.isa.zip(b.isa)) {
        (Some((ours, theirs)), _) => ours == theirs,
        (None, Some((ours, theirs))) => ours == theirs && !differ(a.compute_units, b.compute_units),
        (None, None) => a.uuid.is_some() && a.uuid == b.uuid,
    };
    places_allow && same_chip
}
