//! Flatpak's installations and their apps, and what keeps the rules from reaching an app.

use std::env::consts::ARCH;
use std::fmt;
use std::path::{Path, PathBuf};

use crate::config::load::user_file;
use crate::config::parse::app_matches;
use crate::sys::fs::{self, below};
use crate::sys::text::{decimal, file_name};
use crate::sys::{Env, XdgDir, process};
use serde::{Deserialize, Serialize};

use super::{extension, overrides};
use crate::cli::args::Scope;
use crate::cli::context::Context;
use crate::cli::error::{Failure, Result};
use crate::cli::sys::output::{self, quote, sudo_clsteer};
use crate::cli::sys::users::Invoker;
use crate::cli::sys::{embedded, key_file};

const SYSTEM: &str = "/var/lib/flatpak";
const GL: &str = "org.freedesktop.Platform.GL";
/// The apps that are known to compute with OpenCL by default.
const KNOWN: [&str; 3] =
    ["org.darktable.Darktable", "edu.berkeley.BOINC", "com.blackmagic.Resolve"];
const IN_HOME: &str = ".local/share/flatpak";

/// The directories in which Flatpak keeps apps, runtimes and extensions.
pub struct Installations {
    /// The directory of `install --root`, or `/`.
    pub root: PathBuf,
    pub system: PathBuf,
    /// The invoker's own installation. `None` under `--root`.
    pub user: Option<PathBuf>,
}

impl Installations {
    /// Without an `invoker` there is no user's installation.
    pub fn new(root: Option<&Path>, invoker: Option<&Invoker>) -> Self {
        let user = invoker.and_then(|invoker| match &invoker.sudo_user {
            Some(user) => Some(user.dir.join(IN_HOME)),
            None => Some(invoker.env.xdg_dir(XdgDir::Data)?.join("flatpak")),
        });
        let user = user.filter(|user| root.is_none() && user.is_dir());
        let root = root.unwrap_or(Path::new("/")).to_owned();
        Self { system: below(&root, SYSTEM), user, root }
    }

    /// The installations from which this user starts apps, in the order in which Flatpak looks.
    pub fn in_use(&self) -> Vec<PathBuf> {
        let mut all: Vec<PathBuf> = self.user.iter().chain([&self.system]).cloned().collect();
        for path in fs::sorted_entries(&self.root.join("etc/flatpak/installations.d")) {
            let named = key_file::read_lines(&path).into_iter().filter(|line| line.key == "Path");
            all.extend(named.map(|line| below(&self.root, &line.value)));
        }
        all
    }

    /// The installations in use, and those of the other users whose homes are in `/home`.
    pub fn for_all_users(&self) -> Vec<PathBuf> {
        let homes = fs::sorted_entries(&self.root.join("home"));
        self.in_use().into_iter().chain(homes.iter().map(|home| home.join(IN_HOME))).collect()
    }
}

pub struct FlatpakApp {
    pub id: String,
    /// The program that it starts.
    pub command: String,
    /// Its runtime, as `NAME/ARCH/BRANCH`.
    runtime: String,
    installation: PathBuf,
}

/// What keeps the rules from an app. This is part of a machine file, so a stored name must never
/// change.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Obstacle {
    /// Its runtime cannot take the library, for this reason.
    Runtime(String),
    /// Our extension is not installed.
    NoLibrary,
    /// The app may not read the user's config directory.
    NoUsersRules,
}

impl FlatpakApp {
    /// The installed apps. Of two with one id, the one that Flatpak would start.
    pub fn all(flatpak: &Installations) -> Vec<Self> {
        let mut apps: Vec<Self> = Vec::new();
        for installation in flatpak.in_use() {
            for directory in fs::sorted_entries(&installation.join("app")) {
                let app = Self::read(&directory, &installation);
                apps.extend(app.filter(|app| apps.iter().all(|earlier| earlier.id != app.id)));
            }
        }
        apps
    }

    fn read(directory: &Path, installation: &Path) -> Option<Self> {
        let metadata = key_file::read(&directory.join("current/active/metadata"));
        let value = |key| key_file::value(&metadata, "Application", key);
        Some(Self {
            id: directory.file_name()?.to_str()?.to_owned(),
            command: value("command").unwrap_or_default(),
            runtime: value("runtime")?,
            installation: installation.to_owned(),
        })
    }

    pub fn obstacle(&self, flatpak: &Installations) -> Option<Obstacle> {
        if let Some(why) = self.runtime_problem(flatpak) {
            Some(Obstacle::Runtime(why))
        } else if !extension::is_installed(flatpak) {
            Some(Obstacle::NoLibrary)
        } else {
            (!self.gets_users_rules(flatpak)).then_some(Obstacle::NoUsersRules)
        }
    }

    pub fn is_known_to_use_opencl(&self) -> bool {
        KNOWN.contains(&self.id.as_str())
    }

