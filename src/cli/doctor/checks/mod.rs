//! The checks, and how their findings are reduced to one for each cause.
//!
//! A check is a function from a [`Subject`] to findings. It reads no file, starts no process and
//! sees no other check's findings, so it gives the same result on a report. To add one, write the
//! function and list it in [`CHECKS`]. Data that it needs is gathered in `scan`.

mod apis;
mod drivers;
mod gpus;
mod icd_files;
mod installation;
mod launchers;
mod masks;
mod not_applied;
mod overrides;
mod program;
mod retries;
mod rocblas;
mod rules;
#[cfg(test)]
mod tests;

use crate::config::Api;
use crate::gpu::{Gpu, Vendor};
use crate::policy::{amd, nvidia};

use super::finding::{Finding, Id, Severity, Symptom};
use super::fix::Fix;
use super::packages::is_vendors_driver;
use super::subject::Subject;

/// Every check, in the order of the output. A cause must come before the checks whose findings it
/// [`explains`].
const CHECKS: &[&dyn Check] = &[
    &program::blocked_device_files,
    &program::read_only_temp,
    &program::started_before_driver,
    &icd_files::no_loader,
    &icd_files::unregistered_driver,
    &icd_files::no_unversioned_loader,
    &icd_files::dead_path,
    &icd_files::diverted_drivers,
    &icd_files::bad_files,
    &drivers::failing_drivers,
    &drivers::conflict,
    &drivers::skipped_but_loaded,
    &drivers::duplicate_gpus,
    &gpus::no_permission,
    &gpus::missing_device_nodes,
    &masks::bad_masks,
    &overrides::bad_values,
    &overrides::partly_compatible_code,
    &overrides::incompatible_code,
    &retries::recovered_drivers,
    &installation::unfinished,
    &installation::unusable,
    &installation::load_order,
    &gpus::missing_gpus,
    &gpus::no_device,
    &gpus::unknown_addresses,
    &rules::broken_config,
    &rules::unmatched_rules,
    &rules::all_hidden,
    &rules::disabled,
    &rules::unknown_programs,
    &installation::not_installed,
    &program::runs_without_clsteer,
    &program::other_libraries,
    &installation::conda_not_reached,
    &installation::loader_without_layers,
    &installation::variables_dropped_by_sudo,
    &installation::flatpaks_not_reached,
    &installation::flatpaks_without_driver,
    &installation::stale_flatpak_rules,
    &installation::flatpak_extensions_clash,
    &apis::other_apis,
    &apis::hip_opens_skipped_gpus,
    &apis::opencl_fails,
    &apis::kernel_does_not_build,
    &overrides::mixed_isas,
    &rocblas::missing_code,
    &masks::cuda_order,
    &overrides::needless_override,
    &rocblas::needless_override,
    &launchers::launchers,
];

/// Runs every check. Problems come first, and then notes.
pub fn run(subject: &Subject) -> Vec<Finding> {
    let mut findings: Vec<Finding> = Vec::new();
    for check in CHECKS {
        let mut found = check.run(subject);
        let is_explained =
            |symptom: &Symptom| findings.iter().any(|it| explains(it, symptom, subject));
        found.retain(|finding| !finding.tags.symptoms.iter().any(is_explained));
        findings.extend(found);
    }
    for finding in findings.iter_mut().filter(|finding| !is_worth_fixing(finding)) {
        finding.fix = Fix::default();
    }
    let is_replaced = |finding| findings.iter().any(|other| replaces(other, finding, subject));
    let mut replaced = Vec::from_iter(findings.iter().map(is_replaced)).into_iter();
    findings.retain(|_| replaced.next() == Some(false));

    downgrade_absent_opencl(&mut findings, subject);
    findings.sort_by_key(|finding| finding.severity);
    if !may_fix(subject, &findings) {
        findings.iter_mut().for_each(|finding| finding.fix = Fix::default());
    }
    findings
}

/// The problems of the services and Flatpaks that the rules do not reach. These checks start from
/// the rules alone, so they also hold for rules that are not saved yet.
pub fn out_of_reach(subject: &Subject) -> Vec<Finding> {
    let mut findings = launchers::launchers(subject);
    findings.extend(installation::flatpaks_not_reached(subject));
    findings.retain(is_worth_fixing);
    findings
}

/// Which finding of an earlier check explains which symptom.
fn explains(cause: &Finding, symptom: &Symptom, subject: &Subject) -> bool {
    use Id::*;
    let (id, tags, is_problem) = (cause.id, &cause.tags, cause.is_problem());
    let affects =
        |gpu| subject.gpu_at(gpu).and_then(Gpu::vendor).is_some_and(|it| tags.has_vendor(it));
    match *symptom {
        // Our probes are outside the program's sandbox, and as new as the drivers.
        _ if matches!(id, Confined | StartedBeforeDriver | ProcessNotSteered) => false,
        Symptom::UnknownCause => is_problem,
        // We load the drivers ourselves, so a missing loader takes no device from us.
        Symptom::NoDevice => is_problem && !matches!(id, NoLoader | IncompatibleOverride),
        Symptom::MissingGpu(gpu) => {
            let is_cudas = subject.gpu_at(gpu).is_some_and(Gpu::has_nvidia_driver);
            affects(gpu) || (is_cudas && tags.has_env_var(nvidia::CUDA_VISIBLE_DEVICES))
        }
        Symptom::RuleLacksGpu(gpu) => is_problem && affects(gpu),
        Symptom::RuntimeFails(vendor) => {
            let is_about_mask = amd::API_MASKS.iter().any(|name| tags.has_env_var(name));
            is_problem && (is_about_mask || breaks_runtime(cause, vendor, subject))
        }
        Symptom::HarmfulVariable(ref name) => is_problem && tags.has_env_var(name),
        // To apply a wrong rule to more APIs would only cost those their GPUs too.
        Symptom::UnexpectedResult => {
            is_problem && matches!(id, BrokenConfig | RuleMatchesNothing | AllHidden)
        }
        Symptom::NeedsInstall => is_problem && id == NotInstalled,
        // The fixes of these correct the load order as well.
        Symptom::LoadOrder => match id {
            UnfinishedInstall | UnreadableInstall | BrokenInstall | VendorFileIsBack => true,
            IncompatibleOverride => subject.rocr_starts_first(),
            _ => false,
        },
        Symptom::IgpuFirst => id == IncompatibleOverride,
        Symptom::NeedlessOverride => {
            id == IncompatibleOverride || cause.awaits_login || tags.has_env_var(amd::OVERRIDE)
        }
    }
}

