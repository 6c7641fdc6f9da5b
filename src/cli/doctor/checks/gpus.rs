//! Checks of the GPUs that the kernel has against those that the drivers show.

use std::collections::{BTreeMap, BTreeSet};

use clsteer::config::{Api, Driver, Family};
use clsteer::gpu::{Access, Gpu, Kind, Vendor};
use clsteer::opencl::Location;
use clsteer::policy::{amd, intel, nvidia};

use crate::doctor::finding::{Finding, Id, Severity};
use crate::doctor::packages::{Package, advise_driver, advise_installing, is_own_driver};
use crate::doctor::scan::DeviceNode;
use crate::doctor::subject::{Subject, describe_all};
use crate::probe::prober::{ProbeResult, State};
use crate::sys::output::quote;

pub fn check_gpus(subject: &Subject, earlier: &[Finding]) -> Vec<Finding> {
    let mut missing = subject.unsteered.gpus_without_device();
    missing.retain(|gpu| is_wanted(gpu, subject));
    missing.retain(|gpu| !earlier.iter().any(|finding| finding.explains(gpu.vendor())));
    let is_to_stay =
        |name| earlier.iter().any(|finding| finding.blamed.iter().any(|own| own == name));
    missing.retain(|gpu| !(gpu.has_nvidia_driver() && is_to_stay(nvidia::CUDA_VISIBLE_DEVICES)));

    let has_any_driver = !subject.platforms.is_empty()
        || subject.entries().iter().any(|entry| entry.state != State::Clsteer);
    let mut findings = if has_any_driver { about_missing(&missing, subject) } else { Vec::new() };
    // We open the drivers ourselves, so a missing loader explains nothing.
    let may_explain = |finding: &Finding| {
        finding.is_problem() && !matches!(finding.id, Id::NoLoader | Id::IncompatibleOverride)
    };
    let is_skipped = |gpu: &Gpu| subject.rules.skips_gpu(&subject.properties_of(gpu)).is_some();
    let is_by_rule = missing.is_empty() && subject.view.gpus.iter().any(is_skipped);
    if subject.unsteered.devices.is_empty()
        && !is_by_rule
        && !earlier.iter().chain(&findings).any(may_explain)
    {
        findings.push(nothing_at_all(&missing, subject));
    }
    findings.extend(unknown_addresses(subject));
    findings
}

/// Many compute with HIP or CUDA alone. For them it is one note that OpenCL has no driver.
pub fn excuse_absent_opencl(findings: &mut Vec<Finding>, subject: &Subject) {
    let works = |api| subject.observation_of(api).is_some_and(|found| !found.is_reasoned());
    let is_about_hip = |finding: &Finding| {
        matches!(finding.id, Id::IgpuFirst | Id::IncompatibleOverride | Id::ApisDisagree)
    };
    let uses_another = works(Api::Hip)
        || works(Api::Cuda)
        || findings.iter().any(is_about_hip)
        || subject.rules.concerns_gpus();
    let Some(place) = findings.iter().position(|finding| finding.id == Id::NoDriver) else {
        return;
    };
    if !uses_another || !subject.computes_without_opencl() {
        return;
    }
    let cause = "No OpenCL driver is installed. HIP and CUDA need none, but darktable, hashcat and their like do";
    findings[place].cause = cause.into();
    findings[place].severity = Severity::Note;
    if let Some(loader) = findings.iter().position(|finding| finding.id == Id::NoLoader) {
        let fix = findings[loader].fix.clone();
        findings[place].fix.splice(0..0, fix);
        findings.remove(loader);
    }
}

/// False for a GPU that is not ours, or that the user has skipped.
fn is_wanted(gpu: &Gpu, subject: &Subject) -> bool {
    gpu.is_available()
        && subject
            .unsteered
            .allocation
            .as_ref()
            .is_none_or(|grant| grant.gpus.contains(&gpu.address))
        && subject.rules.skips_gpu(&subject.properties_of(gpu)).is_none()
}

/// One finding for each variable that hides GPUs, and one for each model that lacks a driver.
fn about_missing(missing: &[&Gpu], subject: &Subject) -> Vec<Finding> {
    let (mut by_variable, mut by_model) = (BTreeMap::new(), BTreeMap::new());
    for &gpu in missing {
        let group: &mut Vec<&Gpu> = match hiding_variable(gpu, subject) {
            Some(name) if subject.is_set_by_run(name) => continue,
            Some(name) => by_variable.entry(name).or_default(),
            None => by_model.entry(gpu.pci_id).or_default(),
        };
        group.push(gpu);
    }
    let filtered = by_variable.into_iter().map(|(name, gpus)| {
        let cause = format!("{name} is set, and OpenCL does not get {}", describe_all(&gpus));
        subject.advise_unsetting(Finding::note(Id::GpuFiltered, cause), name)
    });
    filtered.chain(by_model.values().map(|gpus| without_driver(gpus, subject))).collect()
}

