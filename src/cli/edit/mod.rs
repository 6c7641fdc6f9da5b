//! `clsteer hide`, `pin`, `show`, `override` and `reset`, which edit config files.
//!
//! Each command writes one file and returns an [`Edited`]. The caller passes that on to whatever
//! keeps a copy of the rules, and then has [`report::effect`] say what the new rules do.

pub mod apps;
pub mod document;
pub mod file;
pub mod overrides;
pub mod report;
mod selectors;

use std::path::{Path, PathBuf};

use crate::config::{Key, Rules, Selector, load};

use crate::cli::args::{OverrideArguments, RuleArguments, Scope, parse_apis};
use crate::cli::context::Context;
use crate::cli::error::{Failure, Result};
use crate::cli::list;
use crate::cli::probe::resolved::Resolved;
use crate::cli::probe::scan::Scan;
use crate::cli::sys::output;
use crate::cli::sys::users::{self, Invoker};
use document::{Change, Edit, TargetApp};

/// What a command has done to a config file.
pub struct Edited {
    pub path: PathBuf,
    /// Whom the edit is for, with sudo taken into account.
    pub scope: Scope,
    action: Action,
}

/// The command, with what its report needs. A scan is from before the edit.
enum Action {
    Save { key: Key, selectors: Vec<Selector>, scan: Scan, has_changed_file: bool },
    Reset { scan: Scan },
    ResetAll,
}

impl Edited {
    /// Whether a rule was saved, and not removed.
    pub fn adds_rule(&self) -> bool {
        matches!(self.action, Action::Save { .. })
    }

    /// Whether a saved rule may change the GPUs that some program gets. A change to the system's
    /// file always may, as the invoker's own rules can mask its effect.
    pub fn may_change_gpus(&self, old: &Rules, new: &Rules) -> bool {
        let Action::Save { scan, has_changed_file: true, .. } = &self.action else { return false };
        let gpus = |rules| {
            let Resolved { view, plan, .. } = Resolved::new(scan, rules);
            (Vec::from_iter(view.visible().map(|device| device.index)), plan.visible)
        };
        self.scope.system || gpus(old) != gpus(new)
    }
}

/// `clsteer hide`, `pin` and `show`, whose `key` is `hide`, `only` or `show`.
pub fn save(context: &Context, key: Key, arguments: &RuleArguments) -> Result<Edited> {
    let RuleArguments { selector, scope, apis } = arguments;
    let scope = effective_scope(scope, &context.invoker);
    let apis = parse_apis(&apis.values())?;
    let path = file::file_to_edit(scope.system, &context.env)?;
    let scan = Scan::current(context)?;
    let rules = context.rules.with_apis(apis.clone().or(context.rules.apis.clone()));
    let before = Resolved::new(&scan, &rules);
    let selectors = selectors::to_save(key, &selector.join(" "), &scope, &before)
        .map_err(|failure| list::before_failing(&before, failure))?;

    let items = selectors::texts(&selectors);
    let change = if key == Key::Only { Change::Replace(key) } else { Change::Add(key) };
    let has_changed_file =
        rewrite(&path, &Edit { change, items: &items, apis: apis.as_ref() }, &scope)?;
    Ok(Edited { path, scope, action: Action::Save { key, selectors, scan, has_changed_file } })
}

/// `clsteer override`
pub fn save_override(context: &Context, arguments: &OverrideArguments) -> Result<Edited> {
    let target = arguments.isa.to_lowercase().parse().map_err(Failure::usage)?;
    let (key, scope) = (Key::Override, effective_scope(&arguments.scope, &context.invoker));
    let (path, scan) = (file::file_to_edit(scope.system, &context.env)?, Scan::current(context)?);
    let before = Resolved::new(&scan, &context.rules);
    let selectors = selectors::to_save(key, &arguments.selector.join(" "), &scope, &before)
        .map_err(|failure| list::before_failing(&before, failure))?;
    let new = overrides::to_save(&selectors, target, &scan.machine)?;

    let items = overrides::before_present(&new, &overrides::stored_rules(&scope, &context.env));
    let has_changed_file =
        rewrite(&path, &Edit { change: Change::Add(key), items: &items, apis: None }, &scope)?;
    Ok(Edited { path, scope, action: Action::Save { key, selectors, scan, has_changed_file } })
}

/// `clsteer reset`, which removes the rules of `hide`, `pin`, `show` and `override`.
pub fn reset(context: &Context, scope: &Scope) -> Result<Edited> {
    let scope = effective_scope(scope, &context.invoker);
    let (path, scan) = (file::file_to_edit(scope.system, &context.env)?, Scan::current(context)?);
    rewrite(&path, &Edit { change: Change::Reset, items: &[], apis: None }, &scope)?;
    Ok(Edited { path, scope, action: Action::Reset { scan } })
}

/// `clsteer reset --all`, which empties the file. It starts no driver, so it works whatever the
/// rules have done.
pub fn reset_all(context: &Context, scope: &Scope) -> Result<Edited> {
    let env = &context.env;
    let scope = effective_scope(scope, &context.invoker);
    let mut path = file::file_to_edit(scope.system, env)?;
    // This must undo `doctor --fix`, with which root edits the system's file even without sudo.
    if users::own_id() == 0 && env.path("CLSTEER_CONFIG").is_none() && !path.exists() {
        path = load::SYSTEM_FILE.into();
    }
    output::print_line(match file::clear(&path)? {
        Some(copy) => format!("Emptied {}; a copy is in {}", path.display(), copy.display()),
        None => format!("Nothing to change in {}", path.display()),
    })?;
    Ok(Edited { path, scope, action: Action::ResetAll })
}

/// Adds `--system` under sudo, as root's own file would reach none of the caller's programs. Root
/// who has logged in as such keeps that file.
fn effective_scope(scope: &Scope, invoker: &Invoker) -> Scope {
    let is_for_all = invoker.is_under_sudo() && invoker.env.path("CLSTEER_CONFIG").is_none();
    Scope { system: scope.system || is_for_all, app: scope.app.clone() }
}

/// Applies the edit to the file, prints the diff, and returns whether there is any.
fn rewrite(path: &Path, edit: &Edit, scope: &Scope) -> Result<bool> {
    let app = scope.app.as_deref().map(TargetApp::named);
    let diff = file::rewrite(path, |text| document::apply(text, edit, app.as_ref()))?;
    let outcome = if diff.is_empty() { "Nothing to change in" } else { "Changed" };
    output::print_line(format!("{outcome} {}", path.display()))?;
    diff.iter().try_for_each(|line| output::print_line(format!("  {line}")))?;
    Ok(!diff.is_empty())
}
