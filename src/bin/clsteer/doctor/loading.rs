//! Why a driver's library does not load. The dynamic linker gives only a message, so we go by that.

use clsteer::host::text::file_name;

use super::finding::Finding;
use super::id::Id;
use super::packages::advise_finding_package;
use super::subject::Subject;
use super::vendor_files::disable;
use crate::survey::Entry;
use crate::system::shell::quote;

/// All of `entries` name one library.
pub fn finding(entries: &[&Entry], cause: String, subject: &Subject) -> Finding {
    let entry = entries[0];
    let disable_all = |finding| entries.iter().copied().fold(finding, disable);
    if entry.detail.contains("GLIBCXX_") || entry.detail.contains("CXXABI_") {
        return Finding::problem(Id::OldCppLibrary, cause)
            .say("It needs a newer libstdc++ than the one that is found first. In a conda environment:")
            .run("conda install -c conda-forge libstdcxx-ng")
            .say("If a program brings its own, or LD_LIBRARY_PATH leads to an old one, use the system's:")
            .run("export LD_PRELOAD=\"$(/sbin/ldconfig -p | awk '/libstdc[+]+.so.6 .*64/ { print $NF; exit }')\"");
    }
    let Some(missing) = entry.missing_file() else {
        let finding = Finding::problem(Id::DriverDoesNotLoad, cause);
        return disable_all(
            finding.say("Install a build of the driver that is for this system, or:"),
        );
    };
    let is_driver_itself = missing == entry.library;
    let id = if is_driver_itself { Id::MissingLibrary } else { Id::MissingDependency };
    let finding = Finding::problem(id, cause);
    if let Some(directory) = &entry.found_in {
        return finding
            .say(format!(
                "It is in {directory}, which is not on the library path. Load its module, or:"
            ))
            .run(format!(
                "export LD_LIBRARY_PATH={}\"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}\"",
                quote(directory)
            ));
    }
    if !is_driver_itself {
        return advise_finding_package(finding, missing, subject);
    }
    let advice = if is_replaced(entry, subject) {
        "Another file names a build of this driver that works, so this one is left over:"
    } else if missing.contains('/') {
        "Reinstall the driver. If it was removed on purpose:"
    } else {
        "A name with no directory is looked for on the library path. If a module has the driver, \
         load that; else add its directory to LD_LIBRARY_PATH. If it was removed on purpose:"
    };
    disable_all(finding.say(advice))
}

/// Whether a library of the same file name works.
pub fn is_replaced(entry: &Entry, subject: &Subject) -> bool {
    let mut platforms = subject.platforms.iter();
    platforms.any(|platform| file_name(&platform.library) == file_name(&entry.library))
}