fn hiding_variable(gpu: &Gpu, subject: &Subject) -> Option<&'static str> {
    let (gpus, environment) = (&subject.view.gpus, &subject.machine.environment);
    let is_among = |listed: Vec<&Gpu>| listed.iter().any(|other| other.address == gpu.address);
    // A list that starts with 0 leaves a GPU, so it is not why a driver shows none.
    let may_hide = |family, name| {
        let shows_a_device =
            subject.unsteered.devices.iter().any(|device| device.driver.is(family));
        let leaves_a_gpu = environment.get(name).is_some_and(|list| list.starts_with('0'));
        subject.has_driver(|driver| driver.is(family)) && (shows_a_device || !leaves_a_gpu)
    };
    let hides_all_of_cuda =
        matches!(environment.get(nvidia::CUDA_VISIBLE_DEVICES), Some("" | "-1"));
    let name = match gpu.vendor()? {
        Vendor::Amd if !is_among(amd::visible_to_rocr(gpus, environment)) => {
            amd::ROCR_VISIBLE_DEVICES
        }
        Vendor::Amd if !is_among(subject.machine.expected_rocm_gpus()) => amd::GPU_DEVICE_ORDINAL,
        Vendor::Nvidia
            if hides_all_of_cuda || may_hide(Family::Nvidia, nvidia::CUDA_VISIBLE_DEVICES) =>
        {
            nvidia::CUDA_VISIBLE_DEVICES
        }
        Vendor::Intel if may_hide(Family::Intel, intel::ZE_AFFINITY_MASK) => {
            intel::ZE_AFFINITY_MASK
        }
        _ => return None,
    };
    let is_granted =
        subject.unsteered.allocation.as_ref().is_some_and(|grant| grant.env.contains(&name));
    (environment.has(name) && !is_granted).then_some(name)
}

/// All of `gpus` are of one model.
fn without_driver(gpus: &[&Gpu], subject: &Subject) -> Finding {
    let gpu = gpus[0];
    let (names, it) = (describe_all(gpus), if gpus.len() > 1 { "them" } else { "it" });
    let mut cause = format!("The kernel has {names}, and no OpenCL driver shows {it}");
    let is_vendors_own = |driver: &Driver| is_own_driver(driver, gpu.vendor());
    let words = drivers_words(gpu, subject);
    cause.extend(words.map(|words| format!(". Its driver says: {words}")));
    let has_card = subject.unsteered.devices.iter().any(|device| {
        device.properties.kind.is_gpu() && device.properties.kind != Kind::Integrated
    });
    let is_spared = subject.machine.amd_runtime.keeps_native_isa(gpu.address);
    if is_spared {
        cause += ". Under clsteer it is spared an override that does not fit it";
    }
    // Beside a card that works, these are most likely there only for a screen.
    let is_for_display = gpu.kind == Kind::Integrated
        || matches!(gpu.kernel_driver.as_deref(), Some("radeon" | "nouveau"));
    let finding = Finding::problem(Id::GpuWithoutDriver, cause).explaining(gpu.vendor());
    let finding = match words {
        Some(_) => finding.say("Mend what the driver names, and check again."),
        None => advise_driver(finding, gpu, subject),
    };
    // Its owner may use it for CUDA or HIP alone.
    let has_it = |api| {
        subject.observation_of(api).is_some_and(|found| {
            !found.is_reasoned() && found.now.addresses().contains(&gpu.address)
        })
    };
    let works_elsewhere =
        (has_it(Api::Cuda) || has_it(Api::Hip)) && !subject.has_driver(is_vendors_own);
    let is_hidden =
        |gpu: &&Gpu| subject.observations().iter().any(|found| found.hidden.contains(&gpu.address));
    let is_unwanted = gpus.iter().all(is_hidden) && subject.view.has_visible_device();
    finding.only_a_note_if(
        is_unwanted || (has_card && (is_for_display || is_spared || works_elsewhere)),
    )
}

/// NVIDIA's OpenCL gives no reason, but CUDA, which it runs on, does.
fn drivers_words<'s>(gpu: &Gpu, subject: &Subject<'s>) -> Option<&'s String> {
    let mut entries = subject.entries().iter();
    let own =
        |entry: &&ProbeResult| is_own_driver(&Driver::for_library(&entry.library), gpu.vendor());
    let printed = entries.clone().filter(own).map(|entry| &entry.message);
    let cuda = subject.observation_of(Api::Cuda).filter(|cuda| {
        gpu.has_nvidia_driver() && cuda.now.state == State::NoPlatform && entries.any(|it| own(&it))
    });
    printed.chain(cuda.map(|cuda| &cuda.now.detail)).find(|words| !words.is_empty())
}

fn nothing_at_all(missing: &[&Gpu], subject: &Subject) -> Finding {
    let mut finding = if subject.platforms.is_empty() {
        Finding::problem(
            Id::NoDriver,
            "No OpenCL driver offers a platform, so programs get error -1001",
        )
    } else {
        Finding::problem(Id::NoDevice, "Every OpenCL platform is empty, so programs get no device")
    };
    let by_model: BTreeMap<_, &Gpu> = missing.iter().map(|&gpu| (gpu.pci_id, gpu)).collect();
    for gpu in by_model.values() {
        finding =
            advise_driver(finding.say(format!("For {}:", describe_all(&[gpu]))), gpu, subject);
    }
    if !by_model.is_empty() {
        return finding;
    }
    finding = finding.say("No GPU is to be had here. A job or a container must be given one.");
    if subject.has_driver(|driver| driver.is(Family::Pocl)) {
        return finding;
    }
    advise_installing(finding.say("To compute on the CPU:"), Package::Pocl, subject)
}

