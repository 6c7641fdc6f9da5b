//! Where an installation's files are.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clsteer::opencl::vendors::{self, EXCLUSIVE_VENDORS, Registration, SONAME, SYSTEM_VENDORS};
use clsteer::sys::Env;
use clsteer::sys::fs::below;
use nix::fcntl::Flock;
use serde::{Deserialize, Serialize};

use super::step::{self, UnfinishedInstall};
use crate::error::{Failure, Result};
use crate::launch::login;
use crate::lease::lock_file;
use crate::probe::sources::{self, Sources, conda_prefix};
use crate::sys::embedded::{self, STUB_NAME};
use crate::sys::fs;
use crate::sys::fs::closed_to_others;
use crate::sys::libraries::is_64_bit_clsteer;

pub const COMMAND: &str = "/usr/local/bin/clsteer";
pub const PACKAGED_COMMAND: &str = "/usr/bin/clsteer";
pub const PACKAGED_LIBRARY: &str = "/usr/lib/clsteer/libclsteer.so";
pub const GENERATOR: &str = "/etc/systemd/user-environment-generators/90-clsteer";
pub const REGISTRATION: &str = "clsteer.icd";

/// Every path includes `--root`.
pub struct Layout {
    pub root: Option<PathBuf>,
    /// The root, or the prefix within it.
    pub base: PathBuf,
    pub vendors: PathBuf,
    pub exclusive: PathBuf,
    pub registration: PathBuf,
    pub record: PathBuf,
    /// It is there while `install` runs.
    pub marker: PathBuf,
    pub library: PathBuf,
    /// `None` in a prefix.
    pub system: Option<SystemFiles>,
    /// The package manager's copy, which we register but never write or remove.
    pub packaged_library: Option<PathBuf>,
}

/// What a system gets beside the library.
pub struct SystemFiles {
    /// On root's `PATH` too, unlike a user's `~/.cargo/bin`.
    pub command: PathBuf,
    pub locks: PathBuf,
    /// Has systemd make the lock directory at each boot.
    pub tmpfiles_entry: PathBuf,
    /// The default for `apis` that `install --apis` sets.
    pub default_apis: PathBuf,
    /// For POSIX shells, for fish, and for the user's systemd.
    pub login_files: [PathBuf; 3],
    /// Copies of the first, for X11 sessions: LightDM reads no profile. Debian has the one
    /// directory, and other distributions the other.
    pub x11_files: [PathBuf; 2],
    pub zprofile: PathBuf,
    pub vulkan_manifest: PathBuf,
}

/// The one that came with this command, where every service can read it.
pub fn installed_stub() -> PathBuf {
    let directory = if is_packaged() { "/usr/lib/clsteer" } else { "/usr/local/lib/clsteer" };
    Path::new(directory).join(STUB_NAME)
}

fn is_packaged() -> bool {
    std::env::current_exe().is_ok_and(|own| own == Path::new(PACKAGED_COMMAND))
        && Path::new(PACKAGED_LIBRARY).exists()
}

fn absolute(flag: &str, path: Option<&Path>) -> Result<Option<PathBuf>> {
    let absolute = path.map(std::path::absolute).transpose();
    absolute.map_err(|error| Failure::usage(format!("{flag}: {error}")))
}

impl Layout {
    /// The layout of the running system.
    pub fn current() -> Result<Self> {
        Self::new(None, None)
    }

    pub fn new(root: Option<&Path>, prefix: Option<&Path>) -> Result<Self> {
        let (root, prefix) = (absolute("--root", root)?, absolute("--prefix", prefix)?);
        let top = Path::new("/");
        let base = below(root.as_deref().unwrap_or(top), prefix.as_deref().unwrap_or(top));
        // Within a root we make the prefix ourselves.
        let must_exist = root.as_ref().unwrap_or(&base);
        if !must_exist.is_dir() {
            return Err(Failure::new(format!("{} is not a directory", must_exist.display())));
        }
        if prefix.as_ref().is_some_and(|prefix| prefix.to_string_lossy().contains(char::is_control))
        {
            let message = "--prefix: an .icd file cannot hold a path with a control character";
            return Err(Failure::usage(message));
        }
        let is_packaged = base == top && is_packaged();
        let libraries = if prefix.is_some() { "lib/clsteer" } else { "usr/local/lib/clsteer" };
        let (vendors, exclusive) = (below(&base, SYSTEM_VENDORS), below(&base, EXCLUSIVE_VENDORS));
        Ok(Self {
            registration: vendors.join(REGISTRATION),
            record: exclusive.with_file_name("installation.toml"),
            marker: base.join(step::MARKER),
            library: base.join(libraries).join(SONAME),
            system: prefix.is_none().then(|| SystemFiles {
                command: below(&base, COMMAND),
                locks: below(&base, lock_file::DEFAULT_DIRECTORY),
                tmpfiles_entry: base.join("usr/local/lib/tmpfiles.d/clsteer.conf"),
                default_apis: base.join("etc/clsteer/config.d/00-install.toml"),
                login_files: [login::PROFILE_SCRIPT, "/etc/fish/conf.d/zz-clsteer.fish", GENERATOR]
                    .map(|path| below(&base, path)),
                // Debian's sorts before the script that passes the variables on to D-Bus.
                x11_files: [
                    "etc/X11/Xsession.d/90clsteer",
                    "etc/X11/xinit/xinitrc.d/90-clsteer.sh",
                ]
                .map(|path| base.join(path)),
                vulkan_manifest: base.join("etc").join(embedded::IN_CONFIG_DIRECTORY),
                zprofile: base.join("etc/zsh/zprofile"),
            }),
            packaged_library: is_packaged.then(|| PACKAGED_LIBRARY.into()),
            root,
            base,
            vendors,
            exclusive,
        })
    }

