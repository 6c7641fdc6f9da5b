//! Checks that clsteer reaches programs, and that its rules do something.

use clsteer::rules::{Origin, Problem, cite};

use super::{Finding, Patient};
use crate::output::{quote, sudo_clsteer};
use crate::survey::{Setup, State};

/// However long the file, a few of its mistakes are enough to go on with.
const MOST_MISTAKES: usize = 10;

pub fn check(patient: &Patient) -> Vec<Finding> {
    let mut findings = configuration(patient);
    findings.extend(patient.setup.iter().flat_map(|setup| reach(setup, patient)));
    let duplicates: Vec<String> = patient
        .view
        .visible()
        .filter(|device| device.duplicate)
        .map(|device| patient.view.describe(device))
        .collect();
    if !duplicates.is_empty() {
        let cause = format!(
            "Programs see one GPU twice, as a preferred driver offers it too: {}",
            duplicates.join(", ")
        );
        findings.push(
            Finding::problem("duplicate-gpu", cause, ["clsteer hide duplicate".into()])
                .note_if(true),
        );
    }
    findings
}

fn go_to(origin: &Origin) -> [String; 1] {
    [match origin {
        Origin::Named(variable) => format!("unset {variable}"),
        Origin::File(path) => format!("ls -l {}", quote(&**path)),
        Origin::Line(path, line) => format!("\"${{EDITOR:-nano}}\" +{line} {}", quote(&**path)),
    }]
}

fn configuration(patient: &Patient) -> Vec<Finding> {
    let Patient { config, view, .. } = patient;
    let mistake = |id| {
        move |problem: &Problem| Finding::problem(id, problem.to_string(), go_to(&problem.origin))
    };
    let mut findings: Vec<Finding> =
        config.problems.iter().take(MOST_MISTAKES).map(mistake("broken-config")).collect();
    let on_this_machine = view.problems(config);
    findings
        .extend(on_this_machine.iter().take(MOST_MISTAKES).map(mistake("rule-matches-nothing")));

    let mut idle = config.rules();
    idle.retain(|(_, rule)| {
        !view.devices.iter().any(|device| rule.value.matches(device))
            && on_this_machine.iter().all(|told| told.origin != rule.origin)
    });
    for (key, rule) in idle.into_iter().take(MOST_MISTAKES) {
        let cause = format!("{} matches no device", cite(key, rule));
        findings.push(Finding::problem(
            "rule-matches-nothing",
            cause,
            ["clsteer list".into()].into_iter().chain(go_to(&rule.origin)),
        ));
    }
    if findings.is_empty() && !view.devices.is_empty() && !view.has_visible_device() {
        let fix = ["# See which rule hides what:".into(), "clsteer list".into()];
        findings.push(Finding::problem("all-hidden", "The rules hide every device".into(), fix));
    }
    if config.disabled {
        let cause = "CLSTEER_DISABLE is set, so nothing is steered".into();
        findings.push(
            Finding::problem("disabled", cause, ["unset CLSTEER_DISABLE".into()]).note_if(true),
        );
    }
    findings
}

fn reach(setup: &Setup, patient: &Patient) -> Vec<Finding> {
    let config = patient.config;
    let has_rules =
        !config.rules().is_empty() || !config.skip_drivers.is_empty() || config.names.is_some();
    let mut findings = Vec::new();
    if !setup.installed {
        let cause = "clsteer is not installed, so it steers only what `clsteer run` starts".into();
        findings.push(
            Finding::problem("not-installed", cause, [format!("{} install", sudo_clsteer())])
                .note_if(!has_rules),
        );
    }
    if let Some(conda) = setup.conda.as_ref().filter(|conda| !conda.installed) {
        let cause = format!(
            "The loader of the conda environment {} reads only its own prefix, so a system install of clsteer does not reach its programs",
            conda.prefix
        );
        let fix = [
            format!("clsteer install --prefix {}", quote(&conda.prefix)),
            "# Or, for one program:".into(),
            "clsteer run -- python".into(),
        ];
        findings.push(Finding::problem("conda-not-reached", cause, fix));
    }
    let loads_drivers =
        setup.entries.iter().any(|entry| entry.state == State::Works && !entry.exclusive);
    if let Some(loader) = setup.loader.as_ref().filter(|loader| !loader.has_layers && loads_drivers)
    {
        let cause = format!(
            "The loader {} has no layers, so under it clsteer steers devices but cannot order or drop platforms",
            loader.path
        );
        findings.push(Finding::problem(
            "loader-without-layers",
            cause,
            [format!("{} install --exclusive", sudo_clsteer())],
        ));
    }
    findings
}
