//! Asks systemd for its services and their settings, through `systemctl`.

use std::collections::BTreeMap;
use std::fmt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;

use clsteer::sys::text::{closest, decode};
use clsteer::sys::{Env, fs};
use nix::unistd::User;
use serde::{Deserialize, Serialize};

use super::drop_in;
use crate::error::{Failure, Result};
use crate::sys::key_file::{self, words};
use crate::sys::users::{self, Account, NOBODY};

const PROPERTIES: &str = "--property=Id,LoadState,ActiveState,MainPID,FragmentPath,DropInPaths,\
    ExecStart,Environment,EnvironmentFiles,UnsetEnvironment,User,Group,SupplementaryGroups,\
    DynamicUser,DevicePolicy,DeviceAllow,ControlGroup";

/// The system's systemd, or a user's own.
#[derive(Clone, Copy, PartialEq)]
pub enum Manager {
    System,
    User,
}

/// The test of sd_booted(3).
pub fn is_systemd_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// The services of one manager.
pub struct Units {
    pub manager: Manager,
    /// Where the administrator's or the user's own unit files go.
    pub own_directory: PathBuf,
    root: PathBuf,
    /// Under sudo, the user whose manager this is.
    sudoer: Option<User>,
}

impl Units {
    pub fn of_system(root: &Path) -> Self {
        let own_directory = fs::below(root, "/etc/systemd/system");
        Self { manager: Manager::System, own_directory, root: root.into(), sudoer: None }
    }

    /// `None` for a user with no home.
    pub fn of_user(env: &Env) -> Option<Self> {
        let own_directory = users::config_home(env)?.join("systemd/user");
        let sudoer = users::Invoker::new(env.clone()).sudo_user;
        Some(Self { manager: Manager::User, own_directory, root: "/".into(), sudoer })
    }

    /// The caller's own units if one of them has this name, and else the system's.
    pub fn meant_by(name: &UnitName, root: Option<&Path>, env: &Env) -> Self {
        let may_be_users = root.is_none() && users::own_id() != 0;
        let of_user = Self::of_user(env).filter(|_| may_be_users);
        let has_it = |units: &Self| drop_in::path(units, name).exists() || units.has(name);
        of_user.filter(has_it).unwrap_or_else(|| Self::of_system(root.unwrap_or(Path::new("/"))))
    }

    /// Runs `systemctl` for this manager, and returns its output.
    pub fn systemctl(&self, arguments: &[&str]) -> Result<String> {
        let mut command = Command::new("systemctl");
        if self.manager == Manager::User {
            command.arg("--user");
        } else if self.root != Path::new("/") {
            command.arg("--root").arg(&self.root);
        }
        if let Some(User { uid, gid, .. }) = &self.sudoer {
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
            Some((UnitName::of_file(name)?, state.trim_start().starts_with("masked")))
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
        self.show("*.service").unwrap_or_default()
    }

    /// `None` also for a masked unit or a template, and where systemd is not running.
    pub fn find(&self, name: &UnitName) -> Option<Unit> {
        self.show(&name.to_string()).ok()?.pop()
    }

    pub fn get(&self, name: &UnitName) -> Result<Unit> {
        self.show(&name.to_string())?.pop().ok_or_else(|| {
            self.resolve(name).err().unwrap_or(Failure::new(format!("systemd cannot load {name}")))
        })
    }

    fn show(&self, pattern: &str) -> Result<Vec<Unit>> {
        let text = self.systemctl(&["show", "--all", PROPERTIES, "--", pattern])?;
        let units = text.split("\n\n").filter_map(|text| Unit::parse(self.manager, text));
        Ok(units
            .map(|unit| Unit { is_steered: self.drop_in_of(&unit.name).is_some(), ..unit })
            .collect())
    }

    /// Finds our drop-in of a unit, which may be its template's.
    pub fn drop_in_of(&self, name: &UnitName) -> Option<PathBuf> {
        let names = [Some(name.clone()), name.template()].into_iter().flatten();
        names.map(|name| drop_in::path(self, &name)).find(|path| path.exists())
    }
}

/// An environment variable, and where it is given its value.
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

