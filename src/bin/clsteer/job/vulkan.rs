//! The variables that make a program's Vulkan loader find our layer.

use std::env::join_paths;

use clsteer::host::{Changes, Variables};

use super::private_copy::PrivateCopy;
use crate::failure::{Failure, Result};
use crate::system::embedded;
use crate::system::vulkan_manifest::{self, IN_CONFIG_DIRECTORY};

const CONFIG_DIRECTORIES: &str = "XDG_CONFIG_DIRS";
const DEFAULT_DIRECTORY: &str = "/etc/xdg";
/// While this is set, a recent loader looks nowhere else.
const LAYER_PATH: &str = "VK_IMPLICIT_LAYER_PATH";

pub fn finding_layer(inherited: &Variables) -> Result<Changes> {
    let mut changes = Changes::default();
    let mut layers = inherited.paths(LAYER_PATH);
    // Another build may not know our variables.
    let is_installed =
        vulkan_manifest::installed_library().is_some_and(|found| embedded::is_library(&found));
    if is_installed && layers.is_empty() {
        return Ok(changes);
    }
    let ours = PrivateCopy::with_manifest(inherited)?.config_directory();
    if !layers.is_empty() {
        layers.retain(|other| !other.ends_with(IN_CONFIG_DIRECTORY));
        layers.insert(0, ours.join(IN_CONFIG_DIRECTORY));
        changes.set(LAYER_PATH, join_paths(layers).map_err(Failure::new)?);
    }
    let mut directories = inherited.paths(CONFIG_DIRECTORIES);
    directories.retain(|other| !PrivateCopy::is_config_directory(other));
    if directories.is_empty() {
        directories.push(DEFAULT_DIRECTORY.into());
    }
    directories.push(ours);
    changes.set(CONFIG_DIRECTORIES, join_paths(directories).map_err(Failure::new)?);
    Ok(changes)
}
