//! The copy of the library that `run` writes out, in a directory that only the user can write.

use std::fs::DirBuilder;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use clsteer::opencl::vendors::{SONAME, icd_file_text};
use clsteer::sys::Env;

use crate::error::{Failure, Result};
use crate::sys::embedded::{self, IN_CONFIG_DIRECTORY, LIBRARY, LIBRARY_HASH, STUB, STUB_NAME};
use crate::sys::{fs, users};

const CONFIG_DIRECTORY: &str = "clsteer-layer";
/// For root, whose home is closed to a program that has dropped its privileges.
const OF_ROOT: &str = "/var/lib/clsteer";

/// The directory of this build's files.
pub struct ExtractedLibrary(PathBuf);

impl ExtractedLibrary {
    pub fn new(env: &Env) -> Result<Self> {
        first_that_works(env, write_into).map(Self)
    }

    /// The stub finds the library beside itself.
    pub fn with_stub(env: &Env) -> Result<Self> {
        let write = |private: &Path| {
            if private.as_os_str().as_bytes().iter().any(|byte| b" $".contains(byte)) {
                return Err(io::Error::other("LD_PRELOAD cannot hold its name"));
            }
            let build = write_into(private)?;
            write_unless_there(&build.join(STUB_NAME), STUB)?;
            Ok(build)
        };
        first_that_works(env, write).map(Self)
    }

    /// A vendor directory that registers only our library and these others.
    pub fn vendors(others: &[PathBuf], env: &Env) -> Result<PathBuf> {
        // Jobs with different drivers must not share one.
        let mut hasher = DefaultHasher::new();
        others.hash(&mut hasher);
        first_that_works(env, |private| {
            let build = write_into(private)?;
            let vendors = build.join(format!("vendors-{:016x}", hasher.finish()));
            make_directory(&vendors)?;
            write_unless_there(&vendors.join("clsteer.icd"), &icd_file_text(&build.join(SONAME)))?;
            for (nth, library) in others.iter().enumerate() {
                write_unless_there(
                    &vendors.join(format!("driver-{nth}.icd")),
                    &icd_file_text(library),
                )?;
            }
            Ok(vendors)
        })
    }

    pub fn library(&self) -> PathBuf {
        self.0.join(SONAME)
    }

    /// With the manifest of the Vulkan layer, in [`Self::config_directory`].
    pub fn with_manifest(env: &Env) -> Result<Self> {
        let write = |private: &Path| {
            let build = write_into(private)?;
            let manifest = build.join(CONFIG_DIRECTORY).join(IN_CONFIG_DIRECTORY);
            make_directory(&manifest.with_file_name(""))?;
            // Older loaders do not undo the escapes that an absolute path may need in JSON.
            let text = embedded::text(&Path::new("../../..").join(SONAME));
            write_unless_there(&manifest, text.as_bytes())?;
            Ok(build)
        };
        first_that_works(env, write).map(Self)
    }

    /// For `XDG_CONFIG_DIRS`.
    pub fn config_directory(&self) -> PathBuf {
        self.0.join(CONFIG_DIRECTORY)
    }

    /// Of this build or another.
    pub fn is_config_directory(path: &Path) -> bool {
        path.ends_with(CONFIG_DIRECTORY)
    }

    pub fn stub(&self) -> PathBuf {
        self.0.join(STUB_NAME)
    }
}

fn first_that_works(env: &Env, write: impl Fn(&Path) -> io::Result<PathBuf>) -> Result<PathBuf> {
    let mut causes = Vec::new();
    for directory in directories_to_try(env) {
        match make_private(&directory).and_then(|()| write(&directory)) {
            Ok(build) => return Ok(build),
            Err(error) => causes.push(format!("{}: {error}", directory.display())),
        }
    }
    Err(Failure::new(format!(
        "there is nowhere to put the library ({}); set XDG_STATE_HOME to a directory of yours",
        causes.join("; ")
    )))
}

/// A shell names our files for as long as it lives, so they are in no cache, which users clear.
fn directories_to_try(env: &Env) -> Vec<PathBuf> {
    let mut directories = Vec::new();
    if let Some(state) = env.absolute_path("XDG_STATE_HOME") {
        directories.push(state.join("clsteer"));
    } else if let Some(home) = env.absolute_path("HOME").filter(|home| home.is_dir()) {
        directories.push(home.join(".local/state/clsteer"));
    }
    if is_root() {
        directories.push(OF_ROOT.into());
    }
    directories.extend(env.absolute_path("XDG_RUNTIME_DIR").map(|own| own.join("clsteer")));
    let temporary = ["/tmp", "/var/tmp", "/dev/shm"].map(Path::new);
    for shared in env.absolute_path("TMPDIR").into_iter().chain(temporary) {
        directories.push(shared.join(format!("clsteer-{}", users::own_id())));
    }
    if is_root() {
        let first_open = directories.iter().position(|directory| fs::is_open_to_all(directory));
        directories.rotate_left(first_open.unwrap_or(0));
    }
    directories
}

fn is_root() -> bool {
    users::own_id() == 0
}

/// Root's program may go on as any user.
fn make_directory(directory: &Path) -> io::Result<()> {
    let mode = if is_root() { 0o755 } else { 0o700 };
    fs::with_umask(0, || DirBuilder::new().recursive(true).mode(mode).create(directory))
}

fn make_private(directory: &Path) -> io::Result<()> {
    const STICKY: u32 = 0o1000;
    // Under sudo, HOME may be another user's, who could swap our directory for theirs.
    if let Some(parent) = directory.ancestors().skip(1).find_map(|parent| parent.metadata().ok()) {
        if ![0, users::own_id()].contains(&parent.uid()) && parent.mode() & STICKY == 0 {
            return Err(io::Error::other("it is in another user's directory"));
        }
    }
    if directory
        .as_os_str()
        .as_bytes()
        .iter()
        .any(|&byte| byte.is_ascii_control() || b"#:".contains(&byte))
    {
        return Err(io::Error::other("an .icd file or a list of libraries cannot hold its name"));
    }
    make_directory(directory)?;
    let found = directory.symlink_metadata()?;
    if !found.is_dir() || found.uid() != users::own_id() || found.mode() & 0o022 != 0 {
        return Err(io::Error::other("it is a link, or others can write to it"));
    }
    if !fs::allows_execution(directory)? {
        return Err(io::Error::other("it is mounted noexec"));
    }
    Ok(())
}

fn write_into(private: &Path) -> io::Result<PathBuf> {
    // Each build has its own directory, so an upgrade never changes a running job's library.
    let build = private.join(LIBRARY_HASH);
    make_directory(&build)?;
    let library = build.join(SONAME);
    if !embedded::is_library(&library) {
        fs::write_atomically(&library, LIBRARY, 0o644)?;
    }
    Ok(build)
}

fn write_unless_there(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if fs::holds(path, bytes) { Ok(()) } else { fs::write_atomically(path, bytes, 0o644) }
}
