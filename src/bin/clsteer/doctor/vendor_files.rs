//! Checks of the loader, and of the `.icd` files that lead it to the drivers.

use std::path::Path;

use clsteer::config::{Api, Driver};
use clsteer::inventory::Vendor;
use clsteer::opencl::registration::{Form, SYSTEM_VENDORS};

use super::finding::{Finding, Remedy};
use super::id::Id;
use super::packages::{Package, advise_installing};
use super::subject::Subject;
use crate::survey::{DeadPath, Entry, Setup, State};
use crate::system::shell::{quote, sudo_clsteer};

pub fn check(subject: &Subject) -> Vec<Finding> {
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
    if !setup.entries.iter().any(Entry::is_lost_clsteer) {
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
pub fn disable(finding: Finding, entry: &Entry) -> Finding {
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
fn unregistered(entry: &Entry, setup: &Setup) -> Finding {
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
fn only_in_ignored_variable(entry: &Entry, subject: &Subject) -> Option<Finding> {
    let loader = subject.setup?.loader.as_ref().filter(|loader| !loader.reads_filenames)?;
    let is_in_a_file = |other: &Entry| other.file.is_some() && other.resolved == entry.resolved;
    if entry.exclusive || entry.devices == 0 || subject.entries().iter().any(is_in_a_file) {
        return None;
    }
    // The library may be named by `OCL_ICD_VENDORS`, which every loader reads.
    let (seen, driver) = (subject.observation_of(Api::OpenCl)?, Driver::of_library(&entry.library));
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

fn useless(entry: &Entry) -> Option<Finding> {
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

fn malformed(entry: &Entry) -> Option<Finding> {
    let loaders = match entry.form {
        _ if entry.exclusive => return None,
        Form::Clean => return None,
        Form::ExtraLines => "Khronos', NVIDIA's and ROCm's loaders",
        Form::Untidy => "loaders",
    };
    let file = entry.file.as_ref()?;
    let cause = format!(
        "{file} has more than a library's name in it (a CR, a space, a comment or another line), so \
         {loaders} pass it over"
    );
    let rewrite = format!("printf '%s\\n' {} | sudo tee {}", quote(&entry.library), quote(file));
    Some(Finding::problem(Id::MalformedIcd, cause).run(rewrite))
}

fn put_back(entry: &Entry) -> Option<Finding> {
    let (Some(file), true) = (&entry.file, entry.put_back) else { return None };
    let cause = format!(
        "{file} is back after an exclusive install, probably from an upgrade, so the loader loads \
         that driver itself again"
    );
    Some(Finding::problem(Id::VendorFileIsBack, cause).install(prefix_of(file), true))
}

fn doubled(entry: &Entry, earlier: &[Entry]) -> Option<Finding> {
    if entry.state != State::Works || entry.exclusive {
        return None;
    }
    // A conda environment's loader and the system's read different directories.
    fn directory(entry: &Entry) -> Option<&Path> {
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
