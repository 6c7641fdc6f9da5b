//! Checks that our layer keeps a hidden GPU from Vulkan's compute programs here.

use clsteer::config::{Api, Facts};
use clsteer::plan::{Plan, vulkan};

use super::finding::Finding;
use super::id::Id;
use super::subject::Subject;
use crate::job::login;
use crate::system::shell::sudo_clsteer;

const ID: Id = Id::ApisDisagree;

pub fn check(subject: &Subject, earlier: &[Finding]) -> Option<Finding> {
    let has_layer = subject.setup?.installation.vulkan_layer?;
    // With nothing installed, the finding about that says it all.
    if !subject.has_api(Api::Vulkan) || !subject.is_installed() {
        return None;
    }
    let cause = format!("Vulkan still sees {}, which the rules hide", hidden_gpus(subject)?);
    let finding = Finding::note(ID, cause);
    if !subject.rules.steers(Api::Vulkan) {
        let finding = finding.say("The setting `apis` leaves Vulkan out. For one program:");
        return Some(finding.run("clsteer run --apis vulkan -- PROGRAM"));
    }
    let is_enabled = subject.shell.map(|shell| shell.get(vulkan::ENABLE) == Some(vulkan::ENABLED));
    // `run` and `env` bring their own manifest.
    if subject.is_steered_by_command() && is_enabled == Some(true) {
        return None;
    }
    let install = |finding: Finding| finding.run(format!("{} install", sudo_clsteer()));
    if !has_layer && subject.has_logins() == Some(true) {
        return Some(install(finding.say("Its loader lacks clsteer's layer. To mend that:")));
    }
    // A finding about HIP or CUDA then has the same cause.
    let steers_those = subject.rules.steers(Api::Hip) && subject.rules.steers(Api::Cuda);
    if steers_those && earlier.iter().any(|found| found.id == ID) {
        return None;
    }
    if subject.has_logins() != Some(true) {
        return Some(install(finding.say("No login is set up to steer it. To mend that:")));
    }
    if !login::enables_vulkan_layer(subject.rules, &subject.machine.environment)
        || subject.is_steered_by_command()
    {
        return Some(finding.say("To steer Vulkan too:").run("clsteer run -- PROGRAM"));
    }
    let shell = subject.shell.filter(|_| is_enabled == Some(false))?;
    Some(finding.say("Log in again. For this shell:").run(login::command_for_this_shell(shell)))
}

fn hidden_gpus(Subject { machine, rules, view, .. }: &Subject) -> Option<String> {
    let devices: Vec<&Facts> = view.devices.iter().map(|device| &device.facts).collect();
    let of = |rules| Plan::new(machine, rules, Some(&devices)).vulkan;
    let no_rules = Default::default();
    let (all, visible) = (of(&no_rules), of(rules));
    let hidden = all.iter().filter(|gpu| !visible.contains(gpu));
    let hidden: Vec<String> = hidden.map(ToString::to_string).collect();
    (!hidden.is_empty()).then(|| hidden.join(", "))
}
