//! Finds what starts a GPU program with environment variables of its own.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use clsteer::policy::amd;
use clsteer::sys::text::file_name;
use clsteer::sys::{Env, fs};
use serde::{Deserialize, Serialize};

use crate::sys::key_file::{self, Line};
use crate::sys::users;
use crate::systemd::unit::{Manager, Setting, UnitName};
use crate::systemd::{drop_in, services};

// Finds what starts a GPU program with variables of its own, where the user's shell plays no part.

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
    pub env: Vec<Setting>,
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
pub fn all(env: &Env) -> Vec<Launcher> {
    let mut all = services(env);
    if is_this_machine(env) {
        let callers = &users::Invoker::new(env.clone()).env;
        all.extend(menu_entries(callers));
        all.extend(flatpak_overrides(callers));
    }
    all
}

pub fn services(env: &Env) -> Vec<Launcher> {
    if is_this_machine(env) {
        services::with_gpus(&users::Invoker::new(env.clone()).env)
    } else {
        Vec::new()
    }
}

/// No program here meets the GPUs of another sysfs tree.
fn is_this_machine(env: &Env) -> bool {
    env.path("CLSTEER_SYSFS").is_none()
}

/// Whether it chooses GPUs or their ISA.
fn is_gpus_variable(name: &str) -> bool {
    name == amd::ROCR_VISIBLE_DEVICES
        || amd::API_MASKS.contains(&name)
        || name.starts_with(amd::OVERRIDE)
}

/// Whether it is a driver's or clsteer's. Other environment variables may hold secrets.
pub fn is_reported(name: &str) -> bool {
    is_gpus_variable(name) || name == "CUDA_DEVICE_ORDER" || name.starts_with("CLSTEER_")
}

pub fn is_clsteer(word: &str) -> bool {
    file_name(word) == "clsteer"
}

impl Launcher {
    pub fn new(kind: Kind, name: String, mut env: Vec<Setting>) -> Self {
        env.retain(|setting| is_reported(&setting.name));
        let (is_steered, is_wrapped, missing_groups) = (false, false, Vec::new());
        Self { kind, name, is_steered, is_wrapped, missing_groups, env }
    }

    pub fn sets_gpus_variable(&self) -> bool {
        self.env.iter().any(|setting| is_gpus_variable(&setting.name))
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
    pub fn variables_over(&self, mut env: Env) -> Env {
        self.env.iter().for_each(|own| env.set(&own.name, &own.value));
        env
    }

    /// The variables by which a steered service finds its rules. `callers` lead to a user's file.
    pub fn variables_for_rules(&self, callers: &Env) -> Env {
        let own = self.variables_over(users::only_home(callers));
        match self.unit() {
            Some((name, manager)) => own.with(&drop_in::choice_of_rules(&name, manager, &own)),
            None => own,
        }
    }

    /// Those that may name a user or the host.
    pub fn texts_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let of_variables = self.env.iter_mut().flat_map(|own| [&mut own.file, &mut own.value]);
        of_variables.chain(&mut self.missing_groups).chain([&mut self.name])
    }
}

// Finds the menu entries and Flatpak overrides that set a GPU's variable.

/// One for each `Exec` line. An entry hides a later one of its name.
pub fn menu_entries(callers: &Env) -> Vec<Launcher> {
    let mut data = Vec::from_iter(users::data_home(callers));
    match callers.paths("XDG_DATA_DIRS") {
        named if named.is_empty() => data.extend(["/usr/local/share".into(), "/usr/share".into()]),
        named => data.extend(named),
    }
    let mut names = BTreeSet::new();
    let mut paths: Vec<PathBuf> =
        data.iter().flat_map(|path| fs::sorted_entries(&path.join("applications"))).collect();
    paths.retain(|path| names.insert(name_of(path)));
    let autostart = users::config_home(callers).map(|home| home.join("autostart"));
    paths.extend(autostart.iter().flat_map(|directory| fs::sorted_entries(directory)));
    paths.retain(|path| path.extension().is_some_and(|end| end == "desktop"));

    let mut found = Vec::new();
    for path in paths {
        let commands = key_file::lines_of(&path).into_iter().filter(|line| line.key == "Exec");
        found.extend(commands.map(|line| of_command(&path, &line)));
    }
    found.retain(Launcher::sets_gpus_variable);
    found
}

/// It may be `env`, `sh -c "..."` or `flatpak run --env=...`, so we go by words alone.
fn of_command(path: &Path, line: &Line) -> Launcher {
    let text = line.value.replace(['"', '\'', '\\'], "");
    let words = || text.split([' ', '\t', ';']).map(|word| word.trim_start_matches("--env="));
    let assignments = words().filter_map(|word| word.split_once('='));
    let env = assignments
        .filter(|(_, value)| !value.contains('$'))
        .map(|(name, value)| Setting::new(name, value, path, line.number));
    Launcher {
        is_wrapped: words().any(is_clsteer),
        ..Launcher::new(Kind::MenuEntry, name_of(path), env.collect())
    }
}

/// Each file is named after its app, or `global`.
pub fn flatpak_overrides(callers: &Env) -> Vec<Launcher> {
    let installations = [Some("/var/lib".into()), users::data_home(callers)].into_iter().flatten();
    let paths =
        installations.flat_map(|data: PathBuf| fs::sorted_entries(&data.join("flatpak/overrides")));
    // Flatpak applies the global files first, and of each pair the user's last.
    let (global, own): (Vec<_>, Vec<_>) = paths.partition(|path| path.ends_with("global"));
    let names: BTreeSet<String> = global.iter().chain(&own).map(|path| name_of(path)).collect();
    let mut found = Vec::new();
    for name in names {
        let mut env: Vec<Setting> = Vec::new();
        for path in global.iter().chain(own.iter().filter(|path| path.ends_with(&name))) {
            let lines = key_file::lines_of(path).into_iter();
            for Line { number, key, value, .. } in
                lines.filter(|line| line.section == "Environment")
            {
                env.retain(|earlier| earlier.name != key);
                // That is how an override unsets a variable.
                if !value.is_empty() {
                    env.push(Setting::new(&key, &value, path, number));
                }
            }
        }
        let is_own = |setting: &Setting| {
            Path::new(&setting.file).ends_with(&name) && is_gpus_variable(&setting.name)
        };
        if env.iter().any(is_own) {
            found.push(Launcher::new(Kind::Flatpak, name, env));
        }
    }
    found
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
