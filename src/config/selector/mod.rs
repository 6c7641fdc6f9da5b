//! The selector language of `docs/configuration.md`.

mod lasting;
mod matching;
mod parse;
mod pattern;
mod terms;
mod words;

pub use lasting::lasting_selector;
pub use matching::Doubt;
pub use pattern::DriverPattern;
pub use terms::Selector;
pub use words::split_list;
