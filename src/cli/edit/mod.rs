//! `clsteer hide`, `pin`, `show` and `reset`, which edit config files.

pub mod apps;
pub mod document;
pub mod file;
pub mod selectors;

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use clsteer::config::error::{self, cite};
use clsteer::config::load::{self, SYSTEM_FILE, user_file};
use clsteer::config::{
    AssumeTrue, ConfigLayer, Key, Origin, ParseError, Problem, Rule, Rules, Selector,
};
use clsteer::policy::Verdict;
use clsteer::sys::text::quoted;
use clsteer::sys::{Env, Program};

use crate::args::{RuleArguments, Scope, parse_apis};
use crate::context::Context;
use crate::error::{Failure, Result};
use crate::flatpak::apps::check_reach;
use crate::install::pass_on_edit;
use crate::launch::login;
use crate::list;
use crate::probe::resolved::{ListedGpu, Listing};
use crate::probe::scan::Scan;
use crate::sys::output::{self, quote};
use crate::sys::users;
use crate::systemd::drop_in;
use apps::{AppBlock, ProgramNames};
use document::{Change, Edit, TargetApp};

// `clsteer hide`, `clsteer pin`, `clsteer show` and `clsteer reset`

/// `key` is `hide`, `only` or `show`.
pub fn save(context: &Context, key: Key, arguments: &RuleArguments) -> Result {
    let RuleArguments { selector, scope, apis } = arguments;
    let scope = &under_sudo(scope, &context.env);
    let apis = parse_apis(&apis.values())?;
    let path = file::file_to_edit(scope.system, &context.env)?;
    let scan = context.scan()?;
    let rules =
        Rules { apis: apis.clone().or(context.rules.apis.clone()), ..context.rules.clone() };
    let before = Listing::new(&scan, &rules);
    let selectors = selectors::to_save(key, &selector.join(" "), scope, &before)
        .map_err(|failure| list::before_failing(&before, failure))?;

    let items = selectors::texts(&selectors);
    let change = if key == Key::Only { Change::Replace(key) } else { Change::Add(key) };
    rewrite(&path, &Edit { change, items: &items, apis: apis.as_ref() }, scope, &context.env)?;
    let is_for_a_flatpak = check_reach(&path, scope, &context.env)?;
    let rules = report_effect(context, &scan, scope)?;
    let after = Listing::new(&scan, &rules);
    if key == Key::Only {
        name_pinned_gpus(&after)?;
        login::report_cards_beyond_pin(&after)?;
    }
    drop_in::say_how_to_reach(&path, scope.app.as_deref(), context)?;
    warn_if_overruled(key, &selectors, &after);
    if let (Some(name), false) = (&scope.app, is_for_a_flatpak) {
        warn_if_no_such_program(name, &context.env);
    }
    Ok(())
}

pub fn reset(context: &Context, scope: &Scope) -> Result {
    let scope = &under_sudo(scope, &context.env);
    let (path, scan) = (file::file_to_edit(scope.system, &context.env)?, context.scan()?);
    rewrite(&path, &Edit { change: Change::Reset, items: &[], apis: None }, scope, &context.env)?;
    let rules = report_effect(context, &scan, scope)?;
    if scope.app.is_none() {
        mention_other_sources(&rules);
        mention_app_rules(&path);
    }
    Ok(())
}

/// It starts no driver, so it works whatever the rules have done.
pub fn reset_all(context: &Context, scope: &Scope) -> Result {
    let env = &context.env;
    let mut path = file::file_to_edit(under_sudo(scope, env).system, env)?;
    // This must undo `doctor --fix`, with which root edits the system's file even without sudo.
    if users::own_id() == 0 && env.path("CLSTEER_CONFIG").is_none() && !path.exists() {
        path = load::SYSTEM_FILE.into();
    }
    output::print_line(match file::clear(&path)? {
        Some(copy) => format!("Emptied {}; a copy is in {}", path.display(), copy.display()),
        None => format!("Nothing to change in {}", path.display()),
    })?;
    pass_on_edit(&path, env)?;
    let rules = context.read_rules();
    login::report_when_they_obey(context, &rules)?;
    if let Some((key, rule)) = rules.selectors().first() {
        output::tell(format!("other rules stay, such as {}", error::cite(key.name(), rule)));
    }
    mention_callers_rules(env);
    Ok(())
}

/// Sudo means all users, as root's own file would reach none of the caller's programs. Root who has
/// logged in as such keeps that file.
fn under_sudo(scope: &Scope, env: &Env) -> Scope {
    let is_for_all = users::sudoer(env).is_some() && env.path("CLSTEER_CONFIG").is_none();
    Scope { system: scope.system || is_for_all, app: scope.app.clone() }
}

