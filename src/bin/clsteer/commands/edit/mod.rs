//! `clsteer hide`, `clsteer pin`, `clsteer show` and `clsteer reset`

mod flatpaks;
mod lasting;
mod models;
mod other_apis;
mod services;
mod staying;

use std::path::Path;

use clsteer::config::{self, Doubt, Key, Rules, Selector};
use clsteer::host::Variables;
use clsteer::host::text::quoted;
use clsteer::plan::Verdict;

use crate::arguments::steering::parse_apis;
use crate::arguments::{RuleArguments, Scope};
use crate::context::Context;
use crate::edit::program_names::ProgramNames;
use crate::edit::{self, Change, Edit, TargetApp};
use crate::failure::{Failure, Result};
use crate::install::pass_on_edit;
use crate::render::{output, warnings};
use crate::survey::{ListedGpu, Listing, Survey};
use crate::system::users;

/// `key` is `hide`, `only` or `show`.
pub fn save(context: &Context, key: Key, arguments: &RuleArguments) -> Result {
    let RuleArguments { selector, scope, apis } = arguments;
    let scope = &under_sudo(scope, &context.variables);
    let apis = parse_apis(&apis.values())?;
    let path = edit::file_to_edit(scope.system, &context.variables)?;
    let survey = context.survey()?;
    let rules =
        Rules { apis: apis.clone().or(context.rules.apis.clone()), ..context.rules.clone() };
    let before = Listing::new(&survey, &rules);
    let selectors = lasting::to_save(key, &selector.join(" "), scope, &before)
        .map_err(|failure| warnings::before_failing(&before, failure))?;

    let items = lasting::texts(&selectors);
    let change = if key == Key::Only { Change::Replace(key) } else { Change::Add(key) };
    rewrite(
        &path,
        &Edit { change, items: &items, apis: apis.as_ref() },
        scope,
        &context.variables,
    )?;
    let is_for_a_flatpak = flatpaks::check_reach(&path, scope, &context.variables)?;
    let rules = report_effect(context, &survey, scope)?;
    let after = Listing::new(&survey, &rules);
    if key == Key::Only {
        name_pinned_gpus(&after)?;
        other_apis::report_cards_beyond_pin(&after)?;
    }
    services::say_how_to_reach(&path, scope.app.as_deref(), context)?;
    warn_if_overruled(key, &selectors, &after);
    if let (Some(name), false) = (&scope.app, is_for_a_flatpak) {
        warn_if_no_such_program(name, &context.variables);
    }
    Ok(())
}

pub fn reset(context: &Context, scope: &Scope) -> Result {
    let scope = &under_sudo(scope, &context.variables);
    let (path, survey) = (edit::file_to_edit(scope.system, &context.variables)?, context.survey()?);
    rewrite(
        &path,
        &Edit { change: Change::Reset, items: &[], apis: None },
        scope,
        &context.variables,
    )?;
    let rules = report_effect(context, &survey, scope)?;
    if scope.app.is_none() {
        staying::mention_other_sources(&rules);
        staying::mention_app_rules(&path);
    }
    Ok(())
}

/// It starts no driver, so it works whatever the rules have done.
pub fn reset_all(context: &Context, scope: &Scope) -> Result {
    let variables = &context.variables;
    let mut path = edit::file_to_edit(under_sudo(scope, variables).system, variables)?;
    // This must undo `doctor --fix`, with which root edits the system's file even without sudo.
    if users::own_id() == 0 && variables.path("CLSTEER_CONFIG").is_none() && !path.exists() {
        path = config::SYSTEM_FILE.into();
    }
    output::print_line(match edit::clear(&path)? {
        Some(copy) => format!("Emptied {}; a copy is in {}", path.display(), copy.display()),
        None => format!("Nothing to change in {}", path.display()),
    })?;
    pass_on_edit(&path, variables)?;
    let rules = context.read_rules();
    other_apis::report_when_they_obey(context, &rules)?;
    if let Some((key, rule)) = rules.selectors().first() {
        output::tell(format!("other rules stay, such as {}", config::cite(key.name(), rule)));
    }
    staying::mention_callers_rules(variables);
    Ok(())
}

