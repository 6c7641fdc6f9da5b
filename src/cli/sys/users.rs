//! Users and groups.

use std::ffi::CString;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use clsteer::sys::Env;
use nix::unistd::{self, Gid, Group, Uid, User, getegid, geteuid, setegid, seteuid};

use crate::systemd::unit::{Manager, Unit};

pub fn own_id() -> u32 {
    geteuid().as_raw()
}

/// The user who ran the command. Under sudo that is the user who called sudo, and not root.
#[derive(Clone)]
pub struct Invoker {
    pub uid: u32,
    /// The command's environment, but with this user's `HOME`.
    pub env: Env,
    /// This user's account, if the command is root through sudo.
    pub sudo_user: Option<User>,
}

impl Invoker {
    pub fn new(mut env: Env) -> Self {
        let name = env.text("SUDO_USER").filter(|_| own_id() == 0);
        let sudo_user = name.and_then(|name| User::from_name(&name).ok()?);
        let sudo_user = sudo_user.filter(|user| !user.uid.is_root());
        if let Some(user) = &sudo_user {
            env.set("HOME", &user.dir);
        }
        let uid = sudo_user.as_ref().map_or_else(own_id, |user| user.uid.as_raw());
        Self { uid, env, sudo_user }
    }

    pub fn is_under_sudo(&self) -> bool {
        self.sudo_user.is_some()
    }
}

pub fn name_of(user: u32) -> Option<String> {
    Some(User::from_uid(user.into()).ok()??.name)
}

/// The group that a file belongs to, unless that is root's, which no one should be told to join.
pub fn group_of(path: &Path) -> Option<String> {
    match path.metadata().ok()?.gid() {
        0 => None,
        group => Some(Group::from_gid(group.into()).ok()??.name),
    }
}

/// A user with their groups.
pub struct Credentials {
    user: Uid,
    group: Gid,
    groups: Vec<Gid>,
}

impl Credentials {
    /// As a login would give them. A user without an account has no group of the system's.
    pub fn for_user(id: u32) -> Self {
        let account = User::from_uid(id.into()).ok().flatten();
        let group =
            account.as_ref().map_or(crate::probe::privileges::NOBODY.into(), |account| account.gid);
        let name = account.and_then(|account| CString::new(account.name).ok());
        let groups = name.and_then(|name| unistd::getgrouplist(&name, group).ok());
        Self { user: id.into(), group, groups: groups.unwrap_or_default() }
    }

    /// Makes them this process's. It can become root again, but a program that it starts cannot.
    pub fn assume(&self) -> nix::Result<()> {
        unistd::setgroups(&self.groups)?;
        unistd::setresgid(self.group, self.group, self.group)?;
        unistd::setresuid(self.user, self.user, Uid::from_raw(0))
    }
}

/// While this lives, root has another user's real and effective ids, and so have its children.
pub struct AsUser(Credentials);

impl AsUser {
    /// Root stays root in a user namespace that lacks this user.
    pub fn new(id: u32) -> Self {
        let groups = unistd::getgroups().unwrap_or_default();
        let own = Credentials { user: geteuid(), group: getegid(), groups };
        let _ = Credentials::for_user(id).assume();
        Self(own)
    }
}

impl Drop for AsUser {
    fn drop(&mut self) {
        // If this fails, the command goes on with fewer rights, which does no harm.
        let _ = seteuid(self.0.user).and_then(|()| self.0.assume());
    }
}

/// While this lives, root acts as another user.
pub struct ActingAs {
    own_group: Gid,
}

impl ActingAs {
    /// For root, who is about to write `file` into a user's directory. Under `sudo`, `HOME` can
    /// still be the user's, and what we make there must be theirs.
    pub fn owner_around(file: &Path) -> io::Result<Option<Self>> {
        let directory = file.ancestors().skip(1).find_map(|parent| parent.metadata().ok());
        let Some(directory) = directory else { return Ok(None) };
        let is_anothers_file = file.metadata().is_ok_and(|file| file.uid() != directory.uid());
        if own_id() != 0 || directory.uid() == 0 || is_anothers_file {
            return Ok(None);
        }
        let acting = Self { own_group: getegid() };
        setegid(directory.gid().into())?;
        seteuid(directory.uid().into())?;
        Ok(Some(acting))
    }
}

