//! Checks that the rules can be read, match something, and leave a device.

use crate::config::error::cite;
use crate::config::{Api, AssumeTrue, Key, Origin, Problem, Rule, Rules, Selector};
use crate::gpu::{Gpu, Kind};
use crate::opencl::View;
use crate::policy::Verdict;
use crate::sys::text::quoted;

use crate::cli::doctor::finding::{Finding, Id, Symptom};
use crate::cli::doctor::fix::ConfigEdit;
use crate::cli::doctor::subject::{AppRules, Subject, describe};
use crate::cli::probe::stable_selector;
use crate::cli::sys::output::quote;

/// However long the config file, this many findings of a kind are enough to go on with.
const MAX_FINDINGS: usize = 10;

pub fn broken_config(subject: &Subject) -> Vec<Finding> {
    let finding = |problem: &Problem| {
        let finding = Finding::problem(Id::BrokenConfig, problem.to_string());
        subject.advise_editing_rule(finding, &problem.origin)
    };
    subject.rules.problems.iter().take(MAX_FINDINGS).map(finding).collect()
}

/// Finds the pins and other rules that match no device, also in `[[app]]` blocks.
pub fn unmatched_rules(subject: &Subject) -> Vec<Finding> {
    let problems = match_problems(subject);
    let mut findings = failed_pins(&problems, &subject.rules, None, subject);
    findings.extend(idle_rules(&problems, subject));
    for (app, rules) in &subject.pinned_apps {
        let mut own = View::new(subject.machine(), &subject.scan.platforms, rules).problems(rules);
        own.retain(|problem| !problems.contains(problem));
        findings.extend(failed_pins(&own, rules, Some(app), subject));
    }
    findings.truncate(MAX_FINDINGS);
    findings
}

/// Finds that the rules leave OpenCL no device.
pub fn all_hidden(subject: &Subject) -> Option<Finding> {
    let (rules, view, unsteered) = (&subject.rules, &subject.view, &subject.unsteered);
    if view.has_visible_device()
        || subject.computes_without_opencl()
        || !match_problems(subject).is_empty()
    {
        return None;
    }
    let hiding = view.devices.iter().find_map(|device| match view.verdict(device) {
        Verdict::Hidden(rule) => Some((cite("hide", rule), &rule.origin)),
        _ => None,
    });
    let skipping_driver = unsteered.devices.iter().find_map(|device| rules.skips(&device.driver));
    let skipping_gpu = view.gpus.iter().find_map(|gpu| rules.skips_gpu(&subject.properties(gpu)));
    let culprit = hiding
        .or(skipping_driver.map(|rule| (cite("skip-drivers", rule), &rule.origin)))
        .or(skipping_gpu.map(|rule| (cite("skip-gpus", rule), &rule.origin)));
    let finding = match culprit {
        Some((rule, origin)) => {
            let finding =
                Finding::problem(Id::AllHidden, format!("No device is left after {rule}"));
            subject.advise_editing_rule(finding.suggest("clsteer list"), origin)
        }
        None => Finding::problem(Id::AllHidden, "The rules hide every device")
            .say("See which rule hides what:")
            .suggest("clsteer list"),
    };

    let mut symptoms = vec![Symptom::UnexpectedResult];
    let has_empty_allocation = view.allocation.as_ref().is_some_and(|it| it.gpus.is_empty());
    // `skip-gpus` empties even the unsteered view, but not a program that we do not reach yet.
    let works_today = subject.observation(Api::OpenCl).is_some_and(|it| it.now.has_gpu());
    if (unsteered.devices.is_empty() && !works_today) || has_empty_allocation {
        symptoms.push(Symptom::UnknownCause);
    }
    // The rules may leave a card whose driver is missing. Before an installation the finding stays
    // even so, as it keeps `--fix` from putting into force what would empty OpenCL.
    if subject.is_installed() {
        let is_left = |gpu: &_| subject.observations().iter().any(|it| it.expected.contains(gpu));
        let missing = unsteered.gpus_without_device().into_iter().map(|gpu| gpu.address);
        symptoms.extend(missing.filter(is_left).map(Symptom::RuleLacksGpu));
    }
    Some(finding.symptoms(symptoms))
}

pub fn disabled(subject: &Subject) -> Option<Finding> {
    let finding = Finding::note(Id::Disabled, "CLSTEER_DISABLE is set, so nothing is steered");
    subject.rules.is_disabled.then(|| subject.advise_unsetting(finding, "CLSTEER_DISABLE"))
}

/// Finds the `[[app]]` blocks whose program's name looks misspelt.
pub fn unknown_programs(subject: &Subject) -> Vec<Finding> {
    let check = |app: &AppRules| {
        let (name, similar) = (quoted(&app.name), quoted(app.similar_program.as_ref()?));
        let cause =
            format!("There are rules for {name}, but no such program; did you mean {similar}?");
        let finding = Finding::note(Id::UnknownProgram, cause).say("Correct its `match`, or:");
        Some(finding.suggest(format!("clsteer reset --app {}", quote(&app.name))))
    };
    subject.apps.iter().filter_map(check).collect()
}

