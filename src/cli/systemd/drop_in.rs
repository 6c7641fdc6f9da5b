//! The files that steer a unit: its drop-in, and the helper unit that the drop-in pulls in.

use std::path::PathBuf;

use crate::config::load::SYSTEM_RULES_VARIABLE;
use crate::sys::{Env, EnvDiff};

use super::devices;
use super::unit::{Manager, Units};
use crate::cli::edit::apps::AppBlock;
use crate::cli::sys::output::{quote, sudo_clsteer};
use crate::cli::sys::unit_name::UnitName;

/// The drop-in's name. It sorts after `override.conf`, so that our environment file is read last.
pub const NAME: &str = "zz-clsteer.conf";
/// The directory of the environment files, in the manager's runtime directory.
pub const DIRECTORY: &str = "clsteer-services";
/// The helper unit's template, without `@.service`.
pub const HELPER: &str = "clsteer-env";
/// The environment file that leaves a unit no GPU. It lies beside the helper unit.
pub const NO_GPU: &str = "clsteer-no-gpu.env";

/// Where a unit's drop-in goes.
pub fn path(units: &Units, name: &UnitName) -> PathBuf {
    units.own_directory.join(format!("{name}.d")).join(NAME)
}

/// The drop-in's text. It adds no command, and with `Wants=` and `-` the unit starts even if clsteer
/// is gone.
pub fn text() -> String {
    format!(
        "# Written by `clsteer install --service`. `clsteer uninstall --service` removes it.\n\
         [Unit]\n\
         Wants={HELPER}@%N.service\n\
         After={HELPER}@%N.service\n\
         [Service]\n\
         EnvironmentFile=-%t/{DIRECTORY}/%n.env\n"
    )
}

/// The paths and texts of the files that a manager's steered units share.
///
/// The helper unit does not stay active, so systemd runs it again for every start or restart. It
/// removes the last start's files without clsteer's help, as clsteer may be gone.
pub fn helper_files(units: &Units) -> [(PathBuf, String); 2] {
    let file = format!("%t/{DIRECTORY}/%i.service.env");
    let start = match units.manager {
        Manager::User => format!("ExecStart=-clsteer __service --user %i.service {file}"),
        Manager::System => format!(
            "ExecStart=-/bin/sh -c 'command -v clsteer >/dev/null || \
             {{ rm \"$$0\" 2>/dev/null && systemctl daemon-reload; }}' {}/%i.service.d/{}\n\
             ExecStart=-clsteer __service %i.service {file}",
            devices::RUNTIME_UNITS,
            devices::DROP_IN
        ),
    };
    let helper = format!(
        "# Written by `clsteer install --service`.\n\
         [Unit]\n\
         Description=Choose the GPUs of %i.service\n\
         After=nss-user-lookup.target\n\
         StartLimitIntervalSec=0\n\
         [Service]\n\
         Type=oneshot\n\
         TimeoutStartSec=180\n\
         ExecStart=-/bin/rm -f {file}\n\
         {start}\n"
    );
    let no_gpu = "# What a pinned unit gets if clsteer fails to choose its GPUs.\n\
                  ROCR_VISIBLE_DEVICES=-1\nHIP_VISIBLE_DEVICES=\nCUDA_VISIBLE_DEVICES=\n\
                  VK_DRIVER_FILES=/dev/null\nVK_ICD_FILENAMES=/dev/null\n\
                  OCL_ICD_VENDORS=/dev/null/\nOCL_ICD_FILENAMES=\n";
    [(NO_GPU.into(), no_gpu.into()), (format!("{HELPER}@.service"), helper)]
        .map(|(name, text)| (units.own_directory.join(name), text))
}

/// The environment variables that choose a service's config files and `[[app]]` block, for us and
/// for the library inside it. `own` are the unit's. An instance with no block takes its template's.
pub fn rules_env(name: &UnitName, manager: Manager, own: &Env) -> EnvDiff {
    let mut changes = EnvDiff::default();
    if manager == Manager::System {
        changes.set(SYSTEM_RULES_VARIABLE, "1");
    }
    if !own.has("CLSTEER_APP") {
        let blocks = AppBlock::all(&own.with(&changes));
        let has_block = |name: &&String| {
            blocks.iter().any(|block| block.app.matches(std::slice::from_ref(name)))
        };
        let prefix = name.prefix();
        let names = [name.stem().into(), name.to_string(), format!("{prefix}@"), prefix.into()];
        changes.set("CLSTEER_APP", names.iter().find(has_block).unwrap_or(&names[0]));
    }
    changes
}

/// The command line that steers a unit, to show to the user.
pub fn install_command(name: &UnitName, manager: Manager) -> String {
    let clsteer = if manager == Manager::User { "clsteer".into() } else { sudo_clsteer() };
    // The stem of `a.service.service` would name another unit.
    let is_unclear = name.stem().ends_with(".service");
    let shown = if is_unclear { name.to_string() } else { name.stem().into() };
    format!("{clsteer} install --service {}", quote(shown))
}

/// The command line that makes a changed drop-in take effect, to show to the user.
pub fn restart_command(name: &UnitName, manager: Manager) -> String {
    let systemctl = if manager == Manager::User { "systemctl --user" } else { "sudo systemctl" };
    let every_instance = if name.is_template() { "*" } else { "" };
    let units = quote(format!("{}{every_instance}.service", name.stem()));
    format!("{systemctl} daemon-reload && {systemctl} restart {units}")
}