fn rewrite(path: &Path, edit: &Edit, scope: &Scope, env: &Env) -> Result {
    let app = scope.app.as_deref().map(TargetApp::named);
    let difference = file::rewrite(path, |text| document::apply(text, edit, app.as_ref()))?;
    let outcome = if difference.is_empty() { "Nothing to change in" } else { "Changed" };
    output::print_line(format!("{outcome} {}", path.display()))?;
    difference.iter().try_for_each(|line| output::print_line(format!("  {line}")))?;
    pass_on_edit(path, env)
}

/// Names the devices that the edit has hidden or shown, and gives the new rules.
fn report_effect(context: &Context, scan: &Scan, scope: &Scope) -> Result<Rules> {
    let rules = context.read_rules();
    Failure::on_problems(&rules.problems)?;
    let (before, after) = (Listing::new(scan, &context.rules), Listing::new(scan, &rules));
    for (old, new) in before.view.devices.iter().zip(&after.view.devices) {
        let verdict = after.view.verdict(new);
        if before.view.verdict(old).is_visible() != verdict.is_visible() {
            output::print_line(format!("{} is now {verdict}", after.view.describe(new)))?;
        }
    }
    login::report_when_they_obey(context, &rules)?;
    list::about(&after);
    if scope.system && context.env.path("CLSTEER_CONFIG").is_some() {
        output::warn("CLSTEER_CONFIG is set, so programs started from here do not read that file");
    }
    if scope.system {
        closed_to_other_users(&rules).iter().for_each(output::warn);
        mention_callers_rules(&context.env);
    }
    list::if_not_installed(&after);
    Ok(rules)
}

/// What is saved may be a UUID, which tells the user nothing.
fn name_pinned_gpus(Listing { gpus, plan, .. }: &Listing) -> Result {
    let pinned = gpus.iter().filter(|listed| plan.usable.contains(&listed.gpu.address));
    let name = |listed: &ListedGpu| {
        format!(
            "{} at {}",
            listed.properties.model.as_deref().unwrap_or("the GPU"),
            listed.gpu.address
        )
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
            Verdict::by_hide_and_show(&device.properties, AssumeTrue::default(), listing.rules);
        let verdict = listing.view.verdict(device);
        let overruling = match key {
            Key::Hide if verdict.is_visible() => &by_hide_and_show,
            Key::Show if !verdict.is_visible() => verdict,
            _ => continue,
        };
        if selectors.iter().any(|selector| selector.matches(&device.properties)) {
            output::warn(format!("{} is still {overruling}", listing.view.describe(device)));
        }
    }
}

fn warn_if_no_such_program(name: &str, env: &Env) {
    let programs = ProgramNames::read(env);
    if !programs.lacks(name) {
        return;
    }
    let mut warning = format!("there is no program {} on the PATH", quoted(name));
    if let Some(similar) = programs.similar_to(name) {
        warning += &format!("; did you mean {}?", quoted(&similar));
    }
    output::warn(warning);
}

// The rules that an edit leaves in force, although the user may take them for gone.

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
pub fn mention_callers_rules(env: &Env) {
    let callers = users::only_home(&users::callers_variables(env));
    let (Some(_), Some(own)) = (users::sudoer(env), user_file(&callers)) else { return };
    let rules = Rules::load(ConfigLayer::default(), &callers, Program::default);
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
    let command = format!("clsteer reset --app {}", output::quote(&first.name));
    output::tell(match blocks.len() {
        1 => format!("a program's own rules stay; undo them with: {command}"),
        count => format!("{count} programs' own rules stay; undo one's with: {command}"),
    });
}

// Whether every user can read the system's rules. Root always can, and so would not notice.

const READ: u32 = 0o004;
const ENTER: u32 = 0o001;

/// One problem for each file or directory that we can read, and other users cannot.
pub fn closed_to_other_users(rules: &Rules) -> Vec<Problem> {
    if rules.lost_pin.is_some() {
        return Vec::new();
    }
    let main = Path::new(load::SYSTEM_FILE);
    let mut needs =
        vec![(main.with_file_name(""), ENTER), (main.with_extension("d"), READ | ENTER)];
    needs.extend(load::system_files(main).into_iter().map(|file| (file, READ)));
    needs.retain(|(path, rights)| {
        path.metadata().is_ok_and(|found| found.mode() & rights != *rights)
    });
    let problem = |path: &Path| {
        let mistake =
            ParseError::new("other users cannot read it, so their programs get no device");
        let hint = format!("run `sudo chmod a+rX {}`", quote(path));
        Problem::new(Origin::File(path.into()), mistake.with_hint(hint))
    };
    needs.iter().map(|(path, _)| problem(path)).collect()
}
