//! Users and groups.

use std::ffi::CString;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use clsteer::host::Variables;
use nix::unistd::{self, Gid, Group, Uid, User, getegid, geteuid, setegid, seteuid};

use super::ownership::NOBODY;

pub fn own_id() -> u32 {
    geteuid().as_raw()
}

/// The user who has become root through sudo.
pub fn sudoer(variables: &Variables) -> Option<User> {
    let user = User::from_name(&variables.text("SUDO_USER")?).ok()??;
    (own_id() == 0 && !user.uid.is_root()).then_some(user)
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
        let group = account.as_ref().map_or(NOBODY.into(), |account| account.gid);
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

/// Under sudo, these lead to the caller's home and not to root's.
pub fn callers_variables(variables: &Variables) -> Variables {
    let mut callers = variables.clone();
    if let Some(user) = sudoer(variables) {
        callers.set("HOME", user.dir);
    }
    callers
}

/// Just the variables that lead to the user's config file.
pub fn only_home(variables: &Variables) -> Variables {
    let mut kept = Variables::default();
    for name in ["HOME", "XDG_CONFIG_HOME"] {
        variables.raw(name).into_iter().for_each(|value| kept.set(name, value));
    }
    kept
}

pub fn config_home(variables: &Variables) -> Option<PathBuf> {
    let named = variables.absolute_path("XDG_CONFIG_HOME").map(Path::to_owned);
    named.or_else(|| Some(variables.home()?.join(".config")))
}

pub fn data_home(variables: &Variables) -> Option<PathBuf> {
    let named = variables.absolute_path("XDG_DATA_HOME").map(Path::to_owned);
    named.or_else(|| Some(variables.home()?.join(".local/share")))
}
