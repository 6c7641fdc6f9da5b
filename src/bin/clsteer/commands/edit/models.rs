//! The words of a model's name, such as `7900` or `xtx`, in place of a selector.

use std::collections::BTreeSet;

use clsteer::config::{Facts, Mistake, Selector};
use clsteer::host::text::quoted;
use clsteer::inventory::Vendor;

use crate::failure::{Failure, Result};
use crate::survey::Listing;

/// A shorter number is a slip for a `#` sooner than part of a name.
pub const SMALLEST_MODEL_NUMBER: usize = 100;

/// What one item of the command line's list stands for.
pub enum Meaning<'l> {
    Selector(Selector),
    /// All of one model.
    Models(Vec<&'l Facts>),
}

pub fn meaning_of<'l>(item: &str, listing: &'l Listing) -> Result<Meaning<'l>> {
    let selector: std::result::Result<Selector, Mistake> = item.parse();
    let may_be_model = match &selector {
        Ok(selector) => selector
            .index()
            .is_some_and(|index| index >= SMALLEST_MODEL_NUMBER.max(listing.numbered().len())),
        Err(_) => true,
    };
    let found = if may_be_model { named_by(item, listing) } else { Vec::new() };
    let models: BTreeSet<&str> = found.iter().filter_map(|facts| facts.model.as_deref()).collect();
    match models.len() {
        0 => selector.map(Meaning::Selector).map_err(Failure::usage),
        1 => Ok(Meaning::Models(found)),
        _ => {
            let vendor = Vendor::named(&item.to_lowercase());
            let all = vendor.map(|vendor| format!(", or `vendor={}` for all", vendor.name()));
            Err(Failure::usage(format!(
                "{} is part of several models' names: {}; add a word, or give a #{}",
                quoted(item),
                Vec::from_iter(models).join(", "),
                all.unwrap_or_default()
            )))
        }
    }
}

/// Whole words come before parts, and then GPUs before other devices. So `7900 xt` leaves out an XTX
/// beside an XT, and `780` a Ryzen 7 7800X3D beside a 780M.
fn named_by<'l>(item: &str, listing: &'l Listing) -> Vec<&'l Facts> {
    let wanted = words(item);
    // Such a sign belongs to a selector that went wrong.
    let is_plain =
        !item.contains(['=', '<', '>', '*', '?', '!', ':', '.']) && !item.starts_with('-');
    if wanted.is_empty() || !is_plain {
        return Vec::new();
    }
    let of_gpus = listing.gpus.iter().map(|listed| &listed.facts);
    let is_other =
        |facts: &&Facts| listing.gpus.iter().all(|gpu| gpu.facts.address != facts.address);
    let others = listing.view.devices.iter().map(|device| &device.facts).filter(is_other);
    let rank = |facts: &Facts| {
        let own = words(facts.model.as_deref()?);
        let is_whole = wanted.iter().all(|word| own.contains(word));
        let joined = own.concat();
        let is_part = wanted.iter().all(|word| joined.contains(word));
        is_part.then_some((is_whole, facts.kind.is_gpu()))
    };
    let all: Vec<&Facts> = of_gpus.chain(others).collect();
    let best = all.iter().filter_map(|facts| rank(facts)).max();
    all.into_iter().filter(|facts| best.is_some() && rank(facts) == best).collect()
}

fn words(text: &str) -> Vec<String> {
    let words = text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.map(str::to_lowercase).collect()
}
