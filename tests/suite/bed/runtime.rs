//! AMD's real runtime, in a Debian root and over the simulated kernel of `tests/kfd_sim`.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use super::{Bed, Machine, ManyUsers, Run, built, dependency, library};
use crate::stage::sandbox::{SYSTEM_DIRECTORIES, Sandbox};
use crate::stage::{simulator, stage_for_runtime};

pub(super) static SIMULATOR: LazyLock<PathBuf> = LazyLock::new(|| simulator::build(&built("")));

/// The ROCm of a Debian suite. Only trixie's version is fixed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Runtime {
    Trixie,
    Sid,
    Experimental,
}

impl Runtime {
    fn file(self, name: &str) -> PathBuf {
        let suite = format!("{self:?}").to_lowercase();
        dependency(&format!("rocm-{suite}/{name}")).canonicalize().unwrap()
    }

    /// ROCm's major and minor version. What differs between runtimes goes by this, not by suite.
    pub fn version(self) -> (u32, u32) {
        let text = std::fs::read_to_string(self.file("rocm-version")).unwrap();
        let mut numbers = text.split(|character: char| !character.is_ascii_digit());
        let mut next = || numbers.next().unwrap().parse().unwrap();
        (next(), next())
    }
}

pub fn amd(runtime: Runtime, machine: &str) -> Bed {
    Machine::named(machine).on(runtime)
}

impl Machine {
    /// A bed whose programs run in the runtime's root. `Loader::Debian` is then that root's loader.
    pub fn on(&self, runtime: Runtime) -> Bed {
        let (directory, root) = (tempfile::tempdir().unwrap(), runtime.file(""));
        let staged = stage_for_runtime(&self.0, &root, directory.path());
        let sandbox = Sandbox {
            root,
            directory: directory.path().into(),
            simulator: SIMULATOR.clone(),
            shared: vec![built(""), library(), dependency("")],
            own_system: None,
            mounts: Vec::new(),
            has_daemons: false,
            users_of: None,
            user: 0,
        };
        Bed::new(directory, staged, Some(sandbox))
    }
}

impl Bed {
    /// Gives programs a copy of the root's `/etc` and `/usr/local` to write to, at `system` in the
    /// bed. They then find drivers and rules only there, so the bed's mode and config do not count.
    pub fn with_own_system(mut self) -> Self {
        let copy = self.path("system");
        let sandbox = self.sandbox.as_mut().expect("only a bed in a root has a system to copy");
        std::fs::create_dir(&copy).unwrap();
        let mut cp = Command::new("cp");
        cp.args(["--recursive", "--preserve=mode", "--parents"]).args(SYSTEM_DIRECTORIES);
        cp.arg(&copy).current_dir(&sandbox.root).run().expect(0);
        sandbox.own_system = Some(copy);
        self.unset("CLSTEER_CONFIG")
    }

    /// Installs the two files into the bed's own system, from a tarball as `scripts/package` writes it.
    pub fn unpack_tarball(&self) {
        let mut bash = Command::new("bash");
        let script = r#". scripts/lib.sh; write_tarball "$1" icd/clsteer.icd any"#;
        bash.args(["-ec", script, "-"]).arg(&self.library).current_dir(super::repository());
        let tarball = bash.env("CARGO_TARGET_DIR", self.path("")).run().expect(0).stdout;
        self.command("tar").args(["-xf", tarball.trim(), "-C", "/"]).run().expect(0).quiet();
    }

    pub fn with_mounts(mut self, mounts: Vec<(PathBuf, PathBuf)>) -> Self {
        self.sandbox.as_mut().unwrap().mounts = mounts;
        self
    }

    /// From here on programs do not run as root.
    pub fn for_ordinary_user(mut self) -> Self {
        self.sandbox.as_mut().unwrap().user = 1000;
        self
    }

    pub fn with_users(mut self, users: &ManyUsers) -> Self {
        self.sandbox.as_mut().unwrap().users_of = Some(users.process());
        self
    }

    pub fn with_daemons(mut self) -> Self {
        self.sandbox.as_mut().unwrap().has_daemons = true;
        self
    }
}

/// Makes a test of a function for each runtime. `scripts/test` skips by these names.
macro_rules! for_each_runtime {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::bed::{Runtime, skippable};
            #[test]
            fn rocm_trixie() { super::$test(Runtime::Trixie) }
            #[test]
            fn rocm_sid() { skippable(super::$test, Runtime::Sid) }
            #[test]
            fn rocm_experimental() { skippable(super::$test, Runtime::Experimental) }
        }
    )*};
}
pub(crate) use for_each_runtime;
