//! Finds the menu entries and Flatpak overrides that set a GPU's variable.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use clsteer::host::{Variables, file};

use super::{Kind, Launcher, is_clsteer};
use crate::service::Setting;
use crate::system::key_file::{self, Line};
use crate::system::users;

/// One for each `Exec` line. An entry hides a later one of its name.
pub fn menu_entries(callers: &Variables) -> Vec<Launcher> {
    let mut data = Vec::from_iter(users::data_home(callers));
    match callers.paths("XDG_DATA_DIRS") {
        named if named.is_empty() => data.extend(["/usr/local/share".into(), "/usr/share".into()]),
        named => data.extend(named),
    }
    let mut names = BTreeSet::new();
    let mut paths: Vec<PathBuf> =
        data.iter().flat_map(|path| file::sorted_entries(&path.join("applications"))).collect();
    paths.retain(|path| names.insert(name_of(path)));
    let autostart = users::config_home(callers).map(|home| home.join("autostart"));
    paths.extend(autostart.iter().flat_map(|directory| file::sorted_entries(directory)));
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
    let variables = assignments
        .filter(|(_, value)| !value.contains('$'))
        .map(|(name, value)| Setting::new(name, value, path, line.number));
    Launcher {
        is_wrapped: words().any(is_clsteer),
        ..Launcher::new(Kind::MenuEntry, name_of(path), variables.collect())
    }
}

/// Each file is named after its app, or `global`.
pub fn flatpak_overrides(callers: &Variables) -> Vec<Launcher> {
    let installations = [Some("/var/lib".into()), users::data_home(callers)].into_iter().flatten();
    let paths = installations
        .flat_map(|data: PathBuf| file::sorted_entries(&data.join("flatpak/overrides")));
    // Flatpak applies the global files first, and of each pair the user's last.
    let (global, own): (Vec<_>, Vec<_>) = paths.partition(|path| path.ends_with("global"));
    let names: BTreeSet<String> = global.iter().chain(&own).map(|path| name_of(path)).collect();
    let mut found = Vec::new();
    for name in names {
        let mut variables: Vec<Setting> = Vec::new();
        for path in global.iter().chain(own.iter().filter(|path| path.ends_with(&name))) {
            let lines = key_file::lines_of(path).into_iter();
            for Line { number, key, value, .. } in
                lines.filter(|line| line.section == "Environment")
            {
                variables.retain(|earlier| earlier.name != key);
                // That is how an override unsets a variable.
                if !value.is_empty() {
                    variables.push(Setting::new(&key, &value, path, number));
                }
            }
        }
        let is_own = |setting: &Setting| {
            Path::new(&setting.file).ends_with(&name) && super::is_gpus_variable(&setting.name)
        };
        if variables.iter().any(is_own) {
            found.push(Launcher::new(Kind::Flatpak, name, variables));
        }
    }
    found
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
