//! `clsteer doctor`: finds out why programs do not get the right GPUs, and fixes what it can.
//!
//! [`scan`] starts the drivers and APIs, `gather` makes a [`Subject`] of that and of the rules,
//! `checks` turns the subject into findings, and `screen` prints them. `fix` applies their fixes.

mod checks;
mod env_vars;
mod finding;
mod fix;
mod gather;
mod inspection;
pub mod launchers;
pub mod observe;
pub mod other_program;
mod packages;
mod retries;
mod rocblas;
pub mod scan;
mod screen;
mod subject;

use std::collections::BTreeSet;
use std::io::{IsTerminal, stdin};
use std::path::Path;

use crate::cli::args::FixFlags;
use crate::cli::context::Context;
use crate::cli::error::{Failure, Result};
use crate::cli::install::Installer;
use crate::cli::sys::output::{self, sudo_clsteer};
use crate::cli::systemd::drop_in;
use finding::Finding;
use fix::{Fix, FixPlan};
use other_program::OtherProgram;
use subject::Subject;

/// One fix can reveal the next problem. An installation, for example, reveals a wrong load order.
const MAX_ROUNDS: usize = 4;

/// `clsteer doctor`, for this shell or for a machine file.
pub fn check(context: &Context, as_json: bool, machine_file: Option<&Path>) -> Result {
    let subject = match machine_file {
        Some(path) => Subject::from_report(context, path)?,
        None => Subject::for_shell(context)?,
    };
    print_findings(&subject, as_json)
}

/// `clsteer doctor --pid` and `--service`
pub fn check_program(context: &Context, other: OtherProgram, as_json: bool) -> Result {
    other.enter_cgroup();
    let user = if other.switch_user()? { "its user" } else { "you; use sudo to check as its user" };
    let basis = if other.is_running {
        ""
    } else {
        " No process of it could be read, so this goes by its unit."
    };
    let heading = format!("Checking {} as {user}.{basis}", other.name);
    let subject = Subject::for_program(context, other)?;
    if !as_json {
        output::print_line(heading)?;
    }
    print_findings(&subject, as_json)
}

/// `clsteer doctor --fix`
pub fn fix(installer: Installer, flags: &FixFlags) -> Result {
    let (mut round, mut changes, mut restarts) = (0, Vec::new(), BTreeSet::new());
    loop {
        let mut subject = Subject::for_shell(installer.context)?;
        let findings = checks::run(&subject);
        if round == 0 {
            output::print(screen::overview(&subject) + &screen::findings(&findings))?;
        }
        let fixable = || findings.iter().filter(|finding| !finding.fix.is_empty());
        let mut fixes: Vec<&Fix> = fixable().map(|finding| &finding.fix).collect();
        let mut plan = FixPlan::new(&fixes, subject.is_installed(), installer)?;
        // A new rule must reach services and Flatpaks too, so that is part of the same plan.
        plan.new_rules().for_each(|(path, layer)| subject.assume_rules(path, &layer));
        let consequences =
            if plan.is_empty() { Vec::new() } else { checks::out_of_reach(&subject) };
        if !consequences.is_empty() {
            fixes.extend(consequences.iter().map(|finding| &finding.fix));
            plan = FixPlan::new(&fixes, subject.is_installed(), installer)?;
        }
        let is_done = plan.is_empty() || round == MAX_ROUNDS;
        if round > 0 && !is_done {
            output::print(screen::findings(fixable()))?;
        }
        if !is_done && confirm(&plan, flags)? {
            plan.apply(installer)?;
            output::print("Done. Checking again.\n\n")?;
            changes.extend(plan.summary);
            let services = fixes.iter().flat_map(|fix| &fix.service);
            restarts
                .extend(services.map(|(name, manager)| drop_in::restart_command(name, *manager)));
            round += 1;
            continue;
        }

        if round > 0 {
            output::print(screen::after_fix(&changes, &restarts, &findings))?;
        }
        // A problem that the next login ends counts as fixed.
        let is_fixed = findings.iter().all(|finding| !finding.is_problem() || finding.awaits_login);
        if is_fixed && findings.iter().any(Finding::is_problem) {
            let restart = if restarts.is_empty() { "is" } else { "and the restart are" };
            output::print_line(format!("Only a new login {restart} still needed."))?;
        } else {
            output::print_line(screen::verdict(&subject, &findings))?;
        }
        plan.left_to_user.iter().for_each(output::tell);
        if round == 0 && !is_done {
            output::print_line("Nothing was changed.")?;
        } else if round == 0 && plan.left_to_user.is_empty() {
            output::print_line("Nothing of clsteer's own needs to change.")?;
        }
        return succeed_if(is_fixed);
    }
}

fn print_findings(subject: &Subject, as_json: bool) -> Result {
    let findings = checks::run(subject);
    if as_json {
        output::print_json(&serde_json::json!({ "version": 1, "findings": findings }))?;
    } else {
        output::print(screen::overview(subject) + &screen::findings(&findings))?;
        let mut verdict = screen::verdict(subject, &findings);
        // For a single finding, its own advice is just as short.
        let fixable = findings.iter().filter(|finding| !finding.fix.is_empty()).count();
        if fixable > 1 {
            verdict +=
                &format!(" `{} doctor --fix` can fix {fixable} of the findings.", sudo_clsteer());
        }
        output::print_line(verdict)?;
    }
    succeed_if(!findings.iter().any(Finding::is_problem))
}

fn succeed_if(condition: bool) -> Result {
    if condition { Ok(()) } else { Err(Failure::reported()) }
}

/// Shows the changes, and asks whether to make them unless a flag has answered.
fn confirm(plan: &FixPlan, flags: &FixFlags) -> Result<bool> {
    output::print_line("clsteer would:")?;
    plan.description.iter().try_for_each(|line| output::print_line(format!("  {line}")))?;
    if flags.dry_run || flags.yes {
        return Ok(!flags.dry_run);
    }
    if !stdin().is_terminal() {
        return Err(Failure::usage(
            "there is no terminal to ask on, so nothing was changed; add --yes",
        ));
    }
    output::print_to_stderr("Go ahead? [y/N] ");
    let answer = stdin().lines().next().transpose().map_err(Failure::new)?.unwrap_or_default();
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}
