//! The test bed: a private machine for each test, and programs run on it as users run them.

mod artifacts;
mod execution;
pub mod flatpak;
mod output;
mod runtime;
mod skipping;
mod users;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use toml::{Table, Value};

use crate::stage::Staged;
use crate::stage::sandbox::Sandbox;
pub use crate::stage::write;
pub use artifacts::{Loader, RealDriver, built, compiled, dependency, library, repository};
pub use execution::ALL_RIGHT;
pub use output::{Output, Run};
pub(crate) use runtime::for_each_runtime;
pub use runtime::{Runtime, amd};
pub use skipping::{cannot_judge, skippable};
pub use users::ManyUsers;

pub const AMD: &str = "AMD Accelerated Parallel Processing";
pub const POCL: &str = "Portable Computing Language";

/// How clsteer gets into the program.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// Our `.icd` file is the first that the loader meets.
    First,
    Last,
    Exclusive,
    LayerAlone,
    Absent,
}

pub const INSTALLED: [Mode; 3] = [Mode::First, Mode::Last, Mode::Exclusive];

/// A machine file of `tests/machines`, to be changed before it is staged.
#[derive(Clone, Default)]
pub struct Machine(pub Table);

impl Machine {
    pub fn named(name: &str) -> Self {
        let path = repository().join(format!("tests/machines/{name}.toml"));
        Self(fs::read_to_string(path).unwrap().parse().unwrap())
    }

    /// The value at a path such as `platform.0.device`. A missing key starts as an empty table.
    fn at(&mut self, path: &str) -> &mut Value {
        let mut steps = path.split('.');
        let first = self.0.entry(steps.next().unwrap()).or_insert(Table::new().into());
        steps.fold(first, |value, step| match value {
            Value::Array(items) => &mut items[step.parse::<usize>().unwrap()],
            other => other.as_table_mut().unwrap().entry(step).or_insert(Table::new().into()),
        })
    }

    pub fn set(mut self, path: &str, value: impl Into<Value>) -> Self {
        *self.at(path) = value.into();
        self
    }

    pub fn without(mut self, path: &str) -> Self {
        match path.rsplit_once('.') {
            None => drop(self.0.remove(path)),
            Some((parent, last)) => match self.at(parent) {
                Value::Array(items) => drop(items.remove(last.parse().unwrap())),
                other => drop(other.as_table_mut().unwrap().remove(last)),
            },
        }
        self
    }

    pub fn list(&mut self, path: &str) -> &mut Vec<Value> {
        self.at(path).as_array_mut().unwrap()
    }

    pub fn reversed(mut self, path: &str) -> Self {
        self.list(path).reverse();
        self
    }

    /// Puts another chip on this bus. The file's claims stay, so it is for AMD's runtime alone.
    pub fn with_chip(mut self, bus: &str, id: &str, gfx_target_version: i64) -> Self {
        let address = Value::from(format!("0000:{bus}:00.0"));
        for kind in ["kfd", "pci"] {
            let is_there = |block: &&mut Value| block.get("address") == Some(&address);
            let block = self.list(kind).iter_mut().find(is_there).unwrap();
            block["id"] = id.into();
            if let Some(version) = block.get_mut("gfx_target_version") {
                *version = gfx_target_version.into();
            }
        }
        self
    }

    pub fn faulty(self, platform: usize, fault: &str) -> Self {
        self.set(&format!("platform.{platform}.fake.faults"), vec![fault])
    }

    pub fn bed(&self) -> Bed {
        let directory = tempfile::tempdir().unwrap();
        let staged =
            crate::stage::stage(&self.0, &built("examples/libfake_driver.so"), directory.path());
        Bed::new(directory, staged, None)
    }

    /// The fake driver keeps an override, so a GPU for which it is incompatible is hidden. This
    /// bed has `override = "keep"`, for tests that need all its GPUs.
    pub fn kept_bed(&self) -> Bed {
        self.bed().env("CLSTEER_OVERRIDE", "keep")
    }
}

pub fn bed(machine: &str) -> Bed {
    Machine::named(machine).bed()
}

pub fn kept_bed(machine: &str) -> Bed {
    Machine::named(machine).kept_bed()
}

/// A machine with one real driver and nothing else.
pub fn real(driver: RealDriver) -> Bed {
    Machine::default().bed().with(driver)
}

pub struct Bed {
    directory: tempfile::TempDir,
    variables: BTreeMap<String, String>,
    /// The text of each driver's `.icd` file, in the order that the loader meets them.
    pub drivers: Vec<String>,
    pub loader: Loader,
    pub mode: Mode,
    /// The build of clsteer that gets into programs.
    pub library: PathBuf,
    /// With none, programs run on the host.
    sandbox: Option<Sandbox>,
}

impl Bed {
    fn new(directory: tempfile::TempDir, staged: Staged, sandbox: Option<Sandbox>) -> Self {
        let drivers =
            staged.libraries.iter().map(|library| format!("{}\n", library.display())).collect();
        let bed = Self {
            directory,
            variables: staged.variables,
            drivers,
            loader: Loader::Debian,
            mode: Mode::First,
            library: library(),
            sandbox,
        };
        let (home, config) = (bed.path("home"), bed.path("config.toml"));
        fs::create_dir(&home).unwrap();
        bed.env("HOME", home)
            .env("PATH", "/usr/bin:/bin:/usr/sbin:/sbin")
            .env("CLSTEER_CONFIG", config)
            .config("")
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.directory.path().join(relative)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.insert(name.into(), value.as_ref().to_str().unwrap().into());
        self
    }

