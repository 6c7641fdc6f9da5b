//! The text that `doctor` prints: an overview of the machine, the findings, and a verdict.

use std::collections::BTreeSet;

use crate::config::error::cite;
use crate::config::{Api, Key, Order, Overrides, Rules};
use crate::policy::env;
use crate::sys::text::{printable, quoted};
use console::style;

use super::finding::{Finding, Id, Severity};
use super::observe::Observation;
use super::subject::{Subject, describe, joined};
use crate::cli::probe::prober::SeenDevice;
use crate::cli::sys::output::wrapped;
use crate::cli::systemd::launcher::Launcher;

const MAX_RULES: usize = 12;
const MAX_DEVICES: usize = 8;

/// What is installed, the rules, and what each API gets.
pub fn overview(subject: &Subject) -> String {
    let rows = [
        ("clsteer:", installation(subject)),
        ("Found:", drivers(subject)),
        ("Loaded:", mapped_libraries(subject)),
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

pub fn findings<'f>(findings: impl IntoIterator<Item = &'f Finding>) -> String {
    findings.into_iter().map(finding).collect()
}

/// The end of a `--fix` that has changed something: what that was, and what the user must still do.
pub fn after_fix(changes: &[String], restarts: &BTreeSet<String>, remaining: &[Finding]) -> String {
    let item = |line: &str| wrapped(line, "  ", "    ") + "\n";
    let mut text = String::from("Changed:\n");
    text.extend(changes.iter().map(|change| item(change)));
    text += "`clsteer reset --all` and `clsteer uninstall` undo that.\n\n";

    let login = remaining.iter().find(|finding| finding.awaits_login);
    let problems = remaining.iter().filter(|finding| finding.is_problem() && !finding.awaits_login);
    let mut left = findings(problems);
    if !restarts.is_empty() {
        left += "    # Restart the service:\n";
        left.extend(restarts.iter().map(|command| advice_line(command)));
    }
    left.extend(login.iter().flat_map(|finding| &finding.advice).map(|line| advice_line(line)));
    if left.is_empty() {
        text
    } else {
        format!("{text}Left for you to do:\n{}\n\n", left.trim_end())
    }
}

pub fn verdict(subject: &Subject, findings: &[Finding]) -> String {
    match findings.iter().filter(|finding| finding.is_problem()).count() {
        0 if findings.iter().any(Finding::says_programs_fail) => {
            "Some programs may fail, as noted above.".into()
        }
        0 if findings.iter().any(|finding| finding.id == Id::UncheckedLibrary) => {
            "No problem found with the installed libraries, which are not the ones it runs.".into()
        }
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
    text.extend(finding.advice.iter().map(|line| advice_line(line)));
    text + "\n"
}

fn advice_line(line: &str) -> String {
    match line.strip_prefix("# ") {
        Some(comment) => wrapped(comment, "    # ", "    # ") + "\n",
        None => format!("    {}\n", style(printable(line)).bold()),
    }
}

fn names(apis: impl Iterator<Item = Api>) -> String {
    apis.map(|api| api.to_string()).collect::<Vec<_>>().join(", ")
}

fn installation(subject: &Subject) -> Vec<String> {
    let is_exclusive = subject.icds().iter().any(|icd| icd.exclusive);
    let state = subject.setup().map(|setup| match (setup.installed, is_exclusive) {
        (false, _) => "not installed".into(),
        (true, false) => "installed".into(),
        (true, true) => "installed, with exclusive loading".into(),
    });
    Vec::from_iter(state)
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

/// The GPU libraries of the process that is checked.
fn mapped_libraries(subject: &Subject) -> Vec<String> {
    let libraries = subject.inspection.iter().flat_map(|program| program.gpu_libraries());
    libraries.map(|library| printable(&library.path)).collect()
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
            Some(allocation) => format!("job {id}, which is allocated {allocation}"),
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

/// Each API that this machine can have, with how it is steered and the devices that it gets.
fn api_table(subject: &Subject) -> String {
    let row = |api: &str, steering: &str, device: &str| {
        wrapped(device, &format!("{api:8}{steering:19}"), &" ".repeat(29)) + "\n"
    };
    let mut text = row("API", "Steered", "A program gets now");
    for api in Api::ALL {
        let devices = match subject.observation(api) {
            Some(observation) => devices(observation, subject),
            None if matches!(api, Api::Hip | Api::Cuda) && !subject.kernel_offers(api) => continue,
            None => vec!["(not checked)".into()],
        };
        text += &row(&api.to_string(), steering(api, subject), &devices[0]);
        text.extend(devices[1..].iter().map(|device| row("", "", device)));
    }
    text + "\n"
}

/// What it takes for an API to follow the rules.
fn steering(api: Api, subject: &Subject) -> &'static str {
    match api {
        _ if !subject.rules.steers(api) => "no",
        Api::OpenCl if subject.is_installed() => "yes",
        _ if subject.service().is_some_and(|it| it.is_steered || it.is_wrapped) => "by its unit",
        Api::Hip if subject.no_hip_mask(&subject.rules).is_some() => "by `clsteer run`",
        Api::Hip | Api::Cuda if subject.has_login_files() => "by login",
        // A login leaves games and compositors alone.
        Api::Vulkan if subject.has_login_files() && subject.has_vulkan_layer() => {
            "compute, by login"
        }
        _ => "by `clsteer run`",
    }
}

/// One line for each device, and at least one.
fn devices(observation @ Observation { now, .. }: &Observation, subject: &Subject) -> Vec<String> {
    if now.state.has_failed() {
        return vec!["nothing: it fails to start".into()];
    }
    let mut lines = at_most(MAX_DEVICES, now.seen.iter().map(|it| device(it, subject)).collect());
    if !now.has_gpu() {
        lines.insert(0, if lines.is_empty() { "no GPU" } else { "no GPU, only:" }.into());
    }
    lines.extend(observation.is_predicted().then(|| "(predicted, as no HIP is installed)".into()));
    lines
}

fn device(device: &SeenDevice, subject: &Subject) -> String {
    let gpu = device.address.and_then(|address| subject.gpu_at(address));
    let name = gpu.map_or(device.name.clone(), describe);
    match device.isa.filter(|&isa| Some(isa) != gpu.and_then(|gpu| gpu.isa)) {
        Some(isa) => format!("{name}, compiled as {isa}"),
        None => name,
    }
}
