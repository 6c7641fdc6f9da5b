//! Finds what starts a GPU program with variables of its own, where the user's shell plays no part.

pub mod desktop;
mod holders;
mod services;

use clsteer::host::Variables;
use clsteer::host::text::file_name;
use clsteer::plan::{hip, rocr};
use serde::{Deserialize, Serialize};

use crate::service::{Manager, Setting, UnitName, drop_in};
use crate::system::users;
pub use holders::unit_in;

/// This is a `[[setup.launcher]]` of a machine file, so a field may be added but never renamed.
#[derive(Serialize, Deserialize)]
pub struct Launcher {
    pub kind: Kind,
    /// Of the unit, the entry's file, or the app.
    pub name: String,
    /// It has our drop-in.
    #[serde(default)]
    pub is_steered: bool,
    /// Its command is `clsteer run`.
    #[serde(default)]
    pub is_wrapped: bool,
    /// The groups of the GPUs' device files that its user may not open.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missing_groups: Vec<String>,
    /// Only those of the drivers and of clsteer, as others may hold secrets.
    #[serde(rename = "variable", default, skip_serializing_if = "Vec::is_empty")]
    pub variables: Vec<Setting>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Service,
    UserService,
    MenuEntry,
    Flatpak,
}

/// The services, and then the rest. Under sudo the caller's count, and not root's.
pub fn all(variables: &Variables) -> Vec<Launcher> {
    let mut all = services(variables);
    if is_this_machine(variables) {
        let callers = &users::callers_variables(variables);
        all.extend(desktop::menu_entries(callers));
        all.extend(desktop::flatpak_overrides(callers));
    }
    all
}

pub fn services(variables: &Variables) -> Vec<Launcher> {
    if is_this_machine(variables) {
        services::with_gpus(&users::callers_variables(variables))
    } else {
        Vec::new()
    }
}

/// No program here meets the GPUs of another sysfs tree.
fn is_this_machine(variables: &Variables) -> bool {
    variables.path("CLSTEER_SYSFS").is_none()
}

/// Whether it chooses GPUs or their ISA.
fn is_gpus_variable(name: &str) -> bool {
    name == rocr::VISIBLE_DEVICES
        || hip::INNER_LISTS.contains(&name)
        || name.starts_with(rocr::OVERRIDE)
}

/// Whether it is a driver's or clsteer's. Other environment variables may hold secrets.
fn is_reported(name: &str) -> bool {
    is_gpus_variable(name) || name == "CUDA_DEVICE_ORDER" || name.starts_with("CLSTEER_")
}

fn is_clsteer(word: &str) -> bool {
    file_name(word) == "clsteer"
}

impl Launcher {
    fn new(kind: Kind, name: String, mut variables: Vec<Setting>) -> Self {
        variables.retain(|setting| is_reported(&setting.name));
        let (is_steered, is_wrapped, missing_groups) = (false, false, Vec::new());
        Self { kind, name, is_steered, is_wrapped, missing_groups, variables }
    }

    fn sets_gpus_variable(&self) -> bool {
        self.variables.iter().any(|setting| is_gpus_variable(&setting.name))
    }

    /// `None` for what is no service.
    pub fn unit(&self) -> Option<(UnitName, Manager)> {
        let manager = match self.kind {
            Kind::Service => Manager::System,
            Kind::UserService => Manager::User,
            Kind::MenuEntry | Kind::Flatpak => return None,
        };
        Some((self.name.parse().ok()?, manager))
    }

    /// Adds its own variables to these.
    pub fn variables_over(&self, mut variables: Variables) -> Variables {
        self.variables.iter().for_each(|own| variables.set(&own.name, &own.value));
        variables
    }

    /// The variables by which a steered service finds its rules. `callers` lead to a user's file.
    pub fn variables_for_rules(&self, callers: &Variables) -> Variables {
        let own = self.variables_over(users::only_home(callers));
        match self.unit() {
            Some((name, manager)) => own.with(&drop_in::choice_of_rules(&name, manager, &own)),
            None => own,
        }
    }

    /// Those that may name a user or the host.
    pub fn texts_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let of_variables =
            self.variables.iter_mut().flat_map(|own| [&mut own.file, &mut own.value]);
        of_variables.chain(&mut self.missing_groups).chain([&mut self.name])
    }
}
