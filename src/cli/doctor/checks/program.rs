//! Checks of the program that `--pid` or `--service` names, for what no probe of ours would meet:
//! its sandbox, and whatever has changed since it started.

use crate::config::{Api, Driver};
use crate::gpu::Vendor;
use crate::policy::RocrChanges;
use crate::sys::text::file_name;

use crate::cli::doctor::finding::{Finding, Id, Severity, Symptom};
use crate::cli::doctor::inspection::{Blocked, KFD, LibraryState, NVIDIA_CONTROL};
use crate::cli::doctor::subject::{Subject, joined};
use crate::cli::probe::prober::State;
use crate::cli::sys::output::quote;
use crate::cli::systemd::drop_in;
use crate::cli::systemd::unit::Manager;

/// Finds that its sandbox leaves some vendor no GPU. One that leaves other GPUs is taken as meant.
pub fn blocked_device_files(subject: &Subject) -> Option<Finding> {
    let files = &subject.inspection.as_ref()?.device_files;
    let blocked: Vec<&Blocked> = files.iter().flat_map(|file| &file.blocked).collect();
    let reaches = |path: &str| files.iter().any(|it| it.path == path && it.blocked.is_none());
    let has_gpu_of = |vendor| {
        let gpus = subject.view.gpus.iter().filter(|gpu| gpu.vendor() == Some(vendor));
        gpus.filter_map(|gpu| gpu.render_node).any(|node| reaches(&node.to_string()))
    };
    let has_gpu = reaches(NVIDIA_CONTROL)
        || (reaches(KFD) && has_gpu_of(Vendor::Amd))
        || has_gpu_of(Vendor::Intel);
    let loses_vendor = blocked.iter().any(|it| [KFD, NVIDIA_CONTROL].contains(&it.path.as_str()));
    let first = blocked.first().filter(|_| loses_vendor || !has_gpu)?;

    let paths: Vec<&str> = blocked.iter().map(|it| it.path.as_str()).collect();
    let effect = if has_gpu { "lacks those GPUs" } else { "cannot compute on a GPU" };
    let cause = format!("{} keeps {} from it, so it {effect}", culprit(first), joined(&paths));
    let mut finding = Finding::new(Id::MissingDeviceNode, Severity::problem_if(!has_gpu), cause);
    finding.tags.is_about_launcher = true;
    let Some(setting) = &first.setting else {
        let flags: Vec<String> = paths.iter().map(|path| format!("--device {path}")).collect();
        return Some(finding.say(format!("Start its container with: {}", flags.join(" "))));
    };
    let mut lines = Vec::new();
    lines.extend(setting.starts_with("PrivateDevices").then(|| "PrivateDevices=no".to_owned()));
    lines.extend(paths.iter().map(|&path| match path {
        // CUDA needs several more files, some of which its first start creates.
        NVIDIA_CONTROL => "DeviceAllow=char-nvidia*".into(),
        _ => format!("DeviceAllow={path}"),
    }));
    Some(advise_settings(finding.affects_all(), &lines, subject))
}

/// Finds that it cannot write the temporary files of AMD's compiler.
pub fn read_only_temp(subject: &Subject) -> Option<Finding> {
    let blocked @ Blocked { path, setting } =
        subject.inspection.as_ref()?.read_only_temp.as_ref()?;
    let hip = subject.observation(Api::Hip).filter(|hip| !hip.expected.is_empty())?;
    if !subject.is_in_use(hip) && !subject.has_driver(Driver::may_be_rocm) {
        return None;
    }
    let cause = format!(
        "{} makes {path} read-only, so AMD's compiler cannot write there, and no kernel builds",
        culprit(blocked)
    );
    let finding = Finding::problem(Id::Confined, cause);
    Some(match setting {
        Some(_) => advise_settings(finding, &[format!("ReadWritePaths={path}")], subject),
        None => finding.say(format!("Mount a tmpfs on its {path}, or name another in TMPDIR.")),
    })
}

