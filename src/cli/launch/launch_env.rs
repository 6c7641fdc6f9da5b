//! All the changes to a program's environment with which `run`, `env` and a service's drop-in
//! steer it.

use std::env::join_paths;
use std::ffi::OsString;
use std::path::Path;

use crate::config::load::FORCE_HIDE_VARIABLE;
use crate::config::selector::split_list;
use crate::config::{Api, Apis, Key, Origin, Rules, Selector};
use crate::gpu::PciAddress;
use crate::policy::env_journal::{PRELOAD, SetBy, VULKAN_DRIVERS};
use crate::policy::graphics::{ENABLE_LAYER, LAYER_ENABLED, MASKED_GPUS};
use crate::policy::{amd, nvidia};
use crate::sys::text::quoted;
use crate::sys::{Env, EnvDiff};

use super::extracted_library::ExtractedLibrary;
use super::{flatpak, loader};
use crate::cli::context::Context;
use crate::cli::error::{Failure, Result};
use crate::cli::probe::resolved::Resolved;
use crate::cli::sys::embedded::{self, IN_CONFIG_DIRECTORY};
use crate::cli::sys::{fs, users};

const CONFIG_DIRECTORIES: &str = "XDG_CONFIG_DIRS";
const DEFAULT_CONFIG_DIRECTORY: &str = "/etc/xdg";
/// While this is set, a recent Vulkan loader looks for implicit layers nowhere else.
const LAYER_PATH: &str = "VK_IMPLICIT_LAYER_PATH";

/// A builder for the changes to a program's environment.
pub struct LaunchEnv<'a> {
    context: &'a Context,
    /// clsteer's own environment variables, and the loaders'.
    own: EnvDiff,
    /// The drivers' environment variables, and `LD_PRELOAD`. These go into the journal, so that a
    /// later command can undo them.
    vendors: EnvDiff,
}

impl<'a> LaunchEnv<'a> {
    /// Makes the program's OpenCL loader load clsteer, and passes the flags on. A shell has no
    /// `command`.
    pub fn new(
        context: &'a Context,
        resolved: &Resolved,
        command: Option<&[OsString]>,
    ) -> Result<Self> {
        let mut launch_env = Self::for_installed_library(context, resolved, command)?;
        launch_env.own.extend(loader::steer(resolved, command, &context.env)?);
        Ok(launch_env)
    }

    /// Like [`Self::new`], but leaves the loader alone, as it finds the installed library.
    pub fn for_installed_library(
        context: &'a Context,
        resolved: &Resolved,
        command: Option<&[OsString]>,
    ) -> Result<Self> {
        let inherited = &context.env;
        let mut own = context.flags.to_env(inherited);
        if let Some(command) = command {
            own.extend(export_pin(command, &resolved.rules));
        }
        if resolved.rules.steers_other_apis() && resolved.rules.uses_indexes() {
            own.extend(replace_indexes(resolved, &inherited.with(&own))?);
        }
        if inherited.is_on("CLSTEER_DISABLE") && !resolved.rules.is_disabled {
            own.unset("CLSTEER_DISABLE");
        }
        Ok(Self { context, own, vendors: EnvDiff::default() })
    }

    /// Adds the variables that limit a job to its lease or its rank's GPU.
    pub fn add_rules(&mut self, env: EnvDiff) {
        self.own.extend(env);
    }

    /// Sets the drivers' variables by the plan. If CUDA cannot be told its GPUs it gets none, and
    /// this fails.
    pub fn add_plan(&mut self, Resolved { plan, rules, scan, .. }: &Resolved) -> Result {
        self.vendors = plan.env(&scan.machine, &rules.steered().collect::<Apis>());
        if rules.steers(Api::Cuda) && plan.changes_cuda && plan.cuda.is_none() {
            return Err(Failure::new(
                "cannot steer CUDA: neither /proc/driver/nvidia nor NVIDIA's driver tells which GPUs \
                 it has. Check `nvidia-smi -L`, or leave cuda out of --apis",
            ));
        }
        Ok(())
    }

    /// Has the Vulkan layer hide the GPUs that the user's own visibility masks exclude.
    pub fn add_masked_gpus(&mut self, gpus: &[PciAddress]) {
        if self.context.rules.steers(Api::Vulkan) && !gpus.is_empty() {
            let addresses: Vec<String> = gpus.iter().map(PciAddress::to_string).collect();
            self.vendors.set(MASKED_GPUS, addresses.join(","));
            self.vendors.set(ENABLE_LAYER, LAYER_ENABLED);
        }
    }

    /// Makes the Vulkan loader find our layer, if the plan enables it.
    pub fn add_layer(&mut self) -> Result {
        if self.vendors.touches(ENABLE_LAYER) {
            self.own.extend(vulkan_layer_path(&self.context.env)?);
        }
        Ok(())
    }

    /// Preloads the stub, which brings our hooks into a HIP program.
    pub fn add_stub(&mut self) -> Result {
        self.preload(&ExtractedLibrary::with_stub(&self.context.env)?.stub());
        Ok(())
    }

