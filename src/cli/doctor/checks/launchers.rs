//! Checks of the services, menu entries and Flatpaks that start a program in an environment of
//! their own.

use crate::config::{Api, Key, Rules};
use crate::gpu::{Compat, Gpu, Isa, Kind, PciAddress, addresses};
use crate::policy::env::driver_env;
use crate::policy::{AmdLists, Machine, Plan, RocrChanges, amd, nvidia};
use crate::sys::Env;
use crate::sys::text::quoted;

use crate::cli::doctor::finding::{Finding, Id, Severity};
use crate::cli::doctor::fix::{ConfigEdit, Fix};
use crate::cli::doctor::subject::{LauncherRules, Subject, describe_all};
use crate::cli::sys::output::{quote, sudo_clsteer};
use crate::cli::systemd::drop_in;
use crate::cli::systemd::launcher::{Launcher, LauncherKind};
use crate::cli::systemd::service_env::ollamas_gpus;
use crate::cli::systemd::unit::{Manager, Setting};

pub fn launchers(subject: &Subject) -> Vec<Finding> {
    let mut findings = Vec::new();
    for it @ LauncherRules { launcher, .. } in &subject.launchers {
        let machine = &machine_for(launcher, subject);
        let check = |setting: &Setting| {
            let finding = if setting.name.starts_with(amd::OVERRIDE) {
                bad_override(setting, it, machine, subject)
            } else {
                bad_mask(setting, it, machine)
            };
            Some(finding?.about_env_var(&setting.name))
        };
        let mut own: Vec<Finding> = launcher.env.iter().filter_map(check).collect();
        own.extend(no_permission(launcher, machine));
        // The drop-in could not give a service what its own settings take away.
        if !own.iter().any(Finding::is_problem) {
            own.extend(not_steered(it, machine, &subject.invokers_rules));
        }
        findings.extend(own);
    }
    findings.iter_mut().for_each(|finding| finding.tags.is_about_launcher = true);
    findings
}

/// Adds the commands and the fix that give a service our drop-in.
pub fn advise_steering(mut finding: Finding, service: &Launcher) -> Finding {
    let Some((name, manager)) = service.unit() else { return finding };
    if !service.is_steered {
        finding = finding.suggest(drop_in::install_command(&name, manager));
    }
    finding = finding.suggest(drop_in::restart_command(&name, manager));
    finding.fix.service = Some((name, manager));
    finding
}

/// Adds the commands and the fix that hide the iGPUs from one service.
pub fn advise_hiding_igpus(finding: Finding, service: &Launcher, machine: &Machine) -> Finding {
    let mut cards = AmdLists::unsteered(machine).hip;
    cards.retain(|&gpu| machine.gpu_at(gpu).is_some_and(|gpu| gpu.kind != Kind::Integrated));
    if hip_under_drop_in(service, cards, machine).is_none() {
        return explain_missing_cgroup(finding);
    }
    let app = Some(app_name(service).to_owned());
    let edit = ConfigEdit { app, ..ConfigEdit::add(Key::Hide, ["integrated"]) };
    advise_hiding(finding, service, "integrated").fix_by_edit(edit)
}

/// The GPUs that our drop-in gives a service's HIP, where the rules give the `planned` ones. `None`
/// if it cannot hide the others.
pub fn hip_under_drop_in(
    service: &Launcher,
    planned: Vec<PciAddress>,
    machine: &Machine,
) -> Option<Vec<PciAddress>> {
    let may_withhold = service.kind == LauncherKind::Service && !service.has_device_list;
    if service.is_ollama { ollamas_gpus(machine, &planned, may_withhold) } else { Some(planned) }
}

/// Adds why [`hip_under_drop_in`] gave `None`, and what to do.
pub fn explain_missing_cgroup(finding: Finding) -> Finding {
    finding.say(
        "ollama drops a card under a mask that renumbers GPUs, so only a device cgroup can hide \
         that one. Run ollama as a system service, and leave that GPU out of its DeviceAllow= list.",
    )
}

fn advise_hiding(finding: Finding, service: &Launcher, selector: &str) -> Finding {
    let command = format!("{} hide --app {} {selector}", sudo_clsteer(), quote(app_name(service)));
    advise_steering(finding.say("To hide that from the service:").suggest(command), service)
}

