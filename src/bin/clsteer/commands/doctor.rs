//! `clsteer doctor`

use std::collections::BTreeSet;
use std::io::{IsTerminal, stdin};
use std::path::Path;
use std::rc::Rc;

use clsteer::config::Rules;
use clsteer::host::Variables;

use crate::arguments::FixFlags;
use crate::context::Context;
use crate::doctor::mending::Mending;
use crate::doctor::{self, AppRules, Finding, OtherProgram, Remedy, Subject};
use crate::edit;
use crate::edit::app_blocks::AppBlock;
use crate::edit::program_names::ProgramNames;
use crate::failure::{Failure, Result};
use crate::render::{findings, output, reach};
use crate::survey::{self, Listing, Survey};
use crate::system::shell::sudo_clsteer;
use crate::system::users;

/// One fix can bring the next problem to light, as an installation does a loader that is too early.
const MOST_ROUNDS: usize = 4;

pub fn examine(context: &Context, as_json: bool, machine_file: Option<&Path>) -> Result {
    let (survey, rules) = match machine_file {
        Some(path) => (Survey::read(path)?, context.rules.clone()),
        None => (survey::thorough(&context.rules, &context.variables)?, current_rules(context)),
    };
    let apps = apps(context, &rules, machine_file.is_none());
    let shell = users_shell(context).filter(|_| machine_file.is_none());
    let subject = Subject::new(&survey, &rules, apps, shell, &context.variables);
    report(&subject, as_json)
}

pub fn examine_other(callers: &Context, mut other: OtherProgram, as_json: bool) -> Result {
    let has_its_user = other.take_on_its_user()?;
    let context = &Context::of_program(other.variables, other.program);
    let (mut survey, rules) =
        (survey::thorough(&context.rules, &context.variables)?, current_rules(context));
    let is_of_a_service = other.launcher.is_some();
    let mut variables = context.inherited.clone();
    if other.launcher.as_ref().is_some_and(|own| own.is_steered) && !other.has_started {
        let plan = Listing::new(&survey, &rules).plan;
        variables = variables.with(&plan.variables(&survey.machine, &rules.steered().collect()));
    }
    if let Some(setup) = &mut survey.setup {
        setup.launchers = Vec::from_iter(other.launcher.take());
        if is_of_a_service {
            setup.host.assignments.clear();
        }
    }
    let subject = Subject::new(&survey, &rules, Vec::new(), Some(&variables), &callers.variables);
    if !as_json {
        let user = if has_its_user { "its user" } else { "you, for want of sudo" };
        let mut parts = vec![format!("Judging {} as {user}", other.name)];
        parts.extend(doctor::gpus_in_each(&variables, &subject));
        output::print_line(parts.join(". ") + ".")?;
    }
    report(&Subject { is_of_a_service, ..subject }, as_json)
}

fn report(subject: &Subject, as_json: bool) -> Result {
    let findings = doctor::examine(subject);
    if as_json {
        output::print_json(&serde_json::json!({ "version": 1, "findings": findings }))?;
    } else {
        print(subject, &findings)?;
        let mendable = findings.iter().filter(|finding| !finding.remedies.is_empty()).count();
        if mendable > 0 {
            let command = sudo_clsteer();
            output::print_line(format!(
                "`{command} doctor --fix` can mend {mendable} of the findings."
            ))?;
        }
    }
    verdict(&findings)
}

fn users_shell(context: &Context) -> Option<&Variables> {
    users::sudoer(&context.variables).is_none().then_some(&context.inherited)
}

/// With the problems that other users would have with them.
fn current_rules(context: &Context) -> Rules {
    let mut rules = context.read_rules();
    rules.problems.extend(edit::closed_to_other_users(&rules));
    rules
}

pub fn mend(context: &Context, flags: &FixFlags) -> Result {
    let (mut round, mut restarts) = (0, BTreeSet::new());
    loop {
        let rules = current_rules(context);
        let survey = survey::thorough(&rules, &context.variables)?;
        let subject = Subject::new(
            &survey,
            &rules,
            apps(context, &rules, true),
            users_shell(context),
            &context.variables,
        );
        let findings = doctor::examine(&subject);
        print(&subject, &findings)?;

        let mut remedies: Vec<Remedy> =
            findings.iter().flat_map(|finding| finding.remedies.clone()).collect();
        remedies.dedup();
        let mending = Mending::plan(&remedies, subject.is_installed(), &context.variables)?;
        if mending.is_empty() || round == MOST_ROUNDS {
            mending.left.iter().for_each(output::tell);
            if round == 0 && mending.left.is_empty() {
                output::print_line("Nothing of clsteer's own needs to change.")?;
            }
            for command in restarts {
                output::print_line(format!("The service obeys once you run: {command}"))?;
            }
            return verdict(&findings);
        }

        output::print("\nTo mend this, clsteer would:\n")?;
        mending.description.iter().try_for_each(|line| output::print_line(format!("  {line}")))?;
        if flags.dry_run || !(flags.yes || is_approved()?) {
            mending.left.iter().for_each(output::tell);
            output::print_line("Nothing was changed.")?;
            return verdict(&findings);
        }
        mending.carry_out(&context.variables)?;
        output::print("Done; `reset --all` and `uninstall` undo it. Checking again.\n\n")?;
        restarts.extend(remedies.iter().filter_map(Remedy::restart_command));
        round += 1;
    }
}

/// Only on this machine can we tell which programs there are.
fn apps(context: &Context, rules: &Rules, is_this_machine: bool) -> Vec<AppRules> {
    if rules.is_disabled {
        return Vec::new();
    }
    let variables = Rc::new(context.variables.clone());
    let programs = is_this_machine.then(|| ProgramNames::read(&context.variables));
    let rules_of = |block: AppBlock| AppRules {
        own: block.own_rules(),
        variables: variables.clone(),
        similar_program: programs.as_ref().and_then(|programs| programs.similar_to(&block.name)),
        name: block.name,
    };
    AppBlock::all(&context.variables).into_iter().map(rules_of).collect()
}

fn print(subject: &Subject, all: &[Finding]) -> Result {
    output::print(reach::text(subject) + &all.iter().map(findings::text).collect::<String>())?;
    let summary = match all.iter().filter(|finding| finding.is_problem()).count() {
        0 if subject.host().is_some_and(|host| !host.lost_variables.is_empty()) => {
            "No problem found in root's environment, which is not yours".into()
        }
        0 => "No problem found".into(),
        1 => "1 problem".into(),
        problems => format!("{problems} problems"),
    };
    let (visible, devices) = (subject.view.visible().count(), subject.view.devices.len());
    output::print_line(format!("{summary}. Devices: {visible} visible, of {devices}."))
}

fn verdict(findings: &[Finding]) -> Result {
    if findings.iter().any(Finding::is_problem) { Err(Failure::reported()) } else { Ok(()) }
}

fn is_approved() -> Result<bool> {
    if !stdin().is_terminal() {
        return Err(Failure::usage(
            "there is no terminal to ask on, so nothing was changed; add --yes",
        ));
    }
    output::print_to_stderr("Go ahead? [y/N] ");
    let answer = stdin().lines().next().transpose().map_err(Failure::new)?.unwrap_or_default();
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}
