//! The `[[app]]` blocks of all config files, and the programs that they are for.

use std::path::Path;

use clsteer::config::{self, App, ConfigFile, Rules, Source, app_globs};
use clsteer::host::text::{closest, decode};
use clsteer::host::{Program, Variables, file};

use crate::service::{UnitName, Units};

pub struct AppBlock {
    pub app: App,
    /// Its first glob, which does for `--app`.
    pub name: String,
}

impl AppBlock {
    pub fn all(variables: &Variables) -> Vec<Self> {
        config::files(variables).iter().flat_map(|path| Self::all_in(path)).collect()
    }

    pub fn all_in(path: &Path) -> Vec<Self> {
        let text = decode(&config::read_file(path).unwrap_or_default());
        let with_name = |app: App| {
            let name = app_globs(app.globs.first()?).next()?.to_owned();
            Some(Self { app, name })
        };
        let apps = ConfigFile::parse(path, &text, &mut Vec::new()).apps;
        apps.into_iter().filter_map(with_name).collect()
    }

    /// What the block alone says.
    pub fn own_rules(&self) -> Rules {
        let mut rules = Rules::default();
        rules.add_lower(self.app.source.clone());
        rules
    }

    /// All that its program gets.
    pub fn full_rules(&self, variables: &Variables) -> Rules {
        let mut variables = variables.clone();
        variables.set("CLSTEER_APP", &self.name);
        Rules::load(Source::default(), &variables, Program::default)
    }
}

/// False for a glob, a path or a script's name, of which the `PATH` tells nothing, and for a service.
pub fn is_missing_program(name: &str, variables: &Variables) -> bool {
    let is_service = |name: UnitName| {
        let names = Units::meant_by(&name, None, variables).names();
        names.iter().any(|other| other.prefix() == name.prefix())
    };
    !name.contains(['*', '?', '/', '.'])
        && !programs(variables).contains(&name.to_lowercase())
        && !name.parse::<UnitName>().is_ok_and(is_service)
}

/// The program that a missing one is probably a slip of.
pub fn similar_program(name: &str, variables: &Variables) -> Option<String> {
    // Too many short names are alike by chance.
    if name.len() < 5 || !is_missing_program(name, variables) {
        return None;
    }
    let programs = programs(variables);
    closest(&name.to_lowercase(), programs.iter().map(String::as_str)).map(str::to_owned)
}

/// In lower case, as `match` ignores case.
fn programs(variables: &Variables) -> Vec<String> {
    let files = variables.paths("PATH").into_iter().flat_map(|path| file::sorted_entries(&path));
    files.filter_map(|path| Some(path.file_name()?.to_string_lossy().to_lowercase())).collect()
}
