//! Whether a name that an `[[app]]` block matches is that of any program here.

use std::collections::BTreeSet;

use clsteer::host::text::closest;
use clsteer::host::{Variables, file};

use crate::service::{UnitName, Units};

pub struct ProgramNames<'a> {
    /// In lower case, as `match` ignores case.
    on_path: BTreeSet<String>,
    variables: &'a Variables,
}

impl<'a> ProgramNames<'a> {
    pub fn read(variables: &'a Variables) -> Self {
        let files =
            variables.paths("PATH").into_iter().flat_map(|path| file::sorted_entries(&path));
        let names =
            files.filter_map(|path| Some(path.file_name()?.to_string_lossy().to_lowercase()));
        Self { on_path: names.collect(), variables }
    }

    /// False for a glob, a path or a script's name, of which the `PATH` tells nothing, and for a
    /// service.
    pub fn lacks(&self, name: &str) -> bool {
        self.lacks_on_path(name) && !self.has_service(name)
    }

    /// The program that a missing one is probably a slip of.
    pub fn similar_to(&self, name: &str) -> Option<String> {
        // Too many short names are alike by chance.
        if name.len() < 5 || !self.lacks_on_path(name) {
            return None;
        }
        let similar = closest(&name.to_lowercase(), self.on_path.iter().map(String::as_str))?;
        (!self.has_service(name)).then(|| similar.to_owned())
    }

    fn lacks_on_path(&self, name: &str) -> bool {
        !name.contains(['*', '?', '/', '.']) && !self.on_path.contains(&name.to_lowercase())
    }

    fn has_service(&self, name: &str) -> bool {
        name.parse::<UnitName>()
            .is_ok_and(|name| Units::meant_by(&name, None, self.variables).has(&name))
    }
}