/// Finds that it started before a GPU's kernel driver. Runtimes look for GPUs only once.
pub fn started_before_driver(subject: &Subject) -> Option<Finding> {
    let program = subject.inspection.as_ref()?;
    let late = program.device_files.iter().filter(|file| file.came_late && file.blocked.is_none());
    let paths: Vec<&str> = late.map(|file| file.path.as_str()).collect();
    let has_looked = subject.is_service || program.gpu_libraries().next().is_some();
    if paths.is_empty() || !has_looked {
        return None;
    }
    let cause = format!(
        "It started before the GPU's driver had set up {}, and a program looks for GPUs only once",
        joined(&paths)
    );
    let severity = Severity::problem_if(!program.holds_a_gpu);
    let mut finding = Finding::new(Id::StartedBeforeDriver, severity, cause);
    let unsteered = subject.service().filter(|service| !service.is_steered);
    if let Some((name, manager)) = unsteered.and_then(|service| service.unit()) {
        finding = finding
            .say("With clsteer's drop-in, it waits for the drivers at each boot:")
            .suggest(drop_in::install_command(&name, manager));
    }
    Some(advise_restart(finding, subject))
}

/// Finds the GPU libraries that it has mapped, and that a probe cannot load.
pub fn other_libraries(subject: &Subject) -> Vec<Finding> {
    let Some(program) = &subject.inspection else { return Vec::new() };
    let those = |state| {
        let libraries = program.gpu_libraries().filter(|library| library.state == state);
        let paths = Vec::from_iter(libraries.map(|library| &library.path));
        (!paths.is_empty()).then(|| joined(&paths))
    };
    let replaced = those(LibraryState::Replaced).map(|paths| {
        let cause = format!("It still runs with the old {paths}, from before an upgrade");
        advise_restart(Finding::note(Id::UncheckedLibrary, cause), subject)
    });
    let foreign = those(LibraryState::Foreign).map(|paths| {
        let cause = format!("It has loaded {paths} in a root of its own, which was not checked");
        Finding::note(Id::UncheckedLibrary, cause).say("Run `clsteer doctor` in its container.")
    });
    replaced.into_iter().chain(foreign).collect()
}

/// Finds that it has loaded an OpenCL driver and not clsteer, although clsteer has work to do.
pub fn runs_without_clsteer(subject: &Subject) -> Option<Finding> {
    let (program, rules) = (subject.inspection.as_ref()?, &subject.rules);
    let mut drivers = subject.icds().iter().filter(|icd| icd.state == State::Works);
    let driver = drivers.find_map(|icd| program.library(file_name(&icd.library)))?;
    let has_work =
        !rules.selectors().is_empty() || !RocrChanges::new(subject.machine(), rules).is_empty();
    if !has_work || rules.is_disabled || program.library("libclsteer.so").is_some() {
        return None;
    }
    let cause =
        format!("It has loaded {} without clsteer, so its OpenCL is not steered", driver.path);
    let finding = Finding::problem(Id::ProcessNotSteered, cause).symptoms([Symptom::NeedsInstall]);
    let finding = advise_restart(finding.say("It may be older than the installation."), subject);
    Some(
        finding
            .say("If that does not help, its loader reads other `.icd` files. Start it with:")
            .suggest("clsteer run -- PROGRAM"),
    )
}

/// Names what blocks a path, at the start of a sentence.
fn culprit(blocked: &Blocked) -> String {
    blocked.setting.as_ref().map_or("Its sandbox".into(), |setting| format!("Its unit's {setting}"))
}

fn advise_settings(finding: Finding, lines: &[String], subject: &Subject) -> Finding {
    let mut finding = finding.say(format!("Add {} under [Service]:", joined(lines)));
    if let Some((name, manager)) = subject.service().and_then(|service| service.unit()) {
        let systemctl =
            if manager == Manager::User { "systemctl --user" } else { "sudo systemctl" };
        finding = finding.suggest(format!("{systemctl} edit {}", quote(name.to_string())));
    }
    advise_restart(finding, subject)
}

fn advise_restart(finding: Finding, subject: &Subject) -> Finding {
    match subject.service().and_then(|service| service.unit()) {
        Some((name, manager)) => finding.suggest(drop_in::restart_command(&name, manager)),
        None => finding.say("Restart it."),
    }
}