fn unknown_addresses(subject: &Subject) -> Vec<Finding> {
    let mut twins_by_addresses: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for device in &subject.view.devices {
        if let Location::OneOf(_) = device.location {
            let twins = twins_by_addresses.entry(device.location.to_string()).or_default();
            twins.push(subject.view.describe(device));
        }
    }
    let finding = |(addresses, twins): (String, Vec<String>)| {
        let cause = format!(
            "The address of {} is {addresses}; nothing tells which, so no rule or lease can go by it",
            twins.join(" and of ")
        );
        Finding::note(Id::UnknownAddress, cause)
            .say("Choose by the # column, which follows the driver's order:")
            .run("clsteer run --only 0 -- clinfo")
    };
    twins_by_addresses.into_iter().map(finding).collect()
}

// Checks of the GPUs' device files.

const KFD: &str = "/dev/kfd";

pub fn check_access(subject: &Subject) -> Vec<Finding> {
    let nodes = subject.setup.map_or(&[][..], |setup| &setup.device_nodes);
    let (denied, absent): (Vec<_>, Vec<_>) = nodes.iter().partition(|node| node.denied);
    let mut findings = Vec::new();
    if !denied.is_empty() {
        findings.push(no_permission(&denied, subject));
    }
    // What a container or a cgroup withholds is not ours, as long as something is.
    let has_amd_gpu =
        subject.view.gpus.iter().any(|gpu| gpu.kfd_node.is_some() && gpu.is_available());
    let is_fatal = |gpu: &Gpu| amd::stops_runtime(gpu) && !gpu.is_available();
    let lacks_render_node =
        subject.view.gpus.iter().any(is_fatal) && subject.gpus_of(Driver::may_be_rocm).is_empty();
    let stops_rocm = has_amd_gpu
        && (lacks_render_node || absent.iter().any(|node| node.path == KFD))
        && subject.has_driver(Driver::may_be_rocm);
    let has_nothing =
        subject.unsteered.devices.is_empty() && !subject.view.gpus.iter().any(is_known_to_be_ours);
    if !absent.is_empty() && (stops_rocm || has_nothing) {
        findings.push(missing_nodes(&absent));
    }
    findings
}

fn is_known_to_be_ours(gpu: &Gpu) -> bool {
    gpu.has_compute_vendor() && matches!(gpu.access, Some(Access::Allowed | Access::Denied))
}

fn paths(nodes: &[&DeviceNode]) -> String {
    nodes.iter().map(|node| node.path.as_str()).collect::<Vec<_>>().join(", ")
}

fn no_permission(denied: &[&DeviceNode], subject: &Subject) -> Finding {
    let groups: BTreeSet<&str> =
        denied.iter().map(|node| node.group.as_deref().unwrap_or("render")).collect();
    let groups = Vec::from_iter(groups).join(",");
    let is_denied = |path: String| denied.iter().any(|node| node.path == path);
    let mut gpus: Vec<&Gpu> = subject.view.gpus.iter().collect();
    gpus.retain(|gpu| gpu.render_node.is_some_and(|node| is_denied(node.to_string())));

    let stops_rocm = is_denied(KFD.into()) || gpus.iter().any(|gpu| gpu.kfd_node.is_some());
    let has_any_gpu =
        subject.unsteered.devices.iter().any(|device| device.properties.kind.is_gpu());
    let (effect, is_harmless) = match stops_rocm {
        true => ("AMD's runtime shows no device at all", false),
        false => ("no driver can use that GPU", has_any_gpu),
    };
    let cause =
        format!("You may not open {}, so {effect}. That takes the {groups} group", paths(denied));
    let finding = Finding::problem(Id::NoPermission, cause)
        .run(format!("sudo usermod -aG {} \"$USER\"", quote(groups)))
        .say("Then log out and in again.")
        .explaining(stops_rocm.then_some(Vendor::Amd));
    let finding = gpus.iter().fold(finding, |finding, gpu| finding.explaining(gpu.vendor()));
    finding.only_a_note_if(is_harmless)
}

fn missing_nodes(absent: &[&DeviceNode]) -> Finding {
    let cause = format!(
        "The kernel has a GPU, but {} cannot be reached from here, as in a container or a job that \
         was not given it",
        paths(absent)
    );
    let flags: Vec<String> =
        absent.iter().map(|node| format!("--device {}", quote(&node.path))).collect();
    Finding::problem(Id::MissingDeviceNode, cause)
        .say(format!("Ask for a GPU, or start the container with: {}", flags.join(" ")))
        .explaining(Some(Vendor::Amd))
}