pub fn app_name(service: &Launcher) -> &str {
    service.name.strip_suffix(".service").unwrap_or(&service.name)
}

/// The services of ollama and llama.cpp, which are known to use HIP and rocBLAS.
pub fn llm_services(subject: &Subject) -> impl Iterator<Item = &LauncherRules> {
    let is_one = |it: &Launcher| it.unit().is_some() && it.name.contains("llama") && !it.is_wrapped;
    // A service that is itself the subject is judged by what its APIs got.
    subject.launchers.iter().filter(move |it| is_one(&it.launcher) && !subject.is_service)
}

/// The machine with the environment that the launcher's program starts in, before any drop-in.
pub fn machine_for(launcher: &Launcher, subject: &Subject) -> Machine {
    let inherited = match launcher.kind {
        LauncherKind::MenuEntry | LauncherKind::Flatpak => driver_env(subject.shell_env()),
        LauncherKind::Service | LauncherKind::UserService => Env::default(),
    };
    Machine {
        environment: launcher.add_to_env(inherited),
        amd_runtime: RocrChanges::default(),
        cuda: None,
        ..subject.machine().clone()
    }
}

/// Names a launcher at the start of a sentence.
pub fn title(Launcher { kind, name, .. }: &Launcher) -> String {
    match kind {
        LauncherKind::Service => format!("The service {name}"),
        LauncherKind::UserService => format!("Your service {name}"),
        LauncherKind::MenuEntry => format!("The menu entry {name}"),
        LauncherKind::Flatpak if name == "global" => "Every Flatpak".into(),
        LauncherKind::Flatpak => format!("The Flatpak {name}"),
    }
}

fn no_permission(service: &Launcher, machine: &Machine) -> Option<Finding> {
    let (name, _) = service.unit().filter(|_| !service.missing_groups.is_empty())?;
    let groups = service.missing_groups.join(" ");
    let cause = format!(
        "{} runs as a user who may not open the GPUs' device files, as that user lacks a group",
        title(service)
    );
    // NVIDIA's device files are open to all, and the service may use only those.
    let finding =
        Finding::new(Id::NoPermission, Severity::problem_if(!machine.has_nvidia_gpus()), cause)
            .say(format!("Add SupplementaryGroups={groups} under [Service], and restart it:"))
            .suggest(format!("sudo systemctl edit {}", quote(name.to_string())));
    Some(finding)
}

/// The finding for a service that gets other GPUs than its rules, or the invoker's, would give it.
fn not_steered(service: &LauncherRules, machine: &Machine, invokers: &Rules) -> Option<Finding> {
    let LauncherRules { launcher, rules, has_block } = service;
    let (_, manager) = launcher.unit().filter(|_| !rules.is_disabled)?;
    let expected = compute_gpus(launcher, rules, machine);
    // A block of its own shows that someone has chosen its GPUs.
    if manager == Manager::System && !has_block && !launcher.is_wrapped && invokers.concerns_gpus()
    {
        let unwanted = without(&expected, &compute_gpus(launcher, invokers, machine), machine);
        if !unwanted.is_empty() {
            return Some(ignores_users_rules(launcher, &unwanted, &expected, machine));
        }
    }
    let bare =
        compute_gpus(launcher, &Rules::default().with_apis(Some(Default::default())), machine);
    if launcher.is_steered || launcher.is_wrapped || !rules.concerns_gpus() || expected == bare {
        return None;
    }
    let effect = match &without(&bare, &expected, machine)[..] {
        [] => "gets the GPUs in another order than the rules give".into(),
        hidden => format!("gets {}, which the rules hide", describe_all(hidden)),
    };
    let cause = format!("{} is not steered, so in HIP or CUDA it {effect}", title(launcher));
    let finding = advise_steering(Finding::problem(Id::ServiceNotSteered, cause), launcher);
    if expected.is_empty() {
        return Some(
            Finding { fix: Fix::default(), ..finding }.say("The rules then leave it no GPU."),
        );
    }
    Some(finding)
}

