//! Takes `doctor`'s survey, in the environment that the user's programs have.

use std::path::Path;

use clsteer::config::{Api, Rules};
use clsteer::host::{Program, Variables};
use clsteer::plan::exported;

use crate::context::Context;
use crate::edit;
use crate::failure::Result;
use crate::survey::{self, Intentions, Survey, launchers};
use crate::system::processes;
use crate::system::users::{self, AsUser};

/// As the files have them now, with the problems that other users would have with them.
pub fn current_rules(context: &Context) -> Rules {
    let mut rules = context.read_rules();
    rules.problems.extend(edit::closed_to_other_users(&rules));
    rules
}

/// Scans the machine in the user's environment, and hands that to `judge`. Under sudo both happen
/// as the caller, with the caller's environment and rules.
pub fn with_users_scan<T>(
    own: &Context,
    judge: impl FnOnce(&Context, &Rules, Survey) -> Result<T>,
) -> Result<T> {
    // Only root sees other users' processes, and the environment of sudo.
    let launchers = launchers::all(&own.variables);
    let caller = users::sudoer(&own.variables);
    let environment =
        if caller.is_some() { callers_environment(own) } else { own.inherited.clone() };
    let _as_caller = caller.map(|caller| AsUser::new(caller.uid.as_raw()));

    let context = &Context::of_program(environment, Program::default());
    let rules = &current_rules(context);
    let mut survey = survey::thorough(context, rules, &context.inherited, true)?;
    survey.setup.get_or_insert_default().launchers = launchers;
    judge(context, rules, survey)
}

/// The environment in which sudo was called, with the GPU settings that were made since.
fn callers_environment(Context { inherited, variables, .. }: &Context) -> Variables {
    let Some(mut callers) = processes::variables_of_sudo() else {
        return users::callers_variables(inherited);
    };
    for (name, value) in variables.untrusted() {
        if survey::concerns_gpus(name) && name != exported::RECORD && !callers.has(name) {
            callers.set(name, value);
        }
    }
    callers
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
