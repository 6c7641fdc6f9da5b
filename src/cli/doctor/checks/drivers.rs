//! Checks of OpenCL drivers that fail, alone or together, or that show one GPU twice.

use crate::config::{Driver, Key, Rules};
use crate::opencl::Device;
use crate::sys::text::file_name;

use super::icd_files::advise_disabling;
use crate::cli::doctor::finding::{Finding, Id};
use crate::cli::doctor::fix::ConfigEdit;
use crate::cli::doctor::packages::advise_finding_package;
use crate::cli::doctor::subject::Subject;
use crate::cli::probe::prober::{LAST_WORDS, ProbeResult, State};
use crate::cli::sys::output::quote;

/// Finds the drivers that do not load, crash or hang, and that no retry helped.
pub fn failing_drivers(subject: &Subject) -> Vec<Finding> {
    let check = |icds: &Vec<&ProbeResult>| {
        let (icd, others) = icds.split_first()?;
        let mut cause = icd.trouble().filter(|_| subject.best_retry(icd).is_none())?;
        for file in others.iter().flat_map(|other| &other.file) {
            cause += &format!(". {file} names it too");
        }
        match icd.state {
            State::DoesNotLoad if is_replaced(icd, subject) => {
                Some(does_not_load(icds, cause, subject))
            }
            State::DoesNotLoad => {
                Some(does_not_load(icds, cause, subject).affects_driver(&icd.library))
            }
            State::Crashes | State::Hangs => Some(crashes_or_hangs(icd, cause, subject)),
            _ => None,
        }
    };
    icds_by_library(subject).iter().filter_map(check).collect()
}

/// Finds drivers that work alone and fail in one process.
pub fn conflict(subject: &Subject) -> Option<Finding> {
    let conflict = subject.setup()?.conflict.as_ref()?;
    let (libraries, cause) = (&conflict.libraries, conflict.trouble());
    if libraries.iter().any(|library| is_never_loaded(library, subject)) {
        let finding = Finding::note(Id::DriverConflict, cause);
        return Some(finding.say("One is skipped, so programs do not load both."));
    }
    let finding = Finding::problem(Id::DriverConflict, cause);
    let is_skipped = |library: &str| subject.rules.skips_library(library).is_some();
    let can_go = |library: &&String| is_skipped(library) || is_redundant(library, subject);
    let least_wanted =
        |library: &&String| (is_skipped(library), Driver::for_library(library).rank());
    Some(match libraries.iter().filter(can_go).max_by_key(least_wanted) {
        Some(library) => advise_skipping(finding, library, subject),
        None => {
            let names = libraries.iter().map(|library| name_to_skip(library, subject));
            let finding = finding.say("Each has a GPU that the others lack, so choose.");
            names.fold(finding, |finding, name| advise_skipping_once(finding, &name))
        }
    })
}

/// Finds the drivers in `skip-drivers` that the loader still loads. Such a driver can crash one
/// program as it loads, although it works in our probe.
pub fn skipped_but_loaded(subject: &Subject) -> Vec<Finding> {
    let conflict = subject.setup().and_then(|setup| setup.conflict.as_ref());
    let check = |icds: &Vec<&ProbeResult>| {
        let icd = icds.iter().find(|icd| !icd.exclusive && icd.trouble().is_none())?;
        let is_in_file = |rules: &Rules| {
            rules.skips_library(&icd.library).is_some_and(|rule| rule.origin.line().is_some())
        };
        let is_skipped =
            is_in_file(&subject.rules) || subject.apps.iter().any(|app| is_in_file(&app.own));
        let conflicts = conflict.is_some_and(|conflict| conflict.libraries.contains(&icd.library));
        if !is_skipped || conflicts || !matches!(icd.state, State::Works | State::NoPlatform) {
            return None;
        }
        let cause = format!(
            "{} is in `skip-drivers`, but the loader still loads it, so it can still crash a program",
            icd.title()
        );
        Some(Finding::note(Id::SkippedDriverLoads, cause).install(None, true))
    };
    icds_by_library(subject).iter().filter_map(check).collect()
}

pub fn duplicate_gpus(subject: &Subject) -> Option<Finding> {
    let view = subject.setup().map(|_| &subject.view)?;
    let twice: Vec<&Device> =
        view.visible().filter(|device| device.properties.is_duplicate()).collect();
    let driver = &twice.first()?.driver;
    let names: Vec<String> = twice.iter().map(|device| view.describe(device)).collect();
    let cause = format!(
        "Programs see one GPU twice, as a preferred driver offers it too: {}",
        names.join(", ")
    );
    let finding = Finding::note(Id::DuplicateGpu, cause);
    if !is_redundant(&driver.library, subject) {
        return Some(finding.suggest("clsteer hide duplicate"));
    }
    let name = driver.name();
    let advice = format!(
        "A program can crash in that driver even if its devices are hidden. To keep it out of all, put \
         skip-drivers = [{name:?}] into the config file."
    );
    Some(advise_skipping_once(finding.say(advice), &name))
}

/// The registrations of each vendor's library. Those that other checks report are left out:
/// clsteer's own, a stale one of an older ROCm, and a path that does not exist.
pub fn icds_by_library(subject: &Subject) -> Vec<Vec<&ProbeResult>> {
    let Some(setup) = subject.setup() else { return Vec::new() };
    let is_reported_elsewhere = |icd: &ProbeResult| {
        icd.is_lost_clsteer()
            || icd.is_broken_clsteer()
            || setup.is_superseded(icd)
            || setup.dead_path.as_ref().is_some_and(|dead| dead.path == icd.library)
    };
    let mut groups: Vec<Vec<&ProbeResult>> = Vec::new();
    for icd in subject.icds().iter().filter(|icd| !is_reported_elsewhere(icd)) {
        match groups.iter_mut().find(|group| group[0].library == icd.library) {
            Some(group) => group.push(icd),
            None => groups.push(vec![icd]),
        }
    }
    groups
}