/// The GPUs of HIP and then of CUDA, as our drop-in gives them to a service under these rules.
fn compute_gpus(service: &Launcher, rules: &Rules, machine: &Machine) -> Vec<PciAddress> {
    let plan = Plan::new(machine, rules, None);
    let visible = |api| plan.visible(api).into_iter().flatten().map(|gpu| gpu.address);
    // An unsteered HIP's `visible` is empty if we may not open a GPU, which the service's user may.
    let planned = rules.steers(Api::Hip).then(|| Vec::from_iter(visible(Api::Hip)));
    let hip = planned.clone().and_then(|planned| hip_under_drop_in(service, planned, machine));
    let hip = hip.or(planned.filter(|_| rules.is_pinned()));
    let hip = hip.unwrap_or_else(|| AmdLists::unsteered(machine).hip);
    hip.into_iter().chain(visible(Api::Cuda)).collect()
}

fn without<'m>(gpus: &[PciAddress], others: &[PciAddress], machine: &'m Machine) -> Vec<&'m Gpu> {
    gpus.iter().filter(|gpu| !others.contains(gpu)).filter_map(|&gpu| machine.gpu_at(gpu)).collect()
}

/// A user may well hide a card to leave it to the service, so that is a note. No one does so with
/// an iGPU beside a card.
fn ignores_users_rules(
    service: &Launcher,
    unwanted: &[&Gpu],
    expected: &[PciAddress],
    machine: &Machine,
) -> Finding {
    let cause = format!(
        "{} gets {}, which your own rules hide. A service reads only the system's",
        title(service),
        describe_all(unwanted)
    );
    let is_igpu = |gpu: &Gpu| machine.properties_of(gpu).kind.is_integrated() == Some(true);
    let has_card = expected.iter().filter_map(|&gpu| machine.gpu_at(gpu)).any(|gpu| !is_igpu(gpu));
    if has_card && unwanted.iter().all(|gpu| is_igpu(gpu)) {
        return advise_hiding_igpus(
            Finding::problem(Id::ServiceNotSteered, cause),
            service,
            machine,
        );
    }
    let addresses: Vec<String> = unwanted.iter().map(|gpu| gpu.address.to_string()).collect();
    advise_hiding(Finding::note(Id::ServiceNotSteered, cause), service, &addresses.join(","))
}

/// The finding for a visibility mask with an entry that names no GPU.
fn bad_mask(setting: &Setting, owner: &LauncherRules, machine: &Machine) -> Option<Finding> {
    let Setting { name, value, .. } = setting;
    // That is how one asks for no GPU.
    if value.is_empty() || value == "-1" {
        return None;
    }
    let (from_rocr, env) = (machine.rocr_gpus(), &machine.environment);
    let (api, offered, left) = match name.as_str() {
        amd::ROCR_VISIBLE_DEVICES => {
            ("AMD's runtime", amd::numbered(&machine.gpus).len(), from_rocr.len())
        }
        nvidia::CUDA_VISIBLE_DEVICES if machine.has_nvidia_gpus() => {
            let offered = machine.gpus.iter().filter(|gpu| gpu.has_nvidia_driver()).count();
            ("CUDA", offered, machine.cuda_gpus(&owner.rules)?.len())
        }
        amd::GPU_DEVICE_ORDINAL => {
            ("AMD's OpenCL", from_rocr.len(), amd::apply_mask(&from_rocr, Some(value)).len())
        }
        _ if amd::hip_mask_name(env) == Some(name) => {
            ("HIP", from_rocr.len(), amd::visible_to_hip(&from_rocr, env).len())
        }
        _ => return None,
    };
    if left == offered || left == value.split_terminator(',').count() {
        return None;
    }
    let cause = format!(
        "{}. A visibility mask ends at the first entry that names no GPU, so {api} has {} of its {offered}",
        opening(setting, &owner.launcher),
        if left == 0 { "none".into() } else { left.to_string() }
    );
    let finding = Finding::new(Id::VariableHidesGpus, Severity::problem_if(left == 0), cause);
    Some(advise_editing(finding, "Remove or correct it there.", &owner.launcher))
}

