//! What a system gets beside the library: the command, the stub for services, the manifest of the
//! Vulkan layer, and the lock directory.

use std::path::Path;

use clsteer::config::{Api, Apis};
use clsteer::sys::fs::read;
use nix::unistd::{AccessFlags, access};

use super::layout::{COMMAND, Layout, PACKAGED_COMMAND};
use super::record::{Record, content_of};
use super::step::Step;
use crate::error::{Failure, Result};
use crate::launch::login::PROFILE_SCRIPT;
use crate::lease::{self, lock_file::FILE_NAME};
use crate::sys::embedded::{self, LOGIN_SCRIPTS, STUB, STUB_NAME, TMPFILES_ENTRY};
use crate::sys::fs::may_write;
use crate::sys::output;

pub fn plan_system_files(layout: &Layout, record: &mut Record) -> Result<Vec<Step>> {
    let Some(system) = &layout.system else { return Ok(Vec::new()) };
    let (mut steps, stub) = (Vec::new(), layout.library.with_file_name(STUB_NAME));
    if layout.packaged_library.is_some() {
        // The package has these, and an older command of ours would come before its own on the PATH.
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
    let manifest = embedded::text(&layout.as_programs_see(layout.registered_library()));
    steps.extend(record.files.write(layout, &system.vulkan_manifest, manifest.as_bytes(), 0o644));
    steps.extend(plan_lease_directory(&system.locks));
    Ok(steps)
}

pub fn remove_locks(layout: &Layout, record: &Record) -> Vec<Step> {
    let system = layout.system.iter().filter(|_| record.is_stored);
    system.flat_map(|system| take_down(&system.locks)).collect()
}

// Sets logins up, so that HIP, CUDA and Vulkan obey the stored rules with no wrapper.

/// How far an installation is to reach beyond OpenCL.
#[derive(Clone, Copy)]
pub enum Reach<'a> {
    /// Logins are set up. The default for `apis` stays, unless it had left them out.
    Usual,
    /// The same, unless the administrator has left logins out.
    AsChosenBefore,
    /// These become the default for `apis`.
    Only(&'a Apis),
}

pub fn plan_logins(layout: &Layout, record: &mut Record, reach: Reach) -> Vec<Step> {
    let Some(system) = &layout.system else { return Vec::new() };
    let retired = system.retired_files.iter();
    let mut steps: Vec<Step> =
        retired.filter_map(|path| record.files.remove(layout, path)).collect();
    match reach {
        Reach::Usual if record.without_logins => {
            record.without_logins = false;
            // The logins would export nothing under the `apis` that left them out.
            steps.extend(record.files.remove(layout, &system.default_apis));
        }
        Reach::Usual | Reach::AsChosenBefore => {}
        Reach::Only(apis) => {
            record.without_logins = apis.is_disjoint(&[Api::Hip, Api::Cuda, Api::Vulkan].into());
            let text = default_apis(apis);
            steps.extend(record.files.write(layout, &system.default_apis, text.as_bytes(), 0o644));
        }
    }
    if record.without_logins {
        steps.extend(take_back(layout));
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
    steps.extend(add(layout));
    steps
}

// Our one line in zsh's system-wide profile, which is the administrator's file. Debian's zsh reads
// neither `profile.d` nor a directory of its own.

fn line() -> String {
    format!("[ ! -r {PROFILE_SCRIPT} ] || . {PROFILE_SCRIPT} # added by `clsteer install`")
}

/// We never make the file, as zsh's package would then ask whose to keep.
pub fn add(layout: &Layout) -> Option<Step> {
    let path = &layout.system.as_ref()?.zprofile;
    let bytes = read(path, 1024).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let mut code = text.lines().filter_map(|line| line.split('#').next());
    let reads_profile =
        code.any(|code| code.split([' ', '\t', ';', '\'', '"']).any(|word| word == "/etc/profile"));
    // A line of ours that was changed or commented out is the administrator's choice.
    if reads_profile || text.contains(PROFILE_SCRIPT) {
        return None;
    }
    let is_locked = may_write(&layout.record) && access(path, AccessFlags::W_OK).is_err();
    if path.is_symlink() || is_locked {
        return Some(Step::Tell(format!(
            "{} is a link or is read-only, and stays as it is; for zsh's logins, add: . {PROFILE_SCRIPT}",
            path.display()
        )));
    }
    // The file's last line may lack its end.
    let bytes = [&bytes[..], b"\n", line().as_bytes(), b"\n"].concat();
    Some(Step::AddLine { path: path.clone(), bytes })
}

pub fn take_back(layout: &Layout) -> Option<Step> {
    let path = &layout.system.as_ref()?.zprofile;
    let bytes = content_of(path)?;
    let lines: Vec<&[u8]> = bytes.split_inclusive(|&byte| byte == b'\n').collect();
    let at = lines.iter().position(|found| found.trim_ascii_end() == line().as_bytes())?;
    let (mut before, after) = (lines[..at].concat(), lines[at + 1..].concat());
    // The line break before it is ours too, but may by now be all that parts two of their lines.
    if after.is_empty() || before.ends_with(b"\n\n") {
        before.pop();
    }
    Some(Step::RemoveLine { path: path.clone(), bytes: [before, after].concat() })
}

// What an installation's text files hold.

const HEADING: &str = "# Written by `clsteer install --apis`; `clsteer uninstall` removes it.\n";

pub fn default_apis(apis: &Apis) -> String {
    let names: Vec<String> = apis.iter().map(|api| format!("\"{}\"", api.name())).collect();
    format!("{HEADING}apis = [{}]\n", names.join(", "))
}

/// Those of the layout's `login_files`.
pub fn login_scripts(is_packaged: bool) -> [String; 3] {
    let command = if is_packaged { PACKAGED_COMMAND } else { COMMAND };
    LOGIN_SCRIPTS.map(|script| script.replace(COMMAND, command))
}

/// What version 0.2 wrote into the layout's `retired_files`. Its record has no checksums.
pub fn retired(library: &Path) -> [String; 2] {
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

/// What version 0.2 wrote into the layout's `tmpfiles_entry`.
pub const RETIRED_TMPFILES_ENTRY: &[u8] =
    b"# The directory in which all users' jobs lease GPUs from clsteer.\n\
      d /run/lock/clsteer 1777 root root\n";

// The directory for leases and its FIFO, which are root's so that no user can undo another's lease.

pub fn plan_lease_directory(directory: &Path) -> Vec<Step> {
    let is_needed = lease::directory::needs_setup(directory);
    Vec::from_iter(is_needed.then(|| Step::MakeLeaseSpace(directory.to_owned())))
}

/// While jobs use it, it stays until the next boot.
pub fn take_down(directory: &Path) -> Vec<Step> {
    if !lease::directory::is_removable(directory) {
        return Vec::new();
    }
    let file = Step::remove(&directory.join(FILE_NAME));
    file.into_iter().chain([Step::RemoveIfEmpty(directory.to_owned())]).collect()
}