impl Drop for ActingAs {
    fn drop(&mut self) {
        // If these fail, the command goes on with fewer rights, which does no harm.
        let _ = seteuid(Uid::from_raw(0));
        let _ = setegid(self.own_group);
    }
}

/// Just the variables that lead to the user's config file.
pub fn only_home(env: &Env) -> Env {
    let mut kept = Env::default();
    for name in ["HOME", "XDG_CONFIG_HOME"] {
        env.raw(name).into_iter().for_each(|value| kept.set(name, value));
    }
    kept
}

pub fn config_home(env: &Env) -> Option<PathBuf> {
    let named = env.absolute_path("XDG_CONFIG_HOME").map(Path::to_owned);
    named.or_else(|| Some(env.home()?.join(".config")))
}

pub fn data_home(env: &Env) -> Option<PathBuf> {
    let named = env.absolute_path("XDG_DATA_HOME").map(Path::to_owned);
    named.or_else(|| Some(env.home()?.join(".local/share")))
}

// The user and the groups that a service or a process has.

/// The placeholder for a `DynamicUser=`, who exists only while the unit runs.
const NOBODY: u32 = 65534;

pub struct Account {
    pub user: Uid,
    pub group: Gid,
    pub more_groups: Vec<Gid>,
}

fn user_named(name: &str) -> Option<User> {
    name.parse()
        .map_or_else(|_| User::from_name(name), |id| User::from_uid(Uid::from_raw(id)))
        .ok()?
}

fn group_named(name: &str) -> Option<Gid> {
    name.parse().map(Gid::from_raw).ok().or_else(|| Some(Group::from_name(name).ok()??.gid))
}

impl Account {
    /// `None` if it runs as its manager does.
    pub fn of_unit(unit: &Unit) -> Option<Self> {
        let name = unit.value("User");
        if unit.manager == Manager::User || (name.is_empty() && unit.value("DynamicUser") != "yes")
        {
            return None;
        }
        let mut account = Self { user: NOBODY.into(), group: NOBODY.into(), more_groups: vec![] };
        if let Some(user) = user_named(name) {
            let name = CString::new(user.name).unwrap_or_default();
            let more_groups = unistd::getgrouplist(&name, user.gid).unwrap_or_default();
            account = Self { user: user.uid, group: user.gid, more_groups };
        }
        let groups = |key| unit.words(key).into_iter().filter_map(|name| group_named(&name));
        account.group = groups("Group").next_back().unwrap_or(account.group);
        account.more_groups.extend(groups("SupplementaryGroups"));
        (!account.user.is_root()).then_some(account)
    }

    /// From the text of `/proc/PID/status`.
    pub fn current(status: &str) -> Option<Self> {
        let ids = |key| {
            let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default();
            line.split_whitespace().map_while(|id| id.parse::<u32>().ok())
        };
        Some(Self {
            user: ids("Uid:").next()?.into(),
            group: ids("Gid:").next()?.into(),
            more_groups: ids("Groups:").map(Gid::from_raw).collect(),
        })
    }

    /// By the mode alone. The access lists of device files are for whoever sits at the machine.
    pub fn may_not_write(&self, path: &Path) -> bool {
        path.metadata().is_ok_and(|file| {
            let group = Gid::from_raw(file.gid());
            let bit = if file.uid() == self.user.as_raw() {
                0o200
            } else if group == self.group || self.more_groups.contains(&group) {
                0o020
            } else {
                0o002
            };
            file.mode() & bit == 0
        })
    }

    /// This process gives up root's powers for good.
    pub fn take_on(&self) -> nix::Result<()> {
        unistd::setgroups(&self.more_groups)?;
        unistd::setresgid(self.group, self.group, self.group)?;
        unistd::setresuid(self.user, self.user, self.user)
    }
}
