//! Whether a name that an `[[app]]` block matches is that of any program here.

use clsteer::host::text::closest;
use clsteer::host::{Variables, file};

use crate::service::{UnitName, Units};

/// False for a glob, a path or a script's name, of which the `PATH` tells nothing, and for a service.
pub fn is_missing_program(name: &str, variables: &Variables) -> bool {
    let is_service = |name: UnitName| {
        let names = Units::meant_by(&name, None, variables).names();
        names.iter().any(|other| other.prefix() == name.prefix())
    };
    !name.contains(['*', '?', '/', '.'])
        && !programs(variables).contains(&name.to_lowercase())
        && !name.parse::<UnitName>().is_ok_and(is_service)
}

/// The program that a missing one is probably a slip of.
pub fn similar_program(name: &str, variables: &Variables) -> Option<String> {
    // Too many short names are alike by chance.
    if name.len() < 5 || !is_missing_program(name, variables) {
        return None;
    }
    let programs = programs(variables);
    closest(&name.to_lowercase(), programs.iter().map(String::as_str)).map(str::to_owned)
}

/// In lower case, as `match` ignores case.
fn programs(variables: &Variables) -> Vec<String> {
    let files = variables.paths("PATH").into_iter().flat_map(|path| file::sorted_entries(&path));
    files.filter_map(|path| Some(path.file_name()?.to_string_lossy().to_lowercase())).collect()
}
