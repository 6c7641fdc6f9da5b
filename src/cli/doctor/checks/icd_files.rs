//! Checks of the ICD loader, and of the `.icd` files that lead it to the drivers.

use std::path::Path;

use crate::config::{Api, Driver};
use crate::gpu::Vendor;
use crate::opencl::vendors::{IcdForm, SYSTEM_VENDORS};

use crate::cli::doctor::finding::{Finding, Id};
use crate::cli::doctor::packages::{Package, advise_installing};
use crate::cli::doctor::scan::DeadPath;
use crate::cli::doctor::subject::Subject;
use crate::cli::install::InstallRequest;
use crate::cli::probe::prober::{ProbeResult, State};
use crate::cli::sys::output::quote;

pub fn no_loader(subject: &Subject) -> Option<Finding> {
    subject.setup().filter(|setup| setup.loader.is_none() && setup.conda.is_none())?;
    let cause =
        "There is no OpenCL loader (libOpenCL.so.1), so most programs cannot use any driver";
    Some(advise_installing(Finding::problem(Id::NoLoader, cause), Package::Loader, subject))
}

/// Finds AMD's driver with no `.icd` file. One that fails is not registered, as that would harm the
/// programs that work today.
pub fn unregistered_driver(subject: &Subject) -> Option<Finding> {
    let setup = subject.setup()?;
    let driver = setup.unregistered.as_ref()?;
    let cause = format!(
        "AMD's OpenCL driver {} is installed, but not registered, so no program finds it",
        driver.library
    );
    let mut finding = Finding::problem(Id::UnregisteredDriver, cause).affects([Vendor::Amd]);
    for old in subject.icds().iter().filter(|old| setup.is_superseded(old)) {
        let advice = format!("An older ROCm has left a file for {}, which is gone.", old.library);
        finding = advise_disabling(finding.say(advice), old);
    }
    Some(match driver.trouble() {
        Some(trouble) => finding.say(format!("Fix this first: {trouble}")),
        None => finding.suggest_fix().fix_by_install(InstallRequest {
            driver: Some(driver.library.clone().into()),
            ..InstallRequest::default()
        }),
    })
}

pub fn no_unversioned_loader(subject: &Subject) -> Option<Finding> {
    let client = subject.setup()?.misses_unversioned_loader.as_ref()?;
    let cause = format!(
        "Folding@home ({client}) opens libOpenCL.so, and only libOpenCL.so.1 is there, so it finds no GPU"
    );
    Some(advise_installing(
        Finding::note(Id::NoUnversionedLoader, cause),
        Package::LoaderDev,
        subject,
    ))
}

pub fn dead_path(subject: &Subject) -> Option<Finding> {
    let DeadPath { variable, path, is_ours } = subject.setup()?.dead_path.as_ref()?;
    let cause =
        format!("{variable} is {path}, which does not exist, so the loader finds no driver");
    let finding = Finding::problem(Id::DeadPath, cause).affects_all();
    if !is_ours {
        return Some(subject.advise_unsetting(finding, variable));
    }
    let finding = finding.say("`clsteer env` set it, and its files have been deleted since:");
    Some(finding.suggest("eval \"$(clsteer env)\""))
}

/// Finds the diverted `.icd` files that nothing reads any more.
pub fn diverted_drivers(subject: &Subject) -> Vec<Finding> {
    // With our library gone every diverted file looks like that, and `installation` reports why.
    let setup =
        subject.setup().filter(|_| !subject.icds().iter().any(ProbeResult::is_lost_clsteer));
    let finding = |file: &String| {
        let cause = format!(
            "An exclusive install diverted {file}, and clsteer's link to it is gone, so nothing \
             loads that driver"
        );
        Finding::problem(Id::DivertedDriver, cause)
            .install(install_prefix(file), false)
            .affects_all()
    };
    setup.iter().flat_map(|setup| &setup.orphans).map(finding).collect()
}

pub fn bad_files(subject: &Subject) -> Vec<Finding> {
    let (icds, mut findings) = (subject.icds(), Vec::new());
    for (nth, icd) in icds.iter().enumerate() {
        findings.extend(useless(icd));
        findings.extend(only_in_ignored_variable(icd, subject));
        findings.extend(malformed(icd));
        findings.extend(back_after_diversion(icd).or_else(|| doubled(icd, &icds[..nth])));
    }
    findings
}

