//! Asks systemd for its services and their settings, through `systemctl`.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::sys::text::{closest, decode};
use crate::sys::{Env, XdgDir, fs};
use nix::unistd::User;
use serde::{Deserialize, Serialize};

use super::{drop_in, env_file};
use crate::cli::error::{Failure, Result};
use crate::cli::sys::key_file::{self, words};
use crate::cli::sys::unit_name::UnitName;
use crate::cli::sys::users::{self, Account, Invoker, NOBODY};

const PROPERTIES: &str = "--property=Id,LoadState,ActiveState,MainPID,FragmentPath,DropInPaths,\
    ExecStart,Environment,EnvironmentFiles,UnsetEnvironment,User,Group,SupplementaryGroups,\
    DynamicUser,DevicePolicy,DeviceAllow,ControlGroup,PrivateDevices,PrivateTmp,ProtectSystem,\
    ReadWritePaths,ReadOnlyPaths,InaccessiblePaths,BindPaths,TemporaryFileSystem";

/// The system's systemd, or a user's own.
#[derive(Clone, Copy, PartialEq)]
pub enum Manager {
    System,
    User,
}

/// The services of one manager.
pub struct Units {
    pub manager: Manager,
    /// Where the administrator's or the user's own unit files go.
    pub own_directory: PathBuf,
    root: PathBuf,
    /// Under sudo, the user whose manager this is.
    sudo_user: Option<User>,
}

impl Units {
    pub fn for_system(root: &Path) -> Self {
        let own_directory = fs::below(root, "/etc/systemd/system");
        Self { manager: Manager::System, own_directory, root: root.into(), sudo_user: None }
    }

    /// The invoker's own manager. `None` for a user with no home.
    pub fn for_user(invoker: &Invoker) -> Option<Self> {
        let own_directory = invoker.env.xdg_dir(XdgDir::Config)?.join("systemd/user");
        let sudo_user = invoker.sudo_user.clone();
        Some(Self { manager: Manager::User, own_directory, root: "/".into(), sudo_user })
    }

    /// The invoker's own manager if it has a unit of this name, and otherwise the system's. For
    /// root it is always the system's.
    pub fn for_unit(name: &UnitName, root: Option<&Path>, invoker: &Invoker) -> Self {
        let may_be_users = root.is_none() && users::own_id() != 0;
        let own = Self::for_user(invoker).filter(|_| may_be_users);
        let has_it = |units: &Self| drop_in::path(units, name).exists() || units.has(name);
        own.filter(has_it).unwrap_or_else(|| Self::for_system(root.unwrap_or(Path::new("/"))))
    }

