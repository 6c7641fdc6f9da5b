//! Checks of the kernel's GPUs: that their device files can be opened, and that OpenCL shows them.

use std::collections::{BTreeMap, BTreeSet};

use crate::config::{Api, Driver, Family};
use crate::gpu::{Access, Gpu, Kind, Vendor};
use crate::opencl::Location;
use crate::policy::{amd, intel, nvidia};

use crate::cli::doctor::finding::{Finding, Id, Severity, Symptom};
use crate::cli::doctor::inspection::KFD;
use crate::cli::doctor::packages::{
    Package, advise_driver, advise_installing, is_dropped, is_vendors_driver,
};
use crate::cli::doctor::scan::DeviceNode;
use crate::cli::doctor::subject::{Subject, describe, describe_all};
use crate::cli::probe::prober::{ProbeResult, State};
use crate::cli::sys::output::quote;

pub fn no_permission(subject: &Subject) -> Option<Finding> {
    let denied = Vec::from_iter(subject.setup()?.device_nodes.iter().filter(|node| node.denied));
    if denied.is_empty() {
        return None;
    }
    let groups: BTreeSet<&str> =
        denied.iter().map(|node| node.group.as_deref().unwrap_or("render")).collect();
    let groups = Vec::from_iter(groups).join(",");
    let is_denied = |path: String| denied.iter().any(|node| node.path == path);
    let mut gpus: Vec<&Gpu> = subject.view.gpus.iter().collect();
    gpus.retain(|gpu| gpu.render_node.is_some_and(|node| is_denied(node.to_string())));

    let stops_rocm = is_denied(KFD.into()) || gpus.iter().any(|gpu| gpu.kfd_node.is_some());
    let effect = if stops_rocm {
        "AMD's runtime shows no device at all"
    } else {
        "no driver can use that GPU"
    };
    let cause = format!(
        "You may not open {}, so {effect}. You need to be in the {groups} group",
        paths(&denied)
    );
    let severity = Severity::problem_if(stops_rocm || !subject.has_opencl_gpu());
    let finding = Finding::new(Id::NoPermission, severity, cause)
        .suggest(format!("sudo usermod -aG {} \"$USER\"", quote(groups)))
        .say("Then log out and in again.")
        .affects(stops_rocm.then_some(Vendor::Amd));
    Some(finding.affects(gpus.iter().filter_map(|gpu| gpu.vendor())))
}

/// Finds device files that a container or a cgroup withholds. That is normal for other jobs' GPUs,
/// so it counts only if it stops ROCr, or leaves no GPU at all.
pub fn missing_device_nodes(subject: &Subject) -> Option<Finding> {
    let absent = Vec::from_iter(subject.setup()?.device_nodes.iter().filter(|node| !node.denied));
    let gpus = &subject.view.gpus;
    let lacks_render_node = gpus.iter().any(|gpu| amd::stops_runtime(gpu) && !gpu.is_available())
        && subject.gpus_shown_by(Driver::may_be_rocm).is_empty();
    let stops_rocm = gpus.iter().any(|gpu| gpu.kfd_node.is_some() && gpu.is_available())
        && (lacks_render_node || absent.iter().any(|node| node.path == KFD))
        && subject.has_driver(Driver::may_be_rocm);
    let is_given_to_us = |gpu: &Gpu| {
        gpu.has_compute_vendor() && matches!(gpu.access, Some(Access::Allowed | Access::Denied))
    };
    let has_nothing = subject.unsteered.devices.is_empty() && !gpus.iter().any(is_given_to_us);
    if absent.is_empty() || !(stops_rocm || has_nothing) {
        return None;
    }
    let cause = format!(
        "The kernel has a GPU, but {} cannot be reached from here, as in a container or a job that \
         was not given it",
        paths(&absent)
    );
    let flags: Vec<String> =
        absent.iter().map(|node| format!("--device {}", quote(&node.path))).collect();
    let advice = format!("Ask for a GPU, or start the container with: {}", flags.join(" "));
    Some(Finding::problem(Id::MissingDeviceNode, cause).say(advice).affects([Vendor::Amd]))
}

