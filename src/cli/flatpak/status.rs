//! The state of the extension and of the apps that matter, for `doctor` to check.

use crate::sys::Env;
use serde::{Deserialize, Serialize};

use super::apps::{FlatpakApp, Installations, Obstacle};
use super::extension;
use crate::cli::edit::apps::AppBlock;
use crate::cli::sys::users::Invoker;

/// The `[setup.flatpak]` of a machine file, so a stored name must never change.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct FlatpakStatus {
    pub has_extension: bool,
    pub has_stale_rules: bool,
    /// The path of another extension of the same name.
    #[serde(rename = "rival")]
    pub conflicting_extension: Option<String>,
    /// The unsteered apps that are known, or that an `[[app]]` block names. A report lists no other.
    #[serde(rename = "unreached", skip_serializing_if = "Vec::is_empty")]
    pub unsteered: Vec<UnsteeredApp>,
    /// The ids of the known apps that have no OpenCL driver in their sandbox.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub without_driver: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct UnsteeredApp {
    pub id: String,
    pub has_block: bool,
    #[serde(rename = "gap")]
    pub obstacle: Obstacle,
}

impl FlatpakStatus {
    /// `None` if there is neither our extension nor an app that matters.
    pub fn examine(env: &Env, invoker: &Invoker) -> Option<Self> {
        let (flatpak, blocks) = (Installations::new(None, Some(invoker)), AppBlock::all(env));
        let unsteered = |app: FlatpakApp| {
            let has_block = blocks.iter().any(|block| block.app.spells_out(&app.id));
            let matters = has_block || app.is_known_to_use_opencl();
            let obstacle = matters.then(|| app.obstacle(&flatpak))??;
            Some(UnsteeredApp { id: app.id, has_block, obstacle })
        };
        let apps = FlatpakApp::all(&flatpak);
        let lacking = apps.iter().filter(|app| app.lacks_opencl_driver(&flatpak));
        let without_driver = lacking.map(|app| app.id.clone()).collect();
        let unsteered: Vec<_> = apps.into_iter().filter_map(unsteered).collect();
        let has_extension = extension::is_installed(&flatpak);
        (has_extension || !unsteered.is_empty()).then(|| Self {
            has_extension,
            has_stale_rules: extension::has_stale_rules(&flatpak),
            conflicting_extension: extension::conflicting(&flatpak)
                .map(|path| path.display().to_string()),
            unsteered,
            without_driver,
        })
    }
}
