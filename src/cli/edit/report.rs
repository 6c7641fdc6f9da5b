//! Tells the user what an edit has done, and which rules still stand in its way.

use std::collections::BTreeSet;
use std::path::Path;

use crate::config::error::cite;
use crate::config::load::{self, SYSTEM_FILE, user_file};
use crate::config::{
    Api, AssumeTrue, ConfigLayer, Key, Origin, Overrides, ParseError, Problem, Rule, Rules,
    Selector,
};
use crate::policy::{Verdict, amd};
use crate::sys::text::quoted;
use crate::sys::{Env, Program};

use super::apps::{AppBlock, ProgramNames};
use super::{Action, Edited};
use crate::cli::context::Context;
use crate::cli::error::{Failure, Result};
use crate::cli::list;
use crate::cli::probe::resolved::{ListedGpu, Resolved};
use crate::cli::probe::scan::Scan;
use crate::cli::sys::fs::closed_to_others;
use crate::cli::sys::output::{self, quote};
use crate::cli::sys::users::{self, Invoker};

/// Reports the effect of an edit, and returns the new rules. `context` has the old ones.
pub fn effect(context: &Context, Edited { path, scope, action }: &Edited) -> Result<Rules> {
    let rules = context.read_rules();
    match action {
        Action::Save { key, selectors, scan, .. } => {
            let after = changed_devices(context, scan, &rules, scope.system)?;
            if *key == Key::Only {
                pinned_gpus(&after)?;
                vendors_outside_pin(&after)?;
            }
            if *key == Key::Override {
                new_isas(selectors, path, &after)?;
            }
            warn_if_overruled(*key, selectors, &after);
        }
        Action::Reset { scan } => {
            changed_devices(context, scan, &rules, scope.system)?;
            if scope.app.is_none() {
                remaining_rules(&rules);
                remaining_app_rules(path);
            }
        }
        Action::ResetAll => {
            if let Some((key, rule)) = rules.selectors().first() {
                output::tell(format!(
                    "other rules still apply, such as {}",
                    cite(key.name(), rule)
                ));
            }
            remaining_invoker_rules(&context.invoker);
        }
    }
    Ok(rules)
}

/// Warns if `--app` names no program on the `PATH`, unless it `is_known` in another way.
pub fn warn_if_no_such_program(name: &str, env: &Env, is_known: impl FnOnce() -> bool) {
    let programs = ProgramNames::read(env);
    if !programs.lacks(name) || is_known() {
        return;
    }
    let mut warning = format!("there is no program {} on the PATH", quoted(name));
    if let Some(similar) = programs.similar_to(name) {
        warning += &format!("; did you mean {}?", quoted(similar));
    }
    output::warn(warning);
}

/// Finds the system's config files and directories that we can read and other users cannot. Root
/// always can, and so would not notice.
pub fn unreadable_system_files(rules: &Rules) -> Vec<Problem> {
    if rules.lost_pin.is_some() {
        return Vec::new();
    }
    let main = Path::new(SYSTEM_FILE);
    let (directory, mut paths) = (main.with_file_name(""), load::system_files(main));
    paths.push(main.with_extension("d"));
    let closed = paths.iter().flat_map(|path| closed_to_others(path));
    let closed: BTreeSet<&Path> = closed.filter(|part| part.starts_with(&directory)).collect();
    let problem = |path: &Path| {
        let error = ParseError::new("other users cannot read it, so their programs get no device");
        let hint = format!("run `sudo chmod a+rX {}`", quote(path));
        Problem::new(Origin::File(path.into()), error.with_hint(hint))
    };
    closed.into_iter().map(problem).collect()
}

/// Names the devices that the new `rules` hide or show, and warns of what keeps those from holding.
fn changed_devices<'a>(
    context: &Context,
    scan: &'a Scan,
    rules: &'a Rules,
    is_for_system: bool,
) -> Result<Resolved> {
    Failure::on_problems(&rules.problems)?;
    let (before, after) = (Resolved::new(scan, &context.rules), Resolved::new(scan, rules));
    for (old, new) in before.view.devices.iter().zip(&after.view.devices) {
        let verdict = after.view.verdict(new);
        if before.view.verdict(old).is_visible() != verdict.is_visible() {
            output::print_line(format!("{} is now {verdict}", after.view.describe(new)))?;
        }
    }
    list::warn_of_problems(&after);
    if is_for_system {
        if context.env.path("CLSTEER_CONFIG").is_some() {
            output::warn(
                "CLSTEER_CONFIG is set, so programs started from here do not read that file",
            );
        }
        unreadable_system_files(rules).iter().for_each(output::warn);
        remaining_invoker_rules(&context.invoker);
    }
    list::warn_if_not_installed(&after);
    Ok(after)
}

/// Names the pinned GPUs, as the saved selector may be a UUID, which tells the user nothing.
fn pinned_gpus(Resolved { gpus, plan, .. }: &Resolved) -> Result {
    let pinned = gpus.iter().filter(|listed| plan.usable.contains(&listed.gpu.address));
    let name = |ListedGpu { gpu, properties, .. }: &ListedGpu| {
        format!("{} ({})", properties.model.as_deref().unwrap_or("GPU"), gpu.address)
    };
    let names: Vec<String> = pinned.map(name).collect();
    if names.is_empty() {
        return Ok(());
    }
    output::print_line(format!("Pinned: {}", names.join(", ")))
}

