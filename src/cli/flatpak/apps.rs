//! The directories in which Flatpak keeps apps, runtimes and extensions.

use std::fmt;
use std::path::{Path, PathBuf};

use clsteer::config::load::user_file;
use clsteer::config::parse::app_matches;
use clsteer::sys::fs::{self, below};
use clsteer::sys::text::decimal;
use clsteer::sys::{Env, process};
use serde::{Deserialize, Serialize};

use super::extension;
use crate::args::Scope;
use crate::edit::apps::AppBlock;
use crate::error::{Failure, Result};
use crate::sys::output::{self, quote, sudo_clsteer};
use crate::sys::{embedded, key_file, users};

const SYSTEM: &str = "/var/lib/flatpak";
const IN_HOME: &str = ".local/share/flatpak";

pub struct Installations {
    /// That of `install --root`, or `/`.
    pub root: PathBuf,
    pub system: PathBuf,
    /// That of the user who runs us, or who ran sudo. `None` in another root.
    pub user: Option<PathBuf>,
}

impl Installations {
    pub fn new(root: Option<&Path>, env: &Env) -> Self {
        let own = || match env.absolute_path("XDG_DATA_HOME") {
            Some(data) => Some(data.join("flatpak")),
            None => Some(env.home()?.join(IN_HOME)),
        };
        let user = users::Invoker::new(env.clone())
            .sudo_user
            .map(|user| user.dir.join(IN_HOME))
            .or_else(own);
        let user = user.filter(|user| root.is_none() && user.is_dir());
        let root = root.unwrap_or(Path::new("/")).to_owned();
        Self { system: below(&root, SYSTEM), user, root }
    }

    /// Those from which this user starts apps, in the order in which Flatpak looks.
    pub fn in_use(&self) -> Vec<PathBuf> {
        let mut all: Vec<PathBuf> = self.user.iter().chain([&self.system]).cloned().collect();
        for path in fs::sorted_entries(&self.root.join("etc/flatpak/installations.d")) {
            let named = key_file::read_lines(&path).into_iter().filter(|line| line.key == "Path");
            all.extend(named.map(|line| below(&self.root, &line.value)));
        }
        all
    }

    /// With those of the other users, as far as they have their homes in the usual place.
    pub fn of_everyone(&self) -> Vec<PathBuf> {
        let homes = fs::sorted_entries(&self.root.join("home"));
        self.in_use().into_iter().chain(homes.iter().map(|home| home.join(IN_HOME))).collect()
    }
}

// The installed apps, and what keeps the rules from each.

pub struct App {
    pub id: String,
    /// The program that it starts.
    pub command: String,
    /// As `NAME/ARCH/BRANCH`.
    runtime: String,
    installation: PathBuf,
}

/// This is part of a machine file, so a variant may be added but never renamed.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Gap {
    /// Its runtime cannot take the library, for this reason.
    Runtime(String),
    NoLibrary,
    NoUsersRules,
}

impl App {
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

    pub fn gap(&self, flatpak: &Installations) -> Option<Gap> {
        if let Some(why) = self.trouble_with_runtime(flatpak) {
            Some(Gap::Runtime(why))
        } else if !extension::is_there(flatpak) {
            Some(Gap::NoLibrary)
        } else {
            (!self.gets_users_rules(flatpak)).then_some(Gap::NoUsersRules)
        }
    }