/// Sudo means all users, as root's own file would reach none of the caller's programs. Root who has
/// logged in as such keeps that file.
fn under_sudo(scope: &Scope, variables: &Variables) -> Scope {
    let is_for_all =
        users::sudoer(variables).is_some() && variables.path("CLSTEER_CONFIG").is_none();
    Scope { system: scope.system || is_for_all, app: scope.app.clone() }
}

fn rewrite(path: &Path, edit: &Edit, scope: &Scope, variables: &Variables) -> Result {
    let app = scope.app.as_deref().map(TargetApp::named);
    let difference = edit::rewrite(path, |text| edit::apply(text, edit, app.as_ref()))?;
    let outcome = if difference.is_empty() { "Nothing to change in" } else { "Changed" };
    output::print_line(format!("{outcome} {}", path.display()))?;
    difference.iter().try_for_each(|line| output::print_line(format!("  {line}")))?;
    pass_on_edit(path, variables)
}

/// Names the devices that the edit has hidden or shown, and gives the new rules.
fn report_effect(context: &Context, survey: &Survey, scope: &Scope) -> Result<Rules> {
    let rules = context.read_rules();
    Failure::on_problems(&rules.problems)?;
    let (before, after) = (Listing::new(survey, &context.rules), Listing::new(survey, &rules));
    for (old, new) in before.view.devices.iter().zip(&after.view.devices) {
        let verdict = after.view.verdict(new);
        if before.view.verdict(old).is_visible() != verdict.is_visible() {
            output::print_line(format!("{} is now {verdict}", after.view.describe(new)))?;
        }
    }
    other_apis::report_when_they_obey(context, &rules)?;
    warnings::about(&after);
    if scope.system && context.variables.path("CLSTEER_CONFIG").is_some() {
        output::warn("CLSTEER_CONFIG is set, so programs started from here do not read that file");
    }
    if scope.system {
        edit::closed_to_other_users(&rules).iter().for_each(output::warn);
        staying::mention_callers_rules(&context.variables);
    }
    warnings::if_not_installed(&after);
    Ok(rules)
}

/// What is saved may be a UUID, which tells the user nothing.
fn name_pinned_gpus(Listing { gpus, plan, .. }: &Listing) -> Result {
    let pinned = gpus.iter().filter(|listed| plan.usable.contains(&listed.gpu.address));
    let name = |listed: &ListedGpu| {
        format!("{} at {}", listed.facts.model.as_deref().unwrap_or("the GPU"), listed.gpu.address)
    };
    let names: Vec<String> = pinned.map(name).collect();
    if names.is_empty() {
        Ok(())
    } else {
        output::print_line(format!("Pinned: {}", names.join(", ")))
    }
}

/// For the devices that another rule keeps as they were.
fn warn_if_overruled(key: Key, selectors: &[Selector], listing: &Listing) {
    for device in &listing.view.devices {
        let by_hide_and_show =
            Verdict::by_hide_and_show(&device.facts, Doubt::default(), listing.rules);
        let verdict = listing.view.verdict(device);
        let overruling = match key {
            Key::Hide if verdict.is_visible() => &by_hide_and_show,
            Key::Show if !verdict.is_visible() => verdict,
            _ => continue,
        };
        if selectors.iter().any(|selector| selector.matches(&device.facts)) {
            output::warn(format!("{} is still {overruling}", listing.view.describe(device)));
        }
    }
}

fn warn_if_no_such_program(name: &str, variables: &Variables) {
    let programs = ProgramNames::read(variables);
    if !programs.lacks(name) {
        return;
    }
    let mut warning = format!("there is no program {} on the PATH", quoted(name));
    if let Some(similar) = programs.similar_to(name) {
        warning += &format!("; did you mean {}?", quoted(&similar));
    }
    output::warn(warning);
}
