//! Finds and reads every layer of the configuration. The library does so once per process, in
//! [`get`].

use std::cell::LazyCell;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use log::warn;
use once_cell::race::OnceBox;

use super::Rules;
use super::error::{Located, Origin, ParseError, Problem};
use super::layer::{ConfigLayer, Key, parse_rules};
use super::parse::{App, ConfigFile};
use crate::sys::text::decode;
use crate::sys::{Env, Program, XdgDir, fs, logging, process};

pub const SYSTEM_FILE: &str = "/etc/clsteer/config.toml";
/// The GPUs of a lease, which no other setting can widen. `clsteer run --lease` sets it.
pub const LEASE_VARIABLE: &str = "CLSTEER_LEASE";
/// A `--hide` flag that must outrank an inherited `CLSTEER_SHOW`. `clsteer run` sets it.
pub const FORCE_HIDE_VARIABLE: &str = "CLSTEER_FORCE_HIDE";
/// Leaves out the user's file. The drop-in of a system's service sets it.
pub const SYSTEM_RULES_VARIABLE: &str = "CLSTEER_SYSTEM_RULES";

/// The environment and the rules of this process.
pub struct Settings {
    /// The environment at start-up, when the drivers read it too.
    pub env: Env,
    pub rules: Rules,
}

static SETTINGS: OnceBox<Settings> = OnceBox::new();

/// The settings of this process, read on first use.
///
/// Threads that come at once each read the files, and one result is kept. None waits for another,
/// so a forked child cannot wait for a thread that it does not have.
pub fn get() -> &'static Settings {
    if let Some(settings) = SETTINGS.get() {
        return settings;
    }
    let is_first = SETTINGS.set(Box::new(read())).is_ok();
    let settings = SETTINGS.get().expect("it was just set");
    if is_first {
        for line in Problem::summarize(&settings.rules.problems) {
            warn!("{line}");
        }
    }
    settings
}

/// Sets what [`get`] gives, in the command's probing child, which gets its rules from its parent.
pub fn preset(settings: Settings) {
    assert!(SETTINGS.set(Box::new(settings)).is_ok(), "the settings have been read already");
}

fn read() -> Settings {
    let env = Env::current();
    logging::set_filter(&env);
    let rules = Rules::load(ConfigLayer::default(), &env, Program::current);
    Settings { env, rules }
}

impl Rules {
    /// Reads all layers. `flags` outranks the others. `program` is called only if a file has an
    /// `[[app]]` block.
    pub fn load(flags: ConfigLayer, env: &Env, program: impl Fn() -> Program) -> Self {
        Self::load_with(flags, env, program, &system_file(env))
    }

    fn load_with(
        flags: ConfigLayer,
        env: &Env,
        program: impl Fn() -> Program,
        system_file: &Path,
    ) -> Self {
        let mut rules = Self { is_disabled: env.is_on("CLSTEER_DISABLE"), ..Self::default() };
        if rules.is_disabled {
            return rules;
        }
        rules.add_lower(flags);
        rules.add_variables(env);

        let program = LazyCell::new(program);
        for (path, owner) in files_with(env, system_file) {
            let ConfigFile { top, apps, lost_pin } = rules.open(&path, owner);
            rules.has_any_block |= apps.iter().any(|app| app.layer.chooses_gpus());
            let app = matching_block(apps, env, &program);
            rules.has_own_block |= app.as_ref().is_some_and(|app| app.layer.chooses_gpus());
            for layer in app.map(|app| app.layer).into_iter().chain([top]) {
                rules.add_lower(layer);
            }
            rules.lost_pin = rules.lost_pin.or(lost_pin);
        }
        rules
    }

    /// A copy with the pin and the lease that `env` holds, which is how a job is given its GPUs.
    pub fn narrowed_by(&self, env: &Env) -> Self {
        let mut higher = Self::default();
        higher.add_variables(env);
        let mut narrowed = self.clone();
        narrowed.merged.only = higher.merged.only.or(narrowed.merged.only);
        narrowed.lease = higher.lease.or(narrowed.lease);
        narrowed
    }

    fn add_variables(&mut self, env: &Env) {
        if let Some(value) = env.text(LEASE_VARIABLE) {
            let list = Located { value: value.as_str(), origin: Origin::Named(LEASE_VARIABLE) };
            self.lease = Some(parse_rules(&[list], &mut self.problems));
        }
        if let Some(value) = env.text(FORCE_HIDE_VARIABLE) {
            let mut forced = ConfigLayer::default();
            forced.set_named(Key::Hide, FORCE_HIDE_VARIABLE, &value, &mut self.problems);
            self.add_lower(forced);
        }
        let layer = ConfigLayer::from_env(env, &mut self.problems);
        self.add_lower(layer);
    }

    fn open(&mut self, path: &Path, owner: Owner) -> ConfigFile {
        let error = match read_file(path) {
            Ok(bytes) => return ConfigFile::parse(path, &decode(&bytes), &mut self.problems),
            Err(error) if owner != Owner::Named && is_absent(path, &error) => {
                return ConfigFile::default();
            }
            Err(error) => error,
        };
        let origin = Origin::File(path.into());
        let effect = match owner {
            Owner::User => "it is ignored",
            Owner::System => "it may hold a pin, so no device is shown",
            Owner::Named => "CLSTEER_CONFIG names it, so no device is shown",
        };
        self.problems.push(Problem {
            origin: origin.clone(),
            error: ParseError::new(format!("cannot read it: {error}")),
            effect: Some(effect.into()),
        });
        ConfigFile { lost_pin: (owner != Owner::User).then_some(origin), ..ConfigFile::default() }
    }
}

