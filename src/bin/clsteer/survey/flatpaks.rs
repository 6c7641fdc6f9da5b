//! The Flatpaks that matter to `doctor`. This is the `[setup.flatpak]` of a machine file, so a field
//! may be added but never renamed.

use clsteer::host::Variables;
use serde::{Deserialize, Serialize};

use crate::edit::app_blocks::AppBlock;
use crate::flatpak::{App, Gap, Installations, extension};

/// The apps that are known to compute with OpenCL by default.
const KNOWN: [&str; 3] =
    ["org.darktable.Darktable", "edu.berkeley.BOINC", "com.blackmagic.Resolve"];

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Flatpaks {
    pub has_extension: bool,
    pub has_stale_rules: bool,
    /// Another extension of the same name.
    pub rival: Option<String>,
    /// Only apps that are known, or that an `[[app]]` block names. A report lists no other.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unreached: Vec<Unreached>,
}

#[derive(Serialize, Deserialize)]
pub struct Unreached {
    pub id: String,
    pub has_block: bool,
    pub gap: Gap,
}

impl Flatpaks {
    /// `None` if there is nothing to tell.
    pub fn examine(variables: &Variables) -> Option<Self> {
        let (flatpak, blocks) = (Installations::new(None, variables), AppBlock::all(variables));
        let unreached = |app: App| {
            let has_block = blocks.iter().any(|block| block.app.spells_out(&app.id));
            let matters = has_block || KNOWN.contains(&app.id.as_str());
            let gap = matters.then(|| app.gap(&flatpak))??;
            Some(Unreached { id: app.id, has_block, gap })
        };
        let unreached: Vec<_> = App::all(&flatpak).into_iter().filter_map(unreached).collect();
        let has_extension = extension::is_there(&flatpak);
        (has_extension || !unreached.is_empty()).then(|| Self {
            has_extension,
            has_stale_rules: extension::has_stale_rules(&flatpak),
            rival: extension::rival(&flatpak).map(|path| path.display().to_string()),
            unreached,
        })
    }
}
