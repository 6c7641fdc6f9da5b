//! The `[[app]]` blocks of all config files, and the programs that they are for.

use std::path::Path;

use clsteer::config::{self, App, ConfigFile, Rules, Source, app_globs};
use clsteer::host::text::decode;
use clsteer::host::{Program, Variables};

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

    /// All that the program of this name gets. It reads every file.
    pub fn full_rules(name: &str, variables: &Variables) -> Rules {
        let mut variables = variables.clone();
        variables.set("CLSTEER_APP", name);
        Rules::load(Source::default(), &variables, Program::default)
    }
}