pub fn user_file(env: &Env) -> Option<PathBuf> {
    Some(env.xdg_dir(XdgDir::Config)?.join("clsteer/config.toml"))
}

fn system_file(env: &Env) -> PathBuf {
    match process::flatpak_app_id(env) {
        Some(_) => process::flatpak_extension().join(process::FLATPAK_SYSTEM_FILE),
        None => SYSTEM_FILE.into(),
    }
}

/// The files that count, highest first, whether or not they exist.
pub fn files(env: &Env) -> Vec<PathBuf> {
    files_with(env, &system_file(env)).into_iter().map(|(path, _)| path).collect()
}

/// Whose a file is, which decides what follows if we cannot read it.
#[derive(Clone, Copy, PartialEq)]
enum Owner {
    /// It is ignored, as a process that has dropped its privileges keeps another user's `HOME`.
    User,
    /// No device is shown, as it may hold a pin that must bind every user.
    System,
    /// `CLSTEER_CONFIG` names it. No device is shown, even if it is just missing.
    Named,
}

fn files_with(env: &Env, system_file: &Path) -> Vec<(PathBuf, Owner)> {
    if let Some(path) = env.path("CLSTEER_CONFIG") {
        return vec![(path.to_owned(), Owner::Named)];
    }
    let system = system_files(system_file).into_iter().map(|path| (path, Owner::System));
    let user = if env.is_on(SYSTEM_RULES_VARIABLE) { None } else { user_file(env) };
    user.map(|path| (path, Owner::User)).into_iter().chain(system).collect()
}

/// The system's config files, highest first: those in `config.d`, a later name before an earlier
/// one, and then the main one. A `config.d` that we cannot list stands for its files, so that
/// reading it fails with the cause.
pub fn system_files(main: &Path) -> Vec<PathBuf> {
    let (mut files, directory) = (vec![main.to_owned()], main.with_extension("d"));
    let is_config = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.ends_with(".toml") && !name.starts_with('.')
    };
    match directory.read_dir() {
        Ok(entries) => files.extend(entries.flatten().map(|entry| entry.path()).filter(is_config)),
        Err(error) if is_absent(&directory, &error) => {}
        Err(_) => files.push(directory),
    }
    files[1..].sort();
    files.reverse();
    files
}

/// Whether there is plainly no such file, as opposed to one that we cannot get at.
fn is_absent(path: &Path, error: &io::Error) -> bool {
    let nearest = || path.ancestors().find(|part| part.symlink_metadata().is_ok());
    // Only a dangling link can be there and yet lead to nothing.
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
        && nearest().is_none_or(Path::exists)
}

/// Reads a config file. `/dev/null`, or a link to it, is an empty one.
pub fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    let is_null = |found: std::fs::Metadata| {
        found.file_type().is_char_device() && found.rdev() == libc::makedev(1, 3)
    };
    match fs::read(path, 1024) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Err(error),
        Err(_) if path.metadata().is_ok_and(is_null) => Ok(Vec::new()),
        result => result,
    }
}

/// The first block that matches `CLSTEER_APP`, or else the first that matches the program. In a
/// Flatpak the app's id is one more name of it, and a block that spells that out comes before others.
fn matching_block(
    mut apps: Vec<App>,
    env: &Env,
    program: &LazyCell<Program, impl FnOnce() -> Program>,
) -> Option<App> {
    if apps.is_empty() {
        return None;
    }
    let first_for = |names: &[String]| apps.iter().position(|app| app.matches(names));
    let chosen_name = env.text("CLSTEER_APP");
    let id = process::flatpak_app_id(env);
    let first = first_for(chosen_name.as_slice())
        .or_else(|| apps.iter().position(|app| id.as_ref().is_some_and(|id| app.spells_out(id))))
        .or_else(|| first_for(&[&program.names, id.as_slice()].concat()))?;
    Some(apps.swap_remove(first))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tests never write to `/etc`, so the system file's rank is checked here and not end to end.
    #[test]
    fn the_system_file_is_the_lowest_layer_and_its_hides_add_up() {
        let home = tempfile::tempdir().unwrap();
        let system = home.path().join("system.toml");
        let text = "hide = 'cpu'\nonly = 'gpu'\nnames = 'keep'\nskip-drivers = 'clover'\n\
                    [[app]]\nmatch = 'x'\nhide = 'igpu'\nnames = '{isa}'\n";
        std::fs::write(&system, text).unwrap();
        std::fs::create_dir(home.path().join("clsteer")).unwrap();
        let text = "hide = 'duplicate'\nshow = 'all'\nonly = 'dgpu'\nskip-drivers = 'pocl'\n";
        std::fs::write(home.path().join("clsteer/config.toml"), text).unwrap();
        let mut env = Env::default();
        env.set("XDG_CONFIG_HOME", home.path());
        env.set("CLSTEER_HIDE", "overridden");

        let rules = Rules::load_with(
            ConfigLayer::default(),
            &env,
            || Program::new(Path::new("/bin/x"), &[]),
            &system,
        );

        let hides: Vec<_> = rules.hide.iter().map(|hide| hide.value.to_string()).collect();
        assert_eq!(hides, ["overridden", "duplicate", "integrated", "cpu"]);
        assert_eq!(rules.hides_above_show, 1);
        assert_eq!(rules.pinned()[0].value.to_string(), "discrete");
        assert_eq!(rules.names.as_ref().unwrap().origin, Origin::Line(system.into(), 8));
        assert_eq!(rules.skip_drivers.len(), 2);
    }
}
