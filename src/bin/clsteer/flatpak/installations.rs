//! The directories in which Flatpak keeps apps, runtimes and extensions.

use std::path::{Path, PathBuf};

use clsteer::host::Variables;
use clsteer::host::file::{self, below};

use crate::system::{key_file, users};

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
    pub fn new(root: Option<&Path>, variables: &Variables) -> Self {
        let own = || match variables.absolute_path("XDG_DATA_HOME") {
            Some(data) => Some(data.join("flatpak")),
            None => Some(variables.home()?.join(IN_HOME)),
        };
        let user = users::sudoer(variables).map(|user| user.dir.join(IN_HOME)).or_else(own);
        let user = user.filter(|user| root.is_none() && user.is_dir());
        let root = root.unwrap_or(Path::new("/")).to_owned();
        Self { system: below(&root, SYSTEM), user, root }
    }

    /// Those from which this user starts apps, in the order in which Flatpak looks.
    pub fn in_use(&self) -> Vec<PathBuf> {
        let mut all: Vec<PathBuf> = self.user.iter().chain([&self.system]).cloned().collect();
        for path in file::sorted_entries(&self.root.join("etc/flatpak/installations.d")) {
            let named = key_file::lines_of(&path).into_iter().filter(|line| line.key == "Path");
            all.extend(named.map(|line| below(&self.root, &line.value)));
        }
        all
    }

    /// With those of the other users, as far as they have their homes in the usual place.
    pub fn of_everyone(&self) -> Vec<PathBuf> {
        let homes = file::sorted_entries(&self.root.join("home"));
        self.in_use().into_iter().chain(homes.iter().map(|home| home.join(IN_HOME))).collect()
    }
}
