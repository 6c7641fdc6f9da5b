//! Recognises our files where no record lists them: it is lost, or older than its checksums.

use std::path::{Path, PathBuf};

use clsteer::config::{Api, Apis};
use clsteer::opencl::vendors::icd_file_text;

use super::layout::{Layout, PACKAGED_LIBRARY};
use super::record::{OwnFiles, content_of};
use super::system;
use crate::sys::embedded::{self, LIBRARY, TMPFILES_ENTRY};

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
    let registers = |library: &Path| has(&layout.registration, &icd_file_text(library));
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
        let entries = [TMPFILES_ENTRY, system::RETIRED_TMPFILES_ENTRY];
        if was_installed && entries.iter().any(|entry| has(&system.tmpfiles_entry, entry)) {
            paths.push(&system.tmpfiles_entry);
        }
        let names =
            |library: &PathBuf| has(&system.vulkan_manifest, embedded::text(library).as_bytes());
        if libraries.iter().any(names) {
            paths.push(&system.vulkan_manifest);
        }
        if hints.has_command && is_program(&system.command) {
            paths.push(&system.command);
        }
        if has(
            &system.default_apis,
            system::default_apis(&named_in(&system.default_apis)).as_bytes(),
        ) {
            paths.push(&system.default_apis);
        }
        let logins = [false, true].map(system::login_scripts).into_iter();
        let logins = logins.flat_map(|scripts| {
            let for_x11 = system.x11_files.each_ref().map(|path| (path, scripts[0].clone()));
            system.login_files.iter().zip(scripts).chain(for_x11)
        });
        let retired = libraries.iter().map(|library| system::retired(library));
        let retired = retired.flat_map(|texts| system.retired_files.iter().zip(texts));
        let written = logins.chain(retired).filter(|(path, text)| has(path, text.as_bytes()));
        paths.extend(written.map(|(path, _)| path));
    }

    let mut own = OwnFiles::default();
    paths.into_iter().for_each(|path| own.adopt(layout, path));
    own
}

fn named_in(path: &Path) -> Apis {
    let bytes = content_of(path).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    Api::ALL.into_iter().filter(|api| text.contains(&format!("\"{}\"", api.name()))).collect()
}

/// As opposed to a script that someone has put in its place.
fn is_program(path: &Path) -> bool {
    content_of(path).is_some_and(|bytes| bytes.starts_with(b"\x7fELF"))
}
