//! Whether an `[[app]]` block reaches the Flatpak that it is for.

use std::path::Path;

use clsteer::config::{app_matches, user_file};
use clsteer::host::Variables;

use crate::arguments::Scope;
use crate::failure::{Failure, Result};
use crate::flatpak::{App, Gap, Installations};
use crate::render::output;

/// Whether `--app` names a Flatpak. It fails if that is by its id, and the rule does not reach it.
pub fn check_reach(edited: &Path, scope: &Scope, variables: &Variables) -> Result<bool> {
    let Some(name) = &scope.app else { return Ok(false) };
    let flatpak = Installations::new(None, variables);
    let mut apps = App::all(&flatpak);
    apps.retain(|app| app_matches(name, &app.id) || app_matches(name, &app.command));
    for app in &apps {
        let matters = |gap: &Gap| !(scope.system && *gap == Gap::NoUsersRules);
        let Some(gap) = app.gap(&flatpak).filter(matters) else { continue };
        let advice =
            gap.fix(&app.id).map(|command| format!("; run `{command}`")).unwrap_or_default();
        let trouble = format!("the rule does not reach the Flatpak {}: {gap}{advice}", app.id);
        if name.eq_ignore_ascii_case(&app.id) {
            return Err(Failure::new(trouble));
        }
        output::warn(trouble);
    }
    if !apps.is_empty() && !scope.system && !is_in_shared_directory(edited, variables) {
        output::warn(format!(
            "Flatpaks are given only the files in ~/.config/clsteer, and {} is or leads elsewhere",
            edited.display()
        ));
    }
    Ok(!apps.is_empty())
}

/// A link into a repository of dotfiles leads nowhere in a sandbox.
fn is_in_shared_directory(edited: &Path, variables: &Variables) -> bool {
    let shared = user_file(variables).and_then(|file| file.parent()?.canonicalize().ok());
    edited.canonicalize().is_ok_and(|real| shared.is_some_and(|shared| real.starts_with(shared)))
}
