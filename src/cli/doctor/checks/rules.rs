//! Checks that the rules can be read, and do something.

use clsteer::config::error::cite;
use clsteer::config::{Api, AssumeTrue, Key, Origin, Problem, Rule, Rules, Selector};
use clsteer::gpu::{Gpu, Kind};
use clsteer::opencl::View;
use clsteer::policy::Verdict;
use clsteer::sys::text::quoted;

use crate::doctor::finding::{Finding, Id, Remedy};
use crate::doctor::subject::{AppRules, Subject, describe};
use crate::edit::apps::AppBlock;
use crate::probe::stable_selector;
use crate::sys::output::quote;

/// However long the file, a few of its mistakes are enough to go on with.
const MAX_MISTAKES: usize = 10;

pub fn check(subject: &Subject, earlier: &[Finding]) -> Vec<Finding> {
    let Subject { rules, view, .. } = subject;
    let broken = |problem: &Problem| {
        subject.advise_going_to(
            Finding::problem(Id::BrokenConfig, problem.to_string()),
            &problem.origin,
        )
    };
    let mut findings: Vec<Finding> = rules.problems.iter().take(MAX_MISTAKES).map(broken).collect();

    let failed = match subject.computes_without_opencl() {
        true => view.bad_indexes(rules),
        false => view.problems(rules),
    };
    let mut unmatched = failed_pins(&failed, rules, None, subject, earlier);
    unmatched.extend(idle_rules(&failed, subject));
    for app in pinned_apps(subject) {
        let full = AppBlock::full_rules(&app.name, &app.env);
        let mut failed_for_app =
            View::new(subject.machine, subject.platforms, &full).problems(&full);
        failed_for_app.retain(|problem| !failed.contains(problem));
        unmatched.extend(failed_pins(&failed_for_app, &full, Some(app), subject, earlier));
    }
    findings.extend(unmatched.into_iter().take(MAX_MISTAKES));

    if findings.is_empty() && failed.is_empty() {
        findings.extend(all_hidden(subject, earlier));
    }
    if rules.is_disabled {
        let finding = Finding::note(Id::Disabled, "CLSTEER_DISABLE is set, so nothing is steered");
        findings.push(subject.advise_unsetting(finding, "CLSTEER_DISABLE"));
    }
    findings.extend(subject.apps.iter().filter_map(unknown_program));
    findings
}

/// The blocks whose pins are worth judging with all of their program's rules. Each costs a reading
/// of the whole configuration, so we take a few: first those that seem to leave no device.
fn pinned_apps<'s>(Subject { apps, rules, view, .. }: &'s Subject) -> Vec<&'s AppRules> {
    let is_unhidden = |properties, rules| {
        Verdict::by_hide_and_show(properties, AssumeTrue::default(), rules).is_visible()
    };
    let devices = view.devices.iter().map(|device| &device.properties);
    let devices: Vec<_> =
        devices.map(|properties| (properties, is_unhidden(properties, rules))).collect();
    let mut pinned: Vec<&AppRules> = apps.iter().filter(|app| app.own.only.is_some()).collect();
    pinned.sort_by_cached_key(|AppRules { own, .. }| {
        devices.iter().any(|&(properties, is_unhidden_for_all)| {
            let is_named = |list: &[Rule]| list.iter().any(|rule| rule.value.matches(properties));
            is_named(own.pinned())
                && is_unhidden(properties, own)
                && (is_unhidden_for_all || own.show.as_deref().is_some_and(is_named))
        })
    });
    pinned.truncate(2 * MAX_MISTAKES);
    pinned
}

fn all_hidden(subject: &Subject, earlier: &[Finding]) -> Option<Finding> {
    let Subject { rules, view, unsteered, .. } = subject;
    if view.has_visible_device() || subject.computes_without_opencl() {
        return None;
    }
    let hiding = view.devices.iter().find_map(|device| match view.verdict(device) {
        Verdict::Hidden(rule) => Some((cite("hide", rule), &rule.origin)),
        _ => None,
    });
    let skipping_driver = unsteered.devices.iter().find_map(|device| rules.skips(&device.driver));
    let skipping_gpu =
        view.gpus.iter().find_map(|gpu| rules.skips_gpu(&subject.properties_of(gpu)));
    let culprit = hiding
        .or(skipping_driver.map(|rule| (cite("skip-drivers", rule), &rule.origin)))
        .or(skipping_gpu.map(|rule| (cite("skip-gpus", rule), &rule.origin)));

    // With no device even before the rules, or none in the grant, an earlier problem says why.
    let has_empty_grant = view.allocation.as_ref().is_some_and(|grant| grant.gpus.is_empty());
    // `skip-gpus` empties even the unsteered view, but not a program that we do not reach yet.
    let works_today = subject.observation_of(Api::OpenCl).is_some_and(|found| found.now.has_gpu());
    if ((unsteered.devices.is_empty() && !works_today) || has_empty_grant)
        && earlier.iter().any(Finding::is_problem)
    {
        return None;
    }
    // The rules leave a card, and only its driver is missing. Before an installation the finding
    // stays, as it keeps `--fix` from putting into force what would empty OpenCL.
    let is_left =
        |gpu: &Gpu| subject.observations().iter().any(|found| found.planned.contains(&gpu.address));
    let awaits_driver = |gpu: &Gpu| {
        let is_why = |finding: &Finding| finding.is_problem() && finding.explains(gpu.vendor());
        is_left(gpu) && earlier.iter().any(is_why)
    };
    if subject.is_installed() && unsteered.gpus_without_device().into_iter().any(awaits_driver) {
        return None;
    }
    Some(match culprit {
        Some((rule, origin)) => {
            let finding =
                Finding::problem(Id::AllHidden, format!("No device is left after {rule}"));
            subject.advise_going_to(finding.run("clsteer list"), origin)
        }
        None => Finding::problem(Id::AllHidden, "The rules hide every device")
            .say("See which rule hides what:")
            .run("clsteer list"),
    })
}

