//! Users and groups: who ran the command, their directories, and how root acts as another user.

use std::ffi::CString;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::sys::Env;
use nix::unistd::{self, Gid, Group, Uid, User, getegid, geteuid, setegid, seteuid};

/// The id of the user `nobody`, and of its group.
pub const NOBODY: u32 = 65534;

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

/// The effective user id. Under sudo it is 0, unlike [`Invoker::uid`].
pub fn own_id() -> u32 {
    geteuid().as_raw()
}

pub fn user_name(user: u32) -> Option<String> {
    Some(User::from_uid(user.into()).ok()??.name)
}

/// The group that a file belongs to, unless that is root's, which no one should be told to join.
pub fn file_group(path: &Path) -> Option<String> {
    match path.metadata().ok()?.gid() {
        0 => None,
        group => Some(Group::from_gid(group.into()).ok()??.name),
    }
}

/// Looks up a group by its name or number.
pub fn group_id(name: &str) -> Option<Gid> {
    name.parse().map(Gid::from_raw).ok().or_else(|| Some(Group::from_name(name).ok()??.gid))
}

/// Only the environment variables that lead to the user's config file.
pub fn only_home(env: &Env) -> Env {
    let mut kept = Env::default();
    for name in ["HOME", "XDG_CONFIG_HOME"] {
        env.raw(name).into_iter().for_each(|value| kept.set(name, value));
    }
    kept
}

/// The user and the groups that a process runs with.
pub struct Account {
    pub user: Uid,
    pub group: Gid,
    /// The supplementary groups.
    pub more_groups: Vec<Gid>,
}

impl Account {
    /// The groups that a login gives this user. One who has no account gets those of `nobody`.
    pub fn for_user(id: u32) -> Self {
        let known = User::from_uid(id.into()).ok().flatten().map(Self::from_passwd);
        known.unwrap_or(Self { user: id.into(), group: NOBODY.into(), more_groups: Vec::new() })
    }

    /// Looks up a user by name or number.
    pub fn named(name: &str) -> Option<Self> {
        let user = name
            .parse()
            .map_or_else(|_| User::from_name(name), |id| User::from_uid(Uid::from_raw(id)));
        user.ok()?.map(Self::from_passwd)
    }

    fn from_passwd(user: User) -> Self {
        let name = CString::new(user.name).unwrap_or_default();
        let more_groups = unistd::getgrouplist(&name, user.gid).unwrap_or_default();
        Self { user: user.uid, group: user.gid, more_groups }
    }

    /// Parses the text of `/proc/PID/status`.
    pub fn from_proc_status(status: &str) -> Option<Self> {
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

    /// Whether the file's mode denies writing. ACLs are ignored, as those of device files are only
    /// for the user at the seat.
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

    /// Makes this process run as this account, for good.
    pub fn take_on(&self) -> nix::Result<()> {
        self.set_ids(self.user)
    }

    /// Makes this process run as this account. It can become root again, but a program that it
    /// starts cannot.
    pub fn assume(&self) -> nix::Result<()> {
        self.set_ids(Uid::from_raw(0))
    }

    fn set_ids(&self, saved_user: Uid) -> nix::Result<()> {
        unistd::setgroups(&self.more_groups)?;
        unistd::setresgid(self.group, self.group, self.group)?;
        unistd::setresuid(self.user, self.user, saved_user)
    }
}

/// While this lives, root has another user's real and effective ids, and so have its children.
pub struct AsUser(Account);

impl AsUser {
    /// Root stays root in a user namespace that lacks this user.
    pub fn new(id: u32) -> Self {
        let more_groups = unistd::getgroups().unwrap_or_default();
        let own = Account { user: geteuid(), group: getegid(), more_groups };
        let _ = Account::for_user(id).assume();
        Self(own)
    }
}

impl Drop for AsUser {
    fn drop(&mut self) {
        // If this fails, the command goes on with fewer rights, which does no harm.
        let _ = seteuid(self.0.user).and_then(|()| self.0.assume());
    }
}

/// While this lives, root has another user's effective ids, so the files that it makes are theirs.
pub struct ActingAs {
    own_group: Gid,
}

impl ActingAs {
    /// Acts as the owner of the directory of `file`, if we are root and that is a user's. Under
    /// `sudo`, `HOME` can still be the user's, and what we make there must be theirs.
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