    /// Appends the stub to `LD_PRELOAD`.
    pub fn preload(&mut self, stub: &Path) {
        let mut list = OsString::new();
        // A sanitizer that the user preloads must stay first.
        if let Some(earlier) = self.context.env.path(PRELOAD) {
            list.extend([earlier.as_os_str(), ":".as_ref()]);
        }
        list.push(stub);
        self.vendors.set(PRELOAD, list);
    }

    /// The environment with the drivers' variables as planned.
    pub fn planned_env(&self) -> Env {
        self.context.env.with(&self.vendors)
    }

    /// The variables that the program inherits and must not have.
    pub fn names_to_unset(&self) -> Vec<String> {
        let planned = self.planned_env();
        let names = self.context.inherited.untrusted().map(|(name, _)| name);
        names.filter(|name| !planned.has(name)).map(Into::into).collect()
    }

    pub fn set(&mut self, name: &str, value: String) {
        self.vendors.set(name, value);
    }

    pub fn into_diff(self, set_by: SetBy) -> EnvDiff {
        let mut diff = self.context.exporting(self.vendors, set_by);
        diff.extend(self.own);
        diff
    }
}

/// The changes that leave every steered API without a device.
pub fn deny_all(context: &Context, set_by: SetBy) -> EnvDiff {
    let mut vendors = EnvDiff::default();
    for (api, name) in
        [(Api::Hip, amd::HIP_VISIBLE_DEVICES), (Api::Cuda, nvidia::CUDA_VISIBLE_DEVICES)]
    {
        if context.rules.steers(api) {
            vendors.set(name, "");
        }
    }
    if context.rules.steers(Api::Vulkan) {
        VULKAN_DRIVERS.iter().for_each(|name| vendors.set(name, "/dev/null"));
    }
    let mut diff = context.exporting(vendors, set_by);
    diff.extend(loader::deny_all(&context.env));
    diff
}

/// Replaces the indexes in the `CLSTEER_*` variables of `env` by stable selectors. Visibility masks
/// change the numbering, so the job must not apply an index again.
fn replace_indexes(resolved: &Resolved, env: &Env) -> Result<EnvDiff> {
    let mut diff = EnvDiff::default();
    let lists = [Key::Only, Key::Hide, Key::Show, Key::Order].into_iter();
    let lists = lists.filter_map(|key| Some((key, key.variable()?)));
    for (key, name) in lists.chain([(Key::Hide, FORCE_HIDE_VARIABLE)]) {
        let list = env.text(name).unwrap_or_default();
        let selectors: Vec<Selector> = split_list(&list).flat_map(str::parse).collect();
        if selectors.iter().all(|selector| selector.index().is_none()) {
            continue;
        }
        let mut items = Vec::new();
        for selector in &selectors {
            let stable = resolved.without_index(key, selector).ok_or_else(|| {
                let shown = quoted(&selector.to_string());
                Failure::new(format!(
                    "HIP and CUDA cannot tell {shown} from an identical device; add --apis opencl"
                ))
            })?;
            items.extend(stable.iter().map(Selector::to_string));
        }
        diff.set(name, items.join(","));
    }
    Ok(diff)
}

/// Passes a config file's pin on as `CLSTEER_ONLY`, if the program may be unable to read that file:
/// a Flatpak has its own config directory, and root's program may drop its privileges. Elsewhere
/// the variable would needlessly outrank later edits, and the `[[app]]` blocks of the program's
/// children.
fn export_pin(command: &[OsString], rules: &Rules) -> EnvDiff {
    let mut diff = EnvDiff::default();
    let Some(Origin::Line(file, _)) = rules.only.as_ref().map(|only| &only.origin) else {
        return diff;
    };
    if flatpak::starts_app(command) || (users::own_id() == 0 && !fs::is_readable_by_all(file)) {
        let selectors = rules.pinned().iter().map(|rule| rule.value.to_string());
        diff.set("CLSTEER_ONLY", selectors.collect::<Vec<_>>().join(","));
    }
    diff
}

/// Adds our layer's manifest to the Vulkan loader's search path, unless this build is installed
/// there.
fn vulkan_layer_path(inherited: &Env) -> Result<EnvDiff> {
    let mut diff = EnvDiff::default();
    let mut layers = inherited.paths(LAYER_PATH);
    // Another build may not know our variables.
    let is_installed =
        embedded::installed_library().is_some_and(|found| embedded::is_library(&found));
    if is_installed && layers.is_empty() {
        return Ok(diff);
    }
    let ours = ExtractedLibrary::with_manifest(inherited)?.config_directory();
    if !layers.is_empty() {
        layers.retain(|other| !other.ends_with(IN_CONFIG_DIRECTORY));
        layers.insert(0, ours.join(IN_CONFIG_DIRECTORY));
        diff.set(LAYER_PATH, join_paths(layers).map_err(Failure::new)?);
    }
    let mut directories = inherited.paths(CONFIG_DIRECTORIES);
    directories.retain(|other| !ExtractedLibrary::is_config_directory(other));
    if directories.is_empty() {
        directories.push(DEFAULT_CONFIG_DIRECTORY.into());
    }
    directories.push(ours);
    diff.set(CONFIG_DIRECTORIES, join_paths(directories).map_err(Failure::new)?);
    Ok(diff)
}
