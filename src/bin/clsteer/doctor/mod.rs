//! `clsteer doctor`. Each check is a pure function of the survey, so a report can be replayed.

mod drivers;
mod gpus;
mod overrides;
mod steering;

use std::path::Path;

use clsteer::host::{Program, Variables};
use clsteer::machine::Machine;
use clsteer::rules::{Config, View};
use clsteer::text::printable;
use console::style;
use serde::Serialize;

use crate::arguments::Flags;
use crate::failure::{Failure, Result};
use crate::machine_file::Survey;
use crate::output;
use crate::survey::{self, Setup};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Severity {
    Problem,
    /// Worth knowing, and no reason to exit 1.
    Note,
}

/// Scripts rely on these fields and on each `id`.
#[derive(Serialize)]
struct Finding {
    id: &'static str,
    severity: Severity,
    cause: String,
    /// Lines to paste into a shell; those that start with `#` explain.
    fix: Vec<String>,
}

impl Finding {
    fn problem(id: &'static str, cause: String, fix: impl IntoIterator<Item = String>) -> Self {
        Self {
            id,
            severity: Severity::Problem,
            cause,
            fix: fix.into_iter().map(|line| printable(&line)).collect(),
        }
    }

    fn note_if(mut self, is_harmless: bool) -> Self {
        if is_harmless {
            self.severity = Severity::Note;
        }
        self
    }
}

/// What the checks look at.
struct Patient<'a> {
    machine: &'a Machine,
    setup: Option<&'a Setup>,
    config: &'a Config,
    view: View,
    /// The same machine with no rule, so with its skipped drivers' devices too.
    unsteered: View,
}

pub fn doctor(as_json: bool, machine: Option<&Path>) -> Result {
    let variables = Variables::of_process();
    let config = Flags::default().unchecked_config(&variables, Program::default);
    let Survey { machine, setup } =
        machine.map_or_else(|| survey::thorough(&variables), Survey::read)?;
    let (view, unsteered) = (View::new(&machine, &config), View::new(&machine, &Config::default()));
    let patient =
        Patient { machine: &machine, setup: setup.as_ref(), config: &config, view, unsteered };

    let mut findings = drivers::check(&patient);
    findings.extend(overrides::check(&patient));
    findings.extend(gpus::check(&patient, &findings));
    findings.extend(steering::check(&patient));
    findings.sort_by_key(|finding| finding.severity);
    let problems = findings.iter().filter(|finding| finding.severity == Severity::Problem).count();
    if as_json {
        output::print_json(&serde_json::json!({ "version": 1, "findings": findings }))?;
    } else {
        findings.iter().try_for_each(print)?;
        let verdict = match problems {
            0 => "No problem found".into(),
            1 => "1 problem".into(),
            _ => format!("{problems} problems"),
        };
        output::print_line(format!(
            "{verdict}. Devices: {} visible, of {}.",
            patient.view.visible().count(),
            patient.view.devices.len()
        ))?;
    }
    if problems == 0 { Ok(()) } else { Err(Failure::reported()) }
}

fn print(finding: &Finding) -> Result {
    let (label, styled) = match finding.severity {
        Severity::Problem => ("Problem: ", style("Problem: ").red().bold()),
        Severity::Note => ("Note: ", style("Note: ").yellow().bold()),
    };
    let cause = output::wrapped(
        &format!("{}.", finding.cause.trim_end_matches('.')).replace("?.", "?"),
        label,
        "  ",
    );
    let fix = finding.fix.iter().map(|line| match line.strip_prefix("# ") {
        Some(comment) => output::wrapped(comment, "    # ", "    # ") + "\n",
        None => format!("    {}\n", style(line).bold()),
    });
    output::print(format!(
        "{styled}{}\n{}\n",
        cause.strip_prefix(label).unwrap_or(&cause),
        fix.collect::<String>()
    ))
}
