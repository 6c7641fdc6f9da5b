//! Leases: one inherited `flock` for each GPU, so that jobs which ask for one never share it.

mod holder;
mod locks;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use clsteer::host::Variables;
use clsteer::identity::Device;
use clsteer::machine::DeviceType;
use clsteer::rules::{LEASE_VARIABLE, View, lasting_selector};

pub use holder::Holder;

use crate::arguments::LeaseFlags;
use crate::failure::{Failure, Result};
use crate::list::Listing;
use crate::{output, system};
use locks::Locks;

/// How many leases the job is already inside. Each level has its own locks, as a job's own
/// sub-jobs compete only with each other.
const DEPTH_VARIABLE: &str = "CLSTEER_LEASE_DEPTH";
const POLL: Duration = Duration::from_millis(100);

/// What names a physical GPU or partition under every driver: a lock's name, and a selector.
fn key(device: &Device) -> Option<String> {
    let address = device.place.address().map(|address| address.to_string());
    address
        .or(device.uuid.map(|uuid| uuid.to_string()))
        .filter(|_| device.claims.device_type == DeviceType::Gpu)
}

/// Takes `count` GPUs for the program that we are about to become, and gives its variables.
pub fn take(
    listing: &Listing,
    count: usize,
    wanted: &LeaseFlags,
    variables: &Variables,
) -> Result<[(&'static str, String); 3]> {
    let view = &listing.view;
    let mut seen = BTreeSet::new();
    let identified = view.visible().filter_map(|device| {
        Some((key(device)?, lasting_selector(device, &view.devices)?.to_string()))
    });
    let (keys, selectors): (Vec<String>, Vec<String>) =
        identified.filter(|(key, _)| seen.insert(key.clone())).unzip();
    if count == 0 || count > keys.len() {
        let message = format!(
            "cannot lease {count} of the {} visible GPUs that have a known address or UUID",
            keys.len()
        );
        return Err(listing.refuse(Failure::new(message)));
    }
    let depth =
        variables.text(DEPTH_VARIABLE).and_then(|depth| depth.parse::<u16>().ok()).unwrap_or(0);
    let locks = Locks::create(variables)?;
    let patience =
        if wanted.no_wait { Duration::ZERO } else { wanted.timeout.unwrap_or(Duration::MAX) };
    let (start, mut is_announced) = (Instant::now(), false);
    let taken = loop {
        if let Some(taken) = locks.try_take(&keys, count, depth)? {
            break taken;
        }
        let Some(left) = patience.checked_sub(start.elapsed()) else {
            return Err(Failure::with_status(
                Failure::BUSY,
                format!(
                    "too few GPUs are free ({count} of {} wanted); `clsteer list` shows who has them",
                    keys.len()
                ),
            ));
        };
        if !std::mem::replace(&mut is_announced, true) {
            output::tell(format!("waiting for {count} of {} GPUs", keys.len()));
        }
        std::thread::sleep(left.min(POLL));
    };
    for (_, lock) in &taken {
        system::pass_on(lock)
            .map_err(|error| Failure::new(format!("cannot pass the lease on: {error}")))?;
    }
    let is_leased =
        |device: &&Device| taken.iter().any(|&(nth, _)| key(device).as_ref() == Some(&keys[nth]));
    for device in
        view.visible().filter(is_leased).filter(|device| device.incompatible() == Some(true))
    {
        output::warn(format!(
            "kernels will not run on {}; add --hide incompatible",
            view.describe(device)
        ));
    }
    let list = |of: &[String]| {
        taken.iter().map(|&(nth, _)| of[nth].as_str()).collect::<Vec<_>>().join(",")
    };
    Ok([
        ("CLSTEER_ONLY", list(&selectors)),
        (LEASE_VARIABLE, list(&keys)),
        (DEPTH_VARIABLE, depth.saturating_add(1).to_string()),
    ])
}

/// Who holds each leased device, by its index.
pub fn holders(view: &View, variables: &Variables) -> BTreeMap<usize, Holder> {
    let Some(locks) = Locks::existing(variables) else { return BTreeMap::new() };
    let _turn = locks.turn();
    let holder = |device: &Device| Some((device.index, Holder::of(&locks.held(&key(device)?)?)));
    view.devices.iter().filter_map(holder).collect()
}
