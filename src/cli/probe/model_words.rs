//! Reads the words of a model's name, such as `7900` or `xtx`, which a command line may give in
//! place of a selector.

use std::collections::BTreeSet;

use crate::config::{ParseError, Properties, Selector};
use crate::gpu::{Gpu, Kind, PciAddress, Vendor, addresses};
use crate::sys::text::quoted;

use super::resolved::Resolved;
use super::stable_selector;

/// The smallest number that is tried as part of a model's name. A smaller one is more likely a
/// wrong index.
pub const MIN_MODEL_NUMBER: usize = 100;

/// What one item of the command line's list stands for.
pub enum Meaning<'l> {
    Selector(Selector),
    /// The devices whose name it matches, which are all of one model.
    Models(Vec<&'l Properties>),
}

/// Whether an item may be words, on a machine with this many numbered devices.
pub fn may_be_words(item: &str, numbered: usize) -> bool {
    // With such a character it is a mistyped selector, and no name.
    let is_plain =
        !item.contains(['=', '<', '>', '*', '?', '!', ':', '.']) && !item.starts_with('-');
    let is_no_index = |index| index >= MIN_MODEL_NUMBER.max(numbered);
    is_plain
        && !words(item).is_empty()
        && item.parse().map_or(true, |selector: Selector| selector.index().is_some_and(is_no_index))
}

/// Reads an item as a selector, or else as words of a model's name.
pub fn interpret<'l>(item: &str, resolved: &'l Resolved) -> Result<Meaning<'l>, ParseError> {
    let found = find(item, resolved)?;
    if found.is_empty() { item.parse().map(Meaning::Selector) } else { Ok(Meaning::Models(found)) }
}

/// The devices that an item names as words. Fails if they are of several models.
pub fn find<'l>(item: &str, resolved: &'l Resolved) -> Result<Vec<&'l Properties>, ParseError> {
    if !may_be_words(item, resolved.numbered().len()) {
        return Ok(Vec::new());
    }
    let found = matching_models(item, resolved);
    let models: BTreeSet<&str> =
        found.iter().filter_map(|properties| properties.model.as_deref()).collect();
    if models.len() <= 1 {
        return Ok(found);
    }
    let vendor = Vendor::named(&item.to_lowercase());
    let all = vendor.map(|vendor| format!(", or `vendor={}` for all", vendor.name()));
    Err(ParseError::new(format!(
        "{} is part of several models' names: {}; add a word, or give a #{}",
        quoted(item),
        Vec::from_iter(models).join(", "),
        all.unwrap_or_default()
    )))
}

/// The GPUs that [`find`] would give, if no driver's name for a device could change that: each card
/// has a name, and whole words match just one model.
pub fn find_by_kernel(item: &str, gpus: &[Gpu]) -> Option<Vec<PciAddress>> {
    let (wanted, mut found) = (words(item), Vec::new());
    for gpu in gpus.iter().filter(|gpu| gpu.has_compute_vendor()) {
        if gpu.model.is_none() && gpu.kind != Kind::Integrated {
            return None;
        }
        let own = words(gpu.model.as_deref().unwrap_or_default());
        found.extend(wanted.iter().all(|word| own.contains(word)).then_some(gpu));
    }
    let model = found.first()?.model.as_ref()?;
    // `pci.ids` joins the boards of one chip by slashes, and the GPU may be any of them.
    let has_words = |board: &str| wanted.iter().all(|word| board.to_lowercase().contains(word));
    let board = |gpu: &Gpu| (gpu.pci_id, gpu.revision, gpu.compute_units);
    let is_same_board = |gpu: &&Gpu| board(gpu) == board(found[0]);
    let is_one_model = match model.contains('/') {
        true => found.iter().all(is_same_board) && model.split('/').all(has_words),
        false => found.iter().all(|gpu| gpu.model.as_ref() == Some(model)),
    };
    (is_one_model && may_be_words(item, gpus.len())).then(|| addresses(&found))
}

/// The selector for a match by name, which stands for the whole GPU under every driver.
pub fn selector_for(properties: &Properties) -> Result<Selector, ParseError> {
    let by_model = || stable_selector::for_model(properties.model.as_deref().unwrap_or_default());
    (properties.address.map(Selector::at).or_else(by_model))
        .ok_or_else(|| ParseError::new("that model's name is too long for a selector; give its #"))
}

/// The devices whose model matches best. Whole words rank before parts, and then GPUs before other
/// devices. So `7900 xt` leaves out an XTX beside an XT, and `780` a Ryzen 7 7800X3D beside a 780M.
fn matching_models<'l>(item: &str, resolved: &'l Resolved) -> Vec<&'l Properties> {
    let wanted = words(item);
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
