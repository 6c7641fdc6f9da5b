//! Our own TOML files, each of which states its `version`.

use std::path::Path;

use clsteer::host::text::shortened;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::failure::{Failure, Result};

/// Read first, as a later version may have another shape.
#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

/// Whether the text states a version that only a later release knows.
pub fn is_later(text: &str, newest: u32) -> bool {
    toml::from_str(text).is_ok_and(|Versioned { version }| version > newest)
}

/// Takes every version up to `newest`. The error has the line, and is short.
pub fn parse<T: DeserializeOwned>(path: &Path, text: &str, newest: u32) -> Result<T> {
    let mistake = |error: toml::de::Error| {
        let offset = error.span().map_or(0, |span| span.start);
        let line = text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
        Failure::usage(format!("{}:{line}: {}", path.display(), shortened(error.message(), 120)))
    };
    let Versioned { version } = toml::from_str(text).map_err(mistake)?;
    if !(1..=newest).contains(&version) {
        return Err(Failure::usage(format!(
            "{} is of version {version}, and this clsteer knows only {newest}; upgrade clsteer",
            path.display()
        )));
    }
    toml::from_str(text).map_err(mistake)
}