    pub fn trouble_with_runtime(&self, flatpak: &Installations) -> Option<String> {
        let name = &self.runtime;
        let deployed =
            |installation: PathBuf| installation.join("runtime").join(name).join("active");
        let runtime = flatpak.in_use().into_iter().map(deployed).find(|path| path.exists())?;
        let metadata = key_file::read(&runtime.join("metadata"));
        let place =
            key_file::value(&metadata, "Extension org.freedesktop.Platform.GL", "directory");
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

    /// The user's overrides outrank the system's, which do not hold for an app of the user's own.
    fn gets_users_rules(&self, flatpak: &Installations) -> bool {
        let files = |installation: &PathBuf| {
            let global = extension::global_file(installation);
            [global.with_file_name(&self.id), global]
        };
        let mut all = flatpak.user.iter().chain([&self.installation]).flat_map(files);
        all.find_map(|path| extension::shares_rules(&path)).unwrap_or(false)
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

impl Gap {
    /// The command that closes it for the app of this id.
    pub fn fix(&self, id: &str) -> Option<String> {
        match self {
            Self::Runtime(_) => None,
            Self::NoLibrary => Some(format!("{} install --flatpak", sudo_clsteer())),
            Self::NoUsersRules => Some(format!(
                "flatpak override --user --filesystem={} {}",
                extension::ENTRY,
                quote(id)
            )),
        }
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Runtime(why) => why,
            Self::NoLibrary => "it has an OpenCL of its own, without clsteer",
            Self::NoUsersRules => "it may not read your rules",
        })
    }
}

// The Flatpaks that matter to `doctor`. This is the `[setup.flatpak]` of a machine file, so a field
// may be added but never renamed.

/// The apps that are known to compute with OpenCL by default.
const KNOWN: [&str; 3] =
    ["org.darktable.Darktable", "edu.berkeley.BOINC", "com.blackmagic.Resolve"];

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Flatpaks {
    pub has_extension: bool,
    pub has_stale_rules: bool,
    /// Another extension of the same name.
    pub rival: Option<String>,
    /// Only apps that are known, or that an `[[app]]` block names. A report lists no other.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unreached: Vec<Unreached>,
}

#[derive(Serialize, Deserialize)]
pub struct Unreached {
    pub id: String,
    pub has_block: bool,
    pub gap: Gap,
}

impl Flatpaks {
    /// `None` if there is nothing to tell.
    pub fn examine(env: &Env) -> Option<Self> {
        let (flatpak, blocks) = (Installations::new(None, env), AppBlock::all(env));
        let unreached = |app: App| {
            let has_block = blocks.iter().any(|block| block.app.spells_out(&app.id));
            let matters = has_block || KNOWN.contains(&app.id.as_str());
            let gap = matters.then(|| app.gap(&flatpak))??;
            Some(Unreached { id: app.id, has_block, gap })
        };
        let unreached: Vec<_> = App::all(&flatpak).into_iter().filter_map(unreached).collect();
        let has_extension = extension::is_there(&flatpak);
        (has_extension || !unreached.is_empty()).then(|| Self {
            has_extension,
            has_stale_rules: extension::has_stale_rules(&flatpak),
            rival: extension::rival(&flatpak).map(|path| path.display().to_string()),
            unreached,
        })
    }
}

// Whether an `[[app]]` block reaches the Flatpak that it is for.

/// Whether `--app` names a Flatpak. It fails if that is by its id, and the rule does not reach it.
pub fn check_reach(edited: &Path, scope: &Scope, env: &Env) -> Result<bool> {
    let Some(name) = &scope.app else { return Ok(false) };
    let flatpak = Installations::new(None, env);
    let mut apps = App::all(&flatpak);
    apps.retain(|app| app_matches(name, &app.id) || app_matches(name, &app.command));
    for app in &apps {
        let matters = |gap: &Gap| !(scope.system && *gap == Gap::NoUsersRules);
        let Some(gap) = app.gap(&flatpak).filter(matters) else { continue };
        let advice =
            gap.fix(&app.id).map(|command| format!("; run `{command}`")).unwrap_or_default();
        let trouble = format!("the rule does not reach the Flatpak {}: {gap}{advice}", app.id);
        if name.eq_ignore_ascii_case(&app.id) {
            return Err(Failure::new(trouble));
        }
        output::warn(trouble);
    }
    if !apps.is_empty() && !scope.system && !is_in_shared_directory(edited, env) {
        output::warn(format!(
            "Flatpaks are given only the files in ~/.config/clsteer, and {} is or leads elsewhere",
            edited.display()
        ));
    }
    Ok(!apps.is_empty())
}

/// A link into a repository of dotfiles leads nowhere in a sandbox.
fn is_in_shared_directory(edited: &Path, env: &Env) -> bool {
    let shared = user_file(env).and_then(|file| file.parent()?.canonicalize().ok());
    edited.canonicalize().is_ok_and(|real| shared.is_some_and(|shared| real.starts_with(shared)))
}
