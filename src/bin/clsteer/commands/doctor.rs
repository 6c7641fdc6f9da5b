//! `clsteer doctor`

use std::collections::BTreeSet;
use std::io::{IsTerminal, stdin};
use std::path::Path;
use std::rc::Rc;

use clsteer::config::Rules;

use crate::arguments::FixFlags;
use crate::context::Context;
use crate::doctor::mending::Mending;
use crate::doctor::{self, AppRules, Finding, OtherProgram, Remedy, Subject, surveying};
use crate::edit::app_blocks::AppBlock;
use crate::edit::program_names::ProgramNames;
use crate::failure::{Failure, Result};
use crate::job;
use crate::render::{findings, observations, output, reach};
use crate::service::Units;
use crate::survey::{Survey, thorough};
use crate::system::shell::sudo_clsteer;

/// One fix can bring the next problem to light, as an installation does a loader that is too early.
const MOST_ROUNDS: usize = 4;

pub fn examine(context: &Context, as_json: bool, machine_file: Option<&Path>) -> Result {
    if let Some(path) = machine_file {
        let rules = &context.rules;
        let (survey, left_out) = surveying::of_file(path, rules)?;
        let apps = apps(context, rules, false);
        let subject =
            Subject { left_out, ..Subject::new(&survey, rules, apps, None, &context.variables) };
        return report(&subject, as_json);
    }
    surveying::with_users_scan(context, |context, rules, survey| {
        report(&subject_of_shell(context, &survey, rules), as_json)
    })
}

fn subject_of_shell<'a>(context: &'a Context, survey: &'a Survey, rules: &'a Rules) -> Subject<'a> {
    let apps = apps(context, rules, true);
    Subject::new(survey, rules, apps, Some(&context.inherited), &context.variables)
}

pub fn examine_other(callers: &Context, mut other: OtherProgram, as_json: bool) -> Result {
    other.enter_its_cgroup();
    let has_its_user = other.take_on_its_user()?;
    // The library in our probes is to apply the program's block.
    if let (Some(name), false) = (other.program.names.last(), other.variables.has("CLSTEER_APP")) {
        other.variables.set("CLSTEER_APP", name);
    }
    let context = &Context::of_program(other.variables, other.program);
    let rules = surveying::current_rules(context);
    let mut survey = match &other.launcher {
        Some(service) if service.is_steered && !other.has_started => {
            let unit = service
                .unit()
                .and_then(|(name, _)| Units::meant_by(&name, None, &callers.variables).find(&name));
            let steering =
                unit.map(|unit| job::service::steering(context, &context.variables, &unit, false));
            let exports = steering.transpose()?.map(|own| own.variables).unwrap_or_default();
            thorough(context, &rules, &context.inherited.with(&exports), false)?
        }
        launcher => thorough(context, &rules, &context.inherited, launcher.is_none())?,
    };
    if let Some(setup) = &mut survey.setup {
        setup.launchers = Vec::from_iter(other.launcher);
        if !setup.launchers.is_empty() {
            setup.host.assignments.clear();
        }
    }
    let mut subject =
        Subject::new(&survey, &rules, Vec::new(), Some(&context.inherited), &callers.variables);
    subject.service = subject.setup.and_then(|setup| setup.launchers.first());
    if !as_json {
        let user = if has_its_user { "its user" } else { "you, for want of sudo" };
        let basis = if other.has_started {
            ""
        } else {
            " No process of it could be read, so this goes by its unit."
        };
        output::print_line(format!("Judging {} as {user}.{basis}", other.name))?;
    }
    report(&subject, as_json)
}

fn report(subject: &Subject, as_json: bool) -> Result {
    let findings = doctor::examine(subject);
    if as_json {
        output::print_json(&serde_json::json!({ "version": 1, "findings": findings }))?;
    } else {
        print(subject, &findings)?;
        // A single finding's own fix is as short.
        let mendable = findings.iter().filter(|finding| !finding.remedies.is_empty()).count();
        let offer =
            format!(" `{} doctor --fix` can mend {mendable} of the findings.", sudo_clsteer());
        output::print_line(summary(subject, &findings) + if mendable > 1 { &offer } else { "" })?;
    }
    if findings.iter().any(Finding::is_problem) { Err(Failure::reported()) } else { Ok(()) }
}

pub fn mend(context: &Context, flags: &FixFlags) -> Result {
    let (mut round, mut restarts) = (0, BTreeSet::new());
    loop {
        let (findings, summary, is_installed) =
            surveying::with_users_scan(context, |context, rules, survey| {
                let subject = subject_of_shell(context, &survey, rules);
                let findings = doctor::examine(&subject);
                print(&subject, &findings)?;
                let summary = last_summary(&subject, &findings);
                Ok((findings, summary, subject.is_installed()))
            })?;
        let mut remedies: Vec<Remedy> =
            findings.iter().flat_map(|finding| finding.remedies.clone()).collect();
        remedies.dedup();
        let mending = Mending::plan(&remedies, is_installed, &context.variables)?;
        if mending.is_empty() || round == MOST_ROUNDS {
            output::print_line(summary)?;
            mending.left.iter().for_each(output::tell);
            if round == 0 && mending.left.is_empty() {
                output::print_line("Nothing of clsteer's own needs to change.")?;
            }
            for command in restarts {
                output::print_line(format!("The service obeys once you run: {command}"))?;
            }
            return verdict_on_mending(&findings);
        }
        if !may_go_ahead(&mending, flags)? {
            mending.left.iter().for_each(output::tell);
            output::print_line("Nothing was changed.")?;
            return verdict_on_mending(&findings);
        }
        mending.carry_out(&context.variables)?;
        output::print("Done; `reset --all` and `uninstall` undo it. Checking again.\n\n")?;
        restarts.extend(remedies.iter().filter_map(Remedy::restart_command));
        round += 1;
    }
}

/// A problem that the next login ends counts as mended.
fn verdict_on_mending(findings: &[Finding]) -> Result {
    let is_left = |finding: &Finding| finding.is_problem() && !finding.awaits_login;
    if findings.iter().any(is_left) { Err(Failure::reported()) } else { Ok(()) }
}

fn last_summary(subject: &Subject, findings: &[Finding]) -> String {
    if verdict_on_mending(findings).is_ok() && findings.iter().any(Finding::is_problem) {
        return "Only a new login is still needed.".into();
    }
    summary(subject, findings)
}

/// Shows the changes, and asks unless a flag has answered.
fn may_go_ahead(mending: &Mending, flags: &FixFlags) -> Result<bool> {
    output::print_line("clsteer would:")?;
    mending.description.iter().try_for_each(|line| output::print_line(format!("  {line}")))?;
    Ok(!flags.dry_run && (flags.yes || is_approved()?))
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
    let findings: String = all.iter().map(findings::text).collect();
    output::print(reach::text(subject) + &observations::text(subject) + &findings)
}

fn summary(subject: &Subject, findings: &[Finding]) -> String {
    match findings.iter().filter(|finding| finding.is_problem()).count() {
        0 if subject.host().is_some_and(|host| !host.lost_variables.is_empty()) => {
            "No problem found in root's environment, which is not yours.".into()
        }
        0 if !subject.left_out.is_empty() => "No problem found in the rest.".into(),
        0 => "No problem found.".into(),
        1 => "1 problem.".into(),
        problems => format!("{problems} problems."),
    }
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
