//! `clsteer __service`, which a unit's drop-in runs before the unit's own command.

use std::path::Path;
use std::{fs, io};

use clsteer::host::Changes;
use clsteer::plan::exported::{RECORD, Route};

use crate::arguments::Format;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job;
use crate::render::variables;
use crate::service::{Manager, UnitName, drop_in};
use crate::system::{atomic, files};

/// The unit starts whatever our status is, so under a pin a failure closes every API.
pub fn write_variables(own: &Context, name: &UnitName, manager: Manager, path: &Path) -> Result {
    let mut changes = drop_in::choice_of_rules(name, manager, &own.inherited);
    let mut inherited = own.inherited.with(&changes);
    if manager == Manager::System {
        // A driver that root starts must not read or leave caches among the files of the unit's user.
        inherited.set("HOME", "/root");
        ["XDG_CACHE_HOME", "XDG_CONFIG_HOME"].iter().for_each(|name| inherited.remove(name));
    }
    let (context, mut shortfall) = (&Context::of_program(inherited, Default::default()), Ok(()));
    match job::service::variables(context, &mut shortfall) {
        Ok(steering) => changes.extend(steering),
        Err(failure) => {
            if context.rules.is_pinned() {
                changes.extend(job::closed(context, Route::Shell));
            }
            shortfall = Err(failure);
        }
    }
    if own.inherited.has(RECORD) && !own.inherited.with(&changes).has(RECORD) {
        changes.set(RECORD, "");
    }
    write(path, &changes)?;
    Failure::on_problems(&context.rules.problems).and(shortfall)
}

fn write(path: &Path, changes: &Changes) -> Result {
    let lines = variables::lines(Format::Systemd, changes).collect::<Result<Vec<_>>>()?;
    files::with_umask(0o022, || fs::create_dir_all(path.with_file_name("")))
        .and_then(|()| atomic::write(path, &lines.concat(), 0o600))
        .and_then(|()| link_as_pattern_reads(path))
        .map_err(Failure::io("write", path))
}

/// systemd takes the file's name for a pattern, in which the backslash of `a\x2db` escapes. With a
/// link there, removing the file still removes its variables.
fn link_as_pattern_reads(path: &Path) -> io::Result<()> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let link = path.with_file_name(name.replace('\\', ""));
    if files::is_there(&link) { Ok(()) } else { std::os::unix::fs::symlink(&*name, link) }
}
