//! Checks that clsteer reaches programs.

use clsteer::config::Rules;

use super::finding::Finding;
use super::id::Id;
use super::subject::Subject;
use crate::survey::{Setup, State};
use crate::system::shell::{quote, sudo_clsteer};

pub fn check(subject: &Subject) -> Vec<Finding> {
    let Some(setup) = subject.setup else { return Vec::new() };
    let checks =
        [not_installed(setup, subject), conda(setup), without_layers(setup, subject), sudo(setup)];
    checks.into_iter().flatten().collect()
}

fn not_installed(setup: &Setup, subject: &Subject) -> Option<Finding> {
    if setup.installed
        || setup.dead_path.is_some()
        || setup.entries.iter().any(|entry| entry.is_lost_clsteer() || entry.is_broken_clsteer())
    {
        return None;
    }
    let says_anything = |rules: &Rules| {
        !rules.selectors().is_empty() || !rules.skip_drivers.is_empty() || rules.names.is_some()
    };
    let cause = "clsteer is not installed, so it steers only what `clsteer run` starts";
    let finding = Finding::problem(Id::NotInstalled, cause).install(None, false);
    Some(finding.only_a_note_if(!says_anything(subject.rules)))
}

fn conda(setup: &Setup) -> Option<Finding> {
    let prefix = &setup.conda.as_ref().filter(|conda| !conda.installed)?.prefix;
    let cause = format!(
        "The loader of the conda environment {prefix} reads only its own prefix, so a system install \
         of clsteer does not reach its programs"
    );
    let finding = Finding::problem(Id::CondaNotReached, cause).install(Some(prefix), false);
    Some(finding.say("Or, for one program:").run("clsteer run -- python"))
}

fn without_layers(setup: &Setup, subject: &Subject) -> Option<Finding> {
    let loader = setup.loader.as_ref()?;
    let loads_drivers =
        setup.entries.iter().any(|entry| entry.state == State::Works && !entry.exclusive);
    if loader.has_layers || !loads_drivers {
        return None;
    }
    let cause = format!(
        "The loader {} has no layers, so under it clsteer steers devices but cannot order or drop \
         platforms",
        loader.path.display()
    );
    // A single platform has no order, and `--fix` is not to move a vendor's file for nothing.
    let finding = Finding::problem(Id::LoaderWithoutLayers, cause).install(None, true);
    Some(finding.only_a_note_if(subject.platforms.len() < 2))
}

fn sudo(setup: &Setup) -> Option<Finding> {
    let names: Vec<&str> = setup.host.lost_variables.iter().map(String::as_str).collect();
    if names.is_empty() {
        return None;
    }
    let cause = format!(
        "sudo did not pass on your {}, so your programs may meet what this check did not",
        names.join(", ")
    );
    let flag = format!("sudo --preserve-env={}", quote(names.join(",")));
    let finding = Finding::note(Id::VariablesNotPassedOn, cause)
        .say("Run `clsteer doctor` without sudo too, or:")
        .run(format!("{} doctor", sudo_clsteer().replacen("sudo", &flag, 1)));
    Some(finding)
}
