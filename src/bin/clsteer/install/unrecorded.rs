//! Recognises our files where no record lists them: it is lost, or older than its checksums.

use std::path::Path;

use super::layout::{Layout, PACKAGED_LIBRARY};
use super::other_apis;
use super::own_files::{OwnFiles, content_of};
use crate::system::embedded::{LIBRARY, TMPFILES_ENTRY};

/// What an older record says.
#[derive(Default)]
pub struct Hints {
    pub has_record: bool,
    pub has_command: bool,
}

pub fn own_files(layout: &Layout, hints: &Hints) -> OwnFiles {
    let mut libraries = vec![layout.as_programs_see(&layout.library)];
    libraries.extend(layout.system.is_some().then(|| PACKAGED_LIBRARY.into()));
    let has = |path: &Path, bytes: &[u8]| content_of(path).is_some_and(|found| found == bytes);
    let registers = |library: &Path| has(&layout.registration, &Layout::registration_of(library));
    let was_installed = hints.has_record || registers(&libraries[0]);

    let mut paths = Vec::new();
    if libraries.iter().any(|library| registers(library)) {
        paths.push(&layout.registration);
    }
    // A damaged library counts too, so that `install` mends it.
    if was_installed || has(&layout.library, LIBRARY) {
        paths.push(&layout.library);
    }
    if let Some(system) = &layout.system {
        if was_installed && has(&system.tmpfiles_entry, TMPFILES_ENTRY) {
            paths.push(&system.tmpfiles_entry);
        }
        if hints.has_command && is_program(&system.command) {
            paths.push(&system.command);
        }
    }
    paths.extend(layout.api_files.iter().filter(|path| {
        content_of(path).is_some_and(|bytes| other_apis::is_one_of_the_texts(&bytes, &libraries))
    }));

    let mut own = OwnFiles::default();
    paths.into_iter().for_each(|path| own.adopt(layout, path));
    own
}

/// As opposed to a script that someone has put in its place.
fn is_program(path: &Path) -> bool {
    content_of(path).is_some_and(|bytes| bytes.starts_with(b"\x7fELF"))
}
