//! Extracts the library that is embedded in the command, for `run` and `env`, into a directory
//! that only the user can write.

use std::fs::DirBuilder;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::opencl::vendors::{SONAME, icd_file_text};
use crate::sys::{Env, XdgDir};

use crate::cli::error::{Failure, Result};
use crate::cli::sys::embedded::{
    self, IN_CONFIG_DIRECTORY, LIBRARY, LIBRARY_HASH, STUB, STUB_NAME,
};
use crate::cli::sys::{fs, users};

/// The directory for `XDG_CONFIG_DIRS`, below which a Vulkan loader finds the manifest.
const CONFIG_DIRECTORY: &str = "clsteer-layer";
/// Where root extracts to, as its home is closed to a program that has dropped its privileges.
const ROOT_STATE_DIRECTORY: &str = "/var/lib/clsteer";

/// The directory of this build's files.
pub struct ExtractedLibrary(PathBuf);

impl ExtractedLibrary {
    pub fn new(env: &Env) -> Result<Self> {
        in_first_usable_directory(env, extract_into).map(Self)
    }

    /// Extracts the library and, beside it, the stub for `LD_PRELOAD`, which looks for it there.
    pub fn with_stub(env: &Env) -> Result<Self> {
        let write = |private: &Path| {
            if private.as_os_str().as_bytes().iter().any(|byte| b" $".contains(byte)) {
                return Err(io::Error::other("its name is not valid in LD_PRELOAD"));
            }
            let build = extract_into(private)?;
            write_if_changed(&build.join(STUB_NAME), STUB)?;
            Ok(build)
        };
        in_first_usable_directory(env, write).map(Self)
    }

    /// Creates a directory of `.icd` files that registers only our library and these others.
    pub fn vendors(others: &[PathBuf], env: &Env) -> Result<PathBuf> {
        // Jobs with different drivers must not share one.
        let mut hasher = DefaultHasher::new();
        others.hash(&mut hasher);
        in_first_usable_directory(env, |private| {
            let build = extract_into(private)?;
            let vendors = build.join(format!("vendors-{:016x}", hasher.finish()));
            make_directory(&vendors)?;
            write_if_changed(&vendors.join("clsteer.icd"), &icd_file_text(&build.join(SONAME)))?;
            for (nth, library) in others.iter().enumerate() {
                write_if_changed(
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

    /// Extracts the library, and the Vulkan layer's manifest below [`Self::config_directory`].
    pub fn with_manifest(env: &Env) -> Result<Self> {
        let write = |private: &Path| {
            let build = extract_into(private)?;
            let manifest = build.join(CONFIG_DIRECTORY).join(IN_CONFIG_DIRECTORY);
            make_directory(&manifest.with_file_name(""))?;
            // Older loaders do not undo the escapes that an absolute path may need in JSON.
            let text = embedded::vulkan_manifest(&Path::new("../../..").join(SONAME));
            write_if_changed(&manifest, text.as_bytes())?;
            Ok(build)
        };
        in_first_usable_directory(env, write).map(Self)
    }

    /// The directory to add to `XDG_CONFIG_DIRS`.
    pub fn config_directory(&self) -> PathBuf {
        self.0.join(CONFIG_DIRECTORY)
    }

    /// Whether the path is the [`Self::config_directory`] of this build or another.
    pub fn is_config_directory(path: &Path) -> bool {
        path.ends_with(CONFIG_DIRECTORY)
    }

    pub fn stub(&self) -> PathBuf {
        self.0.join(STUB_NAME)
    }
}

fn in_first_usable_directory(
    env: &Env,
    write: impl Fn(&Path) -> io::Result<PathBuf>,
) -> Result<PathBuf> {
    let mut causes = Vec::new();
    for directory in directories_to_try(env) {
        match make_private(&directory).and_then(|()| write(&directory)) {
            Ok(build) => return Ok(build),
            Err(error) => causes.push(format!("{}: {error}", directory.display())),
        }
    }
    Err(Failure::new(format!(
        "cannot extract the library anywhere ({}); set XDG_STATE_HOME to a directory of yours",
        causes.join("; ")
    )))
}

/// The directories to extract into, best first. None is a cache, which users clear, as a shell's
/// environment names our files for as long as it lives.
fn directories_to_try(env: &Env) -> Vec<PathBuf> {
    let mut directories = Vec::new();
    if let Some(state) = env.absolute_path(XdgDir::State.variable()) {
        directories.push(state.join("clsteer"));
    } else if let Some(home) = env.absolute_path("HOME").filter(|home| home.is_dir()) {
        directories.push(XdgDir::State.default_in(home).join("clsteer"));
    }
    if is_root() {
        directories.push(ROOT_STATE_DIRECTORY.into());
    }
    directories.extend(env.absolute_path("XDG_RUNTIME_DIR").map(|own| own.join("clsteer")));
    let temporary = ["/tmp", "/var/tmp", "/dev/shm"].map(Path::new);
    for shared in env.absolute_path("TMPDIR").into_iter().chain(temporary) {
        directories.push(shared.join(format!("clsteer-{}", users::own_id())));
    }
    if is_root() {
        let first_public =
            directories.iter().position(|directory| fs::is_readable_by_all(directory));
        directories.rotate_left(first_public.unwrap_or(0));
    }
    directories
}

fn is_root() -> bool {
    users::own_id() == 0
}

/// Creates a directory for this user alone. Root's is readable by all, as its program may go on as
/// any user.
fn make_directory(directory: &Path) -> io::Result<()> {
    let mode = if is_root() { 0o755 } else { 0o700 };
    fs::with_umask(0, || DirBuilder::new().recursive(true).mode(mode).create(directory))
}

/// Creates the directory, and checks that no other user can replace what is in it, and that a
/// library can be loaded from it.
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
        return Err(io::Error::other("its name is not valid in an .icd file or a library list"));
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

/// Writes the library unless it is there, and returns this build's directory.
fn extract_into(private: &Path) -> io::Result<PathBuf> {
    // Each build has its own directory, so an upgrade never changes a running job's library.
    let build = private.join(LIBRARY_HASH);
    make_directory(&build)?;
    let library = build.join(SONAME);
    if !embedded::is_library(&library) {
        fs::write_atomically(&library, LIBRARY, 0o644)?;
    }
    Ok(build)
}

fn write_if_changed(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if fs::holds(path, bytes) { Ok(()) } else { fs::write_atomically(path, bytes, 0o644) }
}
