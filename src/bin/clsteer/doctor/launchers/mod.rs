//! Checks of the services, menu entries and Flatpaks that start a program with their own variables.

mod services;
mod variables;

use clsteer::config::{Rules, Source};
use clsteer::host::{Program, Variables};
use clsteer::plan::{AmdStart, Machine};

use super::finding::Finding;
use super::subject::Subject;
use crate::edit::app_blocks::AppBlock;
use crate::job::login;
use crate::survey::launchers::{Kind, Launcher};
use crate::system::users;

/// The launchers of a survey, with the rules that bear on them.
#[derive(Default)]
pub struct Launchers<'a> {
    pub all: Vec<Launched<'a>>,
    /// What the caller has stored. Under sudo that is not root's.
    callers_rules: Rules,
}

pub struct Launched<'a> {
    pub launcher: &'a Launcher,
    /// Those that it has, or would have with the drop-in.
    rules: Rules,
    has_block: bool,
}

impl<'a> Launchers<'a> {
    pub fn new(launchers: &'a [Launcher], variables: &Variables) -> Self {
        if launchers.is_empty() {
            return Self::default();
        }
        let callers = &users::only_home(&users::callers_variables(variables));
        let load = |variables: &_| Rules::load(Source::default(), variables, Program::default);
        let with_rules = |launcher: &'a Launcher| {
            let own = launcher.variables_for_rules(callers);
            let name = own.text("CLSTEER_APP");
            let has_block = AppBlock::all(&own).iter().any(|own| own.app.matches(name.as_slice()));
            Launched { launcher, rules: load(&own), has_block }
        };
        Self { all: launchers.iter().map(with_rules).collect(), callers_rules: load(callers) }
    }
}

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
    let mut inherited = Variables::default();
    let is_in_session = matches!(launcher.kind, Kind::MenuEntry | Kind::Flatpak);
    if is_in_session {
        inherited = subject.machine.environment.clone();
    }
    let mut machine = Machine {
        environment: inherited,
        amd_runtime: AmdStart::default(),
        cuda: None,
        ..subject.machine.clone()
    };
    if is_in_session && subject.has_logins() == Some(true) {
        let of_login = login::variables_on(&machine, &subject.launchers.callers_rules);
        machine.environment = machine.environment.with(&of_login);
    }
    Machine { environment: launcher.variables_over(machine.environment.clone()), ..machine }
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