    /// Runs `systemctl` for this manager, and returns its output.
    pub fn systemctl(&self, arguments: &[&str]) -> Result<String> {
        let mut command = Command::new("systemctl");
        if self.manager == Manager::User {
            command.arg("--user");
        } else if self.root != Path::new("/") {
            command.arg("--root").arg(&self.root);
        }
        if let Some(User { uid, gid, .. }) = &self.sudo_user {
            command.uid(uid.as_raw()).gid(gid.as_raw());
            command.env("XDG_RUNTIME_DIR", format!("/run/user/{uid}"));
        }
        let failure = |cause: &str| Failure::new(format!("systemctl {}: {cause}", arguments[0]));
        let output =
            command.args(arguments).output().map_err(|error| failure(&error.to_string()))?;
        if !output.status.success() {
            return Err(failure(decode(&output.stderr).lines().next().unwrap_or("failed")));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// The services that have a unit file, each with whether it is masked. This needs no running
    /// systemd.
    fn unit_files(&self) -> Result<BTreeMap<UnitName, bool>> {
        let table = self.systemctl(&["list-unit-files", "--type=service", "--no-legend"])?;
        let row = |line: &str| {
            let (name, state) = line.split_once(' ')?;
            Some((UnitName::from_file_name(name)?, state.trim_start().starts_with("masked")))
        };
        Ok(table.lines().filter_map(row).collect())
    }

    /// Whether there is a unit file for this name, or a template with its prefix.
    pub fn has(&self, name: &UnitName) -> bool {
        self.unit_files().is_ok_and(|all| all.keys().any(|other| other.prefix() == name.prefix()))
    }

    /// Checks that the service exists, and resolves an alias if systemd is running.
    pub fn resolve(&self, name: &UnitName) -> Result<UnitName> {
        if let Some(unit) = self.find(name) {
            return Ok(unit.name);
        }
        let all = self.unit_files()?;
        let is_masked = all.get(name).or_else(|| all.get(&name.template()?));
        let hint = match (is_masked, closest(name.stem(), all.keys().map(UnitName::stem))) {
            (Some(false), _) => return Ok(name.clone()),
            (Some(true), _) => "it is masked".into(),
            (None, Some(similar)) => format!("did you mean `{similar}`?"),
            _ if users::own_id() == 0 => "for a user's own unit, leave out sudo".into(),
            _ => "`systemctl list-unit-files --type=service` shows them all".into(),
        };
        Err(Failure::usage(format!("there is no unit {name}; {hint}")))
    }

    /// The services that systemd has loaded, which include the enabled and the running ones.
    pub fn loaded(&self) -> Vec<Unit> {
        let text = self.show("*.service").unwrap_or_default();
        text.split("\n\n").filter_map(|properties| self.parse(properties)).collect()
    }

    /// Like [`Self::get`], but without the cause of a failure.
    pub fn find(&self, name: &UnitName) -> Option<Unit> {
        self.try_find(name).ok()?
    }

    /// Fails also for a masked unit or a template, and where systemd is not running.
    pub fn get(&self, name: &UnitName) -> Result<Unit> {
        self.try_find(name)?.ok_or_else(|| {
            self.resolve(name).err().unwrap_or(Failure::new(format!("systemd cannot load {name}")))
        })
    }

    fn try_find(&self, name: &UnitName) -> Result<Option<Unit>> {
        // `%I` decodes the escape, and `systemctl show` prints commands and paths as they are. So
        // whoever may start an instance could forge a line such as `User=root`.
        if name.stem().to_lowercase().contains("\\x0a") {
            return Err(Failure::new(format!("{name} has a line break in its name")));
        }
        Ok(self.parse(&self.show(&name.to_string())?))
    }

    fn show(&self, pattern: &str) -> Result<String> {
        self.systemctl(&["show", "--all", PROPERTIES, "--", pattern])
    }

    fn parse(&self, properties: &str) -> Option<Unit> {
        let unit = Unit::parse(self.manager, properties)?;
        Some(Unit { is_steered: self.find_drop_in(&unit.name).is_some(), ..unit })
    }

    /// Finds our drop-in of a unit, which may be its template's.
    pub fn find_drop_in(&self, name: &UnitName) -> Option<PathBuf> {
        let names = [Some(name.clone()), name.template()].into_iter().flatten();
        names.map(|name| drop_in::path(self, &name)).find(|path| path.exists())
    }
}

/// A service as systemd has loaded it, with its drop-ins applied and its specifiers expanded.
pub struct Unit {
    pub name: UnitName,
    pub manager: Manager,
    /// Its unit file, and then the drop-ins.
    pub files: Vec<PathBuf>,
    /// It has our drop-in, which systemd may not have loaded yet.
    pub is_steered: bool,
    properties: String,
}

impl Unit {
    /// Parses one unit's lines of `systemctl show`. `None` if the unit is missing or masked.
    pub fn parse(manager: Manager, properties: &str) -> Option<Self> {
        let id = properties.lines().find_map(|line| line.strip_prefix("Id="))?;
        let name = UnitName::from_file_name(id)?;
        let mut unit = Self {
            name,
            manager,
            files: Vec::new(),
            is_steered: false,
            properties: properties.into(),
        };
        unit.files.push(unit.value("FragmentPath").into());
        unit.files.extend(unit.words("DropInPaths").into_iter().map(PathBuf::from));
        (!["not-found", "masked"].contains(&unit.value("LoadState"))).then_some(unit)
    }

    /// The values of a property that has a line for each.
    pub fn values(&self, key: &str) -> impl Iterator<Item = &str> {
        let values = self.properties.lines().filter_map(|line| line.split_once('='));
        values.filter(move |&(own, value)| own == key && !value.is_empty()).map(|(_, value)| value)
    }

    /// The value of a property, which is empty if that is not set.
    pub fn value(&self, key: &str) -> &str {
        self.values(key).next().unwrap_or_default()
    }

    /// The items of a property that is a list on one line.
    pub fn words(&self, key: &str) -> Vec<String> {
        words(self.value(key))
    }

    /// The user and the groups that it runs with. `None` if it runs as its manager does.
    pub fn account(&self) -> Option<Account> {
        let name = self.value("User");
        if self.manager == Manager::User || (name.is_empty() && self.value("DynamicUser") != "yes")
        {
            return None;
        }
        // `nobody` is the placeholder for a `DynamicUser=`, who exists only while the unit runs.
        let nobody = Account { user: NOBODY.into(), group: NOBODY.into(), more_groups: Vec::new() };
        let mut account = Account::named(name).unwrap_or(nobody);
        let groups = |key| self.words(key).into_iter().filter_map(|name| users::group_id(&name));
        account.group = groups("Group").next_back().unwrap_or(account.group);
        account.more_groups.extend(groups("SupplementaryGroups"));
        (!account.user.is_root()).then_some(account)
    }

    /// The words of its first `ExecStart=`.
    pub fn command(&self) -> Vec<&str> {
        let mut fields = self.value("ExecStart").split(" ; ");
        fields.find_map(|field| field.strip_prefix("argv[]=")).unwrap_or("").split(' ').collect()
    }

    /// The last assignment of each of the unit's own environment variables that `is_wanted`.
    /// An environment file that we may not read adds none.
    pub fn assignments(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<Setting> {
        let mut all = Vec::new();
        for word in self.words("Environment") {
            if let Some((name, value)) = word.split_once('=').filter(|(name, _)| is_wanted(name)) {
                let (path, line) = self.line_that_sets(name).unwrap_or((&self.files[0], 1));
                all.push(Setting::new(name, value, path, line));
            }
        }
        let patterns = self.values("EnvironmentFiles").filter_map(|line| line.rsplit_once(" ("));
        let paths = patterns.flat_map(|(pattern, _)| env_file::expand(pattern));
        for path in paths.filter(|path| !path.with_file_name("").ends_with(drop_in::DIRECTORY)) {
            let text = key_file::read(&path);
            let found = env_file::parse(&text).into_iter().filter(|own| is_wanted(own.1));
            all.extend(found.map(|(line, name, value)| Setting::new(name, &value, &path, line)));
        }
        let mut last = Vec::<Setting>::new();
        for assignment in all {
            last.retain(|earlier| earlier.name != assignment.name);
            last.push(assignment);
        }
        let unset = self.words("UnsetEnvironment");
        last.retain(|Setting { name, value, .. }| {
            !unset.contains(name) && !unset.contains(&format!("{name}={value}"))
        });
        last
    }

    /// Finds the `Environment=` line to cite for a variable, which systemd does not tell.
    fn line_that_sets(&self, name: &str) -> Option<(&PathBuf, usize)> {
        let sets_it = |line: &key_file::Line| {
            let is_it = |word: &String| word.split('=').next() == Some(name);
            line.key == "Environment" && words(&line.value).iter().any(is_it)
        };
        self.files.iter().rev().find_map(|path| {
            Some((path, key_file::read_unit_lines(path).into_iter().rfind(sets_it)?.number))
        })
    }

    /// Adds the unit's own environment variables that `is_wanted` to these.
    pub fn add_to_env(&self, mut env: Env, is_wanted: fn(&str) -> bool) -> Env {
        for Setting { name, value, .. } in self.assignments(is_wanted) {
            env.set(&name, value);
        }
        env
    }
}

/// An environment variable, and the line that sets it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setting {
    pub name: String,
    pub value: String,
    pub file: String,
    pub line: usize,
}

impl Setting {
    pub fn new(name: &str, value: &str, path: &Path, line: usize) -> Self {
        Self { name: name.into(), value: value.into(), file: path.display().to_string(), line }
    }

    /// `FILE:LINE`
    pub fn place(&self) -> String {
        format!("{}:{}", self.file, self.line)
    }
}

/// Whether the system was booted with systemd, by the test of sd_booted(3).
pub fn is_systemd_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}