    pub fn unset(mut self, name: &str) -> Self {
        self.variables.remove(name);
        self
    }

    pub fn config(self, text: impl AsRef<[u8]>) -> Self {
        write(&self.path("config.toml"), text);
        self
    }

    /// Reads the user's file, in place of the one that `CLSTEER_CONFIG` names.
    pub fn user_config(self, text: &str) -> Self {
        write(&self.user_config_path(), text);
        self.unset("CLSTEER_CONFIG")
    }

    pub fn user_config_path(&self) -> PathBuf {
        self.path("home/.config/clsteer/config.toml")
    }

    pub fn under(mut self, loader: Loader, mode: Mode) -> Self {
        (self.loader, self.mode) = (loader, mode);
        self
    }

    pub fn mode(mut self, mode: Mode) -> Self {
        self.mode = mode;
        self
    }

    /// Adds a real driver. PoCL gets two devices, and Mesa's drivers one each.
    pub fn with(mut self, driver: RealDriver) -> Self {
        self.drivers.push(format!("{}\n", driver.library().display()));
        let cache = built(&format!("../test-cache/{driver:?}"));
        let bed = self.env("POCL_DEVICES", "pthread basic").env("POCL_CACHE_DIR", cache);
        bed.env("RUSTICL_ENABLE", "llvmpipe").env("LP_CL", "1")
    }

    /// Writes the vendor directories, and prepares a program to run with them.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        if self.sandbox.as_ref().is_some_and(|sandbox| sandbox.own_system.is_some()) {
            return self.bare_command(program);
        }
        let ours = [format!("{}\n", self.library.display())];
        let (loaders, exclusive) = match self.mode {
            Mode::First => ([&ours[..], &self.drivers].concat(), &[][..]),
            Mode::Last => ([&self.drivers[..], &ours].concat(), &[][..]),
            Mode::Exclusive => (ours.to_vec(), &self.drivers[..]),
            Mode::LayerAlone | Mode::Absent => (self.drivers.clone(), &[][..]),
        };
        write_in_order(&self.path("vendors"), &loaders);
        write_in_order(&self.path("exclusive"), exclusive);
        let mut command = self.bare_command(program);
        let defaults = [
            ("OCL_ICD_VENDORS", Some(self.path("vendors/"))),
            ("CLSTEER_VENDORS", Some(self.path("exclusive"))),
            ("OPENCL_LAYERS", (self.mode == Mode::LayerAlone).then(|| self.library.clone())),
        ];
        let unset = defaults.into_iter().filter(|(name, _)| !self.variables.contains_key(*name));
        command.envs(unset.filter_map(|(name, value)| Some((name, value?))));
        command
    }

    /// A program with only the bed's own variables, and no vendor directory.
    pub fn bare_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut line = self.sandbox.as_ref().map_or_else(Vec::new, Sandbox::command_line);
        line.push(program.as_ref().into());
        let mut command = Command::new(&line[0]);
        command.args(&line[1..]);
        command.env_clear().envs(&self.variables).current_dir(self.path("")).stdin(Stdio::null());
        command
    }

    pub fn probe_command(&self, steps: &str) -> Command {
        let mut command = self.command(built("examples/probe"));
        command.arg(self.loader.path()).args(steps.split(' '));
        command
    }

    /// Runs the probe's steps, which must succeed; it may print warnings.
    #[track_caller]
    pub fn probe(&self, steps: &str) -> Output {
        self.probe_command(steps).run().expect(0)
    }

    /// The result of one step, or an array of several, with nothing on standard error.
    #[track_caller]
    pub fn see(&self, steps: &str) -> serde_json::Value {
        self.probe(steps).quiet().json()
    }
}

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

pub fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

/// Loaders go by `readdir`, so the files are made first and filled in the order that it gives.
pub fn write_in_order(directory: &Path, contents: &[String]) {
    let entries = || directory.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    // Programs of the same test may be running, so what is right already is left alone.
    if directory.exists()
        && entries().map(|path| fs::read_to_string(path).unwrap()).eq(contents.iter().cloned())
    {
        return;
    }
    entries().for_each(|path| fs::remove_file(path).unwrap());
    fs::create_dir_all(directory).unwrap();
    (0..contents.len()).for_each(|nth| write(&directory.join(format!("vendor{nth}.icd")), ""));
    entries().zip(contents).for_each(|(path, content)| write(&path, content));
}

/// Asserts that a JSON value equals one written in place.
macro_rules! check {
    ($actual:expr, $($expected:tt)+) => {
        assert_eq!($actual, serde_json::json!($($expected)+))
    };
}
pub(crate) use check;

/// Makes a test of a function for each loader. conda-forge's are ignored unless asked for.
macro_rules! for_each_loader {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::bed::Loader;
            #[test]
            fn debian() { super::$test(Loader::Debian) }
            #[test]
            fn wheel() { super::$test(Loader::Wheel) }
            #[test]
            #[ignore = "needs conda-forge"]
            fn ocl_icd_2_2() { super::$test(Loader::OclIcd22) }
            #[test]
            #[ignore = "needs conda-forge"]
            fn ocl_icd_2_3_4() { super::$test(Loader::OclIcd234) }
            #[test]
            #[ignore = "needs conda-forge"]
            fn nvidia() { super::$test(Loader::Nvidia) }
        }
    )*};
}
pub(crate) use for_each_loader;
