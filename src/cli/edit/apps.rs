//! The `[[app]]` blocks of all config files, and the programs that they are for.

use crate::cli::sys::output;
use crate::sys::text::quoted;
use std::collections::BTreeSet;
use std::path::Path;

use crate::config::parse::app_globs;
use crate::config::{App, ConfigFile, ConfigLayer, Rules, load};
use crate::sys::text::{closest, decode};
use crate::sys::{Env, Program, fs};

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
        rules.add_lower(self.app.layer.clone());
        rules
    }

    /// All that the program of this name gets. It reads every file.
    pub fn full_rules(name: &str, env: &Env) -> Rules {
        let mut env = env.clone();
        env.set("CLSTEER_APP", name);
        Rules::load(ConfigLayer::default(), &env, Program::default)
    }
}

/// The names of the programs on the `PATH`, against which to check the name in an `[[app]]` block.
/// They are in lower case, as `match` ignores case.
pub struct ProgramNames(BTreeSet<String>);

impl ProgramNames {
    pub fn read(env: &Env) -> Self {
        let files = env.paths("PATH").into_iter().flat_map(|path| fs::sorted_entries(&path));
        let names =
            files.filter_map(|path| Some(path.file_name()?.to_string_lossy().to_lowercase()));
        Self(names.collect())
    }

    /// Whether no program has this name. False for a glob, a path or a script's name, of which the
    /// `PATH` tells nothing.
    pub fn lacks(&self, name: &str) -> bool {
        !name.contains(['*', '?', '/', '.']) && !self.0.contains(&name.to_lowercase())
    }

    /// The program for which a missing name is probably a typo.
    pub fn similar_to(&self, name: &str) -> Option<&str> {
        // Too many short names are alike by chance.
        if name.len() < 5 || !self.lacks(name) {
            return None;
        }
        closest(&name.to_lowercase(), self.0.iter().map(String::as_str))
    }
}

/// Warns if no `[[app]]` block matches the name that `--app` gives.
pub fn warn_if_no_block(name: Option<&str>, env: &Env) {
    let Some(name) = name else { return };
    if !AppBlock::all(env).iter().any(|block| block.app.matches(&[name.to_owned()])) {
        output::warn(format!("no [[app]] block matches {}", quoted(name)));
    }
}
