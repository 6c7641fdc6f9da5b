//! `clsteer run -- flatpak run APP`: recognises the command, and lets our files into the sandbox.

use std::ffi::OsString;
use std::path::Path;

use crate::policy::graphics;
use crate::sys::{Env, EnvDiff};

use super::extracted_library::ExtractedLibrary;
use crate::cli::error::Result;
use crate::cli::sys::embedded::IN_CONFIG_DIRECTORY;
use crate::cli::sys::{output, process};

pub fn is_installed() -> bool {
    which::which("flatpak").is_ok()
}

/// Whether the command starts a Flatpak app: directly, behind a wrapper such as `nice`, or through
/// the script that Flatpak exports for the app.
pub fn starts_app(command: &[OsString]) -> bool {
    let runs = |pair: &[OsString]| Path::new(&pair[0]).ends_with("flatpak") && pair[1] == "run";
    options_position(command).is_some()
        || process::executable(&command[0]).with_file_name("").ends_with("flatpak/exports/bin")
        || command.windows(2).any(runs)
}

/// Adds the options that let the app read our files to a direct `flatpak run`. Other commands stay
/// as they are, as only they know what their arguments mean. `diff` is the app's.
pub fn with_sandbox_options(
    command: &[OsString],
    diff: &EnvDiff,
    env: &Env,
) -> Result<Vec<OsString>> {
    let mut command = command.to_vec();
    if let Some(position) = options_position(&command) {
        let library = ExtractedLibrary::new(env)?.library();
        let mut options = vec![option("--filesystem=", &library, ":ro")];
        if env.with(diff).has(graphics::ENABLE_LAYER) {
            let directory = ExtractedLibrary::with_manifest(env)?.config_directory();
            let manifest = directory.join(IN_CONFIG_DIRECTORY);
            options.push(option("--filesystem=", &manifest, ":ro"));
            // Flatpak replaces XDG_CONFIG_DIRS, and an app may have its own.
            options.push(option("--env=VK_ADD_IMPLICIT_LAYER_PATH=", &manifest, ""));
        }
        command.splice(position..position, options);
    }
    Ok(command)
}

/// Warns if an app is started indirectly, so that only our Flatpak extension could bring a pin into
/// its sandbox, and that is not installed.
pub fn warn_if_pin_is_lost(command: &[OsString], has_extension: impl FnOnce() -> bool) {
    if starts_app(command) && options_position(command).is_none() && !has_extension() {
        output::warn(
            "the pin may not apply in this Flatpak's sandbox; use `clsteer run -- flatpak run APP`, \
             or `clsteer install --flatpak`",
        );
    }
}

/// The position after the `run` of `flatpak [OPTION...] run`.
fn options_position(command: &[OsString]) -> Option<usize> {
    let is_option = |word: &&OsString| word.as_encoded_bytes().starts_with(b"-");
    let position = 1 + command[1..].iter().take_while(is_option).count();
    let runs = Path::new(&command[0]).ends_with("flatpak") && command.get(position)? == "run";
    runs.then_some(position + 1)
}

fn option(start: &str, path: &Path, end: &str) -> OsString {
    [start.as_ref(), path.as_os_str(), end.as_ref()].into_iter().collect()
}
