//! Checks of drivers that fail, alone or together.

use std::path::Path;

use clsteer::config::{Api, Driver, Key, Rules};
use clsteer::gpu::Vendor;
use clsteer::opencl::Device;
use clsteer::opencl::vendors::{IcdForm, SYSTEM_VENDORS};
use clsteer::sys::text::file_name;

use super::programs;
use crate::doctor::finding::{Finding, Id, Remedy};
use crate::doctor::packages::{Package, advise_finding_package, advise_installing};
use crate::doctor::scan::{DeadPath, Setup};
use crate::doctor::subject::Subject;
use crate::probe::prober::{LAST_WORDS, ProbeResult, State};
use crate::probe::scan::Conflict;
use crate::sys::output::{quote, sudo_clsteer};

pub fn check_drivers(subject: &Subject, earlier: &[Finding]) -> Vec<Finding> {
    let Some(setup) = subject.setup else { return Vec::new() };
    let mut by_library: Vec<Vec<&ProbeResult>> = Vec::new();
    let is_driver = |entry: &&ProbeResult| {
        !entry.is_lost_clsteer() && !entry.is_broken_clsteer() && !setup.is_superseded(entry)
    };
    for entry in setup.entries.iter().filter(is_driver) {
        match by_library.iter_mut().find(|entries| entries[0].library == entry.library) {
            Some(entries) => entries.push(entry),
            None => by_library.push(vec![entry]),
        }
    }
    by_library.retain(|entries| setup.dead_path.iter().all(|dead| dead.path != entries[0].library));

    let mut findings: Vec<Finding> =
        by_library.iter().filter_map(|entries| about(entries, subject, earlier)).collect();
    findings.extend(setup.conflict.iter().map(|conflict| conflicting(conflict, subject)));
    let in_conflict: Vec<&String> =
        setup.conflict.iter().flat_map(|pair| &pair.libraries).collect();
    for entries in by_library.iter().filter(|entries| !in_conflict.contains(&&entries[0].library)) {
        findings.extend(loads_although_skipped(entries, subject));
    }
    findings.extend(duplicates(subject));
    findings
}

/// All of `entries` name one library.
fn about(entries: &[&ProbeResult], subject: &Subject, earlier: &[Finding]) -> Option<Finding> {
    let entry = entries[0];
    if let Some(cure) = programs::cure_for(entry, subject) {
        return programs::finding(entry, cure, subject, earlier);
    }
    let mut cause = entry.trouble()?;
    for file in entries[1..].iter().flat_map(|other| &other.file) {
        cause += &format!(". {file} names it too");
    }
    match entry.state {
        State::DoesNotLoad if is_replaced(entry, subject) => Some(finding(entries, cause, subject)),
        State::DoesNotLoad => {
            Some(finding(entries, cause, subject).explaining_driver(&entry.library))
        }
        State::Crashes | State::Hangs => Some(failing(entry, cause, subject)),
        _ => None,
    }
}

fn failing(entry: &ProbeResult, cause: String, subject: &Subject) -> Finding {
    let id = if entry.state == State::Hangs { Id::DriverHangs } else { Id::DriverCrashes };
    if is_kept_out(&entry.library, subject) {
        return Finding::note(id, cause).say("It is skipped, so programs do not load it.");
    }
    let finding = Finding::problem(id, cause).explaining_driver(&entry.library);
    let advice = if entry.detail.contains(LAST_WORDS) {
        "Mend what it names"
    } else {
        "Reinstall or upgrade it"
    };
    if subject.unsteered.devices.is_empty() {
        return finding.say(format!("No other driver has a device. {advice}."));
    }
    skip(finding.say(format!("{advice}, or keep it out of programs.")), &entry.library, subject)
}

/// Whether the library is kept out of every program already.
fn is_kept_out(library: &str, subject: &Subject) -> bool {
    let mut entries = subject.entries().iter().filter(|entry| entry.library == library);
    subject.rules.skips_library(library).is_some() && entries.all(|entry| entry.exclusive)
}

/// The item of `skip-drivers` for this library, and for no other.
fn name_to_skip(library: &str, subject: &Subject) -> String {
    let driver = Driver::for_library(library);
    let shares_family = subject.entries().iter().any(|other| {
        other.library != library && Driver::for_library(&other.library).family == driver.family
    });
    match driver.family {
        Some(family) if !shares_family => family.name().to_owned(),
        _ => driver.file_name().to_owned(),
    }
}

