//! Checks of the services, menu entries and Flatpaks that start a program with their own variables.

pub mod services;
mod variables;

use clsteer::host::Variables;
use clsteer::plan::{AmdStart, Machine, drivers_variables};

use super::finding::Finding;
use super::launched::Launched;
use super::subject::Subject;
use crate::survey::launchers::{Kind, Launcher};

pub fn check(subject: &Subject) -> Vec<Finding> {
    let mut findings = Vec::new();
    for launched in &subject.launchers.all {
        let machine = &machine_of(launched, subject);
        let mut own = variables::check(launched, machine, subject);
        own.extend(services::access(launched, machine));
        // The drop-in could not give it what its own variables take away.
        if !own.iter().any(Finding::is_problem) {
            own.extend(services::rules(launched, machine, &subject.launchers.callers_rules));
        }
        findings.extend(own);
    }
    findings
}

/// With the variables that its program starts with, before any drop-in.
fn machine_of(Launched { launcher, .. }: &Launched, subject: &Subject) -> Machine {
    let inherited = match launcher.kind {
        Kind::MenuEntry | Kind::Flatpak => {
            drivers_variables(subject.shell.unwrap_or(&subject.machine.environment))
        }
        Kind::Service | Kind::UserService => Variables::default(),
    };
    Machine {
        environment: launcher.variables_over(inherited),
        amd_runtime: AmdStart::default(),
        cuda: None,
        ..subject.machine.clone()
    }
}

/// As a sentence starts.
fn title(Launcher { kind, name, .. }: &Launcher) -> String {
    match kind {
        Kind::Service => format!("The service {name}"),
        Kind::UserService => format!("Your service {name}"),
        Kind::MenuEntry => format!("The menu entry {name}"),
        Kind::Flatpak if name == "global" => "Every Flatpak".into(),
        Kind::Flatpak => format!("The Flatpak {name}"),
    }
}
