//! The rules that bear on each service, menu entry and Flatpak of a survey.

use clsteer::config::{Rules, Source};
use clsteer::host::{Program, Variables};

use crate::edit::app_blocks::AppBlock;
use crate::survey::launchers::Launcher;
use crate::system::users;

/// The launchers of a survey, with the rules that bear on them.
#[derive(Default)]
pub struct Launchers<'a> {
    pub all: Vec<Launched<'a>>,
    /// What the caller has stored. Under sudo that is not root's.
    pub callers_rules: Rules,
}

pub struct Launched<'a> {
    pub launcher: &'a Launcher,
    /// Those that it has, or would have with the drop-in.
    pub rules: Rules,
    pub has_block: bool,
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