/// The finding for an override that is malformed, or incompatible with a GPU that it applies to.
fn bad_override(
    setting: &Setting,
    owner: &LauncherRules,
    machine: &Machine,
    subject: &Subject,
) -> Option<Finding> {
    let (Setting { name, value, .. }, LauncherRules { launcher, rules, .. }) = (setting, owner);
    let is_global = name == amd::OVERRIDE;
    let applies_to = |gpu: &&Gpu| {
        let own = amd::node_number(&machine.hardware, gpu.address).map(amd::node_override);
        let own = own.filter(|own| machine.reads_node_overrides() && machine.environment.has(own));
        own.map_or(is_global, |own| own == *name)
    };
    let seen = amd::visible_to_hip(&machine.rocr_gpus(), &machine.environment);
    let mut gpus: Vec<&Gpu> = seen.iter().copied().filter(applies_to).collect();
    if gpus.is_empty() || (!is_global && value == amd::NO_OVERRIDE) {
        return None;
    }
    let Some(isa) = Isa::from_override(value) else {
        let cause = format!(
            "{}. AMD's runtime takes three decimal numbers such as 11.0.0, and otherwise silently \
             shows no device",
            opening(setting, launcher)
        );
        let finding = Finding::problem(Id::MalformedOverride, cause);
        return Some(advise_editing(finding, "Remove or correct it there.", launcher));
    };
    gpus.retain(|gpu| gpu.isa.is_some_and(|own| isa.compat_with(own) == Compat::None));
    let plan = Plan::new(machine, rules, None);
    let is_exempt = |gpu: &&Gpu| {
        plan.rocr_changes.isa_at(gpu.address).is_some() || !plan.amd.hip.contains(&gpu.address)
    };
    let steering_helps = rules.steers(Api::Hip) && gpus.iter().all(is_exempt);
    if gpus.is_empty() || launcher.is_wrapped || (launcher.is_steered && steering_helps) {
        return None;
    }
    let cause = format!(
        "{}. Code for {isa} does not run on {}, and a program that picks such a GPU may crash",
        opening(setting, launcher),
        describe_all(&gpus)
    );
    let finding = |is_harmless: bool| {
        Finding::new(Id::IncompatibleOverride, Severity::problem_if(!is_harmless), cause)
    };
    let mut compatible = addresses(&seen);
    compatible.retain(|gpu| !addresses(&gpus).contains(gpu));
    Some(match launcher.kind {
        LauncherKind::Service | LauncherKind::UserService
            if steering_helps && !plan.amd.hip.is_empty() =>
        {
            advise_steering(finding(false), launcher)
        }
        // The installed library takes care of its OpenCL.
        LauncherKind::MenuEntry if steering_helps => {
            finding(subject.is_installed() && !subject.has_api(Api::Hip))
                .say("For HIP, put `clsteer run --` before the program in that line.")
        }
        LauncherKind::Flatpak if !compatible.is_empty() => {
            let mask = amd::rocr_mask_for(&compatible, &machine.gpus);
            let mut command =
                format!("flatpak override --user --env={}={mask}", amd::ROCR_VISIBLE_DEVICES);
            if launcher.name != "global" {
                command += &format!(" -- {}", quote(&launcher.name));
            }
            finding(steering_helps && loads_clsteer(launcher, subject))
                .say("To leave it only the GPUs that are compatible with the override:")
                .suggest(command)
        }
        _ => advise_editing(finding(false), "Remove it there.", launcher),
    })
}

/// Whether the Flatpak's OpenCL loads our library.
fn loads_clsteer(flatpak: &Launcher, subject: &Subject) -> bool {
    subject.flatpaks().is_some_and(|flatpaks| {
        flatpaks.has_extension && flatpaks.unsteered.iter().all(|app| app.id != flatpak.name)
    })
}

fn opening(setting: &Setting, launcher: &Launcher) -> String {
    let Setting { name, value, .. } = setting;
    format!("{} gets {name}={} from {}", title(launcher), quoted(value), setting.place())
}

fn advise_editing(finding: Finding, advice: &str, launcher: &Launcher) -> Finding {
    match launcher.unit() {
        Some((name, manager)) => {
            finding.say(format!("{advice} Then:")).suggest(drop_in::restart_command(&name, manager))
        }
        None => finding.say(advice),
    }
}
