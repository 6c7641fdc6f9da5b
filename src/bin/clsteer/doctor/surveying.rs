//! Takes `doctor`'s survey, in the environments that the user's programs have.

use std::path::Path;

use clsteer::config::{Api, Rules, Source};
use clsteer::host::{Changes, Program, Variables};
use clsteer::plan::exported::{self, Route};
use clsteer::plan::{drivers_variables, rocr};

use crate::context::Context;
use crate::edit;
use crate::failure::Result;
use crate::job::login;
use crate::survey::assignments::{self, Assignment};
use crate::survey::{self, Environments, Intentions, Survey};
use crate::system::{processes, users};

/// As the files have them now, with the problems that other users would have with them.
pub fn current_rules(context: &Context) -> Rules {
    let mut rules = context.read_rules();
    rules.problems.extend(edit::closed_to_other_users(&rules));
    rules
}

/// The context with the user's overrides, which sudo drops, and which this shell may not have read.
pub fn with_users_overrides(context: &Context) -> Context {
    let mut variables = context.inherited.clone();
    let is_missing = |name: &str| name.starts_with(rocr::OVERRIDE) && !context.inherited.has(name);
    for Assignment { name, value, .. } in assignments::of_user(&context.variables) {
        value
            .filter(|_| is_missing(&name))
            .into_iter()
            .for_each(|value| variables.set(&name, value));
    }
    let of_sudo = variables_of_sudo(context).unwrap_or_default();
    for (name, value) in rocr::overrides(&of_sudo) {
        if is_missing(name) && exported::route_of(name, &of_sudo).is_none() {
            variables.set(name, value);
        }
    }
    Context::of_program(variables, Program::default())
}

fn variables_of_sudo(context: &Context) -> Option<Variables> {
    users::sudoer(&context.variables).and_then(|_| processes::variables_of_sudo())
}

pub fn of_shell(context: &Context, rules: &Rules) -> Result<Survey> {
    let users_rules = match users::sudoer(&context.variables) {
        Some(_) => Rules::load(
            Source::default(),
            &users::callers_variables(&context.variables),
            Program::default,
        ),
        None => rules.clone(),
    };
    let of_drivers = |variables: &Variables| {
        let mut picked = drivers_variables(variables);
        picked.remove(exported::RECORD);
        picked
    };
    let mut now = context.inherited.clone();
    let mut after_login = after_login(context, &users_rules);
    // Root lacks the exports that the caller has.
    if let (Some(callers), Some(later)) = (variables_of_sudo(context), &after_login) {
        if of_drivers(later).untrusted().all(|(name, value)| callers.raw(name) == Some(value)) {
            now = later.clone();
        }
    }
    after_login.take_if(|later| of_drivers(later) == of_drivers(&now));
    survey::thorough(rules, &context.variables, &Environments { now, after_login, users_rules })
}

/// For a program that no login reaches.
pub fn of_service(context: &Context, rules: &Rules, now: Variables) -> Result<Survey> {
    let environments = Environments { now, after_login: None, users_rules: rules.clone() };
    survey::thorough(rules, &context.variables, &environments)
}

/// `None` in a job or a steered shell, which a login leaves as it is.
fn after_login(context: &Context, rules: &Rules) -> Option<Variables> {
    let Context { inherited, variables, boot, .. } = context;
    if exported::has_more_than_a_login(inherited, boot.as_deref()) {
        return None;
    }
    // A login is for all programs, so no `[[app]]` block counts in it.
    let for_all = rules.has_own_block.then(|| {
        let mut callers = users::callers_variables(variables);
        callers.remove("CLSTEER_APP");
        Rules::load(Source::default(), &callers, Program::default)
    });
    let rules = for_all.as_ref().unwrap_or(rules);
    // A login does not know what `~/.bashrc` will set, which then replaces its exports.
    let (mut at_login, mut afterwards) = (variables.clone(), Changes::default());
    let of_drivers = drivers_variables(inherited);
    for found in assignments::of_user(variables).iter().filter(|found| found.comes_after_login()) {
        if let (Some(value), None) =
            (of_drivers.raw(&found.name), exported::route_of(&found.name, inherited))
        {
            at_login.remove(&found.name);
            afterwards.set(&found.name, value);
        }
    }
    let exports = login::variables(rules, &at_login);
    let exports = exported::recorded(exports, Route::Login, &at_login, boot.as_deref());
    Some(at_login.with(&exports).with(&afterwards))
}

/// What programs got under other rules than these says nothing about these, unless they could not
/// even start. Also gives the APIs that are left out for that.
pub fn of_file(path: &Path, rules: &Rules) -> Result<(Survey, Vec<Api>)> {
    let (mut survey, mut left_out) = (Survey::read(path)?, Vec::new());
    if let Some(mut setup) = survey.setup.take() {
        setup.observations.retain(|observation| {
            let Intentions { planned, hidden, .. } =
                Intentions::new(observation.api, &survey, rules);
            let holds = (planned == observation.planned && hidden == observation.hidden)
                || observation.settled().state.has_failed();
            left_out.extend((!holds).then_some(observation.api));
            holds
        });
        survey.setup = Some(setup);
    }
    Ok((survey, left_out))
}
