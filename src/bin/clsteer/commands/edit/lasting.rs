//! Turns the selectors of a command line into those that a file can hold.

use clsteer::config::{Doubt, Facts, Key, Selector, cite, split_list};
use clsteer::host::text::quoted;
use clsteer::plan::Verdict;

use super::models::{self, Meaning};
use crate::arguments::Scope;
use crate::failure::{Failure, Result};
use crate::render::output;
use crate::survey::Listing;
use crate::system::shell::quote;

/// The selectors for a command line's list. A pin that would leave no device is refused.
pub fn to_save(key: Key, list: &str, scope: &Scope, listing: &Listing) -> Result<Vec<Selector>> {
    let mut saved = Vec::new();
    for item in split_list(list) {
        let forms = match models::meaning_of(item, listing)? {
            Meaning::Selector(selector) => lasting_forms(key, &selector, listing)?,
            Meaning::Models(found) => {
                found.iter().map(|facts| of_model(key, facts, listing)).collect::<Result<_>>()?
            }
        };
        for form in forms {
            if !saved.contains(&form) {
                saved.push(form);
            }
        }
    }
    if saved.is_empty() {
        let message = "no selector is given; try `integrated`, or a number from `clsteer list`";
        return Err(Failure::usage(message));
    }
    if key != Key::Only {
        return Ok(saved);
    }
    let mut pinned = listing.numbered();
    pinned.retain(|facts| facts.opencl.is_some() || listing.rules.steers_other_apis());
    pinned.retain(|facts| saved.iter().any(|selector| selector.matches(facts)));
    let verdicts: Vec<Verdict> = pinned
        .iter()
        .map(|facts| Verdict::by_hide_and_show(facts, Doubt::default(), listing.rules))
        .collect();
    if verdicts.iter().any(Verdict::is_visible) {
        return Ok(saved);
    }
    let mut message = "that pin would leave no visible device, so it is not saved".to_owned();
    if let Some(Verdict::Hidden(rule)) = verdicts.first() {
        let system = if scope.system { " --system" } else { "" };
        let app =
            scope.app.as_ref().map(|name| format!(" --app {}", quote(name))).unwrap_or_default();
        message += &format!(
            "; {} wins over a pin. First run: clsteer show{system}{app} {}",
            cite("hide", rule),
            quote(texts(&saved).join(","))
        );
    }
    Err(Failure::new(message))
}

pub fn texts(selectors: &[Selector]) -> Vec<String> {
    selectors.iter().map(Selector::to_string).collect()
}

/// A name stands for the whole GPU, under every driver.
fn of_model(key: Key, facts: &Facts, listing: &Listing) -> Result<Selector> {
    match facts.address.map(Selector::at) {
        Some(by_slot) if key == Key::Only => Ok(following(by_slot, facts, listing)),
        Some(by_slot) => Ok(by_slot),
        None => Selector::of_model(facts.model.as_deref().unwrap_or_default()).ok_or_else(|| {
            Failure::new("that model's name is too long for a selector; give its #")
        }),
    }
}

/// An index holds in one environment only, so what it names is saved in its place.
fn lasting_forms(key: Key, selector: &Selector, listing: &Listing) -> Result<Vec<Selector>> {
    let shown = quoted(&selector.to_string());
    let mut matching = listing.numbered();
    matching.retain(|facts| selector.matches(facts));
    let Some(index) = selector.index() else {
        if matching.is_empty() {
            output::warn(format!("{shown} matches no device now"));
        }
        return Ok(vec![selector.clone()]);
    };
    let [facts] = matching[..] else {
        return Err(Failure::new(if index >= models::SMALLEST_MODEL_NUMBER {
            format!("there is no device #{index}, and no model here is named like {shown}")
        } else {
            format!("there is no device {shown}; several are written like 0,1")
        }));
    };
    let twin = || {
        Failure::new(format!("nothing lasting tells {shown} from its twin, so it cannot be saved"))
    };
    // `show` must save what `hide` does, to take it out of that list again.
    let is_for_whole_gpu = key != Key::Only && listing.rules.steers_other_apis();
    let lasting =
        listing.without_index(if is_for_whole_gpu { Key::Hide } else { Key::Only }, selector);
    let lasting = lasting.ok_or_else(twin)?;
    if key == Key::Only {
        return Ok(lasting.into_iter().map(|by_slot| following(by_slot, facts, listing)).collect());
    }
    Ok(lasting)
}

/// What follows the card to another slot, if that picks the same device and no other.
fn following(by_slot: Selector, facts: &Facts, listing: &Listing) -> Selector {
    let gpus = &listing.view.gpus;
    let Some(gpu) = gpus.iter().find(|gpu| Some(gpu.address) == facts.address) else {
        return by_slot;
    };
    let by_card = by_slot.following(gpu, gpus);
    let agree = |other: &&Facts| by_card.matches(other) == by_slot.matches(other);
    if listing.numbered().iter().all(agree) { by_card } else { by_slot }
}
