//! Checks that clsteer reaches the Flatpaks that use OpenCL.

use clsteer::plan::AmdStart;

use super::finding::{Finding, Remedy};
use super::id::Id;
use super::subject::Subject;
use crate::flatpak::Gap;
use crate::survey::flatpaks::{Flatpaks, Unreached};
use crate::system::shell::sudo_clsteer;

pub fn check(subject: &Subject) -> Vec<Finding> {
    let Some(flatpaks) = subject.setup.and_then(|setup| setup.flatpak.as_ref()) else {
        return Vec::new();
    };
    let unreached = flatpaks.unreached.iter().filter_map(|app| not_reached(app, flatpaks, subject));
    unreached.chain(stale_rules(flatpaks)).chain(rival(flatpaks)).collect()
}

/// An app for which clsteer would change nothing gets no finding.
fn not_reached(app: &Unreached, flatpaks: &Flatpaks, subject: &Subject) -> Option<Finding> {
    let Unreached { id, has_block, gap } = app;
    let has_rules = *has_block || !subject.rules.selectors().is_empty();
    let needs_cure =
        *gap != Gap::NoUsersRules && !AmdStart::new(subject.machine, subject.rules).is_empty();
    let lacks = match (has_rules, needs_cure) {
        (false, false) => return None,
        (true, false) => "Your rules do not reach",
        (false, true) => "What clsteer mends in AMD's runtime does not reach",
        (true, true) => "Neither your rules nor what clsteer mends in AMD's runtime reach",
    };
    let finding =
        Finding::problem(Id::FlatpakNotReached, format!("{lacks} the Flatpak {id}: {gap}"));
    Some(match (gap, gap.fix(id), &flatpaks.rival) {
        (Gap::NoLibrary, _, Some(rival)) => finding
            .say(format!("`install --flatpak` could hide the extension {rival}, so it refuses."))
            .only_a_note_if(true),
        (Gap::NoLibrary, Some(command), None) => finding.run(command).remedy(Remedy::Flatpak),
        (_, Some(command), _) => finding.run(command),
        (_, None, _) => {
            finding.say("`flatpak update` may bring another runtime.").only_a_note_if(true)
        }
    })
}

fn stale_rules(flatpaks: &Flatpaks) -> Option<Finding> {
    let cause =
        "The rules in /etc/clsteer have changed, and Flatpaks still have a copy of the old ones";
    flatpaks
        .has_stale_rules
        .then(|| Finding::problem(Id::FlatpakStaleRules, cause).install(None, false))
}

fn rival(flatpaks: &Flatpaks) -> Option<Finding> {
    let rival = flatpaks.rival.as_ref().filter(|_| flatpaks.has_extension)?;
    let cause = format!(
        "Flatpak mounts only one of clsteer's extension and {rival}, which may be the graphics driver"
    );
    let command = format!("{} uninstall --flatpak", sudo_clsteer());
    Some(Finding::problem(Id::FlatpakExtensionsClash, cause).run(command))
}
