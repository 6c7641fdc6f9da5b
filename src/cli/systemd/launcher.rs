//! Launchers: whatever starts a program with environment variables of its own, so that the user's
//! shell plays no part. Services are the main kind, and `doctor` adds menu entries and Flatpaks.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::policy::amd;
use crate::sys::Env;
use crate::sys::fs::entries;
use crate::sys::text::file_name;
use serde::{Deserialize, Serialize};

use super::unit::{Manager, Setting, Unit};
use super::{devices, drop_in, service_env};
use crate::cli::sys::unit_name::UnitName;
use crate::cli::sys::users::{self, Account};

/// A service, a menu entry or a Flatpak. This is a `[[setup.launcher]]` of a machine file, so a
/// field may be added but never renamed.
#[derive(Serialize, Deserialize)]
pub struct Launcher {
    pub kind: LauncherKind,
    /// The unit's name, the menu entry's file name, or the app's id.
    pub name: String,
    /// It has our drop-in.
    #[serde(default)]
    pub is_steered: bool,
    /// Its command is `clsteer run`.
    #[serde(default)]
    pub is_wrapped: bool,
    /// It runs ollama, whose AMD GPUs our drop-in never renumbers.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_ollama: bool,
    /// It has a device list of its own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_device_list: bool,
    /// The groups of the GPUs' device files that its user may not open.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missing_groups: Vec<String>,
    /// Its environment variables, as far as [`is_reported`].
    #[serde(rename = "variable", default, skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<Setting>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LauncherKind {
    Service,
    UserService,
    MenuEntry,
    Flatpak,
}

impl Launcher {
    pub fn new(kind: LauncherKind, name: String, mut env: Vec<Setting>) -> Self {
        env.retain(|setting| is_reported(&setting.name));
        let (is_steered, is_wrapped, missing_groups) = (false, false, Vec::new());
        let (is_ollama, has_device_list) = (false, false);
        Self { kind, name, is_steered, is_wrapped, is_ollama, has_device_list, missing_groups, env }
    }

    pub fn from_unit(unit: &Unit) -> Self {
        let kind = if unit.manager == Manager::User {
            LauncherKind::UserService
        } else {
            LauncherKind::Service
        };
        Self {
            is_steered: unit.is_steered,
            is_wrapped: unit.command().into_iter().any(is_clsteer),
            is_ollama: service_env::is_ollama(unit),
            has_device_list: devices::own_list(unit).is_some(),
            missing_groups: unit.account().map(missing_groups).unwrap_or_default(),
            ..Self::new(kind, unit.name.to_string(), unit.assignments(is_reported))
        }
    }

    pub fn sets_mask_or_override(&self) -> bool {
        self.env.iter().any(|setting| is_mask_or_override(&setting.name))
    }

    /// Its unit, if it is a service.
    pub fn unit(&self) -> Option<(UnitName, Manager)> {
        let manager = match self.kind {
            LauncherKind::Service => Manager::System,
            LauncherKind::UserService => Manager::User,
            LauncherKind::MenuEntry | LauncherKind::Flatpak => return None,
        };
        Some((self.name.parse().ok()?, manager))
    }

    /// Adds its own environment variables to these.
    pub fn add_to_env(&self, mut env: Env) -> Env {
        self.env.iter().for_each(|own| env.set(&own.name, &own.value));
        env
    }

    /// The environment in which its program loads the rules. `user` leads to the user's config file.
    pub fn env_for_rules(&self, user: &Env) -> Env {
        let own = self.add_to_env(users::only_home(user));
        match self.unit() {
            Some((name, manager)) => own.with(&drop_in::rules_env(&name, manager, &own)),
            None => own,
        }
    }

    /// The texts that may name a user or the host, for a report to redact.
    pub fn texts_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let settings = self.env.iter_mut().flat_map(|own| [&mut own.file, &mut own.value]);
        settings.chain(&mut self.missing_groups).chain([&mut self.name])
    }
}

/// Whether this environment variable is a visibility mask or an ISA override.
pub fn is_mask_or_override(name: &str) -> bool {
    name == amd::ROCR_VISIBLE_DEVICES
        || amd::API_MASKS.contains(&name)
        || name.starts_with(amd::OVERRIDE)
}

/// Whether this environment variable is a driver's or clsteer's. Others may hold secrets.
pub fn is_reported(name: &str) -> bool {
    is_mask_or_override(name) || name == "CUDA_DEVICE_ORDER" || name.starts_with("CLSTEER_")
}

/// Whether a word of a command line is this command.
pub fn is_clsteer(word: &str) -> bool {
    file_name(word) == "clsteer"
}

/// The groups that this account would need to open the GPUs' device files.
fn missing_groups(account: Account) -> Vec<String> {
    let is_render_node = |path: &PathBuf| file_name(&path.to_string_lossy()).starts_with("renderD");
    let nodes = entries(Path::new("/dev/dri")).filter(is_render_node).chain(["/dev/kfd".into()]);
    let closed = nodes.filter(|node| account.may_not_write(node));
    Vec::from_iter(closed.filter_map(|node| users::file_group(&node)).collect::<BTreeSet<_>>())
}