/// Adds the command that takes a registration out of use, and keeps its file.
pub fn advise_disabling(finding: Finding, icd: &ProbeResult) -> Finding {
    match &icd.file {
        Some(file) => {
            finding.suggest(format!("sudo mv {} {}", quote(file), quote(format!("{file}.disabled"))))
        }
        None => finding.say(format!(
            "Take {} out of the environment variable that names it: OCL_ICD_VENDORS, OCL_ICD_FILENAMES or \
             CLSTEER_VENDORS.",
            icd.library
        )),
    }
}

/// The prefix, such as a conda environment, that an `.icd` file is in. `None` for the system's.
pub fn install_prefix(file: &str) -> Option<&str> {
    let (prefix, _) = file.rsplit_once("/etc/OpenCL/vendors/")?;
    (!prefix.is_empty()).then_some(prefix)
}

fn useless(icd: &ProbeResult) -> Option<Finding> {
    let cause = icd.trouble().filter(|_| !icd.is_broken_clsteer())?;
    match icd.state {
        // A machine file holds the error's message, and not its number.
        State::Unreadable if icd.detail.contains("Permission denied") => {
            let command = format!("sudo chmod a+r {}", quote(icd.file.as_ref()?));
            Some(Finding::problem(Id::UnreadableIcd, cause).suggest(command).affects_all())
        }
        State::Unreadable | State::NotADriver => {
            Some(advise_disabling(Finding::problem(Id::UselessIcd, cause), icd))
        }
        _ => None,
    }
}

/// Container images name their drivers in `OCL_ICD_FILENAMES`, which not every loader reads.
fn only_in_ignored_variable(icd: &ProbeResult, subject: &Subject) -> Option<Finding> {
    let loader = subject.setup()?.loader.as_ref().filter(|loader| !loader.reads_filenames)?;
    let has_file = |other: &ProbeResult| other.file.is_some() && other.resolved == icd.resolved;
    if icd.exclusive || icd.devices == 0 || subject.icds().iter().any(has_file) {
        return None;
    }
    // The library may be named by `OCL_ICD_VENDORS` instead, so see whether programs do lack it.
    let (opencl, driver) = (subject.observation(Api::OpenCl)?, Driver::for_library(&icd.library));
    let own = subject.gpus_shown_by(|other| other.file_name() == driver.file_name());
    own.iter()
        .find(|gpu| opencl.expected.contains(gpu) && !opencl.now.addresses().contains(gpu))?;
    let cause = format!(
        "Only OCL_ICD_FILENAMES names the driver {}, and the loader {} ignores that variable",
        icd.title(),
        loader.path.display()
    );
    let file = format!("{SYSTEM_VENDORS}/{}.icd", driver.name());
    let finding = Finding::problem(Id::UnregisteredDriver, cause).affects_driver(&icd.library);
    Some(finding.suggest(write_command(&icd.library, &file)))
}

fn malformed(icd: &ProbeResult) -> Option<Finding> {
    let loaders = match icd.form {
        _ if icd.exclusive => return None,
        IcdForm::Clean => return None,
        IcdForm::ExtraLines => "Khronos', NVIDIA's and ROCm's loaders",
        IcdForm::Malformed => "loaders",
    };
    let file = icd.file.as_ref()?;
    let cause = format!(
        "{file} has more than a library's name in it (a CR, a space, a comment or another line), so \
         {loaders} ignore it"
    );
    Some(Finding::problem(Id::MalformedIcd, cause).suggest(write_command(&icd.library, file)))
}

fn write_command(library: &str, file: &str) -> String {
    format!("printf '%s\\n' {} | sudo tee {}", quote(library), quote(file))
}

fn back_after_diversion(icd: &ProbeResult) -> Option<Finding> {
    let file = icd.file.as_ref().filter(|_| icd.put_back)?;
    let cause = format!(
        "{file} is back after an exclusive install, probably from an upgrade, so the loader loads \
         that driver itself again"
    );
    Some(Finding::problem(Id::VendorFileIsBack, cause).install(install_prefix(file), true))
}

fn doubled(icd: &ProbeResult, before: &[ProbeResult]) -> Option<Finding> {
    if icd.state != State::Works || icd.exclusive {
        return None;
    }
    // A conda environment's loader and the system's read different directories.
    fn directory(icd: &ProbeResult) -> Option<&Path> {
        Path::new(icd.file.as_ref()?).parent()
    }
    let first = before
        .iter()
        .find(|other| other.resolved == icd.resolved && directory(other) == directory(icd))?;
    let cause = format!(
        "{} is the same library as {}, so without clsteer its platform is listed twice",
        icd.title(),
        first.title()
    );
    Some(advise_disabling(Finding::problem(Id::DoubledIcd, cause), icd))
}
