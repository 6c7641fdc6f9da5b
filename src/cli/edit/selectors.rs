//! Turns the selectors of a command line into stable ones, which a config file can hold.
//!
//! A command line may also give an index, or words of a model's name, such as `7900` or `xtx`.

use std::collections::BTreeSet;

use clsteer::config::error::cite;
use clsteer::config::selector::split_list;
use clsteer::config::{AssumeTrue, Key, ParseError, Properties, Selector};
use clsteer::gpu::Vendor;
use clsteer::policy::Verdict;
use clsteer::sys::text::quoted;

use crate::args::Scope;
use crate::error::{Failure, Result};
use crate::probe::resolved::Resolved;
use crate::probe::stable_selector;
use crate::sys::output::{self, quote};

/// The smallest number that is tried as part of a model's name. A smaller one is more likely a
/// wrong index.
const MIN_MODEL_NUMBER: usize = 100;

/// What one item of the command line's list stands for.
enum Meaning<'l> {
    Selector(Selector),
    /// The devices whose name it matches, which are all of one model.
    Models(Vec<&'l Properties>),
}

/// The selectors for a command line's list. A pin that would leave no device is refused.
pub fn to_save(key: Key, list: &str, scope: &Scope, resolved: &Resolved) -> Result<Vec<Selector>> {
    let mut saved = Vec::new();
    for item in split_list(list) {
        let forms = match interpret(item, resolved)? {
            Meaning::Selector(selector) => stable_selectors(key, &selector, resolved)?,
            Meaning::Models(found) => found
                .iter()
                .map(|properties| selector_for_gpu(key, properties, resolved))
                .collect::<Result<_>>()?,
        };
        for form in forms {
            if !saved.contains(&form) {
                saved.push(form);
            }
        }
    }
    if saved.is_empty() {
        let message = "no selector given; try `integrated`, or a number from `clsteer list`";
        return Err(Failure::usage(message));
    }
    if key == Key::Only {
        check_pin(&saved, scope, resolved)?;
    }
    Ok(saved)
}

/// Fails if a pin of these selectors would leave no visible device.
fn check_pin(saved: &[Selector], scope: &Scope, resolved: &Resolved) -> Result {
    let mut pinned = resolved.numbered();
    pinned.retain(|properties| properties.opencl.is_some() || resolved.rules.steers_other_apis());
    pinned.retain(|properties| saved.iter().any(|selector| selector.matches(properties)));
    let verdicts: Vec<Verdict> = pinned
        .iter()
        .map(|properties| {
            Verdict::by_hide_and_show(properties, AssumeTrue::default(), &resolved.rules)
        })
        .collect();
    if verdicts.iter().any(Verdict::is_visible) {
        return Ok(());
    }
    let mut message = "that pin would leave no visible device, so it is not saved".to_owned();
    if let Some(Verdict::Hidden(rule)) = verdicts.first() {
        let system = if scope.system { " --system" } else { "" };
        let app =
            scope.app.as_ref().map(|name| format!(" --app {}", quote(name))).unwrap_or_default();
        message += &format!(
            "; {} wins over a pin. First run: clsteer show{system}{app} {}",
            cite("hide", rule),
            quote(texts(saved).join(","))
        );
    }
    Err(Failure::new(message))
}

pub fn texts(selectors: &[Selector]) -> Vec<String> {
    selectors.iter().map(Selector::to_string).collect()
}

/// The selector to save for a match by name, which stands for the whole GPU under every driver.
fn selector_for_gpu(key: Key, properties: &Properties, resolved: &Resolved) -> Result<Selector> {
    match properties.address.map(Selector::at) {
        Some(by_slot) if key == Key::Only => {
            Ok(prefer_card_identity(by_slot, properties, resolved))
        }
        Some(by_slot) => Ok(by_slot),
        None => stable_selector::for_model(properties.model.as_deref().unwrap_or_default())
            .ok_or_else(|| {
                Failure::new("that model's name is too long for a selector; give its #")
            }),
    }
}

