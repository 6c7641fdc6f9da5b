//! Turns the indexes in a job's rules into selectors that last.

use clsteer::config::{FORCE_HIDE_VARIABLE, Key, Selector, split_list};
use clsteer::host::text::quoted;
use clsteer::host::{Changes, Variables};

use crate::failure::{Failure, Result};
use crate::survey::Listing;

/// The vendors' variables change the numbering, so the job must not apply an index again.
/// `variables` are the job's.
pub fn resolve(listing: &Listing, variables: &Variables) -> Result<Changes> {
    let mut changes = Changes::default();
    let lists = [Key::Only, Key::Hide, Key::Show, Key::Order].into_iter();
    let lists = lists.filter_map(|key| Some((key, key.variable()?)));
    for (key, name) in lists.chain([(Key::Hide, FORCE_HIDE_VARIABLE)]) {
        let list = variables.text(name).unwrap_or_default();
        let selectors: Vec<Selector> = split_list(&list).flat_map(str::parse).collect();
        if selectors.iter().all(|selector| selector.index().is_none()) {
            continue;
        }
        let mut resolved = Vec::new();
        for selector in &selectors {
            let lasting = listing.without_index(key, selector).ok_or_else(|| {
                let shown = quoted(&selector.to_string());
                Failure::new(format!(
                    "nothing tells {shown} from its twin in HIP or CUDA; add --apis opencl"
                ))
            })?;
            resolved.extend(lasting.iter().map(Selector::to_string));
        }
        changes.set(name, resolved.join(","));
    }
    Ok(changes)
}