/// Whether a finding is about the runtime under all of this vendor's APIs, and not OpenCL alone.
fn breaks_runtime(finding: &Finding, vendor: Vendor, subject: &Subject) -> bool {
    use Id::*;
    finding.tags.has_vendor(vendor)
        && match finding.id {
            NoPermission | MissingDeviceNode | MalformedOverride | ClashingFilters
            | VariableHidesGpus | RuleHidesGpus | GpuBreaksDriver => true,
            DriverCrashes | DriverHangs | GpuWithoutDriver => {
                subject.has_driver(|driver| is_vendors_driver(driver, Some(vendor)))
            }
            _ => false,
        }
}

/// Which finding takes the place of which, because its fix covers both.
fn replaces(better: &Finding, finding: &Finding, subject: &Subject) -> bool {
    let is_services = |finding: &Finding| subject.is_service && finding.tags.is_about_launcher;
    if is_services(better) && !is_services(finding) {
        // A service's own finding says the same, with advice that is not for a shell.
        let is_about_steering = matches!(finding.id, Id::ApisDisagree | Id::IgpuFirst);
        let shares_env_var = better.tags.env_vars.iter().any(|name| finding.tags.has_env_var(name));
        if (is_about_steering && better.is_problem()) || better.id == finding.id || shares_env_var {
            return true;
        }
    }
    // Every fix installs clsteer as well.
    finding.id == Id::NotInstalled
        && better.id != Id::NotInstalled
        && better.is_problem()
        && !better.fix.is_empty()
}

/// Whether `--fix` acts on a finding. Of the notes, it fixes only those about rules that do not
/// take full effect, which takes an installation and no new rule.
fn is_worth_fixing(finding: &Finding) -> bool {
    finding.is_problem()
        || matches!(finding.id, Id::SkippedDriverLoads | Id::LoadOrder | Id::ApisDisagree)
}

/// Whether `--fix` may change anything. With clsteer turned off no fix would have an effect. And to
/// install it while its rules are wrong would take away GPUs that programs have today.
fn may_fix(subject: &Subject, findings: &[Finding]) -> bool {
    let costs_gpus = |finding: &Finding| match finding.id {
        Id::AllHidden | Id::RuleHidesGpus => finding.is_problem(),
        Id::BrokenConfig | Id::RuleMatchesNothing => {
            finding.fix.is_empty()
                && subject.rules.is_pinned()
                && !subject.view.has_visible_device()
        }
        _ => false,
    };
    !subject.rules.is_disabled && (subject.is_installed() || !findings.iter().any(costs_gpus))
}

/// Turns a missing OpenCL driver and loader into one note, for a user of the other APIs alone.
fn downgrade_absent_opencl(findings: &mut Vec<Finding>, subject: &Subject) {
    let is_installed = |api| subject.observation(api).is_some_and(|it| !it.is_predicted());
    let is_about_hip = |finding: &Finding| {
        matches!(finding.id, Id::IgpuFirst | Id::IncompatibleOverride | Id::ApisDisagree)
    };
    let uses_another_api = is_installed(Api::Hip)
        || is_installed(Api::Cuda)
        || subject.has_vulkan_gpu()
        || findings.iter().any(is_about_hip)
        || subject.rules.concerns_gpus();
    if !uses_another_api || !subject.computes_without_opencl() {
        return;
    }
    let no_loader = findings.iter().filter(|finding| finding.id == Id::NoLoader);
    let loader_advice: Vec<String> = no_loader.flat_map(|it| it.advice.clone()).collect();
    if let Some(no_driver) = findings.iter_mut().find(|finding| finding.id == Id::NoDriver) {
        no_driver.severity = Severity::Note;
        no_driver.cause = "No OpenCL driver is installed. HIP, CUDA and Vulkan need none, but \
                           darktable, hashcat and their like do"
            .into();
        no_driver.advice.splice(0..0, loader_advice);
        findings.retain(|finding| finding.id != Id::NoLoader);
    }
}

/// Lets a check return an `Option` or a `Vec`.
trait Check {
    fn run(&self, subject: &Subject) -> Vec<Finding>;
}

impl<F: Fn(&Subject) -> R, R: IntoIterator<Item = Finding>> Check for F {
    fn run(&self, subject: &Subject) -> Vec<Finding> {
        self(subject).into_iter().collect()
    }
}
