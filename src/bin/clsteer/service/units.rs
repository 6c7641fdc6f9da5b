//! Where systemd looks for units, as systemd.unit(5) has it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use clsteer::host::text::closest;
use clsteer::host::{Variables, file};

use super::name::UnitName;
use super::unit::{Manager, Unit};
use crate::failure::{Failure, Result};
use crate::system::{files, users};

/// Highest first, as all that follow.
const OF_SYSTEM: [&str; 9] = [
    "/etc/systemd/system.control",
    "/run/systemd/generator.early",
    "/etc/systemd/system",
    "/run/systemd/system",
    "/run/systemd/generator",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
    "/run/systemd/generator.late",
];
const OF_ALL_USERS: [&str; 4] = [
    "/usr/local/share/systemd/user",
    "/usr/share/systemd/user",
    "/usr/local/lib/systemd/user",
    "/usr/lib/systemd/user",
];

/// Those of one manager.
pub struct Units {
    pub manager: Manager,
    /// Where the administrator's or the user's own files go.
    pub own_directory: PathBuf,
    /// What `%h` stands for.
    pub(super) home: PathBuf,
    directories: Vec<PathBuf>,
}

impl Units {
    pub fn of_system(root: &Path) -> Self {
        Self {
            manager: Manager::System,
            own_directory: file::below(root, "/etc/systemd/system"),
            home: "/root".into(),
            directories: OF_SYSTEM.map(|directory| file::below(root, directory)).into(),
        }
    }

    /// `None` for a user with no home.
    pub fn of_user(variables: &Variables) -> Option<Self> {
        let own_directory = users::config_home(variables)?.join("systemd/user");
        let mut directories = vec![own_directory.clone(), "/etc/systemd/user".into()];
        directories.push(users::data_home(variables)?.join("systemd/user"));
        directories.extend(OF_ALL_USERS.map(PathBuf::from));
        Some(Self { manager: Manager::User, own_directory, home: variables.home()?, directories })
    }

    /// The units among which the caller means this name. Only root cannot mean a user's.
    pub fn meant_by(name: &UnitName, root: Option<&Path>, variables: &Variables) -> Self {
        let may_be_users = root.is_none() && users::own_id() != 0;
        let of_user = Self::of_user(variables).filter(|_| may_be_users);
        let has_it = |units: &Self| {
            units.find(name).is_some() || units.own_directory.join(format!("{name}.d")).is_dir()
        };
        of_user.filter(has_it).unwrap_or_else(|| Self::of_system(root.unwrap_or(Path::new("/"))))
    }

    /// `None` for one that is masked, too.
    pub fn find(&self, name: &UnitName) -> Option<Unit> {
        let target = self.file_of(name)?.read_link().ok();
        let target = target.and_then(|path| UnitName::of_file(path.file_name()?.to_str()?));
        let name = target.map_or_else(|| name.clone(), |target| name.resolved_to(target));
        let path = self.file_of(&name)?;
        path.metadata().ok().filter(|found| found.is_file() && found.len() > 0)?;
        Some(Unit::read(
            self.manager,
            &self.home,
            [vec![path], self.drop_ins_of(&name)].concat(),
            name,
        ))
    }

    pub fn get(&self, name: &UnitName) -> Result<Unit> {
        self.find(name).ok_or_else(|| {
            let names = self.names();
            let hint = match closest(name.stem(), names.iter().map(UnitName::stem)) {
                _ if self.file_of(name).is_some() => "it is masked, or its file is gone".into(),
                Some(similar) => format!("did you mean `{similar}`?"),
                None if users::own_id() == 0 => "for a user's own unit, leave out sudo".into(),
                None => "`systemctl list-unit-files --type=service` shows them all".into(),
            };
            Failure::usage(format!("there is no unit {name}; {hint}"))
        })
    }

    /// Also the instances that are enabled, or have drop-ins of their own.
    pub fn names(&self) -> BTreeSet<UnitName> {
        let mut paths: Vec<PathBuf> =
            self.directories.iter().flat_map(|directory| file::entries(directory)).collect();
        let lists = paths.iter().filter(|path| path.extension().is_some_and(|end| end == "wants"));
        paths.extend(lists.flat_map(|list| file::entries(list)).collect::<Vec<_>>());
        let names = paths.iter().filter_map(|path| path.file_name()?.to_str());
        names.filter_map(|name| UnitName::of_file(name.trim_end_matches(".d"))).collect()
    }

    fn file_of(&self, name: &UnitName) -> Option<PathBuf> {
        let names = [Some(name.clone()), name.template()].into_iter().flatten();
        names.flat_map(|name| self.paths_of(name.to_string())).find(|path| files::is_there(path))
    }

    /// In the order of their names. Of those with one name, only the first that is found counts.
    fn drop_ins_of(&self, name: &UnitName) -> Vec<PathBuf> {
        let mut by_name = BTreeMap::new();
        for directory in name.drop_in_directories().into_iter().flat_map(|name| self.paths_of(name))
        {
            for path in file::entries(&directory) {
                if path.extension().is_some_and(|end| end == "conf") {
                    by_name.entry(path.file_name().map(ToOwned::to_owned)).or_insert(path);
                }
            }
        }
        by_name.into_values().collect()
    }

    fn paths_of(&self, name: String) -> impl Iterator<Item = PathBuf> {
        self.directories.iter().map(move |directory| directory.join(&name))
    }
}
