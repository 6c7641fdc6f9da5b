//! Checks of drivers that fail, alone or together.

use clsteer::config::{Driver, Key, Rules};
use clsteer::opencl::model::Device;

use super::finding::{Finding, Remedy};
use super::id::Id;
use super::subject::Subject;
use super::{loading, trials};
use crate::survey::{Conflict, Entry, LAST_WORDS, State};
use crate::system::shell::quote;

pub fn check(subject: &Subject, earlier: &[Finding]) -> Vec<Finding> {
    let Some(setup) = subject.setup else { return Vec::new() };
    let mut by_library: Vec<Vec<&Entry>> = Vec::new();
    let is_driver = |entry: &&Entry| {
        !entry.is_lost_clsteer() && !entry.is_broken_clsteer() && !setup.is_superseded(entry)
    };
    for entry in setup.entries.iter().filter(is_driver) {
        match by_library.iter_mut().find(|entries| entries[0].library == entry.library) {
            Some(entries) => entries.push(entry),
            None => by_library.push(vec![entry]),
        }
    }
    by_library.retain(|entries| setup.dead_path.iter().all(|dead| dead.path != entries[0].library));

    let mut findings: Vec<Finding> =
        by_library.iter().filter_map(|entries| about(entries, subject, earlier)).collect();
    findings.extend(setup.conflict.iter().map(|conflict| conflicting(conflict, subject)));
    let in_conflict: Vec<&String> =
        setup.conflict.iter().flat_map(|pair| &pair.libraries).collect();
    for entries in by_library.iter().filter(|entries| !in_conflict.contains(&&entries[0].library)) {
        findings.extend(loads_although_skipped(entries, subject));
    }
    findings.extend(duplicates(subject));
    findings
}

/// All of `entries` name one library.
fn about(entries: &[&Entry], subject: &Subject, earlier: &[Finding]) -> Option<Finding> {
    let entry = entries[0];
    if let Some(cure) = trials::cure_for(entry, subject) {
        return trials::finding(entry, cure, subject, earlier);
    }
    let mut cause = entry.trouble()?;
    for file in entries[1..].iter().flat_map(|other| &other.file) {
        cause += &format!(". {file} names it too");
    }
    match entry.state {
        State::DoesNotLoad if loading::is_replaced(entry, subject) => {
            Some(loading::finding(entries, cause, subject))
        }
        State::DoesNotLoad => {
            Some(loading::finding(entries, cause, subject).explaining_driver(&entry.library))
        }
        State::Crashes | State::Hangs => Some(failing(entry, cause, subject)),
        _ => None,
    }
}

fn failing(entry: &Entry, cause: String, subject: &Subject) -> Finding {
    let id = if entry.state == State::Hangs { Id::DriverHangs } else { Id::DriverCrashes };
    if is_kept_out(&entry.library, subject) {
        return Finding::note(id, cause).say("It is skipped, so programs do not load it.");
    }
    let finding = Finding::problem(id, cause).explaining_driver(&entry.library);
    let advice = if entry.detail.contains(LAST_WORDS) {
        "Mend what it names"
    } else {
        "Reinstall or upgrade it"
    };
    if subject.unsteered.devices.is_empty() {
        return finding.say(format!("No other driver has a device. {advice}."));
    }
    skip(finding.say(format!("{advice}, or keep it out of programs.")), &entry.library, subject)
}

/// Whether the library is kept out of every program already.
fn is_kept_out(library: &str, subject: &Subject) -> bool {
    let mut entries = subject.entries().iter().filter(|entry| entry.library == library);
    subject.rules.skips_library(library).is_some() && entries.all(|entry| entry.exclusive)
}

/// The item of `skip-drivers` for this library, and for no other.
fn name_to_skip(library: &str, subject: &Subject) -> String {
    let driver = Driver::of_library(library);
    let shares_family = subject.entries().iter().any(|other| {
        other.library != library && Driver::of_library(&other.library).family == driver.family
    });
    match driver.family {
        Some(family) if !shares_family => family.name().to_owned(),
        _ => driver.file_name().to_owned(),
    }
}

fn skip_for_one_program(finding: Finding, name: &str) -> Finding {
    finding
        .say("For one program:")
        .run(format!("clsteer run --skip-drivers {} -- clinfo", quote(name)))
}

