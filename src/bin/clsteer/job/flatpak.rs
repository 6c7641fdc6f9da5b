//! Recognises a Flatpak, and lets our library into its sandbox.

use std::ffi::OsString;
use std::path::Path;

use clsteer::host::{Changes, Variables};
use clsteer::plan::vulkan;

use super::private_copy::PrivateCopy;
use crate::failure::Result;
use crate::flatpak::{Installations, extension};
use crate::render::output;
use crate::system::program;
use crate::system::vulkan_manifest::IN_CONFIG_DIRECTORY;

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

/// Adds the options that let the app read our files. Other commands stay as they are, as only they
/// know what their words mean. `changes` are those to the app's variables.
pub fn admitting_library(
    command: &[OsString],
    changes: &Changes,
    variables: &Variables,
) -> Result<Vec<OsString>> {
    let mut command = command.to_vec();
    if let Some(position) = place_for_options(&command) {
        let library = PrivateCopy::new(variables)?.library();
        let mut options = vec![option("--filesystem=", &library, ":ro")];
        if variables.with(changes).has(vulkan::ENABLE) {
            let directory = PrivateCopy::with_manifest(variables)?.config_directory();
            let manifest = directory.join(IN_CONFIG_DIRECTORY);
            options.push(option("--filesystem=", &manifest, ":ro"));
            // Flatpak replaces XDG_CONFIG_DIRS, and an app may have its own.
            options.push(option("--env=VK_ADD_IMPLICIT_LAYER_PATH=", &manifest, ""));
        }
        command.splice(position..position, options);
    }
    Ok(command)
}

fn option(start: &str, path: &Path, end: &str) -> OsString {
    [start.as_ref(), path.as_os_str(), end.as_ref()].into_iter().collect()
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