/// Finds the GPUs that no OpenCL driver shows: one finding for each visibility mask that hides
/// some, and one for each model that lacks a driver.
pub fn missing_gpus(subject: &Subject) -> Vec<Finding> {
    let has_any_driver = !subject.scan.platforms.is_empty()
        || subject
            .icds()
            .iter()
            .any(|icd| !matches!(icd.state, State::Clsteer | State::OtherClass));
    if !has_any_driver {
        return Vec::new();
    }
    let (mut by_mask, mut by_model) = (BTreeMap::new(), BTreeMap::new());
    for gpu in wanted_but_missing(subject) {
        let group: &mut Vec<&Gpu> = match hiding_mask(gpu, subject) {
            Some(name) if subject.is_set_by_run(name) => continue,
            Some(name) => by_mask.entry(name).or_default(),
            None => by_model.entry(gpu.pci_id).or_default(),
        };
        group.push(gpu);
    }
    let masked = by_mask.into_iter().map(|(name, gpus)| {
        let cause = format!("{name} is set, and OpenCL does not get {}", describe_all(&gpus));
        let finding = Finding::note(Id::GpuFiltered, cause);
        subject.advise_unsetting(finding.symptoms([Symptom::MissingGpu(gpus[0].address)]), name)
    });
    masked.chain(by_model.values().map(|gpus| without_driver(gpus, subject))).collect()
}

/// Finds that OpenCL has no device at all, unless `skip-gpus` is why.
pub fn no_device(subject: &Subject) -> Option<Finding> {
    let missing = wanted_but_missing(subject);
    let is_by_rule = missing.is_empty() && subject.view.gpus.iter().any(|gpu| subject.skips(gpu));
    if !subject.unsteered.devices.is_empty() || is_by_rule {
        return None;
    }
    let (id, cause) = if subject.scan.platforms.is_empty() {
        (Id::NoDriver, "No OpenCL driver offers a platform, so programs get error -1001")
    } else {
        (Id::NoDevice, "Every OpenCL platform is empty, so programs get no device")
    };
    let mut finding = Finding::problem(id, cause).symptoms([Symptom::NoDevice]);
    let by_model: BTreeMap<_, &Gpu> = missing.iter().map(|&gpu| (gpu.pci_id, gpu)).collect();
    for gpu in by_model.values() {
        finding = advise_driver(finding.say(format!("For {}:", describe(gpu))), gpu, subject);
    }
    if missing.is_empty() {
        finding = finding.say("No GPU is available here. A job or a container must be given one.");
        if !subject.has_driver(|driver| driver.is(Family::Pocl)) {
            finding =
                advise_installing(finding.say("To compute on the CPU:"), Package::Pocl, subject);
        }
    }
    Some(finding)
}

/// Finds devices of one model whose PCI addresses cannot be told apart.
pub fn unknown_addresses(subject: &Subject) -> Vec<Finding> {
    let mut twins_by_addresses: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for device in &subject.view.devices {
        if let Location::OneOf(_) = device.location {
            let twins = twins_by_addresses.entry(device.location.to_string()).or_default();
            twins.push(subject.view.describe(device));
        }
    }
    let finding = |(addresses, twins): (String, Vec<String>)| {
        let cause = format!(
            "The address of {} is {addresses}; the driver does not say which, so no rule or lease can use the address",
            twins.join(" and of ")
        );
        Finding::note(Id::UnknownAddress, cause)
            .say("Choose by the # column, which follows the driver's order:")
            .suggest("clsteer run --only 0 -- clinfo")
    };
    twins_by_addresses.into_iter().map(finding).collect()
}

fn paths(nodes: &[&DeviceNode]) -> String {
    nodes.iter().map(|node| node.path.as_str()).collect::<Vec<_>>().join(", ")
}

/// The GPUs with no OpenCL device, except other jobs' and those in `skip-gpus`.
fn wanted_but_missing(subject: &Subject) -> Vec<&Gpu> {
    let allocation = subject.unsteered.allocation.as_ref();
    let mut gpus = subject.unsteered.gpus_without_device();
    gpus.retain(|gpu| {
        gpu.is_available()
            && allocation.is_none_or(|it| it.gpus.contains(&gpu.address))
            && !subject.skips(gpu)
    });
    gpus
}

