//! Where an installation's files are.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clsteer::host::file::below;
use clsteer::opencl::registration::{EXCLUSIVE_VENDORS, SONAME, SYSTEM_VENDORS};
use nix::fcntl::Flock;

use crate::arguments::Target;
use crate::failure::{Failure, Result};
use crate::job::lease;
use crate::survey::{logins, unfinished_install};
use crate::system::embedded::STUB_NAME;
use crate::system::{atomic, files, vulkan_manifest};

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
    /// With these, version 0.2 set `HSA_TOOLS_LIB`.
    pub retired_files: [PathBuf; 2],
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

fn absolute(flag: &str, path: Option<&PathBuf>) -> Result<Option<PathBuf>> {
    let absolute = path.map(std::path::absolute).transpose();
    absolute.map_err(|error| Failure::usage(format!("{flag}: {error}")))
}

impl Layout {
    pub fn new(target: &Target) -> Result<Self> {
        let root = absolute("--root", target.root.as_ref())?;
        let prefix = absolute("--prefix", target.prefix.as_ref())?;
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
            marker: unfinished_install::marker_in(&base),
            library: base.join(libraries).join(SONAME),
            system: prefix.is_none().then(|| SystemFiles {
                command: below(&base, COMMAND),
                locks: below(&base, lease::DEFAULT_DIRECTORY),
                tmpfiles_entry: base.join("usr/local/lib/tmpfiles.d/clsteer.conf"),
                default_apis: base.join("etc/clsteer/config.d/00-install.toml"),
                login_files: [
                    logins::PROFILE_SCRIPT,
                    "/etc/fish/conf.d/zz-clsteer.fish",
                    GENERATOR,
                ]
                .map(|path| below(&base, path)),
                // Debian's sorts before the script that passes the variables on to D-Bus.
                x11_files: [
                    "etc/X11/Xsession.d/90clsteer",
                    "etc/X11/xinit/xinitrc.d/90-clsteer.sh",
                ]
                .map(|path| base.join(path)),
                vulkan_manifest: base.join("etc").join(vulkan_manifest::IN_CONFIG_DIRECTORY),
                zprofile: base.join("etc/zsh/zprofile"),
                retired_files: ["etc/environment.d/50-clsteer.conf", "etc/profile.d/clsteer.sh"]
                    .map(|path| base.join(path)),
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
        files::lock_directory(&self.base, Duration::from_secs(10))
    }

    pub fn registered_library(&self) -> &Path {
        self.packaged_library.as_ref().unwrap_or(&self.library)
    }

    /// A path of ours as the record has it.
    pub fn relative<'p>(&self, path: &'p Path) -> &'p Path {
        path.strip_prefix(&self.base).unwrap_or(path)
    }

    /// A path of ours without `--root`.
    pub fn as_programs_see(&self, path: &Path) -> PathBuf {
        match self.root.as_ref().map(|root| path.strip_prefix(root)) {
            Some(Ok(inside)) => Path::new("/").join(inside),
            _ => path.to_owned(),
        }
    }

    /// The inverse of [`Self::as_programs_see`].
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
        files.iter().flat_map(|file| atomic::unfinished_in(&file.with_file_name(""))).collect()
    }
}
