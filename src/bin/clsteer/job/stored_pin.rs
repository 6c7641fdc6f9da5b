//! Hands a file's pin to a program that may be unable to read that file.

use std::ffi::OsString;

use clsteer::config::{Origin, Rules};
use clsteer::host::Changes;

use super::flatpak;
use crate::system::{files, users};

/// A Flatpak has its own config directory, and root's program may drop its privileges. Elsewhere
/// the variable would needlessly outrank later edits, and the blocks of the program's children.
pub fn for_program(command: &[OsString], rules: &Rules) -> Changes {
    let mut changes = Changes::default();
    let Some(Origin::Line(file, _)) = rules.only.as_ref().map(|only| &only.origin) else {
        return changes;
    };
    if flatpak::is_started_by(command) || (users::own_id() == 0 && !files::is_open_to_all(file)) {
        let selectors = rules.pinned().iter().map(|rule| rule.value.to_string());
        changes.set("CLSTEER_ONLY", selectors.collect::<Vec<_>>().join(","));
    }
    changes
}
