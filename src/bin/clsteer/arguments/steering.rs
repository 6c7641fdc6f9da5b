//! The steering flags: as the highest source of settings, and as variables for a program.

use clsteer::config::{Apis, FORCE_HIDE_VARIABLE, Key, Problem, Source};
use clsteer::host::{Changes, Variables};

use super::groups::Flags;
use crate::failure::{Failure, Result};

/// A flag that has a value.
struct Given {
    key: Key,
    name: &'static str,
    value: String,
}

/// The APIs that the values of `--apis` name; `None` if there is no value.
pub fn parse_apis(values: &[String]) -> Result<Option<Apis>> {
    let (mut source, mut problems) = (Source::default(), Vec::new());
    source.set_named(Key::Apis, "--apis", &values.join(","), &mut problems);
    Failure::on_problems(&problems)?;
    Ok(source.apis)
}

impl Flags {
    fn given(&self) -> Vec<Given> {
        let all = [
            (Key::Only, "--only", &self.only[..]),
            (Key::Hide, "--hide", &self.hide),
            (Key::Show, "--show", &self.show),
            (Key::Order, "--order", &self.order),
            (Key::Apis, "--apis", &self.apis.values()),
            (Key::Names, "--names", self.names.as_slice()),
            (Key::Override, "--override", &self.overrides),
            (Key::SkipGpus, "--skip-gpus", &self.skip_gpus),
            (Key::SkipDrivers, "--skip-drivers", &self.skip_drivers),
        ];
        let mut given = Vec::new();
        for (key, name, values) in all {
            let value = values.join(",");
            if !values.is_empty() && key.is_set_by(&value) {
                given.push(Given { key, name, value });
            }
        }
        given
    }

    pub fn steer(&self) -> bool {
        !self.given().is_empty()
    }

    pub fn as_source(&self, problems: &mut Vec<Problem>) -> Source {
        let mut source = Source::default();
        for Given { key, name, value } in self.given() {
            source.set_named(key, name, &value, problems);
        }
        source
    }

    /// The variables that give a program the same rules.
    pub fn as_variables(&self, inherited: &Variables) -> Changes {
        let given = self.given();
        let has_show = given.iter().any(|flag| flag.key == Key::Show);
        let mut changes = Changes::default();
        let add_to = |name, value: String, changes: &mut Changes| {
            let list = inherited.with(changes).text(name).into_iter().chain([value]);
            changes.set(name, list.collect::<Vec<_>>().join(","));
        };
        // A `--show` outranks the `--hide` of an outer `run`, which thus becomes an ordinary one.
        if let (Some(outer_hide), true) = (inherited.text(FORCE_HIDE_VARIABLE), has_show) {
            add_to("CLSTEER_HIDE", outer_hide, &mut changes);
            changes.unset(FORCE_HIDE_VARIABLE);
        }
        for Given { key, value, .. } in given {
            let Some(name) = key.variable() else { continue };
            if key == Key::Hide && !has_show && inherited.text("CLSTEER_SHOW").is_some() {
                // In CLSTEER_HIDE it would be lifted by that `show`, which ranks below a flag.
                add_to(FORCE_HIDE_VARIABLE, value, &mut changes);
            } else if key.adds_up() {
                add_to(name, value, &mut changes);
            } else {
                changes.set(name, value);
            }
        }
        if let Some(app) = &self.app {
            changes.set("CLSTEER_APP", app);
        }
        changes
    }
}