fn skip(finding: Finding, library: &str, subject: &Subject) -> Finding {
    if subject.rules.skips_library(library).is_some() {
        return finding.say("It is skipped, but the loader still loads it:").install(None, true);
    }
    let name = name_to_skip(library, subject);
    let finding = skip_for_one_program(finding, &name);
    if skips_a_working_twin(&name, library, subject) {
        return finding.say("That skips its other build too. For all programs, remove this one.");
    }
    finding
        .say(format!("For all, put skip-drivers = [{name:?}] into /etc/clsteer/config.toml, and:"))
        .remedy(Remedy::Add(Key::SkipDrivers, vec![name]))
        .install(None, true)
}

/// Two builds of a driver can have one file name, and no rule tells those apart.
fn skips_a_working_twin(name: &str, library: &str, subject: &Subject) -> bool {
    let mut working = subject.entries().iter().filter(|entry| entry.devices > 0);
    working.any(|entry| {
        entry.library != library && Driver::of_library(&entry.library).file_name() == name
    })
}

fn conflicting(conflict: &Conflict, subject: &Subject) -> Finding {
    let (libraries, cause) = (&conflict.libraries, conflict.trouble());
    if libraries.iter().any(|library| is_kept_out(library, subject)) {
        return Finding::note(Id::DriverConflict, cause)
            .say("One is skipped, so programs do not load both.");
    }
    let finding = Finding::problem(Id::DriverConflict, cause);
    let is_skipped = |library: &str| subject.rules.skips_library(library).is_some();
    let can_go = |library: &&String| is_skipped(library) || loses_no_gpu(library, subject);
    let least_wanted =
        |library: &&String| (is_skipped(library), Driver::of_library(library).rank());
    match libraries.iter().filter(can_go).max_by_key(least_wanted) {
        Some(library) => skip(finding, library, subject),
        None => {
            let names = libraries.iter().map(|library| name_to_skip(library, subject));
            let finding = finding.say("Each has a GPU that the others lack, so choose.");
            names.fold(finding, |finding, name| skip_for_one_program(finding, &name))
        }
    }
}

/// Whether other drivers offer every GPU of this one.
fn loses_no_gpu(library: &str, subject: &Subject) -> bool {
    // A platform has the library's path, where its `.icd` file may have a bare name.
    let wanted = Driver::of_library(library);
    let is_it = |driver: &Driver| driver.file_name() == wanted.file_name();
    let of_others = subject.gpus_of(|driver| !is_it(driver));
    let mut own = subject.unsteered.devices.iter().filter(|device| is_it(&device.driver));
    own.all(|device| {
        !device.facts.kind.is_gpu()
            || device.facts.is_duplicate()
            || device.facts.address.is_some_and(|address| of_others.contains(&address))
    })
}

/// A driver can crash one program as it loads, although it works for us.
fn loads_although_skipped(entries: &[&Entry], subject: &Subject) -> Option<Finding> {
    let entry = entries.iter().find(|entry| !entry.exclusive && entry.trouble().is_none())?;
    let is_in_file = |rules: &Rules| {
        rules.skips_library(&entry.library).is_some_and(|rule| rule.origin.line().is_some())
    };
    let is_skipped =
        is_in_file(subject.rules) || subject.apps.iter().any(|app| is_in_file(&app.own));
    if !is_skipped || !matches!(entry.state, State::Works | State::NoPlatform) {
        return None;
    }
    let cause = format!(
        "{} is in `skip-drivers`, but the loader still loads it, so it can still crash a program",
        entry.title()
    );
    Some(Finding::note(Id::SkippedDriverLoads, cause).install(None, true))
}

fn duplicates(subject: &Subject) -> Option<Finding> {
    let view = &subject.view;
    let twice: Vec<&Device> = view.visible().filter(|device| device.facts.is_duplicate()).collect();
    let library = &twice.first()?.driver.library;
    let names: Vec<String> = twice.iter().map(|device| view.describe(device)).collect();
    let cause = format!(
        "Programs see one GPU twice, as a preferred driver offers it too: {}",
        names.join(", ")
    );
    let finding = Finding::note(Id::DuplicateGpu, cause);
    if !loses_no_gpu(library, subject) {
        return Some(finding.run("clsteer hide duplicate"));
    }
    let name = twice[0].driver.name();
    let advice = format!(
        "A program can die in that driver even if its devices are hidden. To keep it out of all, put \
         skip-drivers = [{name:?}] into the config file."
    );
    Some(skip_for_one_program(finding.say(advice), &name))
}
