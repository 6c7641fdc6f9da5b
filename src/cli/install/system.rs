//! What a system gets beside the library: the command, the stub for services, the Vulkan layer's
//! manifest, the lock directory, and the login scripts with which HIP, CUDA and Vulkan obey the
//! rules.

use std::path::Path;

use crate::config::{Api, Apis};
use crate::sys::fs::read;
use nix::unistd::{AccessFlags, access};

use super::layout::{COMMAND, Layout, PACKAGED_COMMAND, SystemFiles};
use super::record::{Record, read_regular_file};
use super::step::Step;
use super::{Logins, migrate};
use crate::cli::error::{Failure, Result};
use crate::cli::launch::login::PROFILE_SCRIPT;
use crate::cli::lease::{self, lock_file};
use crate::cli::sys::embedded::{self, LOGIN_SCRIPTS, STUB, STUB_NAME, TMPFILES_ENTRY};
use crate::cli::sys::fs::{may_write, write_atomically};

/// The first line of the config file that sets the default for `apis`.
pub const HEADING: &str =
    "# Written by `clsteer install --apis`; `clsteer uninstall` removes it.\n";

/// Plans the system's files. A prefix gets none.
pub fn plan_install(layout: &Layout, record: &mut Record, logins: &Logins) -> Result<Vec<Step>> {
    let Some(system) = &layout.system else { return Ok(Vec::new()) };
    let (mut steps, stub) = (Vec::new(), layout.library.with_file_name(STUB_NAME));
    if layout.packaged_library.is_some() {
        // The package has these, and an older command of ours would shadow its own on the PATH.
        steps.extend(record.files.remove(layout, &system.tmpfiles_entry));
        steps.extend(record.files.remove(layout, &system.command));
        steps.extend(record.files.remove(layout, &stub));
    } else {
        let own = std::env::current_exe().and_then(std::fs::read);
        let own =
            own.map_err(|error| Failure::new(format!("cannot read this command: {error}")))?;
        steps.extend(record.files.write(layout, &system.command, &own, 0o755));
        steps.extend(record.files.write(layout, &stub, STUB, 0o644));
        steps.extend(record.files.write(layout, &system.tmpfiles_entry, TMPFILES_ENTRY, 0o644));
    }
    let manifest = embedded::vulkan_manifest(&layout.without_root(layout.registered_library()));
    steps.extend(record.files.write(layout, &system.vulkan_manifest, manifest.as_bytes(), 0o644));
    steps.extend(set_up_lease_directory(&system.locks));
    steps.extend(migrate::remove_old_login_files(layout, record));
    steps.extend(plan_default_apis(layout, system, record, logins));
    steps.extend(plan_login_scripts(layout, system, record));
    Ok(steps)
}

/// Plans undoing the changes that are not files on the record.
pub fn plan_uninstall(layout: &Layout, record: &Record) -> Vec<Step> {
    let Some(system) = &layout.system else { return Vec::new() };
    let mut steps = Vec::from_iter(remove_zprofile_line(&system.zprofile));
    // While jobs use the directory for leases, it stays until the next boot.
    if record.is_stored && lease::directory::is_removable(&system.locks) {
        steps.extend(Step::remove(&system.locks.join(lock_file::FILE_NAME)));
        steps.push(Step::RemoveIfEmpty(system.locks.clone()));
    }
    steps
}

/// The text of the config file that makes these the default for `apis`.
pub fn default_apis_text(apis: &Apis) -> String {
    let names: Vec<String> = apis.iter().map(|api| format!("\"{}\"", api.name())).collect();
    format!("{HEADING}apis = [{}]\n", names.join(", "))
}

/// The texts of [`SystemFiles::login_files`].
pub fn login_scripts(is_packaged: bool) -> [String; 3] {
    let command = if is_packaged { PACKAGED_COMMAND } else { COMMAND };
    LOGIN_SCRIPTS.map(|script| script.replace(COMMAND, command))
}

/// Plans the default for `apis`, and records whether logins are left out.
fn plan_default_apis(
    layout: &Layout,
    system: &SystemFiles,
    record: &mut Record,
    logins: &Logins,
) -> Option<Step> {
    match logins {
        Logins::Enabled if record.without_logins => {
            record.without_logins = false;
            // Logins would export nothing under the `apis` that left them out.
            record.files.remove(layout, &system.default_apis)
        }
        Logins::Enabled | Logins::AsBefore => None,
        Logins::ForApis(apis) => {
            record.without_logins = apis.is_disjoint(&[Api::Hip, Api::Cuda, Api::Vulkan].into());
            let text = default_apis_text(apis);
            record.files.write(layout, &system.default_apis, text.as_bytes(), 0o644)
        }
    }
}