fn failed_pins(
    problems: &[Problem],
    rules: &Rules,
    app: Option<&AppRules>,
    subject: &Subject,
    earlier: &[Finding],
) -> Vec<Finding> {
    let is_pinned =
        |gpu: &Gpu| rules.pinned().iter().any(|pin| pin.value.matches(&subject.properties_of(gpu)));
    // The pin is right, and will hold again once its GPU has a driver.
    let is_explained = subject.unsteered.gpus_without_device().into_iter().any(|gpu| {
        is_pinned(gpu)
            && earlier.iter().any(|finding| finding.is_problem() && finding.explains(gpu.vendor()))
    });
    let finding = |problem: &Problem| {
        let for_app = app.map(|app| format!("For {}, ", quoted(&app.name))).unwrap_or_default();
        let finding = Finding::problem(Id::RuleMatchesNothing, format!("{for_app}{problem}"));
        match rules.pinned() {
            [pin] if pin.origin.line().is_some() => advise_on_pin(finding, pin, app, subject),
            _ => subject.advise_going_to(finding, &problem.origin),
        }
    };
    if is_explained { Vec::new() } else { problems.iter().map(finding).collect() }
}

/// The one GPU that a pin on an empty slot, or on another card's, was probably for.
fn moved_card<'s>(pin: &Selector, subject: &'s Subject) -> Option<&'s Gpu> {
    let (address, rest) = stable_selector::split_address(pin)?;
    let mut cards: Vec<&Gpu> = subject.view.gpus.iter().collect();
    cards.retain(|gpu| {
        gpu.has_compute_vendor()
            && rest.may_match(&subject.properties_of(gpu), AssumeTrue::WHOLE_GPU)
    });
    if cards.iter().any(|gpu| gpu.address == address) {
        return None;
    }
    // An iGPU cannot have been moved.
    cards.retain(|gpu| gpu.kind != Kind::Integrated && gpu.is_available());
    if let [card] = cards[..] { Some(card) } else { None }
}

fn advise_on_pin(
    mut finding: Finding,
    pin: &Rule,
    app: Option<&AppRules>,
    subject: &Subject,
) -> Finding {
    let (Some(card), Origin::Line(path, _)) = (moved_card(&pin.value, subject), &pin.origin) else {
        let is_systems =
            matches!(&pin.origin, Origin::Line(path, _) if path.starts_with("/etc/clsteer"));
        let sudo = if is_systems { "sudo " } else { "" };
        let flag = app.map(|app| format!(" --app {}", quote(&app.name))).unwrap_or_default();
        return subject
            .advise_going_to(finding, &pin.origin)
            .say("Or remove the pin, with that file's `hide` and `show`:")
            .run(format!("{sudo}clsteer reset{flag}"));
    };
    finding.cause += &format!(". If the card was moved, it is now {}", describe(card));
    let selector = stable_selector::following(&pin.value, card, &subject.view.gpus).to_string();
    let command = if path.starts_with("/etc/clsteer") { "sudo clsteer pin" } else { "clsteer pin" };
    match app {
        Some(app) => {
            finding.run(format!("{command} --app {} {}", quote(&app.name), quote(selector)))
        }
        None => finding.run(format!("{command} {}", quote(&selector))).remedy(Remedy::Replace(
            Key::Only,
            vec![selector],
            Some(path.to_path_buf()),
        )),
    }
}

fn idle_rules(reported: &[Problem], subject: &Subject) -> Vec<Finding> {
    let Subject { rules, view, .. } = subject;
    // Of a GPU that a job or a container does not have, we may know too little to match it.
    if view.gpus.iter().any(|gpu| !gpu.is_available()) {
        return Vec::new();
    }
    let mut idle = rules.selectors();
    idle.retain(|(_, rule)| {
        !view.devices.iter().any(|device| rule.value.matches(&device.properties))
    });
    idle.retain(|(_, rule)| {
        !view.gpus.iter().any(|gpu| rule.value.matches(&subject.properties_of(gpu)))
    });
    // A rule about a driver that is broken may well match once that is mended.
    if view.devices.is_empty() || subject.entries().iter().any(|entry| entry.trouble().is_some()) {
        idle.retain(|(_, rule)| !rule.value.is_about_opencl());
    }
    idle.retain(|(_, rule)| reported.iter().all(|problem| problem.origin != rule.origin));
    // `hide incompatible` matches only while an override is set, which differs from shell to shell.
    idle.retain(|(key, rule)| {
        (*key, rule.value.to_string().as_str()) != (Key::Hide, "incompatible")
    });
    let finding = |(key, rule): (Key, Rule)| {
        let cause = format!("{} matches no device", cite(key.name(), &rule));
        let finding = Finding::problem(Id::RuleMatchesNothing, cause).run("clsteer list");
        subject.advise_going_to(finding, &rule.origin)
    };
    idle.into_iter().map(finding).collect()
}

fn unknown_program(app: &AppRules) -> Option<Finding> {
    let (name, similar) = (quoted(&app.name), quoted(app.similar_program.as_ref()?));
    let cause = format!("There are rules for {name}, but no such program; did you mean {similar}?");
    let finding = Finding::note(Id::UnknownProgram, cause).say("Correct its `match`, or:");
    Some(finding.run(format!("clsteer reset --app {}", quote(&app.name))))
}
