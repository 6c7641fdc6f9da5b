//! The `[[app]]` blocks of all config files, and the programs that they are for.

use std::collections::BTreeSet;
use std::path::Path;

use clsteer::config::parse::app_globs;
use clsteer::config::{App, ConfigFile, ConfigLayer, Rules, load};
use clsteer::sys::text::{closest, decode};
use clsteer::sys::{Env, Program, fs};

use crate::systemd::unit::{UnitName, Units};

pub struct AppBlock {
    pub app: App,
    /// Its first glob, which does for `--app`.
    pub name: String,
}

impl AppBlock {
    pub fn all(env: &Env) -> Vec<Self> {
        load::files(env).iter().flat_map(|path| Self::all_in(path)).collect()
    }

    pub fn all_in(path: &Path) -> Vec<Self> {
        let text = decode(&load::read_file(path).unwrap_or_default());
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
    pub fn full_rules(name: &str, env: &Env) -> Rules {
        let mut env = env.clone();
        env.set("CLSTEER_APP", name);
        Rules::load(ConfigLayer::default(), &env, Program::default)
    }
}

// Whether a name that an `[[app]]` block matches is that of any program here.

pub struct ProgramNames<'a> {
    /// In lower case, as `match` ignores case.
    on_path: BTreeSet<String>,
    env: &'a Env,
}

impl<'a> ProgramNames<'a> {
    pub fn read(env: &'a Env) -> Self {
        let files = env.paths("PATH").into_iter().flat_map(|path| fs::sorted_entries(&path));
        let names =
            files.filter_map(|path| Some(path.file_name()?.to_string_lossy().to_lowercase()));
        Self { on_path: names.collect(), env }
    }

    /// False for a glob, a path or a script's name, of which the `PATH` tells nothing, and for a
    /// service.
    pub fn lacks(&self, name: &str) -> bool {
        self.lacks_on_path(name) && !self.has_service(name)
    }

    /// The program that a missing one is probably a slip of.
    pub fn similar_to(&self, name: &str) -> Option<String> {
        // Too many short names are alike by chance.
        if name.len() < 5 || !self.lacks_on_path(name) {
            return None;
        }
        let similar = closest(&name.to_lowercase(), self.on_path.iter().map(String::as_str))?;
        (!self.has_service(name)).then(|| similar.to_owned())
    }

    fn lacks_on_path(&self, name: &str) -> bool {
        !name.contains(['*', '?', '/', '.']) && !self.on_path.contains(&name.to_lowercase())
    }

    fn has_service(&self, name: &str) -> bool {
        name.parse::<UnitName>().is_ok_and(|name| Units::meant_by(&name, None, self.env).has(&name))
    }
}
