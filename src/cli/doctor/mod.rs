//! `clsteer doctor`

pub mod checks;
pub mod finding;
pub mod fix;
pub mod packages;
pub mod retries;
pub mod scan;
pub mod settings;
pub mod subject;
pub mod summary;

use std::collections::BTreeSet;
use std::io::{IsTerminal, stdin};
use std::path::Path;
use std::rc::Rc;

use checks::{drivers, gpus, installation, launchers, masks, overrides, programs, rules};
use clsteer::config::Rules;

use crate::args::FixFlags;
use crate::context::Context;
use crate::edit::apps::{AppBlock, ProgramNames};
use crate::error::{Failure, Result};
use crate::sys::output::{self, sudo_clsteer};
use crate::systemd::service_env::ServiceEnv;
use crate::systemd::unit::Units;
use finding::{Finding, Id, Remedy};
use fix::Mending;
use scan::{FullScan, scan_full};
use subject::{AppRules, OtherProgram, Subject};

// `clsteer doctor`

/// One fix can bring the next problem to light, as an installation does a loader that is too early.
const MAX_ROUNDS: usize = 4;

pub fn examine(context: &Context, as_json: bool, machine_file: Option<&Path>) -> Result {
    if let Some(path) = machine_file {
        let rules = &context.rules;
        let (scan, left_out) = scan::of_file(path, rules)?;
        let apps = apps(context, rules, false);
        let subject = Subject { left_out, ..Subject::new(&scan, rules, apps, None, &context.env) };
        return report(&subject, as_json);
    }
    scan::with_users_scan(context, |context, rules, scan| {
        report(&subject_of_shell(context, &scan, rules), as_json)
    })
}

fn subject_of_shell<'a>(context: &'a Context, scan: &'a FullScan, rules: &'a Rules) -> Subject<'a> {
    let apps = apps(context, rules, true);
    Subject::new(scan, rules, apps, Some(&context.inherited), &context.env)
}