fn skip_for_one_program(finding: Finding, name: &str) -> Finding {
    finding
        .say("For one program:")
        .run(format!("clsteer run --skip-drivers {} -- clinfo", quote(name)))
}

fn skip(finding: Finding, library: &str, subject: &Subject) -> Finding {
    if subject.rules.skips_library(library).is_some() {
        return finding.say("It is skipped, but the loader still loads it:").install(None, true);
    }
    let name = name_to_skip(library, subject);
    let finding = skip_for_one_program(finding, &name);
    if skips_a_working_twin(&name, library, subject) {
        return finding.say("That skips its other build too. For all programs, remove this one.");
    }
    finding
        .say(format!("For all, put skip-drivers = [{name:?}] into /etc/clsteer/config.toml, and:"))
        .remedy(Remedy::Add(Key::SkipDrivers, vec![name]))
        .install(None, true)
}

/// Two builds of a driver can have one file name, and no rule tells those apart.
fn skips_a_working_twin(name: &str, library: &str, subject: &Subject) -> bool {
    let mut working = subject.entries().iter().filter(|entry| entry.devices > 0);
    working.any(|entry| {
        entry.library != library && Driver::for_library(&entry.library).file_name() == name
    })
}

fn conflicting(conflict: &Conflict, subject: &Subject) -> Finding {
    let (libraries, cause) = (&conflict.libraries, conflict.trouble());
    if libraries.iter().any(|library| is_kept_out(library, subject)) {
        return Finding::note(Id::DriverConflict, cause)
            .say("One is skipped, so programs do not load both.");
    }
    let finding = Finding::problem(Id::DriverConflict, cause);
    let is_skipped = |library: &str| subject.rules.skips_library(library).is_some();
    let can_go = |library: &&String| is_skipped(library) || loses_no_gpu(library, subject);
    let least_wanted =
        |library: &&String| (is_skipped(library), Driver::for_library(library).rank());
    match libraries.iter().filter(can_go).max_by_key(least_wanted) {
        Some(library) => skip(finding, library, subject),
        None => {
            let names = libraries.iter().map(|library| name_to_skip(library, subject));
            let finding = finding.say("Each has a GPU that the others lack, so choose.");
            names.fold(finding, |finding, name| skip_for_one_program(finding, &name))
        }
    }
}

/// Whether other drivers offer every GPU of this one.
fn loses_no_gpu(library: &str, subject: &Subject) -> bool {
    // A platform has the library's path, where its `.icd` file may have a bare name.
    let wanted = Driver::for_library(library);
    let is_it = |driver: &Driver| driver.file_name() == wanted.file_name();
    let of_others = subject.gpus_of(|driver| !is_it(driver));
    let mut own = subject.unsteered.devices.iter().filter(|device| is_it(&device.driver));
    own.all(|device| {
        !device.properties.kind.is_gpu()
            || device.properties.is_duplicate()
            || device.properties.address.is_some_and(|address| of_others.contains(&address))
    })
}

/// A driver can crash one program as it loads, although it works for us.
fn loads_although_skipped(entries: &[&ProbeResult], subject: &Subject) -> Option<Finding> {
    let entry = entries.iter().find(|entry| !entry.exclusive && entry.trouble().is_none())?;
    let is_in_file = |rules: &Rules| {
        rules.skips_library(&entry.library).is_some_and(|rule| rule.origin.line().is_some())
    };
    let is_skipped =
        is_in_file(subject.rules) || subject.apps.iter().any(|app| is_in_file(&app.own));
    if !is_skipped || !matches!(entry.state, State::Works | State::NoPlatform) {
        return None;
    }
    let cause = format!(
        "{} is in `skip-drivers`, but the loader still loads it, so it can still crash a program",
        entry.title()
    );
    Some(Finding::note(Id::SkippedDriverLoads, cause).install(None, true))
}

fn duplicates(subject: &Subject) -> Option<Finding> {
    let view = &subject.view;
    let twice: Vec<&Device> =
        view.visible().filter(|device| device.properties.is_duplicate()).collect();
    let library = &twice.first()?.driver.library;
    let names: Vec<String> = twice.iter().map(|device| view.describe(device)).collect();
    let cause = format!(
        "Programs see one GPU twice, as a preferred driver offers it too: {}",
        names.join(", ")
    );
    let finding = Finding::note(Id::DuplicateGpu, cause);
    if !loses_no_gpu(library, subject) {
        return Some(finding.run("clsteer hide duplicate"));
    }
    let name = twice[0].driver.name();
    let advice = format!(
        "A program can die in that driver even if its devices are hidden. To keep it out of all, put \
         skip-drivers = [{name:?}] into the config file."
    );
    Some(skip_for_one_program(finding.say(advice), &name))
}