    pub fn place(&self) -> String {
        format!("{}:{}", self.file, self.line)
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
    /// Takes one unit's lines of `systemctl show`. `None` if the unit is missing or masked.
    pub fn parse(manager: Manager, properties: &str) -> Option<Self> {
        let id = properties.lines().find_map(|line| line.strip_prefix("Id="))?;
        let name = UnitName::of_file(id)?;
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

    /// Empty if the property is not set.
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
        let paths = patterns.flat_map(|(pattern, _)| glob::glob(pattern)).flatten().flatten();
        for path in paths.filter(|path| !path.with_file_name("").ends_with(drop_in::DIRECTORY)) {
            let text = key_file::read(&path);
            let found = parse(&text).into_iter().filter(|own| is_wanted(own.1));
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
    pub fn variables_over(&self, mut env: Env, is_wanted: fn(&str) -> bool) -> Env {
        for Setting { name, value, .. } in self.assignments(is_wanted) {
            env.set(&name, value);
        }
        env
    }
}

// The name of a service.

const SUFFIX: &str = ".service";
/// It must fit into a file's name, and into the helper unit's.
const LONGEST: usize = 230;

/// Without its suffix. It has only the characters that systemd allows, so no `/`, `%`, `$` or space.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct UnitName(String);

impl FromStr for UnitName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let stem = text.strip_suffix(SUFFIX).unwrap_or(text);
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || ":-_.\\@".contains(c);
        if stem.is_empty()
            || stem.len() > LONGEST
            || stem.starts_with(['-', '@', '.'])
            || !stem.chars().all(is_allowed)
        {
            return Err("no service can have this name; `systemctl list-unit-files` shows theirs");
        }
        Ok(Self(stem.to_owned()))
    }
}

impl TryFrom<String> for UnitName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<UnitName> for String {
    fn from(name: UnitName) -> Self {
        name.to_string()
    }
}

impl fmt::Display for UnitName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{SUFFIX}", self.0)
    }
}

impl UnitName {
    /// `None` for the name of anything but a service.
    pub fn of_file(name: &str) -> Option<Self> {
        name.ends_with(SUFFIX).then(|| name.parse().ok())?
    }

    pub fn stem(&self) -> &str {
        &self.0
    }

    /// All before the `@`.
    pub fn prefix(&self) -> &str {
        self.0.split_once('@').map_or(&self.0, |(prefix, _)| prefix)
    }

    /// Empty for a template.
    pub fn instance(&self) -> Option<&str> {
        Some(self.0.split_once('@')?.1)
    }

    pub fn is_template(&self) -> bool {
        self.instance() == Some("")
    }

    /// `None` for a unit that is no instance.
    pub fn template(&self) -> Option<Self> {
        self.instance().filter(|instance| !instance.is_empty())?;
        Some(Self(format!("{}@", self.prefix())))
    }
}

// The syntax of `EnvironmentFile=`, as systemd.exec(5) has it. A value may span lines.

/// Each assignment's first line, name and value.
pub fn parse(text: &str) -> Vec<(usize, &str, String)> {
    let (mut found, mut number, mut rest) = (Vec::new(), 1, text);
    while let Some(line) = rest.split_inclusive('\n').next() {
        let mut after = rest[line.len()..].chars();
        let is_comment = line.trim_start().starts_with(['#', ';']);
        if let Some((name, _)) = line.split_once('=').filter(|_| !is_comment) {
            after = rest[name.len() + 1..].chars();
            found.push((number, name.trim(), take_value(&mut after)));
        }
        number += rest[..rest.len() - after.as_str().len()].matches('\n').count();
        rest = after.as_str();
    }
    found
}

fn take_value(chars: &mut impl Iterator<Item = char>) -> String {
    // After a character outside quotes, a quote is plain text. Blanks at the end are not kept.
    let (mut value, mut quote, mut is_bare, mut kept) = (String::new(), None, false, 0);
    while let Some(c) = chars.next() {
        match (quote, c) {
            (None, '\n') => break,
            (None, ' ' | '\t' | '\r') => {
                value.extend(is_bare.then_some(c));
                continue;
            }
            (None, '"' | '\'') if !is_bare => quote = Some(c),
            (Some(opening), _) if c == opening => quote = None,
            (None | Some('"'), '\\') => {
                let Some(next) = chars.next().filter(|&next| next != '\n') else { continue };
                value.extend((quote.is_some() && !"\"\\`$".contains(next)).then_some(c));
                value.push(next);
                is_bare = quote.is_none();
            }
            _ => {
                value.push(c);
                is_bare = quote.is_none();
            }
        }
        kept = value.len();
    }
    value.truncate(kept);
    value
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_value_ends_where_systemd_ends_it() {
        let text = "# A=0\nA='1\nB=2'\nC = x 'y' \r\nD=\"\\$\\n\" \"z\"\nE=1\\\n2\nnothing\nF=";
        let expected = [
            (2, "A", "1\nB=2"),
            (4, "C", "x 'y'"),
            (5, "D", "$\\nz"),
            (6, "E", "12"),
            (9, "F", ""),
        ];
        assert_eq!(super::parse(text), expected.map(|(at, name, value)| (at, name, value.into())));
    }
}
