//! The drop-in, which has systemd ask us for a unit's variables at each start.

use std::path::PathBuf;

use clsteer::config::SYSTEM_RULES_VARIABLE;
use clsteer::host::{Changes, Variables};

use super::name::UnitName;
use super::unit::{DROP_IN, Manager};
use super::units::Units;
use crate::edit::app_blocks::AppBlock;
use crate::system::shell::{quote, sudo_clsteer};

pub fn path(units: &Units, name: &UnitName) -> PathBuf {
    units.own_directory.join(format!("{name}.d")).join(DROP_IN)
}

/// systemd reads the environment file before each command, so the last start's must go before we
/// look at the unit's own variables. It finds the command in `/usr/local/bin` or `/usr/bin`. With
/// `-` the unit starts without it, and `+` lifts the unit's user and sandbox.
pub fn text(manager: Manager) -> String {
    let flag = if manager == Manager::User { " --user" } else { "" };
    let file = "%t/clsteer-services/%n.env";
    format!(
        "# Written by `clsteer install --service`. `clsteer uninstall --service` removes it.\n\
         [Service]\n\
         ExecStartPre=-+/bin/rm -f {file}\n\
         ExecStartPre=-+clsteer __service{flag} %n {file}\n\
         EnvironmentFile=-{file}\n\
         ExecStopPost=-+/bin/rm -f {file}\n"
    )
}

/// The variables by which we, and the library inside the service, find its rules. `own` are the
/// unit's. An instance with no block of its own takes its template's.
pub fn choice_of_rules(name: &UnitName, manager: Manager, own: &Variables) -> Changes {
    let mut changes = Changes::default();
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

pub fn install_command(name: &UnitName, manager: Manager) -> String {
    let clsteer = if manager == Manager::User { "clsteer".into() } else { sudo_clsteer() };
    // The stem of `a.service.service` would name another unit.
    let is_unclear = name.stem().ends_with(".service");
    let shown = if is_unclear { name.to_string() } else { name.stem().into() };
    format!("{clsteer} install --service {}", quote(shown))
}

pub fn restart_command(name: &UnitName, manager: Manager) -> String {
    let systemctl = if manager == Manager::User { "systemctl --user" } else { "sudo systemctl" };
    let every_instance = if name.is_template() { "*" } else { "" };
    let units = quote(format!("{}{every_instance}.service", name.stem()));
    format!("{systemctl} daemon-reload && {systemctl} restart {units}")
}
