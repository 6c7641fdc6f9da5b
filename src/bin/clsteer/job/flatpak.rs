//! Recognises a Flatpak, and lets our library into its sandbox.

use std::ffi::OsString;
use std::path::Path;

use clsteer::host::Variables;

use super::private_copy::PrivateCopy;
use crate::failure::Result;
use crate::flatpak::{Installations, extension};
use crate::render::output;
use crate::system::program;

/// Also behind a wrapper such as `nice`, and through the script that Flatpak exports for an app.
pub fn is_started_by(command: &[OsString]) -> bool {
    let runs = |pair: &[OsString]| Path::new(&pair[0]).ends_with("flatpak") && pair[1] == "run";
    place_for_options(command).is_some()
        || program::executable(&command[0]).with_file_name("").ends_with("flatpak/exports/bin")
        || command.windows(2).any(runs)
}

pub fn is_installed() -> bool {
    which::which("flatpak").is_ok()
}

/// Adds the option that lets the app read our one file. Other commands stay as they are, as only
/// they know what their words mean.
pub fn admitting_library(command: &[OsString], variables: &Variables) -> Result<Vec<OsString>> {
    let mut command = command.to_vec();
    if let Some(position) = place_for_options(&command) {
        let library = PrivateCopy::new(variables)?.library();
        let parts = ["--filesystem=".as_ref(), library.as_os_str(), ":ro".as_ref()];
        command.insert(position, parts.into_iter().collect());
    }
    Ok(command)
}

pub fn warn_unless_admitted(command: &[OsString], variables: &Variables) {
    let has_own_library = extension::is_there(&Installations::new(None, variables));
    if place_for_options(command).is_none() && !has_own_library {
        output::warn(
            "this Flatpak's sandbox may keep the pin out; use `clsteer run -- flatpak run APP`, or \
             `clsteer install --flatpak`",
        );
    }
}

/// After the `run` of `flatpak [OPTION...] run`.
fn place_for_options(command: &[OsString]) -> Option<usize> {
    let is_option = |word: &&OsString| word.as_encoded_bytes().starts_with(b"-");
    let position = 1 + command[1..].iter().take_while(is_option).count();
    let runs = Path::new(&command[0]).ends_with("flatpak") && command.get(position)? == "run";
    runs.then_some(position + 1)
}
