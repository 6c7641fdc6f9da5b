//! Where the things under test are, and the real loaders and drivers. What is missing fails.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use parking_lot::Mutex;

use super::Run;

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// A file in cargo's output directory. `cargo test` alone does not leave all of them there.
pub fn built(name: &str) -> PathBuf {
    static DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--quiet", "--lib", "--bins", "--examples"]).current_dir(repository());
        assert!(
            cargo
                .args((!cfg!(debug_assertions)).then_some("--release"))
                .status()
                .unwrap()
                .success()
        );
        std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned()
    });
    DIRECTORY.join(name)
}

/// The library as `clsteer install` writes it, unless `CLSTEER_TEST_LIBRARY` names another build.
pub fn library() -> PathBuf {
    std::env::var_os("CLSTEER_TEST_LIBRARY").unwrap_or(env!("CLSTEER_LIBRARY").into()).into()
}

/// A file that `scripts/test` installs.
pub fn dependency(path: &str) -> PathBuf {
    let directory =
        std::env::var_os("CLSTEER_TEST_DEPS").map_or_else(|| built("../test-deps"), PathBuf::from);
    let path = directory.join(path);
    assert!(path.exists(), "{} is missing; scripts/test installs it", path.display());
    path
}

/// Builds a C or C++ file of `tests/hosts` as `output`, once in each run of the tests. A build
/// that fails is tried again by the next test that needs it, and fails no other.
pub fn compiled(source: &str, output: &'static str, flags: &[&str]) -> PathBuf {
    static DONE: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let (path, mut done) = (built(output), DONE.lock());
    if !done.contains(output) {
        let mut cc = Command::new("cc");
        cc.args(["-fPIC", "-pthread", "-Wall", "-Wextra", "-Werror", "-o"]).arg(&path);
        cc.arg(repository().join(format!("tests/hosts/{source}"))).args(flags);
        cc.run().expect(0);
        done.insert(output);
    }
    path
}

/// The entry of a directory whose name starts so.
fn starting_with(directory: &Path, start: &str) -> PathBuf {
    let mut paths = directory.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.find(|path| path.file_name().unwrap().to_string_lossy().starts_with(start)).unwrap()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loader {
    OclIcd22,
    Debian,
    OclIcd234,
    Nvidia,
    Wheel,
    /// `tests/hosts/later_loader.c`, which has only a few calls.
    Later,
    LaterWithoutLayers,
}

impl Loader {
    pub fn path(self) -> String {
        let path = match self {
            // For trying a loader that no package has, in place of the system's.
            Self::Debian => {
                std::env::var_os("CLSTEER_TEST_LOADER").unwrap_or("libOpenCL.so.1".into()).into()
            }
            Self::OclIcd22 => dependency("ocl-icd-2.2/lib/libOpenCL.so.1"),
            Self::OclIcd234 => dependency("ocl-icd-2.3.4/lib/libOpenCL.so.1"),
            Self::Nvidia => {
                starting_with(&dependency("nvidia/targets"), "").join("lib/libOpenCL.so.1")
            }
            Self::Wheel => {
                let python = starting_with(&dependency("wheel/lib"), "python3");
                starting_with(&python.join("site-packages/pyopencl/.libs"), "libOpenCL")
            }
            Self::Later => {
                compiled("later_loader.c", "libOpenCL-later.so", &["-shared", "-DHAS_LAYERS"])
            }
            Self::LaterWithoutLayers => {
                compiled("later_loader.c", "libOpenCL-later-bare.so", &["-shared"])
            }
        };
        path.display().to_string()
    }

    /// The others descend from Khronos' loader, as does any that a developer names.
    pub fn is_ocl_icd(self) -> bool {
        match self {
            Self::Debian => std::env::var_os("CLSTEER_TEST_LOADER").is_none(),
            Self::OclIcd22 | Self::OclIcd234 | Self::Wheel => true,
            Self::Nvidia | Self::Later | Self::LaterWithoutLayers => false,
        }
    }

    pub fn has_layers(self) -> bool {
        !matches!(self, Self::OclIcd22 | Self::Nvidia | Self::LaterWithoutLayers)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RealDriver {
    Pocl3,
    Pocl7,
    Rusticl,
    Clover,
}

impl RealDriver {
    pub fn library(self) -> PathBuf {
        match self {
            Self::Pocl3 => "libpocl.so.2".into(),
            Self::Pocl7 => dependency("pocl-7/lib/libpocl.so.2"),
            Self::Rusticl => "libRusticlOpenCL.so.1".into(),
            Self::Clover => "libMesaOpenCL.so.1".into(),
        }
    }
}

#[test]
fn a_build_that_fails_reports_its_cause_each_time_and_spoils_no_other() {
    for _ in 0..2 {
        let build = || compiled("no_groups.c", "unlinkable.so", &["-shared", "-lnot-installed"]);
        let message = std::panic::catch_unwind(build).unwrap_err().downcast::<String>().unwrap();
        assert!(message.contains("not-installed"), "{message}");
    }
    assert!(compiled("no_groups.c", "no-groups.so", &["-shared"]).exists());
}
