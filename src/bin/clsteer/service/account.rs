//! The user and the groups that a service or a process has.

use std::ffi::CString;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::unistd::{self, Gid, Group, Uid, User};

use super::{Manager, Unit};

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
    pub fn of_process(status: &str) -> Option<Self> {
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