    /// Whether it is known to use OpenCL, and neither it, its runtime nor a GL extension for that
    /// registers a driver.
    pub fn lacks_opencl_driver(&self, flatpak: &Installations) -> bool {
        let Some(runtime) = self.runtime_directory(flatpak) else { return false };
        let metadata = key_file::read(&runtime.join("metadata"));
        let versions = key_file::value(&metadata, &format!("Extension {GL}"), "versions");
        let app = self.installation.join("app").join(&self.id).join("current/active");
        let mut places = vec![app.join("files/etc"), runtime.join("files/etc")];
        // An installed extension has its files below `active`, and one that was copied in does not.
        for (kind, files) in [("runtime", "active/files"), ("extension", "")] {
            let all =
                flatpak.in_use().into_iter().flat_map(|it| fs::sorted_entries(&it.join(kind)));
            for extension in all.filter(|path| file_name(&path.to_string_lossy()).starts_with(GL)) {
                let branches = versions.iter().flat_map(|versions| versions.split(';'));
                places.extend(branches.map(|branch| extension.join(ARCH).join(branch).join(files)));
            }
        }
        let mut files = places.iter().flat_map(|it| fs::sorted_entries(&it.join("OpenCL/vendors")));
        self.is_known_to_use_opencl() && files.all(|file| file.ends_with("clsteer.icd"))
    }

    fn runtime_directory(&self, flatpak: &Installations) -> Option<PathBuf> {
        let deployed = |within: PathBuf| within.join("runtime").join(&self.runtime).join("active");
        flatpak.in_use().into_iter().map(deployed).find(|path| path.exists())
    }

    /// Why its runtime cannot load our library, if it cannot.
    pub fn runtime_problem(&self, flatpak: &Installations) -> Option<String> {
        let (name, runtime) = (&self.runtime, self.runtime_directory(flatpak)?);
        let metadata = key_file::read(&runtime.join("metadata"));
        let place = key_file::value(&metadata, &format!("Extension {GL}"), "directory");
        if place.map(PathBuf::from) != Some(process::flatpak_libraries().join("GL")) {
            return Some(format!("its runtime {name} does not take freedesktop's GL extensions"));
        }
        let libc = runtime.join("files").join(process::flatpak_libraries()).join("libc.so.6");
        let has = newest_glibc_in(&fs::read(&libc, 64 * 1024).ok()?)?;
        let needs = newest_glibc_in(embedded::LIBRARY)?;
        (has < needs).then(|| {
            format!(
                "its runtime {name} has an older glibc than the 2.{needs} that this build needs"
            )
        })
    }

    /// Whether it may read the user's config directory. The user's overrides outrank the system's,
    /// which do not hold for an app of the user's own.
    fn gets_users_rules(&self, flatpak: &Installations) -> bool {
        let files = |installation: &PathBuf| {
            let global = overrides::global_file(installation);
            [global.with_file_name(&self.id), global]
        };
        let mut all = flatpak.user.iter().chain([&self.installation]).flat_map(files);
        all.find_map(|path| overrides::shares_rules(&path)).unwrap_or(false)
    }
}

/// The highest N of the symbol versions `GLIBC_2.N` that a library defines or needs.
fn newest_glibc_in(library: &[u8]) -> Option<u32> {
    const START: &[u8] = b"\0GLIBC_2.";
    let minor = |at: usize| {
        let digits = library[at + START.len()..].split(|byte| !byte.is_ascii_digit()).next()?;
        decimal(std::str::from_utf8(digits).ok()?)
    };
    memchr::memmem::find_iter(library, START).filter_map(minor).max()
}

impl Obstacle {
    /// The command that removes it for the app of this id.
    pub fn fix(&self, id: &str) -> Option<String> {
        match self {
            Self::Runtime(_) => None,
            Self::NoLibrary => Some(format!("{} install --flatpak", sudo_clsteer())),
            Self::NoUsersRules => Some(format!(
                "flatpak override --user --filesystem={} {}",
                overrides::ENTRY,
                quote(id)
            )),
        }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Runtime(why) => why,
            Self::NoLibrary => "it has an OpenCL of its own, without clsteer",
            Self::NoUsersRules => "it may not read your rules",
        })
    }
}

/// Warns if the rule that was saved for `--app` does not reach a Flatpak of that name, and fails if
/// the name is that app's id. Returns whether there is such a Flatpak.
pub fn check_reach(edited: &Path, scope: &Scope, context: &Context) -> Result<bool> {
    let Some(name) = &scope.app else { return Ok(false) };
    let flatpak = Installations::new(None, Some(&context.invoker));
    let mut apps = FlatpakApp::all(&flatpak);
    apps.retain(|app| app_matches(name, &app.id) || app_matches(name, &app.command));
    for app in &apps {
        let matters = |obstacle: &Obstacle| !(scope.system && *obstacle == Obstacle::NoUsersRules);
        let Some(obstacle) = app.obstacle(&flatpak).filter(matters) else { continue };
        let advice =
            obstacle.fix(&app.id).map(|command| format!("; run `{command}`")).unwrap_or_default();
        let problem = format!("the rule does not reach the Flatpak {}: {obstacle}{advice}", app.id);
        if name.eq_ignore_ascii_case(&app.id) {
            return Err(Failure::new(problem));
        }
        output::warn(problem);
    }
    if !apps.is_empty() && !scope.system && !is_in_shared_directory(edited, &context.env) {
        output::warn(format!(
            "Flatpaks are given only the files in ~/.config/clsteer, and {} is or leads elsewhere",
            edited.display()
        ));
    }
    Ok(!apps.is_empty())
}

/// Whether the file really lies in the directory that apps may read. A link out of it, as into a
/// repository of dotfiles, dangles in a sandbox.
fn is_in_shared_directory(edited: &Path, env: &Env) -> bool {
    let shared = user_file(env).and_then(|file| file.parent()?.canonicalize().ok());
    edited.canonicalize().is_ok_and(|real| shared.is_some_and(|shared| real.starts_with(shared)))
}
