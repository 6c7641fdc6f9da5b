//! Finds the services, menu entries and Flatpak overrides that start a GPU program with environment
//! variables of their own.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::sys::{Env, XdgDir, fs};

use crate::cli::sys::fs::name_of;
use crate::cli::sys::key_file::{self, Line};
use crate::cli::sys::users::Invoker;
use crate::cli::systemd::launcher::{Launcher, LauncherKind, is_clsteer, is_mask_or_override};
use crate::cli::systemd::services;
use crate::cli::systemd::unit::Setting;

/// The services, and then the invoker's menu entries and Flatpak overrides.
pub fn find_all(invoker: &Invoker) -> Vec<Launcher> {
    let mut all = services::with_gpus(invoker);
    if services::is_this_machine(&invoker.env) {
        all.extend(menu_entries(&invoker.env));
        all.extend(flatpak_overrides(&invoker.env));
    }
    all
}

/// One launcher for each `Exec` line that sets a mask or an override. A `.desktop` file hides those
/// of its name in later directories.
pub fn menu_entries(user_env: &Env) -> Vec<Launcher> {
    let mut data = Vec::from_iter(user_env.xdg_dir(XdgDir::Data));
    match user_env.paths("XDG_DATA_DIRS") {
        named if named.is_empty() => data.extend(["/usr/local/share".into(), "/usr/share".into()]),
        named => data.extend(named),
    }
    let mut names = BTreeSet::new();
    let mut paths: Vec<PathBuf> =
        data.iter().flat_map(|path| fs::sorted_entries(&path.join("applications"))).collect();
    paths.retain(|path| names.insert(name_of(path)));
    let autostart = user_env.xdg_dir(XdgDir::Config).map(|home| home.join("autostart"));
    paths.extend(autostart.iter().flat_map(|directory| fs::sorted_entries(directory)));
    paths.retain(|path| path.extension().is_some_and(|end| end == "desktop"));

    let mut found = Vec::new();
    for path in paths {
        let commands = key_file::read_lines(&path).into_iter().filter(|line| line.key == "Exec");
        found.extend(commands.map(|line| parse_exec(&path, &line)));
    }
    found.retain(Launcher::sets_mask_or_override);
    found
}

/// Reads an `Exec` line word by word, as it may use `env`, `sh -c "..."` or `flatpak run --env=...`.
fn parse_exec(path: &Path, line: &Line) -> Launcher {
    let text = line.value.replace(['"', '\'', '\\'], "");
    let words = || text.split([' ', '\t', ';']).map(|word| word.trim_start_matches("--env="));
    let assignments = words().filter_map(|word| word.split_once('='));
    let env = assignments
        .filter(|(_, value)| !value.contains('$'))
        .map(|(name, value)| Setting::new(name, value, path, line.number));
    Launcher {
        is_wrapped: words().any(is_clsteer),
        ..Launcher::new(LauncherKind::MenuEntry, name_of(path), env.collect())
    }
}

/// One launcher for each override file that sets a mask or an override. A file is named after its
/// app, or `global`.
pub fn flatpak_overrides(user_env: &Env) -> Vec<Launcher> {
    let installations =
        [Some("/var/lib".into()), user_env.xdg_dir(XdgDir::Data)].into_iter().flatten();
    let paths =
        installations.flat_map(|data: PathBuf| fs::sorted_entries(&data.join("flatpak/overrides")));
    // Flatpak applies the global files first, and of each pair the user's last.
    let (global, own): (Vec<_>, Vec<_>) = paths.partition(|path| path.ends_with("global"));
    let names: BTreeSet<String> = global.iter().chain(&own).map(|path| name_of(path)).collect();
    let mut found = Vec::new();
    for name in names {
        let mut env: Vec<Setting> = Vec::new();
        for path in global.iter().chain(own.iter().filter(|path| path.ends_with(&name))) {
            let lines = key_file::read_lines(path).into_iter();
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
            Path::new(&setting.file).ends_with(&name) && is_mask_or_override(&setting.name)
        };
        if env.iter().any(is_own) {
            found.push(Launcher::new(LauncherKind::Flatpak, name, env));
        }
    }
    found
}
