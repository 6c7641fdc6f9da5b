//! Turns the selectors of a command line into stable ones, which a config file can hold.
//!
//! A command line may also give an index, or words of a model's name, such as `7900` or `xtx`.

use crate::config::error::cite;
use crate::config::selector::split_list;
use crate::config::{AssumeTrue, Key, Properties, Selector};
use crate::policy::Verdict;
use crate::sys::text::quoted;

use crate::cli::args::Scope;
use crate::cli::error::{Failure, Result};
use crate::cli::probe::model_words::{self, MIN_MODEL_NUMBER, Meaning, interpret};
use crate::cli::probe::resolved::Resolved;
use crate::cli::probe::stable_selector;
use crate::cli::sys::output::{self, quote};

/// The selectors for a command line's list. A pin that would leave no device is refused.
pub fn to_save(key: Key, list: &str, scope: &Scope, resolved: &Resolved) -> Result<Vec<Selector>> {
    let mut saved = Vec::new();
    for item in split_list(list) {
        let forms = match interpret(item, resolved).map_err(Failure::usage)? {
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
    let by_slot = model_words::selector_for(properties).map_err(Failure::new)?;
    Ok(prefer_card_identity(key, by_slot, properties, resolved))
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
    let by_card = |by_slot| prefer_card_identity(key, by_slot, properties, resolved);
    Ok(stable.into_iter().map(by_card).collect())
}

/// A selector that still matches after the card moves to another slot, if that picks the same
/// devices. Otherwise `by_slot`.
fn prefer_card_identity(
    key: Key,
    by_slot: Selector,
    properties: &Properties,
    resolved: &Resolved,
) -> Selector {
    let (gpus, rules, all) = (&resolved.view.gpus, &resolved.rules, resolved.numbered());
    let Some(gpu) = gpus.iter().find(|gpu| Some(gpu.address) == properties.address) else {
        return by_slot;
    };
    // `hide` and `show` take an item out of each other's list only if they spell it alike.
    let opposite = match key {
        Key::Hide => rules.show.as_deref().unwrap_or_default(),
        Key::Show => &rules.hide,
        _ => &[],
    };
    let opposite = opposite.iter().map(|rule| rule.value.clone());
    let mut forms: Vec<Selector> =
        opposite.filter(|other| stable_selector::split_address(other).is_some()).collect();
    let by_card = stable_selector::following(&by_slot, gpu, gpus);
    if key != Key::Only {
        forms.extend(stable_selector::by_pci_id_alone(&by_card, gpu, gpus));
    }
    let picks_the_same =
        |form: &Selector| all.iter().all(|other| form.matches(other) == by_slot.matches(other));
    forms.into_iter().chain([by_card]).find(picks_the_same).unwrap_or(by_slot)
}