    /// Keeps other installations out until the result is closed.
    pub fn lock(&self) -> Option<Flock<File>> {
        fs::lock_directory(&self.base, Duration::from_secs(10))
    }

    pub fn registered_library(&self) -> &Path {
        self.packaged_library.as_ref().unwrap_or(&self.library)
    }

    /// A path of ours as the record has it.
    pub fn relative<'p>(&self, path: &'p Path) -> &'p Path {
        path.strip_prefix(&self.base).unwrap_or(path)
    }

    /// A path of ours without `--root`.
    pub fn without_root(&self, path: &Path) -> PathBuf {
        match self.root.as_ref().map(|root| path.strip_prefix(root)) {
            Some(Ok(inside)) => Path::new("/").join(inside),
            _ => path.to_owned(),
        }
    }

    /// The inverse of [`Self::without_root`].
    pub fn as_we_see(&self, path: &Path) -> PathBuf {
        match &self.root {
            Some(root) => below(root, path),
            None => path.to_owned(),
        }
    }

    /// The unfinished files of a run that was killed.
    pub fn leftovers(&self) -> Vec<PathBuf> {
        let mut files = vec![&self.record, &self.library, &self.registration];
        if let Some(own) = &self.system {
            files.extend([&own.command, &own.tmpfiles_entry, &own.default_apis, &own.zprofile]);
            files
                .extend(own.login_files.iter().chain(&own.x11_files).chain([&own.vulkan_manifest]));
        }
        files.iter().flat_map(|file| fs::unfinished_in(&file.with_file_name(""))).collect()
    }
}

// The state of clsteer's own installation. This is the `[setup.installation]` of a machine file,
// so a field may be added but never renamed.

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Installed {
    /// Whether logins export the rules. Version 0.2 did not look.
    pub logins: Option<bool>,
    /// Whether Vulkan's loader has our manifest, and the library that it names.
    pub vulkan_layer: Option<bool>,
    /// AMD's `.icd` files that loaders read before ours.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ahead_of_us: Vec<String>,
    /// What a program must read to load the system's clsteer, and not every user may.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub closed_paths: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unfinished: Vec<UnfinishedInstall>,
}

impl Installed {
    pub fn examine(sources: &Sources, env: &Env) -> Self {
        let mut installed = Self { logins: Some(login::are_set_up()), ..Self::default() };
        let is_there = |library: PathBuf| library.is_relative() || library.exists();
        installed.vulkan_layer = Some(embedded::installed_library().is_some_and(is_there));
        let shown = |path: PathBuf| path.display().to_string();
        for vendors in sources.loaders.iter().filter(|source| is_of_an_installation(source)) {
            let mut ours = vendors::in_directory(vendors, 0);
            ours.retain(is_64_bit_clsteer);
            if ours.is_empty() {
                continue;
            }
            installed
                .ahead_of_us
                .extend(sources::amd_files_before_clsteer(vendors).into_iter().map(shown));
            if vendors == Path::new(SYSTEM_VENDORS) {
                installed.closed_paths.extend(closed_paths(&ours).into_iter().map(shown));
            }
        }
        installed.unfinished.extend(UnfinishedInstall::find(None));
        let in_conda = conda_prefix(env).and_then(|prefix| UnfinishedInstall::find(Some(prefix)));
        installed.unfinished.extend(in_conda);
        installed
    }

    pub fn paths_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let prefixes = self.unfinished.iter_mut().filter_map(|install| install.prefix.as_mut());
        self.ahead_of_us.iter_mut().chain(&mut self.closed_paths).chain(prefixes)
    }
}

/// Whether it is the system's vendor directory, or that of a prefix.
fn is_of_an_installation(source: &Path) -> bool {
    source.ends_with(SYSTEM_VENDORS.trim_start_matches('/'))
}

/// This goes by the modes, as root may read anything.
fn closed_paths(ours: &[Registration]) -> BTreeSet<PathBuf> {
    let files = ours.iter().filter_map(|found| found.file.as_deref());
    let libraries = ours.iter().filter_map(Registration::library).filter(|path| path.is_absolute());
    let read = files.chain(libraries).chain([SYSTEM_VENDORS, EXCLUSIVE_VENDORS].map(Path::new));
    let mut closed = BTreeSet::new();
    for path in read.filter_map(|path| path.canonicalize().ok()) {
        closed.extend(closed_to_others(&path).map(Path::to_owned));
    }
    closed
}