pub fn examine_other(callers: &Context, mut other: OtherProgram, as_json: bool) -> Result {
    other.enter_its_cgroup();
    let has_its_user = other.take_on_its_user()?;
    // The library in our probes is to apply the program's block.
    if let (Some(name), false) = (other.program.names.last(), other.env.has("CLSTEER_APP")) {
        other.env.set("CLSTEER_APP", name);
    }
    let context = &Context::for_program(other.env, other.program);
    let rules = scan::current_rules(context);
    let mut scan = match &other.launcher {
        Some(service) if service.is_steered && !other.has_started => {
            let unit = service
                .unit()
                .and_then(|(name, _)| Units::for_unit(&name, None, &callers.invoker).find(&name));
            let steering = unit.map(|unit| ServiceEnv::new(context, &context.env, &unit, false));
            let exports = steering.transpose()?.map(|own| own.env).unwrap_or_default();
            scan_full(context, &rules, &context.inherited.with(&exports), false)?
        }
        launcher => scan_full(context, &rules, &context.inherited, launcher.is_none())?,
    };
    if let Some(setup) = &mut scan.setup {
        setup.launchers = Vec::from_iter(other.launcher);
        if !setup.launchers.is_empty() {
            setup.host.assignments.clear();
        }
    }
    let mut subject =
        Subject::new(&scan, &rules, Vec::new(), Some(&context.inherited), &callers.env);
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
    let findings = run_checks(subject);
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

pub fn mend(installer: crate::install::Installer, flags: &FixFlags) -> Result {
    let context = installer.context;
    let (mut round, mut restarts) = (0, BTreeSet::new());
    loop {
        let (findings, summary, is_installed) =
            scan::with_users_scan(context, |context, rules, scan| {
                let subject = subject_of_shell(context, &scan, rules);
                let findings = run_checks(&subject);
                print(&subject, &findings)?;
                let summary = last_summary(&subject, &findings);
                Ok((findings, summary, subject.is_installed()))
            })?;
        let mut remedies: Vec<Remedy> =
            findings.iter().flat_map(|finding| finding.remedies.clone()).collect();
        remedies.dedup();
        let mending = Mending::plan(&remedies, is_installed, installer)?;
        if mending.is_empty() || round == MAX_ROUNDS {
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
        mending.carry_out(installer)?;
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
    let env = Rc::new(context.env.clone());
    let programs = is_this_machine.then(|| ProgramNames::read(&context.env));
    let rules_of = |block: AppBlock| AppRules {
        own: block.own_rules(),
        env: env.clone(),
        similar_program: programs
            .as_ref()
            .and_then(|programs| programs.similar_to(&block.name))
            .filter(|_| !crate::systemd::services::exists(&block.name, &context.invoker))
            .map(Into::into),
        name: block.name,
    };
    AppBlock::all(&context.env).into_iter().map(rules_of).collect()
}

fn print(subject: &Subject, all: &[Finding]) -> Result {
    let findings: String = all.iter().map(finding::finding_text).collect();
    output::print(summary::reach_text(subject) + &summary::observations_text(subject) + &findings)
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

// `doctor`'s checks, and the mending of what they find. Each check is a pure function of a survey
// and the rules, so a report can be replayed.

/// Problems first, and then notes. A check that gets the earlier findings leaves out what follows
/// from those, so that one cause has one finding.
pub fn run_checks(subject: &Subject) -> Vec<Finding> {
    let mut findings = drivers::check_vendor_files(subject);
    let mut around_drivers = gpus::check_access(subject);
    around_drivers.extend(masks::check(subject));
    around_drivers.extend(overrides::check_overrides(subject));
    around_drivers.extend(overrides::check_incompatible_code(subject));
    findings.extend(drivers::check_drivers(subject, &around_drivers));
    findings.extend(around_drivers);
    findings.extend(installation::check_installation(subject, &findings));
    findings.extend(gpus::check_gpus(subject, &findings));
    findings.extend(rules::check(subject, &findings));
    findings.extend(installation::check_reach(subject));
    findings.extend(installation::check_flatpaks(subject));
    findings.extend(programs::check_programs(subject, &findings));
    findings.extend(programs::check_opencl_programs(subject, &findings));
    findings.extend(overrides::needless(subject, &findings));
    let own = launchers::check_launchers(subject);
    if subject.service.is_some() {
        // Its own findings say the same, with a fix that is not for a shell.
        let repeats = |finding: &Finding, own: &Finding| {
            let is_about_steering = matches!(finding.id, Id::ApisDisagree | Id::IgpuFirst);
            (is_about_steering && own.is_problem())
                || own.id == finding.id
                || own.blamed.iter().any(|name| finding.blamed.contains(name))
        };
        findings.retain(|finding| !own.iter().any(|own| repeats(finding, own)));
    }
    findings.extend(own);
    let is_mendable = |finding: &Finding| finding.is_problem() && !finding.remedies.is_empty();
    if findings.iter().any(|finding| finding.id != Id::NotInstalled && is_mendable(finding)) {
        // Each remedy installs clsteer as well.
        findings.retain(|finding| finding.id != Id::NotInstalled);
    }
    gpus::excuse_absent_opencl(&mut findings, subject);
    findings.sort_by_key(|finding| finding.severity);
    if must_be_left_to_the_user(subject, &findings) {
        findings.iter_mut().for_each(|finding| finding.remedies.clear());
    }
    findings
}

/// With clsteer turned off no remedy would show. And to install it while its rules are wrong would
/// take away GPUs that programs have today.
fn must_be_left_to_the_user(subject: &Subject, findings: &[Finding]) -> bool {
    let costs_gpus = |finding: &Finding| match finding.id {
        Id::AllHidden | Id::RuleHidesGpus => finding.is_problem(),
        Id::BrokenConfig | Id::RuleMatchesNothing => {
            finding.remedies.is_empty()
                && subject.rules.is_pinned()
                && !subject.view.has_visible_device()
        }
        _ => false,
    };
    subject.rules.is_disabled || (!subject.is_installed() && findings.iter().any(costs_gpus))
}