// Why a driver's library does not load. The dynamic linker gives only a message, so we go by that.

/// All of `entries` name one library.
pub fn finding(entries: &[&ProbeResult], cause: String, subject: &Subject) -> Finding {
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
pub fn is_replaced(entry: &ProbeResult, subject: &Subject) -> bool {
    let mut platforms = subject.platforms.iter();
    platforms.any(|platform| file_name(&platform.library) == file_name(&entry.library))
}

// Checks of the loader, and of the `.icd` files that lead it to the drivers.

pub fn check_vendor_files(subject: &Subject) -> Vec<Finding> {
    let Some(setup) = subject.setup else { return Vec::new() };
    let mut findings = Vec::new();
    if setup.loader.is_none() && setup.conda.is_none() {
        let cause =
            "There is no OpenCL loader (libOpenCL.so.1), so most programs cannot use any driver";
        let finding = Finding::problem(Id::NoLoader, cause);
        findings.push(advise_installing(finding, Package::Loader, subject));
    }
    findings.extend(setup.unregistered.iter().map(|entry| unregistered(entry, setup)));
    findings
        .extend(setup.misses_unversioned_loader.iter().map(|client| unversioned(client, subject)));
    findings.extend(setup.dead_path.iter().map(|dead| dead_path(dead, subject)));
    // With our library gone, every set-aside file looks like an orphan.
    if !setup.entries.iter().any(ProbeResult::is_lost_clsteer) {
        findings.extend(setup.orphans.iter().map(|file| orphan(file)));
    }
    for (nth, entry) in setup.entries.iter().enumerate() {
        findings.extend(useless(entry));
        findings.extend(only_in_ignored_variable(entry, subject));
        findings.extend(malformed(entry));
        findings.extend(put_back(entry).or_else(|| doubled(entry, &setup.entries[..nth])));
    }
    findings
}

/// Adds the line that takes a registration out of use, and keeps its file.
pub fn disable(finding: Finding, entry: &ProbeResult) -> Finding {
    match &entry.file {
        Some(file) => {
            finding.run(format!("sudo mv {} {}", quote(file), quote(format!("{file}.disabled"))))
        }
        None => finding.say(format!(
            "Take {} out of the variable that names it: OCL_ICD_VENDORS, OCL_ICD_FILENAMES or \
             CLSTEER_VENDORS.",
            entry.library
        )),
    }
}

/// The conda environment that a vendor file is in, as opposed to the system.
pub fn prefix_of(file: &str) -> Option<&str> {
    let (prefix, _) = file.rsplit_once("/etc/OpenCL/vendors/")?;
    (!prefix.is_empty()).then_some(prefix)
}

/// To register a driver that fails would harm the programs that work today.
fn unregistered(entry: &ProbeResult, setup: &Setup) -> Finding {
    let cause = format!(
        "AMD's OpenCL driver {} is installed, but not registered, so no program finds it",
        entry.library
    );
    let mut finding = Finding::problem(Id::UnregisteredDriver, cause).explaining(Some(Vendor::Amd));
    for old in setup.entries.iter().filter(|old| setup.is_superseded(old)) {
        finding = disable(
            finding
                .say(format!("An older ROCm has left a file for {}, which is gone.", old.library)),
            old,
        );
    }
    match entry.trouble() {
        Some(trouble) => finding.say(format!("First mend this: {trouble}")),
        None => finding
            .run(format!("{} doctor --fix", sudo_clsteer()))
            .remedy(Remedy::Register(entry.library.clone().into())),
    }
}

fn unversioned(client: &str, subject: &Subject) -> Finding {
    let cause = format!(
        "Folding@home ({client}) opens libOpenCL.so, and only libOpenCL.so.1 is there, so it finds no GPU"
    );
    advise_installing(Finding::note(Id::NoUnversionedLoader, cause), Package::LoadersLink, subject)
}

fn dead_path(DeadPath { variable, path, is_ours }: &DeadPath, subject: &Subject) -> Finding {
    let cause =
        format!("{variable} is {path}, which does not exist, so the loader finds no driver");
    let finding = Finding::problem(Id::DeadPath, cause).explaining_all();
    if *is_ours {
        let finding = finding.say("`clsteer env` set it, and its files have been deleted since:");
        finding.run("eval \"$(clsteer env)\"")
    } else {
        subject.advise_unsetting(finding, variable)
    }
}

/// Container images name their drivers so, for a loader that the program may not have.
fn only_in_ignored_variable(entry: &ProbeResult, subject: &Subject) -> Option<Finding> {
    let loader = subject.setup?.loader.as_ref().filter(|loader| !loader.reads_filenames)?;
    let is_in_a_file =
        |other: &ProbeResult| other.file.is_some() && other.resolved == entry.resolved;
    if entry.exclusive || entry.devices == 0 || subject.entries().iter().any(is_in_a_file) {
        return None;
    }
    // The library may be named by `OCL_ICD_VENDORS`, which every loader reads.
    let (seen, driver) =
        (subject.observation_of(Api::OpenCl)?, Driver::for_library(&entry.library));
    let own = subject.gpus_of(|other| other.file_name() == driver.file_name());
    own.iter().find(|gpu| seen.planned.contains(gpu) && !seen.now.addresses().contains(gpu))?;
    let cause = format!(
        "Only OCL_ICD_FILENAMES names the driver {}, and the loader {} ignores that variable",
        entry.title(),
        loader.path.display()
    );
    let file = format!("{SYSTEM_VENDORS}/{}.icd", driver.name());
    let command = format!("printf '%s\\n' {} | sudo tee {}", quote(&entry.library), quote(file));
    Some(
        Finding::problem(Id::UnregisteredDriver, cause)
            .run(command)
            .explaining_driver(&entry.library),
    )
}

fn orphan(file: &str) -> Finding {
    let cause = format!(
        "An exclusive install set {file} aside, and clsteer's link to it is gone, so nothing loads \
         that driver"
    );
    Finding::problem(Id::SetAsideDriver, cause).install(prefix_of(file), false).explaining_all()
}

fn useless(entry: &ProbeResult) -> Option<Finding> {
    let cause = entry.trouble().filter(|_| !entry.is_broken_clsteer())?;
    match entry.state {
        // A machine file holds only the message.
        State::Unreadable if entry.detail.contains("Permission denied") => {
            let command = format!("sudo chmod a+r {}", quote(entry.file.as_ref()?));
            Some(Finding::problem(Id::UnreadableIcd, cause).run(command).explaining_all())
        }
        State::Unreadable | State::NotADriver => {
            Some(disable(Finding::problem(Id::UselessIcd, cause), entry))
        }
        _ => None,
    }
}

fn malformed(entry: &ProbeResult) -> Option<Finding> {
    let loaders = match entry.form {
        _ if entry.exclusive => return None,
        IcdForm::Clean => return None,
        IcdForm::ExtraLines => "Khronos', NVIDIA's and ROCm's loaders",
        IcdForm::Malformed => "loaders",
    };
    let file = entry.file.as_ref()?;
    let cause = format!(
        "{file} has more than a library's name in it (a CR, a space, a comment or another line), so \
         {loaders} pass it over"
    );
    let rewrite = format!("printf '%s\\n' {} | sudo tee {}", quote(&entry.library), quote(file));
    Some(Finding::problem(Id::MalformedIcd, cause).run(rewrite))
}

fn put_back(entry: &ProbeResult) -> Option<Finding> {
    let (Some(file), true) = (&entry.file, entry.put_back) else { return None };
    let cause = format!(
        "{file} is back after an exclusive install, probably from an upgrade, so the loader loads \
         that driver itself again"
    );
    Some(Finding::problem(Id::VendorFileIsBack, cause).install(prefix_of(file), true))
}

fn doubled(entry: &ProbeResult, earlier: &[ProbeResult]) -> Option<Finding> {
    if entry.state != State::Works || entry.exclusive {
        return None;
    }
    // A conda environment's loader and the system's read different directories.
    fn directory(entry: &ProbeResult) -> Option<&Path> {
        Path::new(entry.file.as_ref()?).parent()
    }
    let first = earlier
        .iter()
        .find(|other| other.resolved == entry.resolved && directory(other) == directory(entry))?;
    let cause = format!(
        "{} is the same library as {}, so without clsteer its platform is listed twice",
        entry.title(),
        first.title()
    );
    Some(disable(Finding::problem(Id::DoubledIcd, cause), entry))
}