/// Names the ISA of each GPU that the new rules in this file match, and warns of what outranks them.
fn new_isas(selectors: &[Selector], path: &Path, resolved: &Resolved) -> Result {
    let Resolved { scan, plan, rules, .. } = resolved;
    for gpu in amd::numbered(&scan.machine.gpus) {
        let properties = scan.machine.properties_of(gpu);
        let is_named = selectors.iter().any(|selector| selector.matches(&properties));
        let Some(isa) = plan.rocr_changes.isa_of(gpu, &scan.machine).filter(|_| is_named) else {
            continue;
        };
        let name = format!("{} ({})", gpu.model.as_deref().unwrap_or("GPU"), gpu.address);
        if scan.machine.node_override_for(gpu).is_some() {
            output::warn(format!("{name} stays a {isa}, by your own {}_<n>", amd::OVERRIDE));
        } else if rules.isa_rule_for(&properties).is_some_and(|rule| is_in(&rule.origin, path)) {
            output::print_line(format!("{name} now compiles for {isa}"))?;
        } else {
            output::warn(format!(
                "{name} stays a {isa}, as a setting with higher priority applies"
            ));
        }
    }
    Ok(())
}

/// Says that HIP or CUDA keeps its GPUs, if a per-vendor pin names none of them.
fn vendors_outside_pin(Resolved { plan, rules, gpus, .. }: &Resolved) -> Result {
    if !rules.pin_is_per_vendor() {
        return Ok(());
    }
    let mut kept = BTreeSet::new();
    for gpu in gpus.iter().map(|listed| &listed.gpu) {
        let has = |api| plan.position(api, gpu.address).is_some();
        if plan.usable.contains(&gpu.address) {
            continue;
        } else if has(Api::Hip) {
            kept.insert(("HIP keeps AMD's cards", "vendor=amd"));
        } else if has(Api::Cuda) {
            kept.insert(("CUDA keeps NVIDIA's cards", "vendor=nvidia"));
        }
    }
    if kept.is_empty() {
        return Ok(());
    }
    let (clauses, selectors): (Vec<&str>, Vec<&str>) = kept.into_iter().unzip();
    output::print_line(format!(
        "{}, as the pin names none of them; `clsteer hide {}` hides them too",
        clauses.join(" and "),
        selectors.join(",")
    ))
}

/// Warns of each device that the new selectors match, but that another rule keeps as it was.
fn warn_if_overruled(key: Key, selectors: &[Selector], resolved: &Resolved) {
    for device in &resolved.view.devices {
        let by_hide_and_show =
            Verdict::by_hide_and_show(&device.properties, AssumeTrue::default(), &resolved.rules);
        let verdict = resolved.view.verdict(device);
        let overruling = match key {
            Key::Hide if verdict.is_visible() => &by_hide_and_show,
            Key::Show if !verdict.is_visible() => verdict,
            _ => continue,
        };
        if selectors.iter().any(|selector| selector.matches(&device.properties)) {
            output::warn(format!("{} is still {overruling}", resolved.view.describe(device)));
        }
    }
}

/// After `reset`, names a rule that another file or an environment variable still sets.
fn remaining_rules(rules: &Rules) {
    if let Some((cited, rule)) = first_rule(rules, |_| true) {
        let is_systems = is_in(&rule.origin, Path::new(SYSTEM_FILE));
        let advice = if is_systems { "; `sudo clsteer reset --system` removes it" } else { "" };
        output::tell(format!("{cited} still applies{advice}"));
    }
}

/// Under sudo, names a rule in the invoker's own file, which outranks the system's.
fn remaining_invoker_rules(invoker: &Invoker) {
    let env = users::only_home(&invoker.env);
    let Some(own) = user_file(&env).filter(|_| invoker.is_under_sudo()) else { return };
    let rules = Rules::load(ConfigLayer::default(), &env, Program::default);
    if let Some((cited, _)) = first_rule(&rules, |origin| is_in(origin, &own)) {
        output::tell(format!(
            "your own {cited} still applies; `clsteer reset` without sudo removes it"
        ));
    }
}

/// After `reset` without `--app`, says that the rules of `[[app]]` blocks remain.
fn remaining_app_rules(path: &Path) {
    let mut blocks = AppBlock::all_in(path);
    blocks.retain(|AppBlock { app, .. }| {
        matches!(app.layer.overrides, Some(Overrides::Rules(_)))
            || app.layer.only.is_some()
            || app.layer.show.is_some()
            || !app.layer.hide.is_empty()
    });
    let Some(first) = blocks.first() else { return };
    let command = format!("clsteer reset --app {}", quote(&first.name));
    output::tell(match blocks.len() {
        1 => format!("the rules for one program still apply; remove them with: {command}"),
        count => {
            format!("the rules for {count} programs still apply; remove one's with: {command}")
        }
    });
}

/// The first `hide`, `show`, `only` or `override` rule with a wanted origin, and its citation.
fn first_rule(rules: &Rules, is_wanted: impl Fn(&Origin) -> bool) -> Option<(String, Rule)> {
    let (key, rule) = rules.selectors().into_iter().find(|(key, rule)| {
        matches!(key, Key::Hide | Key::Show | Key::Only | Key::Override) && is_wanted(&rule.origin)
    })?;
    Some((cite(key.name(), &rule), rule))
}

fn is_in(origin: &Origin, file: &Path) -> bool {
    matches!(origin, Origin::Line(path, _) if **path == *file)
}