/// The name of the user's visibility mask that hides a GPU from OpenCL.
fn hiding_mask(gpu: &Gpu, subject: &Subject) -> Option<&'static str> {
    let (gpus, env) = (&subject.view.gpus, subject.env());
    let is_among = |listed: Vec<&Gpu>| listed.iter().any(|other| other.address == gpu.address);
    // A mask that starts with 0 leaves a GPU, so it is not why a driver shows none.
    let may_hide = |family, name| {
        let shows_a_device =
            subject.unsteered.devices.iter().any(|device| device.driver.is(family));
        let leaves_a_gpu = env.get(name).is_some_and(|mask| mask.starts_with('0'));
        subject.has_driver(|driver| driver.is(family)) && (shows_a_device || !leaves_a_gpu)
    };
    let hides_all_of_cuda = matches!(env.get(nvidia::CUDA_VISIBLE_DEVICES), Some("" | "-1"));
    let name = match gpu.vendor()? {
        Vendor::Amd if !is_among(amd::visible_to_rocr(gpus, env)) => amd::ROCR_VISIBLE_DEVICES,
        Vendor::Amd if !is_among(subject.machine().expected_rocm_gpus()) => amd::GPU_DEVICE_ORDINAL,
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
    (env.has(name) && !subject.is_set_by_scheduler(name)).then_some(name)
}

/// The finding for GPUs of one model that no driver shows.
fn without_driver(gpus: &[&Gpu], subject: &Subject) -> Finding {
    let gpu = gpus[0];
    let (names, it) = (describe_all(gpus), if gpus.len() > 1 { "them" } else { "it" });
    let mut cause = format!("The kernel has {names}, and no OpenCL driver shows {it}");
    let message = driver_message(gpu, subject);
    cause.extend(message.map(|message| format!(". Its driver says: {message}")));
    if subject.machine().amd_runtime.keeps_native_isa(gpu.address) {
        cause += ". clsteer exempts it from an incompatible override";
    }
    let severity = Severity::problem_if(!are_dispensable(gpus, subject));
    let finding = Finding::new(Id::GpuWithoutDriver, severity, cause)
        .affects(gpu.vendor())
        .symptoms([Symptom::MissingGpu(gpu.address)]);
    match message {
        Some(_) if !is_dropped(gpu) => finding.say("Fix the driver's error, and check again."),
        _ => advise_driver(finding, gpu, subject),
    }
}

/// Whether the user is unlikely to want OpenCL on these GPUs of one model.
fn are_dispensable(gpus: &[&Gpu], subject: &Subject) -> bool {
    let is_hidden =
        |gpu: &&Gpu| subject.observations().iter().any(|it| it.hidden.contains(&gpu.address));
    if gpus.iter().all(is_hidden) && subject.view.has_visible_device() {
        return true;
    }
    let gpu = gpus[0];
    let mut kinds = subject.unsteered.devices.iter().map(|device| device.properties.kind);
    let has_other_card = kinds.any(|kind| kind.is_gpu() && kind != Kind::Integrated);
    let is_for_display = gpu.kind == Kind::Integrated
        || matches!(gpu.kernel_driver.as_deref(), Some("radeon" | "nouveau"));
    let works_in = |api| {
        subject
            .observation(api)
            .is_some_and(|it| !it.is_predicted() && it.now.addresses().contains(&gpu.address))
    };
    let is_for_other_api = (works_in(Api::Cuda) || works_in(Api::Hip))
        && !subject.has_driver(|driver| is_vendors_driver(driver, gpu.vendor()));
    let keeps_native_isa = subject.machine().amd_runtime.keeps_native_isa(gpu.address);
    has_other_card && (is_for_display || is_for_other_api || keeps_native_isa)
}

/// What the vendor's driver printed. NVIDIA's OpenCL gives no reason, but CUDA under it does.
fn driver_message<'s>(gpu: &Gpu, subject: &'s Subject) -> Option<&'s String> {
    let is_own =
        |icd: &&ProbeResult| is_vendors_driver(&Driver::for_library(&icd.library), gpu.vendor());
    let own: Vec<&ProbeResult> = subject.icds().iter().filter(is_own).collect();
    let cuda = subject.observation(Api::Cuda).filter(|cuda| {
        gpu.has_nvidia_driver() && cuda.now.state == State::NoPlatform && !own.is_empty()
    });
    let printed = own.into_iter().map(|icd| &icd.message);
    printed.chain(cuda.map(|cuda| &cuda.now.detail)).find(|message| !message.is_empty())
}
