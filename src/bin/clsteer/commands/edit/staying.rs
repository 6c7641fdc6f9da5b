//! The rules that an edit leaves in force, although the user may take them for gone.

use std::path::Path;

use clsteer::config::{Key, Origin, Rule, Rules, SYSTEM_FILE, Source, cite, user_file};
use clsteer::host::{Program, Variables};

use crate::edit::app_blocks::AppBlock;
use crate::render::output;
use crate::system::{shell, users};

/// The first rule of `hide`, `show` or `only` that comes from such a place.
fn first_from(rules: &Rules, is_wanted: impl Fn(&Origin) -> bool) -> Option<(String, Rule)> {
    let (key, rule) = rules.selectors().into_iter().find(|(key, rule)| {
        matches!(key, Key::Hide | Key::Show | Key::Only) && is_wanted(&rule.origin)
    })?;
    Some((cite(key.name(), &rule), rule))
}

/// After `reset`. `rules` are the new ones.
pub fn mention_other_sources(rules: &Rules) {
    if let Some((cited, rule)) = first_from(rules, |_| true) {
        let is_systems = is_in(&rule.origin, Path::new(SYSTEM_FILE));
        let advice = if is_systems { "; `sudo clsteer reset --system` removes it" } else { "" };
        output::tell(format!("{cited} stays{advice}"));
    }
}

/// Under sudo we do not read the caller's file, which outranks the system's.
pub fn mention_callers_rules(variables: &Variables) {
    let callers = users::only_home(&users::callers_variables(variables));
    let (Some(_), Some(own)) = (users::sudoer(variables), user_file(&callers)) else { return };
    let rules = Rules::load(Source::default(), &callers, Program::default);
    if let Some((cited, _)) = first_from(&rules, |origin| is_in(origin, &own)) {
        output::tell(format!("your own {cited} stays; `clsteer reset` without sudo removes it"));
    }
}

fn is_in(origin: &Origin, file: &Path) -> bool {
    matches!(origin, Origin::Line(path, _) if **path == *file)
}

/// After a plain `reset` they would look undone.
pub fn mention_app_rules(path: &Path) {
    let mut blocks = AppBlock::all_in(path);
    blocks.retain(|AppBlock { app, .. }| {
        app.source.only.is_some() || app.source.show.is_some() || !app.source.hide.is_empty()
    });
    let Some(first) = blocks.first() else { return };
    let command = format!("clsteer reset --app {}", shell::quote(&first.name));
    output::tell(match blocks.len() {
        1 => format!("a program's own rules stay; undo them with: {command}"),
        count => format!("{count} programs' own rules stay; undo one's with: {command}"),
    });
}