/// Tells why the library that all of `icds` name does not load, by the message of `dlerror`.
fn does_not_load(icds: &[&ProbeResult], cause: String, subject: &Subject) -> Finding {
    let icd = icds[0];
    let disable_all = |finding| icds.iter().copied().fold(finding, advise_disabling);
    if icd.detail.contains("GLIBCXX_") || icd.detail.contains("CXXABI_") {
        return Finding::problem(Id::OldCppLibrary, cause)
            .say("It needs a newer libstdc++ than the one that is found first. In a conda environment:")
            .suggest("conda install -c conda-forge libstdcxx-ng")
            .say("If a program brings its own, or LD_LIBRARY_PATH leads to an old one, use the system's:")
            .suggest("export LD_PRELOAD=\"$(/sbin/ldconfig -p | awk '/libstdc[+]+.so.6 .*64/ { print $NF; exit }')\"");
    }
    let Some(missing) = icd.missing_file() else {
        let finding = Finding::problem(Id::DriverDoesNotLoad, cause);
        return disable_all(
            finding.say("Install a build of the driver that is for this system, or:"),
        );
    };
    let is_driver_itself = missing == icd.library;
    let id = if is_driver_itself { Id::MissingLibrary } else { Id::MissingDependency };
    let finding = Finding::problem(id, cause);
    if let Some(directory) = &icd.found_in {
        return finding
            .say(format!(
                "It is in {directory}, which is not on the library path. Load its module, or:"
            ))
            .suggest(format!(
                "export LD_LIBRARY_PATH={}\"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}\"",
                quote(directory)
            ));
    }
    if !is_driver_itself {
        return advise_finding_package(finding, missing, subject);
    }
    let advice = if is_replaced(icd, subject) {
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
fn is_replaced(icd: &ProbeResult, subject: &Subject) -> bool {
    let mut platforms = subject.scan.platforms.iter();
    platforms.any(|platform| file_name(&platform.library) == file_name(&icd.library))
}

fn crashes_or_hangs(icd: &ProbeResult, cause: String, subject: &Subject) -> Finding {
    let id = if icd.state == State::Hangs { Id::DriverHangs } else { Id::DriverCrashes };
    if is_never_loaded(&icd.library, subject) {
        return Finding::note(id, cause).say("It is skipped, so programs do not load it.");
    }
    let finding = Finding::problem(id, cause).affects_driver(&icd.library);
    let advice = if icd.detail.contains(LAST_WORDS) {
        "Fix the error above"
    } else {
        "Reinstall or upgrade it"
    };
    if subject.unsteered.devices.is_empty() {
        return finding.say(format!("No other driver has a device. {advice}."));
    }
    advise_skipping(
        finding.say(format!("{advice}, or keep it out of programs.")),
        &icd.library,
        subject,
    )
}

/// Whether the rules skip the library, and only clsteer could load it.
fn is_never_loaded(library: &str, subject: &Subject) -> bool {
    let mut icds = subject.icds().iter().filter(|icd| icd.library == library);
    subject.rules.skips_library(library).is_some() && icds.all(|icd| icd.exclusive)
}

/// Whether other drivers offer every GPU of this one.
fn is_redundant(library: &str, subject: &Subject) -> bool {
    // A platform has the library's path, where its `.icd` file may have a bare name.
    let wanted = Driver::for_library(library);
    let is_it = |driver: &Driver| driver.file_name() == wanted.file_name();
    let elsewhere = subject.gpus_shown_by(|driver| !is_it(driver));
    let mut own = subject.unsteered.devices.iter().filter(|device| is_it(&device.driver));
    own.all(|device| {
        !device.properties.kind.is_gpu()
            || device.properties.is_duplicate()
            || device.properties.address.is_some_and(|address| elsewhere.contains(&address))
    })
}

fn advise_skipping(finding: Finding, library: &str, subject: &Subject) -> Finding {
    if subject.rules.skips_library(library).is_some() {
        return finding.say("It is skipped, but the loader still loads it:").install(None, true);
    }
    let name = name_to_skip(library, subject);
    let finding = advise_skipping_once(finding, &name);
    // Two builds of a driver can have one file name, and no rule tells those apart.
    let is_working_twin = |icd: &ProbeResult| {
        icd.devices > 0
            && icd.library != library
            && Driver::for_library(&icd.library).file_name() == name
    };
    if subject.icds().iter().any(is_working_twin) {
        return finding.say("That skips its other build too. For all programs, remove this one.");
    }
    finding
        .say(format!("For all, put skip-drivers = [{name:?}] into /etc/clsteer/config.toml, and:"))
        .fix_by_edit(ConfigEdit::add(Key::SkipDrivers, [name]))
        .install(None, true)
}

fn advise_skipping_once(finding: Finding, name: &str) -> Finding {
    finding
        .say("For one program:")
        .suggest(format!("clsteer run --skip-drivers {} -- clinfo", quote(name)))
}

/// The item of `skip-drivers` that names this library and no other.
fn name_to_skip(library: &str, subject: &Subject) -> String {
    let driver = Driver::for_library(library);
    let shares_family = subject.icds().iter().any(|other| {
        other.library != library && Driver::for_library(&other.library).family == driver.family
    });
    match driver.family {
        Some(family) if !shares_family => family.name().to_owned(),
        _ => driver.file_name().to_owned(),
    }
}
