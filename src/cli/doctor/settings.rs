//! Finds the lines of the usual shell and login files that set a variable. No file is run.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use clsteer::policy::amd;
use clsteer::sys::text::{decode, file_name};
use clsteer::sys::{Env, fs};
use serde::{Deserialize, Serialize};

use super::retries;
use crate::probe::sources::conda_prefix;
use crate::sys::key_file::{self, Line};
use crate::sys::users;
use crate::systemd::unit::{Manager, Setting, UnitName};
use crate::systemd::{drop_in, services};

/// A directory stands for the files in it.
const SYSTEM_FILES: [&str; 13] = [
    "/etc/environment",
    "/etc/environment.d",
    "/etc/security/pam_env.conf",
    "/etc/profile",
    "/etc/profile.d",
    "/etc/bash.bashrc",
    "/etc/bashrc",
    "/etc/zshenv",
    "/etc/zsh/zshenv",
    "/etc/zsh/zprofile",
    "/etc/zsh/zshrc",
    "/etc/fish/config.fish",
    "/etc/fish/conf.d",
];
const HOME_FILES: [&str; 16] = [
    ".pam_environment",
    ".config/environment.d",
    ".config/plasma-workspace/env",
    ".xprofile",
    ".xsessionrc",
    ".profile",
    ".bash_profile",
    ".bash_login",
    ".bashrc",
    ".bashrc.d",
    ".zshenv",
    ".zprofile",
    ".zshrc",
    ".config/fish/config.fish",
    ".config/fish/conf.d",
    ".config/fish/fish_variables",
];

/// This is a `[[setup.host.assignment]]` of a machine file.
#[derive(Serialize, Deserialize)]
pub struct Assignment {
    pub name: String,
    pub file: String,
    pub line: usize,
}

/// The lines that may have given a GPU's or the dynamic linker's variable the value that it has.
pub fn find(env: &Env) -> Vec<Assignment> {
    let (home, conda) = (env.home(), conda_prefix(env));
    let mut places = Vec::from(SYSTEM_FILES.map(PathBuf::from));
    places.extend(home.iter().flat_map(|home| HOME_FILES.map(|name| home.join(name))));
    places.extend(conda.map(|prefix| prefix.join("etc/conda/activate.d")));
    let files =
        |place: PathBuf| if place.is_dir() { fs::sorted_entries(&place) } else { vec![place] };

    let mut found = Vec::new();
    for path in places.into_iter().flat_map(files) {
        let text = decode(&fs::read(&path, 1024).unwrap_or_default());
        for (line, content) in (1..).zip(text.lines()) {
            for (name, value) in set_by(content) {
                let matters = retries::concerns_gpus(name) || retries::OF_LINKER.contains(&name);
                let is_seen = |seen| plain(value).is_none_or(|value| value == seen);
                if matters && env.get(name).is_some_and(is_seen) {
                    let (name, file) = (name.to_owned(), path.display().to_string());
                    found.push(Assignment { name, file, line });
                }
            }
        }
    }
    found
}

/// The files and lines that set this variable, such as `/home/ada/.profile:3`.
pub fn places(assignments: &[Assignment], name: &str) -> Option<String> {
    let of_name = assignments.iter().filter(|found| found.name == name);
    let places: Vec<_> = of_name.map(|found| format!("{}:{}", found.file, found.line)).collect();
    (!places.is_empty()).then(|| places.join(" and "))
}

/// The word without its quotes, if it is made of letters, digits and dots.
fn plain(word: &str) -> Option<String> {
    let is_plain = |text: &String| text.chars().all(|c| c.is_ascii_alphanumeric() || c == '.');
    // fish stores a dot as an escape.
    let [text] = shlex::split(&word.replace(r"\x2e", "."))?.try_into().ok()?;
    Some(text).filter(is_plain)
}

/// Each name, and the first word of its value.
fn set_by(line: &str) -> Vec<(&str, &str)> {
    let code = line.split('#').next().unwrap_or_default();
    let mut found = Vec::new();
    for command in code.split([';', '&', '|']) {
        let mut words: Vec<&str> = command.split_whitespace().collect();
        words.retain(|word| !matches!(*word, "then" | "else" | "and" | "or"));
        let mut operands = words.iter().copied().skip(1).filter(|word| !word.starts_with('-'));
        match words[..] {
            ["export" | "declare" | "typeset", ..] => {
                found.extend(operands.filter_map(|word| word.split_once('=')));
            }
            ["set", "-e" | "--erase" | "-q" | "--query", ..] => {}
            // These are fish's and csh's.
            ["set" | "setenv", ..] => {
                found.extend(
                    operands.next().map(|name| (name, operands.next().unwrap_or_default())),
                );
            }
            // This is fish's own store.
            ["SETUVAR", ..] => found.extend(operands.next().and_then(|word| word.split_once(':'))),
            [name, value, ..] => {
                let of_pam = value.strip_prefix("DEFAULT=").or(value.strip_prefix("OVERRIDE="));
                found.extend(of_pam.map(|value| (name, value)));
            }
            // With more words it would hold for one command alone.
            [assignment] => found.extend(assignment.split_once('=')),
            [] => {}
        }
    }
    found
}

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
        let callers = &users::callers_variables(env);
        all.extend(menu_entries(callers));
        all.extend(flatpak_overrides(callers));
    }
    all
}

pub fn services(env: &Env) -> Vec<Launcher> {
    if is_this_machine(env) {
        services::with_gpus(&users::callers_variables(env))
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

#[cfg(test)]
mod tests {
    use super::{plain, set_by};

    #[test]
    fn each_shells_assignments_count_and_other_mentions_do_not() {
        let read =
            |line| Vec::from_iter(set_by(line).into_iter().map(|(name, word)| (name, plain(word))));
        for line in [
            "A=1.0",
            "A=\"1.0\" # why",
            "  export A='1.0'",
            "[ -d /x ] && export A=1.0",
            "if true; then declare -x A=1.0; fi",
            "set -gx A 1.0",
            "SETUVAR --export A:1\\x2e0",
            "A DEFAULT=1.0",
        ] {
            assert_eq!(read(line), [("A", Some("1.0".into()))], "{line}");
        }
        for line in ["export A='1 2'", "A=$B", "A=\"$(b)\"", "export A=`b`"] {
            assert_eq!(read(line), [("A", None)], "{line}");
        }
        for line in ["# export A=1", "unset A", "set -e A", "A=1 program", "alias x='A=1 y'", ""] {
            assert_eq!(read(line), [], "{line}");
        }
    }
}