/// Writes the login scripts, or removes them if logins are left out.
fn plan_login_scripts(layout: &Layout, system: &SystemFiles, record: &mut Record) -> Vec<Step> {
    let mut steps = Vec::new();
    if record.without_logins {
        steps.extend(remove_zprofile_line(&system.zprofile));
        let files = system.login_files.iter().chain(&system.x11_files);
        steps.extend(files.filter_map(|path| record.files.remove(layout, path)));
        return steps;
    }
    let scripts = login_scripts(layout.packaged_library.is_some());
    for (path, text) in system.login_files.iter().zip(&scripts) {
        let mode = if text.starts_with("#!") { 0o755 } else { 0o644 };
        steps.extend(record.files.write(layout, path, text.as_bytes(), mode));
    }
    for path in system.x11_files.iter().filter(|path| path.with_file_name("").is_dir()) {
        // Arch reads only the files that are executable.
        steps.extend(record.files.write(layout, path, scripts[0].as_bytes(), 0o755));
    }
    steps.extend(add_zprofile_line(layout, &system.zprofile));
    steps
}

/// Our one line in zsh's system-wide profile, which is the administrator's file. Debian's zsh reads
/// neither `profile.d` nor a directory of its own.
fn zprofile_line() -> String {
    format!("[ ! -r {PROFILE_SCRIPT} ] || . {PROFILE_SCRIPT} # added by `clsteer install`")
}

/// Appends our line where zsh needs it. We never create the file, as zsh's package would then ask
/// which version to keep.
fn add_zprofile_line(layout: &Layout, path: &Path) -> Option<Step> {
    let bytes = read(path, 1024).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let mut code = text.lines().filter_map(|line| line.split('#').next());
    let reads_profile =
        code.any(|code| code.split([' ', '\t', ';', '\'', '"']).any(|word| word == "/etc/profile"));
    // A line of ours that was changed or commented out is the administrator's choice.
    if reads_profile || text.contains(PROFILE_SCRIPT) {
        return None;
    }
    let is_read_only = may_write(&layout.record) && access(path, AccessFlags::W_OK).is_err();
    if path.is_symlink() || is_read_only {
        return Some(Step::Tell(format!(
            "{} is a link or is read-only, and stays as it is; for zsh's logins, add: . {PROFILE_SCRIPT}",
            path.display()
        )));
    }
    // The file's last line may lack its line break.
    let bytes = [&bytes[..], b"\n", zprofile_line().as_bytes(), b"\n"].concat();
    Some(rewrite("add a line to", path, bytes))
}

fn remove_zprofile_line(path: &Path) -> Option<Step> {
    let bytes = read_regular_file(path)?;
    let lines: Vec<&[u8]> = bytes.split_inclusive(|&byte| byte == b'\n').collect();
    let at = lines.iter().position(|line| line.trim_ascii_end() == zprofile_line().as_bytes())?;
    let (mut before, after) = (lines[..at].concat(), lines[at + 1..].concat());
    // The line break before it is ours too, but may by now be all that separates two other lines.
    if after.is_empty() || before.ends_with(b"\n\n") {
        before.pop();
    }
    Some(rewrite("remove clsteer's line from", path, [before, after].concat()))
}

/// Plans new content for a file that is not ours, and so is not on the record.
fn rewrite(verb: &str, path: &Path, bytes: Vec<u8>) -> Step {
    let path = path.to_owned();
    Step::custom(format!("{verb} {}", path.display()), move || {
        write_atomically(&path, &bytes, 0o644).map_err(Failure::io("write", &path))
    })
}

/// Makes the directory for leases root's, so that no user can undo another's lease.
fn set_up_lease_directory(directory: &Path) -> Option<Step> {
    let path = directory.to_owned();
    let action = move || lease::directory::set_up(&path).map_err(Failure::io("set up", &path));
    lease::directory::needs_setup(directory)
        .then(|| Step::custom(format!("set up {} for leases", directory.display()), action))
}