/// The pins and indexes that match nothing. Without OpenCL a pin can still hold in HIP or CUDA.
fn match_problems(subject: &Subject) -> Vec<Problem> {
    if subject.computes_without_opencl() {
        subject.view.bad_indexes(&subject.rules)
    } else {
        subject.view.problems(&subject.rules)
    }
}

fn failed_pins(
    problems: &[Problem],
    rules: &Rules,
    app: Option<&str>,
    subject: &Subject,
) -> Vec<Finding> {
    // Such a pin is right, and will hold again once its GPU has a driver.
    let mut pinned = subject.unsteered.gpus_without_device();
    pinned
        .retain(|gpu| rules.pinned().iter().any(|pin| pin.value.matches(&subject.properties(gpu))));
    let finding = |problem: &Problem| {
        let for_app = app.map(|app| format!("For {}, ", quoted(app))).unwrap_or_default();
        let finding = Finding::problem(Id::RuleMatchesNothing, format!("{for_app}{problem}"))
            .symptoms(pinned.iter().map(|gpu| Symptom::RuleLacksGpu(gpu.address)));
        match rules.pinned() {
            [pin] => advise_on_pin(finding, pin, &problem.origin, app, subject),
            _ => subject.advise_editing_rule(finding, &problem.origin),
        }
    };
    problems.iter().map(finding).collect()
}

/// Advises to pin a moved card again, or else to remove the pin. `origin` is the failure's.
fn advise_on_pin(
    mut finding: Finding,
    pin: &Rule,
    origin: &Origin,
    app: Option<&str>,
    subject: &Subject,
) -> Finding {
    let Origin::Line(path, _) = &pin.origin else {
        return subject.advise_editing_rule(finding, origin);
    };
    let sudo = if path.starts_with("/etc/clsteer") { "sudo " } else { "" };
    let flag = app.map(|app| format!(" --app {}", quote(app))).unwrap_or_default();
    let Some(card) = moved_card(&pin.value, subject) else {
        return subject
            .advise_editing_rule(finding, &pin.origin)
            .say("Or remove the pin, with that file's `hide` and `show`:")
            .suggest(format!("{sudo}clsteer reset{flag}"));
    };
    finding.cause += &format!(". If the card was moved, it is now {}", describe(card));
    let selector = stable_selector::following(&pin.value, card, &subject.view.gpus).to_string();
    let finding = finding.suggest(format!("{sudo}clsteer pin{flag} {}", quote(&selector)));
    let edit =
        ConfigEdit { file: Some(path.to_path_buf()), ..ConfigEdit::replace(Key::Only, [selector]) };
    if app.is_none() { finding.fix_by_edit(edit) } else { finding }
}

/// The one GPU that a pin on an empty slot, or on another card's slot, was probably meant for.
fn moved_card<'s>(pin: &Selector, subject: &'s Subject) -> Option<&'s Gpu> {
    let (address, rest) = stable_selector::split_address(pin)?;
    let mut cards: Vec<&Gpu> = subject.view.gpus.iter().collect();
    cards.retain(|gpu| {
        gpu.has_compute_vendor() && rest.may_match(&subject.properties(gpu), AssumeTrue::WHOLE_GPU)
    });
    if cards.iter().any(|gpu| gpu.address == address) {
        return None;
    }
    // An iGPU cannot have been moved.
    cards.retain(|gpu| gpu.kind != Kind::Integrated && gpu.is_available());
    if let [card] = cards[..] { Some(card) } else { None }
}

/// The findings for selectors that match no device and no GPU, except those `reported` already.
fn idle_rules(reported: &[Problem], subject: &Subject) -> Vec<Finding> {
    let view = &subject.view;
    // Of a GPU that a job or a container does not have, we may know too little to match it.
    if view.gpus.iter().any(|gpu| !gpu.is_available()) {
        return Vec::new();
    }
    let has_broken_driver =
        view.devices.is_empty() || subject.icds().iter().any(|icd| icd.trouble().is_some());
    let may_match = |(key, rule): &(Key, Rule)| {
        view.devices.iter().any(|device| rule.value.matches(&device.properties))
            || view.gpus.iter().any(|gpu| rule.value.matches(&subject.properties(gpu)))
            // A rule about a driver may well match once that driver works.
            || (has_broken_driver && rule.value.is_about_opencl())
            // This matches only while an override is set, which differs from shell to shell.
            || (*key == Key::Hide && rule.value.to_string() == "incompatible")
    };
    let mut idle = subject.rules.selectors();
    idle.retain(|it| {
        !may_match(it) && reported.iter().all(|problem| problem.origin != it.1.origin)
    });
    let finding = |(key, rule): (Key, Rule)| {
        let cause = format!("{} matches no device", cite(key.name(), &rule));
        let finding = Finding::problem(Id::RuleMatchesNothing, cause).suggest("clsteer list");
        subject.advise_editing_rule(finding, &rule.origin)
    };
    idle.into_iter().map(finding).collect()
}
