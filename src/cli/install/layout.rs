//! Where an installation's files are.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::opencl::vendors::{EXCLUSIVE_VENDORS, SONAME, SYSTEM_VENDORS};
use crate::sys::fs::below;
use nix::fcntl::Flock;

use crate::cli::error::{Failure, Result};
use crate::cli::launch::login;
use crate::cli::lease::lock_file;
use crate::cli::sys::embedded::{self, STUB_NAME};
use crate::cli::sys::fs;

pub const COMMAND: &str = "/usr/local/bin/clsteer";
pub const PACKAGED_COMMAND: &str = "/usr/bin/clsteer";
pub const PACKAGED_LIBRARY: &str = "/usr/lib/clsteer/libclsteer.so";
/// The login script for the users' systemd managers.
pub const GENERATOR: &str = "/etc/systemd/user-environment-generators/90-clsteer";
/// The name of our `.icd` file.
pub const REGISTRATION: &str = "clsteer.icd";
/// The file that exists while `install` applies its steps, relative to the root or prefix.
pub const MARKER: &str = "etc/clsteer/.installing";

/// The paths of one installation. Each includes `--root`.
pub struct Layout {
    pub root: Option<PathBuf>,
    /// The root, or the prefix within it.
    pub base: PathBuf,
    /// The ICD loader's vendor directory.
    pub vendors: PathBuf,
    /// Our own vendor directory, with links to the diverted files.
    pub exclusive: PathBuf,
    /// Our `.icd` file.
    pub registration: PathBuf,
    pub record: PathBuf,
    pub marker: PathBuf,
    pub library: PathBuf,
    /// `None` in a prefix.
    pub system: Option<SystemFiles>,
    /// The package manager's copy, which we register but never write or remove.
    pub packaged_library: Option<PathBuf>,
}

/// What a system gets beside the library.
pub struct SystemFiles {
    /// A copy of this command that is on root's `PATH` too, unlike one in `~/.cargo/bin`.
    pub command: PathBuf,
    /// The directory for leases.
    pub locks: PathBuf,
    /// Has systemd make the lock directory at each boot.
    pub tmpfiles_entry: PathBuf,
    /// The config file in which `install --apis` sets the default for `apis`.
    pub default_apis: PathBuf,
    /// The login scripts for POSIX shells, for fish, and for the user's systemd.
    pub login_files: [PathBuf; 3],
    /// Copies of the POSIX script for X11 sessions, as LightDM reads no profile. Debian has the
    /// first directory, and other distributions the second.
    pub x11_files: [PathBuf; 2],
    pub zprofile: PathBuf,
    pub vulkan_manifest: PathBuf,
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
            marker: base.join(MARKER),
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

    /// Keeps other runs of `install` and `uninstall` out until the result is dropped.
    pub fn lock(&self) -> Option<Flock<File>> {
        fs::lock_directory(&self.base, Duration::from_secs(10))
    }

    /// The library that our `.icd` file names.
    pub fn registered_library(&self) -> &Path {
        self.packaged_library.as_ref().unwrap_or(&self.library)
    }

    /// Makes a path relative to the root or prefix, as the record stores it.
    pub fn relative<'p>(&self, path: &'p Path) -> &'p Path {
        path.strip_prefix(&self.base).unwrap_or(path)
    }

    /// Strips `--root` from a path, which gives the one that programs will use.
    pub fn without_root(&self, path: &Path) -> PathBuf {
        match self.root.as_ref().map(|root| path.strip_prefix(root)) {
            Some(Ok(inside)) => Path::new("/").join(inside),
            _ => path.to_owned(),
        }
    }

    /// The inverse of [`Self::without_root`].
    pub fn with_root(&self, path: &Path) -> PathBuf {
        match &self.root {
            Some(root) => below(root, path),
            None => path.to_owned(),
        }
    }

    /// The temporary files of a run that was killed.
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

/// The path of the stub that came with this command, where every service can read it.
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
