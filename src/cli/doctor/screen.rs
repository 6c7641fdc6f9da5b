//! The text that `doctor` prints: an overview of the machine, the findings, and a verdict.

use std::collections::BTreeSet;

use clsteer::config::error::cite;
use clsteer::config::{Api, Key, Order, Overrides, Rules};
use clsteer::policy::env;
use clsteer::sys::text::quoted;
use console::style;

use super::finding::{Finding, Severity};
use super::observe::Observation;
use super::subject::{Subject, joined};
use crate::probe::prober::SeenDevice;
use crate::sys::output::wrapped;
use crate::systemd::launcher::Launcher;

const MAX_RULES: usize = 12;
const MAX_DEVICES: usize = 8;

/// What is installed, the rules, and what each API gets.
pub fn overview(subject: &Subject) -> String {
    let rows = [
        ("clsteer:", installation(subject)),
        ("Found:", drivers(subject)),
        ("Units:", services(subject)),
        ("Inside:", surroundings(subject)),
    ];
    let row =
        |label: &str, content: &str| wrapped(content, &format!("{label:9}"), "           ") + "\n";
    let mut text = String::new();
    for (label, parts) in rows.iter().filter(|(_, parts)| !parts.is_empty()) {
        text += &row(label, &parts.join("; "));
    }
    for (nth, rule) in all_rules(subject).iter().enumerate() {
        text += &row(if nth == 0 { "Rules:" } else { "" }, rule);
    }
    text + "\n" + &api_table(subject) + &left_out(subject)
}

pub fn findings(findings: &[Finding]) -> String {
    findings.iter().map(finding).collect()
}