/// The selectors to save for one of the command line. An index holds in one environment only, so it
/// is replaced by what it names.
fn stable_selectors(key: Key, selector: &Selector, resolved: &Resolved) -> Result<Vec<Selector>> {
    let shown = quoted(&selector.to_string());
    let mut matching = resolved.numbered();
    matching.retain(|properties| selector.matches(properties));
    let Some(index) = selector.index() else {
        if matching.is_empty() {
            output::warn(format!("{shown} matches no device now"));
        }
        return Ok(vec![selector.clone()]);
    };
    let [properties] = matching[..] else {
        return Err(Failure::new(if index >= MIN_MODEL_NUMBER {
            format!("there is no device #{index}, and no model here is named like {shown}")
        } else {
            format!("there is no device {shown}; separate several with commas, as in 0,1")
        }));
    };
    let ambiguous = || {
        Failure::new(format!(
            "cannot save {shown}: no stable selector tells it from an identical device"
        ))
    };
    // `show` must save what `hide` does, to take it out of that list again.
    let is_for_whole_gpu = key != Key::Only && resolved.rules.steers_other_apis();
    let stable =
        resolved.without_index(if is_for_whole_gpu { Key::Hide } else { Key::Only }, selector);
    let stable = stable.ok_or_else(ambiguous)?;
    if key == Key::Only {
        return Ok(stable
            .into_iter()
            .map(|by_slot| prefer_card_identity(by_slot, properties, resolved))
            .collect());
    }
    Ok(stable)
}

/// A selector that still matches after the card moves to another slot, if that picks the same
/// devices. Otherwise `by_slot`.
fn prefer_card_identity(
    by_slot: Selector,
    properties: &Properties,
    resolved: &Resolved,
) -> Selector {
    let gpus = &resolved.view.gpus;
    let Some(gpu) = gpus.iter().find(|gpu| Some(gpu.address) == properties.address) else {
        return by_slot;
    };
    let by_card = stable_selector::following(&by_slot, gpu, gpus);
    let agree = |other: &&Properties| by_card.matches(other) == by_slot.matches(other);
    if resolved.numbered().iter().all(agree) { by_card } else { by_slot }
}

/// Reads an item as a selector, or else as words of a model's name.
fn interpret<'l>(item: &str, resolved: &'l Resolved) -> Result<Meaning<'l>> {
    let selector: std::result::Result<Selector, ParseError> = item.parse();
    let may_be_model = match &selector {
        Ok(selector) => selector
            .index()
            .is_some_and(|index| index >= MIN_MODEL_NUMBER.max(resolved.numbered().len())),
        Err(_) => true,
    };
    let found = if may_be_model { matching_models(item, resolved) } else { Vec::new() };
    let models: BTreeSet<&str> =
        found.iter().filter_map(|properties| properties.model.as_deref()).collect();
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

/// The devices whose model matches best. Whole words rank before parts, and then GPUs before other
/// devices. So `7900 xt` leaves out an XTX beside an XT, and `780` a Ryzen 7 7800X3D beside a 780M.
fn matching_models<'l>(item: &str, resolved: &'l Resolved) -> Vec<&'l Properties> {
    let wanted = words(item);
    // With such a character it is a mistyped selector, and no name.
    let is_plain =
        !item.contains(['=', '<', '>', '*', '?', '!', ':', '.']) && !item.starts_with('-');
    if wanted.is_empty() || !is_plain {
        return Vec::new();
    }
    let gpus = resolved.gpus.iter().map(|listed| &listed.properties);
    let is_other = |properties: &&Properties| {
        resolved.gpus.iter().all(|gpu| gpu.properties.address != properties.address)
    };
    let others = resolved.view.devices.iter().map(|device| &device.properties).filter(is_other);
    let rank = |properties: &Properties| {
        let own = words(properties.model.as_deref()?);
        let is_whole = wanted.iter().all(|word| own.contains(word));
        let joined = own.concat();
        let is_part = wanted.iter().all(|word| joined.contains(word));
        is_part.then_some((is_whole, properties.kind.is_gpu()))
    };
    let all: Vec<&Properties> = gpus.chain(others).collect();
    let best = all.iter().filter_map(|properties| rank(properties)).max();
    all.into_iter().filter(|properties| best.is_some() && rank(properties) == best).collect()
}

fn words(text: &str) -> Vec<String> {
    let words = text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.map(str::to_lowercase).collect()
}
