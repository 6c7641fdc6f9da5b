//! Migrates installations whose record is lost, and those of older releases.
//!
//! Version 0.2 kept no checksums, so we recognise its files by their content. It also set
//! `HSA_TOOLS_LIB` at each login, which we undo. Version 0.3.0 wrote services' drop-ins that must be
//! replaced.

use std::path::{Path, PathBuf};

use crate::config::{Api, Apis};
use crate::opencl::vendors::icd_file_text;
use serde::Deserialize;

use super::layout::{Layout, PACKAGED_LIBRARY};
use super::record::{self, FileState, OwnFiles, Record, read_regular_file};
use super::step::Step;
use super::system::{self, HEADING};
use crate::cli::error::Result;
use crate::cli::sys::embedded::{self, LIBRARY, TMPFILES_ENTRY};
use crate::cli::sys::fs::{is_there, parse};
use crate::cli::sys::{key_file, output};

/// The login files with which version 0.2 set `HSA_TOOLS_LIB`, relative to the root.
const OLD_LOGIN_FILES: [&str; 2] =
    ["etc/environment.d/50-clsteer.conf", "etc/profile.d/clsteer.sh"];
/// The tmpfiles.d entry of version 0.2.
const OLD_TMPFILES_ENTRY: &[u8] =
    b"# The directory in which all users' jobs lease GPUs from clsteer.\n\
      d /run/lock/clsteer 1777 root root\n";

/// The fields that tell a record of version 0.2 from a later one.
#[derive(Deserialize)]
struct OldRecord {
    files: Option<OwnFiles>,
    #[serde(default)]
    has_command: bool,
}

/// Finds our files if `text` is a record that does not list them.
pub fn files_of_old_record(layout: &Layout, text: &str) -> Result<Option<OwnFiles>> {
    let old: OldRecord = parse(&layout.record, text, record::VERSION)?;
    Ok(old.files.is_none().then(|| recognise_files(layout, Some(&old))))
}

/// Finds our files where the record is missing or damaged.
pub fn files_without_record(layout: &Layout) -> OwnFiles {
    recognise_files(layout, None)
}

pub fn remove_old_login_files(layout: &Layout, record: &Record) -> Vec<Step> {
    let paths = OLD_LOGIN_FILES.iter().map(|path| layout.base.join(path));
    paths.filter_map(|path| record.files.remove(layout, &path)).collect()
}

/// Whether this is a drop-in of 0.3.0, which ran clsteer as root with the unit's environment.
pub fn is_old_drop_in(path: &Path) -> bool {
    key_file::read(path).contains("clsteer __service")
}

/// Replaces an old drop-in with `text`. One that has been edited is replaced too, and backed up.
pub fn replace_old_drop_in(
    layout: &Layout,
    record: &mut Record,
    path: &Path,
    text: &str,
) -> Vec<Step> {
    let backup = path.with_extension("conf.old");
    let needs_backup = record.files.state(layout, path) != FileState::Ours && !is_there(&backup);
    let mut steps =
        Vec::from_iter(needs_backup.then(|| Step::BackUp { path: path.into(), backup }));
    steps.push(record.files.overwrite(layout, path, text.as_bytes(), 0o644));
    steps
}

/// Finds the files that hold what this release or an older one would have written.
fn recognise_files(layout: &Layout, old: Option<&OldRecord>) -> OwnFiles {
    let mut own = OwnFiles::default();
    let mut claim_if = |path: &Path, is_ours: bool| {
        if is_ours {
            own.claim(layout, path);
        }
    };
    let has = |path: &Path, bytes: &[u8]| read_regular_file(path).is_some_and(|own| own == bytes);

    let mut libraries = vec![layout.without_root(&layout.library)];
    libraries.extend(layout.system.is_some().then(|| PACKAGED_LIBRARY.into()));
    let registers = |library: &PathBuf| has(&layout.registration, &icd_file_text(library));
    let was_installed = old.is_some() || registers(&libraries[0]);
    claim_if(&layout.registration, libraries.iter().any(registers));
    // A damaged library counts too, so that `install` repairs it.
    claim_if(&layout.library, was_installed || has(&layout.library, LIBRARY));

    let Some(system) = &layout.system else { return own };
    let has_command = old.is_some_and(|old| old.has_command);
    claim_if(&system.command, has_command && is_elf(&system.command));

    let apis = system::default_apis_text(&apis_named_in(&system.default_apis));
    let mut texts = vec![(system.default_apis.clone(), apis.into_bytes())];
    if was_installed {
        let entries = [TMPFILES_ENTRY, OLD_TMPFILES_ENTRY];
        texts.extend(entries.map(|entry| (system.tmpfiles_entry.clone(), entry.into())));
    }
    for scripts in [false, true].map(system::login_scripts) {
        texts.extend(system.x11_files.clone().map(|path| (path, scripts[0].clone().into())));
        texts.extend(system.login_files.clone().into_iter().zip(scripts.map(Vec::from)));
    }
    for library in &libraries {
        texts.push((system.vulkan_manifest.clone(), embedded::vulkan_manifest(library).into()));
        let paths = OLD_LOGIN_FILES.map(|path| layout.base.join(path));
        texts.extend(paths.into_iter().zip(old_login_texts(library).map(Vec::from)));
    }
    for (path, text) in texts {
        claim_if(&path, has(&path, &text));
    }
    own
}

/// What version 0.2 wrote into [`OLD_LOGIN_FILES`].
fn old_login_texts(library: &Path) -> [String; 2] {
    let others = "${HSA_TOOLS_LIB:+$HSA_TOOLS_LIB }";
    let ours = output::quote(library);
    [
        format!("{HEADING}HSA_TOOLS_LIB={others}{}\n", library.display()),
        format!(
            "{HEADING}case \" ${{HSA_TOOLS_LIB-}} \" in\n\
             *\" \"{ours}\" \"*) ;;\n\
             *) export HSA_TOOLS_LIB=\"{others}\"{ours} ;;\n\
             esac\n"
        ),
    ]
}

fn apis_named_in(path: &Path) -> Apis {
    let bytes = read_regular_file(path).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    Api::ALL.into_iter().filter(|api| text.contains(&format!("\"{}\"", api.name()))).collect()
}

/// Tells our command from a script that someone has put in its place.
fn is_elf(path: &Path) -> bool {
    read_regular_file(path).is_some_and(|bytes| bytes.starts_with(b"\x7fELF"))
}