pub fn verdict(subject: &Subject, findings: &[Finding]) -> String {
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

fn finding(finding: &Finding) -> String {
    let label = match finding.severity {
        Severity::Problem => style("Problem: ").red().bold(),
        Severity::Note => style("Note: ").yellow().bold(),
    };
    let full_stop = if finding.cause.ends_with(['.', '?']) { "" } else { "." };
    let cause = format!("{}{full_stop}", finding.cause);
    // The wrapping must leave room for the label, but not count its colour codes.
    let room = " ".repeat(console::measure_text_width(&label.to_string()));
    let mut text = format!("{label}{}\n", wrapped(&cause, &room, "  ").trim_start());
    for line in &finding.advice {
        text += &match line.strip_prefix("# ") {
            Some(comment) => wrapped(comment, "    # ", "    # ") + "\n",
            None => format!("    {}\n", style(line).bold()),
        };
    }
    text + "\n"
}

fn names(apis: impl Iterator<Item = Api>) -> String {
    apis.map(|api| api.to_string()).collect::<Vec<_>>().join(", ")
}

fn installation(subject: &Subject) -> Vec<String> {
    let is_exclusive = subject.icds().iter().any(|icd| icd.exclusive);
    let state = subject.setup().map(|setup| match (setup.installed, is_exclusive) {
        (false, _) => "not installed",
        (true, false) => "installed",
        (true, true) => "installed, with exclusive loading",
    });
    state.map(str::to_owned).into_iter().chain([format!("steers {}", reach(subject))]).collect()
}

/// The steered APIs, by what it takes for them to obey.
fn reach(subject: &Subject) -> String {
    const WAYS: [&str; 3] = ["", " after a login", " only under `clsteer run`"];
    let way = |api| match api {
        Api::OpenCl if subject.is_installed() => WAYS[0],
        Api::Hip if subject.no_hip_mask(&subject.rules).is_some() => WAYS[2],
        Api::Hip | Api::Cuda if subject.has_login_files() => WAYS[1],
        Api::Vulkan if subject.has_login_files() && subject.has_vulkan_layer() => WAYS[1],
        _ => WAYS[2],
    };
    let groups = WAYS.into_iter().filter_map(|wanted| {
        let apis = names(subject.rules.steered().filter(|&api| way(api) == wanted));
        // A login leaves games and compositors alone.
        let apis = if wanted == WAYS[1] { apis.replace("Vulkan", "Vulkan compute") } else { apis };
        (!apis.is_empty()).then(|| apis + wanted)
    });
    groups.collect::<Vec<_>>().join("; ")
}

fn drivers(subject: &Subject) -> Vec<String> {
    let list = |label: &str, names: BTreeSet<String>| {
        (!names.is_empty()).then(|| format!("{label} {}", Vec::from_iter(names).join(", ")))
    };
    let platforms = subject.scan.platforms.iter();
    let gpus = subject.view.gpus.iter().filter(|gpu| gpu.has_compute_vendor());
    let rocm = subject.host().and_then(|host| host.rocm_version.as_ref());
    let parts = [
        list("OpenCL drivers:", platforms.map(|platform| platform.driver().name()).collect()),
        rocm.map(|version| format!("ROCm {version}")),
        list("kernel drivers:", gpus.filter_map(|gpu| gpu.kernel_driver.clone()).collect()),
    ];
    parts.into_iter().flatten().collect()
}

fn services(subject: &Subject) -> Vec<String> {
    let launchers = subject.launchers.iter().map(|it| &it.launcher);
    let state =
        |own: &Launcher| if own.is_steered || own.is_wrapped { "steered" } else { "not steered" };
    let services = launchers.filter(|launcher| launcher.unit().is_some());
    services.map(|service| format!("{} ({})", service.name, state(service))).collect()
}

/// The container and the job that this runs in.
fn surroundings(subject: &Subject) -> Vec<String> {
    let mut parts = Vec::new();
    if subject.host().is_some_and(|host| host.is_container) {
        parts.push("a container".into());
    }
    if let Some(id) = env::job_id(subject.env()) {
        parts.push(match &subject.unsteered.allocation {
            Some(allocation) => format!("job {id}, which is granted {allocation}"),
            None => format!("job {id}"),
        });
    }
    parts
}

/// One line for each rule, also of the `[[app]]` blocks.
fn all_rules(subject: &Subject) -> Vec<String> {
    let mut lines = rules(&subject.rules);
    for app in &subject.apps {
        let apis = app.own.apis.as_ref().map(|_| format!("steer {}", names(app.own.steered())));
        let own = rules(&app.own).into_iter().chain(apis);
        lines.extend(own.map(|rule| format!("for {}: {rule}", quoted(&app.name))));
    }
    if lines.is_empty() { vec!["none".into()] } else { at_most(MAX_RULES, lines) }
}

fn rules(rules: &Rules) -> Vec<String> {
    let selectors = rules.selectors().into_iter().filter(|(key, _)| *key != Key::Override);
    let mut lines: Vec<String> = selectors.map(|(key, rule)| cite(key.name(), &rule)).collect();
    lines.extend(rules.isa_rules().iter().map(|rule| cite("override", rule)));
    lines.extend(rules.skip_drivers.iter().map(|rule| cite("skip-drivers", rule)));
    lines.extend(rules.names.iter().map(|names| format!("names ({})", names.origin)));
    if matches!(rules.overrides, Some(Overrides::Keep)) {
        lines.push("override `keep`".into());
    }
    if matches!(rules.order, Some(Order::Keep)) {
        lines.push("order `keep`".into());
    }
    lines
}

fn at_most(limit: usize, mut lines: Vec<String>) -> Vec<String> {
    if lines.len() > limit {
        let more = lines.split_off(limit).len();
        lines.push(format!("and {more} more"));
    }
    lines
}

fn left_out(Subject { left_out, .. }: &Subject) -> String {
    if left_out.is_empty() {
        return String::new();
    }
    let text = format!(
        "What a program got from {} is left out, as the report was made under other rules. Name \
         their file in CLSTEER_CONFIG.",
        joined(left_out)
    );
    wrapped(&text, "", "") + "\n\n"
}

fn api_table(subject: &Subject) -> String {
    if subject.observations().is_empty() {
        return String::new();
    }
    let row = |observation: &Observation| {
        let label = format!("  {:8}", format!("{}:", observation.api));
        wrapped(&devices(observation), &label, "          ") + "\n"
    };
    let rows: String = subject.observations().iter().map(row).collect();
    format!("A program that starts now gets:\n{rows}\n")
}

fn devices(observation @ Observation { now, .. }: &Observation) -> String {
    let names = at_most(MAX_DEVICES, now.seen.iter().map(name).collect());
    let text = match (now.state.has_failed(), now.has_gpu(), names.join(", ")) {
        (true, ..) => "it fails to start".into(),
        (_, true, names) => names,
        (_, false, names) if names.is_empty() => "no GPU".into(),
        (_, false, names) => format!("no GPU, only {names}"),
    };
    if observation.is_predicted() {
        text + " (not installed; reasoned from the kernel's GPUs)"
    } else {
        text
    }
}

fn name(device: &SeenDevice) -> String {
    match (device.address, device.isa) {
        (Some(address), Some(isa)) => format!("{address} as {isa}"),
        (Some(address), None) => address.to_string(),
        (None, _) => device.name.clone(),
    }
}
